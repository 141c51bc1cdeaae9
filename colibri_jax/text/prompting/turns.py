"""Put a conversation's turns into an order that its template takes. Trial conversations show which that is."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

from colibri_jax.text.template import ChatTemplate

Message = Mapping[str, Any]

ACKNOWLEDGEMENT = "Understood."  # For templates in which the user may not speak straight after a tool.

TRIAL_TOOL_NAME = "trial_tool"
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": TRIAL_TOOL_NAME,
        "description": "A trial.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_TRIAL_CALL = {"id": "123456789", "type": "function", "function": {"name": TRIAL_TOOL_NAME, "arguments": {"key": "a"}}}


def trial_text(index: int) -> str:
    return f"Trial{index}"


def trial_of(template: ChatTemplate, *roles: str, **variables: Any) -> str:
    """The prompt for messages of these roles, or nothing if the template fails on them. A `call` brings its tool."""
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [_TRIAL_CALL]}
        if role == "call"
        else {"role": role, "content": trial_text(index)} | ({"tool_call_id": "123456789"} if role == "tool" else {})
        for index, role in enumerate(roles)
    ]
    return template.trial(messages, {"tools": [TRIAL_TOOL], **variables} if "call" in roles else variables)


def _takes(template: ChatTemplate, *roles: str, like: Sequence[str] = ("user",)) -> bool:
    """Whether it writes all these messages, in order. If it fails on the plain `like` too, the order is no cause."""

    def writes(roles: Sequence[str]) -> bool:
        prompt = trial_of(template, *roles)
        places = [prompt.find(trial_text(index)) for index, role in enumerate(roles) if role != "call"]
        return min(places) >= 0 and places == sorted(places)

    return writes(roles) or not writes(like)


def regular(template: ChatTemplate, messages: Sequence[Message], has_tools: bool) -> list[Message]:
    """The same words, as turns that the template accepts and writes whole."""
    turns = list(messages)
    if "developer" in _roles(turns) and not _takes(template, "user", "assistant", "developer", "user"):
        turns = [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in turns]
    if "system" in _roles(turns)[1:] and not _takes(template, "system", "user", "assistant", "system", "user"):
        turns = list(_with_one_system_message(turns))
    if turns[0]["role"] == "system" and not _keeps_system(template, has_tools):
        turns = _system_as_user(turns)
    if "user" not in _roles(turns) and not _takes(template, turns[0]["role"]):
        turns = list(_alternating(turns))
    if not _alternates(turns) and not _takes(template, "assistant", "user", "user", "assistant", "assistant", "user"):
        turns = list(_alternating(turns))
    return turns


def result_as_user(message: Message) -> dict[str, Any]:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _roles(messages: Sequence[Message]) -> list[str]:
    return [message["role"] for message in messages]


def _keeps_system(template: ChatTemplate, has_tools: bool) -> bool:
    """Mistral 7B's template has the system prompt in the last message if that is the user's, and else nowhere."""
    if has_tools and not _takes(template, "system", "user", "call", "tool", like=("user", "call", "tool")):
        return False
    return _takes(template, "system", "user")


def _joined(*messages: Message) -> Message:
    """One message in the first one's role."""
    joined = {key: value for message in reversed(messages) for key, value in message.items()}
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(filter(None, (message.get(key) for message in messages)))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for message in messages for call in message.get("tool_calls") or ()]
    return joined if len(messages) > 1 else messages[0]


def _with_one_system_message(messages: Sequence[Message]) -> Iterator[Message]:
    """A later one stays where it is, as a part of its neighbour. At the top it would void the prefix cache."""
    turn = [messages[0]]
    is_open = False  # Whether the turn is a system message that has become the user's, and waits for the user's words.
    for message in messages[1:]:
        role = message["role"]
        if (role == "system" and turn[0]["role"] != "assistant") or (role == "user" and is_open):
            turn.append(message)
            is_open = is_open and role == "system"
            continue
        yield _joined(*turn)
        is_open = role == "system"
        turn = [{**message, "role": "user"} if is_open else message]
    yield _joined(*turn)


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    system, *rest = messages
    opening = {**system, "role": "user"}
    return [_joined(opening, rest[0]), *rest[1:]] if _roles(rest[:1]) == ["user"] else [opening, *rest]


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or message.get("tool_calls"))


def _alternates(messages: Sequence[Message]) -> bool:
    kinds = ["call" if each.get("tool_calls") else each["role"] for each in messages if each["role"] != "system"]
    followers = {
        "assistant": ("user",),
        "user": ("assistant", "call"),
        "call": ("tool",),
        "tool": ("tool", "assistant", "call"),
    }
    is_in_order = all(second in followers.get(first, ()) for first, second in pairwise(["assistant", *kinds]))
    return is_in_order and not any(map(_is_empty_answer, messages))


def _alternating(messages: Sequence[Message]) -> Iterator[Message]:
    """After the system prompt the user begins, and has each later turn only once the assistant has spoken."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    yield from opening
    turn: list[Message] = [{"role": "user", "content": ""}]
    is_amid_calls = False
    for message in messages[len(opening) :]:
        if message["role"] == "tool" and not is_amid_calls:
            message = result_as_user(message)
        if _is_empty_answer(message):
            continue
        role = message["role"]
        if role != turn[0]["role"] or role == "tool":
            yield _joined(*turn)
            turn = []
        if role == "user" and is_amid_calls:
            yield {"role": "assistant", "content": ACKNOWLEDGEMENT}
        is_amid_calls = role == "tool" or bool(message.get("tool_calls")) or (is_amid_calls and bool(turn))
        turn.append(message)
    yield _joined(*turn)
