"""gpt-oss: attention with sinks and, in every other layer, a window; experts with biases and a clamped activation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_jax.kernels.operands import Activations, Batch, Clamp
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.family import (
    EXPERT_BIASES,
    EXPERT_PARTS,
    MAX_EXPERTS,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    StateArrays,
)
from colibri_jax.models.feed_forward import Names, part_shape
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight, whole

CLAMP = Clamp(slope=1.702, limit=7.0)
OLLAMA_GATE_UP = "ffn_gate_up_exps.interleaved"


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(MixtureConfig):
    windows: tuple[int, ...] = ()  # For each layer; 0 for one that attends to all.
    clamp: Clamp = CLAMP


def before_experts(
    ops: Ops, config: GptOssConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    window, sinks = spec.state.window, params["sinks"]
    attended, kv = attention.attend(ops, config, params, normed, kv, batch, window=window, sinks=sinks)
    x = ops.add_scaled(x, attended, 1.0)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch)
    return LayerOutput(x, kv, routed)


def weights(config: GptOssConfig) -> Iterator[Weight]:
    names = Names("mlp.router", expert_origins, gguf_norm="post_attention_norm", gguf_experts=gguf_experts)
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        yield whole("sinks", (config.heads,), "trunk", "self_attn.sinks", "attn_sinks.weight", layer)
        yield whole("router_bias", (config.experts,), "trunk", "mlp.router.bias", "ffn_gate_inp.bias", layer)
        yield from expert_biases(config, layer)
        yield from mixture.weights(config, layer, names)


def expert_origins(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    """Gate and up alternate, row by row. In floats, each expert's matrices are transposed; in MXFP4 they are not."""
    rows, columns = part_shape(config, config.hidden_width, part)
    prefix = f"model.layers.{layer}.mlp.experts"
    if part == "down":
        packed = Origin(f"{prefix}.down_proj", (config.experts, rows, columns), expert * rows)
    else:
        packed = _alternating(f"{prefix}.gate_up_proj", config, expert, part)
    floats = packed._replace(shape=(config.experts, columns, packed.shape[1]), transposed=(columns, columns))
    return floats, packed._replace(encoding="mxfp4")


def gguf_experts(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    usual = feed_forward.usual_gguf_experts(config, layer, expert, part)
    if part == "down":
        return usual
    return *usual, _alternating(f"blk.{layer}.{OLLAMA_GATE_UP}.weight", config, expert, part)


def _alternating(tensor: str, config: TransformerConfig, expert: int, part: str) -> Origin:
    first_row = 2 * expert * config.hidden_width + (1 if part == "up" else 0)
    return Origin(tensor, (config.experts, 2 * config.hidden_width, config.width), first_row, runs=(1, 2))


def expert_biases(config: GptOssConfig, layer: int) -> Iterator[Weight]:
    prefix = f"model.layers.{layer}.mlp.experts"
    for name, part in zip(EXPERT_BIASES, EXPERT_PARTS, strict=True):
        rows, _ = part_shape(config, config.hidden_width, part)
        gguf = [Origin(f"blk.{layer}.ffn_{part}_exps.bias", (config.experts, rows))]
        if part == "down":
            hf = Origin(f"{prefix}.down_proj_bias", (config.experts, rows))
        else:
            hf = Origin(
                f"{prefix}.gate_up_proj_bias", (config.experts, 2 * rows), change="odd" if part == "up" else "even"
            )
            gguf.append(hf._replace(tensor=f"blk.{layer}.{OLLAMA_GATE_UP}.bias"))
        yield Weight(name, (config.experts * rows,), "trunk", {"safetensors": (hf,), "gguf": tuple(gguf)}, layer)


def from_hf(fields: Fields) -> GptOssConfig:
    config = GptOssConfig.from_hf(
        fields.with_defaults(head_dim=64, rope_theta=150_000.0, rms_norm_eps=1e-5, attention_bias=True)
    )
    sliding = layers_of_kind(
        fields, "layer_types", "sliding_attention", ("full_attention",), config.layers, range(0, config.layers, 2)
    )
    window = fields.count("sliding_window", 128)
    return replace(
        config,
        experts=fields.count("num_local_experts", most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", fields.get("experts_per_token")),
        windows=tuple(window if layer in sliding else 0 for layer in range(config.layers)),
        clamp=Clamp(fields.number("swiglu_alpha", CLAMP.slope), fields.number("swiglu_limit", CLAMP.limit)),
    )


def from_gguf(header: GgufHeader) -> GptOssConfig:
    feed_forward.require_softmax_router(header.fields)
    fields = header.fields.with_defaults(**{"rope.scaling.yarn_truncate": False})
    config, window = GptOssConfig.from_gguf(replace(header, fields=fields)), fields.count("attention.sliding_window")
    windows = tuple(0 if layer % 2 else window for layer in range(config.layers))
    return replace(mixture.with_gguf_experts(config, header), windows=windows)


GPT_OSS = Family(
    model_type="gpt_oss",
    gguf_architecture="gpt-oss",
    other_gguf_architectures=("gptoss",),
    config_class=GptOssConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(
        config, attention.states(config, config.windows), config.clamp.activation
    ),
    workload=lambda config: transformer.workload(config, attention.workload(config)),
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (GPT_OSS,)
