"""Kimi Linear, and Kimi K3 and K3.1. transformers lacks those two, so `k3_logits` is their oracle."""

import functools
import json
from types import SimpleNamespace

import numpy as np

from tests import tiny
from tests.models import published
from tests.models.published import Published, layers, under, weights
from tests.specimens import Specimen

MIXTURE = "block_sparse_moe"


def with_packed_experts(tensors):
    """As compressed-tensors keeps MXFP4: a byte for two weights, and one for the scale of 32."""
    experts = {name: shape for name, shape in tensors.items() if ".experts." in name}
    return {name: shape for name, shape in tensors.items() if name not in experts} | {
        f"{name}_{piece}": (rows, columns // weights_per_byte)
        for name, (rows, columns) in experts.items()
        for piece, weights_per_byte in (("packed", 2), ("scale", 32))
    }


def kda_tensors(width, heads, rates, head_width=128, taps=4, has_full_gate=False):
    channels = heads * head_width
    own = weights(b_proj=(heads, width), f_a_proj=(head_width, width), f_b_proj=(channels, head_width))
    own |= weights(o_norm=(head_width,), o_proj=(width, channels)) | {"A_log": rates, "dt_bias": (channels,)}
    for part in "qkv":
        own |= {f"{part}_proj.weight": (channels, width), f"{part}_conv1d.weight": (channels, 1, taps)}
    low_rank = weights(g_a_proj=(head_width, width), g_b_proj=(channels, head_width))
    own |= weights(g_proj=(channels, width)) if has_full_gate else low_rank
    return published.norms(width) | under("self_attn", own)


def mixture_tensors(count, width, narrow, hidden, shared):
    experts = under(
        f"experts.{{0-{count - 1}}}", weights(w1=(hidden, narrow), w2=(narrow, hidden), w3=(hidden, narrow))
    )
    own = {"gate.weight": (count, width), "gate.e_score_correction_bias": (count,)}
    return under(MIXTURE, own | experts | published.mlp(width, shared, "shared_experts"))


def k3_tensors(config):
    c, linear = SimpleNamespace(**config), config["linear_attn_config"]
    width, heads, narrow, rank = c.hidden_size, c.num_attention_heads, c.routed_expert_hidden_size, c.kv_lora_rank
    values, queries = heads * c.v_head_dim, heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)

    def over_depth(place):
        return {f"{place}_res_norm.weight": (width,), f"{place}_res_proj.weight": (1, width)}

    attention = weights(
        q_a_proj=(c.q_lora_rank, width), q_a_layernorm=(c.q_lora_rank,), q_b_proj=(queries, c.q_lora_rank),
        kv_a_proj_with_mqa=(rank + c.qk_rope_head_dim, width), kv_a_layernorm=(rank,),
        kv_b_proj=(heads * c.qk_nope_head_dim + values, rank), g_proj=(values, width), o_proj=(width, values),
    )  # fmt: skip
    if sparse := config.get("dsa_config"):
        count, size = sparse["index_num_heads"], sparse["index_head_dim"]
        own = weights(wq_b=(count * size, c.q_lora_rank), wk=(size, width), weights_proj=(count, width))
        attention |= under("indexer", own | published.biased(weights(k_norm=(size,))))
    size, taps = linear["head_dim"], linear["short_conv_kernel_size"]
    recurrent = kda_tensors(width, heads, (size,), size, taps, has_full_gate=True)
    hidden = c.moe_intermediate_size
    routed = mixture_tensors(c.num_experts, width, narrow, hidden, hidden * c.num_shared_experts)
    routed |= under(MIXTURE, weights(routed_expert_down_proj=(narrow, width), routed_expert_up_proj=(width, narrow)))
    routed |= under(MIXTURE, weights(routed_expert_norm=(narrow,))) if c.latent_moe_use_norm else {}
    tensors = published.outer(c.vocab_size, width) | under("model", over_depth("output_attn"))
    for layer in range(c.num_hidden_layers):
        own = recurrent if layer + 1 in linear["kda_layers"] else published.norms(width) | under("self_attn", attention)
        own = own | (published.mlp(width, c.intermediate_size) if layer < c.first_k_dense_replace else routed)
        tensors |= layers(layer, own | over_depth("self_attention") | over_depth("mlp"))
    return under("language_model", tensors)


