"""The shaders against the bits of the CPU's kernels."""

import ctypes
from dataclasses import replace

import jax
import numpy as np
import pytest

from colibri_jax.formats.packing import Packing
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.gpu import vulkan
from colibri_jax.kernels import formulas
from colibri_jax.kernels.cpu.host_experts import describe_experts
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.formulas import SWIGLU, Formula
from colibri_jax.kernels.operands import Clamp, Experts
from colibri_jax.kernels.vulkan.library import VulkanError
from colibri_jax.kernels.vulkan.programs import DEVICE_ENCODINGS, ExpertKind, Fusion
from colibri_jax.kernels.vulkan.queue import NO_SLOT, ExpertQueue
from colibri_jax.kernels.vulkan.samples import aligned_blocks
from colibri_jax.kernels.vulkan.scratch import ALLOCATIONS, scratch_for
from experiments.gpu.cases import normal
from tests.matrices import laid_out, random_matrix
from tests.vulkan.watcher import LOADER

FASTEST = instruction_sets()[-1]
SLOTS, TOP_K = (2, -1, 0, 1), 3  # The second expert is elsewhere.
TOKEN_COUNTS, SUBMISSION_TOKENS = (1, 2, 21), 16  # The last takes tiles, and two submissions.


def every_step(gate, up):
    bounded = formulas.gelu(gate) * formulas.tanh(up) - formulas.floor(4 * gate) / (up * up + 1)
    return formulas.if_negative(up, formulas.clip(bounded, -2, 2), formulas.silu(gate))


def kind_of(names, width, hidden, activation=SWIGLU, has_biases=False):
    shapes, layouts = ((hidden, width), (hidden, width), (width, hidden)), ("panels", "rows", "panels")
    packings = tuple(Packing(*each, *shape) for *each, shape in zip(names, layouts, shapes, strict=True))
    return ExpertKind(packings, activation, has_biases)


def results(access, kind, scale=1.0):
    """For each count of tokens, the CPU's and the device's."""
    rng, packings = np.random.default_rng(3), kind.packings
    offsets = np.cumsum([0, *(each.nbytes for each in packings)])
    blocks = aligned_blocks(3, int(offsets[-1]))
    for block in blocks:
        for each, start in zip(packings, offsets, strict=False):
            data, _ = random_matrix(rng, each.encoding, each.rows, each.columns)
            block[start : start + each.nbytes] = laid_out(data, each.encoding, each.layout)
    places = np.array([[slot, *offsets[:3]] for slot in SLOTS], np.int32)
    biases = tuple(normal(4 * each.rows, seed=seed) for seed, each in enumerate(packings)) if kind.has_biases else ()
    described, width = describe_experts(packings, places, kind.activation, biases), packings[0].columns
    scratch = scratch_for([kind], len(SLOTS), TOP_K, SUBMISSION_TOKENS, 0 if access.imports else 5000)
    on_cpu = jax.jit(lambda *given: CpuOps(access.arithmetic.instruction_set, 1).experts(*given, kind.activation))
    with ExpertQueue(access, scratch, {blocks.shape[1]: len(blocks)}) as queue:
        for slot, block in enumerate(blocks):
            queue.fill(0, slot, block)
        for tokens in TOKEN_COUNTS:
            x = normal(tokens, width, scale=scale)
            chosen = np.stack([rng.permutation(len(SLOTS))[:TOP_K] for _ in range(tokens)]).astype(np.int32)
            x[3:4], chosen[5:6] = 0, -1
            zeros = np.zeros((tokens, TOP_K, width), np.float32)
            expected = np.asarray(on_cpu(zeros, x, chosen, Experts(blocks, places, packings, biases)))
            yield expected, queue.compute(kind, described, [(0, s) if s >= 0 else NO_SLOT for s in SLOTS], x, chosen)


def assert_same_bits(access, kind, scale=1.0):
    for expected, found in results(access, kind, scale):
        assert np.isfinite(expected).all() and expected.any()
        np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


def with_arithmetic(access, **changes):
    return replace(access, arithmetic=access.arithmetic._replace(**changes))


@pytest.fixture
def access(lavapipe):
    gpu = vulkan.tested(lavapipe, FASTEST)
    assert gpu.is_exact and gpu.access.imports and gpu.access.arithmetic.uses_dot_products
    return replace(gpu.access, imports=False)


@pytest.mark.parametrize("name", DEVICE_ENCODINGS)
def test_each_encoding_in_both_layouts(access, name):
    group = ENCODINGS[name].group_weights
    assert_same_bits(access, kind_of([name] * 3, *{1: (70, 39), 32: (96, 160), 256: (512, 256)}[group]))


@pytest.mark.parametrize("names", [("q4_k", "q8_0", "q6_k"), ("mxfp4", "iq4_nl", "bf16")])
def test_a_device_without_dot_products_that_imports(access, names):
    assert_same_bits(replace(with_arithmetic(access, uses_dot_products=False), imports=True), kind_of(names, 256, 256))


@pytest.mark.parametrize("isa", instruction_sets()[:-1])
def test_each_instruction_sets_bits(lavapipe, isa):
    assert_same_bits(vulkan.tested(lavapipe, isa).access, kind_of(("q8_0", "iq4_nl", "f16"), 64, 40))


@pytest.mark.parametrize(
    "activation",
    [Clamp(1.702, 0.5).activation, Formula.of(lambda up: formulas.maximum(up, 0) * up), Formula.of(every_step)],
    ids=["clamped", "ungated", "every step"],
)
def test_activations_with_biases(access, activation):
    assert_same_bits(access, kind_of(("f32", "f32", "q8_0"), 32, 96, activation, has_biases=True), scale=3)


@pytest.mark.parametrize("scale", [1e-9, 300])
def test_tiny_and_huge_activations(access, scale):
    assert_same_bits(access, kind_of(("q4_0", "q4_0", "f16"), 64, 64), scale)


def test_a_multiply_add_that_rounds_twice_shows(access):
    pairs = results(with_arithmetic(access, fusion=Fusion.NONE), kind_of(["f16"] * 3, 70, 39))
    for expected, found in pairs:
        assert 0 < np.abs(found - expected).max() < 1e-5


def test_slots_are_cut_into_buffers_within_the_limits(access, watched):
    kind = kind_of(["f32"] * 3, 256, 256)
    block_bytes = sum(each.nbytes for each in kind.packings)
    limited = replace(access, largest_buffer_bytes=2 * block_bytes, most_allocations=ALLOCATIONS + 2)
    assert_same_bits(limited, kind)
    assert (watched.largest_bytes, watched.peak_allocations) == (2 * block_bytes, ALLOCATIONS + 2)
    with pytest.raises(VulkanError, match="limit on their number"):
        assert_same_bits(replace(limited, largest_buffer_bytes=block_bytes), kind)


def test_the_validation_layer_is_heard(lavapipe, watched):
    ctypes.CDLL(LOADER).break_a_rule()
    assert b"VUID-VkPhysicalDeviceProperties2-sType" in watched.complaint
    watched.complaint = b""


def test_a_submission_of_large_experts_takes_fewer_tokens():
    small, large = (kind_of(["q4_k"] * 3, *shape) for shape in ((2048, 768), (7168, 2048)))
    assert [scratch_for([kind], 128, 8, 4096, 0).tokens for kind in (small, large)] == [512, 113]
