"""GLiNER2 reads all questions in one text, so each one's answer depends a little on the others.

A question is a task of classification: `( [P] id: instructions [DESCRIPTION] label: text ... ( [L] label ... ) )`.
`[SEP_STRUCT]` parts the tasks, and `[SEP_TEXT]` comes before the state's words. Each part is tokenized by itself.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from colibri_jax.engine.texts import Rows, Text
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.questions.layouts.parts import marker_id, no_room_for_state, plain_tokens, softmax
from colibri_jax.generation.questions.question import Content, Question, content_text
from colibri_jax.generation.questions.sheets import Distribution, Sheet, state_too_long, tokens_up_to
from colibri_jax.models.encoders.families.gliner2 import Gliner2Config

MARKERS = ("[P]", "[DESCRIPTION]", "[L]", "[SEP_STRUCT]", "[SEP_TEXT]")
COUNTED_CONTEXTS = 2  # What is longer still is not tokenized to its end.

# Each half of an address has a limit, above that of any real one, so that splitting takes linear time.
_ADDRESSES = r"https?://\S+|www\.\S+|[a-z0-9._%+-]{1,256}@[a-z0-9.-]{1,256}\.[a-z]{2,}|@[a-z0-9_]+"
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


def lay_out(
    prompts: Prompts, config: Gliner2Config, state: Content, questions: Sequence[Question], truncate: bool
) -> Sheet:
    """A state is cut after a whole word, unless that would leave nothing of it."""
    markers, context = {spelling: marker_id(prompts, spelling) for spelling in MARKERS}, prompts.context
    encode = partial(tokens_up_to, partial(plain_tokens, prompts), most=context)
    schema, schema_count = list[int](), 0
    for part, is_marker in _schema(questions):
        tokens, count = ([markers[part]], 1) if is_marker else encode(part)
        schema += tokens
        schema_count += count
        if schema_count > COUNTED_CONTEXTS * context:
            raise no_room_for_state("The questions take at least", schema_count, context)
    if (room := context - schema_count) < 1:
        raise no_room_for_state("The questions take", schema_count, context)

    text, words, state_count = _as_sentence(content_text(state)), list[int](), 0
    encode_word = cache(encode)
    for word in words_of(text):
        tokens, count = encode_word(word[0].lower())
        state_count += count
        if state_count <= room:
            words += tokens
        elif truncate or state_count > COUNTED_CONTEXTS * context:
            words = words or tokens[:room]
            state_count = state_count * len(text) // word.end()
            break
    if state_count > room and not truncate:
        raise state_too_long(state_count, room, context)

    spans = [(place, place + 1) for place, token in enumerate(schema) if token == markers["[L]"]]
    return Sheet([Text(schema + words, spans=spans)], partial(_probabilities, config, questions), state_count > room)


def words_of(text: str) -> Iterator[re.Match[str]]:
    """Addresses, words with their hyphens and combining marks, and each other character that is not a space."""
    marks = "".join(sorted(character for character in set(text) if unicodedata.category(character).startswith("M")))
    letters = rf"[\w{marks}{_JOINERS}]+"
    return re.finditer(rf"{_ADDRESSES}|{letters}(?:-{letters})*|\S", text, re.IGNORECASE)


def _as_sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _schema(questions: Sequence[Question]) -> Iterator[tuple[str, bool]]:
    """Each part, and whether it is a marker."""
    for number, question in enumerate(questions, 1):
        labels = _labels(question)
        yield from (("(", False), ("[P]", True))
        yield f"{question.id}: {content_text(question.instructions)}" if question.instructions else question.id, False
        for label, description in labels.items():
            if description not in (None, ""):
                yield from (("[DESCRIPTION]", True), (f" {label}: {content_text(description)}", False))
        yield "(", False
        for label in labels:
            yield from (("[L]", True), (label, False))
        yield from ((")", False), (")", False), ("[SEP_STRUCT]" if number < len(questions) else "[SEP_TEXT]", True))


def _labels(question: Question) -> dict[str, Any]:
    """With their descriptions. The model's own examples put yes before no."""
    labels = dict(zip(question.labels, question.descriptions, strict=True))
    return {"yes": labels["true"], "no": labels["false"]} if question.type == "noul" else labels


def _probabilities(config: Gliner2Config, questions: Sequence[Question], outputs: Sequence[Rows]) -> list[Distribution]:
    ends = np.cumsum([len(question.labels) for question in questions])
    pairs = zip(questions, np.split(outputs[0][:, 0], ends[:-1]), strict=True)
    return [softmax(scores[::-1] if each.type == "noul" else scores, config.temperature) for each, scores in pairs]