def k3_logits(config, tensors, tokens):
    """In plain torch, with keys and values expanded, a growing list of blocks, and transformers' delta rule."""
    import torch
    from torch.nn import functional
    from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

    c, linear, count = SimpleNamespace(**config), config["linear_attn_config"], len(tokens)
    held = {name.removeprefix("language_model."): torch.from_numpy(values) for name, values in tensors.items()}

    def product(x, name):
        return x @ held[f"{name}.weight"].T

    def norm(x, name, epsilon=c.rms_norm_eps):
        return functional.rms_norm(x, x.shape[-1:], held[f"{name}.weight"], epsilon)

    def by_head(x):
        return x.reshape(count, c.num_attention_heads, -1)

    def network(x, prefix, names=("gate_proj", "up_proj", "down_proj")):
        gate, up = (product(x, f"{prefix}.{name}") for name in names[:2])
        first, second = c.activation_situ_beta, c.activation_situ_linear_beta
        return product(
            first * (gate / first).tanh() * gate.sigmoid() * second * (up / second).tanh(), f"{prefix}.{names[2]}"
        )

    def over_depth(sums, place):
        stacked = torch.stack(sums)
        return (product(norm(stacked, f"{place}_res_norm"), f"{place}_res_proj").softmax(0) * stacked).sum(0)

    def recur(x, at):
        def convolved(part):
            taps, inputs = held[f"{at}.{part}_conv1d.weight"], product(x, f"{at}.{part}_proj").T
            padded = functional.pad(inputs, (taps.shape[-1] - 1, 0))
            return by_head(functional.silu(functional.conv1d(padded, taps, groups=len(taps))).T)[None]

        steps = by_head(product(product(x, f"{at}.f_a_proj"), f"{at}.f_b_proj") + held[f"{at}.dt_bias"])
        rates = held[f"{at}.A_log"][: c.num_attention_heads, None].exp()
        decays, strengths = linear["gate_lower_bound"] * (rates * steps).sigmoid(), product(x, f"{at}.b_proj").sigmoid()
        read, _ = recurrent_kimi_delta_attention(
            *map(convolved, "qkv"), g=decays[None], beta=strengths[None], initial_state=None, output_final_state=False,
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        return norm(read[0], f"{at}.o_norm")

    def attend(x, at):
        compressed = norm(product(x, f"{at}.q_a_proj"), f"{at}.q_a_layernorm", 1e-6)
        latents, shared = product(x, f"{at}.kv_a_proj_with_mqa").split([c.kv_lora_rank, c.qk_rope_head_dim], 1)
        expanded = by_head(product(norm(latents, f"{at}.kv_a_layernorm", 1e-6), f"{at}.kv_b_proj"))
        keys, values = expanded.split([c.qk_nope_head_dim, c.v_head_dim], 2)
        keys = torch.cat([keys, shared[:, None].expand(-1, c.num_attention_heads, -1)], 2)
        is_seen = torch.ones(count, count, dtype=torch.bool).tril()
        if sparse := config.get("dsa_config"):
            size, scale, bias = (
                sparse["index_head_dim"],
                *(held[f"{at}.indexer.k_norm.{n}"] for n in ("weight", "bias")),
            )
            index_keys = functional.layer_norm(product(x, f"{at}.indexer.wk"), (size,), scale, bias, 1e-6)
            scores = (product(compressed, f"{at}.indexer.wq_b").reshape(count, -1, size) @ index_keys.T).relu()
            totals = (product(x, f"{at}.indexer.weights_proj")[..., None] * scores).sum(1)
            best = totals.masked_fill(~is_seen, -torch.inf).topk(sparse["index_topk"]).indices
            is_seen &= torch.zeros_like(is_seen).scatter(1, best, True)
        heads_first = (each.transpose(0, 1) for each in (by_head(product(compressed, f"{at}.q_b_proj")), keys, values))
        return functional.scaled_dot_product_attention(*heads_first, is_seen).transpose(0, 1)

    def mixture(x, at):
        scores = product(x, f"{at}.gate").sigmoid()
        picks = (scores + held[f"{at}.gate.e_score_correction_bias"]).topk(c.num_experts_per_token).indices
        shares = torch.zeros_like(scores).scatter(1, picks, scores.gather(1, picks))
        shares = c.routed_scaling_factor * shares / (shares.sum(1, keepdim=True) if c.moe_renormalize else 1)
        narrow = product(x, f"{at}.routed_expert_down_proj")
        outputs = [network(narrow, f"{at}.experts.{expert}", ("w1", "w3", "w2")) for expert in range(c.num_experts)]
        mixed = (torch.stack(outputs, 1) * shares[..., None]).sum(1)
        mixed = norm(mixed, f"{at}.routed_expert_norm") if c.latent_moe_use_norm else mixed
        return product(mixed, f"{at}.routed_expert_up_proj") + network(x, f"{at}.shared_experts")

    sums = [held["model.embed_tokens.weight"][tokens]]
    for layer in range(c.num_hidden_layers):
        at = f"model.layers.{layer}"
        x = norm(over_depth(sums, f"{at}.self_attention"), f"{at}.input_layernorm")
        read = (recur if layer + 1 in linear["kda_layers"] else attend)(x, f"{at}.self_attn").flatten(1)
        if layer % c.attn_res_block_size == 0:
            sums.append(0)
        sums[-1] += product(read * product(x, f"{at}.self_attn.g_proj").sigmoid(), f"{at}.self_attn.o_proj")
        x = norm(over_depth(sums, f"{at}.mlp"), f"{at}.post_attention_layernorm")
        sums[-1] += network(x, f"{at}.mlp") if layer < c.first_k_dense_replace else mixture(x, f"{at}.{MIXTURE}")
    return product(norm(over_depth(sums, "model.output_attn"), "model.norm"), "lm_head").numpy()


def save_k3(folder, shape):
    from safetensors.numpy import save_file

    text, random, tensors = tiny.SHAPE | shape, np.random.default_rng(0), {}
    for name, size in Published("", "", "", text, k3_tensors(text), 0).shapes().items():
        noise = random.standard_normal(size, np.float32)
        tensors[name] = noise * size[-1] ** -0.5 if len(size) > 1 else 0.2 * noise + ("norm" in name)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    version = "31" if "dsa_config" in shape else "3"
    wrapper = {"model_type": f"kimi_k{version}", "architectures": [f"KimiK{version}ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text}))
    tiny.save_tokenizer(folder, text["vocab_size"])
    return functools.partial(k3_logits, text, tensors)


def save_linear(folder, shape):
    """A shape in the publisher's spelling is also saved as the publisher does, and any other as transformers does."""
    from safetensors.torch import load_file, save_file

    model = tiny.save_random(folder, "kimi_linear", tiny.SHAPE | shape)
    if "linear_attn_config" in shape:
        names = {"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(tiny.SHAPE | shape | names))
        tensors = load_file(path := folder / "model.safetensors")
        save_file({name.replace(f"layers.0.{MIXTURE}", "layers.0.mlp"): each for name, each in tensors.items()}, path)
    return functools.partial(tiny.logits_of, model)


def hybrid(count, attending, heads, head_width, **more):
    """The publisher counts layers from 1."""
    recurrent = [number for number in range(1, count + 1) if number not in attending]
    own = {"kda_layers": recurrent, "full_attn_layers": attending, "num_heads": heads, "head_dim": head_width}
    return {"num_hidden_layers": count, "linear_attn_config": own | {"short_conv_kernel_size": 4} | more}


# fmt: off
_LATENT = {
    "pad_token_id": None, "num_key_value_heads": 4, "kv_lora_rank": 48, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8,
    "v_head_dim": 16, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5,
}
_KIMI = {
    "model_type": "kimi_linear", "mla_use_nope": True, "first_k_dense_replace": 1, "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid", "num_expert_group": 1, "topk_group": 1,
}
_SMALL = _LATENT | _KIMI | {"num_experts": 8, "num_experts_per_token": 3, "num_shared_experts": 2}
_K3 = {"hidden_act": "situ", "mla_use_output_gate": True, "latent_moe_use_norm": True}
_SMALL_K3 = _SMALL | _K3 | {"q_lora_rank": 32, "activation_situ_beta": 0.8, "activation_situ_linear_beta": 1.5}

SPECIMENS = (
    Specimen(
        "kimi_linear",
        (
            {key: value for key, value in _SMALL.items() if key != "model_type"} | hybrid(3, [2], 4, 24),
            _LATENT | {
                "layer_types": ["full_attention", "linear_attention"], "mlp_layer_types": ["sparse", "dense"],
                "linear_num_heads": 3, "linear_head_dim": 16, "linear_conv_kernel_dim": 3, "q_lora_rank": 32,
                "num_local_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2,
                "norm_topk_prob": False,
            },
        ),
        save=save_linear,
    ),
    Specimen(
        "kimi_k3",
        (
            _SMALL_K3 | hybrid(4, [2, 4], 4, 24, gate_lower_bound=-2.0, use_full_rank_gate=True)
            | {"attn_res_block_size": 2, "routed_expert_hidden_size": 32},
            _SMALL_K3 | hybrid(2, [1], 4, 16, gate_lower_bound=-5.0, use_full_rank_gate=True) | {
                "attn_res_block_size": 3, "routed_expert_hidden_size": 96, "first_k_dense_replace": 0,
                "latent_moe_use_norm": False, "moe_renormalize": False,
                "dsa_config": {"dsa_layers": [1], "index_num_heads": 24, "index_head_dim": 24, "index_topk": 20},
            },
        ),
        save=save_k3,
        for_converter={"rms_norm_eps": 1e-6},  # llama.cpp gives that one to all norms.
    ),
)

_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rms_norm_eps": 1e-5}
_ATTENDING = [*range(4, 27, 4), 27]
_RECURRENT = ",".join(str(layer) for layer in range(27) if layer + 1 not in _ATTENDING)
_FULL_K3 = published.shaped("kimi_linear", 163840, 7168, 33792, 93, 96, 96, 1_048_576) | _KIMI | _HEADS | _K3 | {
    "dtype": "bfloat16", "q_lora_rank": 1536, "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 12, "num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2,
    "moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584, "routed_scaling_factor": 1.0,
} | hybrid(93, [*range(4, 93, 4), 93], 96, 128, gate_lower_bound=-5.0, use_full_rank_gate=True)
_MXFP4 = {
    "quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized",
    "config_groups": {"group_0": {"format": "mxfp4-pack-quantized", "targets": ["Linear"], "weights": {
        "group_size": 32, "num_bits": 4, "strategy": "group", "symmetric": True, "type": "float",
    }}},
    "ignore": [
        "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*", "re:.*lm_head.*",
        "re:.*vision_tower.*", "re:.*mm_projector.*",
    ],
}

PUBLISHED = (
    Published(
        "moonshotai/Kimi-Linear-48B-A3B-Instruct", "kimi_linear",
        "transformers' default sizes in the publisher's spelling, and the names that it loads. No published count.",
        published.shaped("kimi_linear", 163840, 2304, 9216, 27, 32, 32, None) | _KIMI | _HEADS | {
            "dtype": "bfloat16", "model_max_length": 1_048_576, "q_lora_rank": None, "num_experts": 256,
            "num_experts_per_token": 8, "num_shared_experts": 1, "moe_intermediate_size": 1024,
            "routed_scaling_factor": 2.446,
        } | hybrid(27, _ATTENDING, 32, 128),
        published.outer(163840, 2304) | layers(0, published.mlp(2304, 9216))
        | layers("1-26", mixture_tensors(256, 2304, 2304, 1024, 1024))
        | layers(_RECURRENT, kda_tensors(2304, 32, (1, 1, 32, 1)))
        | layers(",".join(str(number - 1) for number in _ATTENDING), published.norms(2304) | under("self_attn", weights(
            q_proj=(6144, 2304), kv_a_proj_with_mqa=(576, 2304), kv_a_layernorm=(512,), kv_b_proj=(8192, 512),
            o_proj=(2304, 4096),
        ))),
        49_122_681_728,
    ),
    Published(
        "moonshotai/Kimi-K3", "kimi_k3",
        "Its config, and the names that other engines read. Its index has 497,220, of which 168 are for images.",
        {"model_type": "kimi_k3", "text_config": _FULL_K3 | {"quantization_config": _MXFP4}},
        with_packed_experts(k3_tensors(_FULL_K3)), 1_503_199_714_048, 497_052, dtypes={"_(packed|scale)$": "U8"},
        surplus=-69 * (128 - 96),  # The rates of its 69 recurrent layers are padded.
    ),
)
# fmt: on
