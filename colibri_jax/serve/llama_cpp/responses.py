"""The responses of llama.cpp's /completion and /infill."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from colibri_jax.generation.answer import Completion
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order, OrderBuilder
from colibri_jax.serve.wire import Delta, Scores, Writer, event, prefill_and_decode_s
from colibri_jax.text.tools import Json


class Reporting(NamedTuple):
    is_scored: bool
    has_tokens: bool
    is_truncated: bool
    fields: Sequence[str]  # If any, the response has these alone. `a/b` is the key b within a.


class CompletionWriter(Writer):
    def __init__(self, order: Order, builder: OrderBuilder, is_streamed: bool, reporting: Reporting) -> None:
        super().__init__(order, builder.name, is_streamed)
        self._reporting, self._scores = reporting, Scores(builder.prompts.tokenizer)

    def whole(self, deltas: Iterable[Delta]) -> Json:
        (delta,) = deltas
        assert delta.completion
        return self._chosen(self._piece(delta) | self._ending(delta.completion))

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.parts or delta.spoken:
            yield event(self._piece(delta))

    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        yield event(self._chosen({"index": 0, "content": "", "tokens": []} | self._ending(completions[0])))

    def failure(self, error: ApiError) -> bytes:
        return event(error.body("openai"))

    def _piece(self, delta: Delta) -> Json:
        tokens = [token.id for token in delta.spoken] if self.is_streamed or self._reporting.has_tokens else []
        piece = {"index": 0, "content": "".join(part.text for part in delta.parts), "tokens": tokens, "stop": False}
        if self._reporting.is_scored:
            piece["completion_probabilities"] = [self._scores.entry(token, has_ids=True) for token in delta.spoken]
        return piece

    def _ending(self, completion: Completion) -> Json:
        report, word, written = self.report([completion]), self.order.answers[0].stop_string, len(completion.token_ids)
        own = report["timings"]
        prefill_s, decode_s = prefill_and_decode_s(own)
        own |= {
            "cache_n": completion.cached_tokens,
            "prompt_n": completion.prompt_tokens - completion.cached_tokens,
            "prompt_ms": 1000 * prefill_s,
            "prompt_per_second": completion.prefill_tok_s or 0.0,
            "predicted_n": written,
            "predicted_ms": 1000 * decode_s,
            "predicted_per_second": completion.decode_tok_s or 0.0,
        }
        return report | {
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if completion.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "tokens_evaluated": completion.prompt_tokens,
            "tokens_cached": completion.cached_tokens,
            "tokens_predicted": written,
            "truncated": self._reporting.is_truncated or self.order.answers[0].has_filled_context,
        }

    def _chosen(self, response: Json) -> Json:
        found = {path: _at(response, path) for path in self._reporting.fields}
        return {path: value for path, value in found.items() if value is not None} if found else response


def _at(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
