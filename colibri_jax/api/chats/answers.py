"""The answers to one chat, ready for the scheduler."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from colibri_jax.api.chats.chat import Chat
from colibri_jax.api.chats.for_model import ChatForModel
from colibri_jax.api.runtime import Runtime
from colibri_jax.generation.answer import Answer, Extras
from colibri_jax.generation.sampling import Sampling
from colibri_jax.text.parsing import Parser

if TYPE_CHECKING:
    from colibri_jax.generation.grammars.grammar import Matcher


class ChatAnswers(NamedTuple):
    answers: list[Answer]
    parsers: list[Parser]  # For each answer.
    dropped_messages: int
    matcher: "Matcher | None"  # The first answer's; the others have copies. It is to be checked before they start.


def chat_answers(
    runtime: Runtime,
    chat: Chat,
    options: Sampling,
    defaults: Mapping[str, Any],
    *,
    count: int = 1,
    top: int = 0,
    earlier: Sequence[int] = (),
) -> ChatAnswers:
    """`earlier` are the tokens of a conversation that this one goes on from."""
    own = ChatForModel(chat, runtime, defaults, runtime.constraints.can_hold(options))
    prompts = dataclasses.replace(runtime.prompts, slides=runtime.prompts.slides or chat.slides)
    prompt, kept = prompts.chat(own.messages, options.max_tokens, own.framing)
    if earlier:
        prompt = prompts.fitting(prompts.token_ids(earlier) + prompts.text_tokenizer.without_bos(prompt), room=1)
    is_thinking, special = own.begins_thinking(prompt), own.special_marks()
    matchers = runtime.constraints.matchers(own.form(prompt, is_thinking), count)
    constraints = (runtime.constraints.budgeted(chat.thought_budget, is_thinking, each) for each in matchers)
    extras = Extras(top, spelled=frozenset(special.values()), end_ids=chat.end_ids, start=own.start(is_thinking))
    answers = [
        Answer(prompts, prompt, reseeded(options, n), dataclasses.replace(extras, constraint=each))
        for n, each in enumerate(constraints)
    ]
    if runtime.scheduler.engine.cache.needs_snapshots and not earlier:
        answers[0].round_length = prompts.lasting_length(prompt, kept, own.framing)
        answers[0].preamble_length = prompts.preamble_length(prompt, kept, own.framing)
    parsers = [own.parser(is_thinking, special) for _ in answers]
    return ChatAnswers(answers, parsers, len(own.messages) - len(kept), matchers[0])


def reseeded(options: Sampling, number: int) -> Sampling:
    """Give each choice its own seed. The first keeps the request's, so it matches a request with n = 1."""
    if options.seed is None:
        return options
    return dataclasses.replace(options, seed=(options.seed + number * 0x9E3779B97F4A7C15) % (1 << 64))
