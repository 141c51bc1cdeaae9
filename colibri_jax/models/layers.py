"""The parts that families share: each as the weights it needs and the function over them."""

from collections.abc import Iterator

from colibri_jax.kernels.operands import Activations, Batch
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
    yield whole("output_norm", (config.width,), "trunk", "model.norm.weight", "output_norm.weight")


def projection_weights(name: str, shape: tuple[int, int], hf: str, layer: int, bias: bool) -> Iterator[Weight]:
    """A dense matrix and its bias, under the name that GGUF gives them."""
    yield whole(name, shape, "dense", f"{hf}.weight", f"{name}.weight", layer)
    if bias:
        yield whole(f"{name}_bias", shape[:1], "trunk", f"{hf}.bias", f"{name}.bias", layer)


def project(ops: Ops, params: Params, x: Activations, batch: Batch, *names: str) -> list[Activations]:
    """`x` through each named matrix and its bias, if it has one."""
    outputs = ops.linear(x, [params[name] for name in names], batch.real_tokens)
    biases = [params.get(f"{name}_bias") for name in names]
    return [y if bias is None else y + bias[None] for y, bias in zip(outputs, biases, strict=True)]


def attention_weights(config: Config, layer: int) -> Iterator[Weight]:
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    yield whole("attn_norm", (config.width,), "trunk", "input_layernorm.weight", "attn_norm.weight", layer)
    for name, shape, hf in (
        ("attn_q", (queries, config.width), "q_proj"),
        ("attn_k", (keys, config.width), "k_proj"),
        ("attn_v", (keys, config.width), "v_proj"),
        ("attn_output", (config.width, queries), "o_proj"),
    ):
        yield from projection_weights(name, shape, f"self_attn.{hf}", layer, config.attention_bias)


def attention_state(config: Config, layer: int) -> State:
    return kv_state(config.kv_heads, config.head_width)


def attention(
    ops: Ops, config: Config, state: State, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    """`x` plus grouped-query attention over its normalised self, and the cache with these tokens in it."""
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    queries, keys, values = project(ops, params, normed, batch, "attn_q", "attn_k", "attn_v")
    queries, keys = ops.rotate(queries, keys, batch.rotation, config.rope.interleaved)
    attended, kv = ops.attend(queries, keys, values, kv, batch, config.attention_scale, state.window)
    (output,) = project(ops, params, attended, batch, "attn_output")
    return ops.add_scaled(x, output, config.residual_scale), kv


def ffn_norm_weight(config: Config, layer: int) -> Weight:
    return whole("ffn_norm", (config.width,), "trunk", "post_attention_layernorm.weight", "ffn_norm.weight", layer)
