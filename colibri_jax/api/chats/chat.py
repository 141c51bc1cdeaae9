"""A conversation and its tools, as every API's request is translated to."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Self

from msgspec import Meta

from colibri_jax.api.chats.json_values import parse_json
from colibri_jax.errors import RequestError
from colibri_jax.generation.prompts import Prompts
from colibri_jax.pictures.picture import Picture, PictureError, from_inline, require_count
from colibri_jax.text.arguments import Schema
from colibri_jax.text.parsing import Parser, Part
from colibri_jax.text.tools import Json

ToolName = Annotated[str, Meta(pattern=r'^[^"\\\x00-\x1f]{1,256}\Z')]

INPUT = "input"  # The one argument of a free-form tool.
# Claude Code opens its system prompt with this line. It differs between requests, so it would void the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:(?:[ \t]*[\w.-]++=[^;\s]*+;?)++|[^\n]*)\s*")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str  # As the model knows it.
    description: str | None = None
    parameters: Schema | None = None
    is_strict: bool = False
    is_free_form: bool = False  # Its client wants one text, and not JSON.
    is_deferred: bool = False  # It is not listed at the top. A later message shows it, which keeps the prefix.

    @classmethod
    def free_form(cls, name: str, description: str | None, grammar: str = "") -> Self:
        """Open models know functions only, so it becomes a function of one text."""
        about = "The tool's whole input, as plain text." + (
            f" It must follow this grammar:\n{grammar}" if grammar else ""
        )
        properties = {INPUT: {"type": "string", "description": about}}
        return cls(
            name, description, {"type": "object", "properties": properties, "required": [INPUT]}, is_free_form=True
        )

    @property
    def schema(self) -> Schema:
        return self.parameters or _NO_ARGUMENTS

    def as_json(self) -> Json:
        """Some templates fail on a tool that lacks a description or parameters."""
        function = {"name": self.name, "description": self.description or "", "parameters": self.schema}
        return {"type": "function", "function": function | ({"strict": True} if self.is_strict else {})}

    def announcement(self) -> str:
        return f"This tool can now be called: {json.dumps(self.as_json()['function'], ensure_ascii=False)}"


@dataclass(frozen=True)
class Chat:
    """Messages are as chat templates take them."""

    messages: Sequence[Json]
    tools: Sequence[Tool] = ()
    allowed: Collection[str] | None = None  # The tools that the answer may call, if not all.
    must_call: bool = False
    is_parallel: bool = True
    schema: Schema | None = None
    opening: str = ""  # The answer goes on from this text.
    variables: Mapping[str, Any] = field(default_factory=dict)
    thinking: str | None = None  # On, off or an effort, in any API's words.
    thought_budget: int | None = None  # In tokens.
    end_ids: frozenset[int] = frozenset()  # Tokens that end the answer, besides the model's own.
    slides: bool = False  # Whether it may lose its oldest turns, even if the server's `overflow` says not.

    @cached_property
    def callable_tools(self) -> list[Tool]:
        allowed = None if self.allowed is None else set(self.allowed)
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]


class Transcript:
    """Collects a request's messages.

    What the model cannot read is refused in the question that is to be answered. Anywhere else, as in a tool's result,
    a note takes its place: a client sends its whole history again each time, so a refusal would end the conversation.
    """

    def __init__(self, prompts: Prompts) -> None:
        self._prompts, self._picture_count = prompts, 0
        self._messages: list[Json] = []
        self._refusals: dict[int, PictureError] = {}  # Of a picture that the message at each index has lost.
        self._unread: dict[int, str] = {}  # A kind of content that the message at each index has lost.

    def __len__(self) -> int:
        return len(self._messages)

    @property
    def last(self) -> Json:
        return self._messages[-1] if self._messages else {}

    @property
    def unread_kinds(self) -> set[str]:
        return set(self._unread.values())

    def unread(self, kind: str) -> str:
        """The note for a part of the next message."""
        self._unread[len(self._messages)] = kind
        cause = "you cannot read it" if self._sees else "you can read text only"
        return f"[Content of the type {kind:.40} is left out here, because {cause}.]"

    def picture(self, kind: str, data: object) -> Picture | str:
        """For a part of the next message, from a data URL or base64. A note if the model cannot have it."""
        if not self._sees:
            return self.unread(kind)
        self._picture_count += 1
        require_count(self._picture_count)
        name = f"Picture {self._picture_count}"
        try:
            if not isinstance(data, str):
                raise PictureError(f"{name} has no data, and this server keeps no files. Send it as base64.")
            picture = from_inline(data, name)
            if self._prompts.finder and picture.digest in self._prompts.finder.damaged_digests:
                raise PictureError(f"{name} is damaged.")
            return picture
        except PictureError as error:
            self._refusals[len(self._messages)] = error
            return f"[A picture is left out here. {error}]"

    @property
    def _sees(self) -> bool:
        return self._prompts.reads_pictures

    def add(
        self,
        role: str,
        content: str,
        reasoning: str | None = None,
        calls: Sequence[Json] = (),
        call_id: str | None = None,
        name: str | None = None,
    ) -> None:
        optional = {"name": name, "tool_call_id": call_id, "reasoning_content": reasoning, "tool_calls": list(calls)}
        is_system = role in ("system", "developer")
        message = (
            {"role": "system", "content": without_billing_header(content)}
            if is_system
            else {"role": role, "content": content}
        )
        self._messages.append(message | {key: value for key, value in optional.items() if value})

    def finished(self) -> list[Json]:
        spoken = [(index, each["role"]) for index, each in enumerate(self._messages) if each["role"] != "system"]
        roles = [role for _, role in spoken[-2:]]
        if roles[-1:] == ["user"] and "tool" not in roles:
            if refusal := self._refusals.get(spoken[-1][0]):
                raise RequestError(str(refusal), "messages")
            if kind := self._unread.get(spoken[-1][0]):
                reads = "text and pictures." if self._sees else f"text. {self._prompts.why_no_pictures}".rstrip()
                raise RequestError(
                    f"Content of the type {kind:.80} is not supported. This model reads {reads}", "messages"
                )
        return self._messages


def without_billing_header(system: str) -> str:
    """Any other text is returned as the same object, so that an `Illustrated` one keeps its pictures."""
    return _BILLING_HEADER.sub("", system) if _BILLING_HEADER.match(system) else system


def call_json(call_id: str, name: str, arguments: str | Json) -> Json:
    """Templates take an object. Arguments that the model garbled stay text, so that the conversation can go on."""
    parsed = parsed_arguments(arguments) if isinstance(arguments, str) else arguments
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments if parsed is None else parsed},
    }


def new_call_id() -> str:
    """Nine letters or digits, which even Mistral's templates take."""
    return secrets.token_hex(5)[:9]


