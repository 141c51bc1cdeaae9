"""What a request asks of the model, whichever API it came by, and the jobs that this takes."""

import dataclasses
import functools
import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from colibri_jax.api.chats.answers import chat_answers, reseeded
from colibri_jax.api.chats.chat import Chat, Transcript
from colibri_jax.api.chats.for_model import ChatForModel
from colibri_jax.api.runtime import Runtime
from colibri_jax.generation.answer import MAX_TOP, Answer, Extras
from colibri_jax.generation.encoders.inputs import fit
from colibri_jax.generation.grammars.grammar import Matcher
from colibri_jax.generation.sampling import Sampling
from colibri_jax.generation.window import TooLongError
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.footprint import LOGPROB_BYTES, MAX_ANSWERS, TOKEN_BYTES, most_tokenized, response_bytes
from colibri_jax.serve.catalog import Catalog
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.responses.stored import StoredResponses
from colibri_jax.text.arguments import Schema
from colibri_jax.text.parsing import Parser
from colibri_jax.text.prompting.infill import Infill, SourceFile
from colibri_jax.text.stream import Start
from colibri_jax.text.tools import Json

ECHO_COPIES = 2  # Of a prompt that is echoed: as text, and in the body.

TopCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP)]


@dataclass(frozen=True)
class Order:
    """The jobs that answer one request: an `Answer` for each choice."""

    id: str
    answers: list[Answer]
    parsers: Sequence[Parser | None]  # For each answer. A raw completion has none.
    dropped_messages: int = 0
    matcher: Matcher | None = None  # The first answer's; the others have copies. It is to be checked before they start.
    token_bytes: int = TOKEN_BYTES  # What the response takes for each token.
    prompt_bytes: int = 0  # What it takes for echoing and scoring the prompts.
    is_open_ended: bool = False  # Whether the answers were given no length.

    @property
    def answer_bytes(self) -> int:
        """The most memory that the answers may take, asked before they start."""
        return self.token_bytes * sum(answer.room for answer in self.answers)

    @property
    def response_bytes(self) -> int:
        return self.prompt_bytes + self.answer_bytes


