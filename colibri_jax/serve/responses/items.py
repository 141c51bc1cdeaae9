"""The items and tools of a request, as a conversation."""

import base64
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from colibri_jax.api.chats.chat import INPUT, Tool, ToolName, Transcript, call_json
from colibri_jax.api.chats.json_values import convert
from colibri_jax.pictures.picture import Picture
from colibri_jax.pictures.tokens import illustrated
from colibri_jax.serve.failures import ApiError

TOOL_SEARCH = "tool_search"
_PLAIN_NAMESPACE = "functions"  # Its tools go by their own names.
_TEXT_PARTS = "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
_SEAL = "colibri:"  # Tells our `encrypted_content` from another provider's.


def sealed(reasoning: str) -> str:
    """As `encrypted_content`, for clients that send nothing else back. It is only encoded: the client has the text."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unsealed(content: str | None) -> str:
    if not (content and content.startswith(_SEAL)):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_SEAL)).decode()
    except ValueError:
        raise ApiError("The encrypted_content of a reasoning item is damaged.", "input") from None


class _InputFormat(Struct):
    definition: str = ""


class WireTool(Struct):
    """Also a `tool_choice`, which names a tool in the same shape."""

    type: str
    name: ToolName | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: _InputFormat | None = None
    execution: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[WireTool]" = []

    @property
    def is_clients_search(self) -> bool:
        return self.type == TOOL_SEARCH and self.execution == "client"


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None


class _Reasoning(Struct):
    effort: str | None = None


class Item(Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    tools: Any = None
    reasoning: _Reasoning | None = None
    current_time: str = ""

    @property
    def kind(self) -> str:
        return self.type or ("message" if self.role else "item_reference")


class Callee(NamedTuple):
    """How the client knows a tool."""

    kind: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    """Open models know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != _PLAIN_NAMESPACE else name


class Toolbox:
    def __init__(self, ignore: Callable[[str], None]) -> None:
        self.tools: dict[str, Tool] = {}
        self.callees: dict[str, Callee] = {}
        self._ignore = ignore

    def add(self, given: Sequence[WireTool], is_late: bool = False, namespace: str | None = None) -> list[Tool]:
        """A tool that comes late is announced where it comes. So is a deferred one, if the client can search for it."""
        added, may_defer = [], TOOL_SEARCH in self.tools or any(each.is_clients_search for each in given)
        for each in given:
            if each.type == "namespace":
                added += self.add(each.tools, is_late, each.name)
            elif found := self._converted(each, namespace):
                tool, callee = found
                was_listed = tool.name in self.tools and not self.tools[tool.name].is_deferred
                is_deferred = (is_late or (may_defer and bool(each.defer_loading))) and not was_listed
                self.tools[tool.name] = dataclasses.replace(tool, is_deferred=is_deferred)
                self.callees[tool.name] = callee
                added.append(tool)
            else:
                self._ignore(each.type)
        return added

    def _converted(self, given: WireTool, namespace: str | None) -> tuple[Tool, Callee] | None:
        if given.is_clients_search:
            return Tool(TOOL_SEARCH, given.description, given.parameters), Callee("tool_search_call", TOOL_SEARCH)
        if given.type not in ("function", "custom"):
            return None
        if not given.name:
            raise ApiError(f"A tool of the type {given.type} needs a name beside its type.", "tools")
        name = flat_name(given.name, namespace)
        if given.type == "custom":
            tool = Tool.free_form(name, given.description, given.format.definition if given.format else "")
            return tool, Callee("custom_tool_call", given.name, namespace)
        tool = Tool(name, given.description, given.parameters, bool(given.strict))
        return tool, Callee("function_call", given.name, namespace)


class Reader:
    """Writes items into a transcript. The reasoning, words and calls of one answer become one message."""

    def __init__(self, toolbox: Toolbox, transcript: Transcript, ignore: Callable[[str], None]) -> None:
        self.transcript, self._toolbox, self._ignore = transcript, toolbox, ignore
        self.effort: str | None = None
        self._has_begun = False  # Whether anyone but the system has spoken.

    def item(self, item: Item) -> None:
        match item.kind:
            case "message" if item.role == "assistant":
                self._extend_answer("content", self._text(item.content))
            case "message":
                self._has_begun |= item.role == "user"
                self.transcript.add(item.role or "user", self._text(item.content))
            case "reasoning":
                text = _unsealed(item.encrypted_content) or self._text(item.content) or self._text(item.summary)
                self._extend_answer("reasoning_content", text)
            case "function_call" | "custom_tool_call" | "tool_search_call":
                self._call(item)
            case "function_call_output" | "custom_tool_call_output":
                output = convert(item.output or "", str | list[_Part], "input.output")  # type: ignore[arg-type]
                self.transcript.add("tool", self._text(output), call_id=item.call_id)
            case "tool_search_output":
                self.transcript.add("tool", self._announce(item) or "No tools were found.", call_id=item.call_id)
            case "additional_tools":
                if (announcement := self._announce(item)) and self._has_begun:
                    self.transcript.add("system", announcement)
            case "configuration_update":
                self.effort = (item.reasoning and item.reasoning.effort) or self.effort
            case "current_time_reminder":
                self.transcript.add("system", f"The time is {item.current_time}.")
            case "compaction" | "compaction_trigger":
                raise ApiError(
                    "Compaction is another provider's, and cannot be read. Start a new conversation.", "input"
                )
            case other:
                self._ignore(f"input items of the type {other}")

    def _announce(self, item: Item) -> str:
        given = convert(item.tools or [], list[WireTool], "input.tools")
        return "\n".join(tool.announcement() for tool in self._toolbox.add(given, is_late=self._has_begun))

    def _call(self, item: Item) -> None:
        name = TOOL_SEARCH if item.kind == "tool_search_call" else flat_name(item.name or "", item.namespace)
        arguments = {INPUT: item.input or ""} if item.kind == "custom_tool_call" else item.arguments or {}
        arguments = convert(arguments, str | dict[str, Any], "input.arguments")  # type: ignore[arg-type]
        self._answer().setdefault("tool_calls", []).append(call_json(item.call_id or "", name, arguments))

    def _answer(self) -> dict[str, Any]:
        self._has_begun = True
        if self.transcript.last.get("role") != "assistant":
            self.transcript.add("assistant", "")
        return self.transcript.last

    def _extend_answer(self, key: str, text: str) -> None:
        if text:
            answer = self._answer()
            answer[key] = "\n\n".join(filter(None, (answer.get(key), text)))

    def _text(self, content: str | Sequence[_Part] | None) -> str:
        if isinstance(content, str):
            return content
        return illustrated(map(self._part, content or ()))

    def _part(self, part: _Part) -> str | Picture:
        if part.type in ("input_image", "computer_screenshot"):
            return self.transcript.picture(part.type, part.image_url)
        return part.text or part.refusal or "" if part.type in _TEXT_PARTS else self.transcript.unread(part.type)
