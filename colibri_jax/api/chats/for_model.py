"""From a `Chat` to its prompt, the grammar of its answer, and the parser for that."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from colibri_jax.api.chats.chat import Chat, FreeFormParser, Tool
from colibri_jax.api.runtime import Runtime
from colibri_jax.errors import RequestError
from colibri_jax.generation.grammars.lark import Form
from colibri_jax.generation.prompts import Framing
from colibri_jax.generation.sampling import Sampling
from colibri_jax.pictures.tokens import pictures_among
from colibri_jax.plan.footprint import most_tokenized
from colibri_jax.text import harmony
from colibri_jax.text.dialects import HARMONY, HERMES, Dialect
from colibri_jax.text.parsing import Kind, Parser
from colibri_jax.text.prompting.templates import KEEPING_REASONING, rewrites_rounds
from colibri_jax.text.prompting.thinking import EFFORTS, OFF, ON
from colibri_jax.text.reply import ReplyParser
from colibri_jax.text.stream import Start
from colibri_jax.text.tools import Json, listed_tools, tool_support, with_tools

MAX_TOOLS = 512
FRAME_BYTES_PER_TOKEN = 16  # Limits a chat's tools, calls and roles. Several times a token's usual length.
_ENDING_TOKENS = 8  # Enough to hold the marks of reasoning that end a prompt.


class ChatForModel:
    """One chat, in the terms of the loaded model."""

    def __init__(self, chat: Chat, runtime: Runtime, defaults: Mapping[str, Any], can_constrain: bool = False) -> None:
        """`defaults` are the sampling options that apply where the chat says nothing."""
        self._chat, self._runtime, self._can_constrain = chat, runtime, can_constrain and not chat.opening
        self._tokenizer = tokenizer = runtime.prompts.text_tokenizer
        self._check_tools()
        # Tools that may not be called are left out, unless that would change the prefix of a conversation under way.
        is_under_way = any("tool_calls" in message for message in chat.messages)
        self._has_tools = bool(chat.callable_tools or (chat.tools and is_under_way and self._can_constrain))
        shown = [tool.as_json() for tool in chat.tools if self._has_tools and not tool.is_deferred]
        self._check_size(shown)
        self.messages = with_tools(tokenizer, chat.messages, shown)
        variables = {**(KEEPING_REASONING if shown else {}), **chat.variables, "tools": listed_tools(tokenizer, shown)}
        self.framing = self._framing(variables, chat.thinking or _switch(chat.variables) or defaults.get("thinking"))
        self._dialect = self._tool_dialect() if self._has_tools else None

    def begins_thinking(self, prompt: list[int]) -> bool:
        thought, opening = self._tokenizer.thought, self._chat.opening.lstrip()
        if opening:
            return opening.startswith(thought.opening) and thought.closing not in opening
        return thought.is_opened_by(self._ending(prompt))

    def start(self, is_thinking: bool) -> Start:
        return Start(is_thinking, call_marks=self._dialect.marks if self._dialect else ())

    def special_marks(self) -> dict[str, int]:
        """The special tokens that the parser has to see."""
        dialect = self._dialect
        marks = (*self._tokenizer.thought, *((*dialect.texts, "</tool_call>") if dialect else ()))
        return self._tokenizer.specials_in(" ".join(harmony.MARKS if self._tokenizer.has_channels else marks))

    def parser(self, is_thinking: bool, hidden: Mapping[str, int]) -> Parser:
        chat, tools = self._chat, self._chat.callable_tools
        parser: Parser
        if self._tokenizer.has_channels:
            begun: Kind = "reasoning" if is_thinking else "text"
            parser = harmony.ChannelParser(bool(tools), begun if chat.opening else None)
        else:
            dialect, schemas = self._dialect if tools else None, {tool.name: tool.schema for tool in tools}
            parser = ReplyParser(
                dialect, schemas, is_thinking, hidden, self._tokenizer.thought, chat.must_call, chat.is_parallel
            )
        free_form = {tool.name for tool in tools if tool.is_free_form}
        return FreeFormParser(parser, free_form) if free_form else parser

    def form(self, prompt: list[int], is_thinking: bool) -> Form | None:
        """What the answer is constrained to, or None if it may be any text."""
        chat, tools = self._chat, self._chat.callable_tools
        strict = [tool.name for tool in tools if tool.is_strict]
        is_promised = chat.must_call or chat.schema is not None
        is_narrowed = self._has_tools and (len(tools) < len(chat.tools) or not chat.is_parallel or bool(strict))
        if is_promised and not self._can_constrain:
            raise RequestError(
                "A schema or a tool_choice is enforced from an answer's start to the model's end token. "
                "That rules out ignore_eos, a last message from the assistant, and a model without such a token."
            )
        if not (is_promised or is_narrowed):
            return None
        if not self._can_constrain:
            self._runtime.notices.ignore(
                "strict, allowed_tools and parallel_tool_calls", "this answer can have no grammar"
            )
            return None
        return Form(
            schema=None if chat.must_call else chat.schema,
            tools={tool.name: {"type": "object", **self._enforced_schema(tool)} for tool in tools},
            strict_tools=strict,
            dialect=self._dialect or (HARMONY if self._tokenizer.has_channels else HERMES),
            may_talk=not chat.must_call and chat.schema is None,
            is_parallel=chat.is_parallel,
            may_think=self._tokenizer.may_open_thought and self._tokenizer.thought.closing not in self._ending(prompt),
            is_thinking=is_thinking,
        )

    def _ending(self, prompt: list[int]) -> str:
        return self._tokenizer.spell(prompt[-_ENDING_TOKENS:])

    def _enforced_schema(self, tool: Tool) -> Mapping[str, Any]:
        return tool.schema if self._chat.must_call or tool.is_strict else {}

    def _check_tools(self) -> None:
        chat, names = self._chat, {tool.name for tool in self._chat.tools}
        if (count := sum(not tool.is_deferred for tool in chat.tools)) > MAX_TOOLS:
            raise RequestError(f"There are {count} tools; the limit is {MAX_TOOLS}.", "tools")
        if chat.must_call and not chat.callable_tools:
            named = next((name for name in chat.allowed or () if name not in names), None)
            if named is not None:
                raise RequestError(f"tool_choice names {named!r:.80}, which is not among the tools.", "tool_choice")
            raise RequestError(
                "tool_choice requires a call, but there are no tools that can be called here.", "tool_choice"
            )

    def _check_size(self, tools: list[Json]) -> None:
        chat, most = self._chat, FRAME_BYTES_PER_TOKEN * most_tokenized(self._runtime.prompts.context)
        frames = [tools, chat.variables, *(message | {"content": ""} for message in chat.messages)]
        if (size := len(msgspec.json.encode(frames))) > most:
            raise RequestError(f"The tools, calls and roles take {size} bytes; the limit is {most}.", "tools")

    def _framing(self, variables: Json, thinking: str | None) -> Framing:
        pictures = pictures_among(message["content"] for message in self._chat.messages)
        framing = Framing(variables, self._chat.opening, pictures=pictures)
        if thinking in (ON, OFF, "none", *EFFORTS):
            options = Sampling.parse({"thinking": thinking})
            self._runtime.warn_of_unmet(options)
            return dataclasses.replace(framing, thinking=options.thinking)
        if thinking and self._tokenizer.template_reads("reasoning_effort"):  # It may be the template's own word.
            return dataclasses.replace(framing, variables={"reasoning_effort": thinking, **variables}, thinking=ON)
        if thinking:
            self._runtime.notices.ignore(f"the effort {thinking}")
        return framing

    def _tool_dialect(self) -> Dialect:
        support = tool_support(self._tokenizer)
        if rewrites_rounds(self._tokenizer.template or ""):
            self._runtime.notices.warn(
                "This model's template writes an agent's last round anew when the user speaks again, so that round is "
                "computed twice. --stable-history avoids that."
            )
        if support.is_unknown:
            self._runtime.notices.warn(
                "This model's template has a format for tools that is not known here. The model is asked to write "
                "<tool_call> and JSON in its place, which it may do less reliably."
            )
        return support.dialect


def _switch(variables: Mapping[str, Any]) -> str | None:
    """Clients give Qwen's variable to every model."""
    return (ON if value else OFF) if isinstance(value := variables.get("enable_thinking"), bool) else None
