"""The responses of Anthropic's messages API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from colibri_jax.api.chats.chat import new_call_id, parsed_arguments
from colibri_jax.generation.answer import Completion
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order
from colibri_jax.serve.wire import Delta, Writer, event
from colibri_jax.text.parsing import Kind, joined
from colibri_jax.text.tools import Json

SIGNATURE = "colibri"  # Nothing checks it, but some clients drop a thinking block whose signature is empty.

# For each kind of part, its delta's type and key.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    def __init__(self, order: Order, model: str, is_streamed: bool) -> None:
        super().__init__(order, model, is_streamed)
        self._kinds: list[Kind] = []  # Of the blocks so far.

    def whole(self, deltas: Iterable[Delta]) -> Json:
        (delta,) = deltas
        blocks: list[Json] = []
        for kind, text in joined(delta.parts):
            if kind != "arguments":
                blocks.append(self._block(kind, text))
            else:  # If the arguments were cut short or garbled, the input stays empty.
                blocks[-1]["input"] = parsed_arguments(text) or {}
        assert delta.completion
        return (
            self._message(blocks, len(delta.tokens)) | self._ending(delta.completion) | self.report([delta.completion])
        )

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.is_first:
            yield _event("message_start", message=self._message([], 1))
        for kind, text in joined(delta.parts):
            if kind == "call" or (kind != "arguments" and self._kinds[-1:] != [kind]):
                yield from self._stop_block()
                block = self._block(kind, text if kind == "call" else "")
                yield _event("content_block_start", index=len(self._kinds) - 1, content_block=block)
            if kind != "call":
                name, key = _DELTAS[kind]
                yield _event("content_block_delta", index=len(self._kinds) - 1, delta={"type": name, key: text})

    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        yield from self._stop_block()
        usage = self._usage(len(completions[0].token_ids))
        yield _event("message_delta", delta=self._ending(completions[0]), usage=usage, **self.report(completions))
        yield _event("message_stop")

    def keep_alive(self) -> bytes:
        return super().keep_alive() + _event("ping")

    def failure(self, error: ApiError) -> bytes:
        return event(error.body("anthropic"), "error")

    def _block(self, kind: Kind, text: str) -> Json:
        self._kinds.append(kind)
        if kind == "call":
            return {"type": "tool_use", "id": new_call_id(), "name": text, "input": {}}
        return (
            {"type": "text", "text": text}
            if kind == "text"
            else {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
        )

    def _stop_block(self) -> Iterator[bytes]:
        if self._kinds[-1:] == ["reasoning"]:
            signed = {"type": "signature_delta", "signature": SIGNATURE}
            yield _event("content_block_delta", index=len(self._kinds) - 1, delta=signed)
        if self._kinds:
            yield _event("content_block_stop", index=len(self._kinds) - 1)

    def _message(self, blocks: list[Json], written: int) -> Json:
        head = {"id": self.order.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": blocks, "stop_reason": None, "stop_sequence": None, "usage": self._usage(written)}

    def _usage(self, written: int) -> Json:
        """In this API, the input's tokens are the sum of three counts."""
        answer = self.order.answers[0]
        return {
            "input_tokens": len(answer.prompt) - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }

    def _ending(self, completion: Completion) -> Json:
        stop = self.order.answers[0].stop_string
        reason = "stop_sequence" if stop else "tool_use" if "call" in self._kinds else "end_turn"
        if completion.finish_reason == "length":
            reason = "model_context_window_exceeded" if self.order.answers[0].has_filled_context else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop}


def _event(name: str, **fields: Any) -> bytes:
    return event({"type": name, **fields}, name)
