"""What a layer remembers between steps. The engine allocates, snapshots and rolls back from this alone."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from colibri_jax.kernels.operands import PAGE_TOKENS, POOLED_FLOATS, SCALE_BYTES

Shape = tuple[int, ...]

SNAPSHOTS = 4  # Copies of its recurrent state that a sequence may keep.
MAX_TAPS = 64  # Of a convolution.
KV_DTYPES = {"q8": np.int8, "f16": np.float16, "f32": np.float32}


class Paged(NamedTuple):
    shape: Shape  # Of one page.
    vector_axis: int  # Along which one token's key or value lies.
    holds_entries: bool = False  # Whether `Ops.remember` writes it, or else `Ops.attend`.
    is_windowed: bool = False  # Whether only the latest `State.window` tokens are read, by `Batch.window_pages`.
    chosen_tokens: int = 0  # If an indexer chooses what a token reads of it, for how many tokens at most.

    def shape_in(self, dtype: DTypeLike) -> Shape:
        extra = SCALE_BYTES if dtype == np.int8 else 0
        return tuple(size + extra * (axis == self.vector_axis) for axis, size in enumerate(self.shape))

    def page_bytes(self, dtype: DTypeLike) -> int:
        return math.prod(self.shape_in(dtype)) * np.dtype(dtype).itemsize


@jax.tree_util.register_static
@dataclass(frozen=True)
class State:
    # Arrays with one row for each page of tokens, in the KV precision. Rolled back by forgetting.
    paged: tuple[Paged, ...] = ()
    # Float32 arrays with one row for each sequence and each snapshot, overwritten by every token.
    recurrent: tuple[Shape, ...] = ()
    # How many of the latest tokens a token attends to, itself included; 0 for all.
    window: int = 0

    def __add__(self, other: "State") -> "State":
        """Both in one layer. Its arrays are all the paged ones, and then all the recurrent ones."""
        return State(self.paged + other.paged, self.recurrent + other.recurrent, max(self.window, other.window))

    def sparse(self, chosen_tokens: int) -> "State":
        """As the state of keys and values among which an indexer chooses. Only the planner's speeds depend on that."""
        return replace(self, paged=tuple(paged._replace(chosen_tokens=chosen_tokens) for paged in self.paged))

    def page_bytes(self, dtype: DTypeLike) -> int:
        return sum(paged.page_bytes(dtype) for paged in self.paged)

    def windowed_page_bytes(self, dtype: DTypeLike) -> int:
        """The part of `page_bytes` that is in arrays with a window."""
        return sum(paged.page_bytes(dtype) for paged in self.paged if paged.is_windowed)

    @property
    def recurrent_bytes(self) -> int:
        return sum(map(math.prod, self.recurrent)) * 4

    @property
    def sequence_bytes(self) -> int:
        return self.recurrent_bytes * (1 + SNAPSHOTS)


def kv_state(kv_heads: int, head_width: int, window: int = 0, value_width: int = 0) -> State:
    """Keys and values. A page of keys is transposed, so that a vector register holds neighbouring positions."""
    keys = Paged((kv_heads, head_width, PAGE_TOKENS), 1, is_windowed=bool(window))
    values = Paged((kv_heads, PAGE_TOKENS, value_width or head_width), 2, is_windowed=bool(window))
    return State(paged=(keys, values), window=window)


def latent_state(*widths: int) -> State:
    """One vector of each width for each token."""
    return State(paged=tuple(Paged((PAGE_TOKENS, width), 1, holds_entries=True) for width in widths))


def entry_state(width: int, kv_heads: int = 1, ratio: int = 1, window: int = 0) -> State:
    """One cache of `Entries`. Only one with an entry for each token may have a window."""
    shape = kv_heads, math.ceil(PAGE_TOKENS / ratio), width
    return State(paged=(Paged(shape, 2, holds_entries=True, is_windowed=bool(window)),), window=window)


def convolution_state(channels: int, taps: int, dilation: int = 1) -> State:
    return State(recurrent=((channels, (taps - 1) * dilation),))


def pooling_state(channels: int, overlaps: bool = False) -> State:
    return State(recurrent=((channels, 2 if overlaps else 1, POOLED_FLOATS),))
