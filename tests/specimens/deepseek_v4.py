"""DeepSeek V4. The first shape is written as DeepSeek publishes it, and the second as transformers saves it."""

import functools
import json
import re

import numpy as np

from tests import tiny
from tests.models.published import Published, under
from tests.specimens import Specimen

FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
COMMON = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "tie_word_embeddings": False,
    "num_nextn_predict_layers": 0,
}
FIRST = COMMON | {
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 12,
    "rope_theta": 500.0,
    "compress_rope_theta": 3000.0,
    "rope_scaling": YARN,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 5,
    "hc_eps": 1e-3,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.0,
}
SECOND = COMMON | {
    "num_attention_heads": 6,
    "head_dim": 48,
    "qk_rope_head_dim": 12,
    "q_lora_rank": 40,
    "o_groups": 3,
    "o_lora_rank": 32,
    "sliding_window": 5,
    "rope_theta": 10000.0,
    "index_n_heads": 20,
    "index_head_dim": 24,
    "index_topk": 9,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 2,
    "moe_intermediate_size": 48,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "swiglu_limit": 0.7,
}
# What transformers saves under other names than DeepSeek's, once `model.` is gone.
OWN_NAMES = {
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"^hc_head\.hc_": "hc_head_",
    r"attn\.norm\.": "attn.kv_norm.",
}


