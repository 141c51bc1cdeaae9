"""A loaded model, as its users see it."""

import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, overload

import jax
import numpy as np
from jax.typing import DTypeLike

from colibri_jax.api import census
from colibri_jax.api.deciding import choose, inquire
from colibri_jax.api.packed_expert import PackedExpert
from colibri_jax.api.probing import probe
from colibri_jax.api.probing.edits import Edit, Editor
from colibri_jax.api.probing.frames import Routing
from colibri_jax.api.probing.lens import LogitLens
from colibri_jax.api.probing.recording import Recording
from colibri_jax.api.probing.scope import TokenChoice, counted_from_start
from colibri_jax.api.requests import Request, prompt_tokens, question_tokens, requests_for
from colibri_jax.api.runtime import Runtime
from colibri_jax.api.selections import expert_masks, indices, is_batch, rows_of
from colibri_jax.api.spaces import Space, hold_expert
from colibri_jax.api.stream import Stream
from colibri_jax.api.tokenizer import Tokenizer
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.jit.points import Point
from colibri_jax.engine.observers.taps import AfterLayer
from colibri_jax.errors import BudgetError, ColibriError, ModelError, PromptError, SettingsError
from colibri_jax.generation.answer import Completion
from colibri_jax.generation.decision import Decision
from colibri_jax.generation.encoders.embedding import EmbeddingOptions
from colibri_jax.generation.encoders.inputs import fit
from colibri_jax.generation.encoders.reranking import Ranked
from colibri_jax.generation.encoders.scheduler import EncoderScheduler
from colibri_jax.generation.jobs import Submission
from colibri_jax.generation.prompts import Prompt, Prompts
from colibri_jax.generation.questions.answers import Answers
from colibri_jax.generation.questions.question import parse_questions, parse_state
from colibri_jax.generation.scheduler import Scheduler
from colibri_jax.generation.scoring import Scorer
from colibri_jax.machine.memory import available_memory, trim_heap
from colibri_jax.models.abilities import Ability
from colibri_jax.models.config import stored_config
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.family import ModelConfig
from colibri_jax.models.pure import Params
from colibri_jax.notation.sizes import format_size
from colibri_jax.notation.tables import Table
from colibri_jax.pictures.picture import pictures_of
from colibri_jax.plan import Plan
from colibri_jax.plan.footprint import grammar_bytes
from colibri_jax.settings.fields import expand, folder
from colibri_jax.settings.schema import Settings
from colibri_jax.store import parameters
from colibri_jax.store.handles import Handles

if TYPE_CHECKING:
    from PIL.Image import Image

    from colibri_jax.generation.painting.scheduler import PaintingScheduler

log = logging.getLogger(__name__)

REPLANNED = ("memory", "reserve", "tiering", "hot_layers", "hot_layer_limit", "cache_size", "placement")
_GRAMMARS = "Enforcing a schema or a choice of tools"


