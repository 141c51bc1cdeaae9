"""Measure a Vulkan device: its experts for one token and for a prompt, and the time of a submission."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from statistics import median

import numpy as np

from colibri_jax.errors import MachineError
from colibri_jax.formats.packing import Packing
from colibri_jax.gpu.vulkan import Kind, VulkanGpu
from colibri_jax.kernels.formulas import SWIGLU
from colibri_jax.kernels.vulkan.library import VulkanError
from colibri_jax.kernels.vulkan.programs import ExpertKind
from colibri_jax.kernels.vulkan.samples import Sample

PROBE_BYTES = 256 << 20  # Past the caches of most GPUs.
TOP_K, PROMPT_TOKENS = 8, 128
PROMPT_EXPERTS = 32  # So that each has as many tokens as in a prompt of 512 over 128 experts.
USUAL_SHAPE, SMALL_SHAPE = (2048, 768), (256, 256)  # The widths of a token and of an expert.
SECONDS = 0.05


class VulkanProbe:
    """Times the engine's own shaders on made-up experts of at most `most_bytes`. Making it touches no device."""

    def __init__(self, gpu: VulkanGpu, most_bytes: int) -> None:
        self._access, self._most_bytes = replace(gpu.access, imports=False), min(most_bytes, PROBE_BYTES)
        self._label = gpu.listed.label
        is_small = gpu.listed.kind == Kind.SOFTWARE or most_bytes < PROBE_BYTES // 4
        self._shape = SMALL_SHAPE if is_small else USUAL_SHAPE
        self._most_experts = PROMPT_EXPERTS if is_small else PROBE_BYTES
        self._rates = functools.cache(self._measure)
        self._latency_s = functools.cache(self._measure_latency)

    def decode_bytes_s(self, encoding: str) -> float:
        return self._rates(encoding)[0]

    def prompt_products_s(self, encoding: str) -> float:
        return self._rates(encoding)[1]

    def submissions_s(self) -> float:
        """How many of those that have next to nothing to do end in a second."""
        return 1 / self._latency_s()

    def _measure(self, encoding: str) -> tuple[float, float]:
        kind = _kind(encoding, *self._shape)
        expert_bytes = sum(packing.nbytes for packing in kind.packings)
        count = max(min(self._most_bytes // expert_bytes, self._most_experts) // TOP_K, 1) * TOP_K
        for_tokens = list(np.arange(count, dtype=np.int32).reshape(-1, 1, TOP_K))
        for_prompt = np.arange(PROMPT_TOKENS * TOP_K, dtype=np.int32).reshape(-1, TOP_K) % min(count, PROMPT_EXPERTS)
        token_s, prompt_s = self._seconds(kind, count, for_tokens, [for_prompt])
        reading_s = max(token_s - self._latency_s(), token_s / 4)  # The difference of two noisy times.
        return TOP_K * expert_bytes / reading_s, for_prompt.size * 3 * self._shape[0] * self._shape[1] / prompt_s

    def _measure_latency(self) -> float:
        return self._seconds(_kind("q8_0", 32, 32), 1, [np.zeros((1, 1), np.int32)])[0]

    def _seconds(self, kind: ExpertKind, count: int, *cases: list[np.ndarray]) -> list[float]:
        """For each case: the median time of its picks, which take turns."""
        rng, (tokens, top_k), found = np.random.default_rng(0), cases[-1][0].shape, []
        sample, x = Sample.of(kind, count, rng), rng.standard_normal((tokens, kind.packings[0].columns), np.float32)
        with _explaining_failure(self._label), sample.open(self._access, tokens, top_k) as queue:
            for picks in cases:
                times: list[float] = []
                for chosen in cycle(picks):
                    started = time.perf_counter()
                    sample.on_device(queue, x, chosen)
                    times.append(time.perf_counter() - started)
                    if sum(times[1:]) > SECONDS:  # The first may compile.
                        break
                found.append(median(times[1:]))
        return found


@contextmanager
def _explaining_failure(label: str) -> Iterator[None]:
    try:
        yield
    except VulkanError as error:
        raise MachineError(
            f"The device {label} failed while it was timed: {error}. "
            "End other programs on that GPU, lower --gpu-memory, or pass --device cpu."
        ) from None


def _kind(encoding: str, width: int, hidden_width: int) -> ExpertKind:
    up, down = Packing(encoding, "panels", hidden_width, width), Packing(encoding, "panels", width, hidden_width)
    return ExpertKind((up, up, down), SWIGLU, has_biases=False)
