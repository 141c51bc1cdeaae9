"""Hold an answer to a JSON schema, or to calls of tools, with llguidance."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import PromptError
from colibri_jax.text.reply import END_THINK, THINK
from colibri_jax.text.tokenizer import Tokenizer
from colibri_jax.text.tools import Dialect

Schema = Mapping[str, Any]

# Free white space would let a model that has lost its way write nothing else for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
MAX_CHARACTERS = 250_000
MOST_LEXER_STATES = 100_000  # A string with a maxLength takes about nine for each character.
_MARK = re.compile(r"(<[^<>]+>|\[[A-Z_]+\])")
_ANY = r"/(?s:.*)/"


@dataclass(frozen=True)
class Form:
    """What an answer may be: one of the `tools`' calls, or else JSON of the `schema`, or with `may_talk` any text."""

    schema: Schema | None
    tools: Mapping[str, Schema]
    strict_tools: Collection[str]  # In the schemas of the others, a keyword that llguidance lacks is passed over.
    dialect: Dialect
    may_talk: bool
    is_parallel: bool
    may_think: bool
    is_thinking: bool  # The prompt has opened the reasoning.


class Matcher:
    """A `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._require_sound()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_sound()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._require_sound()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", self._matcher.get_error().partition("\n")[0])
            raise PromptError(f"The JSON schema cannot be enforced: {cause:.400}")


class ThoughtBudget:
    """A `Constraint` that ends the reasoning once the answer has `budget` tokens, within what `inner` allows."""

    def __init__(
        self, budget: int, ends: tuple[int | None, int], is_thinking: bool, inner: Matcher | None, vocabulary: int
    ) -> None:
        self._left, (self._opening, self._end), self._is_thinking, self._inner = budget, ends, is_thinking, inner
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
    """What llguidance asks of a tokenizer. Given the JSON, it would build a second one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(tokenizer.stop_ids)
        self.special_token_ids = [i for i in range(size) if not tokenizer.is_text(i) or i in tokenizer.stop_ids]
        self.tokens = list(map(tokenizer.token_bytes, range(size)))
        for token in self.special_token_ids:
            self.tokens[token] = f"<[{token}]>".encode()

    def __call__(self, text: str) -> list[int]:
        """After a character that joins no other, since SentencePiece puts a space before the start of a text."""
        tokenizer = self._tokenizer
        return tokenizer.encode_within("\x02" + tokenizer.as_text(text))[len(tokenizer.encode_within("\x02")) :]


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        wrapper = llguidance.TokenizerWrapper(own := _Vocabulary(tokenizer, vocabulary))
        ends = sorted(token for token in tokenizer.stop_ids if token < vocabulary)
        self._guide = llguidance.LLTokenizer(wrapper, eos_token=ends, slices=llguidance.LLTokenizer.json_slices())
        own.tokens.clear()

    def matcher(self, form: Form) -> Matcher:
        if len(lark := self._lark(form)) > MAX_CHARACTERS:
            raise PromptError(f"The schemas to enforce have {len(lark)} characters; the limit is {MAX_CHARACTERS}.")
        limits = llguidance.LLParserLimits(max_lexer_states=MOST_LEXER_STATES, verbose_errors=False)
        matcher = Matcher(llguidance.LLMatcher(self._guide, lark, log_level=0, limits=limits), self._vocabulary)
        matcher.allowed()  # The first mask builds the lexer, which is better done before the engine waits for it.
        return matcher

    def _lark(self, form: Form) -> str:
        dialect, rules = form.dialect, []
        answers = [_json(form.schema)] if form.schema is not None else []
        if form.tools:
            heads = {name: f'{{"name": {_literal(name)}, "{dialect.key}": ' for name in form.tools}
            calls = (
                f'{_literal(heads[n])} {_json(each, n in form.strict_tools)} "}}"' for n, each in form.tools.items()
            )
            more = f"({self._spelled(dialect.separator)} call)*" * (form.is_parallel and bool(dialect.separator))
            rules += [f"call: {' | '.join(calls)}"]
            rules += [f"calls: {_literal(dialect.opening)} call {more} {self._spelled(dialect.closing)}"]
            answers += [f"{self._spelled(dialect.mark)} calls"] * (not (form.may_talk and dialect.mark))
        if form.may_talk and not dialect.mark:
            answers.append(r"/\s*[^\s{](?s:.*)/")
        elif form.may_talk:
            # The text holds no mark, so that each is followed by calls of the form.
            spelled = [mark for mark in dialect.marks if self._tokenizer.special_id(mark) is None]
            rules += [f"TALK: {_ANY} & ~({_ANY} ({' | '.join(map(_literal, dialect.marks))}) {_ANY})"]
            answers += ["TALK", *(f"TALK {self._spelled(mark)} calls" for mark in dialect.marks if mark not in spelled)]
            if spelled:
                rules += [f"lead[lazy]: TALK ({' | '.join(map(_literal, spelled))})"]
                answers += ["lead calls"]
        thought = ""
        if form.is_thinking or form.may_think:
            is_special = self._tokenizer.special_id(END_THINK) is not None
            rules += [f"thought{'[lazy]' * (not is_special)}: {_ANY} {self._spelled(END_THINK)}"]
            thought = 'thought "\\n\\n"?' if form.is_thinking else f'({self._spelled(THINK)} thought "\\n\\n"?)?'
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])

    def _spelled(self, text: str) -> str:
        """A text in which special tokens stand for themselves."""
        pieces = {piece: self._tokenizer.special_id(piece) for piece in _MARK.split(text)}
        return " ".join(_literal(each) if pieces[each] is None else f"<[{pieces[each]}]>" for each in _MARK.split(text))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json(schema: Schema, is_strict: bool = True) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT | {'lenient': not is_strict}})}"
