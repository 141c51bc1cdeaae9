"""From a user's texts to an encoder's tokens. One that is too long is refused, or cut if the caller asks for that."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from colibri_jax.engine.texts import Text
from colibri_jax.errors import PromptError
from colibri_jax.generation.prompts import MAX_CHARACTERS_PER_TOKEN, Prompts
from colibri_jax.generation.window import TooLongError

FIRST_CHARACTERS_PER_TOKEN = 8  # More than most texts have, so that one which fits is tokenized once.
CUT_TOKENS = 128  # More than cutting a text within a word changes at its end.


@dataclass(frozen=True)
class Intake:
    """A caller's part in making a job of many inputs."""

    name_of: Callable[[int], str] | None = None  # What a message calls the input at a place.
    after_text: Callable[[int], None] = lambda token_count: None  # It may raise, or wait.

    def kept(self, text: Text) -> Text:
        """A list would take ten times the memory."""
        self.after_text(len(text.tokens))
        return text._replace(tokens=array("i", text.tokens))


AS_GIVEN = Intake()


class Fitted(NamedTuple):
    text: Text  # Without spans.
    is_cut: bool


class Start(NamedTuple):
    """The tokens of a text, or of so much of it as shows that it cannot fit."""

    encoding: Encoding
    is_whole: bool


def start_of(prompts: Prompts, text: str) -> Start:
    """Tokenizing takes hundreds of bytes for each token, so a long text is not tokenized to its end."""
    length = FIRST_CHARACTERS_PER_TOKEN * (prompts.context + CUT_TOKENS)
    while True:
        encoding = prompts.text_tokenizer.unframed(text[:length])
        has_enough = len(encoding) > prompts.context + CUT_TOKENS or length > MAX_CHARACTERS_PER_TOKEN * prompts.context
        if len(text) <= length or has_enough:
            return Start(encoding, len(text) <= length)
        length *= 2


def fit(prompts: Prompts, parts: Sequence[str], truncate: bool, name: str, last_tokens: int | None = None) -> Fitted:
    """One text or a pair, between the model's special tokens. `name` is for messages.

    The last part is cut to `last_tokens`, whether or not it would fit.
    """
    tokenizer, starts = prompts.text_tokenizer, [start_of(prompts, part) for part in parts]
    frame_length = tokenizer.frame_length(is_pair=len(parts) == 2)
    lengths, room = [len(start.encoding) for start in starts], prompts.context - frame_length
    is_whole = all(start.is_whole for start in starts)
    if is_shortened := last_tokens is not None and lengths[-1] > last_tokens:
        lengths[-1], is_whole = last_tokens or 0, all(start.is_whole for start in starts[:-1])
    is_cut = sum(lengths) > room or not is_whole
    if is_cut and (not truncate or room < len(parts)):
        count = sum(lengths) + frame_length
        if is_whole or count > prompts.context:
            raise _too_long(
                prompts, name, f"{count} tokens" if is_whole else f"over {count - CUT_TOKENS} tokens", count
            )
        raise _too_long(prompts, name, f"{sum(map(len, parts))} characters", prompts.context + 1)
    for start, length in zip(starts, _kept_lengths(lengths, room), strict=True):
        start.encoding.truncate(length)
    framed = tokenizer.framed(*(start.encoding for start in starts))
    tokens = framed.ids
    if not tokens:
        raise PromptError(f"{name} is empty. Give the model some text.")
    if max(tokens) >= prompts.vocabulary:
        raise PromptError(f"{name} has the token {max(tokens)}, which the model's embedding lacks.")
    marks = np.array(framed.type_ids, np.int32)[:, None] if len(parts) == 2 else None
    return Fitted(Text(tokens, marks), is_cut or is_shortened)


def fit_ids(prompts: Prompts, values: Any, truncate: bool, name: str) -> Fitted:
    """Token ids are taken as they are, with nothing added."""
    try:
        tokens = prompts.token_ids(values)
    except PromptError as error:
        raise PromptError(f"{name} cannot be used. {error}") from None
    if len(tokens) > prompts.context and not truncate:
        raise _too_long(prompts, name, f"{len(tokens)} tokens", len(tokens))
    return Fitted(Text(tokens[: prompts.context]), len(tokens) > prompts.context)


def _kept_lengths(lengths: Sequence[int], room: int) -> list[int]:
    """Of a pair, the longer one loses tokens first, as in transformers."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _too_long(prompts: Prompts, name: str, found: str, count: int) -> TooLongError:
    message = (
        f"{name} has {found}, but the context is {prompts.context} tokens. Shorten it, ask for truncation "
        "(truncate), or raise --context if the model allows more."
    )
    return TooLongError(message, count, prompts.context)
