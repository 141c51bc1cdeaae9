"""A store and a plan, made into something that computes logits."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.caller import Caller
from colibri_jax.engine.card import explaining_full_gpu, lend_experts_to_host, load_kernels
from colibri_jax.engine.card_walker import CardWalker
from colibri_jax.engine.distributed.peers import Done, Peer, Work
from colibri_jax.engine.encoder_step import EncoderStepper
from colibri_jax.engine.experts import ExpertRunner
from colibri_jax.engine.feeds import Feed, Hidden, in_chunks
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.layers import LayerRunner
from colibri_jax.engine.lookahead import Lookahead
from colibri_jax.engine.observers.routing import RoutingRecorder
from colibri_jax.engine.observers.taps import AfterLayer, Tap, Taps
from colibri_jax.engine.observers.tracing import open_tracer, plan_header
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.pages import Pages
from colibri_jax.engine.scratch import Scratch
from colibri_jax.engine.stacks import StackRunner
from colibri_jax.engine.step import Stepper
from colibri_jax.engine.texts import Rows, Text
from colibri_jax.engine.tiering import Tiering
from colibri_jax.engine.turn import Turn
from colibri_jax.engine.vocabulary import Vocabulary
from colibri_jax.engine.walker import Walker
from colibri_jax.engine.weights import Weights
from colibri_jax.errors import ColibriError
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.machine.cuda import Pinner
from colibri_jax.machine.memory import trim_heap
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.stacks.stack import Floats
from colibri_jax.models.state import KV_DTYPES
from colibri_jax.plan import Plan
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.footprint import longest_chunk
from colibri_jax.plan.preload import preload_order
from colibri_jax.plan.turns import StackTurn
from colibri_jax.settings import plugins
from colibri_jax.settings.schema import Settings
from colibri_jax.store.progress import Progress
from colibri_jax.store.readers.table_reader import TableReader
from colibri_jax.store.records.routing import heat_path
from colibri_jax.store.store import Store
from colibri_jax.tiers.native.cuda.in_step import CardLeases
from colibri_jax.tiers.prefetchers import PREFETCHERS, Prefetcher
from colibri_jax.tiers.pressure import Watcher


class Engine:
    """Puts the parts of a pass together, and takes the turn for whatever is asked of them."""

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
        gives_hidden: bool = False,
    ) -> None:
        """Without `watch`, it gives no memory back to other programs. With `heat`, it follows every layer's router.

        `gives_hidden` is for a model whose MTP layer drafts.
        """
        self._gives_hidden = gives_hidden or store.outline.family.given_width is not None
        layout = layout_of(plan)
        self.store, self.plan, self.settings, self.device = store, plan, settings, device
        self.outline = outline = store.outline.for_shard(layout.shard)
        self.backend, self._backend_name = layout.backend, layout.backend.describe(device.platform)
        self.taps, self.is_altered = Taps(), False
        self.turn = Turn(self._recover)
        self._is_built = self._is_closing = False
        prefetcher = plugins.make(
            settings.prefetcher, PREFETCHERS, Prefetcher, outline.config.layers, outline.config.experts
        )
        with ExitStack() as closing, explaining_full_gpu(plan):
            self._card = load_kernels(self.backend, outline, plan.kv_dtype, device, settings.compile_cache)
            self.tiering = Tiering(store, outline, plan, settings, progress, device, pinner, self._card)
            self.tiers = self.tiering.tiers
            closing.callback(self.tiers.close)
            self._caller = Caller()
            closing.callback(self._caller.close)
            tracer = open_tracer(store, plan, settings) if layout.shard.is_lead else None
            if tracer:
                closing.callback(tracer.close)
            self._scratch = Scratch(outline, layout.host_backend, settings, plan.context, self.tiers)
            if watch:  # From now on, so that a load can give way to other programs.
                closing.callback(Watcher(self.tiering.pressure, self._after_memory_check).stop)
            self.tiering.load()
            self._build(prefetcher if settings.prefetch else None, heat)
            if layout.shard.is_lead and not settings.prefer_cached:  # The record is of the model's own routing.
                closing.callback(self.routing.save)
            self.tiering.fill_device(outline, plan, self.routing.earlier, settings.preload)
            if settings.preload:
                self.tiering.residence.preload(preload_order(outline, self.routing.earlier), progress)
            if tracer:
                tracer.weights_bytes, tracer.compile_s = self.weights_bytes, self.functions.compile_s
            self.tiers.tracer = tracer
            self._is_built = True  # Until now, the watcher has left the turn alone.
            if plan.shares == 1 and not outline.config.is_encoder:
                self._warm_up()
            self._closing = closing.pop_all()
        self._reported_totals = self.tiers.totals
        trim_heap()

    @property
    def backend_name(self) -> str:
        vulkan = self.tiers.vulkan_tier
        return f"{self._backend_name}+vulkan" if vulkan and vulkan.queue else self._backend_name

    def step(
        self,
        feeds: Sequence[Feed],
        after_layer: Callable[[int], None] = lambda layer: None,
        given: Hidden | None = None,
        seen: Floats | None = None,
    ) -> jax.Array | None:
        """One pass over at most a chunk of tokens, of any number of sequences.

        With `gives_hidden`, it returns their last hidden states, padded. An MTP layer is `given` such states, one for
        each token, and returns its own if it is asked for logits. `seen` has the vectors of the one picture that
        the step has tokens of.
        """
        with self._computing(sum(len(feed.tokens) for feed in feeds)) as tidy_heap:
            return self._stepper.step(feeds, tidy_heap, partial(self._between_layers, after_layer), given, seen)

    def encode(self, texts: Sequence[Text], after_layer: Callable[[int], None]) -> list[Rows]:
        """One pass of an encoder over whole texts, of at most a chunk of tokens together. Gives each one's outputs."""
        config, between_layers = self.outline.config, partial(self._between_layers, after_layer)
        assert isinstance(config, EncoderConfig)
        with self._computing(sum(len(text.tokens) for text in texts)) as tidy_heap:
            return EncoderStepper(self._stepper, config).step(texts, tidy_heap, between_layers)

    @contextmanager
    def running_stack(self, turn: StackTurn, between_calls: Callable[[], None]) -> Iterator[StackRunner]:
        """The stack's blocks are in memory for this turn alone. `between_calls` may raise to cancel."""

        def after_call() -> None:
            self._require_open()
            tidy_heap()
            between_calls()

        with self.turn.take(), jax.default_device(self.device), explaining_full_gpu(turn.plan):
            self._require_open()
            try:
                self.tiering.adopt(turn.plan)
                self._refresh()
                with self._scratch.lend_bytes(turn.plan.scratch_bytes, turn.call_bytes) as tidy_heap:
                    parts = self.outline, turn.demand, self.functions, self._weights, self.tiers
                    runner = StackRunner(*parts, self.settings.prefetch, after_call, self._let_go_if_short)
                    yield runner
                    runner.forget()
            finally:
                self.tiering.adopt(self.plan)
                self._refresh()
                trim_heap()

    @contextmanager
    def lending(self, nbytes: int) -> Iterator[None]:
        """Between steps: a part of the budget, for other work. Raises a `BudgetError` if the cache cannot give it."""
        self.rest()
        with self.tiering.residence.lending(nbytes):
            self.tiers.draw("loans", nbytes)
            try:
                yield
            finally:
                trim_heap()
                self.tiers.repay("loans", nbytes)

    def feed(self, feeds: Sequence[Feed], report: Callable[[float], None], chunk_tokens: int | None = None) -> None:
        """Compute any number of tokens, chunk by chunk.

        `report` is told after each layer how many tokens' work is done, and may raise to cancel.
        """
        layers, chunk_tokens = self.outline.config.layers, chunk_tokens or self.plan.chunk_tokens
        for number, chunk in enumerate(in_chunks(feeds, chunk_tokens)):
            tokens = sum(len(feed.tokens) for feed in chunk)

            def after_layer(layer: int, done: int = number * chunk_tokens, count: int = tokens) -> None:
                report(done + count * (layer + 1) / layers)

            self.step(chunk, after_layer)

    def work(self, work: Work) -> Done:
        """What a shard other than the lead does in place of a step."""
        with self._computing(work.tokens):
            bits = np.array(self._experts.run_for_lead(work)).view(np.int32)
            self._let_go_if_short()
        before, self._reported_totals = self._reported_totals, self.tiers.totals
        return Done(bits, np.subtract(self._reported_totals, before))

    def add_peer(self, peer: Peer, chunk_tokens: int) -> None:
        """Other shards, which take steps of at most `chunk_tokens`."""
        self._experts.peers.append(peer)
        self.plan = replace(self.plan, chunk_tokens=min(self.plan.chunk_tokens, chunk_tokens))
        self._closing.callback(peer.close)

    def weights_bytes(self) -> int:
        """Those that are in memory now, on the host and on the device."""
        tiers = self.tiers
        on_vulkan_bytes = tiers.vulkan_tier.own_bytes if tiers.vulkan_tier else 0
        return (
            self.plan.trunk_bytes + sum(pool.committed_bytes for pool in {tiers.host, tiers.device}) + on_vulkan_bytes
        )

    def rest(self) -> None:
        """Give back scratch, stop prefetching, and wait until the disk is quiet."""
        with self.turn.take():
            self._scratch.settle()
            self.tiers.rest()

    def replan(self, plan: Plan, settings: Settings) -> None:
        """Run another plan for the same context."""
        with self.turn.take(), explaining_full_gpu(plan):
            self._stop_work()
            self._scratch.settle()
            if tracer := self.tiers.tracer:
                tracer.start_again(plan_header(plan))
            self.plan, self.settings = plan, settings
            if (one_call := layout_of(plan).one_call) != self._stepper.one_call:
                self._stepper.one_call = one_call
                self.functions.leased_pass.forget()
            self.tiering.adopt(plan)
            self._refresh()
            self.tiering.fill_device(self.outline, plan, self.routing.earlier, preloads=False)
            if plan.cache_bytes and settings.prefetch:
                self.tiering.resume_filling(self.store.outline, self.routing.earlier)
        trim_heap()

    def alter(
        self, after_layer: AfterLayer | None, masks: Mapping[int, NDArray[np.bool_]], editors: Sequence[Tap] = ()
    ) -> None:
        """Change the model itself, or with none of these, change it back. The caller forgets what sequences hold."""
        with self.turn.take():
            self.taps.after_layer, self.taps.editors = after_layer, editors
            self.is_altered = bool(after_layer or masks or editors)
            self._weights.mask(masks)
            if self._walker:
                self._walker.forget_weights()
            self._refresh()

    def fill_cache(self) -> None:
        """Start filling what is free of the cache, behind whatever else runs. Only the first call does anything."""
        if self.plan.cache_bytes and self.settings.prefetch:
            self.tiering.start_filling(self.store.outline, self.routing.earlier)

    def close(self) -> None:
        if threading.current_thread().name.startswith("colibri-"):
            # The garbage collector may close a model on one of its own threads, which may be holding a lock.
            threading.Thread(target=self.close).start()
            return
        self._is_closing = True  # At the interpreter's exit, another thread may still be in a step. That ends it.
        self._stop_work()
        self._closing.close()
        self.cache.release()

    def _build(self, prefetcher: Prefetcher | None, follows_all_routers: bool) -> None:
        outline, plan, settings, tiers = self.outline, self.plan, self.settings, self.tiers
        leases = CardLeases(self._card.modules, tiers.card_tier.number) if self._card and tiers.card_tier else None
        self.functions = functions = Functions(
            self.backend,
            outline,
            self.device,
            settings.compile_cache,
            leases,
            self._gives_hidden,
            bool(tiers.vulkan_tier),
        )
        host_functions = None
        if settings.host_compute and tiers.device is not tiers.host and not leases:
            host_functions = Functions(choose_backend(None, plan.threads), outline, tiers.cpu, settings.compile_cache)
        self.routing = RoutingRecorder(self.store, heat_path(self.store.path, settings), follows_all_routers)
        self.routing.prime(self.tiering.policy)
        if tiers.device_pool:
            self.routing.prime(tiers.device_pool.heat)
        tiers.rerank()
        self.cache = cache = StateCache(
            states=outline.states,
            sequences=plan.batch_size,
            context=plan.context,
            dtype=KV_DTYPES[plan.kv_dtype],
            zeros=functions.zeros,
            copy_row=functions.copy_row,
            draw=self._draw_kv,
            repay=self._repay_kv,
            lazy=self.backend.commits_lazily,
            lock=self.turn.lock,
            chunk_tokens=longest_chunk(self.backend, settings, plan.chunk_tokens),
        )
        self.pages = Pages(cache, functions, self.turn)
        self._weights = weights = Weights(self.store, tiers, self.device)
        if (gpu_tier := tiers.card_tier or tiers.vulkan_tier) and outline.shard.total == 1:
            lend_experts_to_host(outline, weights, gpu_tier)
        self._lookahead = lookahead = Lookahead(outline.stages, tiers, prefetcher)
        self._usage = usage = Usage(outline, tiers, self.routing)
        self._experts = ExpertRunner(outline, functions, host_functions, weights, tiers, lookahead, usage)
        self._layers = LayerRunner(
            outline,
            functions,
            weights,
            cache,
            tiers,
            self._experts,
            lookahead,
            usage,
            self.taps,
            settings.prefer_cached,
        )
        tables = {table.name: TableReader(self.store, table) for table in outline.tables}
        vocabulary = Vocabulary(outline, functions, weights, tiers, lookahead, usage, tables)
        fuses_layers = self.backend.fuses_layers and outline.shard.total == 1
        functions.resident_pass.while_compiling = functions.leased_pass.while_compiling = self._compiling_a_pass
        self._walker = None
        if tiers.walk and fuses_layers and (prefetcher is None or type(prefetcher) is Prefetcher):
            parts = outline, functions, weights, cache, tiers, tiers.walk, lookahead, usage, self._caller
            walker = CardWalker if leases else Walker
            self._walker = walker(*parts, settings.prefer_cached, may_fetch=self.store.caches_url)
        self._stepper = Stepper(
            outline,
            functions,
            cache,
            vocabulary,
            weights,
            self._layers,
            self._walker,
            usage,
            self.taps,
            layout_of(plan).one_call,
        )
        self._refresh()

    def _require_open(self) -> None:
        if self._is_closing:
            raise ColibriError("This model was closed while it computed.")

    def _between_layers(self, after_layer: Callable[[int], None], layer: int) -> None:
        self._require_open()
        self._let_go_if_short()
        after_layer(layer)

    def _refresh(self) -> None:
        """Take note of which blocks are resident. Safe between steps, and between the layers of one."""
        self._weights.set_resident(self.tiers.resident)
        self._lookahead.refresh()
        self._usage.refresh()
        self._layers.forget_weights()
        if self._walker:
            self._walker.refresh()

    def _draw_kv(self, nbytes: int) -> None:
        if not self.plan.gpu_bytes:
            self.tiers.draw("KV cache", nbytes)

    def _repay_kv(self, nbytes: int) -> None:
        if not self.plan.gpu_bytes:
            self.tiers.repay("KV cache", nbytes)

    @contextmanager
    def _compiling_a_pass(self) -> Iterator[None]:
        nbytes = self._stepper.one_call.compiling_bytes
        self.tiers.draw("compiling", nbytes)
        try:
            yield
        finally:
            trim_heap()
            self.tiers.repay("compiling", nbytes)

    @contextmanager
    def _computing(self, tokens: int) -> Iterator[Callable[[], None]]:
        with self.turn.take(), jax.default_device(self.device), explaining_full_gpu(self.plan):
            if self.tiering.should_load:
                self.tiering.load_again()
                self._refresh()
            with self._scratch.lend(tokens) as tidy_heap:
                yield tidy_heap
            self.tiering.warn_of_failures()

    def _recover(self) -> None:
        """After an interrupt, trust no lease and no cached block."""
        self._stop_work()
        self.tiering.residence.recover()
        self._scratch.recover()
        self.tiers.repay("compiling", self.tiers.ledger.accounts["compiling"])
        self._refresh()

    def _stop_work(self) -> None:
        self.tiering.stop_filling()
        with self.turn.lock:
            self._caller.wait_until_idle()
            self.cache.wait_for_compute()

    def _let_go_if_short(self) -> None:
        """Stream the hot blocks if the machine needs their memory. The first step that has room loads them again."""
        if self.tiering.should_let_go:
            if not self._caller.is_busy:  # What runs there holds a lease on whatever it reads.
                self.cache.wait_for_compute()
            self.tiering.residence.let_go()
            self._refresh()

    def _after_memory_check(self) -> None:
        """On the watcher's thread. While a step runs, it lets go by itself, between its layers."""
        if self._is_built:
            self.turn.run_if_free(self._let_go_if_short)

    def _warm_up(self) -> None:
        """Compile the decoding steps, with and without drafts, so that an answer does not stall part of the way."""
        has_room_for_drafts = min(self.plan.context, self.plan.chunk_tokens) > 2
        drafts = self.settings.speculation and self.backend.is_batch_invariant and has_room_for_drafts
        counts = (1, 2) if drafts else (1,)
        if self.plan.cold_bytes or ((self._card or self.plan.vulkan) and not self._weights.is_all_resident):
            with self.turn.take(), jax.default_device(self.device):
                for count in counts:
                    self._stepper.compile(count)
            return
        sequence = self.cache.open()
        with self.tiers.tracer.muted() if self.tiers.tracer else nullcontext():
            for count in counts:
                logits = np.empty((count, self.outline.config.vocabulary), np.float32)
                self.step([Feed(sequence, [0] * count, logits)])
        self.cache.close(sequence)
