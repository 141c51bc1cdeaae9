"""MiniMax-Text-01 and M1: mostly lightning attention, Mixtral's experts, and norms that replace the residual stream.

`rotary_dim` is obeyed, as in llama.cpp; transformers ignores it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import silu, times_sigmoid
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.families import minimax_m2
from colibri_jax.models.family import (
    MAX_EXPERTS,
    MAX_LAYERS,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    Routed,
    StateArrays,
)
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import norm_weight, project, projection_weights
from colibri_jax.models.reading.spellings import kinds_of_layers, places_of
from colibri_jax.models.state import State
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Weight

LIGHTNING_EPSILON = 1e-6  # Of the norm in there, whatever the model's others have.
KINDS = {0: "lightning", "linear_attention": "lightning", 1: "full", "full_attention": "full"}


@dataclass(frozen=True)
class Blend:
    """Half a layer gives `kept` times its normed input, plus `added` times what it makes of that."""

    kept: float
    added: float


@dataclass(frozen=True, kw_only=True)
class MiniMaxConfig(TransformerConfig):
    lightning_layers: tuple[int, ...]
    lightning_blend: Blend
    attention_blend: Blend
    expert_blend: Blend

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads.bit_count() != 1:
            raise ModelError(f"The model has {self.heads} heads; lightning attention needs a power of two.")


def before_experts(
    ops: Ops, config: MiniMaxConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    is_lightning = bool(spec.state.recurrent)
    mixed, state = (lightning if is_lightning else attention.attend)(ops, config, params, normed, state, batch)
    blend = config.lightning_blend if is_lightning else config.attention_blend
    x = ops.map(lambda old, new: blend.kept * old + blend.added * new, normed, mixed)
    routed = feed_forward.route(ops, config, params, x, batch)
    return LayerOutput(x, state, routed)


def after_experts(
    ops: Ops, config: MiniMaxConfig, x: Activations, routed: Routed, outputs: ExpertOutputs
) -> Activations:
    kept = ops.map(lambda normed: config.expert_blend.kept * normed, routed.x)
    return ops.combine(kept, outputs, routed.routing.weights, config.expert_blend.added)


def lightning(
    ops: Ops, config: MiniMaxConfig, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    """Linear attention in which each head forgets at a fixed rate."""
    projected, gates = project(ops, params, x, batch, "attn_qkv", "attn_gate")
    by_head = ops.map(silu, projected).reshape(len(x), config.heads, 3, config.head_width)
    queries, keys, values = (part.reshape(len(x), -1) for part in jnp.unstack(by_head, axis=2))
    decays = jnp.broadcast_to(params["decays"], (len(x), config.heads))
    read, memory = ops.recur(queries, keys, values, decays, None, state[0], batch)
    gated = ops.map(times_sigmoid, ops.rms_norm(read, params["attn_norm_2"], LIGHTNING_EPSILON), gates)
    return project(ops, params, gated, batch, "attn_output")[0], (memory,)


def layers(config: MiniMaxConfig) -> list[LayerSpec]:
    recurrent, paged = (
        State(recurrent=((config.heads, config.head_width, config.head_width),)),
        attention.states(config),
    )
    states = [recurrent if layer in config.lightning_layers else state for layer, state in enumerate(paged)]
    return feed_forward.layer_specs(config, states)


def workload(config: MiniMaxConfig) -> Workload:
    inner_width = config.heads * config.head_width
    of_lightning = Workload(width=config.width, layer_floats=10 * inner_width + config.heads, widest_input=inner_width)
    return transformer.workload(config, attention.workload(config), of_lightning)


def weights(config: MiniMaxConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from (_lightning_weights if layer in config.lightning_layers else attention.weights)(config, layer)
        yield from feed_forward.weights(config, layer, minimax_m2.NAMES)


def _lightning_weights(config: MiniMaxConfig, layer: int) -> Iterator[Weight]:
    width, inner_width = config.width, config.heads * config.head_width
    yield from projection_weights("attn_qkv", (3 * inner_width, width), "self_attn.qkv_proj", layer)
    yield from projection_weights("attn_gate", (inner_width, width), "self_attn.output_gate", layer)
    yield from projection_weights("attn_output", (width, inner_width), "self_attn.out_proj", layer)
    yield (norm := norm_weight("attn_norm_2", inner_width, "self_attn.norm", layer))
    # Sources need not hold the decays. As a weight, they let all these layers share one compiled function. A weight
    # needs an origin, so they name the norm's tensor and ignore its values.
    change = partial(_decays, config, layer)
    origins = {kind: (origin._replace(change=change),) for kind, (origin,) in norm.origins.items()}
    yield Weight("decays", (config.heads,), "trunk", origins, layer)


def _decays(config: MiniMaxConfig, layer: int, _: NDArray[np.float32]) -> NDArray[np.float32]:
    """Later heads and later layers forget more slowly."""
    slopes = 2 ** (-8 * np.arange(1, config.heads + 1) / config.heads)
    layer_factor = 1 - layer / (config.layers - 1 + 1e-5) + 1e-5
    return np.exp(-slopes * layer_factor).astype(np.float32)


def from_hf(fields: Fields) -> MiniMaxConfig:
    """As MiniMax spells it, or as transformers does."""
    require(fields, "postnorm", (True,))
    require(fields, "sliding_window", (None,))
    count = fields.count("num_hidden_layers", most=MAX_LAYERS)
    alternating = [(layer + 1) % 2 for layer in range(count)]
    fields = fields.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8, attn_type_list=alternating)

    def blend(own: str, usual: str) -> Blend:
        kept, added = (
            fields.number(f"layernorm_{own}_{factor}", fields.number(f"{usual}_{factor}_factor", 1.0))
            for factor in ("alpha", "beta")
        )
        return Blend(kept, added)

    key = "layer_types" if fields.get("layer_types") else "attn_type_list"
    return MiniMaxConfig.from_hf(
        minimax_m2.with_rotary_share(fields),
        experts=fields.count("num_local_experts", 8, MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 2),
        lightning_layers=places_of("lightning", kinds_of_layers(fields, key, KINDS, count)),
        lightning_blend=blend("linear_attention", "linear_attn"),
        attention_blend=blend("full_attention", "full_attn"),
        expert_blend=blend("mlp", "mlp"),
    )


def from_gguf(header: GgufHeader) -> MiniMaxConfig:
    feed_forward.require_softmax_router(header.fields)
    fields, count = header.fields, transformer.gguf_layer_count(header.fields)
    blend = Blend(kept=fields.number("residual_scale"), added=1.0)
    return MiniMaxConfig.from_gguf(
        header,
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.count("expert_used_count"),
        lightning_layers=tuple(layer for layer in range(count) if f"blk.{layer}.attn_gate.weight" in header.shapes),
        lightning_blend=blend,
        attention_blend=blend,
        expert_blend=blend,
    )


MINIMAX = Family(
    model_type="minimax",
    gguf_architecture="minimax-01",
    other_model_types=("minimax_text_01", "minimax_m1"),
    config_class=MiniMaxConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r".*\.self_attn\.(slope_rate|(query|key|diagonal)_decay)",
    layers=layers,
    workload=workload,
    before_experts=before_experts,
    after_experts=after_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (MINIMAX,)
