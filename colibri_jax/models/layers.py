"""The parts that families share: each as the weights it needs and the function over them."""

from collections.abc import Iterator

import jax.numpy as jnp

from colibri_jax.kernels.operands import Activations, Batch, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.config import Config
from colibri_jax.models.family import Params, StateArrays
from colibri_jax.models.state import State, kv_state
from colibri_jax.models.weights import Weight, whole

# Tensors that sources carry and no layer reads: the config holds what they say.
DERIVED_TENSORS = ("rotary_emb.inv_freq", "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def outer_weights(config: Config) -> Iterator[Weight]:
    """The weights before the first layer and after the last. A tied embedding is the output matrix."""
    shape = (config.vocabulary, config.width)
    embedding = ("model.embed_tokens.weight", "token_embd.weight")
    if config.tied_embedding:
        yield whole("output", shape, "output", *embedding)
    else:
        yield whole("embedding", shape, "embedding", *embedding)
        yield whole("output", shape, "output", "lm_head.weight", "output.weight")
    yield norm_weight(config, "output_norm", config.width, "model.norm")


def norm_weight(config: Config, name: str, width: int, hf: str, layer: int | None = None, gguf: str = "") -> Weight:
    weight = whole(name, (width,), "trunk", f"{hf}.weight", f"{gguf or name}.weight", layer)
    origin = weight.origins["safetensors"][0]._replace(change="plus_one" if config.norms_add_one else None)
    return weight._replace(origins={**weight.origins, "safetensors": (origin,)})


def projection_weights(name: str, shape: tuple[int, int], hf: str, layer: int, bias: bool = False) -> Iterator[Weight]:
    """A dense matrix and its bias, under the name that GGUF gives them."""
    yield whole(name, shape, "dense", f"{hf}.weight", f"{name}.weight", layer)
    if bias:
        yield whole(f"{name}_bias", shape[:1], "trunk", f"{hf}.bias", f"{name}.bias", layer)


def project(ops: Ops, params: Params, x: Activations, batch: Batch, *names: str) -> list[Activations]:
    """`x` through each named matrix and its bias, if it has one."""
    outputs = ops.linear(x, [params[name] for name in names], batch.real_tokens)
    biases = [params.get(f"{name}_bias") for name in names]
    return [y if bias is None else ops.add_bias(y, bias) for y, bias in zip(outputs, biases, strict=True)]


def attention_weights(config: Config, layer: int) -> Iterator[Weight]:
    """With a gate, each head's query is followed by its gate."""
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    inward = config.attention_bias or config.qkv_bias
    for name, shape, hf, bias in (
        ("attn_q", (queries * (1 + config.has_attention_gate), config.width), "q_proj", inward),
        ("attn_k", (keys, config.width), "k_proj", inward),
        ("attn_v", (keys, config.width), "v_proj", inward),
        ("attn_output", (config.width, queries), "o_proj", config.attention_bias),
    ):
        yield from projection_weights(name, shape, f"self_attn.{hf}", layer, bias)
    for name, width in (("q_norm", queries), ("k_norm", keys)) if config.qk_norm else ():
        size = config.head_width if config.qk_norm == "head" else width
        yield norm_weight(config, f"attn_{name}", size, f"self_attn.{name}", layer)


def attention_state(config: Config, layer: int) -> State:
    return kv_state(config.kv_heads, config.head_width, config.windows[layer] if config.windows else 0)


def attention(
    ops: Ops, config: Config, state: State, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    """Grouped-query attention, and the cache with these tokens in it."""
    queries, keys, values = project(ops, params, x, batch, "attn_q", "attn_k", "attn_v")
    if config.has_attention_gate:
        halves = jnp.unstack(queries.reshape(len(x), config.heads, 2, -1), axis=2)
        queries, gates = (half.reshape(len(x), -1) for half in halves)
    if config.qk_norm:
        queries = ops.rms_norm(queries, params["attn_q_norm"], config.norm_epsilon)
        keys = ops.rms_norm(keys, params["attn_k_norm"], config.norm_epsilon)
    heads = Heads(config.head_width, config.head_width)
    queries, keys = ops.rotate(queries, keys, batch.rotation, config.rope.interleaved, heads)
    attended, kv = ops.attend(
        queries, keys, values, kv, batch, config.attention_scale, state.window, params.get("sinks")
    )
    if config.has_attention_gate:
        attended = ops.gate(attended, gates)
    return project(ops, params, attended, batch, "attn_output")[0], kv
