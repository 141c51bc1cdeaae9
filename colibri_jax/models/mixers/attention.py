"""Grouped-query attention over a paged cache of keys and values."""

from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params, StateArrays
from colibri_jax.models.projections import also_in_gguf, fused_origins, norm_weight, project, projection_weights
from colibri_jax.models.state import State, kv_state
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Weight


def input_norm_weight(config: TransformerConfig, layer: int) -> Weight:
    return norm_weight("attn_norm", config.width, "input_layernorm", layer)


def input_rows(config: TransformerConfig, gated: bool = False) -> dict[str, int]:
    """Of the matrices that take the layer's input, in the order in which sources fuse them."""
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    return {"attn_q": 2 * queries if gated else queries, "attn_k": keys, "attn_v": keys}


def weights(config: TransformerConfig, layer: int, gated: bool = False) -> Iterator[Weight]:
    """With a gate, each head's query is followed by its gate."""
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    has_input_bias = config.attention_bias or config.qkv_bias
    rows = input_rows(config, gated)
    fused = fused_origins(f"blk.{layer}.attn_qkv", rows, config.width)
    for name, shape, hf, bias in (
        ("attn_q", (rows["attn_q"], config.width), "q_proj", has_input_bias),
        ("attn_k", (keys, config.width), "k_proj", has_input_bias),
        ("attn_v", (keys, config.width), "v_proj", has_input_bias),
        ("attn_output", (config.width, queries), "o_proj", config.attention_bias),
    ):
        yield from also_in_gguf(projection_weights(name, shape, f"self_attn.{hf}", layer, bias), fused)
    if config.qk_norm:
        for name, width in ("q_norm", queries), ("k_norm", keys):
            size = config.head_width if config.qk_norm == "head" else width
            yield norm_weight(f"attn_{name}", size, f"self_attn.{name}", layer)


def states(config: TransformerConfig, windows: Sequence[int] = ()) -> list[State]:
    """One for each layer. `windows` has one for each too, if any has a window."""
    return [kv_state(config.kv_heads, config.head_width, window) for window in windows or [0] * config.layers]


def workload(config: TransformerConfig, gated: bool = False) -> Workload:
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    floats = 2 * queries + 3 * keys + 2 * config.head_width
    if gated or config.qk_norm:
        floats += 3 * queries
    return Workload(
        width=config.width,
        layer_floats=floats,
        widest_input=queries,
        heads=config.heads,
        attention_products=2 * queries,
        key_width=keys,
    )


def attend(
    ops: Ops,
    config: TransformerConfig,
    params: Params,
    x: Activations,
    kv: StateArrays,
    batch: Batch,
    *,
    window: int = 0,
    sinks: Array | None = None,
    gated: bool = False,
    scale_queries: Callable[[Activations], Activations] | None = None,
) -> tuple[Activations, StateArrays]:
    """The attention's output, and the cache with these tokens in it."""
    queries, keys, values = project(ops, params, x, batch, "attn_q", "attn_k", "attn_v")
    if gated:
        queries, gates = split_gates(config, queries)
    queries, keys = normed_and_turned(ops, config, params, queries, keys, batch)
    if scale_queries:
        queries = scale_queries(queries)
    attended, kv = ops.attend(queries, keys, values, kv, batch, config.attention_scale, window, sinks)
    if gated:
        attended = ops.gate(attended, gates)
    return project(ops, params, attended, batch, "attn_output")[0], kv


def split_gates(config: TransformerConfig, gated_queries: Activations) -> tuple[Activations, Activations]:
    tokens = len(gated_queries)
    queries, gates = jnp.unstack(gated_queries.reshape(tokens, config.heads, 2, -1), axis=2)
    return queries.reshape(tokens, -1), gates.reshape(tokens, -1)


def normed_and_turned(
    ops: Ops, config: TransformerConfig, params: Params, queries: Activations, keys: Activations, batch: Batch
) -> tuple[Activations, Activations]:
    """A model may lack the norms. It may lack the rotation too, if other layers tell the tokens' order."""
    if config.qk_norm:
        queries = ops.rms_norm(queries, params["attn_q_norm"], config.norm_epsilon)
        keys = ops.rms_norm(keys, params["attn_k_norm"], config.norm_epsilon)
    if not config.rope.width:
        return queries, keys
    heads = Heads(config.head_width, config.head_width)
    return ops.rotate(queries, keys, batch.rotation, config.rope.interleaved, heads)
