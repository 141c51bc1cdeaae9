"""Fit a conversation into the context by leaving out its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from colibri_jax.errors import PromptError

Messages = Sequence[Mapping[str, Any]]

DROP_DIVISOR = 4  # Turns go a quarter of the context at a time.
ANSWER_DIVISOR = 8  # They go to give an answer room, up to an eighth of it.
MESSAGE_TOKENS = 4  # About what a template adds to each.


class TooLongError(PromptError):
    """A prompt does not fit the context. `tokens` is the least that it has."""

    def __init__(self, message: str, tokens: int = 0, most_tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.most_tokens = tokens, most_tokens


def slide(
    messages: Messages, encode: Callable[[Messages], list[int]], count: Callable[[str], int], context: int, room: int
) -> tuple[list[int], Messages]:
    """The tokens of what is kept, and those messages. `encode` may raise a TooLongError.

    A window that moves must be computed again, so it moves seldom: it starts only at turns where another quarter of a
    context has passed. Those depend on nothing that comes later, so a client that sends its whole history each time
    gets the same window until that is full.
    """
    most = context - max(min(room, context // ANSWER_DIVISOR), 1)

    roles = [message["role"] for message in messages]
    last_question = max((index for index, role in enumerate(roles) if role == "user"), default=0)

    def kept(start: int) -> Messages:
        return [each for at, each in enumerate(messages) if at >= start or at == last_question or roles[at] == "system"]

    def fitting(start: int) -> list[int] | None:
        try:
            return tokens if len(tokens := encode(kept(start))) <= most else None
        except TooLongError:
            return None

    if tokens := fitting(0):
        return tokens, messages
    turns, starts, passed = [0], [], 0
    for index, message in enumerate(messages):
        is_round_of_tools = index > last_question and roles[index] == "assistant"
        if roles[index] == "user" or is_round_of_tools:
            turns.append(index)
            if passed >= context // DROP_DIVISOR:
                starts.append(index)
                passed = 0
        if message["role"] != "system":
            passed += count(str(message["content"])) + MESSAGE_TOKENS
    starts += [turn for turn in turns if not starts or turn > starts[-1]]
    start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: bool(fitting(start)))]
    return encode(kept(start)), kept(start)
