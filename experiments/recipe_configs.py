"""The config.json from which each recipe's shape is estimated while its real headers have not been read."""

from typing import Any, NamedTuple

from colibri_jax.store.recipes import Recipe
from tests import specimens
from tests.models.published import FP8, MODELS, Published


class Basis(NamedTuple):
    model: Published
    config: dict[str, Any]
    is_changed: bool


def _gemma4(layers: int, width: int, hidden: int, heads: int, global_kv_heads: int, **others: object) -> dict[str, Any]:
    return others | {
        "num_hidden_layers": layers,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6),
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "num_global_key_value_heads": global_kv_heads,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "max_position_embeddings": 262144,
        "use_double_wide_mlp": False,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    }


def _sizes(layers: int, width: int, hidden: int, heads: int, kv_heads: int, **others: object) -> dict[str, Any]:
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(keys, (layers, width, hidden, heads, kv_heads), strict=True)) | others


_LONG = {"max_position_embeddings": 262144}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}

# The published model to start from, and the changes to its text config. A recipe that is not here has its family's
# only published model.
KIN: dict[str, tuple[str, dict[str, Any]]] = {
    "devstral-small-2": ("Ministral-3-8B-Base-2512", _sizes(40, 5120, 32768, 32, 8)),
    "gemma-4-26b-a4b": ("gemma-4-E2B-it", _gemma4(30, 2816, 2112, 16, 2, **_GEMMA4_EXPERTS)),
    "gemma-4-31b": ("gemma-4-E2B-it", _gemma4(60, 5376, 21504, 32, 4)),
    "qwen2.5-coder-32b": ("Qwen2.5-7B-Instruct", _sizes(64, 5120, 27648, 40, 8)),
    "qwen3-coder-30b-a3b": ("Qwen3-30B-A3B", _LONG),
    "qwen3-coder-480b-a35b": (
        "Qwen3-30B-A3B",
        _sizes(62, 6144, 8192, 96, 8, num_experts=160, moe_intermediate_size=2560, **_LONG),
    ),
    "glm-5.1": ("GLM-5.1", {"quantization_config": FP8}),
    "glm-5.2": ("GLM-5.2", {}),
    "glm-5.3": ("GLM-5.2", {}),
    "kimi-k2.5": ("Kimi-K2.5", {}),
    "mimo-v2.5": ("MiMo-V2.5", {"quantization_config": FP8}),
}

# Where a published GGUF is known to depart from the rule for its tag: the encoding of its tables.
TABLE_ENCODINGS = {"qwen3.8-flash-next": "iq4_nl"}


def basis_of(recipe: Recipe) -> Basis:
    published = (*MODELS, *specimens.published())
    if recipe.name not in KIN:
        (model,) = (each for each in published if each.family == recipe.family)
        return Basis(model, model.config, is_changed=False)
    name, changes = KIN[recipe.name]
    (model,) = (each for each in published if each.name.endswith(f"/{name}"))
    if "text_config" in model.config:
        changes = changes and {"text_config": model.config["text_config"] | changes}
    return Basis(model, model.config | changes, is_changed=bool(changes))
