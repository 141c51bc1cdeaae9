"""The seam for decision models: from a state and questions to the encoder's inputs, and back from its outputs."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.texts import Text
from colibri_jax.generation.prompts import SLICE_CHARACTERS, TOKENS_PER_CUT, Prompts
from colibri_jax.generation.questions.question import Content, Question
from colibri_jax.generation.window import TooLongError

Distribution = NDArray[np.floating[Any]]  # Over a question's `labels`, in their order.

COUNTED_CHARACTERS = 16 * SLICE_CHARACTERS  # Of what a text has too much. The rest of that is estimated.


@dataclass(frozen=True)
class Sheet:
    """What a decision model is to read for one request.

    `probabilities` takes the encoder's `[spans, outputs]` for each text, and gives a calibrated distribution for each
    question. Confidence is no part of this: it has one definition, so that a threshold means the same on any model.
    """

    texts: list[Text]
    probabilities: Callable[[Sequence[NDArray[np.float32]]], Sequence[Distribution]]
    is_cut: bool = False  # Whether a part of the state, or of a question, was left out.


class Layout(Protocol):
    """The state and the questions have been checked. A question may have a single label.

    Users' text stays text: no spelling in it becomes a special token. Unless `truncate` allows it to cut the state, a
    layout raises `state_too_long`. It may be given millions of characters, which `tokens_up_to` does not tokenize.
    """

    def __call__(
        self, prompts: Prompts, config: Any, state: Content, questions: Sequence[Question], truncate: bool
    ) -> Sheet: ...


def layout_named(decider: str) -> Layout:
    """For a `config.decider`."""
    layout: Layout = importlib.import_module(f"{__package__}.layouts.{decider}").lay_out
    return layout


def tokens_up_to(encode: Callable[[str], list[int]], text: str, most: int) -> tuple[list[int], int]:
    """The first `most` of a text's tokens, and how many it has: exactly if they are all, and else nearly.

    Tokenizing takes hundreds of bytes for each token, so a long text is only counted, in slices, and not to its end.
    """
    end = count = 0
    enough_end = len(text)
    while end < min(len(text), enough_end + COUNTED_CHARACTERS):
        count += len(encode(text[end : end + SLICE_CHARACTERS]))
        end += SLICE_CHARACTERS
        if count > most + TOKENS_PER_CUT * (end // SLICE_CHARACTERS):
            enough_end = min(enough_end, end + SLICE_CHARACTERS)  # A slice more, so that no kept token is split.
    if end < len(text):
        count = count * len(text) // end
    tokens = encode(text[:enough_end])
    return tokens[:most], len(tokens) if enough_end == len(text) else max(count, len(tokens))


def state_too_long(state_tokens: int, room_tokens: int, most_tokens: int) -> TooLongError:
    """`room_tokens` is what the questions leave of the `most_tokens` that the model takes."""
    message = (
        f"The state has {state_tokens} tokens, but the questions leave room for {room_tokens} of the {most_tokens} "
        "that this model takes. Shorten it, or ask for it to be cut with `truncate` (--truncate)."
    )
    return TooLongError(message, state_tokens + most_tokens - room_tokens, most_tokens)
