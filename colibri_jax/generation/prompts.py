"""From what a user gives as a prompt to token ids that the model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from colibri_jax.errors import PromptError
from colibri_jax.generation.vision.finder import Finder, Tower
from colibri_jax.generation.window import Messages, TooLongError, slide
from colibri_jax.pictures.picture import Picture, PictureError, require_count
from colibri_jax.pictures.tokens import Pictures, Placed, pictures_among, pictures_in, split_at_marks
from colibri_jax.text.template import TemplateError
from colibri_jax.text.tokenizer import Tokenizer, check_chat
from colibri_jax.text.tokens import shared_length

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

MAX_CHARACTERS_PER_TOKEN = 256  # Longer than any token, so a text past this many cannot fit and is not tokenized.
SLICE_CHARACTERS = 4096
TOKENS_PER_CUT = 16  # More than cutting a text adds to its count.
MAX_DOCUMENT_CHARACTERS = 4_000_000

_ANSWER, _QUESTION = {"role": "assistant", "content": "\x02"}, {"role": "user", "content": "\x02"}  # Like no others.


@dataclass(frozen=True)
class Framing:
    """All that shapes a conversation's prompt besides its messages."""

    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    opening: str = ""  # The answer goes on from this text.
    thinking: str | None = None  # As `Sampling` has it.
    pictures: Pictures = field(default_factory=dict)  # For marks in messages that no longer carry their pictures.


