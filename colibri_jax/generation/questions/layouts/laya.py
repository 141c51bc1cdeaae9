"""Laya reads each question by itself: `[CLS] question [SEP] [MASK] option [MASK] option ... [SEP] state [SEP]`.

It was trained with a budget of tokens for a question and its options, so those are always cut to it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from colibri_jax.engine.texts import Rows, Text
from colibri_jax.generation.prompts import SLICE_CHARACTERS, TOKENS_PER_CUT, Prompts
from colibri_jax.generation.questions.layouts.parts import marker_id, no_room_for_state, plain_tokens, softmax
from colibri_jax.generation.questions.question import Content, Question, content_text
from colibri_jax.generation.questions.scored import USUAL_INSTRUCTIONS
from colibri_jax.generation.questions.sheets import Distribution, Sheet, state_too_long, tokens_up_to
from colibri_jax.models.encoders.families.laya import QUESTION_TYPES, LayaConfig

MOST_OPTION_TOKENS = 48  # Without its marker.
LEAST_OPTION_TOKENS = 4  # With it. Options are cut no further than this,
KEPT_FOR_INSTRUCTIONS = 16  # to leave so much of the budget.
LEAST_INSTRUCTION_TOKENS = 8

_OUTCOMES = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}

Encode = Callable[[str], list[int]]


class Markers(NamedTuple):
    start: int
    separator: int
    option: int


class Opening(NamedTuple):
    """All that comes before the state."""

    tokens: list[int]
    option_places: list[int]
    is_cut: bool


def lay_out(
    prompts: Prompts, config: LayaConfig, state: Content, questions: Sequence[Question], truncate: bool
) -> Sheet:
    """A state that is a list counts as a conversation, and so is cut at its start."""
    named = prompts.text_tokenizer.named_tokens
    spellings = [named.get(f"{role}_token", f"[{role.upper()}]") for role in ("cls", "sep", "mask")]
    markers = Markers(*(marker_id(prompts, spelling) for spelling in spellings))

    def encode(text: str) -> list[int]:
        return plain_tokens(prompts, text.replace(spellings[-1], " "))  # As in the model's training.

    openings = [_opening(encode, markers, question, config.question_tokens) for question in questions]
    rooms = [prompts.context - len(opening.tokens) - 1 for opening in openings]
    if (least_room := min(rooms)) < 1:
        subject = f"The question {questions[rooms.index(least_room)].id!r:.80} takes"
        raise no_room_for_state(subject, prompts.context - least_room, prompts.context)
    text, keeps_end = content_text(state), isinstance(state, list)
    tokens, count = tokens_up_to(encode, text, max(rooms))
    if count > least_room and not truncate:
        raise state_too_long(count, least_room, prompts.context)
    if keeps_end and count > len(tokens):
        tokens = _last_tokens(encode, text, max(rooms))
    texts = [
        _text(question, opening, [*(tokens[-room:] if keeps_end else tokens[:room]), markers.separator])
        for question, opening, room in zip(questions, openings, rooms, strict=True)
    ]
    is_cut = count > least_room or any(opening.is_cut for opening in openings)
    return Sheet(texts, partial(_probabilities, config, questions), is_cut)


def _opening(encode: Encode, markers: Markers, question: Question, budget: int) -> Opening:
    """Options come first in the budget. If they leave too little, each gets an even share."""
    tokenized = [tokens_up_to(encode, f" {option}", MOST_OPTION_TOKENS) for option in _options(question)]
    options = [[markers.option, *tokens] for tokens, _ in tokenized]
    if sum(map(len, options)) > budget - KEPT_FOR_INSTRUCTIONS:
        share = max((budget - KEPT_FOR_INSTRUCTIONS) // len(options), LEAST_OPTION_TOKENS)
        options = [option[:share] for option in options]
    instructions = content_text(question.instructions or USUAL_INSTRUCTIONS[question.type])
    room = max(budget - sum(map(len, options)), LEAST_INSTRUCTION_TOKENS)
    asked, asked_count = tokens_up_to(encode, f"{question.type} question: {instructions}", room)
    start, listed = [markers.start, *asked, markers.separator], [token for option in options for token in option]
    places = list(accumulate(map(len, options[:-1]), initial=len(start)))
    is_cut = asked_count > room or len(listed) < sum(1 + count for _, count in tokenized)
    return Opening([*start, *listed, markers.separator], places, is_cut)


def _options(question: Question) -> list[str]:
    descriptions = ("" if each is None else content_text(each) for each in question.descriptions)
    pairs = zip(question.labels, descriptions, strict=True)
    if question.type == "choice":
        return [f"{label}: {description}" if description else label for label, description in pairs]
    if question.type == "score":
        return [f"level {label}: {description}" for label, description in pairs]
    return [f"{label}: {description or _OUTCOMES[label]}" for label, description in pairs]


def _last_tokens(encode: Encode, text: str, most: int) -> list[int]:
    """From no more of the text's end than is needed."""
    length = SLICE_CHARACTERS
    while len(tokens := encode(text[-length:])) <= most + TOKENS_PER_CUT and length < len(text):
        length *= 2
    return tokens[-most:]


def _text(question: Question, opening: Opening, rest: list[int]) -> Text:
    tokens = opening.tokens + rest
    marks = np.full((len(tokens), 1), QUESTION_TYPES.index(question.type), np.int32)
    return Text(tokens, marks, [(place, place + 1) for place in opening.option_places])


def _probabilities(config: LayaConfig, questions: Sequence[Question], outputs: Sequence[Rows]) -> list[Distribution]:
    pairs = zip(questions, outputs, strict=True)
    return [softmax(scores[:, 0], config.temperature(question.type, len(scores))) for question, scores in pairs]
