"""Tools and past calls, put as a model's chat template can take them."""

import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from colibri_jax.text import harmony
from colibri_jax.text.dialects import DIALECTS, HARMONY, HERMES, Dialect, filled, signed_dialect
from colibri_jax.text.prompting.turns import TRIAL_TOOL, TRIAL_TOOL_NAME, result_as_user, trial_of, trial_text
from colibri_jax.text.reply import ReplyParser
from colibri_jax.text.tokenizer import Tokenizer, Trusted

Json = dict[str, Any]

_BRIEFING = "You can use these tools, each described in JSON:\n{tools}\n\nTo use one, write "
# Without an example, which Granite would copy.
_GRANITE_USE = (
    "When a tool is needed, reply with <|tool_call|> and then a JSON list of calls, each with a name and arguments."
)
_HERMES_USE = """<tool_call>{"name": "its name", "arguments": {its arguments}}</tool_call> and wait. Its result \
will come in <tool_response></tool_response>. If no tool is needed, answer directly."""
_DIALECT_USE = "{call} and wait for its result. If no tool is needed, answer directly."
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")


class ToolSupport(NamedTuple):
    """What a template does about tools. What it does not do is written into the messages."""

    dialect: Dialect
    lists_tools: bool
    writes_calls: bool
    is_unknown: bool = False  # It has a format of its own, which cannot be parsed. The model is taught Hermes's.


def tool_support(tokenizer: Tokenizer) -> ToolSupport:
    template = tokenizer.template or ""
    dialect, lists_tools, writes_calls = (
        signed_dialect(template),
        tokenizer.template_reads("tools"),
        "tool_calls" in template,
    )
    if dialect is None or (writes_calls and not _reads_back(tokenizer, dialect)):
        return ToolSupport(HERMES, False, False, is_unknown=lists_tools or writes_calls)
    return ToolSupport(dialect, lists_tools, writes_calls and not dialect.spells_history)


def _reads_back(tokenizer: Tokenizer, dialect: Dialect) -> bool:
    """Whether the dialect's parser finds a call where the template writes one. Formats share some of their marks."""
    assert tokenizer.chat_template
    after_question = trial_of(tokenizer.chat_template, "user", "call", "tool").partition(trial_text(0))[2]
    if dialect == HARMONY or not dialect.mark or TRIAL_TOOL_NAME not in after_question:
        return True
    return ("call", TRIAL_TOOL_NAME) in ReplyParser(dialect).push(after_question, is_final=True)


def listed_tools(tokenizer: Tokenizer, tools: Sequence[Json]) -> list[Json] | None:
    """The template's variable `tools`."""
    if not (tools and tool_support(tokenizer).lists_tools):
        return None
    return harmony.tool_for_template(list(tools)) if tokenizer.has_channels else list(tools)


