"""Attention within whole texts, against a loop over rows in float64 and against transformers' DeBERTa."""

import jax
import numpy as np
import pytest

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.cpu.backend import CpuBackend
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.operands import Relative
from colibri_jax.kernels.reference import JaxOps
from colibri_jax.kernels.reference_backend import JaxBackend
from experiments.gpu.cases import normal
from experiments.gpu.encoder_operations import random_relative, spans_of

FASTEST = CpuOps(instruction_sets()[-1], 2)
every_set = pytest.mark.parametrize("isa", instruction_sets())
LENGTHS, SCALE = [3, 150, 1, 64, 17], 0.3
KINDS = {
    "whole": {},
    "causal": {"ahead": 0},
    "local": {"behind": 20, "ahead": 33},
    "itself": {"behind": 0, "ahead": 0},
    "relative": {"buckets": 12},
    "relative and local": {"buckets": 12, "behind": 70, "ahead": 5},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def options_of(kind, width):
    options = dict(KINDS[kind])
    if buckets := options.pop("buckets", 0):
        options["relative"] = random_relative(buckets, width, farthest=90)
    return options


def attend(ops, queries, keys, values, spans, count, head_width, **options):
    return np.asarray(ops.attend_within(queries, keys, values, spans, np.int32(count), head_width, SCALE, **options))


def row_by_row(queries, keys, values, spans, head_width, behind=10**6, ahead=10**6, relative=None):
    def by_head(x):
        heads = np.float64(x).reshape(len(x), x.shape[1] // head_width, head_width)
        return heads.repeat(queries.shape[1] // x.shape[1], axis=1)

    outputs = np.zeros(queries.shape)
    for row, (first, end) in enumerate(spans):
        seen, query = np.arange(max(first, row - behind), min(end, row + ahead + 1)), by_head(queries[row, None])
        scores = (query * by_head(keys[seen])).sum(2)
        if relative:
            farthest = len(relative.buckets) // 2
            buckets = relative.buckets[np.clip(row - seen, -farthest, farthest) + farthest]
            scores += (query * by_head(relative.keys[buckets])).sum(2)
            scores += (by_head(keys[seen]) * by_head(relative.queries[buckets])).sum(2)
        weights = np.exp(SCALE * scores)
        outputs[row] = np.einsum("kh,khi->hi", weights / weights.sum(0), by_head(values[seen])).ravel()
    return outputs


@every_kind
@pytest.mark.parametrize(("heads", "kv_heads", "head_width"), [(3, 3, 32), (4, 2, 22), (1, 1, 256)])
def test_every_back_end_matches_a_plain_loop(kind, heads, kv_heads, head_width):
    spans, count = spans_of(LENGTHS, padding=5), sum(LENGTHS)
    queries = normal(len(spans), heads * head_width)
    keys, values = (normal(len(spans), kv_heads * head_width, seed=seed) for seed in (1, 2))
    options = options_of(kind, heads * head_width)
    wanted = row_by_row(queries[:count], keys, values, spans[:count], head_width, **options)
    for ops in JaxOps(), *(CpuOps(isa, 3) for isa in instruction_sets()):
        found = attend(ops, queries, keys, values, spans, count, head_width, **options)
        np.testing.assert_allclose(found[:count], wanted, atol=4e-5)
        assert np.isfinite(found).all()


@pytest.mark.parametrize("ops", [FASTEST, JaxOps()], ids=["cpu", "jax"])
def test_queries_may_attend_to_other_rows_or_to_none(ops):
    queries, keys, values = normal(9, 32), normal(200, 16, seed=1), normal(200, 16, seed=2)
    spans = np.int32([[70, 200]] * 4 + [[5, 5]] * 2 + [[0, 70]] * 3)
    found = attend(ops, queries, keys, values, spans, 9, 16)
    np.testing.assert_allclose(found, row_by_row(queries, keys, values, spans, 16), atol=1e-5)
    assert not found[4:6].any()


@every_set
@every_kind
def test_a_texts_bits_ignore_its_place_its_neighbours_and_the_threads(isa, kind):
    vectors, options = [normal(150, 48, seed=seed) for seed in range(3)], options_of(kind, 48)
    alone = attend(CpuOps(isa, 1), *vectors, spans_of([150]), 150, 24, **options)
    among = [np.pad(each, ((37, 13), (0, 0)), constant_values=np.nan) for each in vectors]
    found = attend(CpuOps(isa, 3), *among, spans_of([30, 7, 150, 4], padding=9), 191, 24, **options)
    np.testing.assert_array_equal(found[37:187], alone)
    assert not found[191:].any()


@every_set
def test_scores_far_apart_neither_overflow_nor_vanish(isa):
    keys, values = np.zeros((130, 16), np.float32), normal(130, 16)
    keys[:, 0] = -3e4
    keys[100, 0] = -2e4
    queries = np.zeros((2, 16), np.float32)
    queries[:, 0] = 1, -1
    found = attend(CpuOps(isa, 1), queries, keys, values, np.int32([[0, 130]] * 2), 2, 16)
    np.testing.assert_allclose(found, [values[100], np.delete(values, 100, axis=0).mean(0)], atol=1e-6)


def test_relative_scores_are_debertas():
    torch = pytest.importorskip("torch")
    from transformers import DebertaV2Config
    from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "position_buckets": 8, "max_position_embeddings": 64}
    config = DebertaV2Config(**sizes, relative_attention=True, share_att_key=True, pos_att_type=["c2p", "p2c"])
    torch.manual_seed(0)
    layer, x, embeddings = deberta.DisentangledSelfAttention(config).eval(), torch.randn(80, 32), torch.randn(16, 32)
    with torch.no_grad():
        wanted = layer(x[None], torch.ones(1, 1, 80, 80), rel_embeddings=embeddings)[0][0]
        vectors = [projection(x).numpy() for projection in (layer.query_proj, layer.key_proj, layer.value_proj)]
        buckets = (deberta.make_log_bucket_position(torch.arange(-79, 80), 8, 64) + 8).clamp(0, 15).int()
        relative = Relative(layer.key_proj(embeddings).numpy(), layer.query_proj(embeddings).numpy(), buckets.numpy())
    found = FASTEST.attend_within(*vectors, spans_of([80]), np.int32(80), 16, 48**-0.5, relative=relative)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_no_real_rows_read_nothing():
    nothing = np.full((4, 16), np.nan, np.float32)
    assert not attend(FASTEST, nothing, nothing, nothing, np.full((4, 2), 10**9, np.int32), 0, 16).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spans": np.int32([[0, 5]] * 4)}, "span lies outside"),
        ({"spans": np.int32([[-1, 4]] * 4)}, "span lies outside"),
        ({"spans": np.int32([[0, 4]] * 3)}, "do not fit"),
        ({"values": normal(3, 16)}, "do not fit"),
        ({"head_width": 12}, "do not fit"),
        ({"relative": Relative(normal(2, 16), normal(2, 16), np.int32([0, 1, 2]))}, "bucket lies outside"),
        ({"relative": Relative(normal(2, 16), normal(2, 16), np.int32([0, 1]))}, "odd in number"),
        ({"relative": Relative(normal(2, 8), normal(2, 8), np.int32([0]))}, "rows of 16 values"),
    ],
)
def test_what_would_be_read_outside_an_array_is_refused(changes, message):
    vectors = dict.fromkeys(("queries", "keys", "values"), normal(4, 16))
    with pytest.raises(Exception, match=message):
        attend(FASTEST, **vectors | {"spans": spans_of([4]), "count": 4, "head_width": 16} | changes)


