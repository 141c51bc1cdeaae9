"""Ask a language model typed questions: for each, a prompt that starts with the state, and a `Weighing`.

The model answers with an option's own words, which small models get right more often than a letter or a number. An
option is scored only as far as the token that tells it from the others, so a long one is at no disadvantage.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from colibri_jax.generation.decision import Weighing
from colibri_jax.generation.prompts import Framing, Prompts
from colibri_jax.generation.questions.question import Content, Question, content_text
from colibri_jax.generation.questions.sheets import Distribution, state_too_long, tokens_up_to
from colibri_jax.generation.window import TooLongError
from colibri_jax.text.prompting.thinking import OFF
from colibri_jax.text.tokens import shared_length

OPENING = "Answer:"
_FRAMING = Framing(opening=OPENING, thinking=OFF)
USUAL_INSTRUCTIONS = {
    "choice": "Which option fits the text best?",
    "score": "Which option fits the text best?",
    "noul": "Which answer fits the text?",
}

T = TypeVar("T")


@dataclass(frozen=True)
class Wording:
    """A question as the model is asked it."""

    text: str
    spellings: dict[str, list[int]]  # The ways in which an answer may begin, and their tokens.
    options: dict[str, int]  # For each spelling, the index of its label.

    @property
    def answer_tokens(self) -> int:
        return max(map(len, self.spellings.values()))


@dataclass(frozen=True)
class Scored:
    weighing: Weighing
    options: dict[str, int]  # As in a `Wording`.

    def distribution(self) -> Distribution:
        """Once the weighing has ended."""
        shares = self.weighing.probabilities()
        return np.bincount([self.options[spelling] for spelling in shares], list(shares.values())).astype(np.float64)


def score(
    prompts: Prompts,
    state: Content,
    questions: Sequence[Question],
    truncate: bool,
    check_wanted: Callable[[], None] = lambda: None,
) -> tuple[list[Scored], bool]:
    """One for each question, and whether the end of the state was cut off.

    Many long questions take seconds to tokenize, so `check_wanted` is called between them. It may raise.
    """
    if not questions:
        return [], False
    wordings = [_wording(prompts, question) for question in _checking(questions, check_wanted)]
    whole = content_text(state)
    text, tokenized = _fit(prompts, whole, questions, wordings, truncate, check_wanted)
    state_length = shared_length(tokenized[0], _prompt(prompts, text, "\x02"))
    scored = [Scored(Weighing(prompts, p, w.spellings), w.options) for p, w in zip(tokenized, wordings, strict=True)]
    for each in scored:
        # A recurrent model goes on only from a snapshot. Sharing more than the state could displace that one.
        each.weighing.round_length = each.weighing.reusable = state_length
    return scored, len(text) < len(whole)


def _fit(
    prompts: Prompts,
    text: str,
    questions: Sequence[Question],
    wordings: Sequence[Wording],
    truncate: bool,
    check_wanted: Callable[[], None],
) -> tuple[str, list[list[int]]]:
    """As much of the state as every question has room for, and each one's prompt."""
    tokenizer = prompts.text_tokenizer
    roomy = replace(prompts, context=4 * prompts.context)  # So that a long question is measured, and not refused.
    needs = [
        len(_prompt(roomy, "", wording.text)) + wording.answer_tokens for wording in _checking(wordings, check_wanted)
    ]
    room = prompts.context - max(needs)
    while room > 0:
        kept, count = tokens_up_to(lambda part: tokenizer.encode_within(tokenizer.as_text(part)), text, room)
        if count > room and not truncate:
            raise state_too_long(count, room, prompts.context)
        shown = text if count <= room else text[: len(tokenizer.decode(kept))]
        tokenized = [_prompt(prompts, shown, wording.text) for wording in _checking(wordings, check_wanted)]
        longest = max(len(prompt) + wording.answer_tokens for prompt, wording in zip(tokenized, wordings, strict=True))
        if longest <= prompts.context:
            return shown, tokenized
        room = len(kept) - (longest - prompts.context)  # Within the prompt, its first and last tokens split otherwise.
    raise _question_too_long(questions[needs.index(max(needs))], max(needs), prompts.context)


