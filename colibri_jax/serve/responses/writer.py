"""A response, and the events that build it."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from colibri_jax.api.chats.chat import new_call_id, parsed_arguments
from colibri_jax.generation.answer import Completion, Token
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import Order, OrderBuilder
from colibri_jax.serve.responses.items import Callee, sealed
from colibri_jax.serve.responses.stored import Stored
from colibri_jax.serve.wire import Delta, Scores, Writer, event
from colibri_jax.text.parsing import Kind, joined
from colibri_jax.text.tools import Json

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# For each type of item: the name of the events that bring its text, and that text's key in the last of them.
_TEXT_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}

_Event = tuple[str, Json]


def response_of_item(item_id: str) -> str:
    """An item's id holds its response's."""
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


@dataclass(frozen=True)
class Echo:
    """What a response needs of its request."""

    keys: Mapping[str, msgspec.Raw]  # It repeats these.
    callees: Mapping[str, Callee]
    previous_id: str | None
    input: bytes | None  # The request's own items, if the response is to be stored.
    summarizes: bool  # The reasoning is its own summary, for clients that show nothing else.
    seals: bool
    is_scored: bool


@dataclass
class _OpenItem:
    type: str
    head: Json  # The keys that do not change.
    pieces: list[str] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)


class ResponseWriter(Writer):
    reads_each_token = True

    def __init__(self, order: Order, builder: OrderBuilder, is_streamed: bool, echo: Echo) -> None:
        super().__init__(order, builder.name, is_streamed)
        self._echo, self._stored, self._scores = echo, builder.stored, Scores(builder.prompts.tokenizer)
        self._created_at, self._numbers, self._has_begun = int(time.time()), itertools.count(), False
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
        self._held: list[Token] = []  # Tokens whose text the parser has not given yet.
        self._reasoning_tokens = 0

    def whole(self, deltas: Iterable[Delta]) -> Json:
        completion = None
        for delta in deltas:
            list(self._take(delta))
            completion = delta.completion
        assert completion
        list(self._close(completion))
        return self._finished(completion)

    def events(self, delta: Delta) -> Iterator[bytes]:
        yield from self._beginning()
        yield from itertools.starmap(self._event, self._take(delta))

    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        yield from itertools.starmap(self._event, self._close(completions[0]))
        response = self._finished(completions[0])
        yield self._event(response["status"], {"response": response})

    def keep_alive(self) -> bytes:
        """Codex's timer is reset by events only, and not by comments."""
        return b"".join(self._beginning()) or self._event("in_progress", {"response": self._response("in_progress")})

    def failure(self, error: ApiError) -> bytes:
        fault = {"code": error.code or "server_error", "message": str(error)}
        return self._event("failed", {"response": self._response("failed") | {"error": fault}})

    def _beginning(self) -> Iterator[bytes]:
        if not self._has_begun:
            self._has_begun = True
            for name in "created", "in_progress":
                yield self._event(name, {"response": self._response("in_progress")})

    def _take(self, delta: Delta) -> Iterator[_Event]:
        self._held += delta.spoken
        for kind, text in joined(delta.parts):
            item_type = {"text": "message", "reasoning": "reasoning"}.get(kind)
            if kind == "call" or (item_type and not (self._open and self._open.type == item_type)):
                yield from self._close(None)
                yield from self._begin_item(kind, text)
                self._held = _last_covering(self._held, text)  # What came between two items is in neither.
            if kind == "reasoning":
                self._reasoning_tokens += len(self._held)
            if kind != "call":
                yield from self._extend(text, self._held)
            self._held = []

    def _begin_item(self, kind: Kind, name: str) -> Iterator[_Event]:
        head: Json = {"type": "message", "role": "assistant"} if kind == "text" else {"type": "reasoning"}
        if kind == "call":
            callee = self._echo.callees.get(name, Callee("function_call", name))
            head = {"type": callee.kind, "call_id": new_call_id()}
            head |= {"execution": "client"} if callee.kind == "tool_search_call" else {"name": callee.name}
            head |= {"namespace": callee.namespace} if callee.namespace else {}
        own_id = f"{_ID_PREFIXES[head['type']]}_{self.order.id.removeprefix('resp_')}_{len(self._output)}"
        self._open = item = _OpenItem(head["type"], {"id": own_id} | head)
        yield "output_item.added", {"output_index": len(self._output), "item": self._item(item, "in_progress")}
        if kind != "call":
            yield "content_part.added", self._place(item) | {"part": self._part(item)}
        if self._is_summarized(item):
            yield "reasoning_summary_part.added", self._summary_place(item) | {"part": _summary("")}

    def _extend(self, text: str, tokens: Sequence[Token]) -> Iterator[_Event]:
        item = self._open
        assert item
        item.pieces.append(text)
        scored = {}
        if item.type == "message":
            scored = {"logprobs": list(map(self._scores.entry, tokens)) if self._echo.is_scored else []}
            item.logprobs += scored["logprobs"]
        if item.type in _TEXT_EVENTS:
            yield f"{_TEXT_EVENTS[item.type][0]}.delta", self._place(item) | {"delta": text} | scored
        if self._is_summarized(item):
            yield "reasoning_summary_text.delta", self._summary_place(item) | {"delta": text}

    def _close(self, completion: Completion | None) -> Iterator[_Event]:
        """End the open item. `completion` is given if that is the last."""
        if not (item := self._open):
            return
        text = "".join(item.pieces)
        if item.type in _TEXT_EVENTS:
            name, key = _TEXT_EVENTS[item.type]
            scored = {"logprobs": item.logprobs} if item.type == "message" else {}
            yield f"{name}.done", self._place(item) | {key: text} | scored
        if self._is_summarized(item):
            yield "reasoning_summary_text.done", self._summary_place(item) | {"text": text}
            yield "reasoning_summary_part.done", self._summary_place(item) | {"part": _summary(text)}
        if item.type in ("message", "reasoning"):
            yield "content_part.done", self._place(item) | {"part": self._part(item)}
        is_cut = completion is not None and completion.finish_reason == "length"
        done = self._item(item, "incomplete" if is_cut else "completed")
        yield "output_item.done", {"output_index": len(self._output), "item": done}
        self._output.append(done)
        self._open = None

    def _item(self, item: _OpenItem, status: str) -> Json:
        text, has_ended = "".join(item.pieces), status != "in_progress"
        body: Json = {"content": [self._part(item)] if has_ended else []}
        if item.type == "reasoning":
            body["summary"] = [_summary(text)] if has_ended and self._echo.summarizes else []
            body |= {"encrypted_content": sealed(text)} if has_ended and self._echo.seals else {}
        elif item.type == "tool_search_call":
            body = {"arguments": parsed_arguments(text) or {}}
        elif item.type != "message":
            body = {_TEXT_EVENTS[item.type][1]: text}
        return item.head | body | {"status": status}

    def _part(self, item: _OpenItem) -> Json:
        if item.type == "reasoning":
            return {"type": "reasoning_text", "text": "".join(item.pieces)}
        return {"type": "output_text", "text": "".join(item.pieces), "annotations": [], "logprobs": item.logprobs}

    def _is_summarized(self, item: _OpenItem) -> bool:
        return item.type == "reasoning" and self._echo.summarizes

    def _place(self, item: _OpenItem) -> Json:
        place = {"item_id": item.head["id"], "output_index": len(self._output)}
        return place | ({"content_index": 0} if item.type in ("message", "reasoning") else {})

    def _summary_place(self, item: _OpenItem) -> Json:
        return {"item_id": item.head["id"], "output_index": len(self._output), "summary_index": 0}

    def _response(self, status: str) -> dict[str, Any]:
        head = {"id": self.order.id, "object": "response", "created_at": self._created_at, "model": self.model}
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return head | {"status": status, "output": self._output} | unknown | dict(self._echo.keys)

    def _finished(self, completion: Completion) -> Json:
        """It is stored before the client can know that it has ended."""
        is_cut, written = completion.finish_reason == "length", len(completion.token_ids)
        response = self._response("incomplete" if is_cut else "completed") | self.report([completion])
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        response["completed_at"] = None if is_cut else int(time.time())
        response["usage"] = {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": completion.prompt_tokens + written,
        }
        if (own_input := self._echo.input) is not None:
            output = msgspec.json.encode(list(map(_without_logprobs, self._output)))
            stored = Stored(self._echo.previous_id, own_input, output)
            self._stored.put(self.order.id, stored, msgspec.json.encode(response))
        return response

    def _event(self, name: str, fields: Json) -> bytes:
        kind = f"response.{name}"
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _last_covering(tokens: list[Token], text: str) -> list[Token]:
    """The last tokens, from the one in which `text` begins."""
    start, covered = len(tokens), 0
    while start and (covered < len(text) or not tokens[start - 1].text):  # A token without text begins a character.
        start -= 1
        covered += len(tokens[start].text)
    return tokens[start:]


def _without_logprobs(item: Json) -> Json:
    return (
        item | {"content": [part | {"logprobs": []} for part in item["content"]]} if item["type"] == "message" else item
    )


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}
