"""Every family of stacks, by the names that stores have for it. Only the file that is asked for is imported."""

import importlib
from typing import TYPE_CHECKING, Any

from colibri_jax.models.family import Family

if TYPE_CHECKING:
    from colibri_jax.models.stacks.towers.tower import TowerFamily

# Each file has its `FAMILY`.
FILES = {
    "qwen3_vl_vision": "towers.qwen",
    "gemma3_vision": "towers.gemma3",
    "gemma4_vision": "towers.gemma4",
    "qwen_image_21": "painting.qwen_image",
}
# The tower of each family of language models that has one.
TOWERS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"), "qwen3_vl_vision"),
    "gemma3": "gemma3_vision",
    "gemma4": "gemma4_vision",
}
PROJECTORS = {"qwen3vl_merger": "qwen3_vl_vision", "gemma3": "gemma3_vision", "gemma4v": "gemma4_vision"}  # In a GGUF.


def stack_named(name: str) -> Any:
    """None if no family of stacks has this name."""
    return importlib.import_module(f"{__package__}.{FILES[name]}").FAMILY if name in FILES else None


def tower_of(language_model: Family[Any]) -> "TowerFamily[Any] | None":
    return stack_named(TOWERS.get(language_model.model_type, ""))


def is_painter(family: Family[Any]) -> bool:
    return family.model_type in FILES and not is_tower(family)


def is_tower(family: Family[Any]) -> bool:
    return family.model_type in TOWERS.values()
