"""What a request asks of the model, whichever API it came by, and the jobs that this takes."""

import dataclasses
import functools
import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from colibri_jax.api.runtime import Runtime
from colibri_jax.errors import PromptError
from colibri_jax.generation.answer import Answer, Extras
from colibri_jax.generation.grammars.grammar import Grammars, Matcher
from colibri_jax.generation.grammars.lark import Form
from colibri_jax.generation.grammars.thought_budget import ThoughtBudget
from colibri_jax.generation.sampling import Constraint, Sampling
from colibri_jax.generation.window import TooLongError
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.footprint import LOGPROB_BYTES, MAX_ANSWERS, TOKEN_BYTES, most_tokenized, response_bytes
from colibri_jax.serve.catalog import Catalog
from colibri_jax.serve.chat_orders import ChatForModel
from colibri_jax.serve.chats import Chat, Transcript
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.responses.stored import StoredResponses
from colibri_jax.text.arguments import Schema
from colibri_jax.text.dialects import HERMES
from colibri_jax.text.parsing import Parser
from colibri_jax.text.prompting.infill import Infill, SourceFile
from colibri_jax.text.stream import Start
from colibri_jax.text.tools import Json

MAX_TOP = 20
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
    """Validates and tokenizes requests, and builds their `Order`s.

    `defaults` are the sampling options that apply where a request gives none.
    """

    def __init__(self, catalog: Catalog, runtime: Runtime, defaults: Mapping[str, Any], max_body_bytes: int) -> None:
        self.catalog, self.name, self.runtime, self.prompts = catalog, catalog.name, runtime, runtime.prompts
        self.most_tokenized, self.max_body_bytes = most_tokenized(self.prompts.context), max_body_bytes
        self.stored, self.ignore = StoredResponses(), runtime.notices.ignore
        self._defaults = {**defaults, "thinking": Sampling.parse(defaults).thinking}
        self._needs_snapshots = runtime.scheduler.engine.cache.needs_snapshots
        self._grammars = None
        if (tokenizer := self.prompts.tokenizer) and tokenizer.stop_ids:
            self._grammars = Grammars(tokenizer, self.prompts.vocabulary, self._note_loosening)

    def close(self) -> None:
        """End the workers, and so what they are doing."""
        if self._grammars:
            self._grammars.close()
        if self.prompts.tokenizer:
            self.prompts.tokenizer.close()

    def ignore_tool(self, kind: str) -> None:
        self.ignore(f"tools of the type {kind}", "only their provider can run them")

    def messages_of(self, transcript: Transcript) -> list[Json]:
        if not (messages := transcript.finished()):
            raise ApiError("The request has no message to answer.")
        for kind in transcript.unread_kinds:
            self.ignore(f"content of the type {kind}", "the model reads text only, and is told what was left out")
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
                chat = ChatForModel(prompt, self.runtime, self._defaults, can_constrain=bool(self._grammars))
                return wide.encode_chat(chat.messages, chat.framing)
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
        own = ChatForModel(chat, self.runtime, self._defaults, bool(self._grammars) and not options.ignore_eos)
        prompts = dataclasses.replace(self.prompts, slides=self.prompts.slides or chat.slides)
        prompt, kept = prompts.chat(own.messages, options.max_tokens, own.framing)
        if earlier:
            prompt = prompts.fitting(prompts.token_ids(earlier) + prompts.text_tokenizer.without_bos(prompt), room=1)
        is_thinking, special = own.begins_thinking(prompt), own.special_marks()
        matchers = self._matchers(own.form(prompt, is_thinking), count)
        constraints = (self._budgeted(chat.thought_budget, is_thinking, each) for each in matchers)
        extras = Extras(top, spelled=frozenset(special.values()), end_ids=chat.end_ids, start=own.start(is_thinking))
        answers = [
            Answer(prompts, prompt, _reseeded(options, n), dataclasses.replace(extras, constraint=each))
            for n, each in enumerate(constraints)
        ]
        if self._needs_snapshots and not earlier:
            answers[0].round_length = prompts.lasting_length(prompt, kept, own.framing)
            answers[0].preamble_length = prompts.preamble_length(prompt, kept, own.framing)
        parsers = [own.parser(is_thinking, special) for _ in answers]
        return Order(new_id(prefix), answers, parsers, len(own.messages) - len(kept), matchers[0])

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
        if schema is not None and (options.ignore_eos or not self._grammars):
            raise ApiError("A schema is enforced up to the model's end token, so it needs one, and no ignore_eos.")
        room = int(options.max_tokens != 0)
        tokenized = [self.prompts.fitting(self.prompts.tokenize(prompt, raw=True), room) for prompt in prompts]
        form = None if schema is None else Form(schema, {}, (), HERMES, may_talk=False)
        matchers, choices = self._matchers(form, total), itertools.product(tokenized, range(count))
        answers = [
            Answer(self.prompts, prompt, _reseeded(options, n), dataclasses.replace(extras, constraint=matcher))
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

    def _matchers(self, form: Form | None, count: int) -> list[Matcher | None]:
        first = self._grammars.matcher(form) if form and self._grammars else None
        return [first, *(first and first.copy() for _ in range(count - 1))]

    def _note_loosening(self, wanted: Form, used: Form, fault: PromptError) -> None:
        cause = f"the grammar failed with {str(fault)!r:.200}"
        for name, schema in wanted.tools.items():
            if used.tools[name] != schema:
                self.ignore(
                    f"{'a part' if len(used.tools[name]) > 1 else 'all'} of the schema of the tool {name}", cause
                )
        if not used.any_order:
            self.runtime.notices.warn("With these tools, a call must have its arguments in the order of its schema.")

    def _budgeted(self, budget: int | None, is_thinking: bool, matcher: Matcher | None) -> Constraint | None:
        if budget is None:
            return matcher
        tokenizer = self.prompts.text_tokenizer
        opening, end = tokenizer.thought_ids
        if end is None:
            self.ignore("the budget for thinking", "this model has no token that ends its reasoning")
            return matcher
        return ThoughtBudget(budget, (opening, end), is_thinking, matcher, self.prompts.vocabulary)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _reseeded(options: Sampling, number: int) -> Sampling:
    """Give each choice its own seed. The first keeps the request's, so it matches a request with n = 1."""
    if options.seed is None:
        return options
    return dataclasses.replace(options, seed=(options.seed + number * 0x9E3779B97F4A7C15) % (1 << 64))
