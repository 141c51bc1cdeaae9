"""Arguments that nest in a notation other than JSON, turned into JSON as they come."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from colibri_jax.text.arguments import Schema, as_json, branches, value_types
from colibri_jax.text.dialects import GEMMA_NESTING, MINIMAX_TAG, Nesting
from colibri_jax.text.parsing import Parser, State

_LONGEST_TAG = 300
_GEMMA_END = "<tool_call|>"


class NestedReader(Parser):
    """Reads the arguments of one call. What is cut short stays unclosed, so that it does not look whole."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.rest: str | None = None  # What follows the arguments, once they have ended.

    def _end(self) -> None:
        self.rest = self._buffer

    def _write(self, text: str) -> None:
        self._emit("arguments", text)

    def _write_in_string(self, text: str) -> None:
        self._write(json.dumps(text, ensure_ascii=False)[1:-1])


def nested_reader(nesting: Nesting, parameters: Schema) -> NestedReader:
    return _Braces() if nesting == GEMMA_NESTING else _Elements(parameters)


class _Braces(NestedReader):
    """Gemma 4's: JSON with bare keys, and with strings between two special tokens, unescaped."""

    _QUOTE = GEMMA_NESTING.quote

    def __init__(self) -> None:
        super().__init__(self._token)
        self._brackets: list[str] = []  # Those that are open.
        self._is_at_key = False
        self._word: list[str] = []

    def _token(self) -> State | None:
        marks = (*(":}" if self._is_at_key else ",{}[]"), self._QUOTE, _GEMMA_END)
        text, is_found = self._take_until(marks)
        self._word.append(text)
        if not is_found:
            return None
        word, self._word = "".join(self._word).strip(), []
        if word and self._is_at_key:
            self._write(json.dumps(word.strip("\"'"), ensure_ascii=False))
        elif word:
            self._write(as_json(word, frozenset()))
        return self._after(self._take_mark(marks))

    def _after(self, mark: str) -> State:
        if mark == _GEMMA_END:
            return self._end
        if mark == self._QUOTE:
            self._write('"')
            return self._string
        self._write(mark + " " if mark in ",:" else mark)
        if mark in "{[":
            self._brackets.append(mark)
        elif mark in "}]":
            self._brackets.pop()
        if not self._brackets:
            return self._end
        self._is_at_key = mark in "{," and self._brackets[-1] == "{"
        return self._token

    def _string(self) -> State | None:
        text, is_whole = self._take_until([self._QUOTE])
        self._write_in_string(text)
        if not is_whole:
            return None
        self._take_mark([self._QUOTE])
        self._write('"')
        return self._token


@dataclass
class _Element:
    schema: Any
    types: frozenset[str]
    closer: str = ""  # What ends its JSON, once that has begun.
    child_count: int = 0
    text: list[str] = field(default_factory=list)


class _Elements(NestedReader):
    """MiniMax M3's: each value is an element named by its key, or `item` in a list. Only the schema has its type."""

    def __init__(self, parameters: Schema) -> None:
        super().__init__(self._start)
        self._root = parameters
        self._open = [_Element(parameters, frozenset({"object"}), "}")]

    def _start(self) -> State:
        self._write("{")
        return self._content

    def _content(self) -> State | None:
        text, is_found = self._take_until([MINIMAX_TAG])
        element = self._open[-1]
        if element.closer == '"':
            self._write_in_string(text)
        else:
            element.text.append(text)
        return self._tag if is_found else None

    def _tag(self) -> State | None:
        tag, is_whole, _ = self._buffer[len(MINIMAX_TAG) : _LONGEST_TAG].partition(">")
        if not is_whole:
            return None if len(self._buffer) < _LONGEST_TAG else self._end
        self._buffer = self._buffer[len(MINIMAX_TAG) + len(tag) + 1 :]
        if tag.startswith("</"):
            self._close(self._open.pop())
        elif self._open[-1].closer == '"':  # A string has no children.
            self._write_in_string(tag + ">")
        else:
            self._begin_child(self._open[-1], tag.removeprefix("<"))
        return self._content if self._open else self._end

    def _begin_child(self, parent: _Element, name: str) -> None:
        if not parent.closer:
            is_list = name == "item" and ("array" in parent.types or "object" not in parent.types)
            opener, parent.closer = ("[", "]") if is_list else ("{", "}")
            self._write(opener)
        self._write(", " if parent.child_count else "")
        parent.child_count += 1
        if parent.closer == "}":
            self._write(json.dumps(name, ensure_ascii=False) + ": ")
        schema = self._child_schema(parent, name)
        child = _Element(schema, value_types(schema, self._root))
        if child.types == {"string"}:  # It streams. Any other value has no type until it is whole.
            child.closer = '"'
            self._write('"')
        self._open.append(child)

    def _child_schema(self, parent: _Element, name: str) -> Any:
        for branch in branches(parent.schema, self._root):
            if parent.closer == "]":
                schema = branch.get("items")
            else:
                named = properties.get(name) if isinstance(properties := branch.get("properties"), Mapping) else None
                schema = branch.get("additionalProperties") if named is None else named
            if isinstance(schema, Mapping):
                return schema
        return {}

    def _close(self, element: _Element) -> None:
        text, types = "".join(element.text), element.types
        if element.closer:
            self._write(element.closer)
        elif types & {"array", "object"} and "string" not in types and not text.strip():
            self._write("[]" if "array" in types else "{}")
        else:
            self._write(as_json(text, types))
