"""Continuous batching: each pass takes along whatever every running job has to compute."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count

from colibri_jax.engine.cache import GUESS, PROMPT, CachedSequence
from colibri_jax.engine.engine import CancelledError, Engine
from colibri_jax.engine.feeds import Feed
from colibri_jax.generation.answer import Answer
from colibri_jax.generation.jobs import Job, Reading
from colibri_jax.generation.sequences import Sequences
from colibri_jax.generation.speculation import Speculator
from colibri_jax.plan.footprint import MOST_GUESSES
from colibri_jax.store.progress import Progress
from colibri_jax.text.tokens import shared_length

# A pass that mixes prompts with running answers aims to take this long, or this many passes without prompts.
MIXED_PASS_S, MIXED_PASSES = 0.25, 4
LEAST_PROMPT_TOKENS = 16  # In such a pass, however slow it is.
PAGING_S = 0.05  # Or one pass if that is longer: the most that moving a job's pages holds running answers up.
WORTH_WAITING_TOKENS = 16  # For another job to compute them, when two prompts begin alike.

Shares = dict[Job, int]  # How many tokens each has in a pass.


class Scheduler:
    """One thread calls `step`. Any thread may `submit`."""

    def __init__(self, engine: Engine, sequences: Sequences, speculator: Speculator | None, progress: Progress) -> None:
        self.engine, self.sequences, self.speculator, self.progress = engine, sequences, speculator, progress
        self.waiting: list[Job] = []
        self.running: dict[Job, CachedSequence] = {}
        self._unprepared: list[Job] = []  # Of the running ones: pages are still moving into or out of their sequences.
        self._arrived: deque[list[Job]] = deque()
        self._prompt_tokens, self._decode_s = float(LEAST_PROMPT_TOKENS), 0.0  # For the next mixed pass.
        self._turns = count()
        self.must_stop: Callable[[], bool] = lambda: False  # Asked after each layer.

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self._arrived)

    def submit(self, jobs: Iterable[Job]) -> None:
        self._arrived.append(list(jobs))

    def step(self) -> None:
        """Let jobs in and out, and run one pass. A job that fails ends with its `error`, and the others go on."""
        self._take_arrivals()
        for job in [job for job in (*self.waiting, *self.running) if job.is_cancelled]:
            self._end(job)
        for job in list(self._unprepared):
            self._attempt(job, self._prepare)
        for job in list(self.waiting):
            if self.sequences.idle and not self._should_wait(job):
                self._admit(job)
                self._attempt(job, self._prepare)
        if len(self.running) == 1 and isinstance(alone := next(iter(self.running)), Answer) and alone.is_decoding:
            self._attempt(alone, self._speculate)
        elif len(shares := self._shares()) == 1:
            self._attempt(next(iter(shares)), lambda _: self._pass(shares))
        elif shares:
            self._share_pass(shares)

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
        if self.speculator and self.speculator.draft:
            self.speculator.draft.engine.close()

    def _take_arrivals(self) -> None:
        while self._arrived:
            self.waiting += self._arrived.popleft()

    def _attempt(self, job: Job, work: Callable[[Job], None]) -> None:
        try:
            work(job)
        except CancelledError:
            pass
        except Exception as error:
            if job.has_ended:
                raise
            job.error = error
            self._end(job)

    def _should_wait(self, job: Job) -> bool:
        """Whether a running job has yet to compute tokens that this one could then copy."""
        return self.sequences.reuses and any(
            shared_length(job.tokens[: job.reusable], other.prompt)
            >= shared_length(sequence.tokens, other.prompt) + WORTH_WAITING_TOKENS
            for other, sequence in self.running.items()
            if not other.is_decoding
        )

    def _admit(self, job: Job) -> None:
        job.began = Reading.of(self.engine)
        if (tracer := self.engine.tiers.tracer) and not job.name:
            job.name = tracer.new_name()
        self._unprepared.append(job)
        self.running[job] = self.sequences.take(job.tokens[: job.reusable])
        self.waiting.remove(job)

    def _prepare(self, job: Job) -> None:
        sequence, deadline = self.running[job], time.perf_counter() + max(PAGING_S, self._decode_s)
        if self.sequences.prepare(sequence, job.tokens[: job.reusable], lambda: time.perf_counter() > deadline):
            job.cached_tokens, sequence.marks[PROMPT] = len(sequence.tokens), job.mark
            self._unprepared.remove(job)

    def _shares(self) -> Shares:
        """A token for each answer. Prompts divide the rest evenly, and get little while answers wait for the pass."""
        for job in self.running:
            if isinstance(job, Answer):
                job.guess([])
        ready = (job for job in self.running if job not in self._unprepared)
        lacking = {job: len(job.tokens) - len(self.running[job].tokens) for job in ready}
        room, decoding = self.engine.plan.chunk_tokens, sum(job.is_decoding for job in lacking)
        if decoding:
            room = min(room, decoding + int(self._prompt_tokens))
        shares: Shares = {}
        for index, job in enumerate(sorted(lacking, key=lacking.__getitem__)):
            if share := min(lacking[job], -(-room // (len(lacking) - index))):
                shares[job], room = share, room - share
        return shares

    def _share_pass(self, shares: Shares) -> None:
        started, prompt_tokens = time.perf_counter(), sum(n for job, n in shares.items() if not job.is_decoding)
        is_mixed = 0 < prompt_tokens < sum(shares.values())
        try:
            self._compute(shares)
        except CancelledError:
            return
        except Exception:  # Each is tried alone, so that only those fail which must.
            for job, share in shares.items():
                self._attempt(job, lambda job, share=share: self._pass({job: share}))  # type: ignore[misc]
            return
        pass_s = time.perf_counter() - started
        if not prompt_tokens:
            self._decode_s = pass_s
        elif is_mixed and prompt_tokens == int(self._prompt_tokens):
            fitting = prompt_tokens * min(max(MIXED_PASS_S, MIXED_PASSES * self._decode_s) / pass_s, 2)
            self._prompt_tokens = max(fitting, LEAST_PROMPT_TOKENS)
        for job, share in shares.items():
            self._attempt(job, lambda job, share=share: self._advance(job, share))  # type: ignore[misc]

    def _speculate(self, answer: Job) -> None:
        """Guesses are for an answer that runs alone. A batch makes the same use of a pass."""
        assert isinstance(answer, Answer)
        answer.guess([])
        known, speculator, sequence = len(answer.tokens), self.speculator, self.running[answer]
        lacking = known - len(sequence.tokens)  # More than one, if recurrent state went back past right guesses.
        if (most := min(MOST_GUESSES + 1, self.engine.plan.chunk_tokens) - lacking) < 0:
            return self._pass(self._shares())
        if speculator:
            most = min(most, answer.room - 1)
            answer.guess(speculator.propose(answer.tokens, most, lambda _: _stop_if(answer.is_cancelled)))
        started, share = time.perf_counter(), len(answer.tokens) - len(sequence.tokens)
        sequence.marks[GUESS] = known * (share > lacking)
        self._compute({answer: share})
        pass_s = time.perf_counter() - started
        self._decode_s = pass_s if share == 1 else self._decode_s
        self._advance(answer, share)
        is_telling = share == 1 or share > lacking  # Catching up alone is neither a plain pass nor one with guesses.
        return speculator.learn(answer.tokens[known:], pass_s) if speculator and is_telling else None

    def _pass(self, shares: Shares) -> None:
        self._compute(shares)
        for job, share in shares.items():
            self._advance(job, share)

    def _compute(self, shares: Shares) -> None:
        if tracer := self.engine.tiers.tracer:  # A pass counts for its longest prompt, or for its answers in turn.
            jobs, turn = list(shares), next(self._turns) % len(shares)
            payer = max(jobs[turn:] + jobs[:turn], key=lambda job: (not job.is_decoding, shares[job]))
            names = list(dict.fromkeys(job.name for job in jobs))
            tracer.charge(payer.name, "decode" if payer.is_decoding else "prefill", names)
            shares = {payer: 0} | shares
        starts = {job: len(self.running[job].tokens) for job in shares}
        spans = [(job, starts[job], starts[job] + share) for job, share in shares.items()]
        prompts, layers = [job for job in shares if not job.is_decoding], self.engine.store.outline.config.layers

        def after_layer(index: int) -> None:
            done = (index + 1) / layers
            _stop_if(self.must_stop())
            if unwanted := sum(share for job, share in shares.items() if job.is_cancelled):
                # Ending the pass saves the rest of their work, and costs the others what they have had of it.
                # With recurrent state, it would cost them all since their last snapshot.
                lost = 1 if self.engine.cache.is_recurrent else done
                _stop_if(unwanted * (1 - lost) >= (sum(shares.values()) - unwanted) * lost)
            if prompts:
                computed = sum(starts[job] - job.cached_tokens + done * shares[job] for job in prompts)
                self.progress("prefill", int(computed), sum(len(job.tokens) - job.cached_tokens for job in prompts))

        _stop_if(all(job.is_cancelled for job in shares))
        feeds = [
            Feed(self.running[job], job.tokens[start:stop], job.readout(start, stop)) for job, start, stop in spans
        ]
        self.engine.step(feeds, after_layer)

    def _advance(self, job: Job, share: int) -> None:
        sequence = self.running[job]
        before = len(sequence.tokens) - share
        if len(sequence.tokens) == len(job.tokens):
            if (kept := job.advance(Reading.of(self.engine))) is None:
                return self._end(job)
            if kept < len(sequence.tokens):
                self.engine.cache.rollback(sequence, kept)
        return self.sequences.grew(sequence, before)

    def _end(self, job: Job) -> None:
        has_begun = job not in self._unprepared
        for jobs in self.waiting, self._unprepared:
            with suppress(ValueError):
                jobs.remove(job)
        sequence = self.running.pop(job, None)
        try:
            if sequence:
                if not self.running:
                    self.engine.rest()
                if self.sequences.reuses and has_begun:
                    self.engine.keep(sequence, job.tokens)  # Without guesses that the answer did not reach.
                self.sequences.give_back(sequence)
            tracer = self.engine.tiers.tracer
            if tracer and job.name and not any(job.name == other.name for other in (*self.waiting, *self.running)):
                tracer.end_request(job.name)
        finally:
            job.end(Reading.of(self.engine) if sequence else job.began._replace(at=time.perf_counter()))


def _stop_if(is_unwanted: bool) -> None:
    if is_unwanted:
        raise CancelledError
