"""Send an encoder's response. Vectors take five times their memory as JSON, so that is made piece by piece."""

from collections.abc import Iterator

import msgspec
from starlette.types import Send

from colibri_jax.api.runtime import Runtime
from colibri_jax.serve.encoders.requests import EncoderOrder
from colibri_jax.serve.metrics import Metrics
from colibri_jax.serve.pace import Pace
from colibri_jax.serve.replies import PIECE_BYTES, Reply, send_pieces
from colibri_jax.serve.service import Service


class EncoderReply(Reply):
    def __init__(self, service: Service, pace: Pace, metrics: Metrics, runtime: Runtime, order: EncoderOrder) -> None:
        super().__init__(service, pace, metrics, order.id, [order.job], order.head, runtime)
        self._order, self._kept_bytes = order, order.kept_bytes

    async def _send_whole(self, send: Send) -> None:
        pieces, has_begun, is_last = self._pieces(), False, False
        while not (is_last or self._is_disconnected):
            piece, is_last = await self._pace.run(lambda: next(pieces))
            if not has_begun:
                length = {"content-length": str(len(piece))} if is_last else {}
                await self._begin(send, {"content-type": "application/json"} | length)
                has_begun = True
            await send_pieces(send, piece, is_last)

    def _pieces(self) -> Iterator[tuple[bytes, bool]]:
        """Each with whether it is the last."""
        order = self._order
        piece = bytearray(msgspec.json.encode(order.head() | {order.key: []}).removesuffix(b"]}"))
        for place, item in enumerate(order.items()):
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece), False
                piece.clear()
            piece += (b"," if place else b"") + msgspec.json.encode(item)
        yield bytes(piece + b"]}"), True
