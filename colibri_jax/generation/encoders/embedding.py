"""Texts to vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from colibri_jax.engine.texts import Rows
from colibri_jax.errors import PromptError, SettingsError
from colibri_jax.generation.encoders.inputs import AS_GIVEN, Intake, fit, fit_ids, start_of
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.generation.prompts import Prompts
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.encoders.tasks import Embedder

LEAST_LENGTH = 1e-12  # A vector of zeros stays one.
# Any model takes these names of prompts, and has for each the first of its own that it lists, or none.
USUAL_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions:
    prompt_name: str | None = None  # One of the model's own prompts.
    prompt: str | None = None  # Or else a text to put before each. With neither, the model's default.
    dimensions: int | None = None  # Keep only the first so many values, before normalizing.
    normalize: bool | None = None  # None for as the model does.
    truncate: bool = False


class Embedding(EncoderJob):
    """Each input is a text, or a list of token ids. `cut_places` are those of the ones that were truncated."""

    def __init__(
        self,
        prompts: Prompts,
        config: EncoderConfig,
        inputs: Sequence[Any],
        options: EmbeddingOptions,
        intake: Intake = AS_GIVEN,
    ) -> None:
        embedder = config.embedder
        assert embedder
        self.width = _checked_width(options.dimensions, embedder.vector_width(config.width), embedder.usual_dimensions)
        self._normalizes = embedder.normalizes if options.normalize is None else options.normalize
        prompt = _prompt(embedder, options)
        unpooled = 0 if embedder.pools_prompt or not prompt else _prompt_length(prompts, prompt)
        texts, self.cut_places = [], list[int]()
        for place, given in enumerate(inputs):
            name = f"Text {place + 1}" if len(inputs) > 1 else "The text"
            name = intake.name_of(place) if intake.name_of else name
            if isinstance(given, str):
                (text, is_cut), first = fit(prompts, [prompt + given], options.truncate, name), unpooled
            elif isinstance(given, Sequence | np.ndarray | jax.Array) and not isinstance(given, bytes):
                (text, is_cut), first = fit_ids(prompts, given, options.truncate, name), 0
            else:
                raise PromptError(f"{name} must be a text or a list of token ids, not {type(given).__name__}.")
            texts.append(intake.kept(text._replace(spans=[(min(first, len(text.tokens) - 1), len(text.tokens))])))
            self.cut_places += [place] * is_cut
        super().__init__(texts)

    def vectors(self) -> Rows:
        """`[texts, width]`, once it has ended."""
        vectors = np.empty((len(self.outputs), self.width), np.float32)
        for place, vector in enumerate(vectors):
            vector[:] = self.vector(place)
        return vectors

    def vector(self, place: int) -> Rows:
        values = self.outputs[place][0, : self.width].astype(np.float64)
        if self._normalizes:
            values /= max(np.sqrt((values * values).sum()), LEAST_LENGTH)
        return values.astype(np.float32)


def _checked_width(dimensions: object, most: int, usual: int) -> int:
    if dimensions is None:
        return min(usual or most, most)
    if isinstance(dimensions, bool) or not isinstance(dimensions, int | np.integer) or not 0 < dimensions <= most:
        raise SettingsError(
            f"dimensions is {dimensions!r:.40}; for this model it must be a whole number from 1 to {most}."
        )
    return int(dimensions)


def _prompt(embedder: Embedder, options: EmbeddingOptions) -> str:
    if options.prompt is not None:
        if options.prompt_name is not None or not isinstance(options.prompt, str):
            raise SettingsError("prompt must be a text, and is given in place of prompt_name.")
        return options.prompt
    own, name = dict(embedder.prompts), options.prompt_name
    if name is None:
        return own.get(embedder.default_prompt, "")
    if name not in (names := list(own | USUAL_PROMPTS)):
        raise SettingsError(f"This model has no prompt called {name!r:.60}. It has: {', '.join(names):.300}.")
    return next((own[each] for each in USUAL_PROMPTS.get(name, [name]) if own.get(each)), "")


def _prompt_length(prompts: Prompts, prompt: str) -> int:
    """With the special tokens before it, and without one that ends a text."""
    framed = prompts.text_tokenizer.framed(start_of(prompts, prompt).encoding)
    return len(framed) - any(framed.special_tokens_mask[-1:])
