"""A source's description of its model, read with checks."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from colibri_jax.errors import ModelError

MAX_COUNT = 1 << 26  # Above any width, vocabulary or context in use.

# Families derive `Fields` from one another as they like, so no one of those sees all the questions.
_ASKED: ContextVar[set[str] | None] = ContextVar("asked", default=None)


@contextmanager
def keys_asked() -> Iterator[set[str]]:
    """Collects the keys that this thread asks of any `Fields`."""
    asked: set[str] = set()
    token = _ASKED.set(asked)
    try:
        yield asked
    finally:
        _ASKED.reset(token)


@dataclass(frozen=True)
class Fields:
    """The keys of a config.json, or of a GGUF's metadata. A null counts as absent."""

    values: Mapping[str, Any]
    where: str

    def get(self, key: str, default: Any = None) -> Any:
        if (asked := _ASKED.get()) is not None:
            asked.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, most: int = MAX_COUNT) -> int:
        return self._checked(
            key, default, f"a whole number from 1 to {most}", lambda v: type(v) is int and 0 < v <= most
        )

    def optional_count(self, key: str, most: int = MAX_COUNT) -> int:
        """0 if it is that, or absent."""
        return self.count(key, most=most) if self.get(key) else 0

    def uniform_count(self, key: str, default: int | None = None) -> int:
        """A count, or a list of one for each layer in which all agree. A 0 is for a layer that lacks that part."""
        if not isinstance(value := self.get(key), list):
            return default if value == 0 and default else self.count(key, default)
        counts = set(self.items(key, int)) - {0}
        if len(counts) > 1:
            raise ModelError(
                f"{self.where}: {key} differs between layers ({min(counts)} to {max(counts)}), which is not supported "
                "for this architecture."
            )
        return Fields({key: max(counts, default=None)}, self.where).count(key, default)

    def items(self, key: str, kind: type) -> list[Any]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, kind) for item in value)

        return self._checked(key, [], f"a list of {kind.__name__}", valid)

    def with_defaults(self, **defaults: Any) -> "Fields":
        return Fields(defaults | {key: value for key, value in self.values.items() if value is not None}, self.where)

    def overridden(self, values: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **values}, self.where)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, "a positive number", _is_positive))

    def numbers(self, key: str, length: int) -> list[float]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == length and all(map(_is_positive, value))

        return self._checked(key, None, f"a list of {length} positive numbers", valid)

    def section(self, key: str) -> "Fields":
        return Fields(self._checked(key, {}, "a mapping", lambda v: isinstance(v, dict)), f"{self.where}, {key}")

    def _checked(self, key: str, default: Any, wanted: str, valid: Callable[[Any], bool]) -> Any:
        value = self.get(key, default)
        if not valid(value):
            found = "is missing" if value is None else f"is {value!r:.60}"
            raise ModelError(f"{self.where}: {key} {found}; it must be {wanted}.")
        return value


@dataclass(frozen=True)
class GgufHeader:
    """What a family needs from a GGUF to know its config."""

    fields: Fields  # The keys under the architecture's prefix, without it.
    shapes: Mapping[str, tuple[int, ...]]  # Every tensor, outermost axis first.
    read_vector: Callable[[str], list[float]]  # The values of a small tensor.

    def overridden(self, values: Mapping[str, Any]) -> "GgufHeader":
        return replace(self, fields=self.fields.overridden(values))


def require(fields: Fields, key: str, supported: Collection[Any]) -> None:
    """Refuse a variant of the architecture that the engine would compute wrongly."""
    if (value := fields.get(key)) is not None and value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ModelError(f"{fields.where}: {key} = {value!r:.60} is not supported; only {choices} is.")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max
