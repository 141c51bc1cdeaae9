"""A store and a plan, made into something that computes logits."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from colibri_jax.engine.cache import Held, StateCache
from colibri_jax.engine.functions import Functions
from colibri_jax.engine.scratch import Scratch
from colibri_jax.engine.step import Feed, Logits, Stepper
from colibri_jax.engine.weights import Weights
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.ops import Ops
from colibri_jax.kernels.reference import JaxOps
from colibri_jax.machine.memory import trim_heap
from colibri_jax.plan import Plan
from colibri_jax.plan.stages import find_stages
from colibri_jax.settings import Settings
from colibri_jax.store.progress import Progress
from colibri_jax.store.readers import open_reader
from colibri_jax.store.store import Store
from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.policies import find_policy
from colibri_jax.tiers.tiers import Tiers


def choose_ops(settings: Settings, threads: int) -> Ops:
    return JaxOps() if settings.kernels == "jax" else CpuOps(settings.kernels or instruction_sets()[-1], threads)


class Engine:
    def __init__(self, store: Store, plan: Plan, settings: Settings, progress: Progress) -> None:
        self.store, self.plan, self.settings = store, plan, settings
        outline, config = store.outline, store.outline.config
        ops = choose_ops(settings, plan.threads)
        self.backend = f"cpu-{ops.instruction_set}" if isinstance(ops, CpuOps) else "cpu-jax"
        self.reader = open_reader(settings.reader, store)
        self._device = jax.devices("cpu")[0]

        ledger = Ledger(plan.budget_bytes)
        ledger.draw("runtime", plan.runtime_bytes)
        ledger.draw("trunk", plan.trunk_bytes)
        policy = find_policy(settings.policy)(len(outline.blocks))
        self.tiers = Tiers(store, self.reader, plan._placement, policy, ledger)
        try:
            self._scratch = Scratch(outline, settings, plan.context, self.tiers)
            self.tiers.load_hot(progress)
            stages, functions = find_stages(outline), Functions(ops, outline.family, config)
            weights = Weights(store, stages, self.tiers)
            self.cache = StateCache(
                states=[outline.family.state(config, layer) for layer in range(config.layers)],
                sequences=plan.batch_size,
                context=plan.context,
                dtype=np.float32 if plan.kv_dtype == "f32" else np.float16,
                zeros=functions.zeros,
                draw=partial(self.tiers.draw, "KV cache"),
                lazy=isinstance(ops, CpuOps),
            )
        except BaseException:
            self.tiers.close()
            raise
        self._stepper = Stepper(
            outline, stages, functions, weights, self.tiers, self.cache, settings.prefetch, isinstance(ops, CpuOps)
        )
        if not plan.cold_bytes:
            self._warm_up()
        trim_heap()

    def step(self, feeds: Sequence[Feed], after_layer: Callable[[int], None] | None = None) -> None:
        """One pass over at most a chunk of tokens, of any number of sequences."""
        with self._scratch.lend(sum(len(feed.tokens) for feed in feeds)) as tidy, jax.default_device(self._device):
            self._stepper.step(feeds, tidy, after_layer)

    def feed(self, sequence: Held, tokens: Sequence[int], logits: Logits, report: Callable[[float], None]) -> None:
        """Compute `tokens` chunk by chunk, with the logits of the last ones in `logits`.

        `report` is told after each layer how many tokens' work is done, and may raise to cancel.
        """
        unwanted, layers = len(tokens) - len(logits), self.store.outline.config.layers
        for start in range(0, len(tokens), self.plan.chunk_tokens):
            chunk = tokens[start : start + self.plan.chunk_tokens]
            wanted = logits[max(start - unwanted, 0) : max(start + len(chunk) - unwanted, 0)]

            def after_layer(index: int, done: int = start, count: int = len(chunk)) -> None:
                report(done + count * (index + 1) / layers)

            self.step([Feed(sequence, chunk, wanted)], after_layer)

    def close(self) -> None:
        # A step that was interrupted may still be reading the slabs.
        jax.block_until_ready([array for arrays in self.cache.arrays for array in arrays if not array.is_deleted()])
        self.cache.arrays.clear()
        self.tiers.close()

    def _warm_up(self) -> None:
        """Compile the decoding step, so that an answer does not stall after its first token."""
        sequence = self.cache.open()
        self.step([Feed(sequence, [0], np.empty((1, self.store.outline.config.vocabulary), np.float32))])
        self.cache.close(sequence)
