"""What `--quantize` says: an encoding for the whole model, for some of its parts, or both."""

from collections.abc import Mapping
from dataclasses import dataclass

from colibri_jax.errors import SettingsError

TARGETS = ("q8_0", "q4_0", "q6_k", "q5_k", "q4_k")
PARTS = ("experts", "dense", "embedding", "output")


@dataclass(frozen=True)
class Mix:
    rest: str | None  # For the parts that are not named.
    parts: Mapping[str, str]

    def __str__(self) -> str:
        """The one spelling, which manifests and the names of stores hold."""
        named = [f"{part}={self.parts[part]}" for part in PARTS if part in self.parts]
        return ",".join([self.rest, *named] if self.rest else named)


def parse_mix(value: object) -> Mix:
    """From text such as `q4_k`, `experts=q4_k,dense=q8_0` or `q4_k,output=q8_0`."""
    chosen: dict[str, str] = {}
    for item in str(value).split(","):
        part, equals, encoding = (word.strip() for word in item.lower().rpartition("="))
        if equals and part not in PARTS:
            raise SettingsError(f"{part!r:.40} is not a part of a model. These are: {', '.join(PARTS)}.")
        if encoding not in TARGETS:
            raise SettingsError(
                f"Cannot quantize to {encoding!r:.40}. Choose one of {', '.join(TARGETS)}, for the whole model or by "
                "part, as in experts=q4_k,dense=q8_0."
            )
        if part in chosen:
            raise SettingsError(f"{value!r:.80} has two encodings for {part or 'the whole model'}. Keep one.")
        chosen[part] = encoding
    return Mix(chosen.pop("", None), chosen)


def canonical_mix(value: object) -> str:
    return str(parse_mix(value))
