"""What the generations of Inkling share: attention with learned biases by age in place of a rotation, short
convolutions on keys, values and both halves' outputs, and the layout of their checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import log1p, maximum
from colibri_jax.kernels.operands import Activations, Batch, Router
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward
from colibri_jax.models.family import MAX_EXPERTS, PICTURE_ROW, Params, TokenIds
from colibri_jax.models.feed_forward import Names, part_shape
from colibri_jax.models.header import Fields, require
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.rope import Rope
from colibri_jax.models.state import MAX_TAPS, State, convolution_state, kv_state
from colibri_jax.models.transformer import MAX_HEAD_WIDTH, TransformerConfig
from colibri_jax.models.weights import Origin, Role, Weight

MODEL = "model.llm"  # Starts the name of each of the text model's tensors.
# Keys of the published configs that every definition of the model takes to be true, or false.
ALWAYS = "use_embed_norm", "use_sconv", "use_gate_bias", "norm_after_topk", "inference_moe_w13_interleaved"
NEVER = "q_bias", "o_bias", "tie_word_embeddings", "pre_norm_pre_affine", "final_norm_pre_affine"


@dataclass(frozen=True)
class Attention:
    """The sizes in one kind of layer."""

    heads: int
    kv_heads: int
    head_width: int
    biased_ages: int  # So many of the latest tokens get a bias.
    window: int = 0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"The model's {self.heads} heads cannot share {self.kv_heads} key-value heads evenly.")

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_width


@dataclass(frozen=True, kw_only=True)
class InklingBaseConfig(MixtureConfig):
    padded_vocabulary: int  # The rows that a source's embedding has.
    sliding: Attention
    sliding_layers: tuple[int, ...] = ()  # As a source numbers them.
    biased_ages: int  # In the other layers.
    relative_width: int  # Of the vector from which a head makes its biases.
    taps: int
    sharpening_start: int  # From this position on, a full layer's scores grow with its logarithm. 0 for never.
    sharpening_rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.taps < 2 or self.vocabulary > self.padded_vocabulary:
            raise ModelError("The model needs convolutions of two taps or more, and an embedding for every token.")

    def attention(self, is_sliding: bool) -> Attention:
        return self.sliding if is_sliding else Attention(self.heads, self.kv_heads, self.head_width, self.biased_ages)

    @classmethod
    def from_hf(cls, fields: Fields, **own_fields: Any) -> Self:
        for key in ALWAYS + NEVER:
            require(fields, key, (key in ALWAYS,))
        require(fields, "gate_activation", ("sigmoid",))
        fields = fields.with_defaults(head_dim=128, max_position_embeddings=fields.get("model_max_length", 131072))
        window = fields.count("sliding_window_size")
        sliding = Attention(
            heads=fields.count("swa_num_attention_heads"),
            kv_heads=fields.count("swa_num_key_value_heads"),
            head_width=fields.count("swa_head_dim", 128, most=MAX_HEAD_WIDTH),
            biased_ages=window,
            window=window,
        )
        config = super().from_hf(
            fields,
            padded_vocabulary=fields.count("vocab_size"),
            sliding=sliding,
            biased_ages=fields.count("rel_extent", 1024),
            relative_width=fields.count("d_rel", 16, most=MAX_HEAD_WIDTH),
            taps=fields.count("sconv_kernel_size", fields.get("conv_kernel_size", 4), most=MAX_TAPS),
            sharpening_start=fields.optional_count("log_scaling_n_floor"),
            sharpening_rate=fields.number("log_scaling_alpha", 0.1),
            experts=fields.count("n_routed_experts", most=MAX_EXPERTS),
            top_k=fields.count("num_experts_per_tok"),
            router=Router(scale=fields.number("route_scale", 8.0), is_sigmoid=True),
            **own_fields,
        )
        usual = [layer for layer in range(config.layers) if (layer + 1) % 6]
        local = fields.with_defaults(local_layer_ids=usual).items("local_layer_ids", int)
        return replace(
            config,
            vocabulary=fields.count("unpadded_vocab_size", config.vocabulary),
            sliding_layers=layers_of_kind(fields, "layer_types", "hybrid_sliding", ("hybrid",), config.layers, local),
            rope=Rope(()),
        )


class Memory(NamedTuple):
    """A layer's state arrays: the cache, and the latest inputs of each convolution."""

    cached_keys: Array
    cached_values: Array
    keys: Array
    values: Array
    attended: Array
    fed_forward: Array


