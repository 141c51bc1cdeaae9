"""What an answer may be, as a grammar in llguidance's Lark."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from colibri_jax.generation.grammars.json_rules import ArgumentRules, json_rule, literal, require_short
from colibri_jax.generation.grammars.keywords import JOINT_KEYWORDS, members_of, refuse, sized_text
from colibri_jax.generation.grammars.nested_rules import NestedRules
from colibri_jax.text import inkling
from colibri_jax.text.arguments import Schema, branches, listed_values, type_of
from colibri_jax.text.dialects import HARMONY, ID, INKLING, KIMI_K3, NAME, NUMBER, Dialect, Tags
from colibri_jax.text.harmony import ANALYSIS, ANSWER, FINAL
from colibri_jax.text.marks import (
    END,
    INKLING_THOUGHT,
    KIMI_MESSAGE_END,
    KIMI_RESPONSE,
    KIMI_RESPONSE_END,
    KIMI_THOUGHT,
    MINIMAX_THOUGHT,
)
from colibri_jax.text.tokenizer import Tokenizer

# The lexer takes the longest literal that fits and never goes back, so texts that begin alike are cut alike.
_MARK = re.compile(r"(<[^<>]+>|\[[A-Z_]+\]|\n)")
_ANY = r"/(?s:.*)/"
_FIELDS = {NUMBER: "/[0-9]{1,4}/", ID: "/[a-zA-Z0-9]{9}/"}
_FIELD = re.compile(f"({'|'.join(map(re.escape, (NAME, *_FIELDS)))})")
_OTHER_TYPES = "number", "boolean", "null", "array", "object"


@dataclass(frozen=True)
class Form:
    """What an answer may be: one of the `tools`' calls, or else JSON of the `schema`, or with `may_talk` any text."""

    schema: Schema | None
    tools: Mapping[str, Schema]
    strict_tools: Collection[str]  # In the schemas of the others, a keyword that llguidance lacks is passed over.
    dialect: Dialect
    may_talk: bool
    is_parallel: bool = False
    may_think: bool = False
    is_thinking: bool = False  # The prompt has opened the reasoning.
    any_order: bool = True  # Whether a call's arguments may come in another order than its schema's.


def lark_of(form: Form, tokenizer: Tokenizer) -> str:
    lark = _Writer(form, tokenizer).grammar()
    require_short(len(lark))
    return lark


