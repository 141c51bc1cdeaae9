"""DeepSeek V4: hyper-connections around compressed attention, and experts that the first layers pick by token id.

A layer's entries are weighted means of its tokens. Where they overlap, an indexer chooses among them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch, Count, Entries, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.family import (
    MAX_LAYERS,
    ExpertSpec,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    Routed,
    StateArrays,
    TokenIds,
)
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.kin import v4_config, v4_layers
from colibri_jax.models.kin.v4_config import CommonConfig
from colibri_jax.models.kin.v4_layers import Pending
from colibri_jax.models.mixers import compressed
from colibri_jax.models.mixers.compressed import also_named, flat, named
from colibri_jax.models.mixture import SHARED
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.state import State, entry_state, pooling_state
from colibri_jax.models.streams import hyper_connections
from colibri_jax.models.streams.hyper_connections import Mixes, Streams
from colibri_jax.models.weights import Weight

INDEXED_RATIO = 4  # Where a source has only ratios, this one marks the layers with an indexer.
INDEXED, UNINDEXED, WINDOWED = "compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"
# The projections of a layer's input. It has the first two, and may have the others.
INPUT_MATRICES = (
    *("attn_q_a", "attn_kv", "index_weights"),
    *("attn_compressor_kv", "attn_compressor_gate", "indexer_compressor_kv", "indexer_compressor_gate"),
)


@dataclass(frozen=True, kw_only=True)
class V4Config(CommonConfig):
    indexed_layers: tuple[int, ...] = ()
    hashed_layers: tuple[int, ...] = ()  # Those that pick experts by token id.


class Kind(NamedTuple):
    ratio: int
    is_indexed: bool


class Carry(NamedTuple):
    streams: Streams
    tokens: TokenIds
    pending: Pending | None = None


def embed(ops: Ops, config: V4Config, params: Params, x: Activations, tokens: TokenIds) -> Carry:
    return Carry(hyper_connections.spread(config.connections, x), tokens)


def before_experts(
    ops: Ops, config: V4Config, spec: LayerSpec, params: Params, carry: Carry, state: StateArrays, batch: Batch
) -> LayerOutput:
    assert isinstance(spec.kind, Kind)
    x, mixes = _enter(ops, config, params, "attn", carry.streams, batch)
    attended, state = _attend(ops, config, spec.kind, params, x, state, batch)
    streams = hyper_connections.expand(ops, carry.streams, attended, mixes)
    x, mixes = _enter(ops, config, params, "ffn", streams, batch)
    pending = Pending(mixes, feed_forward.network(ops, params, x, batch, SHARED, config.activation))
    return LayerOutput(
        Carry(streams, carry.tokens, pending), state, v4_layers.pick(ops, config, params, x, batch, carry.tokens)
    )


def route(ops: Ops, config: V4Config, params: Params, carry: Carry, batch: Batch) -> Routed:
    x, _ = _enter(ops, config, params, "ffn", carry.streams, batch)
    return v4_layers.pick(ops, config, params, x, batch, carry.tokens)


def before_head(ops: Ops, config: V4Config, params: Params, carry: Carry, count: Count) -> Activations:
    shares = hyper_connections.head_shares(ops, config.connections, params, carry.streams, count)
    return hyper_connections.collapse(ops, carry.streams, shares)


def _enter(
    ops: Ops, config: V4Config, params: Params, site: str, streams: Streams, batch: Batch
) -> tuple[Activations, Mixes]:
    mixes = hyper_connections.mixes_at(ops, config.connections, params, site, streams, batch.real_tokens)
    x = hyper_connections.collapse(ops, streams, mixes.pre)
    return ops.rms_norm(x, params[f"{site}_norm"], config.norm_epsilon), mixes


def _attend(
    ops: Ops, config: V4Config, kind: Kind, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    projected = compressed.project_all(ops, params, x, batch, *INPUT_MATRICES)
    narrow_queries = ops.rms_norm(projected["attn_q_a"], params["attn_q_a_norm"], config.norm_epsilon)
    projected |= compressed.project_all(ops, params, narrow_queries, batch, "attn_q_b", "index_q")
    queries = ops.rms_norm(projected["attn_q_b"], None, config.norm_epsilon, config.head_width)
    entries, others = [], state[1:]
    if kind.ratio:
        gather = _chosen_entries if kind.is_indexed else _all_entries
        part, others = gather(ops, config, kind.ratio, params, projected, others, batch)
        entries.append(part)
    result, window = compressed.attend(ops, config, params, queries, projected["attn_kv"], state[0], entries, batch)
    return result, (window, *others)


def _all_entries(
    ops: Ops, config: V4Config, ratio: int, params: Params, projected: Params, state: StateArrays, batch: Batch
) -> tuple[Entries, StateArrays]:
    cache, sums = state
    entries, sums = _compress(ops, config, ratio, params, projected, "attn", sums, batch)
    entries = compressed.turn(ops, entries, config.head_width, compressed.entry_rotation(config, batch, ratio))
    cache = ops.remember(cache, entries, batch, ratio)
    return Entries(cache, ratio=ratio), (cache, sums)


def _chosen_entries(
    ops: Ops, config: V4Config, ratio: int, params: Params, projected: Params, state: StateArrays, batch: Batch
) -> tuple[Entries, StateArrays]:
    """Only the order of the indexer's scores matters, so its two constant factors are left out."""
    (cache, key_cache, sums, key_sums), indexer = state, config.indexer
    entries, sums = _compress(ops, config, ratio, params, projected, "attn", sums, batch)
    keys, key_sums = _compress(ops, config, ratio, params, projected, "indexer", key_sums, batch)
    ends = Heads(config.head_width, indexer.width, at_end=True)
    entries, keys = ops.rotate(entries, keys, compressed.entry_rotation(config, batch, ratio), True, ends)
    cache, key_cache = ops.remember(cache, entries, batch, ratio), ops.remember(key_cache, keys, batch, ratio)
    queries = compressed.turn(ops, projected["index_q"], indexer.width, compressed.token_rotation(batch, ratio))
    count = min(indexer.top_k, compressed.most_entries(batch, ratio))
    chosen = ops.choose(queries, projected["index_weights"], Entries(key_cache, ratio=ratio), batch, count)
    return Entries(cache, ratio=ratio, chosen=chosen), (cache, key_cache, sums, key_sums)


