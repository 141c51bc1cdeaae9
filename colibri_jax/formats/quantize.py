"""Turn floating-point rows into a smaller encoding."""

import numpy as np
from numpy.typing import NDArray

from colibri_jax.formats.registry import ENCODINGS

TARGETS = ("q8_0", "q4_0")


def quantize(rows: NDArray[np.float32], encoding: str) -> NDArray[np.uint8]:
    """`[rows, columns]` as `[rows, row bytes]`, with the rounding that llama.cpp's own quantizer uses."""
    import gguf  # Slow to import, and only `--quantize` needs it.

    return gguf.quantize(rows, gguf.GGMLQuantizationType(ENCODINGS[encoding].ggml_type)).view(np.uint8)
