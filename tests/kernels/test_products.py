import jax.numpy as jnp
import numpy as np
import pytest

from colibri_jax.formats.packing import Packing
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.operands import Experts, Rows
from colibri_jax.kernels.reference import JaxOps
from tests.kernels.compiled import jitted
from tests.matrices import as_rows, exact_activations, laid_out, random_matrix, values_of

INTEGERS = [name for name, encoding in ENCODINGS.items() if encoding.group_weights > 1 and name != "fp8"]

every_set = pytest.mark.parametrize("isa", instruction_sets())
every_encoding = pytest.mark.parametrize("name", ENCODINGS)


def linear(ops, x, *matrices, count=None):
    return [np.asarray(y) for y in jitted(ops, "linear")(x, matrices, np.int32(len(x) if count is None else count))]


def odd_columns(name):
    return 77 if ENCODINGS[name].group_weights == 1 else 3 * ENCODINGS[name].group_weights


@every_set
@every_encoding
def test_every_encoding_on_every_instruction_set_matches_the_reference(name, isa):
    rng, columns = np.random.default_rng(1), odd_columns(name)
    data, weights = random_matrix(rng, name, 37, columns)
    x, matrix, ops = exact_activations(rng, 203, columns), (as_rows(data, name, columns),), CpuOps(isa, 3)
    (expected,) = linear(JaxOps(), x, matrix)
    np.testing.assert_allclose(expected, x.astype(np.float64) @ weights.T, atol=2e-5)
    np.testing.assert_allclose(linear(ops, x, matrix)[0], expected, atol=3e-5)

    indices = np.array([36, -1, 0, 37, 17], np.int32)
    wanted = np.stack([2 * weights[36], x[1], 2 * weights[0], x[3], 2 * weights[17]])
    for embedder in (ops, JaxOps()):
        embedded = jitted(embedder, "embed", static_argnums=3)(x[:5], matrix[0], indices, 2.0)
        np.testing.assert_array_equal(embedded, wanted)


@every_set
@every_encoding
def test_a_tokens_product_is_the_same_in_any_batch_layout_and_thread_count(name, isa):
    rng, columns = np.random.default_rng(2), odd_columns(name)
    data, _ = random_matrix(rng, name, 37, columns)
    x, matrix = rng.normal(size=(200, columns)).astype(np.float32), (as_rows(data, name, columns),)
    (whole,) = linear(CpuOps(isa, 3), x, matrix)
    product = jitted(CpuOps(isa, 1), "linear")
    for count in range(1, 10):
        (few,) = product(x[190:], [matrix], np.int32(count))
        np.testing.assert_array_equal(few[:count], whole[190 : 190 + count])
        assert not np.asarray(few)[count:].any()
    split = (as_rows(data[:19], name, columns, "rows"), as_rows(data[19:], name, columns))
    np.testing.assert_array_equal(linear(CpuOps(isa, 2), x, split)[0], whole)


@every_set
@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "f8_e4m3", "q8_0"])
@pytest.mark.parametrize("layout", ["rows", "panels"])
def test_many_tokens_and_a_bias_give_the_bits_of_few_tokens_and_add_bias(name, layout, isa):
    rng, columns, ops = np.random.default_rng(7), 800 if name == "q8_0" else 801, CpuOps(isa, 3)
    data, _ = random_matrix(rng, name, 171, columns)
    matrix = (as_rows(data[:150], name, columns, layout), as_rows(data[150:], name, columns, layout))
    x, bias = rng.normal(size=(304, columns)).astype(np.float32), rng.normal(size=171).astype(np.float32)
    by_few = np.concatenate([linear(ops, few, matrix)[0] for few in np.split(x, 19)])
    for count in 3, 29, 299:
        plain, biased = jitted(ops, "linear")(x, [matrix, matrix], np.int32(count), biases=[None, bias])
        np.testing.assert_array_equal(np.asarray(plain)[:count], by_few[:count])
        np.testing.assert_array_equal(np.asarray(biased)[:count], by_few[:count] + bias)