PLAIN = Framing()


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer | None
    vocabulary: int
    context: int
    slides: bool = False  # Whether a conversation that is too long loses its oldest turns.
    finder: Finder | None = None  # Of a language model.

    @property
    def reads_pictures(self) -> bool:
        """The first call may ask the Hub."""
        return bool(self.finder and self.finder.has_tower)

    @property
    def why_no_pictures(self) -> str:
        """A sentence or two, if a model of its family can read them."""
        return self.finder.cure if self.finder else ""

    @property
    def tower(self) -> Tower:
        if not self.finder:
            raise PictureError("This model reads no pictures.")
        return self.finder.tower

    def for_answer(
        self, prompt: Prompt, raw: bool, room: int | None, framing: Framing = PLAIN
    ) -> tuple[list[int], int]:
        """Tokens that leave room for an answer, and how many messages had to go. `room` is what it would like."""
        if is_chat(prompt) and not raw:
            tokens, kept = self.chat(prompt, room, framing)  # type: ignore[arg-type]
            return tokens, len(prompt) - len(kept)
        return self.fitting(self.tokenize(prompt, raw, framing), room=1), 0

    def chat(self, messages: Messages, room: int | None, framing: Framing = PLAIN) -> tuple[list[int], Messages]:
        """The tokens, and the messages that they hold."""
        encode = partial(self.encode_chat, framing=framing)
        if not self.slides:
            return self.fitting(encode(messages), room=1), messages
        check_chat(messages)
        tokens, kept = slide(
            messages,
            encode,
            partial(self.count, pictures=_pictures(messages, framing)),
            self.context,
            self.context if room is None else room,
        )
        return self.fitting(tokens, room=1), kept

    def encode_chat(self, messages: Messages, framing: Framing = PLAIN) -> list[int]:
        check_chat(messages)
        self._refuse_characters(sum(len(message["content"]) for message in messages))
        try:
            text = self._chat_text(messages, framing)
        except TemplateError:  # Its limits allow for a prompt that fits, so the cause may be that this one does not.
            self.refuse_far_too_long("".join(message["content"] for message in messages))
            raise
        self.refuse_far_too_long(text)
        texts, pictures = split_at_marks(text, _pictures(messages, framing))
        return self._around(texts, pictures) if pictures else self.token_ids(self.text_tokenizer.encode_rendered(text))

    def lasting_length(self, prompt: Sequence[int], messages: Messages, framing: Framing) -> int:
        """How much of a conversation's prompt will stay as it is once it has been answered and the user speaks again.

        Many templates then write the whole round anew, without its reasoning.
        """
        return self._shared_with(prompt, [*messages, _ANSWER, _QUESTION], framing)

    def preamble_length(self, prompt: Sequence[int], messages: Messages, framing: Framing) -> int:
        """How much of it any conversation with the same system prompt and tools has."""
        system = takewhile(lambda message: message["role"] == "system", messages)
        return self._shared_with(prompt, [*system, _QUESTION], framing)

    def count(self, text: str, pictures: Pictures | None = None) -> int:
        """Nearly the tokens of a text of any length. Tokenizing takes hundreds of bytes for each, hence the slices."""
        texts, shown = split_at_marks(text, pictures_among([text]) if pictures is None else pictures)
        slices = (each[at : at + SLICE_CHARACTERS] for each in texts for at in range(0, len(each), SLICE_CHARACTERS))
        in_pictures = sum(self.tower.length(picture) + 2 for picture in shown)
        return in_pictures + sum(len(self.text_tokenizer.encode_within(each)) for each in slices)

    def tokenize(self, prompt: Prompt, raw: bool, framing: Framing = PLAIN) -> list[int]:
        if not isinstance(prompt, str) and not is_chat(prompt):
            return self.token_ids(prompt)
        tokenizer = self.text_tokenizer
        if isinstance(prompt, str) and not (prompt if raw else prompt.strip()):
            raise PromptError("The prompt is empty. Give the model some text.")
        if not raw:
            messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self.encode_chat(messages, framing)
        if not isinstance(prompt, str):
            raise PromptError("A list of messages needs the chat template. Leave out `raw`, or pass a text.")
        self.refuse_far_too_long(prompt)
        return self.token_ids(tokenizer.encode(prompt))

    def continuation(self, text: str | Sequence[int], plain: bool = False) -> list[int]:
        """With `plain`, the spelling of a special token stays text."""
        if not isinstance(text, str):
            return self.token_ids(text)
        self.refuse_far_too_long(text)
        tokenizer = self.text_tokenizer
        return self.token_ids(tokenizer.encode_within(tokenizer.as_text(text) if plain else text))

    def document(self, text: str | Sequence[int]) -> list[int]:
        """A text that may be longer than the context."""
        require_document_length(text)
        return self.token_ids(self.text_tokenizer.encode(text) if isinstance(text, str) else text)

    def token_ids(self, values: Any) -> list[int]:
        """A list that `tokenize` gave may have pictures, each of which must be whole."""
        if isinstance(values, list) and (pictures := pictures_in(values)):
            return self._with_whole_pictures(values, pictures)
        ids = np.asarray(values, dtype=None if hasattr(values, "dtype") else object)
        if not ids.size:
            raise PromptError("The prompt is empty. Give the model at least one token.")
        tokens: list[Any] = ids.tolist() if ids.ndim == 1 else [None]
        are_whole = all(np.issubdtype(kind, np.integer) for kind in set(map(type, tokens)))
        if not (are_whole and 0 <= min(tokens) <= max(tokens) < self.vocabulary):
            raise PromptError(f"Token ids must be a flat list of whole numbers from 0 to {self.vocabulary - 1}.")
        return list(map(int, tokens))

    def fitting(self, tokens: list[int], room: int = 0) -> list[int]:
        self.check_length(len(tokens), room)
        return tokens

    def check_length(self, length: int, room: int) -> None:
        if length + room > self.context:
            raise TooLongError(
                f"The prompt has {length} tokens, but the context is {self.context}"
                f"{', answer included' if room else ''}. Shorten it or raise --context.",
                length,
                self.context - room,
            )

    @property
    def recommended_sampling(self) -> Mapping[str, float] | None:
        return self.tokenizer.sampling if self.tokenizer else None

    @property
    def text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError("This model came without a tokenizer, so it takes token ids only.")
        return self.tokenizer

    def _around(self, texts: Sequence[str], pictures: Sequence[Picture]) -> list[int]:
        require_count(len(pictures))
        tower, tokenizer = self.tower, self.text_tokenizer
        opening, closing, _ = tower.family.marks
        texts = tower.family.reframe(texts)
        runs = [tokenizer.encode_rendered(texts[0] + opening)]
        runs += (tokenizer.encode_within(closing + text + opening) for text in texts[1:-1])
        runs.append(tokenizer.encode_within(closing + texts[-1]))
        self.check_length(sum(map(len, runs)) + sum(map(tower.length, pictures)), room=0)
        tokens = self.token_ids(runs[0]) if runs[0] else []  # Not every tower has an opening mark.
        for picture, run in zip(pictures, runs[1:], strict=True):
            tokens += tower.tokens(picture) + self.token_ids(run)
        return tokens

    def _with_whole_pictures(self, values: list[int], pictures: Sequence[Placed]) -> list[int]:
        as_text = list(values)
        for placed in pictures:
            if values[placed.start : placed.stop] != self.tower.tokens(placed.picture):
                raise PromptError("The token ids have a picture that is cut short, or that another model tokenized.")
            as_text[placed.start : placed.stop] = [0] * (placed.stop - placed.start)
        checked = self.token_ids(as_text)
        for placed in pictures:
            checked[placed.start : placed.stop] = values[placed.start : placed.stop]
        return checked

    def _shared_with(self, prompt: Sequence[int], other: Messages, framing: Framing) -> int:
        try:
            return shared_length(prompt, self.encode_chat(other, replace(framing, opening="")))
        except (PromptError, TemplateError):  # If such a request comes, it will be told.
            return 0

    def _chat_text(self, messages: Messages, framing: Framing) -> str:
        return self.text_tokenizer.chat_text(
            messages, framing.variables, framing.opening, self.context, framing.thinking
        )

    def refuse_far_too_long(self, text: str) -> None:
        self._refuse_characters(len(text))
        if len(text) > max(SLICE_CHARACTERS, self.context):
            slices = -(-len(text) // SLICE_CHARACTERS)
            if (count := self.count(text)) > self.context + TOKENS_PER_CUT * slices:
                raise self._too_long(f"about {count} tokens", count)

    def _refuse_characters(self, count: int) -> None:
        if count > MAX_CHARACTERS_PER_TOKEN * self.context:
            raise self._too_long(f"{count} characters", -(-count // MAX_CHARACTERS_PER_TOKEN))

    def _too_long(self, found: str, tokens: int) -> TooLongError:
        message = f"The prompt has {found}, but the context is {self.context} tokens. Shorten it or raise --context."
        return TooLongError(message, tokens, self.context)


def _pictures(messages: Messages, framing: Framing) -> Pictures:
    return {**framing.pictures, **pictures_among(message["content"] for message in messages)}


def require_document_length(text: object) -> None:
    if isinstance(text, str) and len(text) > MAX_DOCUMENT_CHARACTERS:
        raise PromptError(f"The text has {len(text)} characters; the limit is {MAX_DOCUMENT_CHARACTERS}. Split it.")


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
