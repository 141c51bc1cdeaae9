"""GLM-5.3-Flash's MTP layer. It attends, and unlike the model's layers it has a single residual stream."""

from collections.abc import Iterator
from dataclasses import replace

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.drafting.predictor import Predictor, normed, routed_layer
from colibri_jax.models.families.glm5_next import GLM5_NEXT, Glm5NextConfig, attend, layer_weights
from colibri_jax.models.family import LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.streams import hyper_connections
from colibri_jax.models.streams.hyper_connections import Streams
from colibri_jax.models.weights import Weight


def _before_experts(
    ops: Ops, config: Glm5NextConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    attended, state = attend(
        ops, config, params, ops.rms_norm(x, params["attn_norm"], config.norm_epsilon), state, batch
    )
    x = ops.add_scaled(x, attended, 1.0)
    routed = feed_forward.route(ops, config, params, x, batch)
    if config.shared_width:
        shared = feed_forward.network(ops, params, routed.x, batch, mixture.SHARED, config.activation)
        x = ops.add_scaled(x, shared, 1.0)
    return LayerOutput(x, state, routed)


def _weights(config: Glm5NextConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    yield from layer_weights(config, 0)


def _normed_mean(ops: Ops, config: Glm5NextConfig, params: Params, streams: Streams) -> Activations:
    return normed(ops, config, params, hyper_connections.mean(ops, streams))


PREDICTORS = (
    Predictor(
        base=GLM5_NEXT,
        variant=replace(
            GLM5_NEXT,
            weights=_weights,
            before_experts=_before_experts,
            after_experts=transformer.add_experts,
            before_head=None,
            hidden=lambda x: x,
            with_hidden=lambda x, hidden: hidden,
        ),
        one_layer=lambda config: routed_layer(config, kda=replace(config.kda, layers=())),
        last_hidden=_normed_mean,
        own_last_hidden=normed,
    ),
)
