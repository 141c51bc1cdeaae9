"""Which encoding a matrix gets in a store."""

from colibri_jax.errors import SettingsError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.weights import Weight
from colibri_jax.store.source import FLOATS, Tensor


def stored_encoding(weight: Weight, tensor: Tensor, target: str | None) -> str:
    if target and tensor.encoding not in FLOATS:
        raise SettingsError(
            f"{tensor.path} is already quantized ({tensor.name} is {tensor.encoding}), and quantizing twice would "
            "lose more. Leave out --quantize, or pass the model's floating-point weights."
        )
    return target if target and tensor.shape[-1] % ENCODINGS[target].group_weights == 0 else tensor.encoding
