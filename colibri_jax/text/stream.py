"""Generated tokens to text that is safe to show at once."""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple

from colibri_jax.errors import SettingsError
from colibri_jax.text import harmony, inkling
from colibri_jax.text.marks import INKLING_THOUGHT, UNSHOWN_MARKS, Thought
from colibri_jax.text.parsing import TextFilter, WithoutMarks
from colibri_jax.text.tokenizer import Tokenizer

_PROMPT_TAIL_TOKENS = 16  # Enough to hold what a template writes to begin an answer.


class Start(NamedTuple):
    """What the last tokens of a prompt do not tell about its answer."""

    is_thinking: bool = False  # The prompt ends somewhere within reasoning.
    is_amid_text: bool = False  # The answer goes on from a text, although a special token comes between.
    call_marks: tuple[str, ...] = ()  # What may begin a call to a tool.


class _Reasoning:
    """Parts an answer, as it comes, into what leads up to the answer proper and the rest. It drops nothing."""

    def __init__(self, thought: Thought, is_thinking: bool) -> None:
        self._thought, self._split = thought, self._within if is_thinking else self._before
        self._held = self._tail = ""

    def split(self, text: str, final: bool) -> tuple[str, str]:
        return self._split(text, final)

    def _before(self, text: str, final: bool) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self._thought.opening.startswith(text.lstrip()) and not final:
            self._held = text
            return "", ""
        self._split = self._within if text.lstrip().startswith(self._thought.opening) else self._after
        return self._split(text, final)

    def _within(self, text: str, final: bool) -> tuple[str, str]:
        closing, seen = self._thought.closing, self._tail + text
        _, is_closed, rest = seen.partition(closing)
        if not is_closed:
            self._tail = seen[-len(closing) :]
            return text, ""
        self._split = self._gap
        space, answer = self._gap(rest, final)
        return text.removesuffix(rest) + space, answer

    def _gap(self, text: str, final: bool) -> tuple[str, str]:
        if answer := text.lstrip():
            self._split = self._after
        return text.removesuffix(answer), answer

    def _after(self, text: str, final: bool) -> tuple[str, str]:
        return "", text


class TextStream:
    """One answer. Its pieces add up to the decoded tokens, cut before the first stop string to be completed.

    Stop strings do not apply from a call on, nor to reasoning unless one of them has the mark that ends that.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        prompt_ids: Sequence[int] = (),
        spelled: Collection[int] = (),
        start: Start = Start(),  # noqa: B008 (It is a tuple.)
    ) -> None:
        """Of the special tokens, only the marks of reasoning and the `spelled` ones appear.

        Without `spelled`, Harmony's channels become plain text. What wraps the parts of an Inkling's or a Kimi K3's
        answer is always taken off.
        """
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise SettingsError(f"Each stop string must be text of at least one character; got {stop!r}.")
        self.stopped_by: str | None = None
        ending, thought = tokenizer.spell(prompt_ids[-_PROMPT_TAIL_TOKENS:]), tokenizer.thought
        self.begins_thinking = start.is_thinking or thought.is_opened_by(ending)
        self._filter: harmony.PlainChannels | TextFilter | None = None
        self._reasoning, marks = None, list(thought)
        if tokenizer.has_channels and spelled:
            thought = harmony.BEFORE_FINAL
        elif tokenizer.has_channels and ending.endswith(harmony.ANSWER):
            self._filter = harmony.PlainChannels()
            marks += harmony.MARKS
        elif thought == INKLING_THOUGHT:
            self._filter = inkling.PlainMessages(ending, self.begins_thinking)
            marks += inkling.MARKS
        elif thought in UNSHOWN_MARKS:
            self._filter = WithoutMarks(UNSHOWN_MARKS[thought])
        has_marks = tokenizer.may_think or tokenizer.token_id(thought.closing) is not None
        may_think = self.begins_thinking or (has_marks and not thought.is_closed_by(ending))
        if self._stops and may_think and not any(thought.closing in text for text in self._stops):
            self._reasoning = _Reasoning(thought, self.begins_thinking)
        self._tokenizer, self._spelled = tokenizer, {*spelled, *tokenizer.specials_in("".join(marks)).values()}
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")  # keeps an unfinished character
        self._held = ""  # may yet turn out to be the start of a stop string
        # After a prompt that ends in text a leading space is real; after a special token it is SentencePiece's own.
        self._first = not start.is_amid_text and (len(prompt_ids) == 0 or not tokenizer.is_text(prompt_ids[-1]))
        self._call_marks = start.call_marks if self._stops else ()

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token_id: int) -> str:
        """The text that this token makes certain, which may be none."""
        data = self._tokenizer.token_bytes(token_id, first=self._first)
        special = self._tokenizer.special_spelling(token_id)
        if special and token_id in self._spelled:
            data = special.encode()
        elif special in self._stops:  # Editors stop at the spellings of a code model's tokens.
            rest = self.flush()
            self.stopped_by = self.stopped_by or special
            return rest
        self._first = self._first and not self._tokenizer.is_text(token_id)
        return self._release(data, final=False)

    def flush(self) -> str:
        """What is still held back when the answer ends."""
        return self._release(b"", final=True)

    def _release(self, data: bytes, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._utf8.decode(data, final)
        if self._filter:
            text = self._filter.filtered(text, final)
        reasoning, answer = self._reasoning.split(text, final) if self._reasoning else ("", text)
        return reasoning + self._before_stop(self._held + answer, final)

    def _before_stop(self, text: str, final: bool) -> str:
        # The match that ends first wins, so the result does not depend on where tokens begin and end.
        if matches := [(at + len(stop), at) for stop in self._stops + self._call_marks if (at := text.find(stop)) >= 0]:
            end, start = min(matches)
            if text[start:end] not in self._stops:
                self._stops, self._call_marks, self._held = (), (), ""
                return text
            self.stopped_by = text[start:end]
            return text[:start]
        certain = len(text) if final else self._possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _possible_stop(self, text: str) -> int:
        """Where the longest tail of `text` that begins a stop string starts."""
        stops = self._stops + self._call_marks
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        return next(starts, len(text))