class _Writer:
    def __init__(self, form: Form, tokenizer: Tokenizer) -> None:
        self._form, self._dialect, self._tokenizer = form, form.dialect, tokenizer
        self._rules: list[str] = []
        self._terminals: dict[str, str] = {}
        self._split: dict[str, list[str | int]] = {}
        self._arguments = ArgumentRules(form.any_order, form.dialect.is_compact)

    def grammar(self) -> str:
        form, dialect, thought = self._form, self._dialect, self._tokenizer.thought
        is_inklings = thought == INKLING_THOUGHT and (dialect == INKLING or not form.tools)
        if form.tools:
            call = self._inkling_call if is_inklings else self._call
            separator = inkling.MODEL if is_inklings else dialect.separator
            more = f"({self._spelled(separator)} call)*" if form.is_parallel and separator else ""
            self._rules += [f"call: {' | '.join(map(call, form.tools))}"]
            opening, closing = self._spelled(dialect.opening), self._spelled(dialect.closing)
            # Nemotron 3 ends its last call with a line break, which must not commit it to another.
            line_break = '"\\n"?' if "\n" in separator else ""
            self._rules += [f"calls: {opening} call {more} {closing} {line_break}"]
        if dialect == HARMONY:
            start = self._channels()
        elif is_inklings:
            start = self._inkling_messages()
        elif thought == KIMI_THOUGHT and (dialect == KIMI_K3 or not form.tools):
            start = self._kimi_sections()
        else:
            self._rules += [f"answer: {' | '.join(self._answers())}"]
            start = self._after_reasoning("answer")
        terminals = (f"{name}: {body}" for body, name in self._terminals.items())
        return "\n".join([f"start: {start}", *dict.fromkeys(self._rules), *self._arguments.rules, *terminals])

    def _channels(self) -> str:
        form, ending = self._form, self._spelled(END + ANSWER)
        answers = [f"{self._spelled(HARMONY.mark)} calls"] if form.tools else []
        if form.schema is not None or form.may_talk:
            answers.append(f"{self._spelled(FINAL)} {_ANY if form.schema is None else json_rule(form.schema)}")
        return f"({self._spelled(ANALYSIS)} {_ANY} {ending})? ({' | '.join(answers)})"

    def _inkling_messages(self) -> str:
        form, onward = self._form, self._spelled(inkling.END + inkling.MODEL)
        text, end = self._spelled(inkling.TEXT), self._spelled(inkling.END)
        answers = [f"({text} {_ANY if form.may_talk else ''} {onward})? calls"] if form.tools else []
        if form.schema is not None or form.may_talk:
            answers.append(f"{text} {_ANY if form.schema is None else json_rule(form.schema)} {end}")
        return f"({self._spelled(inkling.THINKING)} {_ANY} {onward})? ({' | '.join(answers)})"

    def _inkling_call(self, name: str) -> str:
        """Some models leave the name out of the message's header."""
        return f"{literal(name)}? {self._spelled(inkling.CALL)} {self._call(name)} {self._spelled(inkling.END)}"

    def _kimi_sections(self) -> str:
        """The prompt has opened either the reasoning or the text."""
        form, text_end = self._form, self._spelled(KIMI_RESPONSE_END)
        calls = f"{_ANY if form.may_talk else ''} {text_end} {self._spelled(KIMI_K3.mark)} calls"
        answers = [calls] if form.tools else []
        if form.schema is not None or form.may_talk:
            answers.append(f"{_ANY if form.schema is None else json_rule(form.schema)} {text_end}")
        reasoning = f"{_ANY} {self._spelled(KIMI_THOUGHT.closing + KIMI_RESPONSE)}" if form.is_thinking else ""
        return f"{reasoning} ({' | '.join(answers)}) {self._spelled(KIMI_MESSAGE_END)}"

    def _after_reasoning(self, answer: str) -> str:
        """A call within reasoning is held to its form too, since it counts if the model ends there."""
        form = self._form
        if not (form.is_thinking or form.may_think):
            return answer
        opening, closing = self._tokenizer.thought
        calls = self._talk_and_calls() if form.tools and form.dialect.mark else ""
        rule = "thought" if self._tokenizer.special_id(closing) is not None else "thought[lazy]"
        self._rules += [f"{rule}: {self._talk() if calls else _ANY} {self._spelled(closing)}"]
        reasoned = f'thought "\\n"{{0,3}} {answer}'
        if calls:
            reasoned = f"{calls}* ({reasoned} | {calls})"
        if form.is_thinking:
            return reasoned
        declined = f"({self._spelled(closing)})?" if self._tokenizer.thought == MINIMAX_THOUGHT else ""
        return f"{self._spelled(opening)} {reasoned} | {declined} {answer}"

    def _answers(self) -> list[str]:
        form, dialect = self._form, self._dialect
        answers = [json_rule(form.schema)] if form.schema is not None else []
        if form.tools and not (form.may_talk and dialect.mark):
            answers.append(f"{self._spelled(dialect.mark)} calls")
        if form.may_talk and not dialect.mark:
            answers.append(r"/\s*[^\s{](?s:.*)/")
        elif form.may_talk:
            answers += [self._talk(), *([self._talk_and_calls()] if form.tools else [])]
        return answers

    def _talk(self) -> str:
        """Text that holds no mark, so that each mark is followed by calls of the form."""
        return self._terminal(_without(self._dialect.marks))

    def _talk_and_calls(self) -> str:
        marks, talk = self._dialect.marks, self._talk()
        spelled = [mark for mark in marks if self._pieces(mark) == [mark]]
        leads = [self._ended(talk, mark) for mark in marks if mark not in spelled]
        if spelled:
            self._rules += [f"lead[lazy]: {talk} ({' | '.join(map(literal, spelled))})"]
        self._rules += [f"led_calls: ({' | '.join([*leads, *(['lead'] if spelled else [])])}) calls"]
        return "led_calls"

    def _call(self, name: str) -> str:
        dialect, schema, is_strict = self._dialect, self._form.tools[name], name in self._form.strict_tools
        fields = _FIELDS | {NAME: literal(name)}
        head = " ".join(fields.get(piece) or self._spelled(piece) for piece in _FIELD.split(dialect.head))
        if dialect.nesting:
            arguments = NestedRules(dialect.nesting, schema, is_strict, self._arguments, self._spelled).arguments()
        elif dialect.tags:
            arguments = self._tagged(dialect.tags, schema, is_strict)
        else:
            arguments = self._arguments.value(schema, schema, is_strict)
        return f"{head} {arguments} {self._spelled(dialect.tail)}"

    def _tagged(self, tags: Tags, schema: Schema, is_strict: bool) -> str:
        key, (schemas, required, others) = self._spelled(tags.key), members_of(schema, is_strict)
        if not (schemas or others is False):
            return f'({key} /[^\\n<>"]{{1,256}}/ ({self._value(tags, others, schema, is_strict)}))*'
        members = {
            name: f"{key} {literal(name)} ({self._value(tags, each, schema, is_strict)})"
            for name, each in schemas.items()
        }
        return self._arguments.members(members, required, separator="")

    def _value(self, tags: Tags, schema: object, root: Schema, is_strict: bool) -> str:
        """From the end of an argument's name to the end of its value."""
        text, end = self._spelled(tags.text), self._spelled(tags.end)
        options: list[str] = []
        for branch in branches(schema, root):
            if values := listed_values(branch):
                for each in values:
                    is_text, other = isinstance(each, str), self._other(tags, type_of(each))
                    value = f"{text} {literal(each)}" if is_text else f"{other} {json_rule({'const': each})}"
                    options.append(self._arguments.counted(f"{value} {end}"))
                continue
            is_open = "type" not in branch and not branch.keys() & {*JOINT_KEYWORDS, "properties", "items"}
            if is_open or branch.get("type") == "string":
                refuse(branch, JOINT_KEYWORDS, is_strict)
                options.append(f"{text} {self._ended(_without([tags.end.strip()], sized_text(branch)), tags.end)}")
            if branch.get("type") != "string" and not (is_open and tags.text == tags.other):
                other = self._other(tags, branch.get("type"))
                options.append(f"{other} {self._arguments.value(branch, root, is_strict)} {end}")
        return " | ".join(options)

    def _other(self, tags: Tags, json_type: object) -> str:
        """What precedes a value in JSON. It may name the value's type, which the schema may leave open."""
        types = [json_type] if isinstance(json_type, str) else _OTHER_TYPES
        return f"({' | '.join(dict.fromkeys(self._spelled(tags.other_for(each)) for each in types))})"

    def _ended(self, text: str, end: str) -> str:
        """The lexer never goes back, so free text is one terminal with as much of its end as is not special."""
        first = self._pieces(end)[0]
        shared = first if isinstance(first, str) else ""
        return f"{self._terminal(f'({text}) {literal(shared)}')} {self._spelled(end.removeprefix(shared))}"

    def _terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"TEXT_{len(self._terminals)}")

    def _spelled(self, text: str) -> str:
        """Lark for a fixed text. A special token in it is matched by its id."""
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else " ".join(map(literal, _MARK.split(piece)))
            for piece in self._pieces(text)
        )

    def _pieces(self, text: str) -> list[str | int]:
        if text not in self._split:
            special = self._tokenizer.specials_in(text)
            pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
            self._split[text] = [special.get(piece, piece) for piece in pieces if piece]
        return self._split[text]


def _without(marks: Collection[str], text: str = _ANY) -> str:
    return f"{text} & ~({_ANY} ({' | '.join(map(literal, marks))}) {_ANY})"
