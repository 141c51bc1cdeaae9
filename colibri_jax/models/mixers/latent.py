"""Latent attention, whose cache holds one compressed vector for each token, and the indexer that makes it sparse.

Keys and values are never expanded. Each head's query is taken into the compressed space, and its result back out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.formats.packing import PANEL_ROWS
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch, Chosen, Entries, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params, StateArrays
from colibri_jax.models.header import Fields
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import norm_weight, project, projection_weights
from colibri_jax.models.rope import Rope
from colibri_jax.models.state import State, latent_state
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight, whole

EPSILON = 1e-6  # Of the norms in here, in most models, whatever their others have.


@dataclass(frozen=True)
class Latent:
    query_rank: int  # 0 if queries are not compressed.
    rank: int
    value_width: int


@dataclass(frozen=True)
class Indexer:
    heads: int
    width: int
    top_k: int  # How many tokens each one attends to.
    interleaved: bool

    @classmethod
    def from_hf(cls, fields: Fields, interleaved: bool = False) -> Self:
        heads, width, top_k = (fields.count(f"index_{key}") for key in ("n_heads", "head_dim", "topk"))
        return cls(heads, width, top_k, interleaved)

    @classmethod
    def from_gguf(cls, fields: Fields, interleaved: bool = False) -> Self:
        keys = "head_count", "key_length", "top_k"
        heads, width, top_k = (fields.count(f"attention.indexer.{key}") for key in keys)
        return cls(heads, width, top_k, interleaved)


@dataclass(frozen=True, kw_only=True)
class LatentConfig(TransformerConfig):
    latent: Latent
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self)


class Inputs(NamedTuple):
    """What attention makes of the tokens before it looks at any other."""

    queries: Activations  # In the compressed space.
    latents: Activations
    compressed_queries: Activations | None  # From which an indexer makes its own.
    gates: Activations | None


def no_rotation(shared_width: int) -> Rope:
    """For a model whose heads share so many values of each key, and do not turn them."""
    return Rope((0.0,) * (shared_width // 2))


def check(config: LatentConfig) -> None:
    if config.latent.rank % PANEL_ROWS or config.latent.value_width % PANEL_ROWS:
        raise ModelError(f"The model's latent rank and value width must be multiples of {PANEL_ROWS}.")
    if config.indexer and not (config.latent.query_rank and config.indexer.width >= config.rope.width):
        raise ModelError("The model's indexer needs compressed queries, and heads as wide as the part that turns.")


def weights(config: LatentConfig, layer: int) -> Iterator[Weight]:
    heads, width, bias = config.heads, config.width, config.attention_bias
    query_rank, rank, value_width = config.latent.query_rank, config.latent.rank, config.latent.value_width
    queries, plain = heads * config.head_width, config.head_width - config.rope.width
    if query_rank:
        yield from projection_weights("attn_q_a", (query_rank, width), "self_attn.q_a_proj", layer, bias)
        yield norm_weight("attn_q_a_norm", query_rank, "self_attn.q_a_layernorm", layer)
        yield from projection_weights("attn_q_b", (queries, query_rank), "self_attn.q_b_proj", layer)
    else:
        yield from projection_weights("attn_q", (queries, width), "self_attn.q_proj", layer)
    yield from projection_weights(
        "attn_kv_a_mqa", (rank + config.rope.width, width), "self_attn.kv_a_proj_with_mqa", layer, bias
    )
    yield norm_weight("attn_kv_a_norm", rank, "self_attn.kv_a_layernorm", layer)

    # Safetensors and older GGUFs have one matrix, with each head's keys above its values.
    period = plain + value_width
    fused_tensors = f"model.layers.{layer}.self_attn.kv_b_proj.weight", f"blk.{layer}.attn_kv_b.weight"
    keys = Origin("", (heads * period, rank), transposed=(plain, period))
    values = Origin("", (heads * period, rank), plain, runs=(value_width, period))
    for name, shape, origin in ("attn_k_b", (rank, plain), keys), ("attn_v_b", (value_width, rank), values):
        hf, older_gguf = (origin._replace(tensor=tensor) for tensor in fused_tensors)
        gguf = Origin(f"blk.{layer}.{name}.weight", (heads, *shape)), older_gguf
        yield Weight(name, (heads * shape[0], shape[1]), "dense", {"safetensors": (hf,), "gguf": gguf}, layer)
    yield from projection_weights("attn_output", (width, heads * value_width), "self_attn.o_proj", layer, bias)

    if indexer := config.indexer:
        for name, sizes, hf_name, gguf_name in (
            ("index_q", (indexer.heads * indexer.width, query_rank), "wq_b.weight", "attn_q_b.weight"),
            ("index_k", (indexer.width, width), "wk.weight", "attn_k.weight"),
            ("index_weights", (indexer.heads, width), "weights_proj.weight", "proj.weight"),
            ("index_norm", (indexer.width,), "k_norm.weight", "k_norm.weight"),
            ("index_norm_bias", (indexer.width,), "k_norm.bias", "k_norm.bias"),
        ):
            names = f"self_attn.indexer.{hf_name}", f"indexer.{gguf_name}"
            yield whole(name, sizes, "dense" if len(sizes) > 1 else "trunk", *names, layer)


def state(config: LatentConfig) -> State:
    latents, indexer = latent_state(config.latent.rank + config.rope.width), config.indexer
    return latents.sparse(indexer.top_k) + latent_state(indexer.width) if indexer else latents


def workload(config: LatentConfig) -> Workload:
    plain, heads, rank = attention.workload(config), config.heads, config.latent.rank
    floats = plain.layer_floats + 3 * heads * (rank + config.rope.width)
    dense = replace(
        plain,
        layer_floats=floats,
        widest_input=heads * config.latent.value_width,
        by_head_input=heads * rank,
        attention_products=heads * (2 * rank + config.rope.width),
        key_width=rank + config.rope.width,
    )
    if not (indexer := config.indexer):
        return dense
    return replace(
        dense,
        layer_floats=floats + 2 * indexer.heads * indexer.width + indexer.top_k,
        heads=max(heads, indexer.heads),
        key_width=dense.key_width + indexer.width,
        attended_limit=indexer.top_k,
        index_products=indexer.heads * indexer.width,
    )


def attend(
    ops: Ops, config: LatentConfig, params: Params, x: Activations, caches: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    inputs, chosen, others = prepare(ops, config, params, x, batch), None, caches[1:]
    if config.indexer:
        chosen, index_cache = select(ops, config, params, x, inputs, caches[1], batch)
        others = (index_cache,)
    attended, cache = attend_to(ops, config, params, inputs, caches[0], batch, chosen)
    return attended, (cache, *others)


def prepare(
    ops: Ops, config: LatentConfig, params: Params, x: Activations, batch: Batch, epsilon: float = EPSILON
) -> Inputs:
    """A layer with an `attn_gate` matrix gets a gate for each of its heads' values."""
    heads, rank, rope, tokens = config.heads, config.latent.rank, config.rope, len(x)
    names = ["attn_q_a" if config.latent.query_rank else "attn_q", "attn_kv_a_mqa"]
    queries, latents, *gates = project(ops, params, x, batch, *names, *params.keys() & {"attn_gate"})
    compressed_queries = None
    if config.latent.query_rank:
        compressed_queries = ops.rms_norm(queries, params["attn_q_a_norm"], epsilon)
        (queries,) = project(ops, params, compressed_queries, batch, "attn_q_b")
    if any(rope.frequencies):
        ends = Heads(config.head_width, rank + rope.width, at_end=True)
        queries, latents = ops.rotate(queries, latents, batch.rotation, rope.interleaved, ends)
    latents = jnp.concatenate(
        [ops.rms_norm(latents[:, :rank], params["attn_kv_a_norm"], epsilon), latents[:, rank:]], 1
    )

    plain, turned = jnp.split(queries.reshape(tokens, heads, -1), [config.head_width - rope.width], axis=2)
    (absorbed,) = ops.linear(plain.reshape(tokens, -1), [params["attn_k_b"]], batch.real_tokens, heads)
    queries = jnp.concatenate([absorbed.reshape(tokens, heads, rank), turned], axis=2).reshape(tokens, -1)
    return Inputs(queries, latents, compressed_queries, gates[0] if gates else None)


