"""A store and a plan, made into something that computes logits."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.cache import CachedSequence, StateCache
from colibri_jax.engine.distributed.peers import Done, Peer, Work
from colibri_jax.engine.experts import ExpertRunner
from colibri_jax.engine.feeds import Feed, in_chunks
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.observers.routing import RoutingRecorder
from colibri_jax.engine.observers.taps import AfterLayer, Taps
from colibri_jax.engine.observers.tracing import open_tracer
from colibri_jax.engine.scratch import Scratch
from colibri_jax.engine.step import Stepper
from colibri_jax.engine.weights import Weights
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.registry import choose_ops, describe_ops
from colibri_jax.machine.cuda import Pinner
from colibri_jax.machine.memory import trim_heap
from colibri_jax.models.state import KV_DTYPES, State
from colibri_jax.plan import Plan
from colibri_jax.plan.devices import on_host
from colibri_jax.plan.footprint import BUFFERED_READS
from colibri_jax.plan.measure.disk_probes import USUAL_DEPTH
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.preload import preload_order
from colibri_jax.settings import plugins
from colibri_jax.settings.schema import Settings
from colibri_jax.store.progress import Progress
from colibri_jax.store.readers.registry import READERS, open_reader
from colibri_jax.store.records.routing import heat_path
from colibri_jax.store.store import Store
from colibri_jax.text.tokens import shared_length
from colibri_jax.tiers.filler import Filler
from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.policies import make_policy
from colibri_jax.tiers.prefetchers import PREFETCHERS, Prefetcher
from colibri_jax.tiers.pressure import Pressure, Watcher
from colibri_jax.tiers.reads import ReadQueue
from colibri_jax.tiers.residence import Residence
from colibri_jax.tiers.tiers import Tiers


class CancelledError(Exception):
    """What `after_layer` raises to end a step."""


class Engine:
    def __init__(
        self,
        store: Store,
        plan: Plan,
        settings: Settings,
        progress: Progress,
        device: jax.Device,
        pinner: Pinner | None = None,
        *,
        watch: bool = True,
        heat: bool = False,
    ) -> None:
        """Without `watch`, it gives no memory back to other programs. With `heat`, it follows every layer's router."""
        self.store, self.plan, self.settings, self.device = store, plan, settings, device
        self.outline = outline = store.outline.shared(plan._share)
        config, placement, is_lead = outline.config, plan._placement, not plan._share.number
        ops = choose_ops(settings.kernels, plan.threads)
        self.backend = describe_ops(ops, device.platform)
        policy = make_policy(settings.policy, len(outline.blocks))
        prefetcher = plugins.make(settings.prefetcher, PREFETCHERS, Prefetcher, config.layers, config.experts)
        self._hot = set(placement.host_hot)
        self.reader = open_reader(settings.reader, store, self._hot)
        self.taps, self.is_altered = Taps(), False
        self.queue_depth = _queue_depth(store, plan, settings)
        self._progress, self.kv_bytes = progress, 0
        self._turn = threading.Lock()  # Held for a step, and to change which blocks are resident.
        self._was_interrupted = False
        self._filler: Filler | None = None

        ledger = Ledger(plan.budget_bytes)
        ledger.draw("runtime", plan.runtime_bytes + plan.draft_bytes)
        ledger.draw("trunk", plan.trunk_bytes)
        ledger.draw("devices", plan._device_charge_bytes + plan.other_devices_bytes)
        reads = ReadQueue(store, self.reader, self.queue_depth)
        pinner = None if READERS[settings.reader].kernel_caches else pinner  # Its slots are files' pages.
        self.tiers = Tiers(outline.sizes.tolist(), reads, placement, policy, ledger, device, pinner)
        with ExitStack() as closing:
            closing.callback(self.tiers.close)
            if tracer := open_tracer(store, plan, settings) if is_lead else None:
                closing.callback(tracer.close)
            self._scratch = Scratch(outline, on_host(settings, plan._is_on_gpu), plan.context, self.tiers)
            self._residence = Residence(self.tiers, placement)
            self._turn.acquire()  # Until there is a stepper.
            self._pressure = Pressure(self._residence, plan.reserve_bytes)
            if watch:
                closing.callback(Watcher(self._pressure, self._yield_if_idle).stop)
            self._residence.load(progress)
            if settings.pin:
                self._residence.lock_in_ram()
            self.functions = functions = Functions(ops, outline.family, config, device, settings.compile_cache)
            self.routing = routing = RoutingRecorder(store, heat_path(store.path, settings), heat)
            routing.prime(policy)
            if self.tiers.device_pool:
                routing.prime(self.tiers.device_pool.heat)
            self.cache = StateCache(
                states=outline.states,
                sequences=plan.batch_size,
                context=plan.context,
                dtype=KV_DTYPES[plan.kv_dtype],
                zeros=functions.zeros,
                copy_row=functions.copy_row,
                draw=self._draw_kv,
                lazy=isinstance(ops, CpuOps),
            )
            weights = Weights(store, self.tiers, device)
            self._runner = ExpertRunner(outline, functions, weights, self.tiers, self._host_functions())
            parts = outline, outline.stages, functions, weights, self._runner, self.tiers, self.cache, routing
            self._stepper = Stepper(
                *parts, self.taps, prefetcher if settings.prefetch else None, fuse_runs=isinstance(ops, CpuOps)
            )
            if is_lead:
                closing.callback(routing.save)
            if settings.preload:
                self._residence.preload(preload_order(outline, routing.earlier), progress)
            self._turn.release()
            self.tiers.tracer = tracer
            if not plan.cold_bytes and plan.shares == 1:
                self._warm_up()
            self._told = self.tiers.totals
            self._closing = closing.pop_all()
        trim_heap()

    def step(self, feeds: Sequence[Feed], after_layer: Callable[[int], None] = lambda index: None) -> None:
        """One pass over at most a chunk of tokens, of any number of sequences."""

        def between_layers(index: int) -> None:
            self._yield_hot_blocks()
            after_layer(index)

        with self._computing(sum(len(feed.tokens) for feed in feeds)) as tidy:
            self._stepper.step(feeds, tidy, between_layers)

    def work(self, work: Work) -> Done:
        """What a share other than the lead does in place of a step."""
        with self._computing(work.tokens):
            bits = np.array(self._stepper.work(work)).view(np.int32)
            self._yield_hot_blocks()
        before, self._told = self._told, self.tiers.totals
        return Done(bits, np.subtract(self._told, before))

    def add_peer(self, peer: Peer, chunk_tokens: int) -> None:
        """Other shares, which take steps of at most `chunk_tokens`."""
        self._runner.peers.append(peer)
        self.plan = replace(self.plan, chunk_tokens=min(self.plan.chunk_tokens, chunk_tokens))
        self._closing.callback(peer.close)

    def feed(self, feeds: Sequence[Feed], report: Callable[[float], None]) -> None:
        """Compute any number of tokens, chunk by chunk.

        `report` is told after each layer how many tokens' work is done, and may raise to cancel.
        """
        layers, chunk_tokens = self.store.outline.config.layers, self.plan.chunk_tokens
        for number, chunk in enumerate(in_chunks(feeds, chunk_tokens)):
            tokens = sum(len(feed.tokens) for feed in chunk)

            def after_layer(index: int, done: int = number * chunk_tokens, count: int = tokens) -> None:
                report(done + count * (index + 1) / layers)

            self.step(chunk, after_layer)

    def rest(self) -> None:
        """Stop reading ahead, and wait until the disk is quiet."""
        with self._taking_turn():
            self.tiers.rest()

    def read_page(self, page: int) -> Iterator[NDArray[Any]]:
        """A copy of what each paged array holds in this page of the KV cache."""
        for layer, state in self._paged_states:
            with self._taking_turn():
                parts = self.functions.read_page(self.cache.arrays[layer][: len(state.paged)], np.int32(page))
                jax.block_until_ready(parts)
            yield from map(np.asarray, parts)

    def write_page(self, page: int, parts: Iterable[NDArray[Any]]) -> None:
        """The reverse."""
        parts, arrays = iter(parts), self.cache.arrays
        try:
            for layer, state in self._paged_states:
                own = tuple(islice(parts, count := len(state.paged)))
                with self._taking_turn():
                    paged = jax.block_until_ready(self.functions.write_page(arrays[layer][:count], np.int32(page), own))
                    arrays[layer] = (*paged, *arrays[layer][count:])
        except BaseException:
            self.cache.recover({})
            raise

    def replan(self, plan: Plan, settings: Settings) -> None:
        """Run another plan for the same context. Blocks that both keep in memory are not read again."""
        with self._taking_turn():
            self._stop_work()
            self.plan, self.settings = plan, settings
            self.tiers.ledger.settle("devices", plan._device_charge_bytes)
            self._residence.adopt(plan._placement, plan.budget_bytes)
            self._pressure.reserve_bytes = plan.reserve_bytes
            self._hot.clear()
            self._hot.update(plan._placement.host_hot)
            if READERS[settings.reader].kernel_caches:  # A block that was mapped would not stay.
                self._residence.recover()
            self._residence.load(self._progress)
            if settings.pin:
                self._residence.lock_in_ram()
            self._stepper.refresh()
        trim_heap()

    def alter(self, after_layer: AfterLayer | None, masks: Mapping[int, NDArray[np.bool_]]) -> None:
        """Change the model itself, or with neither, change it back. The caller forgets what sequences hold."""
        with self._taking_turn():
            self.taps.after_layer, self.is_altered = after_layer, bool(after_layer or masks)
            self._stepper.weights.mask(masks)
            self._stepper.refresh()

    @property
    def is_loaded(self) -> bool:
        """Whether the hot blocks are in memory. They are not while the machine needs their room."""
        return self._residence.is_loaded

    @property
    def can_resume(self) -> bool:
        """Whether a sequence can go on from a part of it in steps of any size, with the same bits."""
        return self.settings.kernels != "jax"

    def keep(self, sequence: CachedSequence, tokens: Sequence[int]) -> int:
        """Roll the sequence back to what it shares with `tokens`, or as near as it can, and give that length."""
        return self.cache.rollback(sequence, shared_length(sequence.tokens, tokens))

    def fill_cache(self) -> None:
        """Start filling what is free of the cache, behind whatever else runs. Only the first call does anything."""
        if not self._filler and self.plan.cache_bytes and self.settings.prefetch:
            self._filler = Filler(self.tiers, preload_order(self.store.outline, self.routing.earlier))

    def close(self) -> None:
        if threading.current_thread().name.startswith("colibri-"):
            # The garbage collector may close a model on one of its own threads, which may be holding a lock.
            return threading.Thread(target=self.close).start()
        self._stop_work()
        self._closing.close()
        self.cache.arrays.clear()
        return None

    @property
    def _paged_states(self) -> list[tuple[int, State]]:
        return [(layer, state) for layer, state in enumerate(self.cache.states) if state.paged]

    def _host_functions(self) -> Functions | None:
        if not (self.settings.host_compute and self.tiers.device_pool):
            return None
        ops, outline = choose_ops(None, self.plan.threads), self.outline
        return Functions(ops, outline.family, outline.config, self.tiers.cpu, self.settings.compile_cache)

    def _draw_kv(self, nbytes: int) -> None:
        if not self.plan.gpu_bytes:
            self.tiers.draw("KV cache", nbytes)
        self.kv_bytes += nbytes

    @contextmanager
    def _computing(self, tokens: int) -> Iterator[Callable[[], None]]:
        with self._taking_turn(), jax.default_device(self.device):
            if self._residence.has_room and not self._residence.is_loaded:
                self._residence.load(self._progress)
                self._stepper.refresh()
            with self._scratch.lend(tokens) as tidy:
                yield tidy

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """An exception such as Ctrl-C may come in mid-bookkeeping, so the turn after one starts with an empty cache."""
        with self._turn:
            self._recover()
            self._was_interrupted = True
            try:
                yield
            except CancelledError:
                self._was_interrupted = False
                raise
            self._was_interrupted = False

    def _recover(self) -> None:
        if self._was_interrupted:
            self._stop_work()
            self._residence.recover()
            self._scratch.recover()
            self._stepper.refresh()
            self._was_interrupted = False

    def _stop_work(self) -> None:
        if self._filler:
            self._filler.stop()
        self._wait_for_compute()

    def _wait_for_compute(self) -> None:
        """A step that was interrupted may still be reading the slabs."""
        jax.block_until_ready([array for arrays in self.cache.arrays for array in arrays if not array.is_deleted()])

    def _yield_hot_blocks(self) -> None:
        """If the machine needs their memory. They are loaded again before the first step that has room."""
        if self._residence.is_loaded and not self._residence.has_room:
            self._wait_for_compute()
            self._residence.let_go()
            self._stepper.refresh()

    def _yield_if_idle(self) -> None:
        if self._turn.acquire(blocking=False):
            try:
                self._recover()
                self._yield_hot_blocks()
            finally:
                self._turn.release()

    def _warm_up(self) -> None:
        """Compile the decoding steps, with and without guesses, so that an answer does not stall part of the way."""
        sequence, plan = self.cache.open(), self.plan
        guesses = self.settings.speculation and self.can_resume and min(plan.context, plan.chunk_tokens) > 2
        with self.tiers.tracer.muted() if self.tiers.tracer else nullcontext():
            for count in (1, 2) if guesses else (1,):
                logits = np.empty((count, self.store.outline.config.vocabulary), np.float32)
                self.step([Feed(sequence, [0] * count, logits)])
        self.cache.close(sequence)


def _queue_depth(store: Store, plan: Plan, settings: Settings) -> int:
    """The probe takes the memory that the compiler will need later."""
    if READERS[settings.reader].scratch_blocks:
        return BUFFERED_READS
    return RateBook().queue_depth(store) if plan.cold_bytes else USUAL_DEPTH