class Model:
    """Made by `colibri_jax.load`. It takes one call at a time.

    Each array that it gives is the caller's own, and outside the budget.
    """

    def __init__(self, runtime: Runtime, reopening: Callable[[Settings], Callable[[], Runtime]] | None = None) -> None:
        """`reopening` is for a decoder that embeds. It gives what opens the same source with other settings."""
        self._reopening = reopening
        self._lock = threading.RLock()
        self._requests = 0
        self._adopt(runtime)

    def _adopt(self, runtime: Runtime) -> None:
        self._last_plan = runtime.plan
        self.store = Handles(runtime.store)
        self._runtime: Runtime | None = runtime  # None once it is closed.
        self._config = runtime.store.outline.config
        self._finalizer = weakref.finalize(self, runtime.close)

    @property
    def plan(self) -> Plan:
        return self._runtime.plan if self._runtime else self._last_plan

    def generate(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Completion:
        """Answer a text, a list of chat messages or a list of token ids. `raw` skips the chat template.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `logit_bias`, `seed`, `stop`, `ignore_eos`, `repetition_window`,
        `thinking` and `model_sampling`; and, as the server has them, `top_logprobs`, `schema`, `tools`, `tool_choice`,
        `parallel_tool_calls` and `chat_template_kwargs`. `images` are Pillow images, paths or bytes of files.
        """
        return self.generate_many([prompt], raw=raw, **options)[0]

    def generate_many(self, prompts: Iterable[Prompt], *, raw: bool = False, **options: Any) -> list[Completion]:
        """What `generate` would give for each. As many as `batch_size` share each pass over the weights."""
        if isinstance(prompts, str):
            raise PromptError("prompts must be a list. Put a single one in brackets.")
        requests = self._prepare(prompts, raw, options)
        self._finish([request.answer for request in requests])
        return [request.completion(runtime_of(self)) for request in requests]

    def stream(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Stream:
        """As `generate`, but giving the text as it comes. Starting another request ends this one."""
        (request,) = self._prepare([prompt], raw, options)
        return Stream(self._follow(request), request.answer.cancel)

    @overload
    def decide(
        self, prompt: Prompt, choices: Sequence[str], *, raw: bool = False, truncate: bool = False
    ) -> Decision: ...

    @overload
    def decide(
        self, prompt: Any = None, *, questions: Mapping[str, Any], state: Any = None, truncate: bool = False
    ) -> Answers: ...

    def decide(
        self,
        prompt: Any = None,
        choices: Sequence[str] | None = None,
        *,
        raw: bool = False,
        questions: Mapping[str, Any] | None = None,
        state: Any = None,
        truncate: bool = False,
    ) -> Decision | Answers:
        """With `choices`: the probability of each of these answers to the prompt, given that it is one of them.

        With `questions`, as `/v1/systemone` takes them: the answer to each about the state, which is a text or JSON,
        and may take the prompt's place. `truncate` cuts a state that is too long, and the result then says so.
        """
        if (choices is None) == (questions is None) or (prompt is None) == (state is None):
            raise PromptError("decide takes a prompt and `choices`, or else a state and `questions`.")
        runtime, prompt = self._runtime_for("decide"), state if prompt is None else prompt
        if choices is None:
            if raw:
                raise PromptError("Questions are put in a prompt of their own, so `raw` does not apply. Leave it out.")
            inquiry = inquire(runtime, parse_state(prompt), parse_questions(questions), truncate)
            self._finish(inquiry.jobs)
            return inquiry.answers()
        choosing = choose(runtime, prompt, choices, truncate, lambda room: question_tokens(runtime, prompt, raw, room))
        self._finish(choosing.jobs)
        return choosing.decision()

    def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> jax.Array:
        """A vector for each text or list of token ids, `[texts, width]`; or for a single text, `[width]`.

        `prompt_name` picks one of the model's prompts, such as "query", and `prompt` is one of your own. `dimensions`
        keeps the first values. A text that is longer than the context is refused, or with `truncate`, cut.
        """
        options = EmbeddingOptions(
            prompt_name=prompt_name, prompt=prompt, dimensions=dimensions, normalize=normalize, truncate=truncate
        )
        inputs = [texts] if isinstance(texts, str) else _listed(texts, "texts")
        job = self._runtime_for("embed").embedding(inputs, options)
        self._finish([job])
        return jax.device_put(job.vectors()[0] if isinstance(texts, str) else job.vectors())

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> list[Ranked]:
        """Each document's place in the list and its score, the best first. `truncate` is as for `embed`."""
        job = runtime_of(self).reranking(query, _listed(documents, "documents"), truncate)
        self._finish([job])
        return job.ranking()

    def generate_image(
        self,
        prompt: str,
        *,
        images: Any = (),
        latents: Any = None,
        on_step: Callable[[int, Any], None] | None = None,
        **options: Any,
    ) -> "Image":
        """A Pillow image of what the prompt describes, or of the `images` with the change that it asks for.

        The options are `size` as `(width, height)`, `steps`, `seed`, `negative_prompt`, `guidance` and `resolution`.
        `latents` is the starting noise, `[1, height / 16 * width / 16, channels]`. `on_step(steps, latents)` is called
        after each step, and may raise to cancel. The image's `info` has its seed.
        """
        runtime = self._runtime_for("generate_images")
        from colibri_jax.api.painting import painting_for  # Imports Pillow.

        self._finish([job := painting_for(runtime, prompt, options, pictures_of(images), latents, on_step)])
        assert job.image
        return job.image

    def tokenize(
        self, prompt: Prompt, *, raw: bool = False, thinking: str | bool | None = None, **options: Any
    ) -> list[int]:
        """The token ids that `generate` would give the model for this prompt, with these options.

        For an encoder, those of a text with its special tokens, and with no prompt.
        """
        if isinstance(self._config, EncoderConfig) and isinstance(prompt, str):
            return list(fit(self._prompts, [prompt], False, "The text").text.tokens)
        return prompt_tokens(runtime_of(self), prompt, raw, {"thinking": thinking, **options})

    def detokenize(self, token_ids: Any, *, special: bool = False) -> str:
        """The text of these tokens. With `special`, special tokens are spelled out, and not left out."""
        return self.tokenizer.decode(token_ids, special=special)

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._prompts)

    @property
    def config(self) -> ModelConfig:
        """The model's shapes, frozen, and named alike whatever its source. Each family adds fields of its own."""
        return self._config

    def logits(self, token_ids: Any, positions: Iterable[int] | None = None) -> jax.Array:
        """The logits after each token, or after those at `positions`: `[positions, vocabulary]`.

        A list of sequences gives `[sequences, positions, vocabulary]`. A negative position counts from each one's end.
        """
        self._runtime_for("generate")
        batch = self._batch(token_ids)
        rows = rows_of(positions, list(map(len, batch)))
        with self._scoring() as scorer:
            logits = scorer.logits(batch, rows)
        return jax.device_put(logits if is_batch(token_ids) else logits[0], may_alias=True)

    def logprobs(self, prompt: Prompt, continuations: Iterable[Any], *, raw: bool = False) -> list[jax.Array]:
        """The log-probability of each token of each continuation, a text or ids. The prompt is computed once."""
        self._runtime_for("generate")
        if isinstance(continuations, str):
            raise PromptError("continuations must be a list. Put a single one in brackets.")
        tokens, ends = self.tokenize(prompt, raw=raw), list(map(self._prompts.continuation, continuations))
        self._prompts.fitting(tokens, room=max(map(len, ends), default=1) - 1)
        with self._scoring() as scorer:
            found = [scorer.logprobs(tokens, end, index, is_known=bool(index)) for index, end in enumerate(ends)]
        return [jax.device_put(each.astype(np.float32)) for each in found]

    def perplexity(self, text: str | Sequence[int]) -> float:
        """Of all tokens but the first. A text that is longer than the context is taken in windows of that length."""
        self._runtime_for("generate")
        if len(tokens := self._prompts.document(text)) < 2:
            raise PromptError("A perplexity needs two tokens or more.")
        with self._scoring() as scorer:
            return scorer.perplexity(tokens)

    def hidden_states(
        self,
        token_ids: Any,
        layers: Iterable[int] | None = None,
        *,
        before_experts: bool = False,
        positions: Iterable[int] | None = None,
    ) -> jax.Array:
        """What each of these layers passes on, or has before its experts: `[layers, positions, width]`.

        A list of sequences gives `[sequences, layers, positions, width]`. `positions` are as for `logits`.
        """
        if before_experts:
            self._require_experts()
        batch, chosen = self._batch(token_ids), indices(layers, self._config.layers, "layer")
        rows = rows_of(positions, list(map(len, batch)), "hidden states")
        with self._running() as scorer:
            states = probe.hidden_states(scorer, batch, chosen, rows, "before_experts" if before_experts else "hidden")
        return jax.device_put(states if is_batch(token_ids) else states[0], may_alias=True)

    def routing(self, token_ids: Any) -> Routing:
        """Each token's `experts`, best first, and their `weights`. Both are `[layers, tokens, top_k]`.

        A list of sequences gives `[sequences, layers, tokens, top_k]`, with the expert -1 after each one's end.
        """
        self._require_experts()
        batch = self._batch(token_ids)
        with self._scoring() as scorer:
            found = probe.routing(scorer, batch)
        return Routing(*(jax.device_put(each if is_batch(token_ids) else each[0]) for each in found))

    def activations(
        self, token_ids: Any, point: Point, layers: Iterable[int] | None = None, positions: Iterable[int] | None = None
    ) -> Recording:
        """The values at one point, for a sequence or a list of them. A negative position counts from each one's end."""
        batch = self._batch(token_ids)
        tokens = TokenChoice.in_batch(batch, positions)
        with self._running() as scorer, probe.recording(self._engine, self._prompts, point, layers, tokens) as found:
            scorer.run(batch)
        return found

    @contextmanager
    def record(
        self, point: Point, layers: Iterable[int] | None = None, positions: Iterable[int] | None = None
    ) -> Iterator[Recording]:
        """Keep the values at one point for all that a `with` block computes. They count against the budget."""
        tokens = TokenChoice(positions=counted_from_start(positions, "positions"))
        self._begin([])
        with probe.recording(self._engine, self._prompts, point, layers, tokens) as found:
            yield found

    def logit_lens(
        self,
        token_ids: Any,
        layers: Iterable[int] | None = None,
        positions: Iterable[int] | None = None,
        *,
        top: int = 5,
        targets: Iterable[int] | None = None,
    ) -> LogitLens:
        """What the model would predict if it ended at each layer: the `top` likeliest tokens, and the `targets` ids."""
        self._runtime_for("generate")
        batch = self._batch(token_ids)
        with self._scoring() as scorer:
            return probe.logit_lens(scorer, self._prompts, batch, layers, positions, top, targets)

    @contextmanager
    def intervene(
        self,
        *edits: Edit,
        after_layer: AfterLayer | None = None,
        masked_experts: Mapping[int, Iterable[int]] | None = None,
    ) -> Iterator[None]:
        """CHANGES THE OUTPUT within a `with` block, where each `Completion` says `altered`.

        `edits` apply in order. `after_layer(layer, hidden, positions)` replaces what a layer passes on,
        `[tokens, width]`. No router picks the `masked_experts` of its layer, and the next best take their place.
        """
        masks = expert_masks(masked_experts or {}, self._engine.outline)
        editors = [Editor(edit, self._engine.store.outline) for edit in edits]
        if self._engine.is_altered:
            raise ColibriError("This model is within an intervention already. Put both changes into one.")
        log.warning("An intervention is in force: until it ends, the output is not that of %s.", self.plan.model)
        try:
            self._alter(after_layer, masks, editors)
            yield
        finally:
            if self._runtime:
                self._alter(None, {})

    def replan(self, **settings: Any) -> Plan:
        """Change the budget or the placement without loading again. None takes a setting back to its default."""
        if other := [name for name in settings if name not in REPLANNED]:
            raise SettingsError(f"replan cannot change {other[0]}, only {', '.join(REPLANNED)}. Load the model again.")
        if self.plan.shares > 1:
            raise SettingsError("replan cannot change a model that several hosts or devices share. Load it again.")
        parsed = Settings.parse(settings)
        with self._lock:
            changed = replace(self._engine.settings, **{name: getattr(parsed, name) for name in settings})
            runtime_of(self).room.replan(changed)
        return self.plan

    def blocks(self) -> Table:
        """Which of the engine's tiers holds each block now. A tier is not one of JAX's memory kinds."""
        return census.placement_map(self._engine)

    def counters(self) -> dict[str, Any]:
        """What has been used, read and moved since loading, and what is held now."""
        return census.counters(self._engine)

    def resident(self, block: int) -> jax.Array:
        """A copy of the packed bytes of a block that is in memory.

        The copy is in `device` memory if it is from the pool that the kernels read, and else in `pinned_host` memory.
        """
        with self._lock:
            return census.resident_copy(self._engine, self._block(block))

    def expert(self, layer: int, index: int, *, space: Space = "device") -> PackedExpert:
        """One expert's weights, still packed, for `apply_expert`.

        `device` and `pinned_host` give a copy in that kind of JAX's memory. `tensorstore` gives the store's own chunk,
        which is read each time that it is used.
        """
        self._require_experts()
        return hold_expert(self._engine, layer, index, space)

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
        family = store.outline.family
        return Params(weights, family.model_type, stored_config(family, self._config))

    def export(self, path: str | os.PathLike[str], dtype: DTypeLike = np.float32) -> None:
        """Write `params(dtype).weights` to a new folder as an Orbax checkpoint. They need not fit in memory."""
        parameters.export(self._engine.store, expand(folder(path)).absolute(), dtype)

    def close(self) -> None:
        """Stop the reading threads and give the memory back."""
        with self._lock:
            self._last_plan = self.plan
            self._finalizer()
            self._runtime = None
        trim_heap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _runtime_for(self, ability: Ability) -> Runtime:
        with self._lock:
            if self._reopening and ability not in runtime_of(self).abilities:
                self._change_use(as_language_model=ability != "embed")
            runtime_of(self).require(ability)
            return runtime_of(self)

    def _change_use(self, as_language_model: bool) -> None:
        """From an embedder to a language model, or back. The budget holds one at a time."""
        assert self._reopening
        settings = self._engine.settings
        open_other = self._reopening(replace(settings, as_language_model=as_language_model))
        if self._engine.is_altered or self._engine.taps.is_set or self._engine.turn.is_mine:
            raise ModelError(
                f"{self.plan.model} cannot change between embedding and generating within a recording, an intervention "
                "or a pass. Ask for that use beforehand, or load it with as_language_model=True."
            )
        use = "a language model" if as_language_model else "an embedder"
        log.warning("Loading %s again, as %s. The setting as_language_model chooses at once.", self.plan.model, use)
        self._requests += 1
        self.close()
        try:
            self._adopt(open_other())
        except ColibriError:
            self._adopt(self._reopening(settings)())
            raise

    def _prepare(self, prompts: Iterable[Prompt], raw: bool, options: Mapping[str, Any]) -> list[Request]:
        with self._lock:
            requests = requests_for(self._runtime_for("generate"), prompts, raw, options)
            if _GRAMMARS not in runtime_of(self).room.asides and any(request.matcher for request in requests):
                self._make_room_for_grammars()
            for request in requests:
                request.check_grammar()
            return requests

    def _make_room_for_grammars(self) -> None:
        needed_bytes, room = grammar_bytes(self._engine.outline), runtime_of(self).room
        if self.plan.shares == 1:
            room.set_aside(_GRAMMARS, needed_bytes)
            return
        message = "%s takes up to %s beyond the budget, since a model that is shared cannot be planned again."
        log.warning(message, _GRAMMARS, format_size(needed_bytes))
        room.asides[_GRAMMARS] = needed_bytes

    def _begin(self, jobs: Sequence[Submission]) -> int:
        """End whatever an earlier request has left. Gives the new one's number."""
        with self._lock:
            self._requests += 1
            self._scheduler.clear()
            self._engine.taps.request = self._requests
            for index, job in enumerate(jobs):
                job.index, job.asked_at = index, time.perf_counter()
            self._scheduler.submit(jobs)
            return self._requests

    def _finish(self, jobs: Sequence[Submission]) -> None:
        with self._lock:
            self._begin(jobs)
            for job in jobs:
                job.finish(self._scheduler.step)

    def _follow(self, request: Request) -> Generator[str, None, Completion]:
        """Yields the text that each token makes certain, which may be none."""
        answer = request.answer
        number = self._begin([answer])
        for given in itertools.count():
            with self._lock:
                runtime = runtime_of(self)
                if self._requests != number:
                    raise ColibriError("This stream was ended by a later request to the same model.")
                while given == len(answer.picked) and not answer.has_ended:
                    runtime.scheduler.step()
            if given == len(answer.picked):
                break
            yield answer.picked[given].text
        if answer.error:
            raise answer.error
        yield answer.rest
        return request.completion(runtime)

    @property
    def _scheduler(self) -> "Scheduler | EncoderScheduler | PaintingScheduler":
        return runtime_of(self).scheduler

    @property
    def _engine(self) -> Engine:
        return self._scheduler.engine

    @property
    def _prompts(self) -> Prompts:
        return runtime_of(self).prompts

    def _require_experts(self) -> None:
        if not self._config.experts:
            raise ModelError(f"{self.plan.model} is dense: it has no router and no experts.")

    def _ids(self, values: Any) -> list[int]:
        return self._prompts.fitting(self._prompts.token_ids(values))

    def _batch(self, token_ids: Any) -> list[list[int]]:
        return [self._ids(each) for each in (token_ids if is_batch(token_ids) else [token_ids])]

    def _block(self, index: int) -> int:
        return indices([index], len(self._engine.store.outline.blocks), "block")[0]

    @contextmanager
    def _running(self) -> Iterator[Scorer | EncoderScheduler]:
        """What takes a batch through any model's layers."""
        if isinstance(scheduler := self._scheduler, EncoderScheduler):
            with self._lock:
                self._begin([])
                yield scheduler
        else:
            with self._scoring() as scorer:
                yield scorer

    @contextmanager
    def _scoring(self) -> Iterator[Scorer]:
        with self._lock:
            self._begin([])
            scheduler, tracer = runtime_of(self).generator, self._engine.tiers.tracer
            if tracer:
                tracer.begin_request()
            yield Scorer(scheduler.engine, scheduler.sequences.all, scheduler.sight, scheduler.progress)
            scheduler.engine.rest()
            if tracer:
                tracer.end_requests()

    def _alter(self, after_layer: AfterLayer | None, masks: Mapping[int, Any], editors: Sequence[Editor] = ()) -> None:
        with self._lock:
            self._begin([])
            if isinstance(self._scheduler, Scheduler):
                self._scheduler.sequences.forget()
            self._engine.alter(after_layer, masks, editors)


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise PromptError(f"{name} must be a list, not {type(values).__name__}.")
    return list(values)


def runtime_of(model: Model) -> Runtime:
    """The front ends' door. It is no method, so that it stays out of the public surface."""
    if model._runtime is None:
        raise ColibriError("This model has been closed. Load it again.")
    return model._runtime
