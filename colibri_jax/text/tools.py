"""How each family of models writes a call to a tool."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from colibri_jax.text.template import variables_of
from colibri_jax.text.tokenizer import Tokenizer, Trusted

Json = dict[str, Any]


class Dialect(NamedTuple):
    """A call is `{"name": ..., key: {...}}`. Calls are written as `mark`, `opening`, themselves, and `closing`."""

    mark: str  # Without one, an answer that begins with a call is one.
    opening: str
    separator: str  # Without one, an answer has one call at most.
    closing: str
    key: str = "arguments"
    other_marks: tuple[str, ...] = ()  # That the models also write.

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.mark, *self.other_marks)))


HERMES = Dialect("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")

# By a text that only their chat templates have.
DIALECTS = {
    "<|tool_call|>": Dialect("<|tool_call|>", "[", ", ", "]", other_marks=("<tool_call>",)),  # Granite
    "[TOOL_CALLS]": Dialect("[TOOL_CALLS]", "[", ", ", "]"),  # Mistral
    "<tool_call>": HERMES,
    "ipython": Dialect("", "", "", "", "parameters", other_marks=("<|python_tag|>",)),  # Llama 3
}

_BRIEFING = """You can use these tools, each described in JSON:
{tools}

To use one, write <tool_call>{{"name": "its name", "arguments": {{its arguments}}}}</tool_call> and wait. Its result \
will come in <tool_response></tool_response>. If no tool is needed, answer directly."""


def dialect_of(template: str) -> Dialect:
    return next((dialect for sign, dialect in DIALECTS.items() if sign in template), HERMES)


def with_tools(tokenizer: Tokenizer, messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The messages, with whatever the template would leave out written into their text."""
    template, written = tokenizer.template or "", list(messages)
    if "tool_calls" not in template:
        written = [_spell_calls(tokenizer, dialect_of(template), message) for message in written]
    if "tools" in variables_of(template):
        return written
    written = [
        {"role": "user", "content": f"<tool_response>\n{each['content']}\n</tool_response>"}
        if each["role"] == "tool"
        else each
        for each in written
    ]
    if not tools:
        return written
    briefing = _BRIEFING.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    own = [written.pop(0)["content"]] if written and written[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, briefing])}, *written]


def _spell_calls(tokenizer: Tokenizer, dialect: Dialect, message: Mapping[str, Any]) -> Json:
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    if not (functions := [call["function"] for call in message.get("tool_calls", ())]):
        return plain
    calls = [json.dumps({"name": f["name"], dialect.key: f["arguments"]}, ensure_ascii=False) for f in functions]
    text, spelled = tokenizer.as_text(plain["content"]), dialect.separator.join(tokenizer.as_text(calls))
    return plain | {"content": Trusted(f"{text}{dialect.mark}{dialect.opening}{spelled}{dialect.closing}")}
