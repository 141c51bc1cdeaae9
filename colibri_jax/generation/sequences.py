"""Give each job a sequence of the KV cache that already holds as much of its prompt as can be found."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from colibri_jax.engine.cache import CachedSequence, Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.generation.jobs import REWRITTEN_TOKENS
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.plan import Plan
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.footprint import kv_bytes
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
    is_paged = not store.outline.is_recurrent
    can_resume = layout_of(plan).backend.is_batch_invariant
    if not (settings.prefix_reuse and can_resume and settings.sessions_size and is_paged):
        if settings.sessions:
            log.warning(
                "No KV cache is kept in %s: that takes prefix_reuse, C++ kernels, room, and no recurrent layers.",
                settings.sessions,
            )
        return None
    manifest, rope = store.manifest, store.outline.config.rope
    has_long_rope = bool(rope.long_frequencies) and plan.context > rope.short_context
    causes = [manifest.digest, manifest.block_checksums, plan.kv_dtype, has_long_rope]
    if settings.prefer_cached:  # An exact run must never resume from its pages, nor from those below.
        causes.append(settings.prefer_cached)
    if (backend := layout_of(plan).backend).trades_accuracy:
        causes.append(backend.name)
    subject = checksum(json.dumps(causes).encode())
    sizes = kv_bytes(store.outline, PAGE_TOKENS, plan.kv_dtype), settings.sessions_size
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
        return self._engine.settings.prefix_reuse and self._engine.backend.is_batch_invariant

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
        shared = {each: shared_length(each.tokens, tokens) for each in self.all}
        if self._engine.cache.is_recurrent:
            return self._prepare_recurrent(sequence, tokens, shared)
        if shared[sequence] < len(sequence.tokens) and not self._save(sequence, len(sequence.tokens), pause):
            return False
        keep_shared(self._engine, sequence, tokens)
        source = max(shared, key=shared.__getitem__)
        stored = self.prefix_cache.find(tokens) if self.prefix_cache else []
        for index in range(len(sequence.tokens) // PAGE_TOKENS, -(-len(tokens) // PAGE_TOKENS)):
            start, end = index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS
            in_memory = min(shared[source], len(source.tokens), end)
            on_disk = start + stored[index].shared if index < len(stored) else 0
            is_better = on_disk > max(in_memory, len(sequence.tokens))
            if is_better and self.prefix_cache and (data := self.prefix_cache.read(stored[index].key)):
                self._fill(sequence, tokens[start:on_disk], start, self._engine.pages.parts_of(data))
            if in_memory > len(sequence.tokens):
                self._fill(sequence, tokens[start:in_memory], start, self._engine.pages.read(source.pages[index]))
            if len(sequence.tokens) < end:
                break
            if pause():
                return False
        return True

    def grew(self, sequence: CachedSequence, before: int) -> None:
        """After a pass, and the rollback of its wrong draft tokens."""
        in_full_pages = len(sequence.tokens) // PAGE_TOKENS * PAGE_TOKENS
        if self.prefix_cache and self.prefix_cache.is_persistent and before < in_full_pages:
            self._save(sequence, in_full_pages)
        self._steps += 1
        if self._engine.plan.cold_bytes and (overdue := next(filter(self._is_overdue, self.idle), None)):
            self._retire(overdue)

    def give_back(self, sequence: CachedSequence) -> None:
        self._idle_since[sequence] = self._steps
        self._memory_only.discard(sequence)
        self.idle.append(sequence)
        if self.prefix_cache and self.prefix_cache.is_persistent:
            self._save(sequence, len(sequence.tokens))

    def reclaim(self) -> None:
        """When no job runs. An interrupt may have left a sequence that is neither idle nor a job's."""
        self.idle += [each for each in self.all if each not in self.idle]

    def forget(self) -> None:
        for sequence in self.all:
            self._engine.cache.rollback(sequence, 0)

    def close(self) -> None:
        if self._prefix_cache:
            self._prefix_cache.close()

    def _prepare_recurrent(
        self, sequence: CachedSequence, tokens: Sequence[int], shared: dict[CachedSequence, int]
    ) -> bool:
        """It starts from a snapshot. Where more was shared than any snapshot holds, one is taken for the next time."""
        cache = self._engine.cache
        source = max([sequence, *shared], key=lambda each: cache.resumable_length(each, shared[each]))
        length = cache.resumable_length(source, shared[source])
        # A conversation's next turn parts from it within the answer or the round, where no other prompt will.
        prompt_end = source.snapshots.get(Snapshot.PROMPT, math.inf) + REWRITTEN_TOKENS
        is_next_turn = shared[source] >= prompt_end or length == source.snapshots.get(Snapshot.ROUND)
        sequence.snapshots_due = {} if is_next_turn else {Snapshot.FORK: max(shared.values())}
        cache.rollback(sequence, length if source is sequence else 0)
        if source is not sequence:
            try:
                for start in range(0, length, PAGE_TOKENS):
                    parts = self._engine.pages.read(source.pages[start // PAGE_TOKENS])
                    self._fill(sequence, tokens[start : min(start + PAGE_TOKENS, length)], start, parts)
            except BaseException:
                cache.truncate(sequence, 0)
                raise
            cache.copy_recurrent(source, length, sequence)
        return True

    def _is_overdue(self, sequence: CachedSequence) -> bool:
        patience = IDLE_STEPS + (len(sequence.tokens) if sequence in self._memory_only else 0)
        return bool(sequence.pages) and self._steps - self._idle_since[sequence] >= patience

    def _retire(self, sequence: CachedSequence) -> None:
        """Write one page at each call, so that no answer stalls, and empty the sequence after the last."""
        if self.reuses and sequence not in self._memory_only:
            if not self._save(sequence, len(sequence.tokens), pause=lambda: True):
                return
            stored = self.prefix_cache.find(sequence.tokens) if self.prefix_cache else []
            if sum(page.shared for page in stored) < len(sequence.tokens):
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

    def _fill(self, sequence: CachedSequence, tokens: Sequence[int], start: int, parts: Iterable[NDArray[Any]]) -> None:
        """Make the page from `start` on hold these. The sequence claims no token whose values are not there yet."""
        cache = self._engine.cache
        cache.truncate(sequence, start)
        cache.reserve(sequence, start + len(tokens))
        self._engine.pages.write(sequence.pages[-1], parts)
        sequence.tokens += tokens

    def _save(self, sequence: CachedSequence, length: int, pause: Callable[[], bool] = lambda: False) -> bool:
        def contents(index: int) -> Iterable[memoryview]:
            return (part.data for part in self._engine.pages.read(sequence.pages[index]))

        return not self.prefix_cache or self.prefix_cache.put(sequence.tokens[:length], contents, pause)
