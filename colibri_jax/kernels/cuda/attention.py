"""The launches of attention over the paged cache."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from colibri_jax.kernels.cuda.launches import THREADS, TILE, WARP, Buffer, Call, Launch, blocks
from colibri_jax.kernels.cuda.modules import Module, Modules
from colibri_jax.kernels.cuda.products import FEW_TOKENS
from colibri_jax.kernels.operands import PAGE_TOKENS, Batch, Entries, Rating, vector_width
from colibri_jax.notation.sizes import MIB

MOST_SCORES_BYTES = 64 * MIB  # Tokens that keep more scores than this take turns.
_BUSY_BLOCKS = 512  # So many keep any GPU busy. Each takes further pages in turn.
_WEIGHED_ROWS, _WEIGHED_COLUMNS = 8, 16
_FAST_THREADS = 128


class _Entries(NamedTuple):
    """As in ../cpu/entries.h."""

    keys: Buffer | None = None
    values: Buffer | None = None
    pages: Buffer | None = None
    chosen: Buffer | None = None
    sequence_pages: int = 0
    page_entries: int = 0
    ratio: int = 1
    window: int = 0
    most_chosen: int = 0
    run: int = 1

    @property
    def most_seen(self) -> int:
        held = self.sequence_pages * PAGE_TOKENS // self.ratio
        return min(self.most_chosen * self.run or self.window or held, held)


class _Attention(NamedTuple):
    """As in device/cache.h."""

    parts: tuple[_Entries, _Entries]
    places: tuple[Buffer, ...]  # The count of real tokens, their sequences and their positions.
    tokens: int
    heads: int
    kv_heads: int
    width: int
    value_width: int = 0
    queries: Buffer | None = None
    new_keys: Buffer | None = None
    new_values: Buffer | None = None
    sinks: Buffer | None = None
    age_biases: Buffer | None = None
    last_seen: Buffer | None = None
    outputs: Buffer | None = None
    scores: Buffer | None = None
    first_token: int = 0
    sink_stride: int = 0
    biased_ages: int = 0
    is_chunked: bool = False
    kept_floats: int = 0
    scale: float = 1.0


def attend(
    modules: Modules,
    queries: Array,
    keys: Array | None,
    values: Array | None,
    cache: tuple[Array, ...],
    batch: Batch,
    scale: float,
    window: int,
    sinks: Array | None,
    age_biases: Array | None,
    is_chunked: bool,
) -> tuple[Array, tuple[Array, ...]]:
    call, width = Call(), vector_width(cache[0], axis=2)
    key_cache, value_cache = map(call.in_place, cache)
    part = _Entries(key_cache, value_cache, call.operand(batch.pages), None, batch.pages.shape[1], window=window)
    step = _step(call, [part], batch, queries.shape[1] // width, cache[0].shape[1], width)._replace(
        value_width=vector_width(cache[1]),
        queries=call.operand(queries),
        new_keys=call.optional(keys),
        new_values=call.optional(values),
        sinks=call.optional(sinks),
        sink_stride=sinks.shape[1] if sinks is not None and sinks.ndim == 2 else 0,
        age_biases=call.optional(age_biases),
        biased_ages=0 if age_biases is None else age_biases.shape[2],
        last_seen=call.optional(batch.last_seen),
        is_chunked=is_chunked,
        scale=float(scale),
    )
    module = modules.attention(cache[0].dtype, is_latent=False, head_width=width)
    outputs, *new_cache = _attend(call, module, step, batch.pages.shape[1], key_cache, value_cache)
    return outputs, tuple(new_cache)


def remember(modules: Modules, entries: Entries, vectors: Array, batch: Batch) -> Array:
    call = Call()
    cache = call.in_place(entries.keys)
    step = _entries_step(call, [entries], batch, vectors, written=cache)._replace(new_keys=call.operand(vectors))
    return call.launch([_remember(modules.attention(entries.keys.dtype, is_latent=True), step)], cache)[0]


def attend_to(
    modules: Modules,
    queries: Array,
    parts: Sequence[Entries],
    batch: Batch,
    scale: float,
    value_width: int,
    sinks: Array | None,
) -> Array:
    call = Call()
    step = _entries_step(call, parts, batch, queries)._replace(
        value_width=value_width, queries=call.operand(queries), sinks=call.optional(sinks), scale=float(scale)
    )
    return _attend(call, modules.attention(parts[0].keys.dtype, is_latent=True), step, _pages_seen(step))[0]


def choose(
    modules: Modules, queries: Array, weights: Array, among: Entries, batch: Batch, count: int, rating: Rating
) -> Array:
    call, module = Call(), modules.attention(among.keys.dtype, is_latent=True)
    step = _entries_step(call, [among], batch, queries)._replace(queries=call.operand(queries))
    head_weights, chosen = call.operand(weights), call.result((step.tokens, count), np.int32)
    launches, pages = [], _pages_seen(step)
    for part in _in_turns(call, step, 1, pages * PAGE_TOKENS):
        indexing, grid = (part, head_weights, chosen, count, rating), (part.tokens, _page_blocks(pages, part.tokens))
        launches.append(Launch(module, "rate_entries", grid, THREADS, indexing))
        launches.append(Launch(module, "keep_best", (part.tokens,), THREADS, indexing))
    return call.launch(launches, chosen)[0]


def _step(call: Call, parts: Sequence[_Entries], batch: Batch, heads: int, kv_heads: int, width: int) -> _Attention:
    first, second = (*parts, _Entries())[:2]
    places = tuple(map(call.operand, (batch.real_tokens, batch.sequences, batch.positions)))
    return _Attention((first, second), places, len(batch.positions), heads, kv_heads, width)


def _entries_step(
    call: Call, parts: Sequence[Entries], batch: Batch, vectors: Array, written: Buffer | None = None
) -> _Attention:
    """`vectors` has one for each head."""
    described = [
        _Entries(
            keys=written or call.operand(part.keys),
            values=written or call.operand(part.value_cache),
            pages=call.operand(batch.within(part.window).pages),
            chosen=call.optional(part.chosen),
            sequence_pages=batch.pages.shape[1],
            page_entries=part.keys.shape[-2],
            ratio=part.ratio,
            window=part.window,
            most_chosen=0 if part.chosen is None else part.chosen.shape[1],
            run=part.run,
        )
        for part in parts
    ]
    kv_heads, width = math.prod(parts[0].keys.shape[1:-2]), vector_width(parts[0].keys)
    return _step(call, described, batch, vectors.shape[1] // width, kv_heads, width)


def _attend(call: Call, module: Module, step: _Attention, pages: int, *caches: Buffer) -> list[Array]:
    """Gives the outputs, and then the caches. A row sees entries in at most so many `pages`."""
    outputs = call.result((step.tokens, step.heads * step.value_width))
    step = step._replace(outputs=outputs)
    # A page leaves its weighted values, their peak and their total; or its scores and their peak.
    page_floats = step.width + 2 if module.fast_width else PAGE_TOKENS + 1
    parts = _in_turns(call, step, step.heads, pages * page_floats) if step.tokens <= FEW_TOKENS else [step]
    launches_of = _fast_launches if module.fast_width else _exact_launches
    launches = [launch for part in parts for launch in launches_of(module, part, pages)]
    return call.launch([_remember(module, step), *launches], outputs, *caches)


def _exact_launches(module: Module, step: _Attention, pages: int) -> list[Launch]:
    if not step.scores:
        function, columns = ("attend_narrow", 2 * TILE) if step.value_width <= 2 * TILE else ("attend_wide", 4 * TILE)
        return [Launch(module, function, (*_tiles(step), blocks(step.value_width, columns)), THREADS, step)]
    head_blocks = step.kv_heads * blocks(step.heads // step.kv_heads, _WEIGHED_ROWS)
    weighing = head_blocks, blocks(step.value_width, _WEIGHED_COLUMNS), step.tokens
    return [
        Launch(module, "score", (*_tiles(step), _page_blocks(pages, step.kv_heads)), THREADS, step),
        Launch(module, "weigh", weighing, _WEIGHED_ROWS * _WEIGHED_COLUMNS, step),
    ]


def _fast_launches(module: Module, step: _Attention, pages: int) -> list[Launch]:
    if not step.scores:
        return [Launch(module, "attend_fast", _tiles(step), _FAST_THREADS, step)]
    return [
        Launch(module, "attend_to_pages", (*_tiles(step), _page_blocks(pages, step.kv_heads)), _FAST_THREADS, step),
        Launch(module, "merge_pages", (step.heads, step.tokens), module.fast_width, step),
    ]


def _tiles(step: _Attention) -> tuple[int, int]:
    return blocks(step.tokens * step.heads // step.kv_heads, TILE), step.kv_heads


def _remember(module: Module, step: _Attention) -> Launch:
    return Launch(module, "remember", (step.tokens, step.kv_heads, 2 if step.new_values else 1), WARP, step)


def _in_turns(call: Call, step: _Attention, token_rows: int, kept_floats: int) -> Iterator[_Attention]:
    """Parts of the step that keep their scores in one buffer, one after another."""
    at_once = min(max(MOST_SCORES_BYTES // (4 * token_rows * kept_floats), 1), step.tokens)
    step = step._replace(scores=call.result((at_once * token_rows, kept_floats)), kept_floats=kept_floats)
    for first in range(0, step.tokens, at_once):
        yield step._replace(first_token=first, tokens=min(at_once, step.tokens - first))


def _pages_seen(step: _Attention) -> int:
    return max(blocks(sum(part.most_seen for part in step.parts), PAGE_TOKENS), 1)


def _page_blocks(pages: int, other_blocks: int) -> int:
    return min(pages, blocks(_BUSY_BLOCKS, other_blocks))
