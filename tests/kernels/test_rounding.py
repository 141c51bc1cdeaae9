"""`kernels = avx512bf16`: the exact kernels' bits, for activations that are rounded to bfloat16."""

import jax.numpy as jnp
import numpy as np
import pytest

from colibri_jax.kernels.cpu.library import ROUNDING_SET, can_run
from colibri_jax.kernels.cpu.ops import CpuOps
from experiments.gpu.cases import normal
from experiments.gpu.encoder_operations import spans_of
from tests.kernels.compiled import jitted
from tests.kernels.test_within import LENGTHS, attend, every_kind, options_of, row_by_row
from tests.matrices import as_rows, random_matrix

pytestmark = pytest.mark.skipif(not can_run(ROUNDING_SET), reason="This CPU lacks AVX512-BF16.")


def rounded(x):
    return x.astype(jnp.bfloat16).astype(np.float32)


@pytest.mark.parametrize("layout", ["rows", "panels"])
@pytest.mark.parametrize("columns", [1, 64, 77, 802])
def test_a_product_has_the_exact_bits_of_its_rounded_activations_in_any_batch(columns, layout):
    rng = np.random.default_rng(columns)
    data, _ = random_matrix(rng, "bf16", 171, columns)
    matrix = (as_rows(data[:150], "bf16", columns, layout), as_rows(data[150:], "bf16", columns, layout))
    other = (as_rows(random_matrix(rng, "f16", 20, columns)[0], "f16", columns, layout),)
    x, bias = rng.normal(size=(203, columns)).astype(np.float32), rng.normal(size=171).astype(np.float32)

    def products(isa, x, count):
        return jitted(CpuOps(isa, 3), "linear")(x, [matrix, other], np.int32(count), biases=[bias, None])

    for count in 1, 5, 8, 9, 29, 203:
        found, found_other = products(ROUNDING_SET, x, count)
        exact, exact_other = products("avx512", x, count)
        np.testing.assert_array_equal(found, products("avx512", rounded(x), count)[0])
        np.testing.assert_array_equal(found_other, exact_other)
        assert not np.array_equal(found, exact)


@every_kind
@pytest.mark.parametrize(("heads", "kv_heads", "head_width"), [(4, 2, 21), (1, 1, 200)])
def test_attention_stays_near_a_plain_loop_and_a_text_has_the_same_bits_alone(kind, heads, kv_heads, head_width):
    spans, count, ops = spans_of(LENGTHS, padding=5), sum(LENGTHS), CpuOps(ROUNDING_SET, 3)
    queries = rounded(normal(len(spans), heads * head_width))
    keys, values = (rounded(normal(len(spans), kv_heads * head_width, seed=seed)) for seed in (1, 2))
    options = options_of(kind, heads * head_width)
    if relative := options.get("relative"):
        options["relative"] = relative._replace(keys=rounded(relative.keys), queries=rounded(relative.queries))
    found = attend(ops, queries, keys, values, spans, count, head_width, **options)
    wanted = row_by_row(queries[:count], keys, values, spans[:count], head_width, **options)
    np.testing.assert_allclose(found[:count], wanted, atol=np.abs(values).max() / 2**8)  # Its weights are rounded.
    own = slice(LENGTHS[0], LENGTHS[0] + LENGTHS[1])
    alone = attend(
        ops, queries[own], keys[own], values[own], spans_of([LENGTHS[1]], padding=0), LENGTHS[1], head_width, **options
    )
    np.testing.assert_array_equal(alone, found[own])
