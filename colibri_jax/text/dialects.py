"""How each family of models writes a call to a tool. The parser, the grammar and the history all follow this table."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from colibri_jax.text import inkling
from colibri_jax.text.arguments import type_of
from colibri_jax.text.marks import CHANNEL, CONSTRAIN, MESSAGE

NAME, NUMBER, ID = "{name}", "{number}", "{id}"  # In a `head`. An id is nine letters or digits.
TYPE, KEY = "{type}", "{key}"  # In `Tags.other`, and in `Nesting.member`.
MINIMAX_TAG = "]<]minimax[>["  # The special token before each of MiniMax M3's tags.


class Tags(NamedTuple):
    """How one argument is written between tags.

    A string is `key + name + text + value + end`. Any other value is `key + name + other + JSON + end`.
    """

    key: str
    text: str
    other: str  # Where this equals `text`, only the tool's schema tells a string from JSON.
    end: str

    def other_for(self, json_type: str) -> str:
        return self.other.replace(TYPE, "number" if json_type == "integer" else json_type)


class Nesting(NamedTuple):
    """A notation for whole values that is not JSON. Each pair stands around what it is named for."""

    object: tuple[str, str]
    member: tuple[str, str]
    array: tuple[str, str]
    item: tuple[str, str]
    separator: str
    quote: str  # Around a string, which is never escaped.

    @property
    def texts(self) -> tuple[str, ...]:
        return (*self.object, *self.member, *self.array, *self.item, self.quote)

    def spell(self, value: Any) -> str:
        if isinstance(value, Mapping):
            members = (
                self.spell(each).join(mark.replace(KEY, key) for mark in self.member) for key, each in value.items()
            )
            return self.separator.join(members).join(self.object)
        if isinstance(value, list):
            return self.separator.join(self.spell(each).join(self.item) for each in value).join(self.array)
        return self.quote + value + self.quote if isinstance(value, str) else _json(value)


class Dialect(NamedTuple):
    """The calls of one answer are `mark + opening + separator.join(calls) + closing`.

    Each call is `head + arguments + tail`.
    """

    mark: str  # If empty, a call is recognised only at the start of an answer.
    opening: str
    separator: str  # Without one, an answer has one call at most.
    closing: str
    head: str = '{"name": "{name}", "arguments": '
    tail: str = "}"
    tags: Tags | None = None  # Without them or a `nesting`, the arguments are a JSON object.
    other_marks: tuple[str, ...] = ()  # What the models sometimes write in place of `mark`.
    call_id: str = ""  # The form in which the model must see the ids of past calls.
    spells_history: bool = False  # We write past calls out as text, since the publisher's templates fail on them.
    nesting: Nesting | None = None
    is_compact: bool = False  # Its JSON has no spaces.

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.mark, *self.other_marks)))

    @property
    def is_json(self) -> bool:
        """Whether a whole call is one JSON object."""
        return self.head.startswith('{"')

    @property
    def rewrites_arguments(self) -> bool:
        """Whether its templates lay a call's arguments out anew, and so must be given an object."""
        return bool(self.tags or self.nesting or self.is_compact)

    @property
    def texts(self) -> tuple[str, ...]:
        """All that frames its calls."""
        within = self.nesting.texts if self.nesting else self.tags or ()
        return (*self.marks, self.opening, self.separator, self.closing, self.head, self.tail, *within)

    def spell(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Calls, each a name and arguments, as the model would write them."""
        spelled = (
            filled(self.head, name, number) + self._arguments(arguments) + self.tail
            for number, (name, arguments) in enumerate(calls)
        )
        return self.mark + self.opening + self.separator.join(spelled) + self.closing

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.nesting:
            return self.nesting.spell(arguments)
        if not (tags := self.tags):
            return _json(arguments, self.is_compact)
        values = (
            tags.text + value if isinstance(value, str) else tags.other_for(type_of(value)) + _json(value)
            for value in arguments.values()
        )
        return "".join(tags.key + key + value + tags.end for key, value in zip(arguments, values, strict=True))


def filled(form: str, name: str, number: int) -> str:
    return form.replace(NUMBER, str(number)).replace(ID, f"{number:09}").replace(NAME, name)


def _json(value: Any, is_compact: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":") if is_compact else None)


def _glm(gap: str) -> Dialect:
    value = f"</arg_key>{gap}<arg_value>"
    tags = Tags("<arg_key>", value, value, f"</arg_value>{gap}")
    return Dialect("<tool_call>", "", f"</tool_call>{gap}<tool_call>", "</tool_call>", NAME + gap, "", tags)


def _deepseek(head: str, tail: str, gap: str) -> Dialect:
    begin, end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    frame = "<｜tool▁calls▁begin｜>", begin, end + gap + begin, end + "<｜tool▁calls▁end｜>"
    return Dialect(*frame, head, tail, spells_history=True)


def _dsml(block: str, gap: str = "") -> Dialect:
    tag = f"｜DSML｜{gap}"
    tags = Tags(f'<{tag}parameter name="', '" string="true">', '" string="false">', f"</{tag}parameter>\n")
    call = f'<{tag}invoke name="{NAME}">\n', f"</{tag}invoke>"
    return Dialect(f"<{tag}{block}>", "\n", "\n", f"\n</{tag}{block}>", *call, tags)


GEMMA_NESTING = Nesting(("{", "}"), (f"{KEY}:", ""), ("[", "]"), ("", ""), ",", '<|"|>')
_MINIMAX_NESTING = Nesting(
    object=("", ""),
    member=(f"{MINIMAX_TAG}<{KEY}>", f"{MINIMAX_TAG}</{KEY}>"),
    array=("", ""),
    item=(f"{MINIMAX_TAG}<item>", f"{MINIMAX_TAG}</item>"),
    separator="",
    quote="",
)

# These two are what the stream leaves of an answer, once it has taken off what wraps each of its parts.
INKLING = Dialect(inkling.CALL, "", inkling.CALL, "", '{"name":"{name}","args":', is_compact=True)
KIMI_K3 = Dialect(
    "<|open|>tools<|sep|>",
    "",
    "<|close|>call<|sep|>",
    "<|close|>call<|sep|><|close|>tools<|sep|>",
    f'<|open|>call tool="{NAME}" index="{NUMBER}"<|sep|>',
    "",
    Tags('<|open|>argument key="', '" type="string"<|sep|>', f'" type="{TYPE}"<|sep|>', "<|close|>argument<|sep|>"),
)
HERMES = Dialect("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
HARMONY = Dialect(CHANNEL, "", "", "", f"commentary to=functions.{NAME} {CONSTRAIN}json{MESSAGE}", "")

# Each dialect with a signature: a text that its chat templates contain, or several. The first one found counts.
_SIGNATURES: dict[str, tuple[str | tuple[str, ...], Dialect]] = {
    "harmony": (CHANNEL, HARMONY),
    "inkling": (inkling.CALL, INKLING),
    "kimi_k3": ("<|open|>", KIMI_K3),
    "gemma4": (
        "<|tool_call>",
        Dialect(
            "<|tool_call>", "", "<tool_call|><|tool_call>", "<tool_call|>", f"call:{NAME}", "", nesting=GEMMA_NESTING
        ),
    ),
    "minimax_m3": (
        MINIMAX_TAG,
        Dialect(
            f"{MINIMAX_TAG}<tool_call>",
            "\n",
            "\n",
            f"\n{MINIMAX_TAG}</tool_call>",
            f'{MINIMAX_TAG}<invoke name="{NAME}">',
            f"{MINIMAX_TAG}</invoke>",
            nesting=_MINIMAX_NESTING,
        ),
    ),
    "minimax_m2": (
        "<minimax:tool_call>",
        Dialect(
            "<minimax:tool_call>",
            "\n",
            "\n",
            "\n</minimax:tool_call>",
            f'<invoke name="{NAME}">\n',
            "</invoke>",
            Tags('<parameter name="', '">', '">', "</parameter>\n"),
        ),
    ),
    "nemotron": ("<TOOLCALL>", Dialect("<TOOLCALL>", "[", ", ", "]</TOOLCALL>")),
    "granite": ("<|tool_call|>", Dialect("<|tool_call|>", "[", ", ", "]", other_marks=("<tool_call>",))),
    "mistral_ids": ("[CALL_ID]", Dialect("[TOOL_CALLS]", "", "[TOOL_CALLS]", "", f"{NAME}[CALL_ID]{ID}[ARGS]", "")),
    "mistral_args": ("[ARGS]", Dialect("[TOOL_CALLS]", "", "[TOOL_CALLS]", "", f"{NAME}[ARGS]", "")),
    "mistral": ("[TOOL_CALLS]", Dialect("[TOOL_CALLS]", "[", ", ", "]")),
    "kimi": (
        "<|tool_calls_section_begin|>",
        Dialect(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            "<|tool_call_end|><|tool_call_begin|>",
            "<|tool_call_end|><|tool_calls_section_end|>",
            f"functions.{NAME}:{NUMBER}<|tool_call_argument_begin|>",
            "",
            call_id=f"functions.{NAME}:{NUMBER}",
        ),
    ),
    "deepseek_v41": (("｜DSML｜", " calls>"), _dsml("calls", " ")),
    "deepseek_v4": (("｜DSML｜", "tool_calls>"), _dsml("tool_calls")),
    "deepseek_v32": ("｜DSML｜", _dsml("function_calls")),
    "deepseek_v3": ("<｜tool▁outputs▁begin｜>", _deepseek(f"function<｜tool▁sep｜>{NAME}\n```json\n", "\n```", "\n")),
    "deepseek_v31": ("<｜tool▁calls▁begin｜>", _deepseek(f"{NAME}<｜tool▁sep｜>", "", "")),
    "glm47": ("</arg_key><arg_value>", _glm("")),
    "glm45": ("<arg_key>", _glm("\n")),
    "mimo": (  # Qwen's tags, but a line break next to a value is a part of it.
        "<parameter=example_parameter_1>value_1",
        HERMES._replace(
            separator="\n</tool_call><tool_call>\n",
            head=f"<function={NAME}>\n",
            tail="</function>",
            tags=Tags("<parameter=", ">", ">", "</parameter>\n"),
        ),
    ),
    "qwen": (
        "<parameter=",
        HERMES._replace(
            head=f"<function={NAME}>\n", tail="</function>", tags=Tags("<parameter=", ">\n", ">\n", "\n</parameter>\n")
        ),
    ),
    "hermes": ("<tool_call>", HERMES),
    "minimax_m1": ("<tool_calls>\\n{", Dialect("<tool_calls>", "\n", "\n", "\n</tool_calls>")),
    "llama3": (
        "ipython",
        Dialect("", "", "", "", '{"name": "{name}", "parameters": ', other_marks=("<|python_tag|>",)),
    ),
}
DIALECTS = {name: dialect for name, (_, dialect) in _SIGNATURES.items()}


def signed_dialect(template: str) -> Dialect | None:
    for signature, dialect in _SIGNATURES.values():
        if all(text in template for text in ([signature] if isinstance(signature, str) else signature)):
            return dialect
    return None


def dialect_of(template: str) -> Dialect:
    return signed_dialect(template) or HERMES
