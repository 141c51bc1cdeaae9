"""gpt-oss's format, in which reasoning, text and calls are messages on channels."""

import json
import re
from collections.abc import Mapping
from typing import Any

from colibri_jax.text.marks import CHANNEL, CONSTRAIN, END, END_THINK, MESSAGE, START, THINK, Thought
from colibri_jax.text.parsing import Kind, Parser, State

MARKS = START, CHANNEL, CONSTRAIN, MESSAGE, END
ANSWER, ANALYSIS, FINAL = f"{START}assistant", f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
BEFORE_FINAL = Thought(CHANNEL, FINAL)  # No stop string applies to the other channels.

_ENDS = END, START, CHANNEL  # A model may begin a message without ending the last.
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HEADER_STARTS = *MARKS, "to="


class ChannelParser(Parser):
    """A message to a recipient is a call. Of the others, analysis is reasoning, and the rest is text."""

    def __init__(self, may_call: bool = True, begun: Kind | None = None) -> None:
        """`begun` is the kind of the message that the prompt has opened, if it has."""
        super().__init__(self._body if begun else self._start)
        self._may_call = may_call
        self._kind: Kind = begun or "text"
        self._last_kind: Kind | None = None

    def _start(self) -> State | None:
        """An answer that has no header is text."""
        begun = self._buffer.lstrip()
        if begun.startswith(_HEADER_STARTS):
            return self._header
        is_undecided = any(start.startswith(begun) for start in _HEADER_STARTS)
        return None if is_undecided and not self._is_final else self._body

    def _header(self) -> State | None:
        header, is_whole, body = self._buffer.partition(MESSAGE)
        if not is_whole:
            return None
        self._buffer, recipient = body, _RECIPIENT.search(header)
        if recipient and self._may_call:
            self._emit("call", recipient[1])
            self._kind = "arguments"
        else:
            self._kind = "reasoning" if recipient or f"{CHANNEL}analysis" in header else "text"
            if self._kind == self._last_kind:  # Two messages of one kind become two paragraphs.
                self._emit(self._kind, "\n\n")
        return self._body

    def _body(self) -> State | None:
        text, has_ended = self._take_until(_ENDS)
        self._emit(self._kind, text)
        self._last_kind = self._kind if text else self._last_kind
        return self._header if has_ended else None


class PlainChannels:
    """An answer as one text, with its reasoning between the tags that other models write."""

    def __init__(self) -> None:
        self._parser, self._is_thinking = ChannelParser(may_call=False), False

    def filtered(self, text: str, is_final: bool) -> str:
        shown = []
        for kind, piece in self._parser.push(text, is_final):
            if self._is_thinking != (kind == "reasoning"):
                self._is_thinking = not self._is_thinking
                shown.append(f"{THINK}\n" if self._is_thinking else f"\n{END_THINK}\n\n")
            shown.append(piece)
        return "".join(shown)


def for_template(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The template takes reasoning as `thinking`, and beside a call it takes that or a content, not both."""
    if message["role"] != "assistant":
        return message
    content, thinking = message["content"], message.get("reasoning_content")
    if content.startswith(THINK):
        thinking, _, content = (text.strip() for text in content.removeprefix(THINK).partition(END_THINK))
    has_room = not (content and message.get("tool_calls"))
    return {**message, "content": content} | ({"thinking": thinking} if thinking and has_room else {})


def tool_for_template(value: Any) -> Any:
    """The template adds the default of an `enum` or a `oneOf` to a text, which fails for any other type."""
    if isinstance(value, list):
        return list(map(tool_for_template, value))
    if not isinstance(value, Mapping):
        return value
    schema = {key: tool_for_template(item) for key, item in value.items()}
    has_choices = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
    if has_choices and not isinstance(schema.get("default", ""), str):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return schema
