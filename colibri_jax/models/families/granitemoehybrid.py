"""Granite 4: Granite 3's layer, with Mamba-2 in place of most attention. Mamba, experts and rotation are optional."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import granitemoe
from colibri_jax.models.families.granitemoe import NAMES, GraniteConfig, shared_network_weights
from colibri_jax.models.family import MAX_LAYERS, Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention, mamba
from colibri_jax.models.mixers.mamba import Mamba, MambaConfig
from colibri_jax.models.reading.spellings import kinds_of_layers, places_of
from colibri_jax.models.rope import Rope
from colibri_jax.models.weights import Weight

KINDS = {"mamba": "mamba", "linear_attention": "mamba", "attention": "attention", "full_attention": "attention"}


@dataclass(frozen=True, kw_only=True)
class HybridConfig(MambaConfig, GraniteConfig):
    """It needs no field of its own."""


def before_experts(
    ops: Ops, config: HybridConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    mixer = mamba.mix if spec.state.recurrent else attention.attend
    mixed, state = mixer(ops, config, params, normed, state, batch)
    x = ops.add_scaled(x, mixed, config.residual_scale)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch, config.residual_scale)
    return LayerOutput(x, state, routed)


def layers(config: HybridConfig) -> list[LayerSpec]:
    recurrent, paged = mamba.state(config), attention.states(config)
    states = [recurrent if layer in config.mamba.layers else state for layer, state in enumerate(paged)]
    return feed_forward.layer_specs(config, states)


def weights(config: HybridConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        if layer in config.mamba.layers:
            yield from mamba.weights(config, layer, "mamba")
        else:
            yield from attention.weights(config, layer)
        if not config.experts:
            yield feed_forward.input_norm_weight(config, layer, NAMES)
            yield from shared_network_weights(config, layer, config.hidden_width)
            continue
        yield from feed_forward.weights(config, layer, NAMES)
        if config.shared_width:
            yield from shared_network_weights(config, layer, config.shared_width, mixture.SHARED)


def from_hf(fields: Fields) -> HybridConfig:
    require(fields, "position_embedding_type", ("rope", "nope"))
    require(fields, "normalization_function", ("rmsnorm",))
    config = granitemoe.with_multipliers(HybridConfig.from_hf(fields, mamba=_mamba_from_hf(fields)), fields)
    if fields.get("position_embedding_type") != "rope":
        config = replace(config, rope=Rope(()))
    shared_width = fields.count("shared_intermediate_size", 1024)
    if fields.get("num_local_experts") == 0:
        return replace(config, hidden_width=shared_width)
    return replace(granitemoe.with_experts(config, fields), shared_width=shared_width)


def _mamba_from_hf(fields: Fields) -> Mamba:
    mamba.require_unlimited_steps(fields)
    count, heads = fields.count("num_hidden_layers", most=MAX_LAYERS), fields.count("mamba_n_heads", 128)
    fields = fields.with_defaults(layer_types=fields.get("layers_block_type", ["mamba"] * count))
    return Mamba(
        layers=places_of("mamba", kinds_of_layers(fields, "layer_types", KINDS, count)),
        heads=heads,
        head_width=fields.count("mamba_expand", 2) * fields.count("hidden_size") // heads,
        groups=fields.count("mamba_n_groups", 1),
        key_width=fields.count("mamba_d_state", 256),
        taps=fields.count("mamba_d_conv", 4),
        has_bias=bool(fields.get("mamba_proj_bias")),
        has_convolution_bias=bool(fields.get("mamba_conv_bias", True)),
    )


def from_gguf(header: GgufHeader) -> HybridConfig:
    switch = "rope.scaling.finetuned"
    config = granitemoe.from_gguf(header.overridden({switch: None}))
    if header.fields.get(switch, True):
        # Bamba has this architecture too. It turns half of each head, whose rows are reordered as if all turned.
        require(header.fields, "rope.dimension_count", (config.head_width,))
    else:
        config = replace(config, rope=Rope(()))
    has_bias = any(name.endswith(".attn_output.bias") for name in header.shapes)
    config = replace(config, attention_bias=has_bias)
    return HybridConfig(**vars(config), mamba=mamba.from_gguf(header, config.layers))


GRANITE_HYBRID = Family(
    model_type="granitemoehybrid",
    gguf_architecture="granitehybrid",
    config_class=HybridConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=mamba.workload,
    before_experts=before_experts,
    after_experts=granitemoe.after_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (GRANITE_HYBRID,)
