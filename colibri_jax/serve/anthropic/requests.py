"""The requests of Anthropic's messages API."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from colibri_jax.serve.anthropic.responses import MessageWriter
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.openai.requests import ToolName, call_json, tool_json
from colibri_jax.serve.orders import Chat, OrderBuilder
from colibri_jax.text.tools import Json


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def as_json(self) -> Iterator[Json]:
        """Chat templates take each tool result as a separate message, so one message may yield several."""
        blocks = [_Block("text", self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            text = ("Error: " if result.is_error else "") + _text(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        non_text = "tool_result", "tool_use", "thinking", "redacted_thinking"
        message: Json = {"role": self.role, "content": _text([block for block in blocks if block.type not in non_text])}
        if calls := [call_json(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]:
            message["tool_calls"] = calls
        if thinking := "\n".join(block.thinking for block in blocks if block.type == "thinking"):
            message["reasoning_content"] = thinking
        if message["content"] or calls or not results:
            yield message


class _Tool(Struct):
    name: ToolName
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    effort: str | None = None


class CountRequest(Parameters, kw_only=True):
    harmless: ClassVar = ("metadata", "service_tier", "cache_control", "speed", "inference_geo", "diagnostics")

    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] = ""
    tools: list[_Tool] = []  # noqa: RUF012
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None

    def answer(self, builder: OrderBuilder) -> Json:
        return {"input_tokens": builder.count(self._chat(builder))}

    def _chat(self, builder: OrderBuilder) -> Chat:
        messages = [{"role": "system", "content": system}] if (system := _text(self.system)) else []
        messages += [each for message in self.messages for each in message.as_json()]
        is_prefilled = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        opening = messages.pop()["content"] if is_prefilled else ""
        tools = [tool_json(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]
        choice, output = self.tool_choice or _ToolChoice(), self.output_config or _Output()
        if choice.type == "any" and not tools:
            raise ApiError("tool_choice requires a call, but there are no tools.")
        names_by_choice = {"any": tuple(tool.name for tool in self.tools), "tool": (choice.name,), "none": ()}
        must_call = names_by_choice.get(choice.type)
        is_parallel = not choice.disable_parallel_tool_use and choice.type != "tool"
        schema = output.format.schema if output.format else None
        budget = self.thinking.budget_tokens if self.thinking and self.thinking.type == "enabled" else None
        return Chat(
            messages, tools, must_call, is_parallel, schema, opening, self._variables(builder, output.effort), budget
        )

    def _variables(self, builder: OrderBuilder, effort: str | None) -> Json:
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        if effort and builder.reads("reasoning_effort"):
            return variables | {"reasoning_effort": effort}
        if effort not in (None, "high"):
            raise ApiError("The parameter output_config.effort is not supported by this model, except as high.")
        return variables


class MessageRequest(CountRequest, kw_only=True):
    max_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False

    def writer(self, builder: OrderBuilder) -> MessageWriter:
        values = {key: getattr(self, key) for key in ("max_tokens", "temperature", "top_p", "top_k")}
        options = builder.sampling(values | {"stop": self.stop_sequences})
        return MessageWriter(builder.chat("msg_", self._chat(builder), options), builder.name, self.stream)


def _text(content: str | Sequence[_Block] | None) -> str:
    if isinstance(content, str):
        return content
    if other := [block.type for block in content or () if block.type != "text"]:
        raise ApiError(f"Content of the type {other[0]:.80} is not supported. This model reads text.")
    return "\n".join(block.text for block in content or ())
