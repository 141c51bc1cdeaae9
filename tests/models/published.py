"""Facts about published checkpoints: the keys of their configs that matter, and the tensors in their files.

Most come from public copies of these files, and each model's `basis` tells how much of it was at hand. A "dump" is a
public list of every name, shape and type in a checkpoint's safetensors headers. Where only names were at hand, the
shapes are those that the config implies. In a name, `{0-2,4}` stands for each of those numbers.
"""

import json
import re
from dataclasses import dataclass, field
from itertools import product

from colibri_jax.store.sources.folder_layouts import CONFIG
from colibri_jax.store.sources.from_safetensors import encoding_of, join_quantized, read_config
from colibri_jax.store.sources.source import Source, Tensor

_TYPES_BY_ENDING = {"inv": "F32", "blocks": "U8", "scales": "U8", "packed": "I32", "shape": "I32"}


@dataclass(frozen=True)
class Published:
    name: str
    family: str
    basis: str
    config: dict
    folded: dict  # Shapes by name.
    values: int  # In all its tensors: with any scales, vision tower and layers that predict further tokens.
    tensors: int | None = None  # How many it has, where that is known.
    aside: str | None = None  # An expression for the names that are no part of the text model.
    dtypes: dict = field(default_factory=dict)  # By an expression for the name, where `dtype_of` would be wrong.
    surplus: int = 0  # The values that the family holds beyond the tensors that it reads, such as copies.

    def shapes(self):
        return {name: shape for pattern, shape in self.folded.items() for name in _unfold(pattern)}

    def dtype(self, name, shapes):
        own = (dtype for pattern, dtype in self.dtypes.items() if re.search(pattern, name))
        return next(own, None) or dtype_of(name, shapes)

    def headers(self, folder):
        """The tensors that its files would list. Only the config is written to the folder."""
        (folder / CONFIG).write_text(json.dumps(self.config))
        shapes = self.shapes()
        return {
            name: Tensor(name, encoding_of(self.dtype(name, shapes)), shape, folder, 0)
            for name, shape in shapes.items()
        }

    def source(self, folder, headers):
        family, config = read_config(folder)
        return Source(self.name, "safetensors", family, config, join_quantized(headers, folder), 0, lambda: None)


def dtype_of(name, shapes):
    """As in a header, but that a few vectors are really F32."""
    if f"{name}_scale_inv" in shapes:
        return "F8_E4M3"
    return _TYPES_BY_ENDING.get(name.rpartition("_")[2], "BF16")


def _unfold(pattern):
    def numbers(text):
        runs = [run.split("-") for run in text.split(",")]
        return [str(number) for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]

    pieces = re.split(r"[{}]", pattern)
    return map("".join, product(*(numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces))))


