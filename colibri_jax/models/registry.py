"""Every family, by its `model_type`: the `FAMILIES` of each file in `families/`."""

import importlib
import pkgutil
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.models import families
from colibri_jax.models.family import Family
from colibri_jax.models.weights import SourceKind

_MODULES = [
    importlib.import_module(each.name) for each in pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
]
FAMILIES: dict[str, Family[Any]] = {family.model_type: family for module in _MODULES for family in module.FAMILIES}


def find_family(name: object, kind: SourceKind, where: str) -> Family[Any]:
    """The family that a source of this kind calls `name`. Of those that share a name, the first."""
    usual: dict[str, Family[Any]] = {}
    others: dict[str, Family[Any]] = {}
    for family in FAMILIES.values():
        usual.setdefault(family.gguf_architecture if kind == "gguf" else family.model_type, family)
        for other in family.other_gguf_architectures if kind == "gguf" else family.other_model_types:
            others.setdefault(other, family)
    known = others | usual
    found = known.get(name) or known.get(name.removesuffix("_text")) if isinstance(name, str) else None
    if found is None:
        raise ModelError(
            f"{where} is a {name!r:.60} model, which is not supported. These are: {', '.join(sorted(usual))}."
        )
    return found