def with_tools(tokenizer: Tokenizer, messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The messages, with whatever the template would leave out written into their text."""
    if not (tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)):
        return list(messages)
    support = tool_support(tokenizer)
    dialect = support.dialect
    written = list(_mended(dialect, messages, _takes_stray_results(tokenizer, dialect)))
    if not dialect.separator:
        written = list(_one_call_each(written))
    elif not dialect.call_id:
        written = list(_results_in_order(written))
    if not support.writes_calls:
        written = [_spell_calls(tokenizer, dialect, message) for message in written]
    if not (support.lists_tools or dialect.spells_history):
        written = [result_as_user(message) if message["role"] == "tool" else message for message in written]
    if tools and not support.lists_tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = dialect.spell([("tool_name", {"argument_name": "value"})])
        use = _HERMES_USE if dialect == HERMES else _DIALECT_USE.format(call=example)
        return _briefed(tokenizer, written, tokenizer.as_text(_BRIEFING.format(tools=listing)) + use)
    if tools and written[0]["role"] == "system" and _forgets_format(tokenizer, dialect):
        return _briefed(tokenizer, written, f"You have access to the tools below. {_GRANITE_USE}")
    return written


def _briefed(tokenizer: Tokenizer, messages: list[Json], briefing: str) -> list[Json]:
    """With the briefing at the end of the system prompt. Its spellings of special tokens count."""
    if messages[0]["role"] == "system":
        briefing, messages = "\n\n".join([tokenizer.as_text(messages[0]["content"]), briefing]), messages[1:]
    return [{"role": "system", "content": Trusted(briefing)}, *messages]


def _forgets_format(tokenizer: Tokenizer, dialect: Dialect) -> bool:
    """Granite 3.1's template says how to call a tool in its own system prompt only, which an agent's replaces."""
    if dialect != DIALECTS["granite"]:
        return False
    assert tokenizer.chat_template
    alone = trial_of(tokenizer.chat_template, "user", tools=[TRIAL_TOOL])
    replaced = trial_of(tokenizer.chat_template, "system", "user", tools=[TRIAL_TOOL])
    return bool(replaced) and dialect.mark in alone and dialect.mark not in replaced


def _takes_stray_results(tokenizer: Tokenizer, dialect: Dialect) -> bool:
    """Whether the template writes a result whose call was trimmed away. Gemma 4's drops it, and MiniMax's refuse."""
    template = tokenizer.chat_template
    return not _checks_ids(dialect) and (not template or trial_text(1) in trial_of(template, "user", "tool"))


def _mended(dialect: Dialect, messages: Sequence[Json], takes_stray_results: bool) -> Iterator[Json]:
    """Give calls and results ids of the dialect's form. Tags cannot hold garbled arguments, so those are left out.

    A result that names no call answers the first that has had none.
    """
    waiting: OrderedDict[int, str] = OrderedDict()  # Our id for each call that has had no result, by its place.
    places, count = dict[str, int](), 0  # By the client's ids.
    for message in messages:
        rewritten = dict(message)
        if calls := message.get("tool_calls"):
            mended = [_mended_call(dialect, call, count + index) for index, call in enumerate(calls)]
            waiting = OrderedDict(enumerate(call["id"] for call in mended))
            places = {call["id"]: place for place, call in reversed(list(enumerate(calls)))}
            rewritten["tool_calls"], count = mended, count + len(calls)
        elif message["role"] == "tool" and waiting:
            named = waiting.pop(places.get(message.get("tool_call_id", ""), -1), None)
            rewritten["tool_call_id"] = named or waiting.popitem(last=False)[1]
        elif message["role"] == "tool" and not takes_stray_results:
            rewritten = result_as_user(message)
        yield rewritten


def _checks_ids(dialect: Dialect) -> bool:
    return dialect.mark == "[TOOL_CALLS]"


def _mended_call(dialect: Dialect, call: Json, number: int) -> Json:
    function, call_id = call["function"], call["id"]
    if dialect.rewrites_arguments and not isinstance(function["arguments"], Mapping):
        function = function | {"arguments": {}}
    if dialect.call_id:
        call_id = filled(dialect.call_id, function["name"], number)
    elif not call_id or (_checks_ids(dialect) and not _MISTRAL_ID.fullmatch(call_id)):
        call_id = f"{number:09}"
    return call | {"id": call_id, "function": function}


def _results_in_order(messages: Sequence[Json]) -> Iterator[Json]:
    """Most templates write no ids, so only its place tells which call a result answers."""
    places: dict[str, int] = {}
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(run)
        if is_result:
            turns.sort(key=lambda result: places.get(result.get("tool_call_id", ""), len(places)))
        else:
            places = {call["id"]: place for place, call in enumerate(turns[-1].get("tool_calls", ()))}
        yield from turns


def _one_call_each(messages: Sequence[Json]) -> Iterator[Json]:
    """Give each call a message of its own, just before its result.

    Harmony's template writes a message's first call only, and names a result after the call before it. Llama 3's
    refuses a second.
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
        elif message["role"] == "tool" and not due:  # Its call was trimmed away, which the template refuses.
            yield result_as_user(message)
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
