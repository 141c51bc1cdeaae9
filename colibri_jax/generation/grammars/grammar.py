"""Hold an answer to a JSON schema, or to calls of tools, with llguidance."""

import re

import llguidance
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import PromptError
from colibri_jax.generation.grammars.lark import Form, lark_of
from colibri_jax.text.tokenizer import Tokenizer

MAX_CHARACTERS = 250_000
MOST_LEXER_STATES = 100_000  # A string with a maxLength takes about nine for each character.


class Matcher:
    """A `Constraint` that allows only the tokens that continue a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._raise_if_failed()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", self._matcher.get_error().partition("\n")[0])
            raise PromptError(f"The JSON schema cannot be enforced: {cause:.400}")


class ThoughtBudget:
    """A `Constraint` that ends the reasoning once the answer has `budget` tokens, within what `inner` allows."""

    def __init__(
        self, budget: int, ends: tuple[int | None, int], is_thinking: bool, inner: Matcher | None, vocabulary: int
    ) -> None:
        self._left, self._is_thinking, self._inner = budget, is_thinking, inner
        self._opening, self._end = ends
        self._all = np.ones(vocabulary, np.bool_)

    def allowed(self) -> NDArray[np.bool_]:
        allowed = self._inner.allowed() if self._inner else self._all
        is_over = self._is_thinking and self._left <= 0 and allowed[self._end]
        return np.arange(len(allowed)) == self._end if is_over else allowed

    def accept(self, token: int) -> None:
        self._left -= 1
        self._is_thinking = token == self._opening or (self._is_thinking and token != self._end)
        if self._inner:
            self._inner.accept(token)


class _Vocabulary:
    """Adapts our tokenizer for llguidance, which would build a second tokenizer if it were given the JSON."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(tokenizer.stop_ids)
        self.special_token_ids = [i for i in range(size) if not tokenizer.is_text(i) or i in tokenizer.stop_ids]
        self.tokens = list(map(tokenizer.token_bytes, range(size)))
        for token in self.special_token_ids:
            self.tokens[token] = f"<[{token}]>".encode()
        self._by_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        """Encode after a control character, then drop it, because SentencePiece adds a space at a text's start."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode_within("\x02" + tokenizer.as_text(text))[len(tokenizer.encode_within("\x02")) :]
        data = text.encode()
        if b"".join(map(tokenizer.token_bytes, tokens)) == data or set(data) - self._by_byte.keys():
            return tokens
        return [self._by_byte[byte] for byte in data]  # The tokenizer would have normalized it.


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        adapter = _Vocabulary(tokenizer, vocabulary)
        wrapper = llguidance.TokenizerWrapper(adapter)
        ends = sorted(token for token in tokenizer.stop_ids if token < vocabulary)
        self._guide = llguidance.LLTokenizer(wrapper, eos_token=ends, slices=llguidance.LLTokenizer.json_slices())
        adapter.tokens.clear()

    def matcher(self, form: Form) -> Matcher:
        if len(lark := lark_of(form, self._tokenizer)) > MAX_CHARACTERS:
            raise PromptError(f"The schemas to enforce have {len(lark)} characters; the limit is {MAX_CHARACTERS}.")
        limits = llguidance.LLParserLimits(max_lexer_states=MOST_LEXER_STATES, verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(self._guide, lark, log_level=0, limits=limits), self._vocabulary)
        matcher.allowed()  # The first mask builds the lexer, which is better done before the engine waits for it.
        return matcher
