"""Dense decoders that were trained to embed, such as Qwen3-Embedding. They attend causally, and need no KV cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward
from colibri_jax.models.encoders import parts
from colibri_jax.models.encoders.family import EncoderConfig, EncoderFamily
from colibri_jax.models.encoders.tasks import embedder_from_gguf, task_from_hf
from colibri_jax.models.families import llama, qwen
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import project
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Weight


@dataclass(frozen=True, kw_only=True)
class DecoderEmbedderConfig(EncoderConfig):
    windows: tuple[int, ...] = ()  # For each layer, if any has one.


def before_experts(
    ops: Ops, config: EncoderConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    """A layer's kind is how far back it looks."""
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    queries, keys, values = project(ops, params, normed, batch, "attn_q", "attn_k", "attn_v")
    queries, keys = attention.normed_and_turned(ops, config, params, queries, keys, batch)
    attended = parts.attend(ops, config, queries, keys, values, batch, behind=spec.kind, ahead=0)
    x = ops.add_scaled(x, project(ops, params, attended, batch, "attn_output")[0], 1.0)
    return LayerOutput(ops.add_scaled(x, feed_forward.dense(ops, config, params, x, batch), 1.0), state)


def last_states(ops: Ops, config: EncoderConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    return ops.rms_norm(x, params["output_norm"], config.norm_epsilon)


def layers(config: DecoderEmbedderConfig) -> list[LayerSpec]:
    windows = config.windows or [0] * config.layers
    return [replace(parts.STATELESS, kind=window - 1 if window else None) for window in windows]


def weights(config: DecoderEmbedderConfig) -> Iterator[Weight]:
    """Saved without its output matrix, a decoder's tensors lack the prefix `model.`."""
    as_decoder: Any = config
    for weight in llama.weights(as_decoder):
        if weight.role != "output":
            origins = weight.origins["safetensors"]
            yield weight.also_at(
                "safetensors", *(each._replace(tensor=each.tensor.removeprefix("model.")) for each in origins)
            )
    yield from parts.embedder_weights(config)


def _from_hf(decoder_from_hf: Callable[[Fields], Any], header: Fields) -> DecoderEmbedderConfig:
    decoder = decoder_from_hf(header)
    return _config(decoder, header.where, **task_from_hf(header.overridden({"architectures": []}), decoder.width))


def _from_gguf(decoder_from_gguf: Callable[[GgufHeader], Any], header: GgufHeader) -> DecoderEmbedderConfig:
    return _config(decoder_from_gguf(header), header.fields.where, embedder=embedder_from_gguf(header.fields))


def _config(decoder: Any, where: str, **task: Any) -> DecoderEmbedderConfig:
    if decoder.experts:
        raise ModelError(f"{where} is an embedder with routed experts, which is not supported.")
    shared = {field.name: getattr(decoder, field.name) for field in fields(TransformerConfig)}
    return replace(DecoderEmbedderConfig(**shared, windows=decoder.windows, **task), tied_embedding=False)


def _embedder(decoder: Family[Any]) -> EncoderFamily[DecoderEmbedderConfig]:
    return EncoderFamily(
        model_type=f"{decoder.model_type}_embedder",
        gguf_architecture=f"{decoder.gguf_architecture}_embedder",
        config_class=DecoderEmbedderConfig,
        config_from_hf=partial(_from_hf, decoder.config_from_hf),
        config_from_gguf=partial(_from_gguf, decoder.config_from_gguf),
        weights=weights,
        spare_tensors=r"(lm_head|output)\.weight",
        layers=layers,
        workload=lambda config: parts.workload(config, hidden_copies=3),
        before_experts=before_experts,
        last_states=last_states,
        pooled_head=parts.embedder_head,
    )


FAMILIES = _embedder(qwen.QWEN3), _embedder(qwen.QWEN2), _embedder(llama.LLAMA), _embedder(llama.MISTRAL)
