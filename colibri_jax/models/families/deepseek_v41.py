"""DeepSeek V4.1: V4's design, in which few layers make entries, few choose among them, and the others borrow both.

A site's input is collapsed with the shares that the site before it found. Some layers begin with Engram.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch, Chosen, Count, Entries, Heads, Rating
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
from colibri_jax.models.mixers.compressed import named
from colibri_jax.models.mixture import SHARED
from colibri_jax.models.ngrams import engram
from colibri_jax.models.ngrams.engram import EngramConfig
from colibri_jax.models.projections import project
from colibri_jax.models.state import entry_state, pooling_state
from colibri_jax.models.streams import hyper_connections
from colibri_jax.models.streams.hyper_connections import Shares, Streams
from colibri_jax.models.weights import Weight

MAX_RATIO = 2
INPUT_MATRICES = "attn_q_a", "attn_kv", "index_weights", "attn_compressor_kv", "attn_compressor_gate"


@dataclass(frozen=True)
class Candidates:
    """One indexer also finds the best blocks of entries, and those after it choose only within these."""

    layer: int
    blocks: int
    block_size: int


@dataclass(frozen=True, kw_only=True)
class V41Config(CommonConfig, EngramConfig):
    making_layers: tuple[int, ...]  # Those that make entries, for themselves and the layers up to the next.
    choosing_layers: tuple[int, ...]  # The same for the choice among them.
    candidates: Candidates | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self)

    def maker_for(self, layer: int) -> int | None:
        return max((each for each in self.making_layers if each <= layer), default=None)


class Kind(NamedTuple):
    ratio: int
    makes: bool
    chooses: bool
    finds_candidates: bool


class Carry(NamedTuple):
    streams: Streams
    shares: Shares  # For the next site's input.
    engram_rows: tuple[Activations, ...]  # For each Engram layer that is still to come.
    chosen: Chosen | None = None
    candidates: Chosen | None = None
    pending: Pending | None = None


def embed(ops: Ops, config: V41Config, params: Params, x: Activations, tokens: TokenIds) -> Carry:
    first_only = jnp.zeros((len(x), config.connections.streams), jnp.float32).at[:, 0].set(1)
    rows = tuple(params[table.name].reshape(len(x), -1) for table in config.engram.tables) if config.engram else ()
    return Carry(hyper_connections.spread(config.connections, x), first_only, rows)


def before_experts(
    ops: Ops, config: V41Config, spec: LayerSpec, params: Params, carry: Carry, state: StateArrays, batch: Batch
) -> LayerOutput:
    assert isinstance(spec.kind, Kind)
    streams, rows, count = carry.streams, carry.engram_rows, batch.real_tokens
    if "engram_kv" in params:
        streams, rows = engram.recall(ops, params, streams, rows[0], config.norm_epsilon, batch), rows[1:]
    mixes = hyper_connections.mixes_at(ops, config.connections, params, "attn", streams, count)
    x = _enter(ops, config, params, "attn", streams, carry.shares)
    attended, carry, state = _attend(ops, config, spec.kind, params, x, carry, state, batch)
    streams = hyper_connections.expand(ops, streams, attended, mixes)

    x = _enter(ops, config, params, "ffn", streams, mixes.pre)
    mixes = hyper_connections.mixes_at(ops, config.connections, params, "ffn", streams, count)
    pending = Pending(mixes, feed_forward.network(ops, params, x, batch, SHARED, config.activation))
    carry = carry._replace(streams=streams, shares=mixes.pre, engram_rows=rows, pending=pending)
    return LayerOutput(carry, state, v4_layers.pick(ops, config, params, x, batch))


def route(ops: Ops, config: V41Config, params: Params, carry: Carry, batch: Batch) -> Routed:
    mixes = hyper_connections.mixes_at(ops, config.connections, params, "attn", carry.streams, batch.real_tokens)
    return v4_layers.pick(ops, config, params, _enter(ops, config, params, "ffn", carry.streams, mixes.pre), batch)


def before_head(ops: Ops, config: V41Config, params: Params, carry: Carry, count: Count) -> Activations:
    return hyper_connections.collapse(ops, carry.streams, carry.shares)


def _enter(ops: Ops, config: V41Config, params: Params, site: str, streams: Streams, shares: Shares) -> Activations:
    return ops.rms_norm(hyper_connections.collapse(ops, streams, shares), params[f"{site}_norm"], config.norm_epsilon)


def _attend(
    ops: Ops,
    config: V41Config,
    kind: Kind,
    params: Params,
    x: Activations,
    carry: Carry,
    state: StateArrays,
    batch: Batch,
) -> tuple[Activations, Carry, StateArrays]:
    """A maker's state is its window, its entries, their keys and any sums. A borrower's window comes first."""
    projected = compressed.project_all(ops, params, x, batch, *INPUT_MATRICES)
    narrow_queries = ops.rms_norm(projected["attn_q_a"], params["attn_q_a_norm"], config.norm_epsilon)
    projected |= compressed.project_all(ops, params, narrow_queries, batch, "attn_q_b", "index_q")
    entries, others = [], state[1:]
    if kind.makes:
        others = _make_entries(ops, config, kind.ratio, params, projected, others, batch)
    if kind.ratio:
        cache, key_cache, *_ = others if kind.makes else others[1:]
        if kind.chooses:
            carry = _choose(ops, config, kind, projected, Entries(key_cache, ratio=kind.ratio), carry, batch)
        entries.append(Entries(cache, ratio=kind.ratio, chosen=carry.chosen))
    queries, vectors = projected["attn_q_b"], projected["attn_kv"]
    result, window = compressed.attend(ops, config, params, queries, vectors, state[0], entries, batch)
    return result, carry, (window, *others)


def _make_entries(
    ops: Ops, config: V41Config, ratio: int, params: Params, projected: Params, state: StateArrays, batch: Batch
) -> StateArrays:
    (cache, key_cache, *sums), entries = state, projected["attn_compressor_kv"]
    if ratio > 1:
        entries, sums[0] = ops.pool(entries, projected["attn_compressor_gate"], sums[0], batch, ratio)
    entries = ops.rms_norm(entries, params["attn_compressor_norm"], config.norm_epsilon)
    keys = ops.rms_norm(project(ops, params, entries, batch, "index_k")[0], params["index_norm"], config.norm_epsilon)
    ends = Heads(config.head_width, config.indexer.width, at_end=True)
    entries, keys = ops.rotate(entries, keys, compressed.entry_rotation(config, batch, ratio), True, ends)
    return ops.remember(cache, entries, batch, ratio), ops.remember(key_cache, keys, batch, ratio), *sums


def _choose(
    ops: Ops, config: V41Config, kind: Kind, projected: Params, keys: Entries, carry: Carry, batch: Batch
) -> Carry:
    """Only the order of the indexer's scores matters, so its two constant factors are left out."""
    indexer, most, weights = config.indexer, compressed.most_entries(batch, kind.ratio), projected["index_weights"]
    queries = compressed.turn(ops, projected["index_q"], indexer.width, compressed.token_rotation(batch, kind.ratio))
    # While a sequence can hold no more blocks than are wanted, all are candidates.
    if (candidates := config.candidates) and most > candidates.blocks * candidates.block_size:
        if kind.finds_candidates:
            rating = Rating(candidates.block_size, pinned=1)
            carry = carry._replace(candidates=ops.choose(queries, weights, keys, batch, candidates.blocks, rating))
        elif carry.candidates is not None:
            keys = keys._replace(chosen=carry.candidates, run=candidates.block_size)
    return carry._replace(chosen=ops.choose(queries, weights, keys, batch, min(indexer.top_k, most)))


