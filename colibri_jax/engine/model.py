"""A loaded model, as its users see it."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from colibri_jax.engine import census, choices
from colibri_jax.engine.cache import Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.generation import Completion, Request, Speaker, generate
from colibri_jax.engine.prompts import Prompt, Prompts
from colibri_jax.engine.sampling import Sampling
from colibri_jax.engine.scoring import Scorer
from colibri_jax.engine.stream import Stream
from colibri_jax.engine.taps import AfterLayer
from colibri_jax.errors import BudgetError, ColibriError, ModelError, PromptError, SettingsError
from colibri_jax.kernels.operands import Routing
from colibri_jax.machine.memory import available_memory, trim_heap
from colibri_jax.models.pure import Params
from colibri_jax.plan import Plan
from colibri_jax.settings import Settings, expand, folder
from colibri_jax.sizes import format_size
from colibri_jax.store import parameters
from colibri_jax.store.handles import Handles
from colibri_jax.store.progress import Progress
from colibri_jax.tables import Table

log = logging.getLogger(__name__)

REPLANNED = ("memory", "reserve", "tiering", "hot_layers", "hot_layer_limit", "cache_size", "placement")


class Model:
    """Made by `colibri_jax.load`. It answers one request at a time.

    Each array that it gives is the caller's own, and outside the budget.
    """

    def __init__(self, speaker: Speaker, progress: Progress, planner: Callable[[Settings], Plan]) -> None:
        self.plan: Plan = speaker.engine.plan
        self.store = Handles(speaker.engine.store)
        self._speaker: Speaker | None = speaker
        self._progress, self._planner = progress, planner
        self._config = speaker.engine.store.outline.config
        self._lock = threading.RLock()
        self._requests = 0
        self._finalizer = weakref.finalize(self, speaker.close)

    def generate(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Completion:
        """Answer a text, a list of chat messages or a list of token ids. `raw` skips the chat template.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `seed`, `stop` and `ignore_eos`.
        """
        with self._lock:
            stream = self.stream(prompt, raw=raw, **options)
            for _ in stream:
                pass
        assert stream.completion
        return stream.completion

    def stream(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Stream:
        """As `generate`, but giving the text as it comes. Starting another request ends this one."""
        sampling, tokens = Sampling.parse(options), self._prompts.fitting(self.tokenize(prompt, raw=raw), room=1)
        return Stream(lambda is_cancelled: self._answer(Request(tokens, sampling, self._progress, is_cancelled)))

    def tokenize(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """The token ids that `generate` would give the model for this prompt."""
        return self._prompts.tokenize(prompt, raw)

    def logits(self, token_ids: Any, positions: Iterable[int] | None = None) -> jax.Array:
        """The logits after each token, or after those at `positions`: `[positions, vocabulary]`.

        A list of sequences gives `[sequences, positions, vocabulary]`. A negative position counts from each one's end.
        """
        is_batch = choices.is_batch(token_ids)
        batch = [self._ids(each) for each in (token_ids if is_batch else [token_ids])]
        rows = choices.positions(positions, list(map(len, batch)))
        with self._scoring() as scorer:
            logits = scorer.logits(batch, rows)
        return jax.device_put(logits if is_batch else logits[0], may_alias=True)

    def logprobs(self, prompt: Prompt, continuations: Iterable[Any], *, raw: bool = False) -> list[jax.Array]:
        """The log-probability of each token of each continuation, a text or ids. The prompt is computed once."""
        if isinstance(continuations, str):
            raise PromptError("continuations must be a list. Put a single one in brackets.")
        tokens, ends = self.tokenize(prompt, raw=raw), list(map(self._prompts.continuation, continuations))
        self._prompts.fitting(tokens, room=max(map(len, ends), default=1) - 1)
        with self._scoring() as scorer:
            found = [scorer.logprobs(tokens, end, is_known=bool(index)) for index, end in enumerate(ends)]
        return [jax.device_put(each.astype(np.float32)) for each in found]

    def perplexity(self, text: str | Sequence[int]) -> float:
        """Of all tokens but the first. A text that is longer than the context is taken in windows of that length."""
        if len(tokens := self._prompts.document(text)) < 2:
            raise PromptError("A perplexity needs two tokens or more.")
        with self._scoring() as scorer:
            return scorer.perplexity(tokens)

    def hidden_states(
        self, token_ids: Sequence[int], layers: Iterable[int] | None = None, *, before_experts: bool = False
    ) -> jax.Array:
        """What each of these layers passes on, or has before its experts: `[layers, tokens, width]`."""
        if before_experts:
            self._require_experts()
        tokens, chosen = self._ids(token_ids), choices.indices(layers, self._config.layers, "layer")
        with self._scoring() as scorer:
            return scorer.hidden_states(tokens, chosen, before_experts)

    def routing(self, token_ids: Sequence[int]) -> Routing:
        """Each token's `experts`, best first, and their `weights`. Both are `[layers, tokens, top_k]`."""
        self._require_experts()
        tokens = self._ids(token_ids)
        with self._scoring() as scorer:
            return scorer.routing(tokens)

    @contextmanager
    def intervene(
        self, *, after_layer: AfterLayer | None = None, masked_experts: Mapping[int, Iterable[int]] | None = None
    ) -> Iterator[None]:
        """CHANGES THE OUTPUT within a `with` block, where each `Completion` says `altered`.

        `after_layer(layer, hidden, positions)` replaces what a layer passes on, `[tokens, width]`. No router picks
        the `masked_experts` of its layer, and the next best take their place.
        """
        masks = choices.expert_masks(masked_experts or {}, self._config)
        if self._engine.is_altered:
            raise ColibriError("This model is within an intervention already. Put both changes into one.")
        log.warning("An intervention is in force: until it ends, the output is not that of %s.", self.plan.model)
        try:
            self._alter(after_layer, masks)
            yield
        finally:
            if self._speaker:
                self._alter(None, {})

    def replan(self, **settings: Any) -> Plan:
        """Change the budget or the placement without loading again. None takes a setting back to its default."""
        if other := [name for name in settings if name not in REPLANNED]:
            raise SettingsError(f"replan cannot change {other[0]}, only {', '.join(REPLANNED)}. Load the model again.")
        parsed = Settings.parse(settings)
        with self._lock:
            changed = replace(self._engine.settings, **{name: getattr(parsed, name) for name in settings})
            self.plan = self._planner(changed)
            self._engine.replan(self.plan, changed)
        return self.plan

    def blocks(self) -> Table:
        """Where each block is now."""
        return census.placement_map(self._engine)

    def counters(self) -> dict[str, Any]:
        """What has been used, read and moved since loading, and what is held now."""
        return census.counters(self._engine)

    def resident(self, block: int) -> jax.Array:
        """A copy of the packed bytes of a block that is in memory, with the sharding and memory kind of its tier."""
        with self._lock:
            return census.resident_copy(self._engine, self._block(block))

    def dequantize(self, block: int) -> dict[str, jax.Array]:
        """The rows that any block holds of each matrix, in float32."""
        return parameters.dequantize_block(self._engine.store, self._block(block))

    def params(self, dtype: DTypeLike = np.float32) -> Params:
        """All weights, dequantized, for `forward`, `route` and `expert`."""
        store = self._engine.store
        tree = parameters.weight_tree(store, dtype)
        if (needed := parameters.tree_bytes(tree)) > (free := available_memory().nbytes):
            raise BudgetError(
                f"The parameters take {format_size(needed)} as {np.dtype(dtype).name}, and {format_size(free)} is "
                "free. Take single blocks with `dequantize`, or write them all to disk with `export`.",
                needed,
            )
        weights = jax.tree.map(lambda leaf: jax.device_put(leaf.make(), may_alias=True), tree)
        return Params(weights, store.outline.family.model_type, self._config)

    def export(self, path: str | os.PathLike[str], dtype: DTypeLike = np.float32) -> None:
        """Write `params(dtype).weights` to a new folder as an Orbax checkpoint. They need not fit in memory."""
        parameters.export(self._engine.store, expand(folder(path)).absolute(), dtype)

    def close(self) -> None:
        """Stop the reading threads and give the memory back."""
        with self._lock:
            self._finalizer()
            self._speaker = None
        trim_heap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, request: Request) -> Generator[str, None, Completion]:
        self._requests = own = self._requests + 1
        pieces = generate(self._open(), request)
        while True:
            with self._lock:
                self._open()
                if self._requests != own:
                    raise ColibriError("This stream was ended by a later request to the same model.")
                try:
                    piece = next(pieces)
                except StopIteration as end:
                    return end.value
            yield piece

    def _open(self) -> Speaker:
        if self._speaker is None:
            raise ColibriError("This model has been closed. Load it again.")
        return self._speaker

    @property
    def _engine(self) -> Engine:
        return self._open().engine

    @property
    def _prompts(self) -> Prompts:
        return Prompts(self._open().tokenizer, self._config.vocabulary, self.plan.context)

    def _require_experts(self) -> None:
        if not self._config.experts:
            raise ModelError(f"{self.plan.model} is dense: it has no router and no experts.")

    def _ids(self, values: Any) -> list[int]:
        return self._prompts.fitting(self._prompts.token_ids(values))

    def _block(self, index: int) -> int:
        return choices.indices([index], len(self._engine.store.outline.blocks), "block")[0]

    @contextmanager
    def _scoring(self) -> Iterator[Scorer]:
        with self._lock:
            self._requests += 1
            self._engine.begin_request()
            yield Scorer(self._engine, self._open().sequence, self._progress)
            self._engine.end_request()

    def _alter(self, after_layer: AfterLayer | None, masks: Mapping[int, Any]) -> None:
        with self._lock:
            self._requests += 1
            self._engine.cache.rollback(self._open().sequence, Snapshot(0))
            self._engine.alter(after_layer, masks)
