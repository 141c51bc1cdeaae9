"""Continuous batching: each pass takes along whatever every running job has to compute."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import cast

from colibri_jax.engine.cache import CachedSequence, Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed
from colibri_jax.engine.turn import CancelledError
from colibri_jax.generation.answer import Answer
from colibri_jax.generation.drafters import Drafter
from colibri_jax.generation.jobs import Counters, Job, Submission
from colibri_jax.generation.pacing import Pacer, TokenCounts
from colibri_jax.generation.sequences import Sequences, keep_shared
from colibri_jax.generation.speculation import Speculator
from colibri_jax.generation.vision.sight import Sight
from colibri_jax.pictures.tokens import overlapping
from colibri_jax.plan.footprint import MOST_DRAFT_TOKENS
from colibri_jax.store.progress import Progress
from colibri_jax.text.tokens import shared_length
from colibri_jax.tiers.trace import Tracer

# Copying a new job's KV pages may delay the running answers by this long, or by one pass if that is longer.
PAGING_S = 0.05
# A job waits for another if it can then copy at least this many tokens of its prompt.
WORTH_WAITING_TOKENS = 16
# A pass waits this long for a grammar's next mask. After that the job sits passes out until it has come.
MASK_WAIT_S = 0.02


class Scheduler:
    """One thread at a time calls `step`, and owns all in here. Any thread may `submit`, and ask `has_work`."""

    def __init__(
        self, engine: Engine, sequences: Sequences, speculator: Speculator | None, sight: Sight, progress: Progress
    ) -> None:
        self.engine, self.sequences, self.speculator, self.progress = engine, sequences, speculator, progress
        self.sight = sight
        self.waiting: list[Job] = []
        self.running: dict[Job, CachedSequence] = {}
        self.must_stop: Callable[[], bool] = lambda: False  # Asked after each layer.
        self._unprepared: list[Job] = []  # Of the running ones: pages are still moving into or out of their sequences.
        self._late: set[Job] = set()  # Of the running ones: their masks did not come in time for the last pass.
        self._arrived: deque[list[Job]] = deque()
        self._pacer = Pacer()
        self._traced_passes = itertools.count()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self._arrived)

    @property
    def drafter(self) -> Drafter | None:
        return self.speculator.draft_model if self.speculator else None

    def submit(self, jobs: Iterable[Submission]) -> None:
        self._arrived.append(cast(list[Job], list(jobs)))

    def step(self) -> None:
        """Let jobs in and out, and run one pass. A job that fails ends with its `error`, and the others go on."""
        self._take_arrivals()
        for job in [job for job in (*self.waiting, *self.running) if job.is_cancelled]:
            self._end(job)
        for job in list(self._unprepared):
            self._prepare(job)
        self._admit_waiting()
        self._wait_for_masks()
        only_job = next(iter(self.running)) if len(self.running) == 1 else None
        if isinstance(only_job, Answer) and only_job.is_decoding and not self._late:
            with self._failing_alone(only_job):
                self._decode_with_drafts(only_job)
            return
        counts = self._token_counts()
        if len(counts) > 1:
            self._batched_pass(counts)
        else:
            self._separate_passes(counts)

    def clear(self, error: Exception | None = None) -> None:
        """End every job, with this error or as cancelled."""
        self._take_arrivals()
        for job in [*self.waiting, *self.running]:
            job.error = error
            self._end(job)
        self.sequences.reclaim()

    def close(self) -> None:
        self.engine.close()
        self.sequences.close()
        self.sight.close()
        if self.drafter:
            self.drafter.engine.close()

    def _take_arrivals(self) -> None:
        while self._arrived:
            self.waiting += self._arrived.popleft()

    @contextmanager
    def _failing_alone(self, job: Job) -> Iterator[None]:
        """An error in here ends this job and no other."""
        try:
            yield
        except CancelledError:
            pass
        except Exception as error:
            if job.has_ended:
                raise
            job.error = error
            self._end(job)

    def _admit_waiting(self) -> None:
        """A job takes no slot before it has its first mask, since its grammar may take seconds to compile."""
        if self.waiting and not self.running:
            self.waiting[0].is_ready(MASK_WAIT_S)
        for job in list(self.waiting):
            if self.sequences.idle and not self._should_wait(job) and job.is_ready(0):
                self._admit(job)
                self._prepare(job)

    def _should_wait(self, job: Job) -> bool:
        """Whether a running job has yet to compute tokens that this one could then copy.

        That job takes a snapshot where the two part, unless one is due at another fork.
        """
        for other, sequence in self.running.items():
            if self.sequences.reuses and not other.is_decoding:
                shared = shared_length(job.tokens[: job.reusable], other.prompt)
                if shared >= shared_length(sequence.tokens, other.prompt) + WORTH_WAITING_TOKENS:
                    has_fork = sequence.snapshots_due.get(Snapshot.FORK, 0) > other.cached_tokens
                    if not has_fork and shared < other.snapshot_length:
                        sequence.snapshots_due[Snapshot.FORK] = shared
                    return True
        return False

    def _admit(self, job: Job) -> None:
        job.began = Counters.of(self.engine)
        if (tracer := self.engine.tiers.tracer) and not job.name:
            job.name = tracer.new_name()
        self._unprepared.append(job)
        self.running[job] = self.sequences.take(job.tokens[: job.reusable])
        self.running[job].index = job.index
        self.waiting.remove(job)

    def _prepare(self, job: Job) -> None:
        sequence, deadline = self.running[job], time.perf_counter() + max(PAGING_S, self._pacer.decode_s)
        with self._failing_alone(job):
            if self.sequences.prepare(sequence, job.tokens[: job.reusable], lambda: time.perf_counter() > deadline):
                self.sight.admit(sequence, job.pictures)
                job.cached_tokens = len(sequence.tokens)
                due = sequence.snapshots_due
                due |= {Snapshot.PROMPT: job.snapshot_length, Snapshot.ROUND: job.round_length}
                due[Snapshot.FORK] = max(due.get(Snapshot.FORK, 0), job.preamble_length)
                self._unprepared.remove(job)

    def _wait_for_masks(self) -> None:
        """A job that was late already is waited for only if no other could run."""
        can_go_on = len(self._late) < len(self.running)
        late = [job for job in self.running if not job.is_ready(0)]  # That starts all their masks.
        deadline = time.perf_counter() + MASK_WAIT_S
        self._late = {
            job
            for job in late
            if (can_go_on and job in self._late) or not job.is_ready(max(deadline - time.perf_counter(), 0))
        }

    def _token_counts(self) -> TokenCounts:
        """For a pass without draft tokens."""
        for job in self.running:
            if isinstance(job, Answer):
                job.set_drafts([])
        ready = (job for job in self.running if job not in self._unprepared and job not in self._late)
        lacking = {job: len(job.tokens) - len(self.running[job].tokens) for job in ready}
        counts = self._pacer.divide(lacking, self.engine.plan.chunk_tokens)
        return self._with_one_picture(counts) if any(job.pictures for job in counts) else counts

    def _with_one_picture(self, counts: TokenCounts) -> TokenCounts:
        """The job that came first has its picture, so that none is read twice. The others stop at theirs."""
        cut, has_picture = dict(counts), False
        for job in (job for job in self.running if job in counts):
            start = len(self.running[job].tokens)
            if placed := next(overlapping(job.pictures, start, start + counts[job]), None):
                stop = placed.start if has_picture else self.sight.step_end(job.pictures, start, start + counts[job])
                if stop > start + counts[job]:
                    return {job: stop - start}
                cut[job], has_picture = stop - start, True
        return {job: count for job, count in cut.items() if count > 0}

    def _batched_pass(self, counts: TokenCounts) -> None:
        prompt_tokens = sum(count for job, count in counts.items() if not job.is_decoding)
        started = time.perf_counter()
        try:
            self._compute(counts)
        except CancelledError:
            return
        except Exception:
            self._separate_passes(counts)  # So that only those jobs fail which must.
            return
        self._pacer.learn(prompt_tokens, sum(counts.values()), time.perf_counter() - started)
        for job, count in counts.items():
            with self._failing_alone(job):
                self._advance(job, count)

    def _separate_passes(self, counts: TokenCounts) -> None:
        for job, count in counts.items():
            with self._failing_alone(job):
                self._compute({job: count})
                self._advance(job, count)

    def _decode_with_drafts(self, answer: Answer) -> None:
        """Speculation runs only when one job is decoding, because a batch already uses each weight several times."""
        answer.set_drafts([])
        sequence, accepted_count = self.running[answer], len(answer.tokens)
        # More than one, if recurrent state had to go back past drafts that were right.
        catch_up_count = accepted_count - len(sequence.tokens)
        draft_room = min(MOST_DRAFT_TOKENS + 1, self.engine.plan.chunk_tokens) - catch_up_count
        if draft_room < 0 or any(overlapping(answer.pictures, len(sequence.tokens), accepted_count)):
            self._separate_passes(self._token_counts())
            return
        speculator = None if self.engine.taps.needs_each_token_once else self.speculator
        if speculator:
            most = min(draft_room, answer.room - 1)
            answer.set_drafts(speculator.propose(answer.tokens, most, lambda _: _stop_if(answer.is_cancelled)))
        token_count = len(answer.tokens) - len(sequence.tokens)
        has_drafts, is_plain = token_count > catch_up_count, token_count == 1
        if has_drafts:
            sequence.snapshots_due[Snapshot.DRAFT] = accepted_count
        else:
            sequence.snapshots_due.pop(Snapshot.DRAFT, None)
        started = time.perf_counter()
        self._compute({answer: token_count})
        pass_s = time.perf_counter() - started
        if is_plain:
            self._pacer.decode_s = pass_s
        self._advance(answer, token_count)
        if speculator and (is_plain or has_drafts):  # A pass that only catches up tells it nothing.
            speculator.learn(answer.tokens[accepted_count:], pass_s)

    def _compute(self, counts: TokenCounts) -> None:
        if tracer := self.engine.tiers.tracer:
            counts = self._charge_in_trace(tracer, counts)
        starts = {job: len(self.running[job].tokens) for job in counts}
        prompts = [job for job in counts if not job.is_decoding]

        def after_layer(layer: int) -> None:
            done = (layer + 1) / self.engine.outline.config.layers
            _stop_if(self.must_stop() or self._is_worth_abandoning(counts, done))
            if prompts:
                computed = sum(starts[job] - job.cached_tokens + done * counts[job] for job in prompts)
                self.progress("prefill", int(computed), sum(len(job.tokens) - job.cached_tokens for job in prompts))

        _stop_if(all(job.is_cancelled for job in counts))
        feeds, seen = [], None
        for job, start in starts.items():
            stop = start + counts[job]
            for placed in overlapping(job.pictures, start, stop):
                seen = self.sight.vectors(placed, partial(self._stop_if_unwanted, job))
            feeds.append(Feed(self.running[job], job.tokens[start:stop], job.readout(start, stop)))
        hidden = self.engine.step(feeds, after_layer, seen=seen)
        if hidden is not None and len(counts) == 1 and self.drafter:
            ((job, start),) = starts.items()
            self.drafter.see(job.tokens, start, start + counts[job], hidden)

    def _stop_if_unwanted(self, job: Job) -> None:
        _stop_if(self.must_stop() or job.is_cancelled)

    def _charge_in_trace(self, tracer: Tracer, counts: TokenCounts) -> TokenCounts:
        """A pass counts for its longest prompt, or for its answers in turn. That job is put first."""
        jobs, first = list(counts), next(self._traced_passes) % len(counts)
        charged = max(jobs[first:] + jobs[:first], key=lambda job: (not job.is_decoding, counts[job]))
        names = list(dict.fromkeys(job.name for job in jobs))
        tracer.charge(charged.name, "decode" if charged.is_decoding else "prefill", names)
        return {charged: counts[charged]} | counts

    def _is_worth_abandoning(self, counts: TokenCounts, done: float) -> bool:
        """Ending a pass saves the rest of the cancelled jobs' work, and costs the others what they have had of it."""
        cancelled_tokens = sum(count for job, count in counts.items() if job.is_cancelled)
        if not cancelled_tokens:
            return False
        lost = 1 if self.engine.cache.is_recurrent else done  # Recurrent state would go back to its last snapshot.
        return cancelled_tokens * (1 - lost) >= (sum(counts.values()) - cancelled_tokens) * lost

    def _advance(self, job: Job, token_count: int) -> None:
        """After a pass that computed so many of its tokens."""
        sequence = self.running[job]
        length_before = len(sequence.tokens) - token_count
        if len(sequence.tokens) == len(job.tokens):
            try:
                valid_length = job.advance(Counters.of(self.engine))
            except Exception:  # As on logits that are not finite. No later job may start from what gave them.
                self.engine.cache.rollback(sequence, length_before)
                raise
            if valid_length is None:
                self._end(job)
                return
            if valid_length < len(sequence.tokens):
                self.engine.cache.rollback(sequence, valid_length)
        self.sequences.grew(sequence, length_before)

    def _end(self, job: Job) -> None:
        has_begun = job not in self._unprepared
        for jobs in self.waiting, self._unprepared:
            with suppress(ValueError):
                jobs.remove(job)
        self._late.discard(job)
        sequence = self.running.pop(job, None)
        try:
            if sequence:
                sequence.illustrations = None
                if not self.running:
                    self.engine.rest()
                if self.sequences.reuses and has_begun:
                    keep_shared(self.engine, sequence, job.tokens)  # Drops the drafts that the answer did not reach.
                self.sequences.give_back(sequence)
            tracer = self.engine.tiers.tracer
            if tracer and job.name and not any(job.name == other.name for other in (*self.waiting, *self.running)):
                tracer.end_request(job.name)
        finally:
            job.end(Counters.of(self.engine) if sequence else job.began._replace(at=time.perf_counter()))


def _stop_if(is_unwanted: bool) -> None:
    if is_unwanted:
        raise CancelledError
