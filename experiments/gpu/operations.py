"""Each operation of the CUDA kernels against the bits of the CPU's, the simplest first.

These are the cases that Qwen3-30B-A3B needs, and one of every other operation. tests/cuda/test_kernels.py has every
encoding and the odd shapes, and compares them with the same functions.
"""

import ctypes
import ctypes.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gguf
import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.formats.packing import Packing, to_panels
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.gpu.card import card_of
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.cuda.modules import Modules
from colibri_jax.kernels.cuda.ops import CudaOps
from colibri_jax.kernels.operands import Batch, Entries, Experts, Rows
from colibri_jax.models.state import kv_state, latent_state
from experiments.gpu.cases import PAGES, Case, normal, steps_of, unfilled
from experiments.gpu.layer_operations import layer_cases
from experiments.gpu.steps import Check, Figures, start_gpu
from experiments.gpu.workloads import Workload
from experiments.shapes import pool_of

Arrays = list[NDArray[Any]]

TOKEN_COUNTS = 1, 7, 70  # One token, a few, and a prompt each have their own launches.


def check_operations(workload: Workload) -> Iterator[Figures | Check]:
    gpu, modules = start_gpu(), Modules(instruction_sets()[-1])
    assert gpu.driver
    name = "emulated" if workload.is_emulated else gpu.name
    yield {"gpu": name, "capability": gpu.driver.capability, "spare_bytes": gpu.free_bytes, "jax": jax.__version__}
    for case in cases(modules):
        try:
            problem = difference(*on_both(case, modules, gpu.devices[0]))
        except Exception as error:  # A later case may need another module, and tell more.
            problem = f"{type(error).__name__}: {error}"
        yield Check(case.name, not problem, problem)


def on_both(case: Case, modules: Modules, device: jax.Device) -> tuple[Arrays, Arrays]:
    """The results of the CPU's kernels, and those of the CUDA kernels on `device`."""

    def results(ops: CpuOps | CudaOps, device: jax.Device) -> Arrays:
        with jax.default_device(device):
            found = jax.jit(case.function, static_argnums=0)(ops, *jax.device_put(case.arguments, device))
        return list(map(np.asarray, jax.tree.leaves(found)))

    card_of(device, modules).load([modules.common, *case.modules])
    cpu = jax.local_devices(backend="cpu")[0]
    return results(CpuOps(modules.instruction_set, 1), cpu), results(CudaOps(modules), device)


def difference(expected: Arrays, found: Arrays) -> str:
    """Empty if they have the same bits. Any NaN equals any other, since processors make different ones."""
    for index, (on_cpu, on_gpu) in enumerate(zip(expected, found, strict=True)):
        if (on_cpu.shape, on_cpu.dtype) != (on_gpu.shape, on_gpu.dtype):
            return f"result {index} is {on_gpu.dtype}{on_gpu.shape}, and the CPU's is {on_cpu.dtype}{on_cpu.shape}"
        is_same = (on_cpu == on_gpu) & (np.signbit(on_cpu) == np.signbit(on_gpu))
        if len(places := np.argwhere(~(is_same | (np.isnan(on_cpu) & np.isnan(on_gpu))))):
            first = tuple(places[0].tolist())
            return (
                f"{len(places)} of the {on_cpu.size} values of result {index} differ; "
                f"at {list(first)} it has {on_gpu[first]!s}, and the CPU has {on_cpu[first]!s}"
            )
    return ""


def cases(modules: Modules) -> Iterator[Case]:
    yield from _row_cases()
    for encoding in "f32", "q4_k", "q6_k":
        yield from _product_cases(modules, encoding)
    yield from _expert_cases(modules)
    yield from _attention_cases(modules)
    yield from _recurrent_cases()
    yield from layer_cases(modules)


def _row_cases() -> Iterator[Case]:
    x, y, count = normal(3, 2048), normal(3, 2048, seed=1), np.int32(3)
    yield Case("zeros", lambda ops: ops.zeros((3, 300), np.float32), ())
    yield Case("add_bias", lambda ops, *rest: ops.add_bias(*rest), (x, y[0]))
    yield Case("add_scaled", lambda ops, *rest: ops.add_scaled(*rest, 0.22), (x, y))
    yield Case("combine", lambda ops, *rest: ops.combine(*rest, 0.3), (x, normal(3, 8, 2048), np.abs(normal(3, 8))))
    yield Case("rotate", lambda ops, *rest: ops.rotate(*rest, False), (x, y[:, :512], normal(3, 2, 64)))
    yield Case("centre", lambda ops, x: ops.centre(x), (x,))
    yield Case("rms_norm", lambda ops, *rest: ops.rms_norm(*rest, 1e-6), (x, y[0]))
    yield Case("swiglu", lambda ops, *rest: ops.swiglu(*rest), (8 * x, y))
    yield Case("gate", lambda ops, *rest: ops.gate(*rest), (x, 8 * y))
    yield Case("route", lambda ops, scores, count: ops.route(scores, 8, count), (normal(4, 128), count))


