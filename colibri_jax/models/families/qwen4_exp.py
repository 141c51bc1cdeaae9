"""Qwen3.8-Flash-Next: Qwen3.5's mixers and experts on gated streams, with sparse attention and a table of n-grams."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import PAGE_TOKENS, Activations, Batch, Count, Matrix
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import qwen3_next
from colibri_jax.models.families.qwen3_next import Qwen3NextConfig
from colibri_jax.models.family import (
    ExpertSpec,
    Family,
    LayerOutput,
    LayerSpec,
    Ngrams,
    Params,
    Routed,
    StateArrays,
    TokenIds,
)
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import delta, pooled_attention
from colibri_jax.models.mixers.pooled_attention import PooledConfig, PooledIndexer
from colibri_jax.models.ngrams import ngram_layer
from colibri_jax.models.ngrams.ngram_hashing import HashedTable, NgramHashing
from colibri_jax.models.projections import project
from colibri_jax.models.reading.spellings import with_one_added
from colibri_jax.models.streams import gated_streams, hyper_connections
from colibri_jax.models.streams.gated_streams import GatedStreams, WriteGates
from colibri_jax.models.streams.hyper_connections import MAX_STREAMS, Streams
from colibri_jax.models.weights import Weight

ATTENTION_KINDS = ("full_attention", "indexed_attention")


@dataclass(frozen=True, kw_only=True)
class Qwen4Config(Qwen3NextConfig, PooledConfig):
    streams: GatedStreams
    hashing: NgramHashing | None
    has_sigmoid_gate: bool  # On DeltaNet's output, or else SiLU.

    @property
    def tables(self) -> tuple[HashedTable, ...]:
        return self.hashing.tables if self.hashing else ()

    @property
    def ngram_tokens(self) -> int:
        return self.hashing.tokens if self.hashing else 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dense_layers or not (self.experts and self.shared_width):
            raise ModelError("A qwen4_exp model needs routed experts and a shared one in every layer.")
        if self.hashing and (self.hashing.taps < 2 or any(each.layer not in self.delta.layers for each in self.tables)):
            raise ModelError("The model's n-gram layers must be among its DeltaNet layers, and have two taps or more.")


class Carry(NamedTuple):
    streams: Streams
    table_rows: tuple[Activations, ...]  # Of each table.
    # What a layer keeps while its routed experts run.
    shared: Activations
    write_gates: WriteGates


def pick_rows(config: Qwen4Config, ngrams: Ngrams) -> dict[str, NDArray[np.int64]]:
    hashing = config.hashing
    return {table.name: table.rows_for(ngrams, hashing.end_token) for table in hashing.tables} if hashing else {}


def embed(ops: Ops, config: Qwen4Config, params: Params, x: Activations, tokens: TokenIds) -> Carry:
    streams = jnp.repeat(x[:, None], config.streams.count, axis=1)
    table_rows = tuple(params[table.name].reshape(len(x), -1) for table in config.tables)
    return Carry(streams, table_rows, jnp.zeros_like(x), jnp.zeros(streams.shape[:2], jnp.float32))


def before_experts(
    ops: Ops, config: Qwen4Config, spec: LayerSpec, params: Params, carry: Carry, state: StateArrays, batch: Batch
) -> LayerOutput:
    streams, count, ngram_state = carry.streams, batch.real_tokens, StateArrays()
    if config.hashing and isinstance(spec.kind, int):  # The number of the layer's table.
        rows, epsilon = carry.table_rows[spec.kind], config.norm_epsilon
        streams, past = ngram_layer.add(ops, config.hashing, epsilon, params, streams, rows, state[-1], batch)
        ngram_state = (past,)

    x, (write_gates,) = gated_streams.read(ops, config.streams, params, "hc_attn", streams, count)
    if spec.state.paged:
        mixed, state = pooled_attention.attend(ops, config, params, x, state, batch)
    else:
        mixed, state = delta.mix(ops, config, params, x, state, batch, config.has_sigmoid_gate)
    streams = gated_streams.write(ops, streams, mixed, write_gates)

    x, (write_gates,) = gated_streams.read(ops, config.streams, params, "hc_ffn", streams, count)
    scores, shared_gate = project(ops, params, x, batch, "router", "shared_gate")
    shared = ops.gate(feed_forward.network(ops, params, x, batch, mixture.SHARED), shared_gate)
    routed = Routed(x, ops.route(scores, config.top_k, count, config.router))
    return LayerOutput(Carry(streams, carry.table_rows, shared, write_gates), (*state, *ngram_state), routed)


def after_experts(ops: Ops, config: Qwen4Config, carry: Carry, routed: Routed, outputs: ExpertOutputs) -> Carry:
    result = ops.combine(carry.shared, outputs, routed.routing.weights, 1.0)
    return carry._replace(streams=gated_streams.write(ops, carry.streams, result, carry.write_gates))


def guess_route(ops: Ops, config: Qwen4Config, params: Params, carry: Carry, batch: Batch) -> Routed:
    """Good for prefetching only, since the router's true input takes the layer's dense matrices."""
    x = gated_streams.read_roughly(ops, config.streams, params, "hc_ffn", carry.streams)
    (scores,) = project(ops, params, x, batch, "router")
    return Routed(x, ops.route(scores, config.top_k, batch.real_tokens, config.router))


def before_head(ops: Ops, config: Qwen4Config, params: Params, carry: Carry, count: Count) -> Activations:
    return gated_streams.read(ops, config.streams, params, "output_hc", carry.streams, count)[0]


def head(ops: Ops, config: Qwen4Config, params: Params, x: Activations, rows: Matrix, count: Count) -> Array:
    return ops.linear(x, [rows], count)[0]


def layers(config: Qwen4Config) -> list[LayerSpec]:
    recurrent, paged = delta.state(config), pooled_attention.state(config)
    specs = [LayerSpec(recurrent if n in config.delta.layers else paged, ExpertSpec()) for n in range(config.layers)]
    if config.hashing:
        with_ngrams = recurrent + ngram_layer.state(config.hashing, config.streams, config.width)
        for number, table in enumerate(config.tables):
            specs[table.layer] = LayerSpec(with_ngrams, ExpertSpec(), kind=number)
    return specs


def workload(config: Qwen4Config) -> Workload:
    plain = transformer.workload(config, pooled_attention.workload(config), delta.workload(config))
    all_width, rows_width = config.streams.count * config.width, config.hashing.width if config.hashing else 0
    carried = all_width + len(config.tables) * rows_width + config.width + config.streams.count
    # Beside the carry, a site has its normed streams and their gates, and an n-gram layer twice as much.
    return replace(
        plain,
        width=carried,
        layer_floats=carried + 2 * all_width + max(plain.layer_floats, 2 * all_width) + 2 * config.streams.rank,
        widest_input=max(plain.widest_input, all_width, rows_width, config.streams.rank),
    )


def weights(config: Qwen4Config) -> Iterator[Weight]:
    """The streams' norms take the place of the usual ones."""
    for weight in _weights(config):
        if weight.name not in ("output_norm", "ffn_norm"):
            yield with_one_added(weight) if config.norms_add_one else weight


