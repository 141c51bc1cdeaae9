"""Gated attention over the blocks of tokens that an indexer rates best by their mean key, and over the latest block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import PAGE_TOKENS, Activations, Batch, Chosen, Entries, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params, StateArrays
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import norm_weight, project
from colibri_jax.models.rope import LaggingRope
from colibri_jax.models.state import State, entry_state, pooling_state
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight


@dataclass(frozen=True)
class PooledIndexer:
    heads: int
    width: int
    block_tokens: int
    top_tokens: int  # In the complete blocks that a token attends to.


@dataclass(frozen=True, kw_only=True)
class PooledConfig(TransformerConfig):
    indexer: PooledIndexer

    @property
    def other_ropes(self) -> tuple[LaggingRope, ...]:
        """A block's key is made at its last token, and turned as its first."""
        return (LaggingRope(self.rope, self.indexer.block_tokens - 1),)

    def __post_init__(self) -> None:
        super().__post_init__()
        indexer = self.indexer
        if indexer.top_tokens % indexer.block_tokens or indexer.width < self.rope.width:
            raise ModelError(
                f"The model's indexer picks {indexer.top_tokens} tokens in blocks of {indexer.block_tokens}, with "
                f"heads of {indexer.width}. It needs whole blocks, and heads of at least {self.rope.width}."
            )


def weights(config: PooledConfig, layer: int) -> Iterator[Weight]:
    yield from attention.weights(config, layer, gated=True)
    queries, width = config.indexer.heads * config.indexer.width, config.indexer.width
    for part, rows, first_row in ("q", queries, 0), ("k", width, queries):
        shape, joint_shape = (rows, config.width), (queries + width, config.width)
        hf = Origin(f"model.layers.{layer}.self_attn.indexer.index_qk_proj.weight", joint_shape, first_row)
        gguf = Origin(f"blk.{layer}.indexer.{part}_proj.weight", shape)
        yield Weight(f"index_{part}", shape, "dense", {"safetensors": (hf,), "gguf": (gguf,)}, layer)
        hf_norm, gguf_norm = f"self_attn.indexer.{part}_layernorm", f"indexer.{part}_norm"
        yield norm_weight(f"index_{part}_norm", width, hf_norm, layer, gguf_norm)


def state(config: PooledConfig) -> State:
    """Keys, values, the blocks' keys, and the mean of the block that is not complete yet."""
    indexer = config.indexer
    of_tokens = entry_state(config.head_width, config.kv_heads).sparse(indexer.top_tokens + indexer.block_tokens)
    return of_tokens + of_tokens + entry_state(indexer.width, ratio=indexer.block_tokens) + pooling_state(indexer.width)


def workload(config: PooledConfig) -> Workload:
    plain, indexer = attention.workload(config, gated=True), config.indexer
    floats = 3 * (indexer.heads + 2) * indexer.width + 2 * (indexer.top_tokens // indexer.block_tokens + 1)
    return replace(
        plain,
        layer_floats=plain.layer_floats + floats,
        heads=max(plain.heads, indexer.heads),
        key_width=plain.key_width + indexer.width,
        attended_limit=indexer.top_tokens + indexer.block_tokens,
        index_products=indexer.heads * indexer.width // indexer.block_tokens,
    )


def attend(
    ops: Ops, config: PooledConfig, params: Params, x: Activations, arrays: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    names = "attn_q", "attn_k", "attn_v", "index_q", "index_k"
    gated_queries, keys, values, index_queries, index_keys = project(ops, params, x, batch, *names)
    queries, gates = attention.split_gates(config, gated_queries)
    queries, keys = attention.normed_and_turned(ops, config, params, queries, keys, batch)
    caches = ops.remember(arrays[0], keys, batch), ops.remember(arrays[1], values, batch)
    blocks, index_arrays = _choose(ops, config, params, index_queries, index_keys, arrays[2:], batch)
    seen = Entries(*caches, chosen=blocks, run=config.indexer.block_tokens)
    attended = ops.attend_to(queries, [seen], batch, config.attention_scale, config.head_width)
    return project(ops, params, ops.gate(attended, gates), batch, "attn_output")[0], (*caches, *index_arrays)


def _choose(
    ops: Ops,
    config: PooledConfig,
    params: Params,
    queries: Activations,
    keys: Activations,
    arrays: StateArrays,
    batch: Batch,
) -> tuple[Chosen, StateArrays]:
    indexer, (cache, means), interleaved = config.indexer, arrays, config.rope.interleaved
    ratio, heads = indexer.block_tokens, Heads(indexer.width, indexer.width)
    keys, means = ops.pool(keys, jnp.zeros_like(keys), means, batch, ratio)
    queries = ops.rms_norm(queries, params["index_q_norm"], config.norm_epsilon)
    keys = ops.rms_norm(keys, params["index_k_norm"], config.norm_epsilon)
    queries, _ = ops.rotate(queries, keys, batch.rotation, interleaved, heads)
    _, keys = ops.rotate(keys, keys, batch.other_rotations[0], interleaved, heads)
    cache = ops.remember(cache, keys, batch, ratio)
    count = max(min(indexer.top_tokens, batch.pages.shape[1] * PAGE_TOKENS) // ratio, 1)
    alike = jnp.ones((len(queries), indexer.heads), jnp.float32)
    chosen = ops.choose(queries, alike, Entries(cache, ratio=ratio), batch, count)
    return with_latest_block(chosen, batch, ratio), (cache, means)


def with_latest_block(chosen: Chosen, batch: Batch, block_tokens: int) -> Chosen:
    """The block that a token is in follows the chosen ones, unless the token completes it."""
    complete, left_over = jnp.divmod(batch.positions[:, None] + 1, block_tokens)
    is_next = jnp.arange(chosen.shape[1] + 1) == (chosen >= 0).sum(axis=1, keepdims=True)
    return jnp.where(is_next & (left_over > 0), complete, jnp.pad(chosen, ((0, 0), (0, 1)), constant_values=-1))
