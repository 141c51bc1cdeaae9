import jax.numpy as jnp
import numpy as np
import pytest

from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.operands import Batch
from colibri_jax.kernels.reference import JaxOps
from colibri_jax.models.state import kv_state
from tests.kernels.compiled import jitted

PAGES = np.array([[4, 0, 2], [5, 1, 3]], np.int32)
LENGTHS = (150, 70)
SCALE = 0.3


def draw(heads, kv_heads, width):
    rng = np.random.default_rng(0)
    return [[rng.normal(size=(n, h * width)).astype(np.float32) for h in (heads, kv_heads, kv_heads)] for n in LENGTHS]


def as_cached(x, dtype):
    peaks = np.abs(x).max(-1, keepdims=True)
    return np.round(x * (127 / peaks)) * peaks / 127 if dtype == np.int8 else x.astype(dtype)


def by_hand(queries, keys, values, width, window, dtype):
    n = len(queries)
    queries = queries.reshape(n, -1, width).astype(np.float64)
    keys, values = (as_cached(x.reshape(n, -1, width), dtype) for x in (keys, values))
    keys, values = (x.repeat(queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    age = np.arange(n)[:, None] - np.arange(n)
    weights = np.exp(np.einsum("thd,shd->hts", queries, keys) * SCALE) * ((age >= 0) & (age < (window or n)))
    return np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), values).reshape(n, -1)


def run(ops, data, steps, width, window, dtype, fill):
    """Each step is (sequence, position) pairs, padded to one size. Gives each sequence's outputs."""
    state = kv_state(data[0][1].shape[1] // width, width)
    cache = tuple(jnp.full((6, *paged.shape_in(dtype)), fill, dtype) for paged in state.paged)
    attend = jitted(ops, "attend", static_argnums=(5, 6), donate_argnums=3)
    outputs, size = [np.zeros_like(sequence[0]) for sequence in data], max(map(len, steps)) + 2
    for step in steps:
        padded = step + [(0, 0)] * (size - len(step))
        inputs = [
            np.stack([data[s][which][p] + (i >= len(step)) for i, (s, p) in enumerate(padded)]) for which in range(3)
        ]
        batch = Batch(np.int32(len(step)), *np.array(padded, np.int32).T, PAGES, np.zeros(0, np.float32))
        attended, cache = attend(*inputs, cache, batch, SCALE, window)
        for (s, p), row in zip(step, np.asarray(attended), strict=False):
            outputs[s][p] = row
    return outputs


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize(("heads", "kv_heads", "width", "window"), [(4, 2, 64, 0), (7, 1, 22, 0), (3, 3, 80, 67)])
def test_attention_is_right_and_the_same_for_any_chunking(isa, dtype, heads, kv_heads, width, window):
    data = draw(heads, kv_heads, width)
    tokens = [(s, p) for s, n in enumerate(LENGTHS) for p in range(n)]
    mixed = sorted(tokens, key=lambda token: token[1] // 5)
    arguments = width, window, dtype

    # The unfilled cache holds NaN, so reading any of it would show.
    nan = -1 if dtype == np.int8 else np.nan
    whole = run(CpuOps(isa, 3), data, [tokens], *arguments, nan)
    reference = run(JaxOps(), data, [mixed[:99], mixed[99:]], *arguments, 0)
    for sequence, ours, plain in zip(data, whole, reference, strict=True):
        np.testing.assert_allclose(plain, by_hand(*sequence, *arguments), atol=1e-5)
        np.testing.assert_allclose(ours, plain, atol=1e-5)
    for size in (1, 13):
        steps = [mixed[start : start + size] for start in range(0, len(mixed), size)]
        chunked = run(CpuOps(isa, 2), data, steps, *arguments, nan)
        np.testing.assert_array_equal(np.concatenate(chunked), np.concatenate(whole))


@pytest.mark.parametrize("ops", [JaxOps(), *(CpuOps(isa, 1) for isa in instruction_sets())], ids=str)
def test_float16_caching_rounds_as_numpy_does_and_saturates(ops):
    rng = np.random.default_rng(1)
    values = (rng.normal(size=(1, 512)) * 10.0 ** rng.uniform(-9, 6, (1, 512))).astype(np.float32)
    values[0, :4] = 1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25  # Ties.
    data = [[np.zeros_like(values), np.zeros_like(values), values]]
    (output,) = run(ops, data, [[(0, 0)]], 512, 0, np.float16, 0)
    np.testing.assert_array_equal(output, values.clip(-65504, 65504).astype(np.float16))


def test_a_position_past_the_cache_is_refused():
    data = [[np.zeros((200, 8), np.float32)] * 3]
    with pytest.raises(Exception, match="outside the KV cache"):
        run(CpuOps("portable", 1), data, [[(0, 192)]], 8, 0, np.float16, 0)