def _checking(items: Iterable[T], check: Callable[[], None]) -> Iterator[T]:
    for item in items:
        check()
        yield item


def _prompt(prompts: Prompts, state: str, question: str) -> list[int]:
    """A model without a chat template is given the same words as a text to go on with."""
    tokenizer, text = prompts.text_tokenizer, f'Text:\n"""\n{state}\n"""\n\n{question}'
    if tokenizer.chat_template:
        return prompts.encode_chat([{"role": "user", "content": text}], _FRAMING)
    return prompts.tokenize(f"{tokenizer.as_text(text)}\n{OPENING}", raw=True)


def _wording(prompts: Prompts, question: Question) -> Wording:
    descriptions = ["" if each is None else _one_line(content_text(each)) for each in question.descriptions]
    asked = f"Question: {content_text(question.instructions or USUAL_INSTRUCTIONS[question.type])}"
    if (count := prompts.count(" ".join([asked, *question.labels, *descriptions]))) > 2 * prompts.context:
        raise _question_too_long(question, count, prompts.context)  # Before it is tokenized whole.
    if question.type == "noul":
        names = ["No", "Yes"]
        meanings = [f"{name} means: {each}" for name, each in zip(names, descriptions, strict=True) if each]
        lines = [*reversed(meanings), "Answer Yes or No."]
    elif question.type == "score":
        names, lines = _listed(prompts, descriptions, descriptions)
    else:
        names = list(map(_one_line, question.labels))
        pairs = zip(names, descriptions, strict=True)
        names, lines = _listed(prompts, names, [f"{name}: {each}" if each else name for name, each in pairs])
    return Wording("\n".join([asked, *lines]), *_spellings(prompts, names))


def _listed(prompts: Prompts, names: list[str], entries: Sequence[str]) -> tuple[list[str], list[str]]:
    """What the model is to answer with, and the lines that tell it so. Options that read alike are numbered."""
    if all(names) and len({_tokens(prompts, name) for name in names}) == len(names):
        lines = [f"- {entry}" for entry in entries]
        return names, ["Options:", *lines, "Answer with the name of one option, exactly as written."]
    numbers = [str(index + 1) for index in range(len(names))]
    lines = [f"{number}. {entry}" for number, entry in zip(numbers, entries, strict=True)]
    return numbers, ["Options:", *lines, "Answer with the number of one option."]


def _spellings(prompts: Prompts, names: Sequence[str]) -> tuple[dict[str, list[int]], dict[str, int]]:
    """A name also counts with its first letter in the other case, unless that makes it another's."""
    found: dict[tuple[int, ...], tuple[str, int]] = {}
    for spelled in names, [name[0].swapcase() + name[1:] for name in names]:
        for index, spelling in enumerate(spelled):
            found.setdefault(_tokens(prompts, spelling), (spelling, index))
    ordered = sorted(found)  # Each shares the most with one of its neighbours.
    shared = [0, *map(shared_length, ordered, ordered[1:]), 0]
    spellings = {found[ids][0]: list(ids[: max(shared[at : at + 2]) + 1]) for at, ids in enumerate(ordered)}
    return spellings, dict(found.values())


def _tokens(prompts: Prompts, name: str) -> tuple[int, ...]:
    """As they follow the opening."""
    tokenizer = prompts.text_tokenizer
    return tuple(prompts.token_ids(tokenizer.encode_unspaced(tokenizer.as_text(f" {name}"))))


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _question_too_long(question: Question, tokens: int, context: int) -> TooLongError:
    message = (
        f"The question {question.id!r:.80} takes {tokens} tokens, which leaves no room for the state in a context of "
        f"{context}. Shorten it or raise --context."
    )
    return TooLongError(message, tokens + 1, context)
