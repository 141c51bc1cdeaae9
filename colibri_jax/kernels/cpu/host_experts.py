"""Experts for a caller that is not XLA, as host_experts.h takes them."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.formats.packing import Packing
from colibri_jax.kernels.cpu.library import INSTRUCTION_SETS, HostExperts, experts_function
from colibri_jax.kernels.cpu.packings import packing_words
from colibri_jax.kernels.formulas import Formula

_INT, _POINTER = ctypes.c_int32, ctypes.c_void_p
_COMPUTE = ctypes.CFUNCTYPE(None, _INT, _INT, _POINTER, _POINTER, _INT, _POINTER, _POINTER, _INT, _INT, _POINTER)


def describe_experts(
    packings: Sequence[Packing], places: Any, activation: Formula, biases: Sequence[Any]
) -> HostExperts:
    """The places and the biases are NumPy's. The result keeps all that it points into."""
    arrays = [packing_words(packings), places, activation.words(), *biases]
    of_packings, of_places, of_formula, *of_biases = (array.ctypes.data for array in arrays)
    described = HostExperts(of_packings, of_places, tuple(of_biases), of_formula)
    described.arrays = arrays
    return described


def compute_on_host(
    instruction_set: str,
    experts: HostExperts,
    blocks: Sequence[NDArray[np.uint8]],
    x: NDArray[np.float32],
    chosen: NDArray[np.int32],
) -> NDArray[np.float32]:
    """As `Ops.experts`, on one thread, with a block for each expert."""
    outputs = np.zeros((*chosen.shape, x.shape[1]), np.float32)
    memory = (_POINTER * len(blocks))(*(block.ctypes.data for block in blocks))
    compute, isa = ctypes.cast(experts_function(), _COMPUTE), INSTRUCTION_SETS.index(instruction_set)
    inputs = x.ctypes.data, chosen.ctypes.data
    compute(isa, 1, ctypes.byref(experts), memory, len(blocks), *inputs, *chosen.shape, outputs.ctypes.data)
    return outputs
