"""Split an answer, as it comes, into reasoning, text and calls to tools."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from colibri_jax.text.tools import Dialect

THINK, END_THINK = "<think>", "</think>"
_END_CALL = "</tool_call>"
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')

Kind = Literal["reasoning", "text", "call", "arguments"]
_State: TypeAlias = Callable[[], "_State | None"]


class Part(NamedTuple):
    """The text of a `call` is its tool's name. The `arguments` that follow add up to a JSON object."""

    kind: Kind
    text: str


class ReplyParser:
    """Joined, its parts do not depend on how the answer was cut into pieces. What is no call stays text.

    Each state takes what it can from the buffer, and gives the next state, or None to wait for more.
    """

    def __init__(
        self,
        dialect: Dialect | None = None,
        tools: Collection[str] = (),
        is_thinking: bool = False,
        hidden: Iterable[str] = (),
    ) -> None:
        """`is_thinking` says that the prompt has opened the reasoning. `hidden` marks are never shown as text."""
        self._tools, self._hidden = tools, tuple(hidden)
        self._marks = dialect.marks if dialect else ()
        self._is_bare = dialect is not None and not dialect.mark
        self._filler = re.compile("(?:" + "|".join([*map(re.escape, (*self._marks, _END_CALL)), r"[\s\[\],;]"]) + ")*")
        self._state: _State = self._trim(self._reasoning) if is_thinking else self._start
        self._buffer, self._is_final, self._follows_call = "", False, False
        self._parts: list[Part] = []
        self._depth, self._in_string, self._is_escaped, self._in_arguments = 0, False, False, False

    def push(self, text: str, is_final: bool = False) -> list[Part]:
        self._buffer, self._is_final, self._parts = self._buffer + text, is_final, []
        while following := self._state():
            self._state = following
        return self._parts

    def _start(self) -> _State | None:
        if (begun := self._buffer.lstrip()).startswith(THINK):
            self._buffer = begun.removeprefix(THINK)
            return self._trim(self._reasoning)
        return None if THINK.startswith(begun) and not self._is_final else self._answer

    def _trim(self, following: _State) -> _State:
        def state() -> _State | None:
            self._buffer = self._buffer.lstrip()
            return following if self._buffer else None

        return state

    def _reasoning(self) -> _State | None:
        if not self._pass_on("reasoning", [END_THINK]):
            return None
        self._buffer = self._buffer.lstrip().removeprefix(END_THINK)
        return self._trim(self._answer)

    def _answer(self) -> _State:
        return self._between_calls if self._is_bare and self._buffer.lstrip().startswith("{") else self._text

    def _text(self) -> _State | None:
        return self._between_calls if self._pass_on("text", self._marks) else None

    def _between_calls(self) -> _State | None:
        start = filler.end() if (filler := self._filler.match(self._buffer)) else 0
        rest = self._buffer[start:]
        if (head := _HEAD.match(rest)) and self._is_tool(head[1]):
            self._emit("call", head[1])
            self._buffer, self._depth, self._in_arguments, self._follows_call = rest[head.end() :], 1, True, True
            return self._call
        is_open = any(mark.startswith(rest) for mark in (*self._marks, _END_CALL))
        if rest.startswith("{"):
            is_open = True
            with suppress(ValueError, RecursionError):  # It is not whole yet.
                value, end = json.JSONDecoder().raw_decode(rest)
                arguments, is_open = value.get("arguments", value.get("parameters", {})), False
                arguments = _unquoted(arguments) if isinstance(arguments, str) else arguments
                if self._is_tool(value.get("name")) and isinstance(arguments, dict):
                    self._emit("call", value["name"])
                    self._emit("arguments", json.dumps(arguments, ensure_ascii=False))
                    self._buffer, self._follows_call = rest[end:], True
                    return self._between_calls
        if is_open and not self._is_final:
            return None
        skipped = "" if self._follows_call else self._buffer[:start]
        for mark in self._hidden:
            skipped = skipped.replace(mark, "")
        self._emit("text", skipped)
        self._buffer, self._follows_call = rest, False
        return self._text

    def _call(self) -> _State | None:
        """From the brace that opens the arguments to the one that closes the call."""
        end = len(self._buffer) * self._in_arguments
        for at, char in enumerate(self._buffer):
            if self._in_string:
                self._in_string = self._is_escaped or char != '"'
                self._is_escaped = not self._is_escaped and char == "\\"
            else:
                self._in_string = char == '"'
                self._depth += (char == "{") - (char == "}")
            if self._in_arguments and self._depth == 1:
                self._in_arguments, end = False, at + 1
            if not self._depth:
                self._emit("arguments", self._buffer[:end])
                self._buffer = self._buffer[at + 1 :]
                return self._between_calls
        self._emit("arguments", self._buffer[:end])
        self._buffer = ""
        return None

    def _pass_on(self, kind: Kind, marks: Collection[str]) -> bool:
        """Emit what comes before the first of these, and say if there is one. The space before it is kept back."""
        text = self._buffer
        found = [at for mark in marks if (at := text.find(mark)) >= 0]
        end = min(found, default=len(text))
        if found or (marks and not self._is_final):
            tails = () if found else range(max(end - max(map(len, marks)), 0), end)
            end = next((at for at in tails if any(mark.startswith(text[at:]) for mark in marks)), end)
            end = len(text[:end].rstrip())
        self._emit(kind, text[:end])
        self._buffer = text[end:]
        return bool(found)

    def _is_tool(self, name: object) -> bool:
        """After a mark, a call to a tool that does not exist is for the client to answer."""
        return isinstance(name, str) and bool(name) and (name in self._tools or not self._is_bare)

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


def joined(parts: Iterable[Part]) -> list[Part]:
    """With each run of one kind made one part."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if not runs or runs[-1][0] != kind or kind == "call":
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [Part(kind, "".join(texts)) for kind, texts in runs]


def _unquoted(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return None
