"""The values that kernels take and give."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
from jaxtyping import Array, Float, Int, UInt8

from colibri_jax.formats.packing import Packing
from colibri_jax.kernels.formulas import Formula, Value, clip, minimum, times_sigmoid

PAGE_TOKENS = 64
SCALE_BYTES = 4  # In an 8-bit cache, each key and value ends with its scale, a float32.
POOLED_FLOATS = 3  # The state of one mean in `Ops.pool`, as cpu/pooling.h has it.
PICKS_PER_KEPT_PICK = 4  # Handicaps leave one in so many of a token's picks as they are, and the best one always.
OUT_OF_THE_RUNNING = -1e30  # A merit below this is that of an expert that is masked, or whose group is dropped.

Activations = Float[Array, "tokens width"]
Count = Int[Array, ""]
Chosen = Int[Array, "tokens count"]  # Ascending, and then -1.
Slab = UInt8[Array, "slots slot_bytes"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Packed rows of a matrix, where they lie: `place` is a slot of the slab and a byte offset into it."""

    slab: Slab
    place: Int[Array, " 2"]
    packing: Packing = field(metadata={"static": True})


# A matrix is its runs of rows, in order; a large one lies in several blocks.
Matrix = tuple[Rows, ...]
Biases = Sequence[Array | None]  # One for each matrix of a product.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    """Those of a layer's experts that lie in one slab and are packed alike.

    `places` has a row for every expert of the layer: its slot, or -1 when it is not here, then the byte
    offsets of its gate, up and down matrices. An expert without a gate has its up matrix in both places.
    """

    slab: Slab
    places: Int[Array, "experts 4"]
    packings: tuple[Packing, ...] = field(metadata={"static": True})
    biases: tuple[Array, ...] = ()  # If they have any: those of the three matrices, each for one expert after another.


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's activation: gate and up are clamped, the sigmoid is steeper, and up gains 1."""

    slope: float
    limit: float

    @property
    def activation(self) -> Formula:
        def clamped(gate: Value, up: Value) -> Value:
            gate = minimum(self.limit, gate)
            return times_sigmoid(gate, gate * self.slope) * (clip(up, -self.limit, self.limit) + 1)

        return Formula.of(clamped)


@dataclass(frozen=True)
class Router:
    """How scores become a choice of experts and their weights."""

    normalizes: bool = True  # Whether the chosen experts' weights add up to `scale`.
    scale: float = 1.0
    is_sigmoid: bool = False  # Or else a softmax. A sigmoid's bias sways the choice and not the weights.
    groups: int = 1
    kept_groups: int = 1  # A token's experts come from this many, each as good as its two best.


PLAIN_ROUTER = Router()


class Heads(NamedTuple):
    """For a rotation that covers only the start or the end of each head."""

    query_width: int
    key_width: int
    at_end: bool = False


class Entries(NamedTuple):
    """Those vectors of a paged cache that each token sees: all that are complete, or the latest, or some chosen ones.

    An *entry* stands for `ratio` tokens, and is complete with the last of them. A cache is `[pages, key-value heads,
    a page's entries, width]`, and may lack the second axis. `Ops.remember` writes it.
    """

    keys: Array
    values: Array | None = None  # Of the same shape. None if the keys are the values too.
    ratio: int = 1
    window: int = 0  # Only the latest so many, of a cache that keeps no more. 0 for all.
    chosen: Chosen | None = None  # The numbers of runs of entries. What is not complete of the last is left out.
    run: int = 1

    @property
    def value_cache(self) -> Array:
        return self.keys if self.values is None else self.values


class Relative(NamedTuple):
    """DeBERTa's disentangled attention: a key and a query for each bucket of distances.

    Query row `r` and key row `k` have the bucket `b = buckets[r - k + n - 1]`, or that of the table's nearer end. Each
    head's score `query[r] . key[k]` then gains `query[r] . keys[b] + key[k] . queries[b]`, before it is scaled.
    """

    keys: Float[Array, "buckets width"]
    queries: Float[Array, "buckets width"]
    buckets: Int[Array, " 2*n-1"]


class Rating(NamedTuple):
    """How an indexer rates entries."""

    block: int = 1  # So many neighbours are chosen together, and are as good as their best.
    pinned: int = 0  # So many of the latest blocks are always chosen.
    rectifies: bool = True  # Whether a head's negative score counts as 0.


PLAIN_RATING = Rating()


class Routing(NamedTuple):
    """Each token's experts, best first, and their weights. Padding has expert -1."""

    experts: Int[Array, "tokens top_k"]
    weights: Float[Array, "tokens top_k"]


class Batch(NamedTuple):
    """One step's flat tokens. The real ones come first, and the rest pad them to a bucket size."""

    real_tokens: Count
    sequences: Int[Array, " tokens"]  # A row of `pages`, and of each recurrent state.
    positions: Int[Array, " tokens"]
    pages: Int[Array, "sequences sequence_pages"]  # The page that holds each run of PAGE_TOKENS positions.
    rotation: Float[Array, "tokens 2 pairs"]  # Cosines and sines.
    saves: Int[Array, " tokens"] | None = None  # A row of each recurrent state to copy it to after this token, or -1.
    other_rotations: tuple[Array, ...] = ()  # One for each of the config's `other_ropes`.
    window_pages: Array | None = None  # As `pages`, for the caches that keep only a window. None if they keep all.
    # Only an encoder's step has these: the first row of each token's text and the one after its last, and its marks.
    bounds: Int[Array, "tokens 2"] | None = None
    marks: Int[Array, "tokens marks"] | None = None
    # Where the tokens of a picture see each other: the last position that each token attends to, which is in the cache
    # or in this step. None if that is its own.
    last_seen: Int[Array, " tokens"] | None = None

    def within(self, window: int) -> Self:
        """With the `pages` of a cache that has this window, or none."""
        return self._replace(pages=self.window_pages) if window and self.window_pages is not None else self


def vector_width(cache: Array, axis: int = -1) -> int:
    """Of the cached vectors that lie along this axis."""
    return cache.shape[axis] - (SCALE_BYTES if cache.dtype == "int8" else 0)


def norm_size(x: Activations, weight: Array | None, size: int) -> int:
    """As `Ops.rms_norm` has it."""
    return size or (x.shape[1] if weight is None else weight.size)
