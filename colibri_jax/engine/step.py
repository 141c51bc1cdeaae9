"""One pass over the model: flat tokens in, logits out, each block read at most once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.distributed.peers import Work
from colibri_jax.engine.experts import ExpertRunner
from colibri_jax.engine.feeds import Feed, Readout
from colibri_jax.engine.jit.compiling import Fixed
from colibri_jax.engine.jit.functions import Functions, Wanted
from colibri_jax.engine.observers.routing import RoutingRecorder
from colibri_jax.engine.observers.taps import Taps
from colibri_jax.engine.weights import Weights
from colibri_jax.errors import SettingsError
from colibri_jax.kernels.operands import Batch, Routing
from colibri_jax.models.family import LayerOutput, Routed
from colibri_jax.models.rope import rotation
from colibri_jax.plan.footprint import HEAD_TOKENS, bucket
from colibri_jax.store.outline import Outline
from colibri_jax.store.stages import Stages
from colibri_jax.tiers.prefetchers import Prefetcher
from colibri_jax.tiers.tiers import Tiers
from colibri_jax.tiers.trace import Tracer

RUN_TOKENS = 1  # A longer step has no use for a run's lower overhead, and would have to compile it.
DENSE_STAGES_AHEAD = 2  # Two reads in the queue keep the disk busy while one stage is computed.


@dataclass
class Stepper:
    outline: Outline
    stages: Stages
    functions: Functions
    weights: Weights
    runner: ExpertRunner
    tiers: Tiers
    cache: StateCache
    routing: RoutingRecorder
    taps: Taps
    prefetcher: Prefetcher | None
    fuse_runs: bool  # Not for plain JAX, whose whole run would take long to compile.

    def __post_init__(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        """Take note of which blocks are resident. Safe between steps, and between the layers of one."""
        self.weights.set_resident(self.tiers.resident)
        self.functions.resident_run.forget()
        # The stages that every pass uses whole and that may be on disk, with the layer they belong to.
        certain = enumerate([*self.stages.dense, self.stages.output])
        self._cold_stages = [(index, stage) for index, stage in certain if not self.tiers.resident.issuperset(stage)]
        self._dense_bytes = [sum(self.outline.blocks[block].nbytes for block in stage) for stage in self.stages.dense]
        self._runs: dict[int, tuple[range, Fixed]] = {}  # Of several resident layers, by the first.
        for resident, group in groupby(range(len(self.stages.dense)), self.weights.resident_experts.__contains__):
            if resident and self.fuse_runs and len(layers := list(group)) > 1:
                run = range(layers[0], layers[-1] + 1)
                self._runs[run[0]] = run, self.weights.run(run, self.cache.states)

    def step(self, feeds: Sequence[Feed], tidy: Callable[[], None], after_layer: Callable[[int], None]) -> None:
        """If this fails or `after_layer` raises, the sequences are left as they were, or else empty.

        `tidy` is called whenever a call has freed its buffers.
        """
        lengths = {feed.sequence: len(feed.sequence.tokens) for feed in feeds}
        count = sum(len(feed.tokens) for feed in feeds)
        if tracer := self.tiers.tracer:
            tracer.begin_pass(lengths[feeds[0].sequence], count)
        try:
            tokens, batch = self._batch(feeds)
            batch, x, outputs = self.functions.begin(batch)
            x = self._embed(x, tokens)
            done = 0
            while done < self.outline.config.layers:
                x, outputs, done = self._advance(done, x, outputs, batch, count)
                x = self.taps.passed(done - 1, x, batch.positions, count)
                if count > 1:  # Under asynchronous dispatch, layers in a queue would each hold their scratch.
                    x.block_until_ready()
                    tidy()
                after_layer(done - 1)
            self._head(np.asarray(x), feeds, tidy)
            self.cache.commit(lengths)
        except BaseException:
            self.cache.recover(lengths)
            raise
        finally:
            if tracer:
                tracer.end_pass()

    def work(self, work: Work) -> Array:
        """For another share than the lead: the outputs of its experts, and zeros for the others."""
        config, nothing = self.outline.config, np.zeros(work.picks.shape, np.float32)
        arrays: Any = work.x, work.picks, nothing
        outputs = self.functions.zeros((*work.picks.shape, config.width), np.float32)
        return self._experts(work.layer, Routed(arrays[0], Routing(*arrays[1:])), work.guess, outputs, work.tokens)

    def _batch(self, feeds: Sequence[Feed]) -> tuple[NDArray[np.int32], Batch]:
        count = sum(len(feed.tokens) for feed in feeds)
        tokens, sequences, positions = np.zeros((3, bucket(count)), np.int32)
        tokens[count:] = -1
        saves = np.full_like(tokens, -1) if self.cache.is_recurrent else None
        start = 0
        for sequence, new, _ in feeds:
            own = slice(start, start := start + len(new))
            tokens[own], sequences[own], positions[own] = new, sequence.row, np.arange(len(new)) + len(sequence.tokens)
            if saves is not None:
                saves[own] = self.cache.saves(sequence, len(new))
            self.cache.extend(sequence, new)
        turns = rotation(self.outline.config.rope, positions, self.cache.context)
        arrays: Any = np.int32(count), sequences, positions, self.cache.page_table.copy(), turns, saves
        return tokens, Batch(*arrays)

    def _embed(self, x: Array, tokens: NDArray[np.int32]) -> Array:
        stage = self.stages.embedding or self.stages.output
        rows_each = self.outline.blocks[stage[0]].parts[0].packing.rows
        real = tokens[tokens >= 0]
        uses = np.bincount(real // rows_each, minlength=len(stage))
        if self.stages.embedding and stage[0] not in self.tiers.resident:
            self.tiers.record(stage, 0.0, uses / len(real), len(real))

        def embed(x: Array, blocks: Sequence[int]) -> Array:
            for block in blocks:
                x = self.functions.embed(x, self.weights.rows(block), tokens - (block - stage[0]) * rows_each)
            return x

        x = self.tiers.fold(self._chosen(stage, uses, len(real)), embed, x, ahead=self._certain_after(-1))
        if self.tiers.tracer and len(real) > 1:  # A tied embedding's blocks come again, as the output matrix.
            self.tiers.tracer.chosen(dict.fromkeys(stage, len(real)))
        return x

    def _advance(self, index: int, x: Array, outputs: Array, batch: Batch, count: int) -> tuple[Array, Array, int]:
        """Run layer `index`, or a whole run of resident layers from it, and say which layer is next."""
        arrays, layers = self.cache.arrays, range(index, index + 1)
        if index not in self.weights.resident_experts or self.taps.see_attended:
            return *self._streamed_layer(index, x, outputs, batch, count), layers.stop
        if count <= RUN_TOKENS and index in self._runs and not self.taps.is_set:
            layers, run = self._runs[index]
            own, wanted = slice(layers.start, layers.stop), Wanted(bool(self.tiers.tracer) or self.routing.sees_all)
            x, arrays[own], outputs, chosen = self.functions.resident_run(
                run, run.operands, x, arrays[own], outputs, batch, wanted
            )
        else:
            weights = self.cache.states[index], self.weights.layer(index), self.weights.resident_experts[index]
            x, arrays[index], outputs, routing = self.functions.resident_layer(
                *weights, x, arrays[index], outputs, batch
            )
            chosen = [routing and routing.experts]
            if routing:
                self.taps.routed(index, routing, count)
        if self.tiers.tracer:
            self._trace_resident(self.tiers.tracer, layers, chosen, count)
        if self.routing.sees_all:
            picks = {i: np.asarray(each)[:count] for i, each in zip(layers, chosen, strict=True) if each is not None}
            self.routing.observe_resident(picks)
        for layer in layers:  # Nothing need be read back, so this takes the tokens to share no expert.
            used = self.stages.experts[layer][: count * self.outline.config.top_k]
            self.tiers.traffic.used_bytes += (
                self._dense_bytes[layer] + len(used) * self.outline.blocks[used.start].nbytes
            )
        return x, outputs, layers.stop

    def _trace_resident(self, tracer: Tracer, layers: range, chosen: Sequence[Array | None], count: int) -> None:
        blocks: list[int] = []
        for layer, experts in zip(layers, chosen, strict=True):
            blocks += self.stages.dense[layer]
            if experts is not None:
                stage, picks = self.stages.experts[layer], np.asarray(experts)
                if count == 1:
                    blocks += map(stage.__getitem__, picks.tolist()[0])
                else:
                    blocks += self._chosen(stage, np.bincount(picks[:count].ravel()), count)
        tracer.resident(blocks, self.tiers.compute_tier)

    def _chosen(self, stage: range, uses: NDArray[np.intp], count: int) -> list[int]:
        """The blocks of a stage that have uses."""
        blocks = (np.flatnonzero(uses) + stage[0]).tolist()
        if self.tiers.tracer and count > 1:
            self.tiers.tracer.chosen(dict(zip(blocks, uses[uses > 0].tolist(), strict=True)))
        return blocks

    def _streamed_layer(self, index: int, x: Array, outputs: Array, batch: Batch, count: int) -> tuple[Array, Array]:
        following = index + 1
        guessing = (
            self.prefetcher and following < len(self.stages.dense) and following not in self.weights.resident_experts
        )
        router = self.weights.trunk[following] if guessing and self.stages.experts[following] else None

        def run_dense(_: object, blocks: Sequence[int]) -> tuple[LayerOutput, Array | None]:
            params, state = self.weights.layer(index), self.cache.states[index]
            output, guess = self.functions.layer(state, params, x, self.cache.arrays[index], batch, router)
            self.cache.arrays[index] = output.state
            return output, guess

        dense, experts = self.stages.dense[index], self.stages.experts[index]
        if self.tiers.resident.issuperset(dense):
            self.tiers.traffic.used_bytes += self._dense_bytes[index]
            if self.tiers.tracer:
                self.tiers.tracer.resident(dense, self.tiers.compute_tier)
            (x, _, routed), guess = run_dense(None, dense)
        else:
            self.tiers.record(dense, self._turn(index), np.ones(len(dense)), count)
            ahead = [*self.tiers.reading_ahead(experts), *self._certain_after(index)]
            nothing: Any = None
            (x, _, routed), guess = self.tiers.fold(dense, run_dense, nothing, together=True, ahead=ahead)
        if routed is None:
            return x, outputs
        if self.taps.see_attended:
            self.taps.see_attended(index, np.array(x)[:count])
        outputs = self._experts(index, routed, guess, outputs, count)
        return self.functions.combine(x, outputs, routed), outputs

    def _experts(
        self, index: int, routed: Routed, guess: Array | NDArray[np.int32] | None, outputs: Array, count: int
    ) -> Array:
        stage, picks = self.stages.experts[index], np.asarray(routed.routing.experts)[:count]
        uses = np.bincount(picks.ravel(), minlength=len(stage))
        self.taps.routed(index, routed.routing, count)
        self.tiers.record(stage, self._turn(index + 0.5), uses / count, count)
        self.routing.observe(index, uses, count)
        ahead = self._certain_after(index)
        if self.prefetcher:
            self.prefetcher.record(index, picks)
            if guess is not None:  # After the dense part, which is needed sooner.
                sooner = sum(block in self.stages.dense[index + 1] for block in ahead)
                ahead[sooner:sooner] = self._guessed(self.prefetcher, index + 1, np.asarray(guess)[:count])
        return self.runner.run(index, count, routed, guess, outputs, self._chosen(stage, uses, count), ahead)

    def _guessed(self, prefetcher: Prefetcher, index: int, lookahead: NDArray[np.int32]) -> list[int]:
        stage, experts = self.stages.experts[index], list(dict.fromkeys(map(int, prefetcher.guess(index, lookahead))))
        if experts and not 0 <= min(experts) <= max(experts) < len(stage):
            raise SettingsError(f"The prefetcher guessed {experts!s:.80}; a layer has experts 0 to {len(stage) - 1}.")
        return [stage[expert] for expert in experts]

    def _head(self, x: NDArray[np.float32], feeds: Sequence[Feed], tidy: Callable[[], None]) -> None:
        groups = _head_groups(x, feeds)
        if not groups:
            return
        stage, scale = self.stages.output, self.outline.config.logit_scale
        norm = self.weights.trunk[None]["output_norm"]

        def project(_: None, blocks: Sequence[int]) -> None:
            for block in blocks:
                rows, first = self.weights.rows(block), self.outline.blocks[block].parts[0].first_row
                for states, readouts in groups:
                    count = sum(len(readout.rows) for readout in readouts)
                    scores = np.asarray(self.functions.head(states, norm, (rows,), np.int32(count)))[:count] * scale
                    for readout in readouts:
                        readout.take(readout.places, first, scores[: len(readout.rows)])
                        scores = scores[len(readout.rows) :]
                    del scores
                    tidy()

        layers = len(self.stages.dense)
        if not self.tiers.resident.issuperset(stage):
            self.tiers.record(stage, self._turn(layers), np.ones(len(stage)), len(feeds))
        self.tiers.fold(stage, project, None, ahead=self._certain_after(layers))

    def _certain_after(self, index: int) -> list[int]:
        """The blocks of the stages that follow layer `index`, into the next pass, up to the second that must move."""
        blocks: list[int] = []
        if self.prefetcher:
            on_disk = 0
            for _, stage in sorted(self._cold_stages, key=lambda entry: entry[0] <= index):
                blocks += (missing := list(stage) if self.tiers.device_pool else self.tiers.missing(stage))
                if (on_disk := on_disk + bool(missing)) == DENSE_STAGES_AHEAD:
                    break
        return blocks

    def _turn(self, layer: float) -> float:
        return (layer + 1) / (len(self.stages.dense) + 2)


def _head_groups(x: NDArray[np.float32], feeds: Sequence[Feed]) -> list[tuple[NDArray[np.float32], list[Readout]]]:
    """The padded states of at most HEAD_TOKENS tokens, of any sequences, and where their logits go."""
    groups: list[list[Readout]] = []
    end = room = 0
    for feed in feeds:
        rows, places, take = feed.readout
        while len(rows):
            if not room:
                groups.append([])
                room = HEAD_TOKENS
            groups[-1].append(Readout(end + rows[:room], places[:room], take))
            rows, places, room = rows[room:], places[room:], max(room - len(rows), 0)
        end += len(feed.tokens)

    def padded(readouts: Sequence[Readout]) -> NDArray[np.float32]:
        rows = np.concatenate([readout.rows for readout in readouts])
        states = np.zeros((bucket(len(rows)), x.shape[1]), np.float32)
        states[: len(rows)] = x[rows]
        return states

    return [(padded(readouts), readouts) for readouts in groups]
