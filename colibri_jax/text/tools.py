"""Tools and past calls, put as a model's chat template can take them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from colibri_jax.text.dialects import HARMONY, HERMES, Dialect, dialect_of, filled
from colibri_jax.text.tokenizer import Tokenizer, Trusted

Json = dict[str, Any]

_BRIEFING = "You can use these tools, each described in JSON:\n{tools}\n\nTo use one, write "
_HERMES_USE = """<tool_call>{"name": "its name", "arguments": {its arguments}}</tool_call> and wait. Its result \
will come in <tool_response></tool_response>. If no tool is needed, answer directly."""
_DIALECT_USE = "{call} and wait for its result. If no tool is needed, answer directly."


def with_tools(tokenizer: Tokenizer, messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The messages, with whatever the template would leave out written into their text."""
    template = tokenizer.template or ""
    dialect = dialect_of(template)
    written = list(_mended(dialect, messages))
    if dialect == HARMONY:
        written = list(_one_call_each(written))
    if "tool_calls" not in template or dialect.spells_history:
        written = [_spell_calls(tokenizer, dialect, message) for message in written]
    if tokenizer.template_reads("tools"):
        return written
    if not dialect.spells_history:
        written = [_result_as_user(message) if message["role"] == "tool" else message for message in written]
    if not tools:
        return written
    briefing = _BRIEFING.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if written and written[0]["role"] == "system":
        briefing = "\n\n".join([written.pop(0)["content"], briefing])
    example = dialect.spell([("tool_name", {"argument_name": "value"})])
    use = _HERMES_USE if dialect == HERMES else _DIALECT_USE.format(call=example)
    return [{"role": "system", "content": Trusted(tokenizer.as_text(briefing) + use)}, *written]


def _result_as_user(message: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _mended(dialect: Dialect, messages: Sequence[Json]) -> Iterator[Json]:
    """Give calls and results ids of the dialect's form. Tags cannot hold garbled arguments, so those are left out."""
    ids, count = dict[str, str](), 0
    for message in messages:
        calls: list[Json] = []
        for call in message.get("tool_calls", ()):
            function, mended = call["function"], dict(call)
            if dialect.tags and not isinstance(function["arguments"], Mapping):
                mended["function"] = function | {"arguments": {}}
            if dialect.call_id:
                mended["id"] = ids[call["id"]] = filled(dialect.call_id, function["name"], count + len(calls))
            calls.append(mended)
        count += len(calls)
        rewritten = dict(message)
        if calls:
            rewritten["tool_calls"] = calls
        if answered_id := ids.get(message.get("tool_call_id", "")):
            rewritten["tool_call_id"] = answered_id
        yield rewritten


def _one_call_each(messages: Sequence[Json]) -> Iterator[Json]:
    """Give each call a message of its own, just before its result.

    Harmony's template writes a message's first call only, and names a result after the call before it.
    """
    waiting: list[Json] = []  # Calls that have had no result yet.
    carrier: Json = {}  # The message that the next call goes into. Only the first has the assistant's words.
    for message in messages:
        if message["role"] != "tool":
            due, waiting = waiting, []
        elif waiting:
            ids, answered_id = [call["id"] for call in waiting], message.get("tool_call_id")
            due = [waiting.pop(ids.index(answered_id) if answered_id in ids else 0)]
        else:
            due = []
        for call in due:
            yield carrier | {"tool_calls": [call]}
            carrier = {"role": "assistant", "content": ""}
        if message.get("tool_calls"):
            carrier, waiting = message, list(message["tool_calls"])
        else:
            yield message
    if waiting:
        yield carrier | {"tool_calls": waiting}


def _spell_calls(tokenizer: Tokenizer, dialect: Dialect, message: Mapping[str, Any]) -> Json:
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    functions = tokenizer.as_text([call["function"] for call in message.get("tool_calls", ())])
    if not functions:
        return plain
    calls = dialect.spell((function["name"], function["arguments"]) for function in functions)
    return plain | {"content": Trusted(tokenizer.as_text(plain["content"]) + calls)}
