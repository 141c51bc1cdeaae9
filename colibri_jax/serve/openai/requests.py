"""The requests of OpenAI's chat and completions APIs."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from colibri_jax.api.chats.chat import Chat, continued
from colibri_jax.api.chats.json_values import convert
from colibri_jax.api.chats.messages import Function, Message, WireTool, choice_of, tools_of, transcript_of
from colibri_jax.generation.answer import Extras
from colibri_jax.generation.sampling import MAX_STOPS, Sampling
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.openai.responses import ChatWriter, TextWriter
from colibri_jax.serve.orders import MAX_ANSWERS, OrderBuilder, TopCount
from colibri_jax.text.arguments import Schema
from colibri_jax.text.prompting.thinking import OFF, ON
from colibri_jax.text.tools import Json

# What the provider's bookkeeping takes. None of it can change an answer.
BOOKKEEPING = (
    *("user", "metadata", "service_tier", "safety_identifier", "client_metadata"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# Other servers' ways to constrain an answer, or to choose other weights.
FOREIGN_CONSTRAINTS = ("grammar", "guided_choice", "guided_grammar", "guided_regex", "structured_outputs", "lora")


class _JsonSchema(Struct):
    schema: dict[str, Any] = {}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema: dict[str, Any] | None = None  # As llama.cpp's clients give it.


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Reasoning(Struct):
    """OpenRouter's `reasoning`, and the `thinking` of DeepSeek, GLM and Kimi."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None
    budget_tokens: int | None = None

    @property
    def budget(self) -> int | None:
        """A negative one is no limit."""
        return next((each for each in (self.max_tokens, self.budget_tokens) if each is not None and each >= 0), None)

    @property
    def thinking(self) -> str | None:
        if self.enabled is False or self.type == "disabled":
            return OFF
        return self.effort or (ON if self.enabled or self.type else None)


class _Sampled(Parameters, kw_only=True):
    harmless: ClassVar = (*BOOKKEEPING, "store", "prediction", "cache_prompt")
    neutral: ClassVar = {
        "best_of": (1,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "typical_p": (1,),
        "mirostat": (0,),
    }
    essential: ClassVar[tuple[str, ...]] = (*FOREIGN_CONSTRAINTS, "modalities", "audio", "guided_json", "json_schema")

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # The same, as llama.cpp's clients call it.
    repetition_window: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []  # noqa: RUF012
    model_sampling: bool | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_ANSWERS)] = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None

    @property
    def values(self) -> Json:
        names = [field.name for field in dataclasses.fields(Sampling) if field.name != "thinking"]
        values = {name: getattr(self, name) for name in names}
        return values | ({"repetition_penalty": self.repeat_penalty} if self.repetition_penalty is None else {})

    @property
    def sends_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class ChatRequest(_Sampled, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[WireTool] = []  # noqa: RUF012
    tool_choice: Literal["none", "auto", "required", "any"] | WireTool = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = []  # noqa: RUF012 (These two are the older form of tools and tool_choice.)
    function_call: Literal["none", "auto"] | Function | None = None
    response_format: _Format | None = None
    reasoning_effort: str | None = None
    reasoning: bool | str | _Reasoning | None = None  # These four are other servers' spellings.
    thinking: bool | str | _Reasoning | None = None
    think: bool | str | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"  # As in the Responses API.
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def writer(self, builder: OrderBuilder) -> ChatWriter:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        options, chat = builder.sampling(self.values | {"max_tokens": most}), self._chat(builder)
        order = builder.chat("chatcmpl-", chat, options, self.n, self.top_logprobs)
        order = builder.fit_memory(order, options, self.logprobs + self.top_logprobs)
        custom = {tool.name for tool in chat.tools if tool.is_free_form}
        return ChatWriter(order, builder, self.stream, self.sends_usage, self.logprobs, custom, self._uses_functions)

    @property
    def _uses_functions(self) -> bool:
        return bool(self.functions and not self.tools)

    def _chat(self, builder: OrderBuilder) -> Chat:
        messages, opening = builder.messages_of(transcript_of(self.messages, builder.prompts)), ""
        if self.continue_final_message or self.messages[-1].prefix:
            messages, opening = continued(messages, builder.prompts.text_tokenizer.thought)
        allowed, must_call, is_one_call = choice_of(self.function_call or self.tool_choice)
        reasoning = self._reasoning()
        return Chat(
            messages,
            tools_of(self.tools, builder.ignore_tool) or [function.as_tool() for function in self.functions],
            allowed,
            must_call,
            is_parallel=self.parallel_tool_calls and not (is_one_call or self._uses_functions),
            schema=self._schema(),
            opening=opening,
            variables=self.chat_template_kwargs
            | ({} if opening or self.add_generation_prompt else {"add_generation_prompt": False}),
            thinking=reasoning.thinking,
            thought_budget=reasoning.budget,
            end_ids=frozenset(self.stop_token_ids),
            slides=self.truncation == "auto",
        )

    def _reasoning(self) -> _Reasoning:
        spellings = self.reasoning, self.thinking, self.enable_thinking, self.think
        given = next((each for each in spellings if each is not None), _Reasoning())
        if not isinstance(given, _Reasoning):
            given = _Reasoning(effort=given) if isinstance(given, str) else _Reasoning(enabled=given)
        return msgspec.structs.replace(given, effort=self.reasoning_effort or given.effort)

    def _schema(self) -> Schema | None:
        if not (wanted := self.response_format) or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return wanted.schema or {"type": "object"}
        if (schema := wanted.json_schema.schema if wanted.json_schema else wanted.schema) is None:
            raise ApiError("A response_format of the type json_schema needs a json_schema.", "response_format")
        return schema


class TextRequest(_Sampled, kw_only=True):
    essential: ClassVar = (*_Sampled.essential, "response_format")
    neutral: ClassVar = {**_Sampled.neutral, "response_format": ({"type": "text"},)}

    prompt: str | list[Any]
    suffix: str = ""
    echo: bool = False
    logprobs: TopCount | None = None

    def writer(self, builder: OrderBuilder) -> TextWriter:
        options, is_scored = builder.sampling(self.values, max_tokens=16), self.logprobs is not None
        prompts, extras = self._prompts(), Extras(self.logprobs or 0, self.echo and is_scored)
        if self.suffix:
            if self.echo or not all(isinstance(prompt, str) for prompt in prompts):
                raise ApiError("A suffix needs a prompt that is a text, and no echo.", "suffix")
            prompts = [builder.infill_prompt(prompt, self.suffix) for prompt in prompts[: MAX_ANSWERS + 1]]
            extras = builder.infill_extras(extras.top)
        extras = dataclasses.replace(extras, end_ids=extras.end_ids.union(self.stop_token_ids))
        order = builder.completion(prompts, options, self.n, extras)
        order = builder.fit_memory(order, options, is_scored + (self.logprobs or 0), self.echo)
        return TextWriter(order, builder, self.stream, self.sends_usage, is_scored, self.echo)

    def _prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not any(isinstance(each, str | list) for each in self.prompt[:1]):
            return [convert(self.prompt, str | list[int], "prompt")]  # type: ignore[arg-type]
        return convert(self.prompt, list[str | list[int]], "prompt")
