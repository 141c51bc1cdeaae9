"""The decoder that a flat `Config` describes, whichever of its fields are set.

Two released things need it: `forward` over `Params` whose config a user has changed, and families made with `family`.
No family in `families/` uses it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import SWIGLU
from colibri_jax.kernels.operands import Activations, Batch, Clamp
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.config import Config, config_from_gguf, config_from_hf
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, Routed, StateArrays
from colibri_jax.models.feed_forward import USUAL_NAMES, Names
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention, delta, latent
from colibri_jax.models.mixers.delta import Delta
from colibri_jax.models.mixers.latent import Indexer, Latent
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.reading.spellings import with_one_added
from colibri_jax.models.weights import Weight

# The functions here take a `DecoderConfig`, which passes for a `LatentConfig` or a `DeltaConfig` when it has that part.
AnyParts = Any
LayerWeights = Callable[[AnyParts, int], Iterator[Weight]]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(MixtureConfig):
    """The fields of `Config`, in the form that the shared parts take."""

    residual_scale: float = 1.0
    has_attention_gate: bool = False
    norms_add_one: bool = False
    windows: tuple[int, ...] = ()
    clamp: Clamp | None = None
    latent: Latent | None = None
    indexer: Indexer | None = None
    delta: Delta | None = None

    def __post_init__(self: AnyParts) -> None:
        super().__post_init__()
        if self.latent:
            latent.check(self)
        if self.delta:
            delta.check(self)

    @classmethod
    def of(cls, config: Config) -> "DecoderConfig":
        return cls(**vars(config))

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers


def before_experts(
    ops: Ops, config: AnyParts, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    if spec.state.recurrent:
        mixed, state = delta.mix(ops, config, params, normed, state, batch)
    elif config.latent:
        mixed, state = latent.attend(ops, config, params, normed, state, batch)
    else:
        window, sinks, gated = spec.state.window, params.get("sinks"), config.has_attention_gate
        mixed, state = attention.attend(
            ops, config, params, normed, state, batch, window=window, sinks=sinks, gated=gated
        )
    x = ops.add_scaled(x, mixed, config.residual_scale)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch, config.residual_scale)
    return LayerOutput(x, state, routed)


def after_experts(ops: Ops, config: AnyParts, x: Activations, routed: Routed, outputs: ExpertOutputs) -> Activations:
    return ops.combine(x, outputs, routed.routing.weights, config.residual_scale)


def layers(config: AnyParts) -> list[LayerSpec]:
    attending = [latent.state(config)] * config.layers if config.latent else attention.states(config, config.windows)
    states = [delta.state(config) if config.is_recurrent(layer) else state for layer, state in enumerate(attending)]
    return feed_forward.layer_specs(config, states, config.clamp.activation if config.clamp else SWIGLU)


def workload(config: AnyParts) -> Workload:
    mixers = [latent.workload(config) if config.latent else attention.workload(config, config.has_attention_gate)]
    if config.delta:
        mixers.append(delta.workload(config))
    return transformer.workload(config, *mixers)


def mixer_weights(config: AnyParts, index: int) -> Iterator[Weight]:
    if config.is_recurrent(index):
        return delta.weights(config, index)
    if config.latent:
        return latent.weights(config, index)
    return attention.weights(config, index, config.has_attention_gate)


def weights(mixer: LayerWeights, names: Names, config: DecoderConfig) -> Iterator[Weight]:
    def as_stored() -> Iterator[Weight]:
        yield from transformer.outer_weights(config)
        for layer in range(config.layers):
            yield attention.input_norm_weight(config, layer)
            yield from mixer(config, layer)
            yield from mixture.weights(config, layer, names)

    return map(with_one_added, as_stored()) if config.norms_add_one else as_stored()


def family(
    model_type: str,
    gguf_architecture: str,
    from_hf: Callable[[Fields], Config],
    from_gguf: Callable[[GgufHeader], Config],
    names: Names | None = None,
    mixer: LayerWeights = mixer_weights,
) -> Family[DecoderConfig]:
    """`mixer` gives a layer's weights, but for those of its first norm and its feed-forward part."""
    return Family(
        model_type=model_type,
        gguf_architecture=gguf_architecture,
        config_class=DecoderConfig,
        config_from_hf=transformer.text_model(lambda fields: DecoderConfig.of(from_hf(fields))),
        config_from_gguf=lambda header: DecoderConfig.of(from_gguf(header)),
        weights=partial(weights, mixer, names or USUAL_NAMES),
        layers=layers,
        workload=workload,
        before_experts=before_experts,
        after_experts=after_experts,
        head=transformer.head,
        route=feed_forward.route,
    )


DECODER = family("decoder", "decoder", config_from_hf, config_from_gguf)
