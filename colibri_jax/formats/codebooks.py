"""The codebooks of GGUF's encodings, read from the `gguf` package when one is first needed."""

import functools
from typing import Any

import numpy as np

from colibri_jax.errors import MachineError
from colibri_jax.formats.encoding import Codebook

SIGN = 8  # In a grid's code, the bit that is stored separately from the point.
EIGHTHS = 8  # IQ1's levels are in eighths.


@functools.cache
def levels(name: str) -> Codebook:
    return Codebook(np.array(_definition(name).kvalues, np.int8), np.zeros((0, 4), np.uint8))


@functools.cache
def grid(name: str) -> Codebook:
    """The sign negates a point's value, or in IQ1 the small step that is added to it."""
    definition = _definition(name)
    definition.init_grid()
    values, codes = np.unique(definition.grid, return_inverse=True)
    values = np.pad(values, (0, SIGN - len(values)))
    step = getattr(definition, "delta", None)
    signed = np.concatenate([values + step, values - step]) * EIGHTHS if step else np.concatenate([values, -values])
    return Codebook(signed.astype(np.int8), codes.reshape(definition.grid_shape).astype(np.uint8))


def _definition(name: str) -> Any:
    from gguf import quants  # Slow to import.

    if not hasattr(quants, name.upper()):
        raise MachineError(f"The installed gguf package has no codebook for {name}. Run `pip install -U gguf`.")
    return getattr(quants, name.upper())
