"""Make one picture after another."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import cast

from PIL import Image

from colibri_jax.engine.engine import Engine
from colibri_jax.engine.turn import CancelledError
from colibri_jax.errors import BudgetError
from colibri_jax.generation.jobs import Counters, Submission
from colibri_jax.generation.painting.keeper import InMemory, OnDisk
from colibri_jax.generation.painting.request import Painting
from colibri_jax.machine.memory import trim_heap
from colibri_jax.models.stacks.painting.denoiser import Keeper
from colibri_jax.models.stacks.painting.painting import paint
from colibri_jax.models.stacks.painting.qwen_image import PainterConfig, Part, Sketch
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.painting import PaintingPlan
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import cold_folder
from colibri_jax.store.progress import Progress


class PaintingScheduler:
    """One thread at a time calls `step`, which makes a whole picture. Any thread may `submit`, and ask `has_work`."""

    def __init__(self, engine: Engine, progress: Progress, planner: Callable[[Settings, Sketch], PaintingPlan]) -> None:
        """`planner` refuses a picture that the budget cannot hold."""
        self.engine, self.progress, self._planner = engine, progress, planner
        self.running: list[Painting] = []
        self.must_stop: Callable[[], bool] = lambda: False  # Asked after each call of a kernel.
        self._arrived: deque[Painting] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._arrived)

    def plan(self, job: Painting) -> PaintingPlan:
        try:
            return self._planner(self.engine.settings, job.sketch)
        except BudgetError as error:
            if not job.sketch.edited:
                raise
            raise BudgetError(
                f"{error} The pictures to edit count too: lower the resolution, or send smaller files. Decoding the "
                f"largest takes up to {format_size(job.sketch.decoding_bytes)}.",
                error.needed_bytes,
            ) from None

    def submit(self, jobs: Iterable[Submission]) -> None:
        self._arrived += cast(list[Painting], list(jobs))

    def step(self) -> None:
        if not self._arrived:
            return
        self.running.append(job := self._arrived.popleft())
        job.began = Counters.of(self.engine)
        try:
            if not job.is_cancelled:
                self._paint(job)
        except CancelledError:
            if not job.is_cancelled:  # Whoever stops the scheduler clears it.
                return
        except Exception as error:
            job.error = error
        trim_heap()
        self.running.remove(job)
        job.end(Counters.of(self.engine))

    def clear(self, error: Exception | None = None) -> None:
        """End every job, with this error or as cancelled."""
        self.running += [self._arrived.popleft() for _ in range(len(self._arrived))]
        while self.running:
            job = self.running.pop()
            job.error = error
            job.end(Counters.of(self.engine))

    def close(self) -> None:
        self.engine.close()

    def _paint(self, job: Painting) -> None:
        plan, config = self.plan(job), self.engine.outline.config
        assert isinstance(config, PainterConfig)
        keeper = OnDisk(cold_folder(self.engine.settings.cold_dir)) if plan.spills else InMemory()
        with closing(keeper):
            canvas = job.canvas()
            trim_heap()
            job.image = Image.fromarray(paint(_Studio(self, job, plan, keeper), config, canvas))
        job.image.info |= {"seed": job.seed, "steps": job.sketch.steps}


@dataclass
class _Studio:
    scheduler: PaintingScheduler
    job: Painting
    plan: PaintingPlan
    keeper: Keeper

    def turn(self, part: Part) -> AbstractContextManager[Runner]:
        if part is Part.DECODER:
            self.keeper.close()
        return self.scheduler.engine.running_stack(self.plan.turns[part], self._stop_if_asked)

    def stepped(self, steps: int, latents: Floats) -> None:
        self.job.steps_done = steps
        self.job.notify()
        self.scheduler.progress("denoise", steps, self.job.sketch.steps)
        if self.job.on_step and steps:
            self.job.on_step(steps, latents[None].copy())

    def decoded(self, rows: int, total: int) -> None:
        self.scheduler.progress("decode", rows, total)

    def _stop_if_asked(self) -> None:
        if self.job.is_cancelled or self.scheduler.must_stop():
            raise CancelledError
