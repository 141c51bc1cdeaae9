"""Turn floating-point rows into a smaller encoding."""

import numpy as np
from numpy.typing import NDArray

from colibri_jax.formats.k_quantizers import QUANTIZERS
from colibri_jax.formats.registry import ENCODINGS

BATCH_GROUPS = 256  # A search passes over its groups a hundred times, so they should stay in the CPU's cache.


def quantize(rows: NDArray[np.float32], encoding: str) -> NDArray[np.uint8]:
    """`[rows, columns]` of finite weights as `[rows, row bytes]`. A group's bytes depend on its own weights alone."""
    if search := QUANTIZERS.get(encoding):
        groups = rows.reshape(-1, ENCODINGS[encoding].group_weights)
        batches = [search(groups[first : first + BATCH_GROUPS]) for first in range(0, len(groups), BATCH_GROUPS)]
        return np.concatenate(batches).reshape(len(rows), -1)
    import gguf  # Slow to import, and only `--quantize` needs it.

    return gguf.quantize(rows, gguf.GGMLQuantizationType(ENCODINGS[encoding].ggml_type)).view(np.uint8)
