"""The time of a pass with the CUDA kernels. It follows tiers/native/cuda/device_tier.cc and handlers.cc."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from colibri_jax.kernels.cuda.launches import TILE
from colibri_jax.kernels.cuda.products import FEW_TOKENS
from colibri_jax.plan import footprint
from colibri_jax.plan.card_rates import CardRates
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.pass_time import COMPILE_S, EARLY_TOKENS, PYTHON_LAYER_S, HitCurve, PassModel, Step
from colibri_jax.tiers.native.cuda.staging import SHORT_TOKENS

# Nobody has measured these on a card.
LAUNCHES_S = 80e-6  # For a layer's kernels, which are about sixteen.
ROUND_TRIP_S = 40e-6  # For a layer that is not whole on the GPU: the host hears its picks, and answers with slots.
HOST_WAVE_S = 30e-6  # To start the CPU's threads on a layer's misses, and to send their outputs.
PYTHON_PASS_S = 400e-6  # To embed, to fetch the logits and to sample, at the pace of `PYTHON_STEPS_S`.

TOKENS_PER_READ = 3  # As in device_tier.cc: the CPU computes so many tokens with an expert while it reads it.


@dataclass
class _Cost:
    """Of some blocks, each used once."""

    nbytes: float = 0
    read_s: float = 0  # For the GPU to get through their bytes,
    token_s: float = 0  # for its arithmetic on each token of a prompt,
    host_s: float = 0  # and for the CPU to get through their bytes.


class _Misses(NamedTuple):
    seconds: float
    uploaded: float  # How many experts. The CPU computes the others.


@dataclass
class CardPassModel(PassModel):
    """The disk and the host's cache are as on a CPU."""

    card: CardRates

    def __post_init__(self) -> None:
        super().__post_init__()
        self.read_slowdown = 0  # The disk's reads do not compete for the GPU's memory.
        config, stages, device = self.outline.config, self.outline.stages, self.device
        self.dense, self.output = self._cost("dense"), self._cost("output")
        self.routed_layers, self.shard_experts = sum(map(bool, stages.experts)), config.experts / self.plan.shares
        self.expert = self._cost("expert", 1 / max(self.routed_layers * config.experts, 1))  # The mean one.
        self.upload_s = self.expert.nbytes / self.card.link.per_s  # Of that expert.
        # In layers' worth, the experts that are not hot on the GPU.
        self.hosted_layers = self.hosted_expert_bytes / max(self.shard_experts * self.expert.nbytes, 1)
        self.hosted_layers = min(self.hosted_layers, self.routed_layers)

        # Each size of block has its part of the cache slots. Experts in the ring may be used again.
        hosted_bytes = self.hosted_dense_bytes + self.hosted_expert_bytes
        ring_bytes = self.plan.device_ring_bytes
        holds_all = device.cache_slot_bytes + ring_bytes >= hosted_bytes
        self.kept_share = 1 if holds_all else device.cache_slot_bytes / hosted_bytes
        self.present_share = 1 if holds_all else (device.cache_slot_bytes + ring_bytes / 2) / hosted_bytes
        ring = device.placement.ring if device.placement else {}
        self.ring_experts = ring.get(int(self.cold_block_bytes), 0)

        hot = {*device.hot, range(0)}
        leased_layers = sum(not hot.issuperset(pair) for pair in zip(stages.dense, stages.experts, strict=True))
        self.launches_s = config.layers * LAUNCHES_S + leased_layers * ROUND_TRIP_S

    def decode(self, depth: int, hit_curve: HitCurve, is_first: bool = False) -> Step:
        card, kv_bytes = self.card, footprint.kv_bytes(self.outline, depth, self.plan.kv_dtype)
        disk_bytes, hits = self._disk_misses(kv_bytes, hit_curve, is_first)
        dense_bytes = (1 - self.kept_share) * self.hosted_dense_bytes
        picked_bytes = self.chosen * self.hosted_expert_bytes
        missed_bytes = (1 - hit_curve(self.present_share)) * picked_bytes
        if is_first:
            missed_bytes += self.fit.unwarmed_share * self.kept_share * self.hosted_expert_bytes / EARLY_TOKENS
        missed_bytes = min(max(missed_bytes, disk_bytes - dense_bytes), picked_bytes)

        picks = self.chosen * self.shard_experts
        layer = self._picked_experts(max(round(picks), 1), missed_bytes / max(picked_bytes, 1))
        uploaded_bytes = min(self.hosted_layers * layer.uploaded * self.expert.nbytes, missed_bytes)
        attended = footprint.attended_bytes(self.outline, depth, self.plan.kv_dtype)
        attention_s = max(attended / card.decode_bytes_s("f16"), self.attention_s(self.attention.of_token(depth)))
        device_s = self.dense.read_s + self.output.read_s + self.routed_layers * picks * self.expert.read_s
        device_s += attention_s
        waiting_s = max(self.hosted_layers * (layer.seconds - picks * self.expert.read_s), 0)
        overhead_s = self._overhead_s(1)
        dense_upload_s = self._unhidden_s(dense_bytes / card.link.per_s, device_s + overhead_s)

        parts: dict[str, float] = defaultdict(float)
        for name, seconds in [
            ("GPU memory bandwidth", device_s),
            ("launch overhead", overhead_s),
            (_miss_bound(uploaded_bytes, missed_bytes), waiting_s),
            ("the link", dense_upload_s),
        ]:
            parts[name] += seconds
        seconds, bound = self._with_disk_and_network(*_sum_and_largest(parts), disk_bytes, self._network_s(1))
        seconds += self.table_s
        return Step(seconds, bound, disk_bytes, hits, dense_bytes + uploaded_bytes, missed_bytes - uploaded_bytes)

    def prefill(self, tokens: int) -> Step:
        """From empty caches: the first chunk uploads all that it touches, and the others what the GPU did not keep."""
        chunk = min(self.plan.chunk_tokens, tokens)
        full_chunks, rest = divmod(tokens, chunk)
        compute_s = self.output.read_s + self.attention_s(self.attention.of_prompt(tokens))
        waiting_s = overhead_s = disk_bytes = network_s = 0.0
        for count, size, is_first in [(1, chunk, True), (full_chunks - 1, chunk, False), (bool(rest), rest, False)]:
            if not count:
                continue
            span = size if is_first else tokens  # A later chunk is taken for a mean one.
            attention_s = self.attention_s(self.attention.of_prompt(span)) * size / span
            chunk_compute_s, chunk_waiting_s = self._chunk(size, 0 if is_first else self.kept_share, attention_s)
            compute_s += count * chunk_compute_s
            waiting_s += count * chunk_waiting_s
            overhead_s += count * self._overhead_s(size)
            network_s += count * self._network_s(size)
            cached_bytes = 0 if is_first else self.plan.cache_bytes + self.device.cache_slot_bytes
            touched_bytes = self.cold_dense_bytes + self._touched_share(size) * self.cold_expert_bytes
            disk_bytes += count * max(touched_bytes - cached_bytes, 0)
        parts = {"GPU compute": compute_s, "the link": waiting_s, "launch overhead": overhead_s}
        seconds, bound = self._with_disk_and_network(*_sum_and_largest(parts), disk_bytes, network_s)
        return Step(seconds + tokens * self.table_s + self.slowness * COMPILE_S, bound, disk_bytes, 0)

    def _picked_experts(self, picks: int, miss_chance: float) -> _Misses:
        """One token in one layer, on average. The GPU computes its hits while the misses are on their way."""
        seconds = uploaded = 0.0
        for count in range(picks + 1):
            chance = math.comb(picks, count) * miss_chance**count * (1 - miss_chance) ** (picks - count)
            misses = self._shared_misses(count, tokens_each=1)
            layer_s = max((picks - count) * self.expert.read_s, misses.seconds) + misses.uploaded * self.expert.read_s
            seconds += chance * layer_s
            uploaded += chance * misses.uploaded
        return _Misses(seconds, uploaded)

    def _shared_misses(self, count: int, tokens_each: float) -> _Misses:
        """In a short step the link and the CPU work side by side, so as to be done soonest."""
        host_each_s = self.expert.host_s * max(tokens_each / TOKENS_PER_READ, 1)

        def sharing(uploaded: int) -> _Misses:
            host_s = HOST_WAVE_S + (count - uploaded) * host_each_s if uploaded < count else 0
            return _Misses(max(uploaded * self.upload_s, host_s), uploaded)

        return sharing(0) if self.settings.host_compute else min(map(sharing, range(count + 1)))

    def _chunk(self, tokens: int, kept_share: float, attention_s: float) -> tuple[float, float]:
        """The time of its products, and how long the GPU waits for weights besides."""
        touched = self._touched_share(tokens) * self.shard_experts  # In each layer.
        tokens_each = tokens * self.chosen * self.shard_experts / touched if touched else 0
        least_tokens = TILE if tokens > FEW_TOKENS else 0  # A tile costs the same however few tokens it has.
        dense_s = max(self.dense.read_s, max(tokens, least_tokens) * self.dense.token_s)
        experts_s = touched * max(self.expert.read_s, max(tokens_each, least_tokens) * self.expert.token_s)
        compute_s = dense_s + self.routed_layers * experts_s

        missed = (1 - kept_share) * touched
        if tokens <= SHORT_TOKENS:
            arriving_s = self._shared_misses(round(missed), tokens_each).seconds
        else:
            # What the ring holds is uploaded while the layer attends, and the rest beside the experts' products.
            early_s = min(missed, self.ring_experts) * self.upload_s if self.settings.prefetch else 0
            arriving_s = missed * self.upload_s - min(early_s, (dense_s + attention_s) / self.outline.config.layers)
        hidden_s = experts_s if self.ring_experts > 1 or tokens <= SHORT_TOKENS else 0
        waiting_s = self.hosted_layers * max(arriving_s - hidden_s, 0)
        dense_upload_s = (1 - kept_share) * self.hosted_dense_bytes / self.card.link.per_s
        link_idle_s = compute_s + attention_s - self.hosted_layers * arriving_s
        return compute_s, waiting_s + self._unhidden_s(dense_upload_s, max(link_idle_s, 0))

    def _unhidden_s(self, upload_s: float, busy_s: float) -> float:
        """Dense blocks are sure to be used, so they are uploaded ahead, while the GPU is busy with earlier layers."""
        return max(upload_s - busy_s, 0) if self.settings.prefetch else upload_s

    def _overhead_s(self, tokens: int) -> float:
        is_one_call = tokens <= layout_of(self.plan).one_call.most_tokens
        python_s = PYTHON_PASS_S + (0 if is_one_call else self.outline.config.layers * PYTHON_LAYER_S)
        return self.launches_s + self.slowness * python_s

    def attention_s(self, products: float) -> float:
        return products / self.card.prompt_products_s("f16")

    def _cost(self, role: str, share: float = 1) -> _Cost:
        """Of that share of all the blocks with this role."""
        cost = _Cost()
        for block, count in (kind for kind in self.outline.kinds if kind[0].role == role):
            for packing in (part.packing for part in block.parts):
                nbytes, products = share * count * packing.nbytes, share * count * packing.rows * packing.columns
                cost.nbytes += nbytes
                cost.read_s += nbytes / self.card.decode_bytes_s(packing.encoding)
                cost.token_s += products / self.card.prompt_products_s(packing.encoding)
                cost.host_s += nbytes / self.rates.decode_bytes_s[packing.encoding]
        return cost


def _sum_and_largest(parts: Mapping[str, float]) -> tuple[float, str]:
    return sum(parts.values()), max(parts, key=parts.__getitem__)


def _miss_bound(uploaded_bytes: float, missed_bytes: float) -> str:
    """One of the two is named alone if it takes nine tenths of the misses."""
    if uploaded_bytes >= 0.9 * missed_bytes:
        return "the link"
    return "the CPU" if uploaded_bytes <= 0.1 * missed_bytes else "the link and the CPU"
