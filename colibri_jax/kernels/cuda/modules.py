"""The kernels' source, in the modules that are compiled one at a time. A model needs only a few of them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from colibri_jax.formats.packing import Layout
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.cpu.packings import packed_points

FAST_WIDTHS = 64, 128, 256

_FOLDER = Path(__file__).parent
_SHARED_WITH_CPU = (
    "kernel_set.h",
    "encodings.h",
    "codebook_encodings.h",
    "entries.h",
    "formula.h",
    "formula_steps.h",
    "pooling.h",
    "within.h",
)

# How each instruction set of the CPU's kernels adds and rounds. device/arithmetic.h explains the four.
ARITHMETIC = {
    "portable": {"kLanes": 4, "kAddsNeighboursFirst": False, "kFuses": False, "kSignedBytes": True},
    "avx2": {"kLanes": 8, "kAddsNeighboursFirst": False, "kFuses": True, "kSignedBytes": True},
    "avx512bw": {"kLanes": 16, "kAddsNeighboursFirst": False, "kFuses": True, "kSignedBytes": True},
    "avx512": {"kLanes": 16, "kAddsNeighboursFirst": False, "kFuses": True, "kSignedBytes": False},
    "neon": {"kLanes": 4, "kAddsNeighboursFirst": True, "kFuses": True, "kSignedBytes": True},
}
_FLOAT_DECODERS = {"f32": "Float32", "f16": "Float16", "bf16": "BFloat16", "f8_e4m3": "F8_E4M3", "fp8": "Float8"}
_CACHED_TYPES = {"float32": "float", "float16": "unsigned short", "int8": "signed char"}


@dataclass(frozen=True)
class Module:
    """Some files of device/, with what they leave open."""

    instruction_set: str
    files: tuple[str, ...]
    encoding: str | None = None
    layout: Layout | None = None
    cached: str | None = None
    is_latent: bool = False
    fast_width: int = 0  # The widest head that it attends to on the tensor cores.

    @property
    def name(self) -> str:
        parts = "latent" if self.is_latent else self.files[0], self.encoding, self.layout, self.cached, self.fast_width
        return "-".join(str(part) for part in (*parts, self.instruction_set) if part)

    def source(self) -> str:
        constants = {
            **ARITHMETIC[self.instruction_set],
            "kInPanels": self.layout != "rows",
            "kIsLatent": self.is_latent,
            "kFastWidth": self.fast_width,
        }
        lines = [f"constexpr auto {name} = {str(value).lower()};" for name, value in constants.items()]
        if self.cached:
            lines.append(f"using Cached = {_CACHED_TYPES[self.cached]};")
        if self.encoding:
            lines += [f"#define COLIBRI_{name} {value}" for name, value in _decoder(self.encoding).items()]
        return "\n".join([*lines, *(f'#include "{file}.cu"' for file in self.files), ""])


@dataclass(frozen=True)
class Modules:
    """Those that give the bits of one instruction set."""

    instruction_set: str
    attends_fast: bool = False  # Then attention gives other bits, unless it is latent or very wide.

    @property
    def common(self) -> Module:
        files = "rows", "formulas", "inputs", "routing", "recurrent", "transfers", "within"
        return Module(self.instruction_set, files)

    def products(self, encoding: str, layout: Layout) -> Module:
        return Module(self.instruction_set, ("products",), encoding, layout)

    def attention(self, cached: DTypeLike, is_latent: bool, head_width: int = 0) -> Module:
        files, dtype = ("attention", "remember"), np.dtype(cached).name
        if is_latent:
            return Module(self.instruction_set, (*files, "indexer"), cached=dtype, is_latent=True)
        if self.attends_fast and head_width <= FAST_WIDTHS[-1]:
            fast_width = min(width for width in FAST_WIDTHS if width >= head_width)
            return Module(self.instruction_set, ("fast_attention", "remember"), cached=dtype, fast_width=fast_width)
        return Module(self.instruction_set, files, cached=dtype)


def is_float(encoding: str) -> bool:
    """Whether its products take floats, and not runs of bytes."""
    return encoding in _FLOAT_DECODERS


@functools.cache
def headers() -> Mapping[str, str]:
    """Every file that a module may include, by name."""
    paths = [*_FOLDER.glob("device/*.*"), *(_FOLDER.with_name("cpu") / name for name in _SHARED_WITH_CPU)]
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(paths)}


def _decoder(encoding: str) -> dict[str, str]:
    codebook = make() if (make := ENCODINGS[encoding].codebook) else None
    return {
        "ENCODING": _FLOAT_DECODERS.get(encoding, encoding.upper()),
        "LEVELS": ",".join(map(str, codebook.levels)) if codebook else "",
        "POINTS": ",".join(map(str, packed_points(codebook).view("<u2").ravel())) if codebook else "",
    }
