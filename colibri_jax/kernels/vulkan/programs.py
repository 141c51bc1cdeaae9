"""Which experts a Vulkan device computes, and the shaders' constants for each kind of them."""

import ctypes
import functools
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from colibri_jax.formats.packing import Packing
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.cuda.modules import ARITHMETIC
from colibri_jax.kernels.formulas import Formula, Operation
from colibri_jax.kernels.vulkan import library

# Those of shaders/encodings.glsl, with the bits that the CPU's kernels give to a weight's byte.
_INTEGER_BITS = {
    "q2_k": 2,
    "q3_k": 3,
    "q4_k": 4,
    "q5_k": 5,
    "q6_k": 6,
    "q4_0": 4,
    "q4_1": 4,
    "q5_0": 5,
    "q5_1": 5,
    "q8_0": 8,
    "mxfp4": 5,
    "iq4_nl": 8,
    "iq4_xs": 8,
}
FLOAT_ENCODINGS = ("f16", "bf16", "f32")
DEVICE_ENCODINGS = (*_INTEGER_BITS, *FLOAT_ENCODINGS)
_LACKING_OPERATIONS = (Operation.SQRT, Operation.LOG1P)
_IDENTITY = Formula(1, ())


class Fusion(IntEnum):
    """How a shader rounds `a * b + c`."""

    BY_DEVICE = 0
    BY_STEPS = 1  # Once, from some thirty sums and products, on a device whose own instruction rounds twice.
    NONE = 2  # Twice, as the portable kernels do.


class Arithmetic(NamedTuple):
    instruction_set: str  # Whose bits are wanted.
    fusion: Fusion
    uses_dot_products: bool


class ExpertKind(NamedTuple):
    packings: tuple[Packing, ...]  # Of the gate, the up and the down.
    activation: Formula
    has_biases: bool

    @property
    def obstacle(self) -> str:
        """Why such experts stay on the CPU. Empty if they need not."""
        gate, up, _ = (packing.encoding for packing in self.packings)
        if lacking := sorted({packing.encoding for packing in self.packings} - set(DEVICE_ENCODINGS)):
            return f"there is no shader for {' or '.join(lacking)}"
        if (gate in FLOAT_ENCODINGS) != (up in FLOAT_ENCODINGS):
            return f"no shader takes a gate in {gate} with an up in {up}"
        if any(step.operation in _LACKING_OPERATIONS for step in self.activation.steps):
            return "there is no shader for their activation"
        return ""


def fusions_for(instruction_set: str) -> tuple[Fusion, ...]:
    """Those that may give its bits, the fastest first."""
    return (Fusion.BY_DEVICE, Fusion.BY_STEPS) if ARITHMETIC[instruction_set]["kFuses"] else (Fusion.NONE,)


def program_of(kind: ExpertKind, arithmetic: Arithmetic) -> library.Program:
    gate, _, down = kind.packings
    products = (
        _product(packing, kind, arithmetic, takes_tokens=index < 2) for index, packing in enumerate(kind.packings)
    )
    return library.Program(
        _prepare(gate, _IDENTITY, arithmetic),
        _prepare(down, kind.activation, arithmetic),
        tuple(products),
        gate.columns,
        gate.rows,
        kind.activation.operand_count > 1,
    )


def _prepare(packing: Packing, formula: Formula, arithmetic: Arithmetic) -> library.Shader:
    """The input for a matrix that is packed so."""
    quantizes, steps = packing.encoding not in FLOAT_ENCODINGS, formula.words()[2:].view(np.uint32).tolist()
    return _shader(
        "prepare", [arithmetic.fusion, packing.columns, quantizes, formula.operand_count, len(formula.steps), *steps]
    )


def _product(packing: Packing, kind: ExpertKind, arithmetic: Arithmetic, takes_tokens: bool) -> library.Shader:
    encoding, bits = ENCODINGS[packing.encoding], _INTEGER_BITS.get(packing.encoding, 0)
    has_offset = bits < 8 or not ARITHMETIC[arithmetic.instruction_set]["kSignedBytes"]
    levels = np.zeros(16, np.uint8)
    if encoding.codebook:
        levels = encoding.codebook().levels.view(np.uint8) + np.uint8(1 << (bits - 1) if has_offset else 0)
    tile = 1  # experts.cc sets it.
    of_matrix = [arithmetic.fusion, tile, packing.rows, packing.columns, kind.has_biases, takes_tokens]
    of_encoding = [encoding.ggml_type, encoding.group_weights, encoding.group_bytes, packing.layout == "panels"]
    name = "product_by_dots" if arithmetic.uses_dot_products else "product"
    return _shader(name, [*of_matrix, *of_encoding, has_offset, *levels.view(np.uint32).tolist()])


def _shader(name: str, constants: Sequence[int]) -> library.Shader:
    code = _code(name)
    return library.Shader(code, (ctypes.c_uint32 * len(constants))(*constants), len(code), len(constants))


@functools.cache
def _code(name: str) -> Any:
    data = (Path(__file__).with_name("spirv") / f"{name}.spv").read_bytes()
    return (ctypes.c_uint32 * (len(data) // 4)).from_buffer_copy(data)
