"""The requests of the Responses API."""

import dataclasses
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from colibri_jax.api.chats.chat import Chat, Transcript
from colibri_jax.api.chats.json_values import convert
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.openai.requests import BOOKKEEPING, FOREIGN_CONSTRAINTS
from colibri_jax.serve.orders import OrderBuilder, TopCount
from colibri_jax.serve.responses.items import TOOL_SEARCH, Item, Reader, Toolbox, WireTool, flat_name
from colibri_jax.serve.responses.writer import Echo, ResponseWriter, response_of_item
from colibri_jax.text.arguments import Schema
from colibri_jax.text.tools import Json

ECHO_COPIES = 4  # Of what a response repeats of its request: kept, and in the events that are sent together.


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] = {}


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class InputCountRequest(Parameters, kw_only=True):
    harmless: ClassVar = (*BOOKKEEPING, "stream_options", "storage_routing", "max_tool_calls")
    neutral: ClassVar = {"background": (False,), "context_management": ([],)}
    essential: ClassVar = (*FOREIGN_CONSTRAINTS, "background", "conversation", "prompt", "response_format")

    input: str | list[dict[str, Any]] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: dict[str, Any] = {}  # noqa: RUF012
    text: dict[str, Any] = {}  # noqa: RUF012
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def answer(self, builder: OrderBuilder) -> Json:
        chat, _ = self._chat(builder, self._own_items(builder))
        return {"object": "response.input_tokens", "input_tokens": builder.count(chat)}

    def _own_items(self, builder: OrderBuilder) -> list[Json]:
        """With each reference replaced by the item of a stored response that it names."""
        if isinstance(self.input, str):
            return [{"type": "message", "role": "user", "content": self.input}]

        items = convert(self.input, list[Item], "input")
        names = dict.fromkeys(item.id or "" for item in items if item.kind == "item_reference")
        stored = builder.stored.outputs(dict.fromkeys(map(response_of_item, names)), builder.max_body_bytes)
        found = {each["id"]: each for each in stored}
        if (missing := next((name for name in names if name not in found), None)) is not None:
            raise ApiError(f"There is no stored item {missing!r:.80}.", "input", 404)
        # An item that is named again is there already.
        resolved = (
            found.pop(item.id, None) if item.kind == "item_reference" else given
            for given, item in zip(self.input, items, strict=True)
        )
        return [each for each in resolved if each is not None]

    def _chat(self, builder: OrderBuilder, own_items: list[Json]) -> tuple[Chat, Toolbox]:
        previous = self.previous_response_id
        earlier = builder.stored.conversation(previous, builder.max_body_bytes) if previous else []
        toolbox = Toolbox(builder.ignore_tool)
        toolbox.add(convert(self.tools, list[WireTool], "tools"))
        reader = Reader(toolbox, Transcript(builder.prompts), builder.ignore)
        if self.instructions:
            reader.transcript.add("system", self.instructions)
        for item in convert(earlier + own_items, list[Item], "input"):
            reader.item(item)
        allowed, must_call, is_one_call = self._choice()
        chat = Chat(
            builder.messages_of(reader.transcript),
            list(toolbox.tools.values()),
            allowed,
            must_call,
            is_parallel=self.parallel_tool_calls and not is_one_call,
            schema=self._schema(builder),
            variables=self.chat_template_kwargs,
            thinking=reader.effort or convert(self.reasoning, _Reasoning, "reasoning").effort,
            slides=self.truncation == "auto",
        )
        return chat, toolbox

    def _choice(self) -> tuple[list[str] | None, bool, bool]:
        """The tools that may be called, whether one must be, and whether no more than one."""
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else None, self.tool_choice == "required", False
        choice = convert(self.tool_choice, WireTool, "tool_choice")
        if choice.type != "allowed_tools":
            return _names(choice), True, True
        return [name for each in choice.tools for name in _names(each)], choice.mode == "required", False

    def _schema(self, builder: OrderBuilder) -> Schema | None:
        text = convert(self.text, _Text, "text")
        if text.verbosity not in (None, "medium"):
            builder.ignore("text.verbosity")
        if not text.format or text.format.type == "text":
            return None
        return text.format.schema if text.format.type == "json_schema" else {"type": "object"}


class ResponseRequest(InputCountRequest, kw_only=True):
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    top_logprobs: TopCount = 0
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, Any] = {}  # noqa: RUF012
    store: bool = True
    stream: bool = False

    def writer(self, builder: OrderBuilder) -> ResponseWriter:
        values = {key: getattr(self, key) for key in ("temperature", "top_p", "top_k", "seed")}
        options = builder.sampling(values | {"max_tokens": self.max_output_tokens})
        chat, toolbox = self._chat(builder, own_items := self._own_items(builder))
        is_scored = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        repeated = {key: getattr(self, key) for key in _REPEATED}
        repeated |= {"temperature": options.temperature, "top_p": options.top_p}
        repeated["text"] = {"format": {"type": "text"}} | self.text
        echo = Echo(
            keys={key: msgspec.Raw(msgspec.json.encode(value)) for key, value in repeated.items()},
            callees=toolbox.callees,
            previous_id=self.previous_response_id,
            input=msgspec.json.encode(own_items) if self.store else None,
            summarizes=bool(self.reasoning.get("summary")),
            seals="reasoning.encrypted_content" in self.include,
            is_scored=is_scored,
        )
        order = builder.chat("resp_", chat, options, top=self.top_logprobs)
        order = dataclasses.replace(order, prompt_bytes=ECHO_COPIES * sum(map(len, echo.keys.values())))
        order = builder.fit_memory(order, options, is_scored + self.top_logprobs)
        return ResponseWriter(order, builder, self.stream, echo)


_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"),
    *("store", "tool_choice", "tools", "top_logprobs", "truncation"),
)


def _names(choice: WireTool) -> list[str]:
    if choice.type == "namespace":
        return [flat_name(each.name or "", choice.name) for each in choice.tools]
    return [TOOL_SEARCH if choice.type == TOOL_SEARCH else flat_name(choice.name or choice.type, choice.namespace)]
