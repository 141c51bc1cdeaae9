"""Nemotron-H and Nemotron 3: Mamba-2, attention without rotation, and networks or experts without a gate.

Each of a source's layers is only one of those, and is a *sublayer* here. A layer joins up to three: Mamba, attention,
and then a network or experts. So layers with experts follow each other, and each can prefetch for the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import Formula, maximum
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.families import deepseek
from colibri_jax.models.family import ExpertSpec, Family, LayerEnd, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention, mamba
from colibri_jax.models.mixers.mamba import Mamba, MambaConfig
from colibri_jax.models.mixture import SHARED, MixtureConfig
from colibri_jax.models.projections import norm_weight, project, projection_weights
from colibri_jax.models.reading.spellings import (
    kinds_of_layers,
    places_of,
    renamed,
    with_network_width,
)
from colibri_jax.models.rope import Rope
from colibri_jax.models.state import State, kv_state
from colibri_jax.models.weights import Origin, Weight

SQUARED_RELU = Formula.of(lambda up: maximum(up, 0.0) * maximum(up, 0.0))
KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "network"),
    **dict.fromkeys(("E", "moe"), "experts"),
}
PLACES_IN_LAYER = {"mamba": 0, "attention": 1, "network": 2, "experts": 2}
GGUF_MARKS = {"mamba": "ssm_in", "attention": "attn_output", "network": "ffn_up", "experts": "ffn_gate_inp"}
NORMS = {"mamba": "ssm_input_norm", "attention": "attn_norm", "network": "ffn_norm", "experts": "ffn_norm"}


@dataclass(frozen=True, kw_only=True)
class NemotronConfig(MambaConfig, MixtureConfig):
    sublayers: tuple[tuple[str, ...], ...] = ()  # Each layer's, by kind.
    latent_width: int = 0  # 0 if the experts take the hidden states themselves.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent_width > self.width:
            raise ModelError(f"The model's experts take {self.latent_width} values, more than its {self.width}.")

    def is_routed(self, layer: int) -> bool:
        return "experts" in self.sublayers[layer]

    @property
    def expert_width(self) -> int:
        return self.latent_width or self.width


def before_experts(
    ops: Ops, config: NemotronConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    kv, recurrent = state[: len(spec.state.paged)], state[len(spec.state.paged) :]
    if recurrent:
        normed = ops.rms_norm(x, params["ssm_input_norm"], config.norm_epsilon)
        mixed, recurrent = mamba.mix(ops, config, params, normed, recurrent, batch)
        x = ops.add_scaled(x, mixed, 1.0)
    if kv:
        normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
        attended, kv = attention.attend(ops, config, params, normed, kv, batch)
        x = ops.add_scaled(x, attended, 1.0)
    routed = None
    if spec.experts:
        routed = feed_forward.route(ops, config, params, x, batch)
        x = ops.add_scaled(x, feed_forward.network(ops, params, routed.x, batch, SHARED, SQUARED_RELU), 1.0)
        if config.latent_width:
            routed = routed._replace(x=project(ops, params, routed.x, batch, "ffn_latent_down")[0])
    elif "ffn_up" in params:
        normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
        x = ops.add_scaled(x, feed_forward.network(ops, params, normed, batch, activation=SQUARED_RELU), 1.0)
    return LayerOutput(x, (*kv, *recurrent), routed)


def finish_layer(ops: Ops, config: NemotronConfig, end: LayerEnd, batch: Batch) -> tuple[Activations, StateArrays]:
    if not config.latent_width:
        return transformer.add_experts(ops, config, end.carry, end.routed, end.outputs), end.state
    latent = transformer.add_experts(ops, config, jnp.zeros_like(end.routed.x), end.routed, end.outputs)
    (widened,) = project(ops, end.params, latent, batch, "ffn_latent_up")
    return ops.add_scaled(end.carry, widened, 1.0), end.state


def layers(config: NemotronConfig) -> list[LayerSpec]:
    experts = ExpertSpec(SQUARED_RELU, late_matrices=("ffn_latent_up",) if config.latent_width else ())
    states = {"mamba": mamba.state(config), "attention": kv_state(config.kv_heads, config.head_width)}
    return [
        LayerSpec(sum((states.get(kind, State()) for kind in kinds), State()), experts if "experts" in kinds else None)
        for kinds in config.sublayers
    ]


def weights(config: NemotronConfig) -> Iterator[Weight]:
    """What transformers calls `model` is `backbone` in most files."""
    for weight in _weights(config):
        published = renamed(weight, "model.", "backbone.").origins["safetensors"]
        yield weight.found_at("safetensors", *published, *weight.origins["safetensors"])


def _weights(config: NemotronConfig) -> Iterator[Weight]:
    for weight in transformer.outer_weights(config):
        yield renamed(renamed(weight, "embed_tokens", "embeddings"), "model.norm", "model.norm_f")
    in_order = ((layer, kind) for layer, kinds in enumerate(config.sublayers) for kind in kinds)
    for sublayer, (layer, kind) in enumerate(in_order):
        yield from (weight._replace(layer=layer) for weight in _sublayer_weights(config, sublayer, kind))


def _sublayer_weights(config: NemotronConfig, sublayer: int, kind: str) -> Iterator[Weight]:
    yield norm_weight(NORMS[kind], config.width, "norm", sublayer, gguf="attn_norm")
    match kind:
        case "mamba":
            yield from mamba.weights(config, sublayer, "mixer")
        case "attention":
            yield from (renamed(weight, "self_attn", "mixer") for weight in attention.weights(config, sublayer))
        case "network":
            yield from _network_weights(config, sublayer, config.dense_width, "mixer")
        case "experts":
            yield from _mixture_weights(config, sublayer)


def _network_weights(config: NemotronConfig, layer: int, hidden: int, hf: str, suffix: str = "") -> Iterator[Weight]:
    gated = feed_forward.network_weights(config, layer, hidden, hf, suffix)
    return (weight for weight in gated if not weight.name.startswith("ffn_gate"))


def _mixture_weights(config: NemotronConfig, layer: int) -> Iterator[Weight]:
    yield from feed_forward.router_weights(config, layer, Names(router="mixer.gate"))
    yield from _network_weights(config, layer, config.shared_width, "mixer.shared_experts", SHARED)
    if config.latent_width:
        inward, outward = (config.latent_width, config.width), (config.width, config.latent_width)
        yield from projection_weights("ffn_latent_down", inward, "mixer.fc1_latent_proj", layer, config.mlp_bias)
        yield from projection_weights("ffn_latent_up", outward, "mixer.fc2_latent_proj", layer, config.mlp_bias)
    shapes = {"up": (config.hidden_width, config.expert_width), "down": (config.expert_width, config.hidden_width)}
    prefix = f"model.layers.{layer}.mixer.experts"
    for expert in range(config.experts):
        for part, shape in shapes.items():
            single = Origin(f"{prefix}.{expert}.{part}_proj.weight", shape)
            stacked = Origin(f"{prefix}.{part}_proj", (config.experts, *shape), expert * shape[0])
            in_gguf = stacked._replace(tensor=f"blk.{layer}.ffn_{part}_exps.weight")
            yield Weight(part, shape, "expert", {"safetensors": (single, stacked), "gguf": (in_gguf,)}, layer, expert)


def from_hf(fields: Fields) -> NemotronConfig:
    require(fields, "mlp_hidden_act", ("relu2",))
    require(fields, "sliding_window", (None,))
    for key in "attention_bias", "tie_word_embeddings":
        require(fields, key, (False,))
    key = "layers_block_type" if fields.get("layers_block_type") else "hybrid_override_pattern"
    kinds = kinds_of_layers(fields, key, KINDS)
    usual = {"num_hidden_layers": len(kinds), "rms_norm_eps": fields.number("layer_norm_epsilon", 1e-5)}
    fields = fields.overridden(usual).with_defaults(
        head_dim=fields.get("attention_head_dim", 128), num_key_value_heads=8, max_position_embeddings=4096
    )
    config = NemotronConfig.from_hf(fields, mamba=_mamba_from_hf(fields, places_of("mamba", kinds)))
    config = replace(config, rope=Rope(()), dense_width=config.hidden_width, spare_layers=0)
    if "experts" in kinds:
        config = replace(
            deepseek.with_experts(config, fields),
            shared_width=fields.count("moe_shared_expert_intermediate_size"),
            latent_width=fields.optional_count("moe_latent_size"),
        )
    return _joined(config, kinds)


def _mamba_from_hf(fields: Fields, layers: tuple[int, ...]) -> Mamba:
    """Where a key has an older spelling too, that one counts."""
    require(fields, "mamba_hidden_act", ("silu",))
    mamba.require_unlimited_steps(fields)
    mamba.require_unlimited_steps(fields, "mamba_dt_limit")
    return Mamba(
        layers=layers,
        heads=fields.count("mamba_num_heads", 128),
        head_width=fields.count("mamba_head_dim", 64),
        groups=fields.count("mamba_n_groups", fields.count("n_groups", 8)),
        key_width=fields.count("ssm_state_size", 128),
        taps=fields.count("mamba_d_conv", fields.count("conv_kernel", 4)),
        has_bias=bool(fields.get("use_bias")),
        has_convolution_bias=bool(fields.get("mamba_conv_bias", fields.get("use_conv_bias", True))),
    )


def from_gguf(header: GgufHeader) -> NemotronConfig:
    header = with_network_width(header)
    epsilon = header.fields.get("attention.layer_norm_epsilon", header.fields.get("attention.layer_norm_rms_epsilon"))
    fields = header.fields.overridden({"attention.layer_norm_rms_epsilon": epsilon, "rope.dimension_count": None})
    header = replace(header, fields=fields)
    count = transformer.gguf_layer_count(header.fields)

    def kind_of(sublayer: int) -> str:
        kinds = (kind for kind, tensor in GGUF_MARKS.items() if f"blk.{sublayer}.{tensor}.weight" in header.shapes)
        return next(kinds, "mamba")  # If it has none, import names a tensor that is missing.

    kinds = [kind_of(sublayer) for sublayer in range(count)]
    config = NemotronConfig.from_gguf(header, mamba=mamba.from_gguf(header, count))
    has_bias = any(name.endswith((".ffn_up.bias", ".ffn_up_shexp.bias")) for name in header.shapes)
    config = replace(config, rope=Rope(()), dense_width=config.hidden_width, mlp_bias=has_bias)
    if any(name.endswith(".ffn_gate_inp.weight") for name in header.shapes):  # An MTP layer has attention too.
        config = replace(
            deepseek.with_gguf_experts(config, header), latent_width=fields.optional_count("moe_latent_size")
        )
    return _joined(config, kinds)


def _joined(config: NemotronConfig, kinds: list[str]) -> NemotronConfig:
    """From a config that counts sublayers as layers."""
    joined = [kinds[:1]]
    for earlier, kind in pairwise(kinds):
        if PLACES_IN_LAYER[kind] <= PLACES_IN_LAYER[earlier]:
            joined.append([])
        joined[-1].append(kind)

    def having(kind: str) -> tuple[int, ...]:
        return tuple(layer for layer, found in enumerate(joined) if kind in found)

    return replace(
        config,
        layers=len(joined),
        sublayers=tuple(map(tuple, joined)),
        mamba=replace(config.mamba, layers=having("mamba")),
        dense_layers=having("network"),
        # A GGUF numbers its spare layers from its last sublayer on.
        spare_layers=config.spare_layers and len(kinds) + config.spare_layers - len(joined),
    )


NEMOTRON_H = Family(
    model_type="nemotron_h",
    gguf_architecture="nemotron_h",
    other_gguf_architectures=("nemotron_h_moe",),
    config_class=NemotronConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=mamba.workload,
    before_experts=before_experts,
    finish_layer=finish_layer,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (NEMOTRON_H,)
