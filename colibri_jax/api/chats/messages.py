"""The messages and tools of OpenAI's chat API, which `Model.generate` takes too."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from colibri_jax.api.chats.chat import INPUT, Tool, ToolName, Transcript, call_json
from colibri_jax.errors import RequestError
from colibri_jax.generation.prompts import Prompts
from colibri_jax.pictures.picture import Picture
from colibri_jax.pictures.tokens import illustrated
from colibri_jax.text.tools import Json


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_Part] | None" = None  # Mistral's and Anthropic's reasoning, as their clients send it back.
    image_url: Any = None
    image: Any = None  # As transformers' chats have it.

    def read(self, transcript: Transcript) -> str | Picture:
        if self.type in ("image_url", "input_image"):
            url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
            return transcript.picture(self.type, url)
        if self.type == "image" and self.image:
            return transcript.picture(self.type, self.image)
        return self.words if self.type in _TEXT_PARTS else transcript.unread(self.type)

    @property
    def reasoning(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(part.words for part in self.thinking)
        return self.thinking or self.words

    @property
    def words(self) -> str:
        return self.text or self.refusal or ""


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None
    input: str = ""  # Of a custom tool.


class Call(Struct):
    id: str | None = None
    function: _Called | None = None
    custom: _Called | None = None

    def as_json(self) -> Json:
        if self.custom:
            return call_json(self.id or "", self.custom.name, {INPUT: self.custom.input})
        if not self.function:
            raise RequestError("Each of the tool_calls needs a function.", "messages")
        return call_json(self.id or "", self.function.name, self.function.arguments or {})


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[Call] | None = None
    function_call: _Called | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | dict[str, Any] | None = None
    prefix: bool | None = None  # DeepSeek's and Mistral's way to have a last message continued.

    def add_to(self, transcript: Transcript) -> None:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise RequestError(f"A message of the role {self.role} needs a content.", "messages")
        parts = self.content if isinstance(self.content, list) else [_Part("text", self.content or self.refusal or "")]
        content = illustrated(part.read(transcript) for part in parts if part.type not in _REASONING_PARTS)
        reasoning = self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else None)
        reasoning = reasoning or "\n".join(part.reasoning for part in parts if part.type in _REASONING_PARTS)
        calls = self.tool_calls or ([Call(function=self.function_call)] if self.function_call else [])
        role = "tool" if self.role == "function" else self.role
        transcript.add(role, content, reasoning, [call.as_json() for call in calls], self.tool_call_id, self.name)


_TEXT_PARTS = "text", "refusal", "input_text", "output_text"
_REASONING_PARTS = "thinking", "redacted_thinking", "reasoning"


def transcript_of(messages: Sequence[Message], prompts: Prompts) -> Transcript:
    transcript = Transcript(prompts)
    for message in messages:
        message.add_to(transcript)
    return transcript


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class _Grammar(Struct):
    definition: str = ""


class _InputFormat(Struct):
    grammar: _Grammar | None = None


class _Custom(Struct):
    name: ToolName
    description: str | None = None
    format: _InputFormat | None = None


class WireTool(Struct):
    """Also a `tool_choice`, which names a tool in the same shape."""

    type: str | None = None  # A function, unless it says otherwise.
    function: Function | None = None
    custom: _Custom | None = None
    allowed_tools: "AllowedTools | None" = None

    def as_tool(self) -> Tool | None:
        """None for a tool that a provider would run."""
        kind = self.type or "function"
        if kind == "function" and self.function:
            return self.function.as_tool()
        if kind == "custom" and (custom := self.custom):
            grammar = custom.format and custom.format.grammar
            return Tool.free_form(custom.name, custom.description, grammar.definition if grammar else "")
        if kind in ("function", "custom"):
            raise RequestError(f"A tool of the type {kind} needs the key {kind}.", "tools")
        return None


class AllowedTools(Struct):
    mode: Literal["auto", "required"] = "auto"
    tools: list[WireTool] = []


def tools_of(given: Sequence[WireTool], ignore: Callable[[str], None]) -> list[Tool]:
    tools = []
    for each in given:
        if tool := each.as_tool():
            tools.append(tool)
        else:
            ignore(each.type or "")
    return tools


class Choice(NamedTuple):
    allowed: list[str] | None  # The tools that may be called, if not all.
    must_call: bool
    is_one_call: bool


def choice_of(choice: str | Function | WireTool) -> Choice:
    """What a `tool_choice` asks for."""
    if isinstance(choice, WireTool) and choice.type in ("none", "auto", "required", "any"):  # Anthropic's shape.
        choice = choice.type
    if isinstance(choice, str):
        return Choice([] if choice == "none" else None, choice in ("required", "any"), False)
    if isinstance(choice, Function):
        return Choice([choice.name], True, True)
    subset = choice.allowed_tools
    names = [tool.name for each in (subset.tools if subset else [choice]) if (tool := each.as_tool())]
    return Choice(names, not subset or subset.mode == "required", not subset)
