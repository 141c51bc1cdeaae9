"""Kimi Linear: KDA in most layers, latent attention without positions in the others, and DeepSeek's experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import deepseek
from colibri_jax.models.families.deepseek import DeepSeekConfig
from colibri_jax.models.families.llama import mixtral_experts
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention, kda, latent
from colibri_jax.models.mixers.kda import KdaConfig
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.state import State
from colibri_jax.models.weights import Weight

MIXTURE = "block_sparse_moe"

# DeepSeek's keys, and this family's for the same things.
SPELLINGS = {
    "max_position_embeddings": ("model_max_length",),
    "n_group": ("num_expert_group",),
    "n_routed_experts": ("num_experts", "num_local_experts"),
    "n_shared_experts": ("num_shared_experts",),
    "norm_topk_prob": ("moe_renormalize",),
    "num_experts_per_tok": ("num_experts_per_token",),
}


@dataclass(frozen=True, kw_only=True)
class KimiLinearConfig(DeepSeekConfig, KdaConfig):
    """It needs no field but theirs."""


def before_experts(
    ops: Ops,
    config: KimiLinearConfig,
    spec: LayerSpec,
    params: Params,
    x: Activations,
    state: StateArrays,
    batch: Batch,
) -> LayerOutput:
    mixed, state = mix_tokens(ops, config, spec, params, x, state, batch)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, ops.add_scaled(x, mixed, 1.0), batch)
    return LayerOutput(x, state, routed)


def mix_tokens(
    ops: Ops,
    config: KimiLinearConfig,
    spec: LayerSpec,
    params: Params,
    x: Activations,
    state: StateArrays,
    batch: Batch,
) -> tuple[Activations, StateArrays]:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    mix = latent.attend if spec.state.paged else kda.mix
    return mix(ops, config, params, normed, state, batch)


def mixer_weights(config: KimiLinearConfig, layer: int) -> Iterator[Weight]:
    yield attention.input_norm_weight(config, layer)
    yield from kda.weights(config, layer) if layer in config.kda.layers else latent.weights(config, layer)


NAMES = Names(router=f"{MIXTURE}.gate", experts=mixtral_experts, shared=f"{MIXTURE}.shared_experts")


def weights(config: KimiLinearConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield from mixer_weights(config, layer)
        second_half = mixture.weights(config, layer, NAMES)
        yield from second_half if config.is_routed(layer) else map(_also_as_transformers_saves_it, second_half)


def states(config: KimiLinearConfig) -> list[State]:
    return [kda.state(config) if layer in config.kda.layers else latent.state(config) for layer in range(config.layers)]


def workload(config: KimiLinearConfig) -> Workload:
    return transformer.workload(config, latent.workload(config), kda.workload(config))


def from_hf(fields: Fields) -> KimiLinearConfig:
    require(fields, "moe_router_activation_func", ("sigmoid",))
    respelt = {usual: fields.get(key) for usual, keys in SPELLINGS.items() for key in keys if key in fields.values}
    fields = fields.with_defaults(**respelt).with_defaults(rms_norm_eps=1e-5, first_k_dense_replace=1)
    config = deepseek.unrotated_from_hf(fields)
    listed = {number - 1 for number in fields.section("linear_attn_config").items("kda_layers", int)}
    if not (listed or fields.get("layer_types")):
        raise ModelError(f"{fields.where} has neither layer_types nor linear_attn_config.kda_layers; it needs one.")
    recurrent = layers_of_kind(fields, "layer_types", "linear_attention", ("full_attention",), config.layers, listed)
    return KimiLinearConfig(**vars(config), kda=kda.from_hf(fields, recurrent))


def from_gguf(header: GgufHeader) -> KimiLinearConfig:
    config = deepseek.unrotated_from_gguf(replace(header, fields=header.fields.with_defaults(expert_weights_norm=True)))
    return KimiLinearConfig(**vars(config), kda=kda.from_gguf(header, config.layers))


def _also_as_transformers_saves_it(weight: Weight) -> Weight:
    """It gives a dense network the name of a mixture."""
    (published,) = weight.origins["safetensors"]
    saved = published._replace(tensor=published.tensor.replace(".mlp.", f".{MIXTURE}."))
    return weight.also_at("safetensors", saved)


KIMI_LINEAR = Family(
    model_type="kimi_linear",
    gguf_architecture="kimi-linear",
    config_class=KimiLinearConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(config, states(config)),
    workload=workload,
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (KIMI_LINEAR,)
