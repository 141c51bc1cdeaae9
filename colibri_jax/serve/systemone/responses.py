"""The reply to typed questions, and a model's entry as TypeSafe's clients read it."""

import sys
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import Any

from starlette.types import Receive, Scope, Send

from colibri_jax.api.deciding import Inquiry
from colibri_jax.api.runtime import Runtime
from colibri_jax.generation.decision import Weighing
from colibri_jax.serve.metrics import Metrics
from colibri_jax.serve.orders import new_id
from colibri_jax.serve.pace import Pace
from colibri_jax.serve.replies import PIECE_BYTES, Reply
from colibri_jax.serve.service import Service
from colibri_jax.text.tools import Json


class SystemOneReply(Reply):
    """The questions stay in memory while it waits in the queue, so large ones are charged until it has been sent."""

    def __init__(self, service: Service, pace: Pace, metrics: Metrics, runtime: Runtime, inquiry: Inquiry) -> None:
        super().__init__(service, pace, metrics, new_id("req_"), inquiry.jobs, self._whole, runtime)
        self._model, self._inquiry = runtime.plan.model, inquiry
        self._id_headers["x-typesafe-request-id"] = self._name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held_bytes = await self._pace.run(self._held_bytes)
        is_small = held_bytes <= PIECE_BYTES
        async with nullcontext() if is_small else self._service.unreserved_memory(held_bytes, "Holding the questions"):
            await super().__call__(scope, receive, send)

    def _held_bytes(self) -> int:
        questions = self._inquiry.questions
        given_bytes = sum(_size([each.id, each.instructions, each.criteria]) for each in questions)
        return given_bytes + sum(job.choice_bytes for job in self._inquiry.jobs if isinstance(job, Weighing))

    def _whole(self) -> Json:
        found = self._inquiry.answers()
        return {
            "id": self._name,
            "model": self._model,
            "provider": "colibri",
            "answers": found.answers,
            "usage": found.usage | {"cost": 0},
            "truncated": found.truncated,
            "timings": {"total_s": found.total_s, "disk_read_bytes": found.disk_read_bytes, "hit_rate": found.hit_rate},
            "prefer_cached": found.prefer_cached,
        }


def model_card(name: str, own_name: str, started_at: float) -> Json:
    """A store does not know when its model was released, so the date is that of the server's start."""
    day = datetime.fromtimestamp(started_at, UTC).date()
    return {"name": name, "description": f"{own_name}, served by colibri.", "release_date": day}


def _size(value: Any) -> int:
    """The memory of a JSON value."""
    parts = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sys.getsizeof(value) + sum(map(_size, parts))
