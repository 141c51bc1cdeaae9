"""The responses of OpenAI's chat and completions APIs."""

import codecs
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from colibri_jax.api.chats.chat import new_call_id
from colibri_jax.generation.answer import Completion
from colibri_jax.generation.likelihood import Top
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order, OrderBuilder
from colibri_jax.serve.wire import Delta, Scores, Writer, event, top_pairs
from colibri_jax.text.parsing import Part, joined
from colibri_jax.text.tools import Json

_ScoredToken = tuple[int, bytes, float | None, Top | None]  # A token's id, bytes, logprob and likeliest alternatives.


class _OpenAiWriter(Writer):
    kinds: tuple[str, str]  # Of a whole response, and of a chunk.

    def __init__(
        self, order: Order, builder: OrderBuilder, is_streamed: bool, sends_usage: bool, is_scored: bool
    ) -> None:
        super().__init__(order, builder.name, is_streamed)
        self._tokenizer, self._sends_usage, self._is_scored = builder.prompts.tokenizer, sends_usage, is_scored
        self._scores = Scores(self._tokenizer)
        self._head = {
            "id": order.id,
            "object": self.kinds[is_streamed],
            "created": int(time.time()),
            "model": builder.name,
        }
        self._ended: dict[int, Completion] = {}

    def whole(self, deltas: Iterable[Delta]) -> Json:
        deltas = list(deltas)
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
        return event(error.body("openai"))

    @abstractmethod
    def _choice(self, delta: Delta) -> Json: ...

    def _summary(self, completions: Sequence[Completion]) -> Json:
        (prompt, cached), written = self.prompt_counts(completions), sum(len(each.token_ids) for each in completions)
        usage = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}} | self.report(completions)


class ChatWriter(_OpenAiWriter):
    kinds = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        order: Order,
        builder: OrderBuilder,
        is_streamed: bool,
        sends_usage: bool,
        is_scored: bool,
        custom_tools: Collection[str],
        uses_functions: bool,
    ) -> None:
        """With `uses_functions`, a call has the API's older form."""
        super().__init__(order, builder, is_streamed, sends_usage, is_scored)
        self._custom_tools, self._uses_functions = custom_tools, uses_functions
        self._called: dict[int, list[str]] = defaultdict(list)  # The tools that each answer has called.

    def _choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": ""} if delta.is_first else {}
        calls: list[Json] = []
        for kind, text in joined(delta.parts):
            if kind in ("text", "reasoning"):
                key = "content" if kind == "text" else "reasoning_content"
                message[key] = message.get(key, "") + text
            else:
                self._add_to_calls(calls, self._called[delta.number], Part(kind, text))
        if calls:
            message |= {"function_call": calls[0]["function"]} if self._uses_functions else {"tool_calls": calls}
            message |= {"content": None} if message.get("content") == "" else {}
        reason = delta.completion and delta.completion.finish_reason
        if reason == "stop" and self._called[delta.number]:
            reason = "function_call" if self._uses_functions else "tool_calls"
        is_scored = self._is_scored and (delta.spoken or not self.is_streamed)
        return {
            "index": delta.number,
            "delta" if self.is_streamed else "message": message,
            "logprobs": {"content": list(map(self._scores.entry, delta.spoken))} if is_scored else None,
            "finish_reason": reason,
        }

    def _add_to_calls(self, calls: list[Json], called: list[str], part: Part) -> None:
        if part.kind == "call":
            called.append(part.text)
        kind, key = ("custom", "input") if called[-1] in self._custom_tools else ("function", "arguments")
        place = {"index": len(called) - 1} if self.is_streamed else {}
        if part.kind == "call":
            calls.append(place | {"id": new_call_id(), "type": kind, kind: {"name": part.text, key: ""}})
        elif calls:
            calls[-1][kind][key] = part.text
        else:
            calls.append(place | {kind: {key: part.text}})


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
            pieces = (
                tokenizer.pieces(prompt, shows_bos=False) if tokenizer else list(map(self._scores.bytes_of, prompt))
            )
            text = b"".join(pieces).decode(errors="replace") + text
            if scores := answer.prompt_scores:
                tops = map(scores.top, range(len(prompt) - 1))
                places += zip(prompt, pieces, [None, *scores.logprobs.tolist()], [None, *tops], strict=True)
        # An evaluation echoes its prompt and asks for one token, and then drops the last place whatever that is.
        written = delta.tokens if self._echoes else delta.spoken
        places += [(token.id, self._scores.bytes_of(token.id), token.logprob, token.top) for token in written]
        return {
            "index": delta.number,
            "text": text,
            "logprobs": self._scored(delta.number, places)
            if self._is_scored and (places or not self.is_streamed)
            else None,
            "finish_reason": delta.completion and delta.completion.finish_reason,
        }

    def _scored(self, index: int, places: Sequence[_ScoredToken]) -> Json:
        scored: dict[str, list[Any]] = {key: [] for key in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}
        for token, piece, logprob, top in places:
            # Worst first, so that of two tokens with one spelling the likelier stays. The token itself is always there.
            pairs = sorted({token: logprob or 0, **dict(top_pairs(top))}.items(), key=lambda pair: pair[1])
            best = dict(reversed({self._scores.name_of(each): value for each, value in pairs}.items()))
            scored["tokens"].append(self._scores.name_of(token))
            scored["token_logprobs"].append(logprob)
            scored["top_logprobs"].append(None if logprob is None else msgspec.Raw(msgspec.json.encode(best)))
            scored["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(piece))
        return scored
