"""One layer's routed experts, wherever they are computed: on the device, on the host, or by other shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.distributed.peers import Peer, Work
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.weights import Weights
from colibri_jax.models.family import Routed
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers

HOST_COMPUTE_TOKENS = 16  # For more, an upload costs less than the CPU's products do.


@dataclass
class ExpertRunner:
    outline: Outline
    functions: Functions
    weights: Weights
    tiers: Tiers
    on_host: Functions | None  # With `host_compute`.
    peers: list[Peer] = field(default_factory=list)

    def run(
        self,
        layer: int,
        count: int,
        routed: Routed,
        guess: Array | NDArray[np.int32] | None,
        outputs: Array,
        blocks: Sequence[int],
        ahead: Sequence[int],
    ) -> Array:
        """Each output is computed in one place and only moved afterwards, so the sum that follows is the same."""
        host = self.on_host if count <= HOST_COMPUTE_TOKENS else None

        def on_device(outputs: Array, blocks: Sequence[int]) -> Array:
            return self.functions.experts(outputs, routed.x, routed.routing.experts, self.weights.experts(blocks))

        if not (self.peers or host):
            return self.tiers.fold(blocks, on_device, outputs, ahead=ahead)
        x, picks = np.asarray(routed.x), np.asarray(routed.routing.experts)
        work = Work(layer, count, x, picks, None if guess is None else np.asarray(guess))
        pending = [peer(work) for peer in self.peers]
        share, first = self.outline.share, self.outline.stages.experts[layer].start
        is_elsewhere, bits = picks % share.among != share.number, np.zeros(outputs.shape, np.int32)

        def on_host(blocks: Sequence[int]) -> None:
            assert host
            own = host.experts(host.zeros(bits.shape, np.float32), x, picks, self.weights.experts(blocks, on_host=True))
            np.add(bits, np.asarray(own).view(np.int32), out=bits)
            is_elsewhere[np.isin(picks + first, blocks)] = True

        outputs = self.tiers.fold(blocks, on_device, outputs, ahead=ahead, on_host=on_host if host else None)
        for done in (each.result() for each in pending):
            bits += done.bits
            self.tiers.count_elsewhere(*done.traffic.tolist())
        return self.functions.merge(outputs, bits.view(np.float32), is_elsewhere) if is_elsewhere.any() else outputs
