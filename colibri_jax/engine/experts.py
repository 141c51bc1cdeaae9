"""One layer's routed experts, wherever they are computed: on the device, on the host, or by other shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.distributed.peers import Peer, Work
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.lookahead import Lookahead, Picks
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.weights import Weights
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers

HOST_COMPUTE_TOKENS = 16  # For more, an upload costs less than the CPU's products do.


@dataclass(frozen=True)
class ExpertRunner:
    outline: Outline
    functions: Functions
    host_functions: Functions | None  # With `host_compute`.
    weights: Weights
    tiers: Tiers
    lookahead: Lookahead
    usage: Usage
    peers: list[Peer] = field(default_factory=list)

    def run(
        self,
        layer: int,
        count: int,
        x: Array | NDArray[np.float32],
        picks: Array | Picks,
        next_picks: Array | Picks | None,
        outputs: Array,
    ) -> Array:
        """`outputs`, with what each picked expert makes of its token.

        Each output is computed in one place and only moved afterwards, so their sum is the same wherever that is.
        """
        numpy_picks = np.asarray(picks)  # This waits for the router.
        numpy_next_picks = None if next_picks is None else np.asarray(next_picks)
        blocks = self.usage.record_experts(layer, numpy_picks[:count])
        ahead = self.lookahead.after_routing(
            layer, numpy_picks[:count], None if numpy_next_picks is None else numpy_next_picks[:count]
        )
        if vulkan := self.tiers.vulkan_tier:
            found, stage = np.zeros(outputs.shape, np.float32), self.outline.stages.experts[layer]
            real_picks = np.ascontiguousarray(numpy_picks[:count], np.int32)
            vulkan.compute(stage, blocks, ahead, np.ascontiguousarray(x, np.float32), real_picks, found)
            return self.functions.merge(outputs, found, np.ones(numpy_picks.shape, bool))
        spec, host = self.outline.layers[layer].experts, self.host_functions if count <= HOST_COMPUTE_TOKENS else None

        def on_device(outputs: Array, leased: Sequence[int]) -> Array:
            return self.functions.experts(outputs, spec, x, picks, self.weights.experts(leased))

        if not (self.peers or host):
            return self.tiers.fold(blocks, on_device, outputs, ahead=ahead)

        work = Work(layer, count, np.asarray(x), numpy_picks, numpy_next_picks)
        pending = [peer(work) for peer in self.peers]
        shard, first_block = self.outline.shard, self.outline.stages.experts[layer].start
        is_elsewhere = numpy_picks % shard.total != shard.number
        # Each output is zero in all places but one. Adding them as integers keeps every bit, even the sign of a zero.
        bits_from_elsewhere = np.zeros(outputs.shape, np.int32)

        def on_host(leased: Sequence[int]) -> None:
            assert host
            zeros, experts = (
                host.zeros(bits_from_elsewhere.shape, np.float32),
                self.weights.experts(leased, on_host=True),
            )
            bits_from_elsewhere[...] += np.asarray(host.experts(zeros, spec, work.x, numpy_picks, experts)).view(
                np.int32
            )
            is_elsewhere[np.isin(numpy_picks + first_block, leased)] = True

        outputs = self.tiers.fold(blocks, on_device, outputs, ahead=ahead, on_host=on_host if host else None)
        for future in pending:
            done = future.result()
            bits_from_elsewhere += done.bits
            self.tiers.count_elsewhere(*done.traffic.tolist())
        if not is_elsewhere.any():
            return outputs
        return self.functions.merge(outputs, bits_from_elsewhere.view(np.float32), is_elsewhere)

    def run_for_lead(self, work: Work) -> Array:
        """In any other shard: the outputs of its own experts, and zeros for the others."""
        zeros = self.functions.zeros((*work.picks.shape, self.outline.config.expert_width), np.float32)
        return self.run(work.layer, work.tokens, work.x, work.picks, work.next_picks, zeros)