@pytest.mark.parametrize("buckets", [0, 512])
@pytest.mark.parametrize(("tokens", "context"), [(2048, 2048), (2048, 64), (64, 64)])
def test_plain_jax_stays_within_the_memory_that_it_states(tokens, context, buckets):
    sizes = {"width": 128, "layer_floats": 0, "widest_input": 128, "heads": 4, "key_width": 128}
    workload = Workload(**sizes, attends_within=True, relative_buckets=buckets)
    x, relative = normal(tokens, 128), random_relative(buckets, 128, context) if buckets else None
    function = jax.jit(JaxOps().attend_within, static_argnums=(5, 6))
    compiled = function.lower(x, x, x, spans_of([tokens]), np.int32(tokens), 32, SCALE, relative=relative).compile()
    used = compiled.memory_analysis().temp_size_in_bytes
    assert used <= JaxBackend().step_bytes(workload, 0, tokens, context, 1) <= 4 * used


def test_the_cpus_scratch_counts_the_tables_of_buckets():
    def runtime_bytes(buckets):
        sizes = {"width": 128, "layer_floats": 0, "widest_input": 128, "heads": 4, "key_width": 128}
        workload = Workload(**sizes, attends_within=True, relative_buckets=buckets)
        return CpuBackend(None, 3).runtime_bytes(workload, ["f32"], 512)

    threads, tables, queries_in_a_tile = 3, 2, 64
    assert runtime_bytes(512) - runtime_bytes(0) == threads * tables * 512 * queries_in_a_tile * 4