@pytest.mark.parametrize("ops", [CpuOps(instruction_sets()[-1], 2), JaxOps()], ids=["cpu", "jax"])
def test_a_product_by_heads_takes_a_bias(ops):
    rng = np.random.default_rng(8)
    matrix = (as_rows(random_matrix(rng, "f32", 64, 20)[0], "f32", 20),)
    x, bias = rng.normal(size=(30, 40)).astype(np.float32), rng.normal(size=64).astype(np.float32)
    (plain,), (biased,) = (ops.linear(x, [matrix], np.int32(30), 2, biases) for biases in (None, [bias]))
    np.testing.assert_array_equal(biased, np.asarray(plain) + bias)


def test_a_bias_of_another_length_is_refused():
    matrix, x = (as_rows(np.zeros((16, 32), np.uint8), "f32", 8),), np.ones((1, 8), np.float32)
    with pytest.raises(Exception, match="bias does not fit"):
        np.asarray(CpuOps("portable", 1).linear(x, [matrix], np.int32(1), biases=[x[0]]))


@every_set
@pytest.mark.parametrize("name", [name for name in INTEGERS if any(unit == 2 for _, unit in ENCODINGS[name].fields)])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_products_do_not_overflow(name, isa, byte):
    encoding = ENCODINGS[name]
    group = b"".join(
        np.float16(0.5).tobytes() * n if unit == 2 else bytes([byte] * 4 * n) for n, unit in encoding.fields
    )
    matrix = (as_rows(np.frombuffer(group, np.uint8)[None], name, encoding.group_weights),)
    x = np.array([[1], [-1]], np.float32).repeat(encoding.group_weights, axis=1)
    np.testing.assert_allclose(linear(CpuOps(isa, 1), x, matrix), linear(JaxOps(), x, matrix), rtol=1e-5, atol=1e-3)


@every_set
@pytest.mark.parametrize("name", [name for name in ENCODINGS if ENCODINGS[name].codebook])
def test_every_point_and_level_of_a_codebook_is_right_with_the_largest_activations(name, isa):
    data, weights = random_matrix(np.random.default_rng(6), name, 256, 1024)  # Sixteen times the largest grid.
    x, rows, ops = np.sign(weights[:20] + 1e-9), as_rows(data, name, 1024), CpuOps(isa, 2)
    np.testing.assert_array_equal(ops.embed(np.zeros_like(weights), rows, np.arange(256, dtype=np.int32), 1), weights)
    np.testing.assert_allclose(linear(ops, x, (rows,))[0], x.astype(np.float64) @ weights.T, atol=5e-5)


@every_set
def test_every_float8_is_exact_with_subnormals_and_nan(isa):
    scales = np.float32([[0.3], [-1e-20]]).view(np.uint8)
    data = np.concatenate([scales, np.arange(256, dtype=np.uint8).reshape(2, 128)], axis=1)
    for ops in (CpuOps(isa, 1), JaxOps()):
        found = ops.embed(np.zeros((2, 128), np.float32), as_rows(data, "fp8", 128), np.int32([0, 1]), 1)
        np.testing.assert_array_equal(found, values_of(data, "fp8"))


@every_set
def test_mxfp4_is_exact_for_every_exponent_that_gives_ordinary_floats(isa):
    exponents, codes = np.arange(2, 251, dtype=np.uint8), np.arange(16, dtype=np.uint8) * 17
    data = np.column_stack([exponents, np.tile(codes, (len(exponents), 1))])
    x, indices = np.zeros((len(data), 32), np.float32), np.arange(len(data), dtype=np.int32)
    for ops in (CpuOps(isa, 1), JaxOps()):
        np.testing.assert_array_equal(ops.embed(x, as_rows(data, "mxfp4", 32), indices, 1), values_of(data, "mxfp4"))


def test_one_call_mixes_encodings():
    rng = np.random.default_rng(3)
    drawn = {name: random_matrix(rng, name, 5 + index, 256) for index, name in enumerate(ENCODINGS)}
    x = exact_activations(rng, 3, 256)
    outputs = linear(CpuOps(instruction_sets()[-1], 2), x, *[(as_rows(d, n, 256),) for n, (d, _) in drawn.items()])
    for output, (_, weights) in zip(outputs, drawn.values(), strict=True):
        np.testing.assert_allclose(output, x @ weights.T, atol=3e-5)