def parsed_arguments(text: str) -> Json | None:
    try:
        value = parse_json(text or "{}")
    except RequestError:
        return None
    return value if isinstance(value, dict) else None


def continued(messages: list[Json], marks: tuple[str, str]) -> tuple[list[Json], str]:
    """Take a last message from the assistant away, to open the answer with. Its reasoning goes between `marks`."""
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        return messages, ""
    content, reasoning = messages[-1]["content"], messages[-1].get("reasoning_content")
    if not reasoning:
        return messages[:-1], content
    return messages[:-1], f"{marks[0]}\n{reasoning}" + (f"\n{marks[1]}\n\n{content}" if content else "")


class FreeFormParser(Parser):
    """Gives the text itself as the `arguments` of a free-form tool, once its call is whole."""

    def __init__(self, parser: Parser, names: Collection[str]) -> None:
        self._parser, self._names = parser, names
        self._held: list[str] | None = None

    def push(self, text: str, is_final: bool = False, is_cut: bool = False) -> list[Part]:
        parts: list[Part] = []
        for part in self._parser.push(text, is_final, is_cut):
            if part.kind == "arguments" and self._held is not None:
                self._held.append(part.text)
                continue
            parts += [*self._release(), part]
            if part.kind == "call" and part.text in self._names:
                self._held = []
        return parts + self._release() if is_final else parts

    def _release(self) -> list[Part]:
        written, self._held = "".join(self._held or ()), None
        # One that was cut short lacks its end.
        arguments = parsed_arguments(written) or parsed_arguments(written.rstrip("\\") + '"}') or {}
        text = arguments.get(INPUT, next(iter(arguments.values())) if len(arguments) == 1 else written)
        return [Part("arguments", text if isinstance(text, str) else written)] if written else []
