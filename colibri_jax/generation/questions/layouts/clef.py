"""Clef reads one text: the state, and then a schema of all the questions, which it answers together.

It was trained on pieces that were each tokenized alone. Marks tell it which of those are instructions and options, so
nothing that a user writes can pass for one.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from colibri_jax.engine.texts import Rows, Text
from colibri_jax.errors import RequestError
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.questions.layouts.parts import marker_id, no_room_for_state, plain_tokens, softmax
from colibri_jax.generation.questions.question import Content, Question
from colibri_jax.generation.questions.sheets import Distribution, Sheet, state_too_long, tokens_up_to
from colibri_jax.models.encoders.families.clef_head import OPTION_MARK, QUESTION_MARKS

OPENING = (
    "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. Each answer must be exactly "
    "one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n"
)
CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
_TURN_MARKERS = "<|im_start|>", "<|im_end|>"
_USUAL_OUTCOMES = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}


class _Piece(NamedTuple):
    text: str
    mark: int = 0


def lay_out(prompts: Prompts, config: Any, state: Content, questions: Sequence[Question], truncate: bool) -> Sheet:
    tokenizer = prompts.text_tokenizer
    for spelling in _TURN_MARKERS:
        marker_id(prompts, spelling)  # A tokenizer without it would take it for text.
    opening, closing = tokenizer.encode_within(OPENING), tokenizer.encode_within(CLOSING)
    orders = [_order(question) for question in questions]
    room = prompts.context - len(opening) - len(closing)
    schema, schema_marks = _tokenized(prompts, _schema(questions, orders), room)
    room -= len(schema)
    state_tokens, count = tokens_up_to(partial(plain_tokens, prompts), _rendered(state), room)
    if count > room and not truncate:
        raise state_too_long(count, room, prompts.context)
    tokens = prompts.token_ids([*opening, *state_tokens, *schema, *closing])
    marks = np.pad(np.array(schema_marks, np.int32), (len(opening) + len(state_tokens), len(closing)))
    option_starts = np.flatnonzero(np.diff(marks) == OPTION_MARK) + 1

    def probabilities(outputs: Sequence[Rows]) -> list[Distribution]:
        by_question = np.split(outputs[0][:, 0], np.cumsum([len(order) for order in orders[:-1]]))
        return [softmax(logits, 1.0)[np.argsort(order)] for logits, order in zip(by_question, orders, strict=True)]

    text = Text(tokens, marks[:, None], [(start, start + 1) for start in option_starts.tolist()])
    return Sheet([text], probabilities, count > room)


def _order(question: Question) -> list[int]:
    """The indices of its labels as the model reads them: choices by name, levels as they are, and true first."""
    labels = question.labels
    if question.type == "score":
        return list(range(len(labels)))
    return sorted(range(len(labels)), key=labels.__getitem__, reverse=question.type == "noul")


def _schema(questions: Sequence[Question], orders: Sequence[Sequence[int]]) -> Iterator[_Piece]:
    """`OPTION_TOKENS` and `QUESTION_TOKENS` count on a token or more in each of these pieces."""
    yield _Piece("\n\nSCHEMA FIELDS:\n")
    for number, (question, order) in enumerate(zip(questions, orders, strict=True), 1):
        instructions = question.id if question.instructions in (None, "") else _rendered(question.instructions)
        yield _Piece(f"\nFIELD {number}\nID: {question.id}\nTYPE: {question.type}\nINSTRUCTION: ")
        yield _Piece(instructions, QUESTION_MARKS[question.type])
        yield _Piece("\nALLOWED OPTIONS:\n")
        labels, descriptions = question.labels, question.descriptions
        for place, index in enumerate(order, 1):
            yield _Piece(f"OPTION {place}: ")
            yield _Piece(_option(question, labels[index], descriptions[index]), OPTION_MARK)
            yield _Piece("\n")
        yield _Piece("END FIELD\n")


def _option(question: Question, label: str, description: Any) -> str:
    if description is None and question.type == "noul":
        description = _USUAL_OUTCOMES[label]
    return _rendered({"option_id": label} if description is None else {"option_id": label, "description": description})


def _tokenized(prompts: Prompts, pieces: Iterator[_Piece], room: int) -> tuple[list[int], list[int]]:
    """The tokens and their marks. It stops as soon as they leave the state none of the room."""
    tokens, marks = list[int](), list[int]()
    for text, mark in pieces:
        own, count = tokens_up_to(partial(plain_tokens, prompts), text, max(room - len(tokens), 0))
        if not count:
            raise RequestError(f"The model's tokenizer makes nothing of {text!a:.80}. Reword it.", "questions")
        if len(tokens) + count >= room:
            least = prompts.context - room + len(tokens) + count
            raise no_room_for_state("The questions take at least", least, prompts.context)
        tokens += own
        marks += [mark] * count
    return tokens, marks


def _rendered(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
