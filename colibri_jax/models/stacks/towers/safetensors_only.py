"""For towers whose mmproj files are not read, because the `gguf` package defines no projector for them."""

from typing import NoReturn

from colibri_jax.errors import ModelError
from colibri_jax.models.header import GgufHeader


def from_gguf(header: GgufHeader) -> NoReturn:
    raise ModelError(f"{header.fields.where}: this vision tower is read only from the model's safetensors.")
