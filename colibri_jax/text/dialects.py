"""How each family of models writes a call to a tool. The parser, the grammar and the history all follow this table."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from colibri_jax.text.marks import CHANNEL, CONSTRAIN, MESSAGE

NAME, NUMBER, ID = "{name}", "{number}", "{id}"  # In a `head`. An id is nine letters or digits.


class Tags(NamedTuple):
    """How one argument is written between tags.

    A string is `key + name + text + value + end`. Any other value is `key + name + other + JSON + end`.
    """

    key: str
    text: str
    other: str  # Where this equals `text`, only the tool's schema tells a string from JSON.
    end: str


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
    tags: Tags | None = None  # Without them, the arguments are a JSON object.
    other_marks: tuple[str, ...] = ()  # What the models sometimes write in place of `mark`.
    call_id: str = ""  # The form in which the model must see the ids of past calls.
    spells_history: bool = False  # We write past calls out as text, since the publisher's templates fail on them.

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.mark, *self.other_marks)))

    @property
    def is_json(self) -> bool:
        """Whether a whole call is one JSON object."""
        return self.head.startswith('{"')

    @property
    def texts(self) -> tuple[str, ...]:
        """All that frames its calls."""
        return (*self.marks, self.opening, self.separator, self.closing, self.head, self.tail, *(self.tags or ()))

    def spell(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Calls, each a name and arguments, as the model would write them."""
        spelled = (
            filled(self.head, name, number) + self._arguments(arguments) + self.tail
            for number, (name, arguments) in enumerate(calls)
        )
        return self.mark + self.opening + self.separator.join(spelled) + self.closing

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not (tags := self.tags):
            return _json(arguments)
        return "".join(
            tags.key + key + (tags.text + value if isinstance(value, str) else tags.other + _json(value)) + tags.end
            for key, value in arguments.items()
        )


def filled(form: str, name: str, number: int) -> str:
    return form.replace(NUMBER, str(number)).replace(ID, f"{number:09}").replace(NAME, name)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _glm(gap: str) -> Dialect:
    value = f"</arg_key>{gap}<arg_value>"
    tags = Tags("<arg_key>", value, value, f"</arg_value>{gap}")
    return Dialect("<tool_call>", "", f"</tool_call>{gap}<tool_call>", "</tool_call>", NAME + gap, "", tags)


def _deepseek(head: str, tail: str, gap: str) -> Dialect:
    begin, end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    frame = "<｜tool▁calls▁begin｜>", begin, end + gap + begin, end + "<｜tool▁calls▁end｜>"
    return Dialect(*frame, head, tail, spells_history=True)


HERMES = Dialect("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
HARMONY = Dialect(CHANNEL, "", "", "", f"commentary to=functions.{NAME} {CONSTRAIN}json{MESSAGE}", "")

# Each dialect with a signature: a text that its chat templates contain. The first one found in a template counts.
_SIGNATURES = {
    "harmony": (CHANNEL, HARMONY),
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
    "deepseek_v32": (
        "｜DSML｜",
        Dialect(
            "<｜DSML｜function_calls>",
            "\n",
            "\n",
            "\n</｜DSML｜function_calls>",
            f'<｜DSML｜invoke name="{NAME}">\n',
            "</｜DSML｜invoke>",
            Tags('<｜DSML｜parameter name="', '" string="true">', '" string="false">', "</｜DSML｜parameter>\n"),
        ),
    ),
    "deepseek_v3": ("<｜tool▁outputs▁begin｜>", _deepseek(f"function<｜tool▁sep｜>{NAME}\n```json\n", "\n```", "\n")),
    "deepseek_v31": ("<｜tool▁calls▁begin｜>", _deepseek(f"{NAME}<｜tool▁sep｜>", "", "")),
    "glm47": ("</arg_key><arg_value>", _glm("")),
    "glm45": ("<arg_key>", _glm("\n")),
    "qwen": (
        "<parameter=",
        HERMES._replace(
            head=f"<function={NAME}>\n", tail="</function>", tags=Tags("<parameter=", ">\n", ">\n", "\n</parameter>\n")
        ),
    ),
    "hermes": ("<tool_call>", HERMES),
    "llama3": (
        "ipython",
        Dialect("", "", "", "", '{"name": "{name}", "parameters": ', other_marks=("<|python_tag|>",)),
    ),
}
DIALECTS = {name: dialect for name, (_, dialect) in _SIGNATURES.items()}


def signed_dialect(template: str) -> Dialect | None:
    return next((dialect for signature, dialect in _SIGNATURES.values() if signature in template), None)


def dialect_of(template: str) -> Dialect:
    return signed_dialect(template) or HERMES
