"""What the formats of responses have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from colibri_jax.generation.answer import Answer, Completion, Token
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order
from colibri_jax.text.parsing import Part
from colibri_jax.text.tools import Json


class Delta(NamedTuple):
    """The part of one answer that has not been sent yet. Only an answer's last delta has a `completion`."""

    number: int
    answer: Answer
    tokens: Sequence[Token]
    parts: Sequence[Part]
    is_first: bool
    completion: Completion | None


class Writer(ABC):
    """One response, in one API's format."""

    def __init__(self, order: Order, model: str, is_streamed: bool) -> None:
        self.order, self.model, self.is_streamed = order, model, is_streamed

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json:
        """From one delta for each answer, which holds all of it."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[bytes]: ...

    @abstractmethod
    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The last event of a stream that has begun."""

    def report(self, completions: Sequence[Completion]) -> Json:
        """The keys that every response adds to its API's. The rates are those of its first answer."""
        first, answers = completions[0], self.order.answers
        last = max(answers, key=lambda answer: answer.ended.at)
        timings = {
            "queue_s": answers[0].began.at - answers[0].asked_at,
            "ttft_s": first.ttft_s,
            "total_s": last.ended.at - answers[0].asked_at,
            "prefill_tok_s": first.prefill_tok_s,
            "decode_tok_s": first.decode_tok_s,
            "cached_tokens": self.prompt_counts(completions)[1],
            "disk_read_bytes": last.ended.read_bytes - min(answer.began.read_bytes for answer in answers),
            "hit_rate": first.hit_rate,
        }
        return {
            "timings": timings,
            "dropped_messages": self.order.dropped_messages,
            "prefer_cached": first.prefer_cached,
        }

    def prompt_counts(self, completions: Sequence[Completion]) -> tuple[int, int]:
        """The prompts' tokens, and the cached ones. A prompt counts once, however many answers it has."""
        pairs = zip(self.order.answers, completions, strict=True)
        own = {id(answer.prompt): completion for answer, completion in reversed(list(pairs))}.values()
        return sum(each.prompt_tokens for each in own), sum(each.cached_tokens for each in own)


def event(data: Any, name: str = "") -> bytes:
    """A server-sent event. Unicode line separators are escaped, because some clients split lines at them."""
    text = msgspec.json.encode(data)
    for char in "\x85\u2028\u2029":
        text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    name_line = f"event: {name}\n".encode() if name else b""
    return name_line + b"data: " + text + b"\n\n"