def layers(config: V41Config) -> list[LayerSpec]:
    specs = []
    for layer, ratio in enumerate(config.ratios):
        finds_candidates = config.candidates is not None and config.candidates.layer == layer
        kind = Kind(ratio, layer in config.making_layers, layer in config.choosing_layers, finds_candidates)
        state = compressed.window_state(config)
        if kind.makes:
            state += entry_state(config.head_width, ratio=ratio).sparse(config.indexer.top_k * ratio)
            state += entry_state(config.indexer.width, ratio=ratio)
        if kind.makes and ratio > 1:
            state += pooling_state(config.head_width)
        lender = config.maker_for(layer) if ratio and not kind.makes else None
        specs.append(LayerSpec(state, ExpertSpec(config.activation), kind, lender))
    return specs


def workload(config: V41Config) -> Workload:
    streams, inputs = config.connections.streams, config.engram.input_width if config.engram else 0
    rows = inputs * len(config.engram.tables) if config.engram else 0
    choices = config.indexer.top_k + (config.candidates.blocks if config.candidates else 0)
    plain = v4_layers.workload(config, streams + rows + choices)
    recalling = (4 * streams + 2) * config.width if config.engram else 0
    return replace(plain, layer_floats=plain.layer_floats + recalling, widest_input=max(plain.widest_input, inputs))


def weights(config: V41Config) -> Iterator[Weight]:
    yield from v4_layers.outer_weights(config)
    if config.engram:
        yield from engram.table_weights(config.engram)
    for layer in range(config.layers):
        if config.engram and any(table.layer == layer for table in config.engram.tables):
            yield from engram.layer_weights(config.engram, config.connections.streams, config.width, layer)
        yield from v4_layers.connection_weights(config, layer)
        yield from compressed.weights(config, layer)
        if layer in config.making_layers:
            yield from _maker_weights(config, layer)
        if layer in config.choosing_layers:
            yield from compressed.index_query_weights(config, layer)
        yield v4_layers.bias_weight(config, layer)
        yield from v4_layers.expert_weights(config, layer)


