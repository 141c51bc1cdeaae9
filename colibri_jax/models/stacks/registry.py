"""Every family of stacks, by the names that stores have for it. Only the file that is asked for is imported."""

import importlib
from typing import Any

from colibri_jax.models.family import Family

# Each file has its `FAMILY`.
FILES = {
    "qwen3_vl_vision": "towers.qwen",
    "gemma3_vision": "towers.gemma3",
    "gemma4_vision": "towers.gemma4",
    "pixtral_vision": "towers.pixtral",
    "llama4_vision": "towers.llama4",
    "gemma4_unified_vision": "towers.gemma4_unified",
    "kimi_k25_vision": "towers.kimi",
    "glm5_next_vision": "towers.glm",
    "minimax_m3_vision": "towers.minimax",
    "inkling_vision": "towers.inkling",
    "inkling2_vision": "towers.inkling2",
    "qwen_image_21": "painting.qwen_image",
}
# The tower of each family of language models that has one.
TOWERS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"), "qwen3_vl_vision"),
    "gemma3": "gemma3_vision",
    "gemma4": "gemma4_vision",
    "ministral3": "pixtral_vision",
    "llama4": "llama4_vision",
    "gemma4_unified": "gemma4_unified_vision",  # One of the other model types of gemma4.
    "kimi_k2": "kimi_k25_vision",
    "glm5_next": "glm5_next_vision",
    "minimax_m3_vl": "minimax_m3_vision",
    "inkling": "inkling_vision",
    **dict.fromkeys(("inkling2", "inkling2_loop"), "inkling2_vision"),
}
# llama.cpp writes Mistral Small 3.1 and 3.2 and Pixtral 12B as Llama. Their vocabulary tells them from other Llamas,
# even with the few tokens that a fine-tune adds.
MISTRAL_VOCABULARIES = range(131_072, 132_096)
KIMI_VOCABULARY = 163_840  # Likewise for Kimi K2.5, whose GGUF opens as DeepSeek V3.
# By their names in a GGUF.
PROJECTORS = {
    "qwen3vl_merger": "qwen3_vl_vision",
    "gemma3": "gemma3_vision",
    "gemma4v": "gemma4_vision",
    "kimik25": "kimi_k25_vision",
    "pixtral": "pixtral_vision",
    "llama4": "llama4_vision",
}


def stack_named(name: str) -> Any:
    """None if no family of stacks has this name."""
    return importlib.import_module(f"{__package__}.{FILES[name]}").FAMILY if name in FILES else None


def tower_name(language_model: Family[Any], vocabulary: int = 0) -> str:
    """Empty if it has none."""
    if language_model.model_type == "deepseek_v3" and vocabulary == KIMI_VOCABULARY:
        return "kimi_k25_vision"
    is_mistral = language_model.model_type == "llama" and vocabulary in MISTRAL_VOCABULARIES
    return "pixtral_vision" if is_mistral else TOWERS.get(language_model.model_type, "")


def is_painter(family: Family[Any]) -> bool:
    return family.model_type in FILES and not is_tower(family)


def is_tower(family: Family[Any]) -> bool:
    return family.model_type in TOWERS.values()
