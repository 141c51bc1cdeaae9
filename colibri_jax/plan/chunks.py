"""How many prompt tokens share a pass. A long chunk reads each cold block for many at once, but takes scratch."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from colibri_jax.kernels.backend import Backend
from colibri_jax.plan import footprint
from colibri_jax.plan.split import Splitter
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline

RESIDENT_CHUNK = 512  # With no reads to share among tokens, a longer chunk gains nothing.
CHUNK_SHARE = 1 / 3  # Of what the weights can spare, and of what a user's limit on them saves.


def chunk_sizes(outline: Outline, backend: Backend, settings: Settings, context: int) -> list[int]:
    """The sizes to choose from, ascending. There is one if the size changes the bits, since the budget must not."""
    if outline.config.is_encoder:
        return _sizes_for_whole_texts(backend, settings, context)
    if settings.chunk_tokens or not backend.is_batch_invariant:
        return [settings.chunk_tokens or footprint.SMALL_CHUNK]
    longest = max(footprint.bucket(min(context * settings.batch_size, footprint.BUCKETS[-1])), footprint.SMALL_CHUNK)
    return [size for size in footprint.BUCKETS if footprint.SMALL_CHUNK <= size <= longest]


def _sizes_for_whole_texts(backend: Backend, settings: Settings, context: int) -> list[int]:
    least = footprint.bucket(max(context, footprint.SMALL_CHUNK))
    if settings.chunk_tokens or not backend.is_batch_invariant:
        return [max(settings.chunk_tokens or least, context)]
    return [least, *(size for size in footprint.BUCKETS if size > least)]


def choose_chunk(
    costs: Mapping[int, int], room_bytes: int, splitter: Splitter, passing_bytes: int, is_on_card: bool
) -> int:
    """`costs` are the bytes that each size takes beyond the smallest, out of the weights' `room_bytes`."""
    split = splitter.split(room_bytes)
    is_resident = split.ring_bytes == 0
    spare = room_bytes - max(splitter.total_bytes if is_resident else splitter.least_bytes(), passing_bytes)
    most = spare if is_resident else int(spare * CHUNK_SHARE)
    if not is_on_card:
        untiered = max((cost for size, cost in costs.items() if size <= RESIDENT_CHUNK), default=0)
        if is_resident:
            most = min(most, untiered)
        elif splitter.is_capped or splitter.limit_bytes is not None:
            most = min(most, _paid_by_savings(splitter.descent(split), costs.values(), untiered))
    return max(size for size, cost in costs.items() if cost <= most)


def _paid_by_savings(descent: Sequence[int], costs: Collection[int], untiered_cost: int) -> int:
    """The most that a chunk may cost, if no step down in the weights' memory is to raise the peak."""
    paid = untiered_cost
    for above, below in pairwise(descent):
        most = min(paid + above - below, untiered_cost + int((descent[0] - below) * CHUNK_SHARE))
        paid = max((cost for cost in costs if cost <= most), default=paid)
    return paid
