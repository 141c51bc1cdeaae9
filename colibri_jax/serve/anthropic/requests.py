"""The requests of Anthropic's messages API."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from colibri_jax.api.chats.chat import Chat, Tool, Transcript, continued
from colibri_jax.serve.anthropic.messages import Block, Message, Reader, WireTool
from colibri_jax.serve.anthropic.responses import MessageWriter
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.orders import OrderBuilder
from colibri_jax.text.prompting.thinking import EFFORTS, OFF, ON
from colibri_jax.text.tools import Json


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(Struct):
    format: _Format | None = None
    effort: str | None = None


class CountRequest(Parameters, kw_only=True):
    harmless: ClassVar = (
        *("metadata", "service_tier", "cache_control", "speed", "inference_geo", "diagnostics"),
        *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    )
    neutral: ClassVar = {"mcp_servers": ([],), "thread": ({"type": "create"},)}
    essential: ClassVar = ("thread", "compaction")

    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Block] = ""
    tools: list[WireTool] = []  # noqa: RUF012
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # The older place of `output_config.format`.

    def answer(self, builder: OrderBuilder) -> Json:
        return {"input_tokens": builder.count(self._chat(builder))}

    def _chat(self, builder: OrderBuilder) -> Chat:
        reader = Reader(self._tools(builder), Transcript(builder.prompts))
        reader.system(self.system)
        for message in self.messages:
            reader.message(message)
            if message.clear_at == "next_user_message":
                builder.ignore("clear_at", "the message stays, so that the prefix does")
        messages, opening = continued(builder.messages_of(reader.transcript), builder.prompts.text_tokenizer.thought)
        choice, thinking = self.tool_choice or _ToolChoice(), self.thinking
        remaining = [name for name in reader.tools if name not in reader.removed]
        wanted = (self.output_config and self.output_config.format) or self.output_format
        return Chat(
            messages,
            list(reader.tools.values()),
            allowed={"tool": [choice.name], "none": []}.get(choice.type, remaining),
            must_call=choice.type in ("any", "tool"),
            is_parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=wanted.schema if wanted else None,
            opening=opening,
            thinking=self._thinking(builder),
            thought_budget=thinking.budget_tokens if thinking and thinking.type == "enabled" else None,
        )

    def _tools(self, builder: OrderBuilder) -> dict[str, Tool]:
        """If a provider's search was to find the deferred tools, they are all listed, since none will be run."""
        may_defer = not any((each.type or "").startswith("tool_search") for each in self.tools)
        tools = {}
        for given in self.tools:
            if tool := given.as_tool(may_defer):
                tools[tool.name] = tool
            else:
                builder.ignore_tool(given.type or "custom, without a name")
        return tools

    def _thinking(self, builder: OrderBuilder) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return OFF
        configs = self.output_config, *(message.output_config for message in self.messages)
        efforts = [config.effort for config in configs if config and config.effort]
        if efforts and not (self.thinking or builder.prompts.text_tokenizer.obeys(EFFORTS[0])):
            builder.ignore("output_config.effort", "without thinking it does not turn reasoning on")
            return None
        return efforts[-1] if efforts else ON if self.thinking else None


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
        order = builder.chat("msg_", self._chat(builder), options)
        return MessageWriter(order, builder.catalog.name_in_response(self.model), self.stream)