def _weights(config: Qwen4Config) -> Iterator[Weight]:
    streams, width = config.streams, config.width
    yield from transformer.outer_weights(config)
    yield from gated_streams.weights(streams, width, "output_hc", "model.hyper_connection_mixer")
    for layer in range(config.layers):
        for table in config.tables:
            if config.hashing and table.layer == layer:
                yield from ngram_layer.weights(config.hashing, table, streams, width)
        yield from gated_streams.weights(streams, width, "hc_attn", "attn_hyper_connection", layer)
        yield from (
            delta.weights(config, layer) if layer in config.delta.layers else pooled_attention.weights(config, layer)
        )
        yield from gated_streams.weights(streams, width, "hc_ffn", "mlp_hyper_connection", layer)
        yield from mixture.weights(config, layer, qwen3_next.NAMES)


def from_hf(fields: Fields) -> Qwen4Config:
    require(fields, "indexer_kv_heads", (1,))
    require(fields, "output_gate_type", ("sigmoid", "silu"))
    base = qwen3_next.from_hf(
        fields.with_defaults(partial_rotary_factor=1.0), is_routed=True, attention_kinds=ATTENTION_KINDS
    )
    return Qwen4Config(
        **vars(base),
        streams=GatedStreams(
            fields.count("hc_count", 4, MAX_STREAMS), fields.count("hc_lowrank", 320), base.norm_epsilon
        ),
        indexer=PooledIndexer(
            heads=fields.count("indexer_n_heads"),
            width=fields.count("indexer_head_dim", most=transformer.MAX_HEAD_WIDTH),
            block_tokens=fields.count("indexer_compress_ratio", most=PAGE_TOKENS),
            top_tokens=fields.count("indexer_budget"),
        ),
        hashing=NgramHashing.from_hf(fields),
        has_sigmoid_gate=fields.get("output_gate_type") == "sigmoid",
    )


def from_gguf(header: GgufHeader) -> Qwen4Config:
    fields, base = header.fields, qwen3_next.from_gguf(header, is_tiled=True)
    ratios = set(fields.items("attention.compress_ratios", int)) - {0}
    if len(ratios) != 1 or not 0 < min(ratios) <= PAGE_TOKENS:
        raise ModelError(
            f"{fields.where}: attention.compress_ratios has the block sizes {sorted(ratios)!r:.60}; the layers that "
            f"attend need one, of at most {PAGE_TOKENS}. llama.cpp's converter writes none if transformers calls "
            "those layers indexed_attention. Use another GGUF, or the model's safetensors."
        )
    count, rank = fields.count("hyper_connection.count", most=MAX_STREAMS), fields.count("hyper_connection.low_rank")
    return Qwen4Config(
        **vars(base),
        streams=GatedStreams(count, rank, base.norm_epsilon),
        indexer=PooledIndexer(
            heads=fields.count("attention.indexer.head_count"),
            width=fields.count("attention.indexer.key_length", most=transformer.MAX_HEAD_WIDTH),
            block_tokens=min(ratios),
            top_tokens=fields.count("attention.indexer.top_k"),
        ),
        hashing=NgramHashing.from_gguf(header),
        has_sigmoid_gate=True,  # GGUF has no key for it, and llama.cpp knows no other.
    )


QWEN4_EXP = Family(
    model_type="qwen4_exp",
    gguf_architecture="qwen4exp",
    config_class=Qwen4Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=ngram_layer.HASH_TENSORS,
    layers=layers,
    workload=workload,
    pick_rows=pick_rows,
    embed=embed,
    before_experts=before_experts,
    after_experts=after_experts,
    before_head=before_head,
    head=head,
    route=guess_route,
    hidden=lambda carry: hyper_connections.hidden(carry.streams),
    with_hidden=lambda carry, hidden: carry._replace(streams=hyper_connections.with_hidden(carry.streams, hidden)),
)
FAMILIES = (QWEN4_EXP,)
