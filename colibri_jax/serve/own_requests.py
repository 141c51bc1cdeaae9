"""The requests that the chat APIs lack: tokenizing, and deciding among choices."""

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, cast

from msgspec import Meta

from colibri_jax.api.chats.chat import Chat
from colibri_jax.api.chats.messages import Message, transcript_of
from colibri_jax.api.deciding import choose
from colibri_jax.generation.jobs import Submission
from colibri_jax.pictures.tokens import FIRST_ID
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import OrderBuilder
from colibri_jax.text.tools import Json

_Messages = Annotated[list[Message], Meta(min_length=1)]


class TokenizeRequest(Parameters, kw_only=True):
    needs: ClassVar = None

    prompt: str | None = None
    content: str | None = None  # The same, as llama.cpp's clients call it.
    messages: _Messages | None = None
    add_special_tokens: bool = True
    add_special: bool = True  # Likewise.

    def answer(self, builder: OrderBuilder) -> Json:
        _require_one(prompt=self.prompt, content=self.content, messages=self.messages)
        if self.messages:
            builder.runtime.require("generate")
            tokens = builder.tokenize(Chat(builder.messages_of(transcript_of(self.messages, builder.prompts))))
        else:
            text = self.prompt or self.content
            tokens = (
                builder.tokenize(text, is_within=not (self.add_special_tokens and self.add_special)) if text else []
            )
        tokens = [token if token < FIRST_ID else builder.prompts.tower.stand_in for token in tokens]
        return {"tokens": tokens, "count": len(tokens), "max_model_len": builder.prompts.context}


class DetokenizeRequest(Parameters, kw_only=True):
    needs: ClassVar = None

    tokens: list[int]

    def answer(self, builder: OrderBuilder) -> Json:
        if len(self.tokens) > builder.most_tokenized:
            raise ApiError(f"That is over {builder.most_tokenized} tokens, the limit. Split it.", "tokens")
        text = builder.prompts.text_tokenizer.spell(builder.prompts.token_ids(self.tokens) if self.tokens else [])
        return {"prompt": text, "content": text}


def tokenizer_info(builder: OrderBuilder) -> Json:
    """As lm-eval reads it."""
    tokenizer = builder.prompts.text_tokenizer
    named = {"bos_token": None, "eos_token": None, "pad_token": None, **tokenizer.named_tokens}
    if named["eos_token"] is None and tokenizer.stop_ids:
        named["eos_token"] = tokenizer.spell([min(tokenizer.stop_ids)])
    return named | {"chat_template": tokenizer.template, "model_max_length": builder.prompts.context}


class DecisionRequest(Parameters, kw_only=True):
    needs: ClassVar = "decide"
    is_closed: ClassVar = True

    choices: list[str]
    prompt: str | list[int] | None = None
    messages: _Messages | None = None
    raw: bool = False
    truncate: bool = False

    @property
    def needs_template(self) -> bool:
        return not self.raw and not isinstance(self.prompt, list)

    def jobs(self, builder: OrderBuilder) -> tuple[Sequence[Submission], Callable[[], Json]]:
        """What has to run, and what then gives the decision."""
        _require_one(prompt=self.prompt, messages=self.messages)
        prompt = (
            builder.messages_of(transcript_of(self.messages, builder.prompts)) if self.messages else self.prompt or ""
        )
        dropped = 0

        def tokenize(room: int) -> list[int]:
            nonlocal dropped
            if self.messages and not self.raw:
                tokens, dropped = builder.fitted(Chat(cast(list[Json], prompt)), room)
            else:
                tokens, dropped = builder.prompts.for_answer(prompt, self.raw, room)
            return tokens

        jobs, decision = choose(builder.runtime, prompt, self.choices, self.truncate, tokenize)
        return jobs, lambda: decision().to_json() | {"dropped_messages": dropped}


def _require_one(**given: object) -> None:
    if sum(value is not None for value in given.values()) != 1:
        raise ApiError(f"Give exactly one of {', '.join(given)}.")
