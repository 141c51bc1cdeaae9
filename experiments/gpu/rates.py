"""The rates from which each bound follows, and the time of attention by itself.

No rate comes from the kernels or the tier under test: they are XLA's, the driver's and the disk's.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

from colibri_jax.gpu.card import card_of
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cuda.modules import Modules
from colibri_jax.kernels.cuda.ops import CudaOps
from colibri_jax.kernels.operands import PAGE_TOKENS, Batch
from colibri_jax.machine.cuda import Cuda, Pinner
from colibri_jax.models.state import kv_state
from colibri_jax.plan.measure.disk_probes import rates_by_depth
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.store import Store
from experiments.gpu.cases import normal
from experiments.gpu.steps import Figures, start_gpu
from experiments.gpu.workloads import PROMPT, Workload

ROUNDS = 3
CALLS_IN_A_ROUND = 8  # They are queued together, so the device does not wait for Python.


def measure_rates(workload: Workload, store: Path) -> Iterator[Figures]:
    round_s = 0.01 if workload.is_emulated else 0.15
    by_depth = rates_by_depth(Store(store), round_s=round_s, most_bytes=workload.probe_bytes)
    yield {"disk_bytes_s": max(by_depth.values())}
    gpu = start_gpu()
    assert gpu.driver
    words = jnp.ones(workload.probe_bytes // 4, np.float32, device=gpu.devices[0])
    total = jax.jit(jnp.sum)
    yield {"memory_bytes_s": words.nbytes / _call_s(lambda: total(words))}
    yield {"link_bytes_s": _link_bytes_s(gpu.driver, words)}
    yield {"f16_products_s": _products_s(gpu.devices[0], workload.probe_width, np.float16, np.float32)}
    yield {"int8_products_s": _products_s(gpu.devices[0], workload.probe_width, np.int8, np.int32)}


def measure_attention(workload: Workload, chunk_tokens: int) -> Iterator[Figures]:
    """One layer's attention over the prompt, in the chunks that the row had, times the layers."""
    device, modules, config = start_gpu().devices[0], Modules(instruction_sets()[-1]), workload.config
    card_of(device, modules).load([modules.common, modules.attention(np.float16, is_latent=False)])
    heads, kv_heads, width = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    pages = np.arange(-(-workload.context(PROMPT) // PAGE_TOKENS), dtype=np.int32)
    cache = tuple(
        np.zeros((len(pages), *page.shape_in(np.float16)), np.float16) for page in kv_state(kv_heads, width).paged
    )
    cache, tokens = jax.device_put(cache, device), min(chunk_tokens, workload.prompt_tokens)
    inputs = jax.device_put([normal(tokens, count * width) for count in (heads, kv_heads, kv_heads)], device)
    batches = []
    for first in range(0, workload.prompt_tokens, tokens):
        count = min(tokens, workload.prompt_tokens - first)
        positions = np.pad(np.arange(first, first + count, dtype=np.int32), (0, tokens - count))
        batch = Batch(np.int32(count), np.zeros(tokens, np.int32), positions, pages[None], np.zeros(1, np.float32))
        batches.append(jax.device_put(batch, device))
    attend = jax.jit(lambda *arguments: CudaOps(modules).attend(*arguments, width**-0.5, 0), donate_argnums=3)

    def layer() -> object:
        nonlocal cache
        for batch in batches:
            _, cache = attend(*inputs, cache, batch)
        return cache

    calls = 1 if workload.is_emulated else CALLS_IN_A_ROUND
    yield {"attention_s": config["num_hidden_layers"] * _call_s(layer, calls)}


def _link_bytes_s(driver: Cuda, target: jax.Array) -> float:
    """Of one large copy from pinned memory, which overwrites `target`."""
    source = aligned_zeros(target.nbytes)
    source[:] = 1
    address, nbytes = source.ctypes.data, len(source)
    upload = partial(driver.upload, target.unsafe_buffer_pointer(), address, nbytes)
    with Pinner(driver).pinned(address, nbytes):
        return nbytes / _call_s(upload, calls=1)


def _products_s(device: jax.Device, width: int, dtype: type, sum_dtype: type) -> float:
    """Multiplications a second in XLA's product of square matrices. Zeros would let the card run faster."""
    matrix = jax.device_put(np.random.default_rng(0).integers(-8, 8, (width, width), np.int8).astype(dtype), device)
    multiply = jax.jit(lambda a, b: jnp.einsum("ik,jk->ij", a, b, preferred_element_type=sum_dtype))
    return width**3 / _call_s(lambda: multiply(matrix, matrix))


def _call_s(call: Callable[[], object], calls: int = CALLS_IN_A_ROUND) -> float:
    jax.block_until_ready(call())  # It compiles.
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - started) / calls)
    return median(times)
