"""Inkling's format, in which reasoning, text and each call are messages: `MODEL + a name + a kind + a body + END`."""

from colibri_jax.text.marks import INKLING_THOUGHT
from colibri_jax.text.parsing import State, TextFilter

THINKING, END = INKLING_THOUGHT
MODEL, TEXT, CALL = "<|message_model|>", "<|content_text|>", "<|content_invoke_tool_json|>"
MARKS = MODEL, THINKING, TEXT, CALL, END


class PlainMessages(TextFilter):
    """An answer in the shape of other models': reasoning between its marks, text, and each call after its mark.

    That shape has no place for reasoning once the text or a call has begun, so such reasoning is left out.
    """

    def __init__(self, prompt_ending: str, is_thinking: bool) -> None:
        super().__init__(self._header if prompt_ending.endswith(MODEL) else self._body)
        self._kind = THINKING if is_thinking else ""  # Of the last message that was shown.
        self._is_shown = True
        self._name: list[str] = []

    def _header(self) -> State | None:
        name, is_whole = self._take_until(MARKS)
        self._name.append(name)
        if not is_whole:
            return None
        mark, name, self._name = self._take_mark(MARKS), "".join(self._name), []
        if mark in (THINKING, TEXT, CALL):
            self._begin(mark)
            return self._body
        if name.strip():  # A message of a kind that is not known here counts as text.
            self._begin(TEXT)
            self._emit("text", name)
        return self._header

    def _begin(self, kind: str) -> None:
        self._is_shown = kind != THINKING or self._kind in ("", THINKING)
        if not self._is_shown:
            return
        if self._kind == THINKING != kind:
            self._emit("text", END)
        if kind == self._kind != CALL:  # Two messages of one kind become two paragraphs.
            self._emit("text", "\n\n")
        elif kind != TEXT:
            self._emit("text", kind)
        self._kind = kind

    def _body(self) -> State | None:
        text, has_ended = self._take_until(MARKS)
        self._emit("text", text if self._is_shown else "")
        return self._header if has_ended else None
