"""Give each job a sequence of the KV cache that already holds as much of its prompt as can be found."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile

from colibri_jax.engine.cache import CachedSequence, Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.generation.jobs import REWRITTEN_TOKENS
from colibri_jax.generation.prefixes import InMemory, OnDisk
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.windows import pages_for, window_span
from colibri_jax.plan import Plan
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.footprint import state_sizes
from colibri_jax.settings.fields import expand
from colibri_jax.settings.schema import Settings
from colibri_jax.store.files import checksum
from colibri_jax.store.locate import cold_folder
from colibri_jax.store.readers.registry import READERS
from colibri_jax.store.records.prefix_cache import PrefixCache
from colibri_jax.store.store import Store
from colibri_jax.text.tokens import shared_length

log = logging.getLogger(__name__)

# While weights are streamed, an idle sequence gives up its pages once other jobs have taken so many steps.
IDLE_STEPS = 512


def open_prefix_cache(store: Store, plan: Plan, settings: Settings, spills: bool) -> PrefixCache | None:
    """In the `sessions` folder, or with `spills` in a temporary one."""
    can_resume = layout_of(plan).backend.is_batch_invariant
    if not (settings.prefix_reuse and can_resume and settings.sessions_size):
        if settings.sessions:
            log.warning("No KV cache is kept in %s: that takes prefix_reuse, C++ kernels and room.", settings.sessions)
        return None
    manifest, rope = store.manifest, store.outline.config.rope
    has_long_rope = bool(rope.long_frequencies) and plan.context > rope.short_context
    causes = [manifest.digest, manifest.block_checksums, plan.kv_dtype, has_long_rope]
    if settings.prefer_cached:  # An exact run must never resume from its pages, nor from those below.
        causes.append(settings.prefer_cached)
    if (backend := layout_of(plan).backend).trades_accuracy:
        causes.append(backend.name)
    subject = checksum(json.dumps(causes).encode())
    page_bytes, window_bytes, state_bytes = state_sizes(store.outline, plan.kv_dtype)
    sizes = page_bytes, settings.sessions_size, window_bytes, state_bytes
    if settings.sessions:
        sessions = PrefixCache(expand(settings.sessions).absolute(), subject, *sizes)
        if READERS[settings.reader].kernel_caches and plan.cache_bytes:
            # A cached block shows whatever happens to its file, so a page could carry damage into later runs.
            log.warning("No new KV cache is kept in %s: mmap does not verify a cached block again.", settings.sessions)
            sessions.takes_pages = False
        return sessions
    return PrefixCache.temporary(cold_folder(settings.cold_dir), subject, *sizes) if spills else None


def keep_shared(engine: Engine, sequence: CachedSequence, tokens: Sequence[int]) -> int:
    """Roll the sequence back to what it shares with `tokens`, or as near as it can, and give that length."""
    return engine.cache.rollback(sequence, shared_length(sequence.tokens, tokens))


class Sequences:
    """An idle sequence keeps its tokens until another job needs it, and they then go to the prefix cache on disk.

    One that outlasts the process gets each page as soon as it is full, and the last before the job's end is told.

    While weights are streamed, its pages cost other jobs reads. So after `IDLE_STEPS` of their steps it goes to disk
    unasked, and is emptied. If the disk cannot take it, it stays for one more step for each of its tokens: by then,
    keeping it has cost about as much as computing it again would.

    All of this belongs to the scheduler's thread.
    """

    def __init__(self, engine: Engine, prefix_cache: PrefixCache | None) -> None:
        self._engine, self._prefix_cache = engine, prefix_cache
        self.all = [engine.cache.open() for _ in range(engine.plan.batch_size)]
        self.idle = list(self.all)  # The longest idle first.
        self._steps = 0  # One for each job in each pass.
        self._idle_since = dict.fromkeys(self.all, 0)
        self._memory_only: set[CachedSequence] = set()  # Idle ones that the prefix cache did not take whole.

    @property
    def reuses(self) -> bool:
        engine = self._engine
        return (
            engine.settings.prefix_reuse and engine.backend.is_batch_invariant and not engine.taps.needs_each_token_once
        )

    @property
    def prefix_cache(self) -> PrefixCache | None:
        return None if self._engine.is_altered else self._prefix_cache

    def take(self, tokens: Sequence[int]) -> CachedSequence:
        """An idle one, to `prepare` for these tokens."""
        self.idle.remove(sequence := self._cheapest_to_take(tokens))
        return sequence

    def prepare(self, sequence: CachedSequence, tokens: Sequence[int], pause: Callable[[], bool]) -> bool:
        """Give it as many of `tokens` as any sequence or the prefix cache has.

        False if `pause` said so after a page. It is then called again, and goes on from whatever is there by then.
        """
        tokens = tokens if self.reuses else []
        if self._engine.cache.needs_snapshots:
            return self._prepare_from_snapshot(sequence, tokens, pause)
        pages, shared = self._engine.pages, {each: shared_length(each.tokens, tokens) for each in self.all}
        if shared[sequence] < len(sequence.tokens) and not self._save(sequence, pause):
            return False
        keep_shared(self._engine, sequence, tokens)
        source = max(shared, key=shared.__getitem__)
        stored = (
            list(takewhile(lambda page: page.is_whole, self.prefix_cache.find(tokens))) if self.prefix_cache else []
        )
        for index in range(len(sequence.tokens) // PAGE_TOKENS, pages_for(len(tokens))):
            start, end = index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS
            in_memory = min(shared[source], len(source.tokens), end)
            on_disk = start + stored[index].shared if index < len(stored) else 0
            if self.prefix_cache and on_disk > max(in_memory, len(sequence.tokens)):
                if (data := self.prefix_cache.read(stored[index].key)) is None:
                    stored = []  # The later ones went with it.
                else:
                    pages.fill(sequence, index, tokens[start:on_disk], pages.decode(data, is_whole=True))
            if in_memory > len(sequence.tokens):
                pages.fill(sequence, index, tokens[start:in_memory], pages.read(source, index))
            if len(sequence.tokens) < end:
                break
            if pause():
                return False
        return True

    def grew(self, sequence: CachedSequence, before: int) -> None:
        """After a pass, and the rollback of its wrong draft tokens."""
        in_full_pages = len(sequence.tokens) // PAGE_TOKENS * PAGE_TOKENS
        if self.prefix_cache and self.prefix_cache.is_persistent and before < in_full_pages:
            self._put(sequence, in_full_pages, sequence.lasting_snapshots)
        self._steps += 1
        if self._engine.plan.cold_bytes and (overdue := next(filter(self._is_overdue, self.idle), None)):
            self._retire(overdue)

    def give_back(self, sequence: CachedSequence) -> None:
        self._idle_since[sequence] = self._steps
        self._memory_only.discard(sequence)
        self.idle.append(sequence)
        if self.prefix_cache and self.prefix_cache.is_persistent:
            self._save(sequence)

    def reclaim(self) -> None:
        """When no job runs. An interrupt may have left a sequence that is neither idle nor a job's."""
        self.idle += [each for each in self.all if each not in self.idle]

    def forget(self) -> None:
        for sequence in self.all:
            self._engine.cache.rollback(sequence, 0)

    def close(self) -> None:
        if self._prefix_cache:
            self._prefix_cache.close()

    def _prepare_from_snapshot(
        self, sequence: CachedSequence, tokens: Sequence[int], pause: Callable[[], bool]
    ) -> bool:
        """Where more was shared than can be gone on from, a snapshot is taken for the next time."""
        own = InMemory(self._engine, sequence, tokens)
        loses_place = own.shared < len(sequence.tokens) and not _is_next_turn(own)
        if loses_place and not self._save(sequence, pause):
            return False
        prefixes: list[InMemory | OnDisk] = [own]
        prefixes += [InMemory(self._engine, each, tokens) for each in self.all if each is not sequence]
        if self.prefix_cache:
            prefixes.append(OnDisk(self._engine, self.prefix_cache, tokens))
        best = max(prefixes, key=lambda prefix: prefix.length)
        is_next_turn = isinstance(best, InMemory) and _is_next_turn(best)
        sequence.snapshots_due = {} if is_next_turn else {Snapshot.FORK: max(prefix.shared for prefix in prefixes)}
        if best is own:
            self._engine.cache.rollback(sequence, own.length)
            return True
        return self._copy(best, sequence, tokens[: best.length], pause)

    def _copy(
        self, prefix: InMemory | OnDisk, sequence: CachedSequence, tokens: Sequence[int], pause: Callable[[], bool]
    ) -> bool:
        """False after a pause, or a damaged file. The pages that it has by then need not be copied again."""
        cache = self._engine.cache
        # From here on the pages are always copied, and all at once, so that the window is whole.
        closing_page = min([pages_for(len(tokens)) - 1, *window_span(len(tokens), cache.window)])
        first_page = min(shared_length(sequence.tokens, tokens) // PAGE_TOKENS, closing_page)
        for index in range(first_page, pages_for(len(tokens))):
            if (page := prefix.page(index)) is None:
                return False
            self._engine.pages.fill(sequence, index, tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS], page)
            if index < closing_page and pause():
                return False
        return not cache.is_recurrent or prefix.give_state(sequence)

    def _is_overdue(self, sequence: CachedSequence) -> bool:
        patience = IDLE_STEPS + (len(sequence.tokens) if sequence in self._memory_only else 0)
        return bool(sequence.pages) and self._steps - self._idle_since[sequence] >= patience

    def _retire(self, sequence: CachedSequence) -> None:
        """Write one page at each call, so that no answer stalls, and empty the sequence after the last."""
        if self.reuses and sequence not in self._memory_only:
            if not self._save(sequence, pause=lambda: True):
                return
            stored = OnDisk(self._engine, self.prefix_cache, sequence.tokens).length if self.prefix_cache else 0
            if stored < len(sequence.tokens):
                self._memory_only.add(sequence)
                return
        self._engine.cache.rollback(sequence, 0)

    def _cheapest_to_take(self, tokens: Sequence[int]) -> CachedSequence:
        """The one whose conversation these tokens continue, or else an empty one, or else the longest idle."""
        if not self.reuses:  # Its pages are used again, where an empty one would need more.
            return max(self.idle, key=lambda each: len(each.tokens))
        shared = {each: shared_length(each.tokens, tokens) for each in self.idle}
        best = max(self.idle, key=shared.__getitem__)
        if 2 * shared[best] > len(best.tokens):
            return best
        return next((each for each in self.idle if not each.tokens), self.idle[0])

    def _save(self, sequence: CachedSequence, pause: Callable[[], bool] = lambda: False) -> bool:
        """All of it. False if `pause` said so after a page."""
        length = len(sequence.tokens)
        return self._put(sequence, length, {*sequence.lasting_snapshots, length}, pause)

    def _put(
        self, sequence: CachedSequence, length: int, points: set[int], pause: Callable[[], bool] = lambda: False
    ) -> bool:
        """The pages of its first `length` tokens, and then its recurrent state at these points."""
        if not self.prefix_cache:
            return True
        cache, pages, tokens = self._engine.cache, self._engine.pages, sequence.tokens[:length]

        def page(index: int) -> Iterable[memoryview]:
            return (part.data for part in pages.read(sequence, index).parts)

        def state(point: int) -> Iterable[memoryview]:
            return (part.data for part in pages.read_state(sequence, point))

        if not self.prefix_cache.put(tokens, page, pause, partial(pages.is_whole, sequence)):
            return False
        if cache.is_recurrent:
            resumable = [point for point in points if cache.resumable_length(sequence, point) == point]
            self.prefix_cache.put_states(tokens, resumable, state)
        return True


def _is_next_turn(prefix: InMemory) -> bool:
    """A conversation's next turn parts from it within the answer or the round, where no other prompt will."""
    snapshots = prefix.sequence.snapshots
    prompt_end = snapshots.get(Snapshot.PROMPT, math.inf) + REWRITTEN_TOKENS
    return prefix.shared >= prompt_end or prefix.length == snapshots.get(Snapshot.ROUND)
