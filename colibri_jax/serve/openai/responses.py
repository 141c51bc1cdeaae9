"""The responses of OpenAI's chat and completions APIs."""

import codecs
import secrets
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from colibri_jax.generation.answer import Completion, Token
from colibri_jax.generation.likelihood import Top
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order, OrderBuilder
from colibri_jax.serve.wire import Delta, Writer, event
from colibri_jax.text.parsing import joined
from colibri_jax.text.tools import Json

_ScoredToken = tuple[int, bytes, float | None, Top | None]  # A token's id, bytes, logprob and likeliest alternatives.


class _OpenAiWriter(Writer):
    kinds: tuple[str, str]  # Of a whole response, and of a chunk.

    def __init__(
        self, order: Order, builder: OrderBuilder, is_streamed: bool, sends_usage: bool, is_scored: bool
    ) -> None:
        super().__init__(order, builder.name, is_streamed)
        self._tokenizer, self._sends_usage, self._is_scored = builder.prompts.tokenizer, sends_usage, is_scored
        self._head = {
            "id": order.id,
            "object": self.kinds[is_streamed],
            "created": int(time.time()),
            "model": builder.name,
        }
        self._ended: dict[int, Completion] = {}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        completions = [delta.completion for delta in deltas if delta.completion]
        return self._head | {"choices": list(map(self._choice, deltas))} | self._summary(completions)

    def events(self, delta: Delta) -> Iterator[bytes]:
        """The chunk that ends the last answer has the usage, unless a chunk of its own was asked for."""
        if delta.completion and delta.tokens:
            yield from self.events(delta._replace(completion=None))
            delta = delta._replace(tokens=(), parts=(), is_first=False)
        if delta.completion:
            self._ended[delta.number] = delta.completion
        if delta.is_first or delta.parts or delta.completion or self._is_scored:
            chunk = self._head | {"choices": [self._choice(delta)]}
            if self._sends_usage:
                chunk["usage"] = None
            elif len(self._ended) == len(self.order.answers):
                chunk |= self._summary([self._ended[index] for index in sorted(self._ended)])
            yield event(chunk)

    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        if self._sends_usage:
            yield event(self._head | {"choices": []} | self._summary(completions))
        yield b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body(is_anthropic=False))

    @abstractmethod
    def _choice(self, delta: Delta) -> Json: ...

    def _summary(self, completions: Sequence[Completion]) -> Json:
        (prompt, cached), written = self.prompt_counts(completions), sum(len(each.token_ids) for each in completions)
        usage = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}} | self.report(completions)

    def _bytes(self, token: int) -> bytes:
        if not self._tokenizer:
            return f"<{token}>".encode()
        return self._tokenizer.special_spelling(token).encode() or self._tokenizer.token_bytes(token)

    def _name(self, token: int) -> str:
        """A token that is part of a character is spelled in escapes, so that no two look alike."""
        try:
            return (data := self._bytes(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatWriter(_OpenAiWriter):
    kinds = "chat.completion", "chat.completion.chunk"

    def __init__(
        self, order: Order, builder: OrderBuilder, is_streamed: bool, sends_usage: bool, is_scored: bool
    ) -> None:
        super().__init__(order, builder, is_streamed, sends_usage, is_scored)
        self._calls: Counter[int] = Counter()

    def _choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": ""} if delta.is_first else {}
        for kind, text in joined(delta.parts):
            if kind in ("text", "reasoning"):
                key = "content" if kind == "text" else "reasoning_content"
                message[key] = message.get(key, "") + text
                continue
            calls = message.setdefault("tool_calls", [])
            if kind == "call":
                self._calls[delta.number] += 1
            place = {"index": self._calls[delta.number] - 1} if self.is_streamed else {}
            if kind == "call":  # Mistral's template insists on nine letters or digits.
                named = {"name": text, "arguments": ""}
                calls.append(place | {"id": secrets.token_hex(5)[:9], "type": "function", "function": named})
            elif calls:
                calls[-1]["function"]["arguments"] = text
            else:
                calls.append(place | {"function": {"arguments": text}})
        if "tool_calls" in message and message.get("content") == "":
            message["content"] = None
        reason = delta.completion and delta.completion.finish_reason
        return {
            "index": delta.number,
            "delta" if self.is_streamed else "message": message,
            "logprobs": {"content": list(map(self._scored, delta.tokens))}
            if self._is_scored and delta.tokens
            else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[delta.number] else reason,
        }

    def _scored(self, token: Token) -> msgspec.Raw:
        """Encoded to JSON right away, because dictionaries would take ten times the memory."""

        def entry(token_id: int, logprob: float) -> Json:
            return {"token": self._name(token_id), "logprob": logprob, "bytes": list(self._bytes(token_id))}

        top = [entry(*each) for each in _pairs(token.top)]
        return msgspec.Raw(msgspec.json.encode(entry(token.id, token.logprob) | {"top_logprobs": top}))


class TextWriter(_OpenAiWriter):
    kinds = "text_completion", "text_completion"

    def __init__(
        self, order: Order, builder: OrderBuilder, is_streamed: bool, sends_usage: bool, is_scored: bool, echoes: bool
    ) -> None:
        super().__init__(order, builder, is_streamed, sends_usage, is_scored)
        self._echoes, self._offsets = echoes, Counter[int]()
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )

    def _choice(self, delta: Delta) -> Json:
        text, answer = "".join(part.text for part in delta.parts), delta.answer
        places: list[_ScoredToken] = []
        if delta.is_first and self._echoes:
            prompt, tokenizer = answer.prompt, self._tokenizer
            pieces = tokenizer.pieces(prompt, shows_bos=False) if tokenizer else list(map(self._bytes, prompt))
            text = b"".join(pieces).decode(errors="replace") + text
            if scores := answer.prompt_scores:
                tops = map(scores.top, range(len(prompt) - 1))
                places += zip(prompt, pieces, [None, *scores.logprobs.tolist()], [None, *tops], strict=True)
        places += [(token.id, self._bytes(token.id), token.logprob, token.top) for token in delta.tokens]
        return {
            "index": delta.number,
            "text": text,
            "logprobs": self._scored(delta.number, places) if self._is_scored and places else None,
            "finish_reason": delta.completion and delta.completion.finish_reason,
        }

    def _scored(self, index: int, places: Sequence[_ScoredToken]) -> Json:
        scored: dict[str, list[Any]] = defaultdict(list)
        for token, piece, logprob, top in places:
            # Worst first, so that of two tokens with one spelling the likelier stays. The token itself is always there.
            pairs = sorted({token: logprob or 0, **dict(_pairs(top))}.items(), key=lambda pair: pair[1])
            best = dict(reversed({self._name(each): value for each, value in pairs}.items()))
            scored["tokens"].append(self._name(token))
            scored["token_logprobs"].append(logprob)
            scored["top_logprobs"].append(None if logprob is None else msgspec.Raw(msgspec.json.encode(best)))
            scored["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(piece))
        return scored


def _pairs(top: Top | None) -> Iterator[tuple[int, float]]:
    return zip(top.ids.tolist(), top.logprobs.tolist(), strict=True) if top else iter(())