def _maker_weights(config: V41Config, layer: int) -> Iterator[Weight]:
    width, key_width = config.head_width, config.indexer.width
    yield named("attn_compressor_kv", (width, config.width), "dense", "attn.compressor.wkv.weight", layer)
    if config.ratios[layer] > 1:
        yield named("attn_compressor_gate", (width, config.width), "dense", "attn.compressor.wgate.weight", layer)
    yield named("attn_compressor_norm", (width,), "trunk", "attn.compressor.norm.weight", layer)
    yield named("index_k", (key_width, width), "dense", "attn.indexer.wk.weight", layer, "indexer.attn_k.weight")
    yield named("index_norm", (key_width,), "trunk", "attn.indexer.k_norm.weight", layer, "indexer.k_norm.weight")


def _check(config: V41Config) -> None:
    with_entries = [layer for layer, ratio in enumerate(config.ratios) if ratio]
    if not set(config.making_layers) <= set(config.choosing_layers) <= set(with_entries):
        raise ModelError("The model's key-value sources must be index sources, and those must have compression ratios.")
    for layer in with_entries:
        ratio, maker = config.ratios[layer], config.maker_for(layer)
        if ratio > MAX_RATIO or maker is None or config.ratios[maker] != ratio:
            raise ModelError(
                f"Layer {layer} of the model has the compression ratio {ratio}; it must be at most {MAX_RATIO}, and "
                "that of the latest key-value source."
            )
    if not (candidates := config.candidates):
        return
    later_ratios = {config.ratios[layer] for layer in config.choosing_layers if layer >= candidates.layer}
    if candidates.layer not in config.choosing_layers or len(later_ratios) > 1:
        raise ModelError("The model's candidate source must be an index source, with the ratio of all later ones.")
    if (candidates.blocks - 1) * candidates.block_size + 1 < config.indexer.top_k:
        raise ModelError(
            f"The model's candidate blocks may hold fewer than the {config.indexer.top_k} entries it picks."
        )


def _candidates(fields: Fields, layer: str, blocks: str, block_size: str) -> Candidates | None:
    if fields.get(layer, -1) == -1:
        return None
    return Candidates(fields.optional_count(layer, MAX_LAYERS), fields.count(blocks), fields.count(block_size))


def _with_router(config: V41Config) -> V41Config:
    """A lone expert keeps its score as its weight."""
    return replace(config, router=replace(config.router, normalizes=config.router.normalizes and config.top_k > 1))


def from_hf(fields: Fields) -> V41Config:
    for key, supported in ("gate_temp", 1), ("num_hash_layers", 0), ("hc_pre_from_prev_sublayer", True):
        require(fields, key, (supported,))
    config = v4_config.from_hf(
        V41Config,
        fields,
        tuple(fields.items("compress_ratios", int)[: fields.count("num_hidden_layers", most=MAX_LAYERS)]),
        making_layers=tuple(fields.items("kv_source_layer_ids", int)),
        choosing_layers=tuple(fields.items("index_source_layer_ids", int)),
        candidates=_candidates(fields, "candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"),
        engram=engram.from_hf(fields),
    )
    return _with_router(config)


def from_gguf(header: GgufHeader) -> V41Config:
    fields = header.fields
    require(fields, "hash_layer_count", (0,))
    keys = (f"attention.indexer.candidate_{key}" for key in ("source_layer", "top_k_blocks", "block_size"))
    config = v4_config.from_gguf(
        V41Config,
        header,
        v4_config.gguf_ratios(fields),
        making_layers=tuple(fields.items("attention.kv_source_layers", int)),
        choosing_layers=tuple(fields.items("attention.indexer.source_layers", int)),
        candidates=_candidates(fields, *keys),
        engram=engram.from_gguf(fields),
    )
    return _with_router(config)


DEEPSEEK_V41 = Family(
    model_type="deepseek_v41",
    gguf_architecture="deepseek41",
    config_class=V41Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=v4_layers.SPARE_TENSORS,
    layers=layers,
    workload=workload,
    pick_rows=engram.pick_rows,
    embed=embed,
    before_experts=before_experts,
    after_experts=v4_layers.after_experts,
    before_head=before_head,
    head=transformer.head,
    route=route,
    hidden=v4_layers.hidden,
    with_hidden=v4_layers.with_hidden,
)

FAMILIES = (DEEPSEEK_V41,)
