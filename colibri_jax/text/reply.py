"""Split an answer, as it comes, into reasoning, text and calls to tools."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from colibri_jax.text.arguments import Schema, as_json, types_of
from colibri_jax.text.dialects import HERMES, ID, KEY, NAME, NUMBER, TYPE, Dialect, Tags
from colibri_jax.text.marks import THINK_TAGS, Thought
from colibri_jax.text.nested import NestedReader, nested_reader
from colibri_jax.text.parsing import Kind, Parser, Part, State, joined

_END_CALL = "</tool_call>"
_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters|args)"\s*:\s*(?=\{)')
_WORD = r'([^\n<>"]{1,256}?)'  # The name of a tool or an argument.
_LONGEST_HEAD = 400  # Text that has begun no call or argument within this many characters is none.


class ReplyParser(Parser):
    """Reasoning is between tags, and calls follow a mark. What is no call stays text."""

    def __init__(
        self,
        dialect: Dialect | None = None,
        tools: Mapping[str, Schema] | None = None,
        is_thinking: bool = False,
        hidden: Iterable[str] = (),
        thought: Thought = THINK_TAGS,
        must_call: bool = False,
        is_parallel: bool = True,
    ) -> None:
        """`is_thinking` says that the prompt has opened the reasoning. `hidden` marks are never shown as text."""
        super().__init__(self._trim(self._reasoning) if is_thinking else self._start)
        self._dialect, self._tools, self._hidden = dialect or HERMES, tools or {}, tuple(hidden)
        self._marks = dialect.marks if dialect else ()
        self._is_bare = not self._dialect.mark  # No mark announces this dialect's calls.
        self._thought, self._must_call, self._is_parallel = thought, must_call, is_parallel
        self._follows_call = False
        # Where `_call` is in a call's JSON. At depth 1 it is inside the call and outside its arguments.
        self._depth = 0
        self._in_string = self._is_escaped = self._in_arguments = False

    def _start(self) -> State | None:
        opening, closing = self._thought
        if (begun := self._buffer.lstrip()).startswith(opening):
            self._buffer = begun.removeprefix(opening)
            return self._trim(self._reasoning)
        if begun.startswith(closing):  # So MiniMax M3 says that it will not reason.
            self._buffer = begun.removeprefix(closing)
            return self._trim(self._answer)
        is_undecided = opening.startswith(begun) or closing.startswith(begun)
        return None if is_undecided and not self._is_final else self._answer

    def _reasoning(self) -> State | None:
        closing = self._thought.closing
        if not self._pass_on("reasoning", [closing, *(() if self._is_bare else self._marks)]):
            return None
        if not (rest := self._buffer.lstrip()).startswith(closing):
            return functools.partial(self._calls_in_reasoning, _CallRun(self._dialect, self._tools))
        self._buffer = rest.removeprefix(closing)
        return self._trim(self._answer)

    def _calls_in_reasoning(self, run: "_CallRun") -> State | None:
        """The model means these calls if it says nothing after them, and else has only drafted them."""
        text, is_closed = self._take_until([self._thought.closing])
        run.take(text, is_final=is_closed or self._is_final)
        has_answer = is_closed and bool(self._buffer.removeprefix(self._thought.closing).strip())
        if not (run.has_words_after or has_answer or self._is_final):
            return None
        if run.is_whole and not (run.has_words_after or has_answer or self._is_cut):
            starts = [index for index, part in enumerate(run.parts) if part.kind == "call"]
            self._parts += run.parts if self._is_parallel or len(starts) == 1 else run.parts[: starts[1]]
            self._buffer = ""
            return self._text
        drafted, rest = run.split()
        self._emit("reasoning", drafted)
        self._buffer = rest + self._buffer
        return self._reasoning

    def _answer(self) -> State:
        return self._between_calls if self._is_bare and self._buffer.lstrip().startswith("{") else self._text

    def _text(self) -> State | None:
        return self._between_calls if self._pass_on("text", self._marks) else None

    def _between_calls(self) -> State | None:
        """Where a call may start. Begin one, wait while the buffer may still become one, or go back to text."""
        dialect = self._dialect
        start = filler.end() if (filler := _filler(dialect).match(self._buffer)) else 0
        rest = self._buffer[start:]
        if (head := _head(dialect).match(rest[:_LONGEST_HEAD])) and self._is_tool(head[1]):
            self._emit("call", head[1])
            self._buffer, self._follows_call = rest[head.end() :], True
            if dialect.nesting:
                return functools.partial(self._nested, nested_reader(dialect.nesting, self._tools.get(head[1], {})))
            if dialect.tags:
                self._emit("arguments", "{")
                return functools.partial(self._argument, dialect.tags, self._tools.get(head[1], {}), "")
            self._depth, self._in_arguments = 1, True
            return self._call
        is_undecided = any(mark.startswith(rest) for mark in (*self._marks, *_end_tags(dialect)))
        if not dialect.is_json:
            is_undecided = len(rest) < _LONGEST_HEAD
        elif rest.startswith("{"):
            is_undecided = True
            # A call whose keys come in another order cannot stream, and is parsed once it is whole.
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(rest)
                is_undecided = False
                arguments = value.get("arguments", value.get("parameters", value.get("args", {})))
                if isinstance(arguments, str):
                    arguments = _unquoted(arguments)
                if self._is_tool(value.get("name")) and isinstance(arguments, dict):
                    self._emit("call", value["name"])
                    self._emit("arguments", json.dumps(arguments, ensure_ascii=False))
                    self._buffer, self._follows_call = rest[end:], True
                    return self._between_calls
        if is_undecided and (not self._is_final or (self._is_cut and self._may_begin_call(rest))):
            return None
        skipped = "" if self._follows_call else self._buffer[:start]
        for mark in self._hidden:
            skipped = skipped.replace(mark, "")
        self._emit("text", skipped)
        self._buffer, self._follows_call = rest, False
        return self._text

    def _call(self) -> State | None:
        """From the brace that opens the arguments to the one that closes them, or the call if that is JSON too."""
        end = len(self._buffer) if self._in_arguments else 0  # Of the arguments' text in the buffer.
        for at, char in enumerate(self._buffer):
            if self._in_string:
                self._in_string = self._is_escaped or char != '"'
                self._is_escaped = not self._is_escaped and char == "\\"
            else:
                self._in_string = char == '"'
                if char == "{":
                    self._depth += 1
                elif char == "}":
                    self._depth -= 1
            if self._in_arguments and self._depth == 1:
                self._in_arguments, end = False, at + 1
            if not self._depth or not (self._in_arguments or self._dialect.is_json):
                self._emit("arguments", self._buffer[:end])
                self._buffer = self._buffer[at + 1 :]
                return self._between_calls
        self._emit("arguments", self._buffer[:end])
        self._buffer = ""
        return None

    def _nested(self, reader: NestedReader) -> State | None:
        self._parts += reader.push(self._buffer, self._is_final, self._is_cut)
        self._buffer = reader.rest or ""
        return None if reader.rest is None else self._between_calls

    def _argument(self, tags: Tags, parameters: Schema, comma: str) -> State | None:
        """Before an argument between tags, or after the last."""
        rest = self._buffer.lstrip()
        if not (found := _key(tags).match(rest[:_LONGEST_HEAD])):
            is_undecided = tags.key.startswith(rest[: len(tags.key)]) and len(rest) < _LONGEST_HEAD
            if is_undecided and not self._is_final:
                return None
            self._emit("arguments", "" if is_undecided else "}")  # Arguments that were cut short must not look whole.
            self._buffer = "" if is_undecided else rest
            return self._between_calls
        self._emit("arguments", f"{comma}{json.dumps(found[1], ensure_ascii=False)}: ")
        self._buffer, types = rest[found.end() :], types_of(parameters, found[1])
        if tags.text != tags.other:  # The tag itself tells a string from JSON.
            types = frozenset({"string"} if found[2] else ())
        following = functools.partial(self._argument, tags, parameters, ", ")
        return functools.partial(self._value_start, tags, types, following)

    def _value_start(self, tags: Tags, types: frozenset[str], following: State) -> State | None:
        if not self._buffer:
            return None
        self._buffer = self._buffer.removeprefix("\n" if tags.text.endswith("\n") else "")
        is_string = types == {"string"}
        if is_string:
            self._emit("arguments", '"')
        ends, held = (tags.end.rstrip(), tags.end.strip()), list[str]()

        def value() -> State | None:
            """A string streams. Any other value has no type until it is whole."""
            text, is_whole = self._take_until(ends)
            if is_string:
                escaped = json.dumps(text, ensure_ascii=False)[1:-1]
                self._emit("arguments", f'{escaped}"' if is_whole else escaped)
            else:
                held.append(text)
                self._emit("arguments", as_json("".join(held), types) if is_whole else "")
            if not is_whole:
                return None
            self._buffer = self._buffer.lstrip().removeprefix(ends[1])
            return following

        return value

    def _emit(self, kind: Kind, text: str) -> None:
        """Where a grammar allows calls alone, what looks like text is the start of one that was cut short."""
        if kind != "text" or not self._must_call:
            super()._emit(kind, text)

    def _may_begin_call(self, text: str) -> bool:
        """Whether what follows a mark could have gone on to become a call."""
        if self._dialect.is_json and not self._is_bare:
            return True
        begun, before_name = "".join(text.split()), "".join(self._dialect.head.partition(NAME)[0].split())
        heads = [before_name + name for name in self._tools]
        frames = (*self._dialect.texts, *_frame_tags(self._dialect))
        is_frame = any("".join(frame.split()).startswith(begun) for frame in frames)
        return is_frame or any(head.startswith(begun) or begun.startswith(head) for head in heads)

    def _is_tool(self, name: object) -> bool:
        """After a mark, a call to a tool that does not exist is for the client to answer."""
        return isinstance(name, str) and bool(name) and (name in self._tools or not self._is_bare)


class _CallRun(ReplyParser):
    """Reads calls from a mark on, and stops where they do."""

    def __init__(self, dialect: Dialect, tools: Mapping[str, Schema]) -> None:
        super().__init__(dialect, tools)
        self._state = self._between_calls
        self.parts: list[Part] = []
        self._taken: list[str] = []
        self._has_stopped = False

    @property
    def is_whole(self) -> bool:
        return self._has_stopped and bool(self.parts)

    @property
    def has_words_after(self) -> bool:
        return self._has_stopped and bool(self._buffer)

    def take(self, text: str, is_final: bool) -> None:
        self._taken.append(text)
        self.parts += [part for part in self.push(text, is_final) if part.kind != "text"]

    def split(self) -> tuple[str, str]:
        """All that it has taken: the calls as they were written, and what follows them."""
        taken = "".join(self._taken)
        calls = taken.removesuffix(self._buffer if self._has_stopped else "").rstrip()
        return calls, taken[len(calls) :]

    def _text(self) -> None:
        self._has_stopped = True


def split_reasoning(text: str, thought: Thought, is_thinking: bool) -> tuple[str, str]:
    """A whole answer's reasoning, and the rest of it."""
    parts = dict(joined(ReplyParser(is_thinking=is_thinking, thought=thought).push(text, is_final=True)))
    return parts.get("reasoning", ""), parts.get("text", "")