def _compress(
    ops: Ops, config: V4Config, ratio: int, params: Params, projected: Params, owner: str, sums: Array, batch: Batch
) -> tuple[Activations, Array]:
    """For a token that completes an entry, that entry."""
    biases = params[f"{owner}_compressor_ape"].reshape(ratio, -1)[batch.positions % ratio]
    scores = ops.add_scaled(projected[f"{owner}_compressor_gate"], biases, 1.0)
    pooled, sums = ops.pool(projected[f"{owner}_compressor_kv"], scores, sums, batch, ratio)
    return ops.rms_norm(pooled, params[f"{owner}_compressor_norm"], config.norm_epsilon), sums


def layers(config: V4Config) -> list[LayerSpec]:
    kinds = [Kind(ratio, layer in config.indexed_layers) for layer, ratio in enumerate(config.ratios)]
    return [
        LayerSpec(_state(config, kind), ExpertSpec(config.activation, layer not in config.hashed_layers), kind)
        for layer, kind in enumerate(kinds)
    ]


def _state(config: V4Config, kind: Kind) -> State:
    state = compressed.window_state(config)
    for owner, width in _compressors(config, kind).items():
        chosen_tokens = config.indexer.top_k * kind.ratio if kind.is_indexed and owner == "attn" else 0
        state += entry_state(width, ratio=kind.ratio).sparse(chosen_tokens)
        state += pooling_state(width, overlaps=kind.is_indexed)
    return state


def _compressors(config: V4Config, kind: Kind) -> dict[str, int]:
    """The width of each one's entries, by its owner."""
    if kind.is_indexed:
        return {"attn": config.head_width, "indexer": config.indexer.width}
    return {"attn": config.head_width} if kind.ratio else {}


def weights(config: V4Config) -> Iterator[Weight]:
    streams = config.connections.streams
    yield from v4_layers.outer_weights(config)
    for part, shape in ("fn", (streams, streams * config.width)), ("base", (streams,)), ("scale", (1,)):
        weight = named(f"hc_head_{part}", shape, "trunk", f"hc_head_{part}", None, f"output_hc_{part}.weight")
        yield also_named(weight, f"model.hc_head.hc_{part}")
    for layer, ratio in enumerate(config.ratios):
        kind = Kind(ratio, layer in config.indexed_layers)
        yield from v4_layers.connection_weights(config, layer)
        yield from compressed.weights(config, layer)
        for owner, width in _compressors(config, kind).items():
            yield from _compressor_weights(config, layer, kind, owner, width)
        if kind.is_indexed:
            yield from compressed.index_query_weights(config, layer)
        yield _table_weight(config, layer) if layer in config.hashed_layers else v4_layers.bias_weight(config, layer)
        yield from v4_layers.expert_weights(config, layer)


