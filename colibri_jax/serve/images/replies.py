"""Send the pictures that were made. Base64 is written piece by piece, so only the file is held."""

import asyncio
import base64
import io
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import msgspec
from starlette.types import Send

from colibri_jax.api.runtime import Runtime
from colibri_jax.plan.footprint import MADE_PICTURES_BYTES
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.images.requests import ImageOrder
from colibri_jax.serve.metrics import Metrics
from colibri_jax.serve.orders import new_id
from colibri_jax.serve.pace import Pace
from colibri_jax.serve.replies import PIECE_BYTES, Reply
from colibri_jax.serve.service import Service
from colibri_jax.serve.wire import event
from colibri_jax.text.tools import Json

if TYPE_CHECKING:
    from colibri_jax.generation.painting.request import Painting

PIXEL_BYTES = 8  # As an image, and as a file.


class ImageReply(Reply):
    """A stream tells of each step in a comment, which clients pass over, and has an event for each picture."""

    def __init__(self, service: Service, pace: Pace, metrics: Metrics, runtime: Runtime, order: ImageOrder) -> None:
        super().__init__(service, pace, metrics, new_id("image-"), order.jobs, dict, runtime)
        self._order, self.is_streamed, self._pictures = order, order.is_streamed, order.edited
        if self.is_streamed:
            self._content_type = "text/event-stream"
        pixels, most = sum(job.size[0] * job.size[1] for job in order.jobs), MADE_PICTURES_BYTES // PIXEL_BYTES
        if pixels > most:
            raise ApiError(f"That asks for {pixels:,} pixels; the limit is {most:,}. Ask for fewer pictures.", "n")
        self._response_bytes = PIXEL_BYTES * pixels

    def _summary(self) -> str:
        return "; ".join(
            f"{job.size[0]}x{job.size[1]}, {job.steps_done} of {job.sketch.steps} steps, seed {job.seed}"
            for job in self._order.jobs
        )

    @asynccontextmanager
    async def _memory(self) -> AsyncIterator[None]:
        async with self._service.made_pictures.holding(self._response_bytes):
            yield

    async def _send(self, send: Send) -> None:
        if not self.is_streamed:
            await super()._send(send)
            return
        ending = b""
        try:
            for job in self._order.jobs:
                await self._stream(send, job)
        except Exception as error:
            if not self._has_begun:
                raise
            ending = event(self._service.api_error(error).body("openai"))
        await self._write(send, ending, is_last=True)

    async def _stream(self, send: Send, job: "Painting") -> None:
        while not (job.has_ended or self._is_disconnected):
            await self._wait(self._service.serving.keep_alive_s or None)
            await self._write(send, b": step %d of %d\n\n" % (job.steps_done, job.sketch.steps))
        self._raise_if_failed()
        if not self._is_disconnected:
            kind = f"{self._order.event}.completed"
            await self._write(send, f"event: {kind}\ndata: ".encode())
            keys = {"type": kind, "created_at": int(time.time()), "quality": "auto"}
            keys["background"] = "opaque" if self._order.is_opaque else "auto"
            await self._write_picture(send, job, keys | self._about([job]))
            await self._write(send, b"\n\n")

    async def _send_whole(self, send: Send) -> None:
        head = {"created": int(time.time()), **self._about(self._order.jobs), "data": []}
        await self._write(send, msgspec.json.encode(head).removesuffix(b"]}"))
        for index, job in enumerate(self._order.jobs):
            await self._write(send, b"," if index else b"")
            await self._write_picture(send, job, {})
        await self._write(send, b"]}", is_last=True)

    async def _write_picture(self, send: Send, job: "Painting", keys: Json) -> None:
        order = self._order
        data = await asyncio.to_thread(_file_of, job, order)
        is_url = order.as_url and not self.is_streamed
        keys |= {
            "seed": job.seed,
            **({"url": f"data:image/{order.output_format};base64,"} if is_url else {"b64_json": ""}),
        }
        await self._write(send, msgspec.json.encode(keys).removesuffix(b'"}'))
        for piece in _in_base64(data):
            await self._write(send, piece)
        await self._write(send, b'"}')

    def _about(self, jobs: list["Painting"]) -> Json:
        first = jobs[0]
        text_tokens, image_tokens = first.sketch.text_tokens, first.sketch.prefix_rows - first.sketch.text_tokens
        made_tokens = len(jobs) * first.sketch.grid.tokens
        usage = {
            "input_tokens": text_tokens + image_tokens,
            "input_tokens_details": {"text_tokens": text_tokens, "image_tokens": image_tokens},
            "output_tokens": made_tokens,
            "total_tokens": text_tokens + image_tokens + made_tokens,
        }
        return {"size": "{}x{}".format(*first.size), "output_format": self._order.output_format, "usage": usage}


def _file_of(job: "Painting", order: ImageOrder) -> memoryview:
    from colibri_jax.pictures.pixels import on_white

    assert job.image
    image, job.image = on_white(job.image) if order.is_opaque else job.image, None
    image.save(file := io.BytesIO(), order.output_format, quality=order.quality)
    return file.getbuffer()


def _in_base64(data: memoryview) -> Iterator[bytes]:
    step = PIECE_BYTES // 4 * 3
    return (base64.b64encode(data[start : start + step]) for start in range(0, len(data), step))
