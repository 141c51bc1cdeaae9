"""Every family, by its `model_type`."""

from colibri_jax.errors import ModelError
from colibri_jax.models import granitemoe, llama
from colibri_jax.models.family import Family
from colibri_jax.models.weights import SourceKind

FAMILIES = {family.model_type: family for family in (granitemoe.FAMILY, llama.FAMILY)}


def find_family(name: object, kind: SourceKind, where: str) -> Family:
    """The family that a source of this kind calls `name`."""
    known = {family.gguf_architecture if kind == "gguf" else family.model_type: family for family in FAMILIES.values()}
    if not isinstance(name, str) or name not in known:
        raise ModelError(f"{where} is a {name!r:.60} model, which is not supported. These are: {', '.join(known)}.")
    return known[name]
