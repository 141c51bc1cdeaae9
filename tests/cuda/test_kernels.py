"""Every CUDA kernel against the bits of the CPU's: in the emulator, or on a card.

REAL_GPU=1 pytest tests/cuda/test_kernels.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from colibri_jax.errors import ModelError
from colibri_jax.formats.packing import Packing
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.gpu.card import card_of
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cuda import attention
from colibri_jax.kernels.cuda.modules import Modules
from colibri_jax.kernels.cuda.ops import CudaOps
from colibri_jax.kernels.formulas import SWIGLU, Formula, maximum
from colibri_jax.kernels.operands import Batch, Clamp, Entries, Experts, Heads, Router
from colibri_jax.models.state import kv_state, latent_state
from experiments.gpu.cases import PAGES, Case, normal, steps_of, unfilled
from experiments.gpu.encoder_operations import encoder_cases
from experiments.gpu.layer_operations import layer_cases
from experiments.gpu.operations import difference, on_both, with_nearest_logarithm
from tests.matrices import as_rows, laid_out, random_matrix

pytestmark = pytest.mark.usefixtures("any_gpu")

FASTEST = instruction_sets()[-1]
# Each set's own order of adding shows in attention, and its bytes in 8-bit products.
every_set = pytest.mark.parametrize("isa", instruction_sets())


def assert_same_bits(function, *arguments, isa=FASTEST, products=(), cached=None, is_latent=False):
    """`function` takes the `Ops` first. Gives its results."""
    modules = Modules(isa)
    needed = [modules.products(*each) for each in products] + [modules.attention(cached, is_latent)] * bool(cached)
    on_cpu, on_gpu = on_both(Case("", function, arguments, needed), modules, jax.devices()[0])
    assert difference(on_cpu, on_gpu) == ""
    return on_gpu


def check_products(name, layout, isa):
    group = ENCODINGS[name].group_weights
    columns = 277 if group == 1 else 37 * 32 if group == 32 else 1280  # More than one round of each kernel.
    data, _ = random_matrix(np.random.default_rng(1), name, 70, columns)
    rows = as_rows(data, name, columns, layout, offset=64 if layout == "panels" else 7)

    def products(ops, rows, few, many):
        embedded = ops.embed(few[:4], rows, np.int32([69, -1, 0, 70]), 1.5)
        return embedded, ops.linear(few, [(rows,)], np.int32(5)), ops.linear(many, [(rows,)], np.int32(67))

    inputs = normal(16, columns), normal(130, columns)
    _, few, many = assert_same_bits(products, rows, *inputs, isa=isa, products=[(name, layout)])
    assert few[:5].all() and many[:67].all() and not many[67:].any()


@pytest.mark.parametrize("name", ENCODINGS)
def test_products_with_every_encoding(name):
    check_products(name, "panels", FASTEST)


@pytest.mark.parametrize("name", ["bf16", "q8_0", "q6_k", "mxfp4"])
def test_products_with_matrices_where_a_gguf_has_them(name):
    check_products(name, "rows", FASTEST)


@pytest.mark.parametrize("isa", instruction_sets()[:-1])
@pytest.mark.parametrize("name", ["q8_0", "iq4_nl", "f32"])
def test_products_follow_each_instruction_set(name, isa):
    check_products(name, "panels", isa)


@pytest.mark.parametrize("tokens", [7, 70])
@pytest.mark.parametrize("name", ["q8_0", "f32"])
def test_products_with_a_bias_over_a_matrix_in_two_parts(name, tokens):
    data, _ = random_matrix(np.random.default_rng(2), name, 90, 64)
    parts = tuple(as_rows(part, name, 64, offset=0) for part in (data[:32], data[32:]))
    plain, biased = assert_same_bits(
        lambda ops, x, parts, bias: ops.linear(x, [parts, parts], np.int32(tokens - 2), biases=[None, bias]),
        *(normal(tokens, 64), parts, normal(90)),
        products=[(name, "panels")],
    )
    np.testing.assert_array_equal(biased[:-2], plain[:-2] + normal(90))


@pytest.mark.parametrize(("tokens", "head_rows"), [(3, 32), (20, 32), (20, 64)])
@pytest.mark.parametrize("name", ["q8_0", "f32"])
def test_products_by_head_with_a_matrix_in_two_parts(name, tokens, head_rows):
    data, _ = random_matrix(np.random.default_rng(2), name, 3 * head_rows, 64)
    parts = [as_rows(part, name, 64, offset=0) for part in (data[:head_rows], data[head_rows:])]
    assert_same_bits(
        lambda ops, x, parts: ops.linear(x, [tuple(parts)], np.int32(tokens - 1), heads=3),
        *(normal(tokens, 3 * 64), parts),
        products=[(name, "panels")],
    )


@pytest.mark.parametrize("tokens", [1, 7, 150])
@pytest.mark.parametrize(
    ("names", "width", "hidden", "activation"),
    [
        (("q4_k", "q4_k", "q6_k"), 256, 256, SWIGLU),
        (("f32", "q8_0", "bf16"), 96, 39, SWIGLU),
        (("q8_0", "q8_0", "q8_0"), 64, 96, Formula.of(lambda up: maximum(up, 0) * up)),
        (("mxfp4", "mxfp4", "mxfp4"), 64, 96, Clamp(1.702, 0.5).activation),
    ],
)
def test_experts(names, width, hidden, activation, tokens):
    rng, shapes = np.random.default_rng(3), ((hidden, width), (hidden, width), (width, hidden))
    packings = tuple(Packing(name, "panels", *shape) for name, shape in zip(names, shapes, strict=True))
    matrices = [
        [
            laid_out(random_matrix(rng, each.encoding, each.rows, each.columns)[0], each.encoding, "panels")
            for each in packings
        ]
        for _ in range(3)
    ]
    offsets = np.cumsum([0, *map(len, matrices[0][:2])])
    places = np.array([[slot, *offsets] for slot in (2, -1, 0, 1)], np.int32)
    biases = tuple(normal(4 * each.rows, seed=index) for index, each in enumerate(packings)) if "mxfp4" in names else ()
    experts = Experts(np.stack(list(map(np.concatenate, matrices))), places, packings, biases)
    chosen = np.stack([rng.permutation(4)[:3] for _ in range(tokens)]).astype(np.int32)
    chosen[5:6] = -1
    (outputs,) = assert_same_bits(
        lambda ops, *arguments: ops.experts(*arguments, activation),
        *(np.full((tokens, 3, width), 7, np.float32), normal(tokens, width), chosen, experts),
        products=[(name, "panels") for name in names],
    )
    assert np.array_equal((outputs == 7).all(axis=2), np.isin(chosen, [-1, 1]))


@every_set
def test_the_operations_on_rows(isa):
    def operations(ops, x, y, long, outputs, weights, rotation):
        return (
            [ops.rms_norm(rows, weight, 1e-6) for rows, weight in ((x, y[0]), (x, y[0, :20]), (long, long[0]))],
            (ops.centre(x), ops.centre(long), ops.add_bias(x, y[1]), ops.gate(x, 9 * y[:, :5]), ops.swiglu(40 * x, y)),
            (ops.add_scaled(x, y, 0.22), ops.combine(x, outputs, weights, 0.3)),
            [
                ops.rotate(x, y[:, :120], rotation, interleaved, heads)
                for interleaved in (False, True)
                for heads in (None, Heads(60, 30), Heads(30, 40, at_end=True))
            ],
        )

    weights, outputs = np.abs(normal(3, 4)), normal(3, 4, 300)
    weights[2], outputs[2] = 0, np.nan
    inputs = normal(3, 300), normal(3, 300, seed=1), normal(2, 4500), outputs, weights, normal(3, 2, 10)
    assert_same_bits(operations, *inputs, isa=isa)


def test_the_sigmoid_has_the_c_librarys_last_bit():
    """The nearest float differs from it for about one value in 2,000."""
    gates = normal(100, 512, scale=8)
    gates[0, :4] = 200, -200, 88.5, -88.5
    assert_same_bits(lambda ops, gates: ops.gate(jnp.ones_like(gates), gates), gates)


@pytest.mark.parametrize("has_handicaps", [False, True])
@pytest.mark.parametrize(
    "router",
    [
        Router(),
        Router(normalizes=False, scale=2.5),
        Router(is_sigmoid=True),
        Router(normalizes=False, is_sigmoid=True, groups=6, kept_groups=2),
    ],
)
@pytest.mark.parametrize("experts", [36, 300])
def test_routing_with_ties(router, experts, has_handicaps):
    scores = normal(12, experts)
    scores[:4] = np.round(scores[:4])
    bias = np.round(normal(experts)) / 8 if router.is_sigmoid else None
    handicaps = np.float32(0.3) * (normal(experts, seed=1) > 0) if has_handicaps else None
    picks, _ = assert_same_bits(
        lambda ops, scores, *more: ops.route(scores, 6, np.int32(11), router, *more), scores, bias, handicaps
    )
    assert (picks[11] == -1).all()


def test_scores_that_are_no_numbers_still_pick_distinct_experts():
    modules = Modules(FASTEST)
    card_of(jax.devices()[0], modules).load([modules.common])
    picks = CudaOps(modules).route(np.full((1, 40), np.nan, np.float32), 4, np.int32(1)).experts
    assert picks.tolist() == [[0, 1, 2, 3]]


def check_attention(isa, dtype, heads, kv_heads, width, window, has_sinks, lengths):
    def attend(ops, cache, batches):
        found = []
        for seed, batch in enumerate(batches):
            tokens, sinks = len(batch.positions), normal(heads, scale=3) if has_sinks else None
            inputs = [
                normal(tokens, count * width, seed=3 * seed + i) for i, count in enumerate([heads, *[kv_heads] * 2])
            ]
            outputs, cache = ops.attend(*inputs, cache, batch, 0.3, window, sinks)
            found.append(outputs)
        return found, cache

    cache = unfilled(kv_state(kv_heads, width), dtype)
    found = assert_same_bits(attend, cache, list(steps_of(lengths)), isa=isa, cached=dtype)
    assert all(np.isfinite(outputs).all() for outputs in found[:4])


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window", "has_sinks", "lengths"),
    [(4, 2, 64, 0, False, (300, 70)), (11, 1, 22, 67, True, (150, 20)), (2, 2, 280, 0, False, (70, 40))],
)
def test_attention(dtype, heads, kv_heads, width, window, has_sinks, lengths, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES_BYTES", 20_000)  # Few tokens take several turns.
    check_attention(FASTEST, dtype, heads, kv_heads, width, window, has_sinks, lengths)


@pytest.mark.parametrize("isa", instruction_sets()[:-1])
def test_attention_follows_each_instruction_set(isa):
    check_attention(isa, np.float16, 2, 1, 22, 0, True, (100, 20))
    check_latent_attention(isa, np.float16, 2, 45, 30, 0)


def check_latent_attention(isa, dtype, heads, width, value_width, most_chosen):
    def attend(ops, caches, batches):
        found, (cache, index_cache) = [], caches
        for seed, batch in enumerate(batches):
            tokens, chosen = len(batch.positions), None
            if most_chosen:
                keys, *indexing = (np.round(normal(tokens, size, seed=seed)) for size in (8, 66 * 8, 66))  # Many ties.
                index_cache = ops.remember(index_cache, keys, batch)
                chosen = ops.choose(*indexing, Entries(index_cache), batch, most_chosen)
            cache = ops.remember(cache, normal(tokens, width, seed=9 + seed), batch)
            queries = normal(tokens, heads * width, seed=seed)
            outputs = ops.attend_to(queries, [Entries(cache, chosen=chosen)], batch, 0.1, value_width)
            found += [outputs, chosen]
        return found, cache, index_cache

    caches = unfilled(latent_state(width, 8), dtype)
    assert_same_bits(attend, caches, list(steps_of((100, 20))), isa=isa, cached=dtype, is_latent=True)


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "value_width", "most_chosen"),
    [(np.float16, 3, 45, 30, 0), (np.int8, 2, 600, 290, 0), (np.float32, 5, 24, 16, 70), (np.int8, 1, 24, 16, 9)],
)
def test_latent_attention_and_its_indexer(dtype, heads, width, value_width, most_chosen, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES_BYTES", 40 * 4 * PAGES[0].size * 64)  # The indexer takes several turns.
    check_latent_attention(FASTEST, dtype, heads, width, value_width, most_chosen)


@every_set
@pytest.mark.parametrize("tiled", [False, True])
def test_the_recurrent_layers(isa, tiled):
    sequences, positions = np.int32([1, 1, 1, 0, 0, 1, 0]), np.int32([4, 5, 6, 0, 1, 7, 0])
    batch = Batch(np.int32(6), sequences, positions, PAGES, None, np.int32([-1, 3, -1, 2, -1, -1, 1]))
    channels, steps = 2 * 2 * 20 + 4 * 37, with_nearest_logarithm(normal(7, 4, scale=3))

    def layer(ops, past, state, batch):
        mixed, past = ops.convolve(normal(7, channels), normal(4 * channels), past, batch)
        rates = -np.abs(normal(4, scale=0.05))
        return mixed, past, ops.delta(mixed, normal(7, 4, seed=1), steps, rates, state, batch, tiled)

    assert_same_bits(layer, normal(4, channels, 3), normal(4, 4, 20, 37), batch, isa=isa)


@pytest.mark.parametrize("case", list(layer_cases(Modules(FASTEST))), ids=lambda case: case.name)
def test_the_operations_that_families_build_on(case):
    assert difference(*on_both(case, Modules(FASTEST), jax.devices()[0])) == ""


@pytest.mark.parametrize("isa", instruction_sets()[:-1])
@pytest.mark.parametrize("case", list(encoder_cases()), ids=lambda case: case.name)
def test_the_operations_of_encoders_follow_each_instruction_set(case, isa):
    assert difference(*on_both(case, Modules(isa), jax.devices()[0])) == ""


def test_a_recurrent_head_that_is_too_wide_is_refused():
    with pytest.raises(ModelError, match="at most 256"):
        CudaOps(Modules(FASTEST)).delta(*[None] * 4, np.zeros((1, 1, 257, 1)), None, False)
