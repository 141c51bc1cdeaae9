import math

import jax
import numpy as np
import psutil
import pytest

from colibri_jax.errors import MachineError
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Router
from colibri_jax.kernels.reference import JaxOps

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


WEIGHT = normal(102)
HANDICAPS, GROUPED = np.float32(0.3) * (normal(36) > 0), Router(is_sigmoid=True, groups=4, kept_groups=2)
OPERATIONS = {
    "rms_norm": (lambda ops, x: ops.rms_norm(x, WEIGHT, 1e-5), [(102,)]),
    "layer_norm": (lambda ops, x: ops.layer_norm(x, WEIGHT, None, 1e-5), [(102,)]),
    "layer_norm, with more": (lambda ops, x, y: ops.layer_norm(x, WEIGHT, WEIGHT[::-1], 1e-5, y), [(102,), (102,)]),
    "swiglu": (lambda ops, gate, up: ops.swiglu(gate * 32, up), [(101,), (101,)]),
    "add_scaled": (lambda ops, x, y: ops.add_scaled(x, y, 0.22), [(101,), (101,)]),
    "combine": (lambda ops, x, outputs, weights: ops.combine(x, outputs, weights, 0.22), [(101,), (3, 101), (3,)]),
    "rotate halves": (lambda ops, *arrays: ops.rotate(*arrays, False), [(66,), (22,), (2, 11)]),
    "rotate neighbours": (lambda ops, *arrays: ops.rotate(*arrays, True), [(66,), (22,), (2, 11)]),
    "route, with ties": (lambda ops, scores: ops.route((scores * 4).round() + 9, 5, np.int32(390)), [(37,)]),
    "route, with handicaps": (lambda ops, scores: ops.route(scores, 5, np.int32(390), handicaps=HANDICAPS), [(36,)]),
    "route, with handicaps and groups": (
        lambda ops, scores: ops.route(scores, 5, np.int32(390), GROUPED, WEIGHT[:36] / 8, HANDICAPS),
        [(36,)],
    ),
}


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("name", OPERATIONS)
def test_row_operations_match_the_reference_and_ignore_batch_mates(name, isa):
    operation, shapes = OPERATIONS[name]
    arrays = [normal(400, *shape) for shape in shapes]

    def run(ops, rows):
        return jax.tree.leaves(jax.jit(operation, static_argnums=0)(ops, *(array[rows] for array in arrays)))

    ops = CpuOps(isa, 2)
    results = run(ops, slice(None)), run(JaxOps(), slice(None)), run(ops, slice(7, 8))
    for ours, reference, alone in zip(*results, strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(alone, ours[7:8])


@pytest.mark.parametrize("ops", [CpuOps("portable", 1), JaxOps()], ids=["cpu", "jax"])
@pytest.mark.parametrize(("handicap", "picks"), [(0, [1, 2, 3]), (0.05, [1, 2, 3]), (0.15, [1, 2, 4]), (1, [1, 4, 5])])
def test_a_handicap_gives_close_picks_away_and_never_the_best(ops, handicap, picks):
    scores = np.float32([[np.finfo(np.float32).min, 10, 9, 6, 5, 0]])  # The first is masked, so the spread is 10.
    routing = ops.route(scores, 3, np.int32(1), handicaps=np.float32([0, 1, 1, 1, 0, 0]) * np.float32(handicap))
    assert routing.experts.tolist() == [picks]
    np.testing.assert_allclose(routing.weights, jax.nn.softmax(scores[:, picks]), rtol=1e-5)


@pytest.mark.parametrize("ops", [CpuOps("portable", 1), JaxOps()], ids=["cpu", "jax"])
def test_layer_norm_is_right_for_rows_whose_mean_dwarfs_their_spread(ops):
    x, residual, bias = normal(5, 102) + 300, normal(5, 102), normal(102)
    total = np.float64(x + residual)
    wanted = (total - total.mean(1, keepdims=True)) / np.sqrt(total.var(1, keepdims=True) + 0.1) * WEIGHT + bias
    np.testing.assert_allclose(ops.layer_norm(x, WEIGHT, bias, 0.1, residual), wanted, atol=3e-4)


@pytest.mark.parametrize("shapes", [((7,), (8,), (2, 8)), ((8,), (7,), (2, 8)), ((8,), (8,), (1, 8))])
def test_layer_norm_refuses_operands_that_do_not_fit(shapes):
    weight, bias, residual = (normal(*shape) for shape in shapes)
    with pytest.raises(Exception, match="does not fit its input"):
        np.asarray(CpuOps("portable", 1).layer_norm(normal(2, 8), weight, bias, 1e-5, residual))


@pytest.mark.parametrize("isa", instruction_sets())
def test_gelu_is_exact_to_a_millionth(isa):
    x = np.concatenate([np.linspace(-20, 20, 40001), [-3e38, 3e38, np.inf, np.nan]]).astype(np.float32)
    wanted = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(CpuOps(isa, 2).map(gelu, x), wanted, rtol=0, atol=1e-6)


def test_zeros_cost_no_memory_until_written():
    zeros = jax.jit(CpuOps("portable", 1).zeros, static_argnums=(0, 1))
    assert not np.asarray(zeros((3, 5000), np.float16)).any()
    before = psutil.Process().memory_info().rss
    large = jax.block_until_ready(zeros((256, 1 << 20), np.uint8))
    assert psutil.Process().memory_info().rss - before < large.nbytes / 4


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    with pytest.raises(MachineError, match=r"cannot run the sve kernels.*portable"):
        CpuOps("sve", 1)
