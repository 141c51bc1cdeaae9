"""A model's tokenizer, as its users see it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from colibri_jax.generation.prompts import Prompts, require_document_length


class Tokenizer:
    """`Model.tokenizer`. It is read-only, and knows no chat template or context: `Model.tokenize` applies those."""

    __slots__ = "_prompts", "_tokenizer"

    def __init__(self, prompts: Prompts) -> None:
        self._prompts, self._tokenizer = prompts, prompts.text_tokenizer

    def encode(self, text: str, *, bos: bool = False) -> list[int]:
        """With `bos`, as a raw prompt: after BOS, if the model wants one. Special tokens may be spelled out."""
        require_document_length(text)
        return self._tokenizer.encode(text) if bos else self._tokenizer.encode_within(text)

    def decode(self, token_ids: Any, *, special: bool = False) -> str:
        """With `special`, special tokens are spelled out, and not left out. Bytes that are not UTF-8 become U+FFFD."""
        ids = self._ids(token_ids)
        return self._tokenizer.spell(ids) if special else self._tokenizer.decode(ids)

    def pieces(self, token_ids: Any) -> list[str]:
        """Each token's own text, for labels. It keeps a leading space, and spells a special token out."""
        tokenizer = self._tokenizer
        return [
            tokenizer.special_spelling(token) or tokenizer.token_bytes(token).decode(errors="replace")
            for token in self._ids(token_ids)
        ]

    def token_id(self, spelling: str) -> int | None:
        """Of an entry of the vocabulary, such as `<|im_end|>`. None if there is no such entry."""
        return self._tokenizer.token_id(spelling)

    @property
    def vocabulary(self) -> int:
        """How many ids there are, which is the width of the logits. The last may only pad it, and have no text."""
        return self._prompts.vocabulary

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        return self._tokenizer.stop_ids

    @property
    def special_tokens(self) -> Mapping[str, str]:
        """The spellings that the chat template knows as `bos_token`, `eos_token` and so on."""
        return MappingProxyType(self._tokenizer.named_tokens)

    @property
    def chat_template(self) -> str | None:
        """The Jinja source that is in use."""
        return self._tokenizer.template

    def __repr__(self) -> str:
        return f"Tokenizer(vocabulary={self.vocabulary}, special_tokens={dict(self.special_tokens)})"

    def _ids(self, values: Any) -> list[int]:
        """One id counts as a list of one, and no ids have no text."""
        ids = np.atleast_1d(np.asarray(values, dtype=None if hasattr(values, "dtype") else object))
        return self._prompts.token_ids(ids) if ids.size else []
