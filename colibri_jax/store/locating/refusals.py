"""Settings that do not go with a kind of model."""

from colibri_jax.errors import SettingsError
from colibri_jax.store.manifest import Manifest


def require_encodings(name: object, manifest: Manifest, quantize: str | None) -> None:
    if quantize not in (None, manifest.source.quantize):
        raise SettingsError(
            f"{name} is a store, whose encodings are fixed. Leave out --quantize, or pass the original model."
        )


def refuse_in_place(model: object, in_place: bool) -> None:
    """For a model that is no GGUF on this machine."""
    if in_place:
        raise SettingsError(
            f"in_place takes a GGUF file on this machine, and {model} is none. Pass one, or leave out --in-place."
        )
