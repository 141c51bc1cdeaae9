"""What the parsers of answers share: the parts that they emit, and a state machine over a buffer."""

from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple, TypeAlias

Kind = Literal["reasoning", "text", "call", "arguments"]
State: TypeAlias = Callable[[], "State | None"]


class Part(NamedTuple):
    """The text of a `call` is its tool's name. The `arguments` that follow add up to a JSON object."""

    kind: Kind
    text: str


class Parser:
    """Joined, its parts do not depend on how the answer was cut into pieces.

    Each state takes what it can from the buffer, and gives the next state, or None to wait for more.
    """

    def __init__(self, state: State) -> None:
        self._state, self._buffer = state, ""
        self._is_final = self._is_cut = False
        self._parts: list[Part] = []

    def push(self, text: str, is_final: bool = False, is_cut: bool = False) -> list[Part]:
        """`is_cut` says that the answer has ended at a limit, and not where the model meant it to."""
        self._buffer, self._parts = self._buffer + text, []
        self._is_final, self._is_cut = is_final, is_cut
        while following := self._state():
            self._state = following
        return self._parts

    def _trim(self, following: State) -> State:
        """A state that drops white space, and then goes to `following`."""

        def state() -> State | None:
            self._buffer = self._buffer.lstrip()
            return following if self._buffer else None

        return state

    def _take_until(self, marks: Collection[str]) -> tuple[str, bool]:
        """Take the text before the first mark, and say whether one was found. A mark's possible start is left.

        At an answer's end it is taken too, unless a limit has cut off a mark of several tokens after the first.
        """
        text = self._buffer
        found = [at for mark in marks if (at := text.find(mark)) >= 0]
        end = min(found, default=len(text))
        if marks and not found:
            tails = range(max(end - max(map(len, marks)), 0), end)
            start = next((at for at in tails if any(mark.startswith(text[at:]) for mark in marks)), end)
            if not self._is_final or (self._is_cut and ">" in text[start:]):
                end = start
        self._buffer = text[end:]
        return text[:end], bool(found)

    def _take_mark(self, marks: Collection[str]) -> str:
        """Take the one that `_take_until` has found."""
        mark = next(filter(self._buffer.startswith, marks))
        self._buffer = self._buffer.removeprefix(mark)
        return mark

    def _pass_on(self, kind: Kind, marks: Collection[str]) -> bool:
        """Emit the text before the first mark, and say whether one was found. The space before it is kept back."""
        text, is_found = self._take_until(marks)
        end = len(text.rstrip() if is_found or (marks and not self._is_final) else text)
        self._emit(kind, text[:end])
        self._buffer = text[end:] + self._buffer
        return is_found

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


class TextFilter(Parser):
    """Rewrites an answer's text as it comes."""

    def filtered(self, text: str, is_final: bool) -> str:
        return "".join(part.text for part in self.push(text, is_final, is_cut=is_final))


class WithoutMarks(TextFilter):
    def __init__(self, marks: Collection[str]) -> None:
        super().__init__(self._text)
        self._marks = marks

    def _text(self) -> State | None:
        text, is_found = self._take_until(self._marks)
        self._emit("text", text)
        if not is_found:
            return None
        self._take_mark(self._marks)
        return self._text


def joined(parts: Iterable[Part]) -> list[Part]:
    """Merge neighbouring parts of one kind. Calls stay separate."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if not runs or runs[-1][0] != kind or kind == "call":
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [Part(kind, "".join(texts)) for kind, texts in runs]
