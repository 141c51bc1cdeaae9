"""GLM-5 to 5.3: DeepSeek V3.2's design. From 5.2 on, most layers attend to the tokens that an earlier one chose.

A GGUF that lists no indexer types, has an indexer in every layer and a context of 1,048,576 gets GLM-5.2's schedule, as
in llama.cpp.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch, Chosen, Count, Matrix
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import deepseek
from colibri_jax.models.families.deepseek import DeepSeekConfig
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, Routed, StateArrays
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention, latent
from colibri_jax.models.mixers.latent import Indexer
from colibri_jax.models.weights import Weight

# The first GGUFs of GLM-5.2 have an indexer in every layer and no list. Only their context tells them from GLM-5.1's.
GLM_5_2_CONTEXT = 1 << 20
GLM_5_2_SCHEDULE = {"period": 4, "offset": 3}


@dataclass(frozen=True, kw_only=True)
class GlmDsaConfig(DeepSeekConfig):
    layers_without_indexer: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 in self.layers_without_indexer:
            raise ModelError("The model's first layer has no indexer, and no earlier layer whose choice it could take.")

    def of_layer(self, layer: int) -> "GlmDsaConfig":
        return replace(self, indexer=None) if layer in self.layers_without_indexer else self


class WithChoice(NamedTuple):
    """The carry after any layer, if some have no indexer."""

    hidden: Activations
    chosen: Chosen


Carry = Activations | WithChoice


def hidden(carry: Carry) -> Activations:
    return carry.hidden if isinstance(carry, WithChoice) else carry


def with_hidden(carry: Carry, x: Activations) -> Carry:
    return carry._replace(hidden=x) if isinstance(carry, WithChoice) else x


def before_experts(
    ops: Ops, config: GlmDsaConfig, spec: LayerSpec, params: Params, carry: Carry, caches: StateArrays, batch: Batch
) -> LayerOutput:
    x, (cache, *index_caches) = hidden(carry), caches
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    inputs = latent.prepare(ops, config, params, normed, batch)
    if index_caches:
        chosen, index_caches[0] = latent.select(ops, config, params, normed, inputs, index_caches[0], batch)
    else:
        assert isinstance(carry, WithChoice)
        chosen = carry.chosen
    attended, cache = latent.attend_to(ops, config, params, inputs, cache, batch, chosen)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, ops.add_scaled(x, attended, 1.0), batch)
    return LayerOutput(WithChoice(x, chosen) if config.layers_without_indexer else x, (cache, *index_caches), routed)


def after_experts(ops: Ops, config: GlmDsaConfig, carry: Carry, routed: Routed, outputs: ExpertOutputs) -> Carry:
    return with_hidden(carry, transformer.add_experts(ops, config, hidden(carry), routed, outputs))


def route(ops: Ops, config: GlmDsaConfig, params: Params, carry: Carry, batch: Batch) -> Routed:
    return feed_forward.route(ops, config, params, hidden(carry), batch)


def head(ops: Ops, config: GlmDsaConfig, params: Params, carry: Carry, rows: Matrix, count: Count) -> Array:
    return transformer.head(ops, config, params, hidden(carry), rows, count)


def weights(config: GlmDsaConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from latent.weights(config.of_layer(layer), layer)
        yield from mixture.weights(config, layer)


def layers(config: GlmDsaConfig) -> list[LayerSpec]:
    states = [latent.state(config.of_layer(layer)) for layer in range(config.layers)]
    if config.indexer:
        for layer in config.layers_without_indexer:  # Each takes an earlier layer's choice.
            states[layer] = states[layer].sparse(config.indexer.top_k)
    return feed_forward.layer_specs(config, states)


def workload(config: GlmDsaConfig) -> Workload:
    usual = transformer.workload(config, latent.workload(config))
    carried = config.indexer.top_k if config.indexer and config.layers_without_indexer else 0
    indexers = config.layers - len(config.layers_without_indexer)
    return replace(
        usual,
        width=usual.width + carried,
        layer_floats=usual.layer_floats + carried,
        index_products=usual.index_products * indexers // config.layers,
    )


def from_hf(fields: Fields) -> GlmDsaConfig:
    config = replace(deepseek.from_hf(fields), indexer=Indexer.from_hf(fields, interleaved=True))
    return GlmDsaConfig(**vars(config), layers_without_indexer=deepseek.sharing_layers_from_hf(fields, config.layers))


def from_gguf(header: GgufHeader) -> GlmDsaConfig:
    config = replace(deepseek.from_gguf(header), indexer=Indexer.from_gguf(header.fields, interleaved=True))
    sharing = deepseek.sharing_layers_from_gguf(header, config.layers)
    if not (sharing or header.fields.get("attention.indexer.types")) and config.max_context >= GLM_5_2_CONTEXT:
        sharing = deepseek.scheduled_sharing(config.layers, **GLM_5_2_SCHEDULE)
    return GlmDsaConfig(**vars(config), layers_without_indexer=sharing)


GLM_MOE_DSA = Family(
    model_type="glm_moe_dsa",
    gguf_architecture="glm-dsa",
    config_class=GlmDsaConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r".*\.indexer\.(wq_b|wk|weights_proj|attn_q_b|attn_k|proj|k_norm)\.(weight|bias)",
    layers=layers,
    workload=workload,
    before_experts=before_experts,
    after_experts=after_experts,
    head=head,
    route=route,
    hidden=hidden,
    with_hidden=with_hidden,
)
FAMILIES = (GLM_MOE_DSA,)
