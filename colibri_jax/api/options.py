"""The options of `Model.generate`: those of sampling, and those that shape the prompt and the answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from colibri_jax.api.chats.chat import Chat, Tool
from colibri_jax.api.chats.json_values import convert, parse_json
from colibri_jax.api.chats.messages import Call, Choice, Function, WireTool, choice_of
from colibri_jax.errors import PromptError, SettingsError
from colibri_jax.generation.answer import MAX_TOP
from colibri_jax.generation.sampling import Sampling
from colibri_jax.pictures.picture import Picture, pictures_of
from colibri_jax.settings.fields import setting, switch, whole
from colibri_jax.text.template_data import with_plain_calls
from colibri_jax.text.tokenizer import check_chat
from colibri_jax.text.tools import Json

_CHOICES = "auto", "none", "required"


def _json(value: Any) -> Any:
    """A copy as the server would have received it, within the same limits."""
    try:
        return parse_json(json.dumps(value, allow_nan=False), "It")
    except PromptError as error:
        raise SettingsError(str(error)) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise SettingsError(f"Give dictionaries, lists, texts and numbers, as in JSON. {error!s:.200}.") from None


def _object(value: Any) -> Json:
    if not isinstance(value, Mapping):
        raise SettingsError(f"Give a dictionary, not a {type(value).__name__}.")
    return _json(dict(value))


def _tools(value: Any) -> tuple[Tool, ...]:
    if not isinstance(value, list | tuple):
        raise SettingsError("Give a list. Put a single tool in brackets.")
    return tuple(_tool(each, f"tools[{index}]") for index, each in enumerate(_json(value)))


def _tool(value: Any, where: str) -> Tool:
    """In OpenAI's shape, or the function alone."""
    if isinstance(value, dict) and "name" in value:
        if unknown := value.keys() - {"type", *Function.__struct_fields__}:
            raise SettingsError(f"A tool has a name, a description, parameters and strict, but no {min(unknown):.80}.")
        return convert(value, Function, where).as_tool()
    if (tool := convert(value, WireTool, where).as_tool()) is None:
        raise SettingsError(f"A tool of the type {value['type']:.80} can be run only by its provider.")
    return tool


def _choice(value: Any) -> Choice:
    """One of three words, a tool's name, or OpenAI's shape."""
    if isinstance(value, str):
        return choice_of(value if value in _CHOICES else Function(value))
    return choice_of(convert(_json(value), WireTool, "tool_choice"))


@dataclass(frozen=True)
class Options(Sampling):
    top_logprobs: int = setting(0, whole(0, MAX_TOP), "How many of the likeliest tokens to keep at each place.")
    schema: Json | None = setting(None, _object, "A JSON schema that the answer is held to.")
    tools: tuple[Tool, ...] | None = setting(None, _tools, "The functions that the answer may call.")
    tool_choice: Choice | None = setting(None, _choice, "auto, none, required, or the name of a tool.")
    parallel_tool_calls: bool = setting(True, switch, "Whether an answer may make several calls.")
    chat_template_kwargs: Json | None = setting(None, _object, "Variables for the chat template.")
    images: list[Picture] | None = setting(None, pictures_of, "Pictures that go before the user's last message.")

    @property
    def needs_template(self) -> bool:
        return bool(self.tools or self.chat_template_kwargs or (self.tool_choice and self.tool_choice.must_call))

    @property
    def shapes_chat(self) -> bool:
        """Otherwise the messages go to the template as they are."""
        return self.needs_template or self.schema is not None or self.tools is not None

    def chat(self, messages: Sequence[Any]) -> Chat:
        choice = self.tool_choice or choice_of("auto")
        return Chat(
            _for_templates(messages),
            self.tools or (),
            choice.allowed,
            choice.must_call,
            is_parallel=self.parallel_tool_calls and not choice.is_one_call,
            schema=self.schema,
            variables=self.chat_template_kwargs or {},
            thinking=self.thinking,
        )


def _for_templates(messages: Sequence[Any]) -> list[Json]:
    """As OpenAI's clients keep them, a message with calls has no content, and the arguments are text."""
    given = [_without_nulls(each) if isinstance(each, Mapping) else each for each in messages]
    check_chat(given)
    plain = list(map(dict, with_plain_calls(given)))
    for index, message in enumerate(plain):
        if calls := convert(message.pop("tool_calls", []), list[Call], f"messages[{index}].tool_calls"):
            message["tool_calls"] = [call.as_json() for call in calls]
    return plain


def _without_nulls(message: Mapping[str, Any]) -> Json:
    kept = {key: value for key, value in message.items() if value is not None}
    return {"content": ""} | kept if kept.get("tool_calls") else kept
