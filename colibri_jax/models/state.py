"""What a layer remembers between steps. The engine allocates, snapshots and rolls back from this alone."""

import math
from dataclasses import dataclass

import jax

from colibri_jax.kernels.operands import PAGE_TOKENS

Shape = tuple[int, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class State:
    # Arrays with one row of this shape for each page of tokens, in the KV precision. Rolled back by forgetting.
    paged: tuple[Shape, ...] = ()
    # Float32 arrays with one row for each sequence, overwritten by every step. Rolled back from a copy.
    recurrent: tuple[Shape, ...] = ()
    # How many of the latest tokens a token attends to, itself included; 0 for all.
    window: int = 0

    def page_bytes(self, itemsize: int) -> int:
        return sum(map(math.prod, self.paged)) * itemsize

    @property
    def sequence_bytes(self) -> int:
        return sum(map(math.prod, self.recurrent)) * 4


def kv_state(kv_heads: int, head_width: int, window: int = 0) -> State:
    """Keys and values. A page of keys is transposed, so that a vector register holds neighbouring positions."""
    return State(paged=((kv_heads, head_width, PAGE_TOKENS), (kv_heads, PAGE_TOKENS, head_width)), window=window)


def latent_state(width: int) -> State:
    """One compressed vector for each token."""
    return State(paged=((PAGE_TOKENS, width),))
