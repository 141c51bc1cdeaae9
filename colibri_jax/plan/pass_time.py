"""The time of a pass on a CPU, or with plain JAX on a GPU: its arithmetic, and its reads from disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from colibri_jax.plan import footprint
from colibri_jax.plan.attention_work import AttentionWork
from colibri_jax.plan.device_split import DeviceSplit
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.fit import PYTHON_STEPS_S, Fit
from colibri_jax.plan.machine import Link, Rates
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.split import Split, Splitter, Stages
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.store.readers.registry import READERS

EARLY_TOKENS = 64  # The headline speed is that of a first answer of this length.

# These are estimates, which the fit leaves alone. The processor's are for the pace of `PYTHON_STEPS_S`.
PYTHON_LAYER_S = 500e-6  # What Python between the kernels adds to a layer.
PYTHON_READ_S = 200e-6  # And to a read.
TABLE_ROW_S = 100e-6  # To open, read and verify one row, while the disk works on the next ones.
EXCHANGE_S = 3.5e-3  # For a layer's two collectives, as they take over loopback.
COMPILE_S = 0.25  # For a prompt's size of step.

HitCurve = Callable[[float], float]


class Splits(NamedTuple):
    splitter: Splitter  # The host's.
    host: Split
    device: DeviceSplit


class Step(NamedTuple):
    seconds: float
    bound: str
    disk_bytes: float
    expert_hits: float
    # What a GPU's CUDA kernels lack, by where it is computed.
    uploaded_bytes: float = 0
    host_computed_bytes: float = 0


@dataclass
class PassModel:
    """The work of one token, and where it finds its weights."""

    outline: Outline
    plan: Plan
    splitter: Splitter
    split: Split
    device: DeviceSplit
    settings: Settings
    rates: Rates
    link: Link
    fit: Fit

    def __post_init__(self) -> None:
        config, stages, rates = self.outline.config, self.outline.stages, self.rates
        # A layer waits for the shard that most of the token's experts fall to.
        shards = self.plan.shares
        busiest = config.top_k / shards + math.sqrt(config.top_k / shards * (1 - 1 / shards) * math.log(shards))
        self.chosen = min(min(busiest, config.top_k) * shards / max(config.experts, 1), 1)
        self.used_bytes = self.decode_s = self.prompt_s = 0.0
        for block, count in (kind for kind in self.outline.kinds if kind[0].role != "embedding"):
            uses = count * (self.chosen / shards if block.role == "expert" else 1)
            for packing in (part.packing for part in block.parts):
                self.used_bytes += uses * packing.nbytes
                self.decode_s += uses * packing.nbytes / rates.decode_bytes_s[packing.encoding]
                if block.role != "output":  # A prompt needs the logits of its last token only.
                    self.prompt_s += uses * packing.rows * packing.columns / rates.prompt_products_s[packing.encoding]
        self.cold_dense_bytes, self.cold_expert_bytes = self._dense_and_experts(self.split.hot)
        self.hosted_dense_bytes, self.hosted_expert_bytes = self._dense_and_experts(())
        self.cold_block_bytes = float(self.outline.sizes[(stages.experts[-1] or stages.dense[-1])[0]])
        self.slowness = PYTHON_STEPS_S / rates.python_steps_s
        is_one_call = layout_of(self.plan).one_call.most_tokens > 0
        python_layers = 0 if is_one_call else config.layers - (self.plan.hot_layers if shards == 1 else 0)
        self.overhead_s = self.slowness * (config.layers * self.fit.layer_s + python_layers * PYTHON_LAYER_S)
        self.read_slowdown = self.fit.read_slowdown
        self.read_s = self.slowness * (self.fit.read_s + (0 if is_one_call else PYTHON_READ_S))
        # A token's rows of tables are read before its pass begins, so nothing hides them.
        self.table_s = self.outline.table_rows_per_token * self.slowness * TABLE_ROW_S
        self.attention = AttentionWork(self.outline.layers, self.outline.workload)

    def decode(self, depth: int, hit_curve: HitCurve, is_first: bool = False) -> Step:
        kv_bytes = footprint.kv_bytes(self.outline, depth, self.plan.kv_dtype)
        disk_bytes, hits = self._disk_misses(kv_bytes, hit_curve, is_first)
        attended = footprint.attended_bytes(self.outline, depth, self.plan.kv_dtype)
        memory_s = (self.used_bytes + attended) / self.rates.memory_bytes_s
        scoring_s = self.attention.of_token(depth) / self.rates.prompt_products_s["f16"]
        attention_s = max(attended / self.rates.memory_bytes_s, scoring_s) / self.fit.attention_efficiency
        compute_s = self.decode_products_s(hit_curve) + attention_s + self.overhead_s
        inner = "memory bandwidth" if 2 * memory_s > compute_s else "compute"
        cached_share = max(self.device.cache_slot_bytes - self.hosted_dense_bytes, 0) / max(self.hosted_expert_bytes, 1)
        upload_s = self._upload_s((1 - hit_curve(min(cached_share, 1))) * self.chosen)
        inner = "uploads" if upload_s > compute_s else inner
        seconds, bound = self._with_disk_and_network(compute_s + upload_s, inner, disk_bytes, self._network_s(1))
        return Step(seconds + self.table_s, bound, disk_bytes, hits)

    def prefill(self, tokens: int) -> Step:
        """From an empty cache."""
        chunk = min(self.plan.chunk_tokens, tokens)
        passes = math.ceil(tokens / chunk)
        touched = self.cold_dense_bytes + self._touched_share(chunk) * self.cold_expert_bytes
        disk_bytes = touched + (passes - 1) * max(touched - self.plan.cache_bytes, 0)
        attention_s = self.attention.of_prompt(tokens) / self.rates.prompt_products_s["f16"]
        products_s = tokens * self.prompt_products_s() + attention_s / self.fit.prompt_efficiency
        compute_s = products_s + passes * (self.decode_s + self.overhead_s) + self.slowness * COMPILE_S
        compute_s += passes * self._upload_s(self._touched_share(chunk))
        seconds, bound = self._with_disk_and_network(compute_s, "compute", disk_bytes, passes * self._network_s(chunk))
        return Step(seconds + tokens * self.table_s, bound, disk_bytes, 0)

    def decode_products_s(self, hit_curve: HitCurve) -> float:
        return self.decode_s / self.fit.product_efficiency

    def prompt_products_s(self) -> float:
        """For each token."""
        return self.prompt_s / self.fit.prompt_efficiency

    def attention_s(self, products: float) -> float:
        """For so many multiply-adds of a prompt's attention."""
        return products / self.rates.prompt_products_s["f16"] / self.fit.prompt_efficiency

    def _touched_share(self, tokens: int) -> float:
        return 1 - (1 - self.chosen) ** tokens

    def _disk_misses(self, kv_bytes: int, hit_curve: HitCurve, is_first: bool) -> tuple[float, float]:
        """The bytes that a token reads, and the experts' hit rate. The host keeps no copy of what the device keeps."""
        cache = self._cache_bytes(kv_bytes) + self.device.cache_slot_bytes
        # The default policy keeps what every token uses first. LRU keeps nothing until one token's blocks all fit.
        is_lru = self.settings.policy == "lru" or READERS[self.settings.reader].kernel_caches
        if is_lru and cache < self.cold_dense_bytes + self.chosen * self.cold_expert_bytes:
            cache = self.device.cache_slot_bytes
        hits = hit_curve(min(max(cache - self.cold_dense_bytes, 0) / max(self.cold_expert_bytes, 1), 1))
        disk_bytes = max(self.cold_dense_bytes - cache, 0) + (1 - hits) * self.chosen * self.cold_expert_bytes
        if is_first:
            unwarmed = self.fit.unwarmed_share * min(max(cache - self.cold_dense_bytes, 0), self.cold_expert_bytes)
            disk_bytes = min(disk_bytes + unwarmed / EARLY_TOKENS, self.used_bytes)
        return disk_bytes, hits

    def _dense_and_experts(self, without: Stages) -> tuple[int, int]:
        """The bytes of each that are hot neither there nor on the device."""
        sizes, stages = self.splitter.cold_sizes(without), self.outline.stages
        dense, experts = (
            int(sum(sizes[stage.start : stage.stop].sum() for stage in some))
            for some in ((*stages.dense, stages.output), stages.experts)
        )
        return dense, experts

    def _upload_s(self, share_of_experts: float) -> float:
        nbytes = self.hosted_dense_bytes + share_of_experts * self.hosted_expert_bytes
        return nbytes / self.rates.upload_bytes_s if self.rates.upload_bytes_s else 0

    def _network_s(self, tokens: int) -> float:
        """In each routed layer, two sums go round a ring of the hosts twice: the states, and the experts' outputs."""
        config, hosts = self.outline.config, self.settings.num_hosts
        nbytes, hops = 4 * tokens * config.expert_width * (1 + config.top_k), 2 * (hosts - 1)
        each_s = hops * (2 * self.link.latency_s + nbytes / hosts / self.link.bytes_s)
        return sum(map(bool, self.outline.stages.experts)) * (each_s + (EXCHANGE_S if hosts > 1 else 0))

    def _cache_bytes(self, kv_bytes: int) -> float:
        """While decoding, the cache has the KV pages and the scratch that are not in use."""
        plan, splitter = self.plan, self.splitter
        cache = plan.cache_bytes
        if not splitter.is_capped or READERS[self.settings.reader].kernel_caches:
            scratch = footprint.decoding_scratch_bytes(
                self.outline, layout_of(plan).backend, self.settings, plan.context
            )
            unused_bytes = 0 if plan.gpu_bytes else plan.kv_bytes - kv_bytes + plan.scratch_bytes - scratch
            room = plan.hot_limit_bytes + unused_bytes
            cache = min(room, splitter.limit_bytes or room) - plan.hot_bytes - plan.ring_bytes
        cold = self.cold_dense_bytes + self.cold_expert_bytes
        if cache + plan.ring_bytes >= cold:
            return cold
        # Experts in the ring may be used again. Dense layers are large, and about one is lost to rounding.
        return cache + plan.ring_bytes / 2 if self.cold_expert_bytes else max(cache - self.cold_block_bytes, 0)

    def _with_disk_and_network(
        self, compute_s: float, inner: str, disk_bytes: float, network_s: float
    ) -> tuple[float, str]:
        """The whole time, and what bounds it. Reads overlap the arithmetic, and the network does not."""
        fit, rates = self.fit, self.rates
        reads = disk_bytes / self.cold_block_bytes
        disk_s = disk_bytes / (fit.disk_efficiency * rates.disk_bytes_s) + reads * fit.request_s
        bound = "disk" if disk_s > compute_s else inner
        compute_s += disk_bytes * self.read_slowdown / rates.memory_bytes_s + reads * self.read_s
        order = fit.overlap if self.cold_expert_bytes or self.settings.prefetch else 1
        seconds = (compute_s**order + disk_s**order) ** (1 / order)
        return seconds + network_s, "the network" if network_s > seconds else bound
