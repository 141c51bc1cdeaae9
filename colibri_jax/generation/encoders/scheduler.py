"""Pack whole texts, of any lengths and any number of requests, into an encoder's steps."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np

from colibri_jax.engine.engine import Engine
from colibri_jax.engine.texts import Rows, Text
from colibri_jax.engine.turn import CancelledError
from colibri_jax.errors import ModelError
from colibri_jax.generation.jobs import Counters, Submission
from colibri_jax.plan.chunks import RESIDENT_CHUNK
from colibri_jax.plan.footprint import bucket
from colibri_jax.store.progress import Progress

Picks = dict["EncoderJob", list[int]]  # The places of a step's texts in their jobs.


class EncoderJob(Submission):
    """Texts that each fit the context. Once it has ended without an error, `outputs` has `[spans, values]` for each."""

    def __init__(self, texts: Sequence[Text]) -> None:
        super().__init__()
        self.texts = texts
        self.outputs: list[Rows] = [np.empty((0, 0), np.float32)] * len(texts)
        self.token_count = sum(len(text.tokens) for text in texts)
        self.computed_tokens = 0
        self._pending: defaultdict[int, deque[int]] = defaultdict(deque)  # The texts' places, by their lengths.
        for place, text in enumerate(texts):
            self._pending[len(text.tokens)].append(place)
        self._lengths = sorted(self._pending)

    @property
    def longest_pending(self) -> int:
        return self._lengths[-1] if self._lengths else 0

    def take(self, room: int) -> int | None:
        """The place of the longest text that is yet to be computed and has at most `room` tokens."""
        if not (fitting := bisect_right(self._lengths, room)):
            return None
        places = self._pending[self._lengths[fitting - 1]]
        if len(places) == 1:
            del self._lengths[fitting - 1]
        return places.popleft()


class EncoderScheduler:
    """One thread at a time calls `step`. Any thread may `submit`, and ask `has_work`.

    Jobs take turns at filling a step first, so a short request never waits for the whole of a long one.
    """

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self.engine, self.progress = engine, progress
        self.running: list[EncoderJob] = []
        self.must_stop: Callable[[], bool] = lambda: False  # Asked after each layer.
        self._arrived: deque[EncoderJob] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._arrived)

    def submit(self, jobs: Iterable[Submission]) -> None:
        self._arrived += cast(list[EncoderJob], list(jobs))

    def step(self) -> None:
        """Let jobs in and out, and run one pass. A job that fails ends with its `error`, and the others go on."""
        self._take_arrivals()
        for job in [job for job in self.running if job.is_cancelled or not job.texts]:
            self._end(job)
        if not self.running:
            return
        picks = self._pack()
        self.running.append(self.running.pop(0))
        self._compute(picks)

    def run(self, batch: Sequence[Sequence[int]]) -> None:
        """Compute these texts for the taps alone."""
        self.submit([job := EncoderJob([Text(tokens) for tokens in batch])])
        job.finish(self.step)

    def clear(self, error: Exception | None = None) -> None:
        """End every job, with this error or as cancelled."""
        self._take_arrivals()
        for job in list(self.running):
            job.error = error
            self._end(job)

    def close(self) -> None:
        self.engine.close()

    def _take_arrivals(self) -> None:
        arrivals = [self._arrived.popleft() for _ in range(len(self._arrived))]
        for job in arrivals:
            job.began = Counters.of(self.engine)
            if (tracer := self.engine.tiers.tracer) and not job.name:
                job.name = tracer.new_name()
        self.running += arrivals

    def _pack(self) -> Picks:
        """Where no reads are to be shared, a short step keeps its activations in the processor's cache."""
        plan, picks = self.engine.plan, defaultdict(list)
        room = plan.chunk_tokens
        if not (plan.cold_bytes or self.engine.backend.runs_on_card):
            room = min(room, max(RESIDENT_CHUNK, bucket(self.running[0].longest_pending)))
        for job in self.running:
            while (place := job.take(room)) is not None:
                picks[job].append(place)
                room -= len(job.texts[place].tokens)
        return picks

    def _compute(self, picks: Picks) -> None:
        def after_layer(layer: int) -> None:
            if self.must_stop() or all(job.is_cancelled for job in picks):
                raise CancelledError

        if tracer := self.engine.tiers.tracer:
            names = list(dict.fromkeys(job.name for job in picks))
            tracer.charge(names[0], "prefill", names)
        texts = [job.texts[place]._replace(place=place) for job, places in picks.items() for place in places]
        try:
            outputs = iter(self.engine.encode(texts, after_layer))
        except CancelledError:  # Their texts are lost, but whoever stops the scheduler clears it.
            return
        except Exception as error:
            self._retry_apart(picks, error)
            return
        for job, places in picks.items():
            for place in places:
                job.outputs[place] = next(outputs)
                job.computed_tokens += len(job.texts[place].tokens)
            if not all(np.isfinite(job.outputs[place]).all() for place in places):
                job.error = ModelError("The model gave values that are not finite. Its weights may be damaged.")
            if job.error or job.computed_tokens == job.token_count:
                self._end(job)
        self.progress("prefill", sum(job.computed_tokens for job in picks), sum(job.token_count for job in picks))

    def _retry_apart(self, picks: Picks, error: Exception) -> None:
        """So that only those jobs fail which must."""
        for job, places in picks.items():
            if len(picks) > 1:
                self._compute({job: places})
            else:
                job.error = error
                self._end(job)

    def _end(self, job: EncoderJob) -> None:
        self.running.remove(job)
        try:
            if not self.running:
                self.engine.rest()
            if tracer := self.engine.tiers.tracer:
                tracer.end_request(job.name)
        finally:
            job.end(Counters.of(self.engine))