def state(config: InklingBaseConfig, layer: int) -> State:
    sizes = config.attention(layer in config.sliding_layers)
    channels = sizes.key_width, sizes.key_width, config.width, config.width
    cache = kv_state(sizes.kv_heads, sizes.head_width, sizes.window)
    return sum((convolution_state(count, config.taps) for count in channels), cache)


def attention_workload(config: InklingBaseConfig) -> Workload:
    kinds = config.attention(True), config.attention(False)
    heads, ages = max(kind.heads for kind in kinds), max(kind.heads * kind.biased_ages for kind in kinds)
    queries, keys = max(kind.query_width for kind in kinds), max(kind.key_width for kind in kinds)
    relative = heads * config.relative_width
    return Workload(
        width=config.width,
        layer_floats=5 * queries + 6 * keys + 2 * relative + ages + 2 * config.width,
        widest_input=max(queries, relative),
        heads=heads,
        attention_products=2 * queries,
        key_width=keys,
    )


def convolve(
    ops: Ops, taps: Array, x: Activations, past: Array, batch: Batch, token_taps: Array | None = None
) -> tuple[Activations, Array]:
    """`x` plus its convolution: see `with_input_added`."""
    return ops.convolve(x, taps, past, batch, token_taps=token_taps, applies_silu=False)


def embedded(ops: Ops, config: InklingBaseConfig, params: Params, rows: Activations, tokens: TokenIds) -> Activations:
    """The norm is part of the embedding, so a picture's vectors pass it by."""
    normed = ops.rms_norm(rows, params["token_embd_norm"], config.norm_epsilon)
    return jnp.where((tokens == PICTURE_ROW)[:, None], rows, normed)


def sharpening(ops: Ops, config: InklingBaseConfig, sizes: Attention, batch: Batch) -> Float[Array, "tokens 1"] | None:
    """What a token's queries and biases are multiplied by. None in a layer where that is always 1."""
    start, rate = config.sharpening_start, config.sharpening_rate
    if sizes.window or not start:
        return None
    beyond = (batch.positions + 1 - start).astype(jnp.float32)[:, None]
    return ops.map(lambda beyond: 1 + rate * log1p(maximum(beyond, 0.0) / start), beyond)


def age_biases(
    ops: Ops, sizes: Attention, params: Params, relative: Activations, batch: Batch
) -> Float[Array, "tokens heads ages"]:
    by_head = relative.reshape(len(relative) * sizes.heads, -1)
    (biases,) = ops.linear(by_head, [params["attn_ages"]], batch.real_tokens * sizes.heads)
    return biases.reshape(len(relative), sizes.heads, -1)


def layer_weight(
    name: str, shape: tuple[int, ...], role: Role, layer: int, *hf: Origin, gguf: Origin | None = None
) -> Weight:
    """The origins go without the layer's prefix. By default a GGUF has the weight as it is, under its own name."""
    gguf = gguf or Origin(f"{name}.weight", shape)
    from_hf = tuple(origin._replace(tensor=f"{MODEL}.layers.{layer}.{origin.tensor}") for origin in hf)
    from_gguf = gguf._replace(tensor=f"blk.{layer}.{gguf.tensor}")
    return Weight(name, shape, role, {"safetensors": from_hf, "gguf": (from_gguf,)}, layer)


def vector(name: str, size: int, hf: str, layer: int) -> Weight:
    return layer_weight(name, (size,), "trunk", layer, Origin(hf, (size,)))


def matrix(name: str, shape: tuple[int, int], hf: str, layer: int, role: Role = "dense") -> Weight:
    return layer_weight(name, shape, role, layer, Origin(hf, shape))