def random_fp4(random, shape):
    """The bytes and the exponents that DeepSeek would ship, and the weights that they stand for."""
    codes = random.integers(0, 16, shape, np.uint8)
    exponents = random.integers(122, 124, (shape[0], shape[1] // 32), np.uint8)
    weights = FP4_VALUES[codes] * np.exp2(exponents.astype(np.float32) - 127).repeat(32, axis=1)
    return codes[:, ::2] | codes[:, 1::2] << 4, exponents, weights


def write(folder, config, tensors, fp4):
    """`fp4` has the bytes and the exponents that take the place of some of the tensors."""
    import torch
    from safetensors.torch import save_file

    tensors = {name: torch.as_tensor(values).contiguous() for name, values in tensors.items()}
    for name, (pairs, exponents) in fp4.items():
        tensors[name] = torch.from_numpy(pairs).view(torch.int8)
        tensors[name.replace(".weight", ".scale")] = torch.from_numpy(exponents).view(torch.float8_e8m0fnu)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def save(folder, shape):
    import torch
    from safetensors.torch import load_file

    values, fp4 = tiny.SHAPE | shape, {}
    del values["intermediate_size"]
    quantization = values.pop("quantization_config", None)

    def adjust(model, random):
        for number, layer in enumerate(model.model.layers):
            layer.attn_hc.scale += 1
            layer.ffn_hc.scale += 1
            if layer.mlp.is_hash:
                order = random.random((values["vocab_size"], values["n_routed_experts"])).argsort()
                layer.mlp.gate.tid2eid.copy_(torch.from_numpy(order[:, : values["num_experts_per_tok"]]))
            for expert in range(values["n_routed_experts"] if quantization else 0):
                gate, up = layer.mlp.experts.gate_up_proj[expert].chunk(2)
                for own, matrix in {"w1": gate, "w3": up, "w2": layer.mlp.experts.down_proj[expert]}.items():
                    *pieces, weights = random_fp4(random, matrix.shape)
                    fp4[f"layers.{number}.ffn.experts.{expert}.{own}.weight"] = pieces
                    matrix.copy_(torch.from_numpy(weights))

    model = tiny.save_random(folder, "deepseek_v4", values, adjust=adjust)
    if "compress_ratios" in values:
        tensors = {}
        for name, tensor in load_file(folder / "model.safetensors").items():
            own = functools.reduce(
                lambda name, pair: re.sub(*pair, name), OWN_NAMES.items(), name.removeprefix("model.")
            )
            tensors[own] = tensor.clone()
        names = {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"]}
        write(folder, values | names | ({"quantization_config": quantization} if quantization else {}), tensors, fp4)
    return functools.partial(tiny.logits_of, model)


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}

SPECIMENS = (
    Specimen(
        "deepseek_v4",
        (
            FIRST | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1},
            SECOND
            | {
                "num_hidden_layers": 2,
                "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
                "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 16},
                "mlp_layer_types": ["moe", "hash_moe"],
            },
        ),
        save=save,
        is_design=True,
        for_converter={"quantization_config": FP8, "expert_dtype": "fp4", "index_head_dim": 64},
    ),
)


def scaled(tile, **shapes):
    """FP8 matrices with their scales."""
    return {
        f"{name}.{part}": shape
        for name, (rows, columns) in shapes.items()
        for part, shape in {"weight": (rows, columns), "scale": (rows // tile, columns // tile)}.items()
    }


def layer_tensors(tile, width, query_rank, hidden, experts):
    """Those that every layer has, in V4 and in V4.1."""
    networks = {"w1": (hidden, width), "w2": (width, hidden), "w3": (hidden, width)}
    routed = {f"{name}.weight": (rows, columns // 2) for name, (rows, columns) in networks.items()}
    routed |= {f"{name}.scale": (rows, columns // 32) for name, (rows, columns) in networks.items()}
    mixes = {"fn": (24, 4 * width), "base": (24,), "scale": (3,)}
    attention = scaled(tile, wq_a=(query_rank, width), wq_b=(32768, query_rank), wkv=(512, width))
    attention |= scaled(tile, wo_a=(8192, 4096), wo_b=(width, 8192))
    return {
        **under("attn", attention | {"attn_sink": (64,), "q_norm.weight": (query_rank,), "kv_norm.weight": (512,)}),
        **{f"hc_{site}_{part}": shape for site in ("attn", "ffn") for part, shape in mixes.items()},
        "attn_norm.weight": (width,),
        "ffn_norm.weight": (width,),
        "ffn.gate.weight": (experts, width),
        **under("ffn.shared_experts", scaled(tile, **networks)),
        **under(f"ffn.experts.{{0-{experts - 1}}}", routed),
    }


def _compressor(ratio, rows, width):
    return {"ape": (ratio, rows), "wkv.weight": (rows, 4096), "wgate.weight": (rows, 4096), "norm.weight": (width,)}


def _every_other(first):
    return f"layers.{{{','.join(map(str, range(first, 43, 2)))}}}.attn"


DTYPES = {
    r"\.scale$": "F8_E8M0",
    r"\.experts\.": "I8",
    r"(attn\.w\w+|shared_experts\.w\d|indexer\.wq_b|engram\.(wkv|embed))\.weight": "F8_E4M3",
    "tid2eid": "I64",
}
FLASH = COMMON | {
    "vocab_size": 129280,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_experts_per_tok": 6,
    "swiglu_limit": 10.0,
}

PUBLISHED = (
    Published(
        "deepseek-ai/DeepSeek-V4-Flash",
        "deepseek_v4",
        "Public copies of its config, and the names in llama.cpp's converter, with some shapes and types from headers. "
        "The layer that predicts further tokens is left out, so the count is this list's own.",
        FLASH
        | {
            "model_type": "deepseek_v4",
            "torch_dtype": "bfloat16",
            "quantization_config": FP8,
            "expert_dtype": "fp4",
            "hidden_size": 4096,
            "num_hidden_layers": 43,
            "num_hash_layers": 3,
            "num_nextn_predict_layers": 1,
            "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
            "q_lora_rank": 1024,
            "index_n_heads": 64,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 256,
            "rms_norm_eps": 1e-6,
        },
        {
            "embed.weight": (129280, 4096),
            "head.weight": (129280, 4096),
            "norm.weight": (4096,),
            "hc_head_fn": (4, 16384),
            "hc_head_base": (4,),
            "hc_head_scale": (1,),
            **under("layers.{0-42}", layer_tensors(128, 4096, 1024, 2048, 256)),
            "layers.{0-2}.ffn.gate.tid2eid": (129280, 6),
            "layers.{3-42}.ffn.gate.bias": (256,),
            **under(f"{_every_other(3)}.compressor", _compressor(128, 512, 512)),
            **under(f"{_every_other(2)}.compressor", _compressor(4, 1024, 512)),
            **under(f"{_every_other(2)}.indexer.compressor", _compressor(4, 256, 128)),
            **under(f"{_every_other(2)}.indexer", scaled(128, wq_b=(8192, 1024)) | {"weights_proj.weight": (64, 4096)}),
        },
        values=154_479_273_175,
        dtypes=DTYPES,
        surplus=43 * 2 * 21,  # Each site's three scales are kept as 24.
    ),
)