def _product_cases(modules: Modules, encoding: str) -> Iterator[Case]:
    packing, needed = Packing(encoding, "panels", 128, 768), [modules.products(encoding, "panels")]
    rows = Rows(_random_panels(packing, seed=0)[None], np.zeros(2, np.int32), packing)
    embedded = normal(3, 768), rows, np.int32([127, -1, 0])
    yield Case(f"embed, {encoding}", lambda ops, *rest: ops.embed(*rest, 1.5), embedded, needed)
    for tokens in TOKEN_COUNTS:
        arguments = normal(tokens, 768), [(rows,)], np.int32(tokens)
        yield Case(f"linear, {encoding}, {tokens} at once", lambda ops, *rest: ops.linear(*rest), arguments, needed)


def _expert_cases(modules: Modules) -> Iterator[Case]:
    packings = tuple(Packing(encoding, "panels", 256, 256) for encoding in ("q4_k", "q4_k", "q6_k"))
    slots = [[_random_panels(each, 3 * slot + which) for which, each in enumerate(packings)] for slot in range(3)]
    offsets = np.cumsum([0, *map(len, slots[0][:2])])
    places = np.int32([[slot, *offsets] for slot in (2, -1, 0, 1)])
    experts = Experts(np.stack(list(map(np.concatenate, slots))), places, packings)
    needed = [modules.products(each.encoding, each.layout) for each in packings]
    for tokens in TOKEN_COUNTS:
        chosen = normal(tokens, 4).argsort(axis=1)[:, :2].astype(np.int32)
        arguments = normal(tokens, 2, 256), normal(tokens, 256), chosen, experts
        yield Case(f"experts, {tokens} at once", lambda ops, *rest: ops.experts(*rest), arguments, needed)


def _attention_cases(modules: Modules) -> Iterator[Case]:
    def through_steps(name: str, step: Callable[..., Any], cache: Any, widths: Sequence[int], is_latent: bool) -> Case:
        def function(ops: Any, cache: Any, steps: list[tuple[Arrays, Batch]]) -> Any:
            found = []
            for inputs, batch in steps:
                outputs, cache = step(ops, *inputs, cache, batch)
                found.append(outputs)
            return found, cache

        steps = [
            ([normal(len(batch.positions), width, seed=seed) for seed, width in enumerate(widths)], batch)
            for batch in steps_of((100, 20))
        ]
        return Case(name, function, (cache, steps), [modules.attention(np.float16, is_latent)])

    cache = unfilled(kv_state(1, 128), np.float16)
    yield through_steps("attend", lambda ops, *rest: ops.attend(*rest, 0.1, 0), cache, (4 * 128, 128, 128), False)

    def attend_to(ops: Any, queries: Any, latents: Any, cache: Any, batch: Batch) -> Any:
        cache = ops.remember(cache, latents, batch)
        return ops.attend_to(queries, [Entries(cache)], batch, 0.1, 32), cache

    (latents,) = unfilled(latent_state(48), np.float16)
    yield through_steps("attend_to", attend_to, latents, (96, 48), True)


def _recurrent_cases() -> Iterator[Case]:
    sequences, positions = np.int32([1, 1, 1, 0, 0, 1, 0]), np.int32([4, 5, 6, 0, 1, 7, 0])
    batch = Batch(np.int32(6), sequences, positions, PAGES, None, np.int32([-1, 3, -1, 2, -1, -1, 1]))
    channels = 2 * 2 * 20 + 4 * 37
    x, steps = normal(7, channels), with_nearest_logarithm(normal(7, 4, scale=3))
    convolved = x, normal(4 * channels), normal(4, channels, 3), batch
    yield Case("convolve", lambda ops, *rest: ops.convolve(*rest), convolved)
    recurring = x, normal(7, 4, seed=1), steps, -np.abs(normal(4, scale=0.05)), normal(4, 4, 20, 37), batch
    yield Case("delta", lambda ops, *rest: ops.delta(*rest, False), recurring)


def _random_panels(packing: Packing, seed: int) -> NDArray[np.uint8]:
    encoding = ENCODINGS[packing.encoding]
    if packing.encoding == "f32":
        return to_panels(normal(packing.rows, packing.columns, seed=seed).view(np.uint8), encoding)
    pool = pool_of(gguf.GGMLQuantizationType(encoding.ggml_type))
    picks = np.random.default_rng(seed).integers(
        len(pool), size=packing.rows * packing.columns // encoding.group_weights
    )
    return to_panels(pool[picks].reshape(packing.rows, -1), encoding)


def with_nearest_logarithm(steps: NDArray[np.float32]) -> NDArray[np.float32]:
    """Steps for which the C library's `log1pf` is the nearest float, as the GPU's always is."""
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    for function in libm.expf, libm.log1pf:
        function.restype, function.argtypes = ctypes.c_float, [ctypes.c_float]
    powers = map(libm.expf, steps.ravel().tolist())
    is_nearest = [libm.log1pf(power) == np.float32(np.log1p(power)) for power in powers]
    return np.where(np.reshape(is_nearest, steps.shape), steps, np.float32(21))