def _compressor_weights(config: V4Config, layer: int, kind: Kind, owner: str, width: int) -> Iterator[Weight]:
    own = "attn.compressor" if owner == "attn" else "attn.indexer.compressor"
    name, rows = f"{owner}_compressor", width * (2 if kind.is_indexed else 1)
    yield named(f"{name}_kv", (rows, config.width), "dense", f"{own}.wkv.weight", layer)
    yield named(f"{name}_gate", (rows, config.width), "dense", f"{own}.wgate.weight", layer)
    yield flat(named(f"{name}_ape", (kind.ratio, rows), "trunk", f"{own}.ape", layer))
    yield named(f"{name}_norm", (width,), "trunk", f"{own}.norm.weight", layer)


def _table_weight(config: V4Config, layer: int) -> Weight:
    shape, check = (config.vocabulary, config.top_k), partial(_checked_table, config.experts, layer)
    table = named("token_experts", shape, "trunk", "ffn.gate.tid2eid", layer, "ffn_gate_tid2eid.weight")
    origins = {kind: tuple(each._replace(change=check) for each in found) for kind, found in table.origins.items()}
    return flat(table._replace(origins=origins))


def _checked_table(experts: int, layer: int, table: NDArray[np.float32]) -> NDArray[np.float32]:
    is_wrong = ~np.isin(table, np.arange(experts)).all(axis=1) | (np.diff(np.sort(table)) == 0).any(axis=1)
    if is_wrong.any():
        token = int(is_wrong.argmax())
        raise ModelError(
            f"Layer {layer} routes token {token} to the experts {table[token].tolist()!s:.80}; they must differ and be "
            f"from 0 to {experts - 1}. Check that config and weights belong together."
        )
    return table


def from_hf(fields: Fields) -> V4Config:
    require(fields, "norm_topk_prob", (True,))
    count = fields.count("num_hidden_layers", most=MAX_LAYERS)
    if kinds := fields.items("layer_types", str)[:count]:
        rates = fields.section("compress_rates")
        by_kind = {WINDOWED: 0, INDEXED: rates.count(INDEXED, INDEXED_RATIO), UNINDEXED: rates.count(UNINDEXED, 128)}
        indexed = layers_of_kind(fields, "layer_types", INDEXED, (WINDOWED, UNINDEXED), count, ())
        ratios = tuple(by_kind[kind] for kind in kinds)
    else:
        for key, usual in ("compress_rate_csa", INDEXED_RATIO), ("compress_rate_hca", 128):
            require(fields, key, (usual,))
        indexed = _indexed_layers(ratios := tuple(fields.items("compress_ratios", int)[:count]))
    leading = range(fields.with_defaults(num_hash_layers=3).optional_count("num_hash_layers"))
    hashed = layers_of_kind(fields, "mlp_layer_types", "hash_moe", ("moe",), count, leading)
    return v4_config.from_hf(V4Config, fields, ratios, indexed_layers=indexed, hashed_layers=hashed)


def from_gguf(header: GgufHeader) -> V4Config:
    ratios = v4_config.gguf_ratios(header.fields)
    hashed = tuple(range(header.fields.optional_count("hash_layer_count", MAX_LAYERS)))
    return v4_config.from_gguf(V4Config, header, ratios, indexed_layers=_indexed_layers(ratios), hashed_layers=hashed)


def _indexed_layers(ratios: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(layer for layer, ratio in enumerate(ratios) if ratio == INDEXED_RATIO)


DEEPSEEK_V4 = Family(
    model_type="deepseek_v4",
    gguf_architecture="deepseek4",
    config_class=V4Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=v4_layers.SPARE_TENSORS,
    layers=layers,
    workload=v4_layers.workload,
    embed=embed,
    before_experts=before_experts,
    after_experts=v4_layers.after_experts,
    before_head=before_head,
    head=transformer.head,
    route=route,
    hidden=v4_layers.hidden,
    with_hidden=v4_layers.with_hidden,
)

FAMILIES = (DEEPSEEK_V4,)
