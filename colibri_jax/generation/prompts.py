"""From what a user gives as a prompt to token ids that the model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from colibri_jax.errors import PromptError
from colibri_jax.generation.window import Messages, TooLongError, slide
from colibri_jax.text.template import TemplateError
from colibri_jax.text.tokenizer import Tokenizer, check_chat

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
Variables = Mapping[str, Any] | None

MAX_CHARACTERS_PER_TOKEN = 256  # Longer than any token, so a text past this many cannot fit and is not tokenized.
SLICE_CHARACTERS = 4096
TOKENS_PER_CUT = 16  # More than cutting a text adds to its count.
MAX_DOCUMENT_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer | None
    vocabulary: int
    context: int
    slides: bool = False  # Whether a conversation that is too long loses its oldest turns.

    def for_answer(self, prompt: Prompt, raw: bool, room: int | None) -> tuple[list[int], int]:
        """Tokens that leave room for an answer, and how many messages had to go. `room` is what it would like."""
        if _is_chat(prompt) and not raw:
            return self.chat(prompt, room)  # type: ignore[arg-type]
        return self.fitting(self.tokenize(prompt, raw), room=1), 0

    def chat(
        self, messages: Messages, room: int | None, variables: Variables = None, opening: str = ""
    ) -> tuple[list[int], int]:
        encode = partial(self.encode_chat, variables=variables, opening=opening)
        if not self.slides:
            return self.fitting(encode(messages), room=1), 0
        check_chat(messages)
        tokens, dropped = slide(messages, encode, self.count, self.context, room or self.context)
        return self.fitting(tokens, room=1), dropped

    def encode_chat(self, messages: Messages, variables: Variables = None, opening: str = "") -> list[int]:
        check_chat(messages)
        self._refuse_characters(sum(len(message["content"]) for message in messages))
        try:
            text = self.text_tokenizer.chat_text(messages, variables, opening, self.context)
        except TemplateError:  # Its limits allow for a prompt that fits, so the cause may be that this one does not.
            self._refuse_far_too_long("".join(message["content"] for message in messages))
            raise
        self._refuse_far_too_long(text)
        return self.token_ids(self.text_tokenizer.encode_within(text))

    def count(self, text: str) -> int:
        """Nearly the tokens of a text of any length. Tokenizing takes hundreds of bytes for each, hence the slices."""
        step = SLICE_CHARACTERS
        return sum(len(self.text_tokenizer.encode_within(text[at : at + step])) for at in range(0, len(text), step))

    def tokenize(self, prompt: Prompt, raw: bool) -> list[int]:
        if not isinstance(prompt, str) and not _is_chat(prompt):
            return self.token_ids(prompt)
        tokenizer = self.text_tokenizer
        if isinstance(prompt, str) and not (prompt if raw else prompt.strip()):
            raise PromptError("The prompt is empty. Give the model some text.")
        if not raw:
            messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self.encode_chat(messages)
        if not isinstance(prompt, str):
            raise PromptError("A list of messages needs the chat template. Leave out `raw`, or pass a text.")
        self._refuse_far_too_long(prompt)
        return self.token_ids(tokenizer.encode(prompt))

    def continuation(self, text: str | Sequence[int], plain: bool = False) -> list[int]:
        """With `plain`, the spelling of a special token stays text."""
        if not isinstance(text, str):
            return self.token_ids(text)
        self._refuse_far_too_long(text)
        tokenizer = self.text_tokenizer
        return self.token_ids(tokenizer.encode_within(tokenizer.as_text(text) if plain else text))

    def document(self, text: str | Sequence[int]) -> list[int]:
        """A text that may be longer than the context."""
        if isinstance(text, str) and len(text) > MAX_DOCUMENT_CHARACTERS:
            raise PromptError(f"The text has {len(text)} characters; the limit is {MAX_DOCUMENT_CHARACTERS}. Split it.")
        return self.token_ids(self.text_tokenizer.encode(text) if isinstance(text, str) else text)

    def token_ids(self, values: Any) -> list[int]:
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
                f"{', answer included' if room else ''}. Shorten it or raise --context."
            )

    @property
    def text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError("This model came without a tokenizer, so it takes token ids only.")
        return self.tokenizer

    def _refuse_far_too_long(self, text: str) -> None:
        self._refuse_characters(len(text))
        if len(text) > max(SLICE_CHARACTERS, self.context):
            slices = -(-len(text) // SLICE_CHARACTERS)
            if (count := self.count(text)) > self.context + TOKENS_PER_CUT * slices:
                raise self._too_long(f"about {count} tokens")

    def _refuse_characters(self, count: int) -> None:
        if count > MAX_CHARACTERS_PER_TOKEN * self.context:
            raise self._too_long(f"{count} characters")

    def _too_long(self, found: str) -> TooLongError:
        return TooLongError(
            f"The prompt has {found}, but the context is {self.context} tokens. Shorten it or raise --context."
        )


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