def under(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def layers(numbers, tensors, model="model"):
    return under(f"{model}.layers.{{{numbers}}}", tensors)


def weights(**shapes):
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def biased(tensors):
    return tensors | {name.replace(".weight", ".bias"): shape[:1] for name, shape in tensors.items()}


def fp8(matrices):
    tiles = {f"{name}_scale_inv": tuple(-(-size // 128) for size in shape) for name, shape in matrices.items()}
    return matrices | tiles


def int4(matrices):
    return {
        f"{name}_{piece}": shape
        for name, (rows, columns) in matrices.items()
        for piece, shape in (("packed", (rows, columns // 8)), ("scale", (rows, columns // 32)), ("shape", (2,)))
    }


def outer(vocabulary, width, has_head=True, model="model"):
    head = weights(lm_head=(vocabulary, width)) if has_head else {}
    return head | under(model, weights(embed_tokens=(vocabulary, width), norm=(width,)))


def norms(width):
    return weights(input_layernorm=(width,), post_attention_layernorm=(width,))


def attention(width, queries, keys, inward=dict, qk_norm=0):
    own = inward(weights(q_proj=(queries, width), k_proj=(keys, width), v_proj=(keys, width)))
    own |= weights(q_norm=(qk_norm,), k_norm=(qk_norm,)) if qk_norm else {}
    return norms(width) | under("self_attn", own | weights(o_proj=(width, queries)))


def mlp(width, hidden, prefix="mlp"):
    return under(prefix, weights(gate_proj=(hidden, width), up_proj=(hidden, width), down_proj=(width, hidden)))


def experts(count, width, hidden, stored=dict):
    return stored(mlp(width, hidden, f"mlp.experts.{{0-{count - 1}}}")) | {"mlp.gate.weight": (count, width)}


def deepseek_experts(count, width, hidden, stored=dict, shared=None):
    own = (shared or stored)(mlp(width, hidden, "mlp.shared_experts"))
    return experts(count, width, hidden, stored) | own | {"mlp.gate.e_score_correction_bias": (count,)}


def latent(width, query_rank, queries, expanded, values, stored=dict):
    matrices = weights(
        q_a_proj=(query_rank, width),
        q_b_proj=(queries, query_rank),
        kv_a_proj_with_mqa=(576, width),
        kv_b_proj=(expanded, 512),
        o_proj=(width, values),
    )
    own = stored(matrices) | weights(q_a_layernorm=(query_rank,), kv_a_layernorm=(512,))
    return norms(width) | under("self_attn", own)


def indexer(width, query_rank, heads, stored=dict):
    own = stored(weights(wq_b=(128 * heads, query_rank), wk=(128, width))) | weights(weights_proj=(heads, width))
    return under("self_attn.indexer", own | biased(weights(k_norm=(128,))))


def next_token(width, vocabulary=0):
    """What DeepSeek's extra layer has beyond an ordinary one."""
    own = weights(eh_proj=(width, 2 * width), enorm=(width,), hnorm=(width,)) | {"shared_head.norm.weight": (width,)}
    tables = ("embed_tokens.weight", "shared_head.head.weight") if vocabulary else ()
    return own | dict.fromkeys(tables, (vocabulary, width))


def hybrid(count, width, keys, inputs, feed_forward, model="model"):
    """Qwen's layers, of which every fourth attends, and its module that predicts further tokens."""
    gated = attention(width, 8192, keys, qk_norm=256) | {"self_attn.o_proj.weight": (width, 4096)} | feed_forward
    delta = weights(conv1d=(8192, 1, 4), norm=(128,), out_proj=(width, 4096)) | {"A_log": (32,), "dt_bias": (32,)}
    delta |= {f"in_proj_{name}.weight": (rows, width) for name, rows in inputs.items()}
    recurrent = norms(width) | under("linear_attn", delta) | feed_forward
    mtp = weights(fc=(width, 2 * width), norm=(width,), pre_fc_norm_embedding=(width,), pre_fc_norm_hidden=(width,))
    return (
        layers(",".join(f"{first}-{first + 2}" for first in range(0, count, 4)), recurrent, model)
        | layers(",".join(map(str, range(3, count, 4))), gated, model)
        | under("mtp", mtp | under("layers.0", gated))
    )


def qwen_vision(depth, width, hidden, text_width):
    block = (
        under("attn", weights(qkv=(3 * width, width), proj=(width, width)))
        | under("mlp", weights(linear_fc1=(hidden, width), linear_fc2=(width, hidden)))
        | weights(norm1=(width,), norm2=(width,))
    )
    merger = weights(linear_fc1=(4 * width, 4 * width), linear_fc2=(text_width, 4 * width), norm=(width,))
    own = under(f"blocks.{{0-{depth - 1}}}", block) | under("merger", merger)
    own |= {"patch_embed.proj.weight": (width, 3, 2, 16, 16)}
    return under("model.visual", biased(own) | weights(pos_embed=(2304, width)))


def shaped(model_type, vocabulary, width, hidden, count, heads, kv_heads, context, **others):
    """The keys that every config has, under their usual names. Those that are None are absent."""
    usual = {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": count,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "hidden_act": "silu",
    }
    return {key: value for key, value in usual.items() if value is not None} | others


BF16 = {"torch_dtype": "bfloat16", "tie_word_embeddings": False}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
INT4_WEIGHTS = {
    "actorder": None,
    "group_size": 32,
    "num_bits": 4,
    "strategy": "group",
    "symmetric": True,
    "type": "int",
}
INT4 = {
    "config_groups": {"group_0": {"input_activations": None, "targets": ["Linear"], "weights": INT4_WEIGHTS}},
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
}
YARN = {"beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096, "type": "yarn"}

# fmt: off
QWEN3 = BF16 | {
    "attention_bias": False, "rms_norm_eps": 1e-6, "rope_scaling": None, "rope_theta": 1e6, "sliding_window": None,
    "use_sliding_window": False,
}
DELTA = {
    "full_attention_interval": 4, "head_dim": 256, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128,
    "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-6,
}
QWEN3_5 = DELTA | {
    "attention_bias": False, "attn_output_gate": True, "dtype": "bfloat16", "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25,
        "rope_theta": 10_000_000, "rope_type": "default",
    },
}
QWEN3_5_KINDS = ["linear_attention"] * 3 + ["full_attention"]
QWEN3_5_INPUTS = {"qkv": 8192, "z": 4096, "b": 32, "a": 32}
QWEN_SHARED = mlp(2048, 512, "mlp.shared_expert") | {"mlp.shared_expert_gate.weight": (1, 2048)}
LATENT = {
    "attention_bias": False, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_group": 1, "topk_group": 1,
    "n_shared_experts": 1, "norm_topk_prob": True, "topk_method": "noaux_tc", "tie_word_embeddings": False,
}
LARGE_LATENT = LATENT | {
    "moe_intermediate_size": 2048, "moe_layer_freq": 1, "num_experts_per_tok": 8, "scoring_func": "sigmoid",
}
DEEPSEEK_HEADS = {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK = shaped("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, 163840) | LARGE_LATENT | DEEPSEEK_HEADS | BF16 | {
    "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "n_routed_experts": 256, "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1, "rms_norm_eps": 1e-6, "rope_theta": 10000,
    "rope_scaling": YARN | {"beta_fast": 32, "factor": 40}, "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
}
DEEPSEEK_TENSORS = (
    outer(129280, 7168) | layers("0-61", latent(7168, 1536, 24576, 32768, 16384, fp8))
    | layers("0-2", fp8(mlp(7168, 18432))) | layers("3-61", deepseek_experts(256, 7168, 2048, fp8))
    | layers("61", next_token(7168, 129280))
)
KIMI = LARGE_LATENT | DEEPSEEK_HEADS | {
    "first_k_dense_replace": 1, "n_routed_experts": 384, "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0, "rope_theta": 50000.0,
}
KIMI_VISION_BLOCK = under("mlp", weights(fc0=(4304, 1152), fc1=(1152, 4304))) | weights(
    norm0=(1152,), norm1=(1152,), wo=(1152, 1152), wqkv=(3456, 1152)
)

MODELS = (
    Published(
        "ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe", "Its own config and header.",
        shaped(
            "granitemoe", 49155, 1024, 512, 24, 16, 8, 131072, attention_bias=False, attention_multiplier=0.015625,
            embedding_multiplier=12.0, logits_scaling=6.0, residual_multiplier=0.22, num_experts_per_tok=8,
            num_local_experts=32, rms_norm_eps=1e-6, rope_scaling=None, rope_theta=1.5e6, tie_word_embeddings=True,
            torch_dtype="bfloat16",
        ),
        outer(49155, 1024, has_head=False) | layers("0-23", attention(1024, 1024, 512) | under("block_sparse_moe", {
            "input_linear.weight": (32, 1024, 1024), "output_linear.weight": (32, 1024, 512),
            "router.layer.weight": (32, 1024),
        })),
        1_334_628_352,
    ),
    Published(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", "llama", "Its own config and header.",
        shaped(
            "llama", 49152, 2048, 8192, 24, 32, 32, 8192, attention_bias=False, mlp_bias=False, rms_norm_eps=1e-5,
            rope_scaling=None, rope_theta=130000, tie_word_embeddings=True, torch_dtype="bfloat16",
        ),
        outer(49152, 2048, has_head=False) | layers("0-23", attention(2048, 2048, 2048) | mlp(2048, 8192)),
        1_711_376_384,
    ),
    Published(
        "mistralai/Mistral-7B-Instruct-v0.3", "mistral",
        "Its config as transformers saves it, and its total_size. The layers' names are from Devstral Small's index.",
        shaped(
            "mistral", 32768, 4096, 14336, 32, 32, 8, 32768, **BF16, rms_norm_eps=1e-5, rope_theta=1e6,
            sliding_window=None,
        ),
        outer(32768, 4096) | layers("0-31", attention(4096, 4096, 1024) | mlp(4096, 14336)),
        14_496_047_104 // 2,
    ),
    Published(
        "mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral",
        "Its config and total_size. No index: the names are those that transformers loads.",
        shaped(
            "mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, **BF16, num_experts_per_tok=2, num_local_experts=8,
            rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None,
        ),
        outer(32000, 4096) | layers("0-31", attention(4096, 4096, 1024) | under(
            "block_sparse_moe",
            weights(gate=(8, 4096))
            | under("experts.{0-7}", weights(w1=(14336, 4096), w2=(4096, 14336), w3=(14336, 4096))),
        )),
        93_405_585_408 // 2,
    ),
    Published(
        "Qwen/Qwen2.5-7B-Instruct", "qwen2",
        "Its config and total_size. The names are from a dump of Qwen2.5-1.5B-Instruct, with lm_head added.",
        shaped(
            "qwen2", 152064, 3584, 18944, 28, 28, 4, 32768, **BF16, max_window_layers=28, rms_norm_eps=1e-6,
            rope_theta=1e6, sliding_window=131072, use_sliding_window=False,
        ),
        outer(152064, 3584) | layers("0-27", attention(3584, 3584, 512, biased) | mlp(3584, 18944)),
        15_231_233_024 // 2,
    ),
    Published(
        "Qwen/Qwen3-8B", "qwen3", "Its config and index.",
        shaped("qwen3", 151936, 4096, 12288, 36, 32, 8, 40960, **QWEN3, max_window_layers=36),
        outer(151936, 4096) | layers("0-35", attention(4096, 4096, 1024, qk_norm=128) | mlp(4096, 12288)),
        16_381_470_720 // 2,
    ),
    Published(
        "Qwen/Qwen3-30B-A3B", "qwen3_moe", "Its config, its index and the Hub's count.",
        shaped(
            "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960, **QWEN3, decoder_sparse_step=1, head_dim=128,
            max_window_layers=48, mlp_only_layers=[], moe_intermediate_size=768, norm_topk_prob=True, num_experts=128,
            num_experts_per_tok=8,
        ),
        outer(151936, 2048) | layers("0-47", attention(2048, 4096, 512, qk_norm=128) | experts(128, 2048, 768)),
        30_532_122_624,
    ),
    Published(
        "allenai/OLMoE-1B-7B-0125-Instruct", "olmoe",
        "A transcript of its config, and both counts. No index: the names are those that transformers loads.",
        shaped(
            "olmoe", 50304, 2048, 1024, 16, 16, 16, 4096, **BF16, attention_bias=False, clip_qkv=None,
            norm_topk_prob=False, num_experts=64, num_experts_per_tok=8, rms_norm_eps=1e-5, rope_scaling=None,
            rope_theta=10000.0,
        ),
        outer(50304, 2048) | layers("0-15", attention(2048, 2048, 2048, qk_norm=2048) | experts(64, 2048, 1024)),
        6_919_161_856, 3219,
    ),
    Published(
        "Qwen/Qwen3-Next-80B-A3B-Instruct", "qwen3_next", "Its config and a dump.",
        shaped(
            "qwen3_next", 151936, 2048, 5120, 48, 16, 2, 262144, **BF16, **DELTA, decoder_sparse_step=1,
            mlp_only_layers=[], moe_intermediate_size=512, norm_topk_prob=True, num_experts=512,
            num_experts_per_tok=10, rope_scaling=None, rope_theta=10_000_000, shared_expert_intermediate_size=512,
            use_sliding_window=False,
        ),
        outer(151936, 2048) | hybrid(48, 2048, 512, {"qkvz": 12288, "ba": 64}, experts(512, 2048, 512) | QWEN_SHARED),
        81_324_862_720, 75_944, r"^mtp\.",
    ),
    Published(
        "Qwen/Qwen3.5-4B", "qwen3_5", "Its config as transformers saves it, and a dump.",
        {
            "model_type": "qwen3_5", "tie_word_embeddings": True, "vision_config": {"depth": 24, "hidden_size": 1024},
            "text_config": shaped(
                "qwen3_5_text", 248320, 2560, 9216, 32, 16, 4, 262144, **QWEN3_5, layer_types=QWEN3_5_KINDS * 8,
                mlp_only_layers=[], tie_word_embeddings=True,
            ),
        },
        outer(248320, 2560, False, "model.language_model") | qwen_vision(24, 1024, 4096, 2560)
        | hybrid(32, 2560, 1024, QWEN3_5_INPUTS, mlp(2560, 9216), "model.language_model"),
        4_659_865_088, 738, r"^(mtp|model\.visual)\.",
    ),
    Published(
        "Qwen/Qwen3.6-35B-A3B", "qwen3_5_moe", "Its config and index. The shapes are from a dump of Qwen3.5-35B-A3B.",
        {
            "model_type": "qwen3_5_moe", "tie_word_embeddings": False,
            "vision_config": {"depth": 27, "hidden_size": 1152},
            "text_config": shaped(
                "qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, 262144, **QWEN3_5, layer_types=QWEN3_5_KINDS * 10,
                moe_intermediate_size=512, num_experts=256, num_experts_per_tok=8,
                shared_expert_intermediate_size=512, tie_word_embeddings=False,
            ),
        },
        outer(248320, 2048, True, "model.language_model") | qwen_vision(27, 1152, 4304, 2048)
        | hybrid(40, 2048, 512, QWEN3_5_INPUTS, QWEN_SHARED | under("mlp", {
            "gate.weight": (256, 2048), "experts.gate_up_proj": (256, 1024, 2048),
            "experts.down_proj": (256, 2048, 512),
        }), "model.language_model"),
        71_903_645_408 // 2, None, r"^(mtp|model\.visual)\.",
    ),
    Published(
        "openai/gpt-oss-20b", "gpt_oss", "Its config, which names no dtype, and a dump.",
        shaped(
            "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, attention_bias=True, experts_per_token=4, head_dim=64,
            layer_types=["sliding_attention", "full_attention"] * 12, num_experts_per_tok=4, num_local_experts=32,
            rms_norm_eps=1e-5, rope_theta=150000, sliding_window=128, swiglu_limit=7.0, tie_word_embeddings=False,
            rope_scaling={
                "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
                "rope_type": "yarn", "truncate": False,
            },
            quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": [
                "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head",
            ]},
        ),
        outer(201088, 2880) | layers("0-23", attention(2880, 4096, 512, biased) | {
            "self_attn.o_proj.bias": (2880,), "self_attn.sinks": (64,), "mlp.router.weight": (32, 2880),
            "mlp.router.bias": (32,),
        } | under("mlp.experts", {
            "gate_up_proj_blocks": (32, 5760, 90, 16), "gate_up_proj_scales": (32, 5760, 90),
            "gate_up_proj_bias": (32, 5760), "down_proj_blocks": (32, 2880, 90, 16),
            "down_proj_scales": (32, 2880, 90), "down_proj_bias": (32, 2880),
        })),
        11_956_805_184, 459,
    ),
    Published(
        "zai-org/GLM-4.5-Air", "glm4_moe",
        "Its config as transformers saves it, and the Hub's count. No index: the names are from dumps of GLM-4.5V, "
        "which is built on it, and for the extra layer, of GLM-4.7-Flash.",
        shaped(
            "glm4_moe", 151552, 4096, 10944, 46, 96, 8, 131072, **BF16, attention_bias=True, first_k_dense_replace=1,
            head_dim=128, moe_intermediate_size=1408, n_group=1, topk_group=1, n_routed_experts=128,
            n_shared_experts=1, norm_topk_prob=True, num_experts_per_tok=8, num_nextn_predict_layers=1,
            partial_rotary_factor=0.5, rms_norm_eps=1e-5, rope_scaling=None, rope_theta=1_000_000,
            routed_scaling_factor=1.0, use_qk_norm=False,
        ),
        outer(151552, 4096) | layers("0-46", attention(4096, 12288, 1024, biased)) | layers("0", mlp(4096, 10944))
        | layers("1-46", deepseek_experts(128, 4096, 1408)) | layers("46", next_token(4096, 151552)),
        110_468_824_832, None, r"layers\.46\.",
    ),
    Published(
        "deepseek-ai/DeepSeek-V3.1", "deepseek_v3",
        "Its config and the Hub's count, and a dump of DeepSeek-R1, which has the same count.",
        DEEPSEEK, DEEPSEEK_TENSORS, 684_531_386_000, 91_991, r"layers\.61\.",
    ),
    Published(
        "deepseek-ai/DeepSeek-V3.2", "deepseek_v32", "Its config and a dump.",
        DEEPSEEK | {"model_type": "deepseek_v32", "index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048},
        DEEPSEEK_TENSORS | layers("0-61", indexer(7168, 1536, 64, fp8)),
        685_396_921_376, 92_425, r"layers\.61\.",
    ),
    Published(
        "moonshotai/Kimi-K2-Instruct", "kimi_k2", "Its config and a dump.",
        shaped("kimi_k2", 163840, 7168, 18432, 61, 64, 64, 131072) | KIMI | BF16 | {
            "rms_norm_eps": 1e-6, "rope_scaling": YARN | {"beta_fast": 1.0, "factor": 32.0},
            "quantization_config": FP8,
        },
        outer(163840, 7168) | layers("0-60", latent(7168, 1536, 12288, 16384, 8192, fp8))
        | layers("0-60", {"self_attn.rotary_emb.inv_freq": (56,)}) | layers("0", fp8(mlp(7168, 18432)))
        | layers("1-60", deepseek_experts(384, 7168, 2048, fp8)),
        1_026_470_731_056, 139_644, r"inv_freq$",
    ),
    Published(
        "moonshotai/Kimi-K2.5", "kimi_k2", "Its config as transformers saves it, and a dump.",
        {
            "model_type": "kimi_k25", "dtype": "bfloat16", "tie_word_embeddings": False, "quantization_config": INT4,
            "vision_config": {"vt_hidden_size": 1152, "vt_num_hidden_layers": 27},
            "text_config": shaped("deepseek_v3", 163840, 7168, 18432, 61, 64, 64, 262144) | KIMI | {
                "dtype": "bfloat16", "rms_norm_eps": 1e-5, "quantization_config": INT4,
                "rope_parameters": YARN | {"beta_fast": 32.0, "factor": 64.0, "rope_theta": 5e4, "rope_type": "yarn"},
            },
        },
        under("language_model", (
            outer(163840, 7168) | layers("0-60", latent(7168, 1536, 12288, 16384, 8192))
            | layers("0", mlp(7168, 18432)) | layers("1-60", deepseek_experts(384, 7168, 2048, int4, shared=dict))
        ))
        | under("mm_projector", biased({
            "pre_norm.weight": (1152,), "proj.0.weight": (4608, 4608), "proj.2.weight": (7168, 4608),
        }))
        | under("vision_tower", {"patch_embed.pos_emb.weight": (64, 64, 1152)} | biased(
            under("encoder.blocks.{0-26}", KIMI_VISION_BLOCK)
            | {"encoder.final_layernorm.weight": (1152,), "patch_embed.proj.weight": (1152, 3, 14, 14)}
        )),
        170_738_182_128, 208_550, r"^(mm_projector|vision_tower)\.",
    ),
    Published(
        "zai-org/GLM-4.7-Flash", "glm4_moe_lite", "Its config and a dump.",
        shaped(
            "glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, 202752, **LATENT, dtype="bfloat16",
            first_k_dense_replace=1, moe_intermediate_size=1536, n_routed_experts=64, num_experts_per_tok=4,
            routed_scaling_factor=1.8, num_nextn_predict_layers=1, partial_rotary_factor=1.0, q_lora_rank=768,
            qk_nope_head_dim=192, v_head_dim=256, rms_norm_eps=1e-5, rope_scaling=None, rope_theta=1_000_000,
        ),
        outer(154880, 2048) | layers("0-47", latent(2048, 768, 5120, 8960, 5120)) | layers("0", mlp(2048, 10240))
        | layers("1-47", deepseek_experts(64, 2048, 1536)) | layers("47", next_token(2048, 154880)),
        31_221_488_576, 9703, r"layers\.47\.",
    ),
    Published(
        "zai-org/GLM-5.1", "glm_moe_dsa", "Its config and a dump. GLM-5 has the same count.",
        shaped(
            "glm_moe_dsa", 154880, 6144, 12288, 78, 64, 64, 202752, **LARGE_LATENT, dtype="bfloat16",
            first_k_dense_replace=3, head_dim=64, index_head_dim=128, index_n_heads=32, index_topk=2048,
            indexer_rope_interleave=True, n_routed_experts=256, routed_scaling_factor=2.5, num_nextn_predict_layers=1,
            q_lora_rank=2048, qk_head_dim=256, qk_nope_head_dim=192, v_head_dim=256, rms_norm_eps=1e-5,
            rope_interleave=True, rope_parameters={"rope_theta": 1_000_000, "rope_type": "default"},
        ),
        outer(154880, 6144) | layers("0-78", latent(6144, 2048, 16384, 28672, 16384) | indexer(6144, 2048, 32))
        | layers("0-2", mlp(6144, 12288)) | layers("3-78", deepseek_experts(256, 6144, 2048))
        | layers("78", next_token(6144)),
        753_864_139_008, 59_870, r"layers\.78\.",
    ),
)
# fmt: on
