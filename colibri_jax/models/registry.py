"""Every family, by its `model_type`: the `FAMILIES` of each file in `families/`.

To import all those files would delay every start. So a search imports one after another until it succeeds, and begins
with those whose names are most like the one that it seeks. No two files claim the same name.
"""

import importlib
import pkgutil
from collections.abc import Iterator, MutableMapping
from os.path import commonprefix
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.models import families
from colibri_jax.models.encoders.registry import FILES as ENCODER_FILES
from colibri_jax.models.encoders.registry import encoders_named
from colibri_jax.models.family import Family
from colibri_jax.models.weights import SourceKind

_FILES = [each.name for each in pkgutil.iter_modules(families.__path__)]


class _Registry(MutableMapping[str, Family[Any]]):
    """A program may add families of its own, or put them in place of these."""

    def __init__(self) -> None:
        self._added: dict[str, Family[Any]] = {}

    def likeliest_first(self, name: str) -> Iterator[Family[Any]]:
        """All families. Those of one file keep their order."""
        others = dict(self._added)
        for file in sorted(_FILES, key=lambda file: -_likeness(file, name)):
            for family in importlib.import_module(f"{families.__name__}.{file}").FAMILIES:
                yield others.pop(family.model_type, family)
        yield from others.values()

    def __getitem__(self, model_type: str) -> Family[Any]:
        for family in self.likeliest_first(str(model_type)):
            if family.model_type == model_type:
                return family
        raise KeyError(model_type)

    def __setitem__(self, model_type: str, family: Family[Any]) -> None:
        self._added[model_type] = family

    def __delitem__(self, model_type: str) -> None:
        del self._added[model_type]

    def __iter__(self) -> Iterator[str]:
        return (family.model_type for family in self.likeliest_first(""))

    def __len__(self) -> int:
        return sum(1 for _ in self)


FAMILIES = _Registry()


def find_family(name: object, kind: SourceKind, where: str) -> Family[Any]:
    """The family that a source of this kind calls `name`. Of those that share a name, the first."""
    if isinstance(name, str):
        for family in encoders_named(name) or FAMILIES.likeliest_first(name):
            if {name, name.removesuffix("_text")} & {*_names(family, kind)}:
                return family
    encoders = (family for each in ENCODER_FILES for family in encoders_named(each))
    usual = sorted(
        {_names(family, kind)[0].removesuffix("_embedder") for family in (*FAMILIES.values(), *encoders)} - {""}
    )
    raise ModelError(f"{where} is a {name!r:.60} model, which is not supported. These are: {', '.join(usual)}.")


def _names(family: Family[Any], kind: SourceKind) -> tuple[str, ...]:
    """The usual one first."""
    if kind == "gguf":
        return family.gguf_architecture, *family.other_gguf_architectures
    return family.model_type, *family.other_model_types


def _likeness(file: str, name: str) -> int:
    """How many letters and digits they begin alike with."""
    return len(commonprefix(["".join(filter(str.isalnum, text[:64])) for text in (file, name)]))  # noqa: RUF071