def attend_to(
    ops: Ops,
    config: LatentConfig,
    params: Params,
    inputs: Inputs,
    cache: Array,
    batch: Batch,
    chosen: Chosen | None,
    run: int = 1,
) -> tuple[Activations, Array]:
    """The output for the chosen runs of tokens, or for all, and the cache with these tokens in it."""
    cache = ops.remember(cache, inputs.latents, batch)
    seen = Entries(cache, chosen=chosen, run=run)
    mixed = ops.attend_to(inputs.queries, [seen], batch, config.attention_scale, config.latent.rank)
    (values,) = ops.linear(mixed, [params["attn_v_b"]], batch.real_tokens, config.heads)
    if inputs.gates is not None:
        values = ops.gate(values, inputs.gates)
    return project(ops, params, values, batch, "attn_output")[0], cache


def select(
    ops: Ops, config: LatentConfig, params: Params, x: Activations, inputs: Inputs, cache: Array, batch: Batch
) -> tuple[Chosen, Array]:
    """Only the order of the indexer's scores matters, so its two constant factors are left out."""
    indexer = config.indexer
    assert indexer and inputs.compressed_queries is not None
    (queries,) = project(ops, params, inputs.compressed_queries, batch, "index_q")
    keys, head_weights = project(ops, params, x, batch, "index_k", "index_weights")
    keys = normed_index_keys(ops, params, keys)
    if any(config.rope.frequencies):
        starts = Heads(indexer.width, indexer.width)
        queries, keys = ops.rotate(queries, keys, batch.rotation, indexer.interleaved, starts)
    most = min(indexer.top_k, batch.pages.shape[1] * cache.shape[1])
    cache = ops.remember(cache, keys, batch)
    return ops.choose(queries, head_weights, Entries(cache), batch, most), cache


def normed_index_keys(ops: Ops, params: Params, keys: Activations) -> Activations:
    return ops.add_bias(ops.rms_norm(ops.centre(keys), params["index_norm"], EPSILON), params["index_norm_bias"])
