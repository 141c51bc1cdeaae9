"""The responses of Ollama's API. A stream is one JSON object on each line."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from colibri_jax.api.chats.chat import new_call_id, parsed_arguments
from colibri_jax.generation.answer import Completion
from colibri_jax.pictures.tokens import of_text
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order, OrderBuilder
from colibri_jax.serve.wire import Delta, Scores, Writer, json_line, prefill_and_decode_s
from colibri_jax.text.parsing import Part, joined
from colibri_jax.text.tools import Json

NANOSECONDS = 1_000_000_000


def idle_response(model: str) -> Json:
    """To a request without a prompt, which asks only that the model be loaded."""
    return {"model": model, "created_at": datetime.now(UTC), "done": True, "done_reason": "load"}


class _OllamaWriter(Writer):
    stream_type = "application/x-ndjson"

    def __init__(self, order: Order, builder: OrderBuilder, model: str, is_streamed: bool, is_scored: bool) -> None:
        super().__init__(order, model or builder.name, is_streamed)
        self._scores = Scores(builder.prompts.tokenizer) if is_scored else None

    def whole(self, deltas: Iterable[Delta]) -> Json:
        (delta,) = deltas
        assert delta.completion
        return self._piece(delta) | self._ending(delta.completion)

    def events(self, delta: Delta) -> Iterator[bytes]:
        piece = self._piece(delta)
        has_news = any(piece[key] != empty for key, empty in self._body([], False).items())
        if has_news or "logprobs" in piece:
            yield json_line(piece)

    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        yield json_line(self._empty() | self._ending(completions[0]))

    def keep_alive(self) -> bytes:
        return json_line(self._empty())

    def failure(self, error: ApiError) -> bytes:
        return json_line(error.body("ollama"))

    @abstractmethod
    def _body(self, parts: Sequence[Part], is_last: bool) -> Json: ...

    def _empty(self) -> Json:
        return {"model": self.model, "created_at": datetime.now(UTC), **self._body([], False), "done": False}

    def _piece(self, delta: Delta) -> Json:
        piece = self._empty() | self._body(joined(delta.parts), delta.completion is not None)
        if self._scores and delta.spoken:
            piece["logprobs"] = list(map(self._scores.entry, delta.spoken))
        return piece

    def _ending(self, completion: Completion) -> Json:
        report = self.report([completion])
        timings = report["timings"]
        prefill_s, decode_s = prefill_and_decode_s(timings)
        seconds = {
            "total_duration": timings["total_s"],
            "load_duration": timings["queue_s"],
            "prompt_eval_duration": prefill_s,
            "eval_duration": decode_s,
        }
        counts = {"prompt_eval_count": completion.prompt_tokens, "eval_count": len(completion.token_ids)}
        # None is 0, since clients divide by them.
        durations = {key: max(round(value * NANOSECONDS), 1) for key, value in seconds.items()}
        return {"done": True, "done_reason": completion.finish_reason} | counts | durations | report


def _text_of(parts: Sequence[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def _thinking(parts: Sequence[Part]) -> Json:
    return {"thinking": text} if (text := _text_of(parts, "reasoning")) else {}


class ChatWriter(_OllamaWriter):
    """This API has arguments as an object, so a call is sent once it is whole. One that never is stays unsent."""

    def __init__(self, order: Order, builder: OrderBuilder, model: str, is_streamed: bool, is_scored: bool) -> None:
        super().__init__(order, builder, model, is_streamed, is_scored)
        self._open: list[str] = []  # The name and the arguments so far of the call that is being written.
        self._call_count, self._ignore = 0, builder.ignore

    def _body(self, parts: Sequence[Part], is_last: bool) -> Json:
        calls: list[Json] = []
        for kind, text in parts:
            if kind != "arguments":
                calls += self._finish_call()
            if kind in ("call", "arguments"):
                self._open.append(text)
        calls += self._finish_call() if is_last else []
        message = {"role": "assistant", "content": _text_of(parts, "text")} | _thinking(parts)
        return {"message": message | ({"tool_calls": calls} if calls else {})}

    def _finish_call(self) -> list[Json]:
        if not self._open:
            return []
        (name, *pieces), self._open = self._open, []
        if not pieces or (arguments := parsed_arguments("".join(pieces))) is None:
            self._ignore("a call whose arguments were cut short or are not JSON", "Ollama's API cannot carry it")
            return []
        self._call_count += 1
        return [
            {"id": new_call_id(), "function": {"index": self._call_count - 1, "name": name, "arguments": arguments}}
        ]


class GenerateWriter(_OllamaWriter):
    def __init__(
        self, order: Order, builder: OrderBuilder, model: str, is_streamed: bool, is_scored: bool, has_context: bool
    ) -> None:
        super().__init__(order, builder, model, is_streamed, is_scored)
        self._has_context = has_context

    def _body(self, parts: Sequence[Part], is_last: bool) -> Json:
        return {"response": _text_of(parts, "text")} | _thinking(parts)

    def _ending(self, completion: Completion) -> Json:
        context = (
            {"context": [*of_text(self.order.answers[0].prompt), *completion.token_ids]} if self._has_context else {}
        )
        return super()._ending(completion) | context
