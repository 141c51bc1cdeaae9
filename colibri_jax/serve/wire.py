"""What the formats of responses have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from colibri_jax.generation.answer import Answer, Completion, Token
from colibri_jax.generation.likelihood import Top
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order
from colibri_jax.text.parsing import Part
from colibri_jax.text.tokenizer import Tokenizer
from colibri_jax.text.tools import Json


class Delta(NamedTuple):
    """The part of one answer that has not been sent yet. Only an answer's last delta has a `completion`."""

    number: int
    answer: Answer
    tokens: Sequence[Token]
    parts: Sequence[Part]
    is_first: bool
    completion: Completion | None

    @property
    def spoken(self) -> Sequence[Token]:
        """Its tokens, without an end token."""
        return self.tokens[:-1] if self.tokens and self.answer.is_end(self.tokens[-1]) else self.tokens


class Writer(ABC):
    """One response, in one API's format."""

    stream_type = "text/event-stream"
    reads_each_token = False  # Whether `whole` needs a delta for each token, as a stream has.

    def __init__(self, order: Order, model: str, is_streamed: bool) -> None:
        self.order, self.model, self.is_streamed = order, model, is_streamed

    @abstractmethod
    def whole(self, deltas: Iterable[Delta]) -> Json:
        """From all the deltas. Unless it `reads_each_token`, that is one for each answer."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[bytes]: ...

    @abstractmethod
    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The last event of a stream that has begun."""

    def keep_alive(self) -> bytes:
        """What a stream sends when it has been silent for long."""
        return b": keep-alive\n\n"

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


def prefill_and_decode_s(timings: Json) -> tuple[float, float]:
    """From a report's `timings`. An answer that has no token spent all its time on the prompt."""
    first_token_s = timings["ttft_s"] or timings["total_s"]
    return first_token_s - timings["queue_s"], timings["total_s"] - first_token_s


class Scores:
    """Tokens and their log-probabilities, as the APIs spell them."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer

    def bytes_of(self, token: int) -> bytes:
        if not self._tokenizer:
            return f"<{token}>".encode()
        return self._tokenizer.special_spelling(token).encode() or self._tokenizer.token_bytes(token)

    def name_of(self, token: int) -> str:
        """A token that is part of a character is spelled in escapes, so that no two look alike."""
        try:
            return (data := self.bytes_of(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def entry(self, token: Token, has_ids: bool = False) -> msgspec.Raw:
        """Encoded to JSON right away, because dictionaries would take ten times the memory."""

        def scored(token_id: int, logprob: float) -> Json:
            spelled = {"token": self.name_of(token_id), "logprob": logprob, "bytes": list(self.bytes_of(token_id))}
            return spelled | {"id": token_id} if has_ids else spelled

        top = [scored(*each) for each in top_pairs(token.top)]
        return msgspec.Raw(msgspec.json.encode(scored(token.id, token.logprob) | {"top_logprobs": top}))


def top_pairs(top: Top | None) -> Iterator[tuple[int, float]]:
    return zip(top.ids.tolist(), top.logprobs.tolist(), strict=True) if top else iter(())


def json_line(data: Any) -> bytes:
    """Unicode line separators are escaped, because some clients split lines at them."""
    text = msgspec.json.encode(data)
    for char in "\x85\u2028\u2029":
        text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    return text + b"\n"


def event(data: Any, name: str = "") -> bytes:
    """A server-sent event."""
    name_line = f"event: {name}\n".encode() if name else b""
    return name_line + b"data: " + json_line(data) + b"\n"