def _frame_tags(dialect: Dialect) -> list[str]:
    """What stands around calls, one tag at a time."""
    frame = "\n".join((*dialect.marks, dialect.opening, dialect.separator, dialect.closing, dialect.tail))
    return re.findall(".+", frame.replace("><", ">\n<"))


def _end_tags(dialect: Dialect) -> tuple[str, ...]:
    """Those that may follow a call in JSON."""
    return _END_CALL, *re.findall(r"</\w+>", dialect.closing)


@functools.cache
def _filler(dialect: Dialect) -> re.Pattern[str]:
    """What may stand around calls, in any order."""
    if dialect.is_json:
        marks, single = [*dialect.marks, *_end_tags(dialect)], r"[\s\[\],;]"
    else:
        marks, single = _frame_tags(dialect), r"\s"
    return re.compile("(?:" + "|".join([*map(re.escape, marks), single]) + ")*")


@functools.cache
def _head(dialect: Dialect) -> re.Pattern[str]:
    """Matches a call up to its arguments, whose start shows that the name is whole. The group is the name."""
    if dialect.is_json:
        return _JSON_HEAD
    pattern = _loosely(dialect.head)
    for field, meaning in ((NAME, _WORD + r"\s*"), (NUMBER, "[0-9]+"), (ID, r"\w*")):
        pattern = pattern.replace(re.escape(field), meaning)
    starts: tuple[str, ...] = ("{",)
    if dialect.tags:
        starts = dialect.tags.key, dialect.tail or dialect.closing.replace("><", "> <").split()[0]
    elif dialect.nesting:
        starts = (dialect.nesting.object[0] or dialect.nesting.member[0].partition(KEY)[0],)
    return re.compile(rf"{pattern}\s*(?={'|'.join(map(re.escape, starts))})")


@functools.cache
def _key(tags: Tags) -> re.Pattern[str]:
    other = _loosely(tags.other).replace(re.escape(TYPE), r"\w+")
    return re.compile(f"{re.escape(tags.key)}{_WORD}(?:({_loosely(tags.text)})|{other})")


def _loosely(text: str) -> str:
    """A pattern that takes any white space, or none, between words and between tags."""
    return r"\s*".join(map(re.escape, text.replace("><", "> <").split()))


def _unquoted(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return None
