"""From what a user gives as a prompt to token ids that the model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from colibri_jax.errors import PromptError
from colibri_jax.text.tokenizer import Tokenizer

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]

MAX_CHARACTERS_PER_TOKEN = 256  # Longer than any token, so a text past this many cannot fit and is not tokenized.
SLICE_CHARACTERS = 4096
TOKENS_PER_CUT = 16  # More than cutting a text adds to its count.
MAX_DOCUMENT_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer | None
    vocabulary: int
    context: int

    def tokenize(self, prompt: Prompt, raw: bool) -> list[int]:
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
        if not isinstance(prompt, str) and not is_chat:
            return self.token_ids(prompt)
        tokenizer = self._tokenizer
        if isinstance(prompt, str) and not (prompt if raw else prompt.strip()):
            raise PromptError("The prompt is empty. Give the model some text.")
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self._refuse_far_too_long([str(each.get("content")) for each in messages if isinstance(each, Mapping)])
        if raw and not isinstance(prompt, str):
            raise PromptError("A list of messages needs the chat template. Leave out `raw`, or pass a text.")
        return self.token_ids(tokenizer.encode(str(prompt)) if raw else tokenizer.encode_chat(messages))

    def continuation(self, text: str | Sequence[int]) -> list[int]:
        if not isinstance(text, str):
            return self.token_ids(text)
        self._refuse_far_too_long([text])
        return self.token_ids(self._tokenizer.encode_within(text))

    def document(self, text: str | Sequence[int]) -> list[int]:
        """A text that may be longer than the context."""
        if isinstance(text, str) and len(text) > MAX_DOCUMENT_CHARACTERS:
            raise PromptError(f"The text has {len(text)} characters; the limit is {MAX_DOCUMENT_CHARACTERS}. Split it.")
        return self.token_ids(self._tokenizer.encode(text) if isinstance(text, str) else text)

    def token_ids(self, values: Any) -> list[int]:
        ids = np.asarray(values, dtype=None if hasattr(values, "dtype") else object)
        if not ids.size:
            raise PromptError("The prompt is empty. Give the model at least one token.")
        tokens: list[Any] = ids.tolist() if ids.ndim == 1 else [None]
        if not all(np.issubdtype(type(token), np.integer) and 0 <= token < self.vocabulary for token in tokens):
            raise PromptError(f"Token ids must be a flat list of whole numbers from 0 to {self.vocabulary - 1}.")
        return list(map(int, tokens))

    def fitting(self, tokens: list[int], room: int = 0) -> list[int]:
        self.check_length(len(tokens), room)
        return tokens

    def check_length(self, length: int, room: int) -> None:
        if length + room > self.context:
            raise PromptError(
                f"The prompt has {length} tokens, but the context is {self.context}"
                f"{', answer included' if room else ''}. Shorten it or raise --context."
            )

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError("This model came without a tokenizer, so it takes token ids only.")
        return self.tokenizer

    def _refuse_far_too_long(self, texts: Sequence[str]) -> None:
        """Tokenizing takes hundreds of bytes for each token, so a long text is first counted slice by slice."""
        length, context, step = sum(map(len, texts)), self.context, SLICE_CHARACTERS
        found = f"{length} characters"
        if length <= MAX_CHARACTERS_PER_TOKEN * context:
            if length <= step:
                return
            slices = (text[at : at + step] for text in texts for at in range(0, len(text), step))
            counts = [len(self._tokenizer.encode(piece)) for piece in slices]
            if sum(counts) <= context + TOKENS_PER_CUT * len(counts):
                return
            found = f"about {sum(counts)} tokens"
        raise PromptError(
            f"The prompt has {found}, but the context is {context} tokens. Shorten it or raise --context."
        )