class OrderBuilder:
    """Validates and tokenizes the requests to one model, and builds their `Order`s.

    `defaults` are the sampling options that apply where a request gives none.
    """

    def __init__(self, catalog: Catalog, runtime: Runtime, defaults: Mapping[str, Any], max_body_bytes: int) -> None:
        self.catalog, self.name, self.runtime, self.prompts = catalog, catalog.name, runtime, runtime.prompts
        self.most_tokenized, self.max_body_bytes = most_tokenized(self.prompts.context), max_body_bytes
        self.stored, self.ignore = StoredResponses(), runtime.notices.ignore
        self._defaults = {**defaults, "thinking": Sampling.parse(defaults).thinking}
        self._constraints = runtime.constraints
        if "generate" in runtime.abilities:
            self._constraints.prepare()

    def close(self) -> None:
        """End the workers, and so what they are doing."""
        self._constraints.close()
        if self.prompts.tokenizer:
            self.prompts.tokenizer.close()

    def ignore_tool(self, kind: str) -> None:
        self.ignore(f"tools of the type {kind}", "only their provider can run them")

    def messages_of(self, transcript: Transcript) -> list[Json]:
        if not (messages := transcript.finished()):
            raise ApiError("The request has no message to answer.")
        for kind in transcript.unread_kinds:
            self.ignore(f"content of the type {kind}", "the model cannot read it, and is told what was left out")
        return messages

    def sampling(self, values: Mapping[str, Any], **fallbacks: Any) -> Sampling:
        """Clients of other servers say -1 for no top_k or no max_tokens, and an empty text for no stop."""
        given = {name: value for name, value in values.items() if value is not None}
        if "seed" in given:  # The API allows negative seeds.
            given["seed"] %= 1 << 64
        if given.get("top_k", 0) < 0:
            given["top_k"] = 0
        if stop := given.pop("stop", None):
            given["stop"] = stop if isinstance(stop, str) else list(filter(None, stop))
        most = given.pop("max_tokens") if given.get("max_tokens", 1) <= 0 else None
        fallbacks = {"temperature": 1.0, **(fallbacks if most is None else {})}
        options = Sampling.parse(self._defaults | given, self.prompts.recommended_sampling, fallbacks)
        self.runtime.warn_of_unmet(dataclasses.replace(options, thinking=None))  # A chat has its own.
        return dataclasses.replace(options, max_tokens=0) if most == 0 else options  # That computes the prompt alone.

    def tokenize(self, prompt: Chat | str, is_within: bool = False) -> list[int]:
        """Tokenize a prompt that need not fit the context. With `is_within` it continues a text, and gets no BOS."""
        wide = dataclasses.replace(self.prompts, context=self.most_tokenized)
        try:
            if isinstance(prompt, Chat):
                chat = ChatForModel(prompt, self.runtime, self._defaults, can_constrain=self._constraints.are_possible)
                return wide.encode_chat(chat.messages, chat.framing)
            if not is_within and isinstance(self.runtime.store.outline.config, EncoderConfig):
                return list(fit(wide, [prompt], False, "The text").text.tokens)
            return wide.continuation(prompt) if is_within else wide.tokenize(prompt, raw=True)
        except TooLongError:
            raise ApiError(f"That is over {wide.context} tokens, the limit. Split it.") from None

    def count(self, chat: Chat) -> int:
        """Texts that come near the limit of `tokenize` are counted in slices, each of which may add a token or two."""
        count = sum(self.prompts.count(message["content"]) for message in chat.messages)
        if 2 * count <= self.most_tokenized:
            return len(self.tokenize(chat))
        frames = [message | {"content": ""} for message in chat.messages]
        return count + len(self.tokenize(dataclasses.replace(chat, messages=frames)))

    def fitted(self, chat: Chat, room: int | None) -> tuple[list[int], int]:
        """The chat's tokens, leaving `room` for the answer, and how many messages were dropped to fit."""
        own = ChatForModel(chat, self.runtime, self._defaults)
        tokens, kept = self.prompts.chat(own.messages, room, own.framing)
        return tokens, len(own.messages) - len(kept)

    def chat(
        self, prefix: str, chat: Chat, options: Sampling, count: int = 1, top: int = 0, earlier: Sequence[int] = ()
    ) -> Order:
        """`earlier` are the tokens of a conversation that this one goes on from."""
        made = chat_answers(self.runtime, chat, options, self._defaults, count=count, top=top, earlier=earlier)
        return Order(new_id(prefix), made.answers, made.parsers, made.dropped_messages, made.matcher)

    @functools.cached_property
    def infill(self) -> Infill:
        return Infill(self.prompts.text_tokenizer)

    def infill_extras(self, top: int) -> Extras:
        return Extras(top, end_ids=self.infill.end_ids, start=Start(is_amid_text=True))

    def infill_prompt(self, prefix: str, suffix: str, others: Sequence[SourceFile] = ()) -> list[int]:
        infill = self.infill
        self.prompts.refuse_far_too_long(prefix + suffix)
        return self.prompts.fitting(infill.prompt(prefix, suffix, others), room=1)

    def completion(
        self,
        prompts: Sequence[str | list[int]],
        options: Sampling,
        count: int,
        extras: Extras,
        schema: Schema | None = None,
    ) -> Order:
        if not 1 <= (total := len(prompts) * count) <= MAX_ANSWERS:
            raise ApiError(f"That asks for {total} choices; the limits are 1 and {MAX_ANSWERS}.", "prompt")
        room = int(options.max_tokens != 0)
        tokenized = [self.prompts.fitting(self.prompts.tokenize(prompt, raw=True), room) for prompt in prompts]
        matchers = self._constraints.for_text(schema, options, total)
        choices = itertools.product(tokenized, range(count))
        answers = [
            Answer(self.prompts, prompt, reseeded(options, n), dataclasses.replace(extras, constraint=matcher))
            for (prompt, n), matcher in zip(choices, matchers, strict=True)
        ]
        return Order(new_id("cmpl-"), answers, [None] * total, matcher=matchers[0])

    def fit_memory(self, order: Order, options: Sampling, logprobs: int, echoes: bool = False) -> Order:
        """Shorten answers that were given no length. `logprobs` is how many the response has for each token."""
        each, most = TOKEN_BYTES + logprobs * LOGPROB_BYTES, response_bytes(self.prompts.context)
        prompt_bytes = self._echo_bytes(order, each if logprobs else None) if echoes else order.prompt_bytes
        order = dataclasses.replace(
            order, token_bytes=each, prompt_bytes=prompt_bytes, is_open_ended=options.max_tokens is None
        )
        for answer in order.answers if order.is_open_ended else ():
            answer.shorten(max((most - prompt_bytes) // each // len(order.answers), 1))
        if (needed := order.response_bytes) > most:
            raise ApiError(
                f"The response could take {format_size(needed)} of memory; the limit is {format_size(most)}. "
                "Ask for fewer tokens, choices or log-probabilities.",
                "max_tokens",
            )
        return order

    def _echo_bytes(self, order: Order, scored_token_bytes: int | None) -> int:
        tokenizer, prompts = self.prompts.tokenizer, [answer.prompt for answer in order.answers]
        if scored_token_bytes:
            return scored_token_bytes * sum(map(len, prompts))
        total = 0
        for prompt, choices in itertools.groupby(prompts):
            text = tokenizer.spell(prompt) if tokenizer else str(prompt)
            total += ECHO_COPIES * len(msgspec.json.encode(text)) * len(list(choices))
        return total


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
