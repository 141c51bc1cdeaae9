"""The requests of Ollama's API."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from colibri_jax.api.chats.chat import Chat, Transcript, call_json, continued
from colibri_jax.api.chats.json_values import convert
from colibri_jax.api.chats.messages import WireTool, tools_of
from colibri_jax.generation.answer import Extras
from colibri_jax.generation.sampling import Sampling
from colibri_jax.pictures.tokens import illustrated
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.llama_cpp.sampling import SamplingOptions
from colibri_jax.serve.ollama.responses import ChatWriter, GenerateWriter, idle_response
from colibri_jax.serve.orders import Order, OrderBuilder, TopCount
from colibri_jax.text.arguments import Schema
from colibri_jax.text.prompting.thinking import OFF, ON
from colibri_jax.text.tools import Json

_PROMPT_AS_IT_IS = "{{.Prompt}}"  # The Go template that editors send for a raw prompt, without its spaces.


class _Options(SamplingOptions, kw_only=True):
    num_predict: int = 0  # Ollama takes any number below 1 as no limit.


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Called
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None


class _Generation(Parameters, kw_only=True):
    harmless: ClassVar = ("keep_alive",)

    options: dict[str, Any] = {}  # noqa: RUF012
    format: Literal["", "json"] | dict[str, Any] = ""
    system: str = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    stream: bool = True

    def _sampling(self, builder: OrderBuilder) -> Sampling:
        # Ollama reads every number as a float, so its clients may write 20.0.
        given = {key: _whole_if_it_is(value) for key, value in self.options.items() if value is not None}
        for key in given.keys() - set(_Options.__struct_fields__):
            builder.ignore(f"the option {key}", "the server's --context sets that" if key == "num_ctx" else "")
        options = convert(given, _Options, "options")
        return builder.sampling(options.values | {"max_tokens": options.num_predict or None})

    def _chat(self, builder: OrderBuilder, transcript: Transcript, tools: list[WireTool]) -> Chat:
        messages, opening = continued(builder.messages_of(transcript), builder.prompts.text_tokenizer.thought)
        thinking = (ON if self.think else OFF) if isinstance(self.think, bool) else self.think
        return Chat(
            messages, tools_of(tools, builder.ignore_tool), schema=self._schema, opening=opening, thinking=thinking
        )

    def _fitted(self, builder: OrderBuilder, order: Order, options: Sampling) -> Order:
        return builder.fit_memory(order, options, self.logprobs and 1 + self.top_logprobs)

    @property
    def _schema(self) -> Schema | None:
        return self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None


class ChatRequest(_Generation, kw_only=True):
    messages: list[_Message] = []  # noqa: RUF012
    tools: list[WireTool] = []  # noqa: RUF012

    def writer(self, builder: OrderBuilder) -> ChatWriter | Json:
        if not self.messages:
            return idle_response(self.model or builder.name) | {"message": {"role": "assistant", "content": ""}}
        options, chat = self._sampling(builder), self._chat(builder, self._transcript(builder), self.tools)
        order = self._fitted(builder, builder.chat("ollama-", chat, options, top=self.top_logprobs), options)
        return ChatWriter(order, builder, self.model, self.stream, self.logprobs)

    def _transcript(self, builder: OrderBuilder) -> Transcript:
        transcript, waiting = Transcript(builder.prompts), list[Json]()  # The calls that have had no result.
        if self.system and self.messages[0].role != "system":
            transcript.add("system", self.system)
        for message in self.messages:
            if (role := message.role.lower()) not in ("system", "developer", "user", "assistant", "tool"):
                raise ApiError(f"The role {role!r:.80} is none of system, user, assistant and tool.", "messages")
            calls = [
                call_json(
                    call.id or f"{len(transcript):06}{index:03}", call.function.name, call.function.arguments or {}
                )
                for index, call in enumerate(message.tool_calls or ())
            ]
            call_id, waiting = message.tool_call_id, list(calls) or waiting
            if named := [call for call in waiting if call["function"]["name"] == message.tool_name and not call_id]:
                waiting.remove(named[0])
                call_id = named[0]["id"]
            transcript.add(
                role, _with_images(transcript, message.content, message.images), message.thinking, calls, call_id
            )
        return transcript


class GenerateRequest(_Generation, kw_only=True):
    essential: ClassVar = ("width", "height", "steps")

    prompt: str = ""
    suffix: str = ""
    template: str = ""
    raw: bool = False
    context: list[int] = []  # noqa: RUF012
    images: list[Any] = []  # noqa: RUF012

    @property
    def needs_template(self) -> bool:
        return not (self.raw or self.suffix or self.template)

    def writer(self, builder: OrderBuilder) -> GenerateWriter | Json:
        if not (self.prompt or self.suffix):
            return idle_response(self.model or builder.name) | {"response": ""}
        if self.template and "".join(self.template.split()) != _PROMPT_AS_IT_IS:
            raise ApiError(
                "A Go template cannot be run here. Send the prompt with raw, or use --chat-template.", "template"
            )
        options = self._sampling(builder)
        is_chat = self.needs_template and bool(builder.prompts.text_tokenizer.template)
        order = self._chat_order(builder, options) if is_chat else self._raw_order(builder, options)
        return GenerateWriter(
            self._fitted(builder, order, options), builder, self.model, self.stream, self.logprobs, is_chat
        )

    def _chat_order(self, builder: OrderBuilder, options: Sampling) -> Order:
        transcript = Transcript(builder.prompts)
        if self.system and not self.context:  # A context has it already.
            transcript.add("system", self.system)
        transcript.add("user", _with_images(transcript, self.prompt, self.images))
        chat = self._chat(builder, transcript, [])
        return builder.chat("ollama-", chat, options, top=self.top_logprobs, earlier=self.context)

    def _raw_order(self, builder: OrderBuilder, options: Sampling) -> Order:
        if self.images:
            raise ApiError("Content of the type image is not supported in a prompt without the template.", "images")
        if self.system or self.context:
            builder.ignore("system and context", "the prompt is used without a template")
        prompt = builder.infill_prompt(self.prompt, self.suffix) if self.suffix else self.prompt
        extras = builder.infill_extras(self.top_logprobs) if self.suffix else Extras(self.top_logprobs)
        return builder.completion([prompt], options, 1, extras, self._schema)


def _whole_if_it_is(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_images(transcript: Transcript, text: str | None, images: list[Any] | None) -> str:
    """Pictures go before the text, and notes of those that are left out after it."""
    parts = [transcript.picture("image", each) for each in images or ()]
    notes = dict.fromkeys(part for part in parts if isinstance(part, str))
    return illustrated([*(part for part in parts if not isinstance(part, str)), *filter(None, [text]), *notes])
