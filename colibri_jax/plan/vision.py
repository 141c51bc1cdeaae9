"""The memory of a vision tower. It has an engine of its own, on the CPU, and borrows from its language model."""

from dataclasses import dataclass, replace

from colibri_jax.models.stacks.towers import tower
from colibri_jax.models.stacks.towers.tower import TowerConfig, TowerFamily
from colibri_jax.notation.sizes import MIB
from colibri_jax.pictures.picture import decoding_bytes
from colibri_jax.pictures.tokens import Grid
from colibri_jax.plan import footprint
from colibri_jax.plan.advice import Case
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.machine import PLENTY_BYTES, Machine
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.results import VisionPlan
from colibri_jax.plan.turns import Demand, StackTurn, plan_turns
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import Located
from colibri_jax.store.outline import Outline

PILLOW_BYTES = 24 * MIB  # Its modules and their libraries, once loaded.
MOST_USUAL_TOKENS = 4096
CONTEXT_DIVISOR = 4  # Unasked, a picture takes no more than this part of the context.
PHOTO_SIZE = 4000, 3000


@dataclass(frozen=True)
class PictureNeeds:
    """What a tower takes of its language model's budget."""

    located: Located
    settings: Settings  # From `tower_settings`.
    most_tokens: int  # That are asked of one picture.

    @property
    def least_chunk(self) -> int:
        """The tokens that one step of the language model must hold."""
        return self._largest_tokens if self._config.is_bidirectional else 0

    @property
    def lasting_bytes(self) -> int:
        """The tower's trunk and code, the libraries, one picture's vectors, and a plane of them for a step, twice."""
        config, tokens = self._config, self._largest_tokens
        floats = (config.planes * tokens + 2 * footprint.bucket(tokens)) * config.output_width
        libraries_bytes = PILLOW_BYTES + (footprint.IMPORT_LEFTOVER_BYTES if self.located.import_bytes else 0)
        return self.located.outline.trunk_bytes + 2 * footprint.DRAFT_COMPILER_BYTES + libraries_bytes + 4 * floats

    def borrowed_bytes(self, size: tuple[int, int], decoding_bytes: int) -> int:
        """To decode and scale a picture, or for the tower's turn. The process has one compiler, counted already."""
        grid = self.grid(size)
        (width, height), plan = self._config.size_of(grid), self.turn(grid).plan
        scaling_bytes = decoding_bytes + 4 * width * (size[1] + 3 * height)  # The rows, then all.
        return max(scaling_bytes, plan.predicted_peak_bytes - plan.trunk_bytes - footprint.COMPILER_BYTES)

    def grid(self, size: tuple[int, int]) -> Grid:
        family = self.located.outline.family
        assert isinstance(family, TowerFamily)
        return family.grid(self._config, *size, self.most_tokens)

    def turn(self, grid: Grid) -> StackTurn:
        return plan_tower(self.located.outline, grid, self.settings)

    @property
    def _config(self) -> TowerConfig:
        config = self.located.outline.config
        assert isinstance(config, TowerConfig)
        return config

    @property
    def _largest_tokens(self) -> int:
        return max(self.most_tokens, self.grid((1, 1)).tokens)


def plan_tower(outline: Outline, grid: Grid, settings: Settings) -> StackTurn:
    config = outline.config
    assert isinstance(config, TowerConfig)
    demand = Demand(config, range(config.layers), tower.work(config, grid))
    return plan_turns(outline, [demand], Machine(PLENTY_BYTES, "", 0, settings.threads or 1), settings)[0]


def most_picture_tokens(config: TowerConfig, context: int, image_tokens: int | None) -> int:
    return image_tokens or max(min(config.usual_tokens, MOST_USUAL_TOKENS, context // CONTEXT_DIVISOR), 1)


def tower_settings(model: Plan, settings: Settings) -> Settings:
    kernels = layout_of(model).backend.on_host.name
    own = Settings(memory=PLENTY_BYTES, threads=model.threads, kernels=kernels, heat_profile=False)
    return replace(own, compile_cache=settings.compile_cache, prefetch=settings.prefetch)


def plan_vision(located: Located, case: Case, plan: Plan, book: RateBook) -> VisionPlan:
    """`plan` is that of the case."""
    config = located.outline.config
    assert isinstance(config, TowerConfig)
    most_tokens = most_picture_tokens(config, plan.context, case.settings.image_tokens)
    needs = PictureNeeds(located, tower_settings(plan, case.settings), most_tokens)
    borrowed_bytes = max(needs.borrowed_bytes(PHOTO_SIZE, decoding_bytes(PHOTO_SIZE, "JPEG")), located.import_bytes)
    process_bytes = case.machine.process_bytes + needs.lasting_bytes + borrowed_bytes
    reading = replace(case, machine=replace(case.machine, process_bytes=process_bytes))
    if needs.least_chunk:
        reading = reading.but(chunk_tokens=footprint.bucket(needs.least_chunk))
    host, grid = replace(case.machine, gpu=None, vulkan=None), needs.grid(PHOTO_SIZE)
    disk_bytes_s = host.rates.disk_bytes_s if host.rates else None
    rates = book.measured(located.spread(), located.outline.encodings, host, needs.settings, disk_bytes_s)
    return VisionPlan(
        tokens=grid.tokens,
        weights_bytes=located.outline.block_bytes,
        lasting_bytes=needs.lasting_bytes,
        borrowed_bytes=borrowed_bytes,
        least_budget_bytes=reading.plan().least_budget_bytes,
        seconds=needs.turn(grid).seconds(replace(host, rates=rates)),
    )