def outer_vector(config: InklingBaseConfig, name: str, hf: str) -> Weight:
    shape = (config.width,)
    from_hf, from_gguf = Origin(f"{MODEL}.{hf}", shape), Origin(f"{name}.weight", shape)
    return Weight(name, shape, "trunk", {"safetensors": (from_hf,), "gguf": (from_gguf,)})


def outer_weights(config: InklingBaseConfig) -> Iterator[Weight]:
    """The rows that pad the vocabulary are left out."""
    shape, padded = (config.vocabulary, config.width), (config.padded_vocabulary, config.width)
    names: tuple[tuple[Role, str, str], ...] = ("embedding", "embed", "token_embd"), ("output", "unembed", "output")
    for role, hf, gguf in names:
        from_hf = tuple(Origin(f"{MODEL}.{hf}.weight", stored) for stored in (padded, shape))
        yield Weight(role, shape, role, {"safetensors": from_hf, "gguf": (Origin(f"{gguf}.weight", padded),)})
    yield outer_vector(config, "token_embd_norm", "embed_norm.weight")
    yield outer_vector(config, "output_norm", "norm.weight")


def attention_weights(config: InklingBaseConfig, sizes: Attention, layer: int) -> Iterator[Weight]:
    width, relative, ages = config.width, config.relative_width, sizes.biased_ages
    yield matrix("attn_q", (sizes.query_width, width), "attn.wq_du.weight", layer)
    yield matrix("attn_k", (sizes.key_width, width), "attn.wk_dv.weight", layer)
    yield matrix("attn_v", (sizes.key_width, width), "attn.wv_dv.weight", layer)
    yield matrix("attn_rel", (sizes.heads * relative, width), "attn.wr_du.weight", layer)
    yield matrix("attn_output", (width, sizes.query_width), "attn.wo_ud.weight", layer)
    by_column = Origin("attn.rel_logits_proj.proj", (relative, ages), transposed=(relative, relative))
    by_row = Origin("attn_rel_bias.weight", (ages, relative))
    yield layer_weight("attn_ages", by_row.shape, "trunk", layer, by_column, gguf=by_row)


def with_input_added(taps: NDArray[np.float32], scale: float) -> NDArray[np.float32]:
    """The taps, oldest first, of `scale * (x + convolution(x))`."""
    newest = np.arange(taps.shape[1]) == taps.shape[1] - 1
    return ((taps + newest) * scale).astype(np.float32)


def taps_weight(config: InklingBaseConfig, name: str, channels: int, hf: str, layer: int, scale: float = 1.0) -> Weight:
    change = partial(with_input_added, scale=scale)
    from_hf = Origin(f"{hf}.weight", (channels, 1, config.taps), change=change)
    from_gguf = Origin(f"{name}.weight", (channels, config.taps), change=change)
    return layer_weight(name, (channels * config.taps,), "trunk", layer, from_hf, gguf=from_gguf)


def routed_weights(config: InklingBaseConfig, layer: int, router_rows: int) -> Iterator[Weight]:
    shape, experts = (router_rows, config.width), (config.experts,)
    router, bias = Origin("ffn_gate_inp.weight", shape), Origin("exp_probs_b.bias", experts)
    yield layer_weight("router", shape, "trunk", layer, Origin("mlp.gate.weight", shape), gguf=router)
    yield layer_weight("choice_bias", experts, "trunk", layer, Origin("mlp.gate.bias", experts), gguf=bias)
    yield from feed_forward.expert_weights(config, layer, Names(experts=_expert_origins))


def _expert_origins(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    """Gate and up alternate, row by row."""
    prefix, (rows, columns) = f"{MODEL}.layers.{layer}.mlp.experts", part_shape(config, config.hidden_width, part)
    if part == "down":
        return (Origin(f"{prefix}.w2_weight", (config.experts, rows, columns), expert * rows),)
    first_row = 2 * expert * rows + (1 if part == "up" else 0)
    return (Origin(f"{prefix}.w13_weight", (config.experts, 2 * rows, columns), first_row, runs=(1, 2)),)
