"""Every family, by its `model_type`."""

from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.models.families import deepseek, glm4_moe, gpt_oss, granitemoe, llama, olmoe, qwen, qwen3_next
from colibri_jax.models.family import Family
from colibri_jax.models.weights import SourceKind

_MODULES = granitemoe, llama, qwen, olmoe, qwen3_next, gpt_oss, glm4_moe, deepseek
FAMILIES: dict[str, Family[Any]] = {family.model_type: family for module in _MODULES for family in module.FAMILIES}
_WRAPPERS = {"kimi_k25": "kimi_k2"}  # Multimodal types that are not named as their text model's family is.


def find_family(name: object, kind: SourceKind, where: str) -> Family[Any]:
    """The family that a source of this kind calls `name`. Of those that share a GGUF architecture, the first."""
    known: dict[str, Family[Any]] = {}
    for family in FAMILIES.values():
        known.setdefault(family.gguf_architecture if kind == "gguf" else family.model_type, family)
    found = known.get(_WRAPPERS.get(name, name.removesuffix("_text"))) if isinstance(name, str) else None
    if found is None:
        raise ModelError(f"{where} is a {name!r:.60} model, which is not supported. These are: {', '.join(known)}.")
    return found