def test_threads_treat_subnormals_alike():
    rng = np.random.default_rng(4)
    data, _ = random_matrix(rng, "f32", 4096, 64)
    x, matrix = (rng.normal(size=(8, 64)) * 1e-38).astype(np.float32), (as_rows(data, "f32", 64),)
    isa = instruction_sets()[-1]
    np.testing.assert_array_equal(linear(CpuOps(isa, 4), x, matrix), linear(CpuOps(isa, 1), x, matrix))


@pytest.mark.parametrize("place", [(2, 0), (-1, 0), (0, 7), (0, -1)])
def test_a_matrix_outside_its_slab_is_refused(place):
    rows = as_rows(np.zeros((16, 32), np.uint8), "f32", 8)
    with pytest.raises(Exception, match="outside its slab"):
        linear(CpuOps("portable", 1), np.ones((1, 8), np.float32), (Rows(rows.slab, jnp.array(place), rows.packing),))


@every_set
@pytest.mark.parametrize(
    ("names", "width", "hidden", "tolerance"),
    [
        (("f32", "bf16", "f16"), 45, 39, 1e-5),
        (("q4_k", "q5_k", "q6_k"), 256, 256, 0.02),
        (("bf16", "q4_0", "q8_0"), 96, 64, 0.02),
        (("iq1_s", "iq2_xxs", "mxfp4"), 256, 96, 0.02),
        (("fp8", "iq4_nl", "fp8"), 128, 128, 0.02),
    ],
)
def test_experts_match_the_reference_in_any_order_of_arrival(isa, names, width, hidden, tolerance):
    rng, count, tokens = np.random.default_rng(5), 4, 300
    shapes = (hidden, width), (hidden, width), (width, hidden)
    drawn = [[random_matrix(rng, n, *shape) for n, shape in zip(names, shapes, strict=True)] for _ in range(count)]
    packings = tuple(Packing(n, "panels", *shape) for n, shape in zip(names, shapes, strict=True))
    slab = np.stack(
        [np.concatenate([laid_out(d, n, "panels") for n, (d, _) in zip(names, e, strict=True)]) for e in drawn]
    )
    offsets = np.cumsum([0, packings[0].nbytes, packings[1].nbytes])
    x = exact_activations(rng, tokens, width)
    chosen = np.stack([rng.permutation(count)[:3] for _ in range(tokens)]).astype(np.int32)
    chosen[-1] = -1

    def run(ops, waves, rows=slice(None)):
        outputs, apply = jnp.full((*chosen[rows].shape, width), 7.0), jitted(ops, "experts")
        for wave in waves:
            places = np.array([[count - 1 - e if e in wave else -1, *offsets] for e in range(count)], np.int32)
            outputs = apply(outputs, x[rows], chosen[rows], Experts(slab[::-1].copy(), places, packings))
        return np.asarray(outputs)

    gates, ups, downs = (np.stack([expert[which][1] for expert in drawn]) for which in range(3))
    gate, up = np.einsum("ti,ehi->teh", x, gates), np.einsum("ti,ehi->teh", x, ups)
    every = np.einsum("teh,eoh->teo", gate / (1 + np.exp(-gate)) * up, downs)
    expected = np.where(chosen[..., None] < 0, 7, np.take_along_axis(every, chosen[..., None], axis=1))

    ops = CpuOps(isa, 3)
    whole = run(ops, [range(count)])
    np.testing.assert_allclose(run(JaxOps(), [[3, 0], [1, 2]]), expected, atol=1e-4)
    np.testing.assert_allclose(whole, expected, atol=tolerance * np.abs(every).max())
    np.testing.assert_array_equal(run(ops, [[2], [0, 3], [1]]), whole)
    np.testing.assert_array_equal(run(ops, [range(count)], slice(5, 6)), whole[5:6])
