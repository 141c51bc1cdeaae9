"""Inkling: biases by age, short convolutions, and shared experts that compete with the routed ones for weight."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import jax.numpy as jnp
from jaxtyping import Array, Float

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import sigmoid, times_sigmoid
from colibri_jax.kernels.operands import Activations, Batch, Count, Matrix, Routing
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.arithmetic import weighted_sum
from colibri_jax.models.family import Family, LayerEnd, LayerOutput, LayerSpec, Params, Routed, StateArrays, TokenIds
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.kin import inkling_parts
from colibri_jax.models.kin.inkling_parts import InklingBaseConfig, Memory, convolve, layer_weight, taps_weight, vector
from colibri_jax.models.projections import project
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.weights import Origin, Weight

MAX_SHARED_EXPERTS = 64
# From the published names to those under which transformers saves the text model by itself, in order.
MODULE_NAMES = {
    "model.llm.unembed.": "lm_head.",
    "model.llm.": "model.",
    ".embed.": ".embed_tokens.",
    ".embed_norm.": ".embed_tokens.embed_norm.",
    ".attn.": ".self_attn.",
    "wq_du": "q_proj",
    "wk_dv": "k_proj",
    "wv_dv": "v_proj",
    "wr_du": "r_proj",
    "wo_ud": "o_proj",
    "sconv.": "sconv.conv1d.",
    ".attn_norm.": ".input_layernorm.",
    ".mlp_norm.": ".post_attention_layernorm.",
    "gate.bias": "gate.e_score_correction_bias",
    "shared_w2_weight": "down_proj",
    "w2_md": "down_proj",
}


@dataclass(frozen=True)
class PredictorDesign:
    """Of the first MTP layer, if the model has one."""

    is_sliding: bool = False
    has_last_norm: bool = False
    is_hidden_first: bool = True


@dataclass(frozen=True, kw_only=True)
class InklingConfig(InklingBaseConfig):
    shared_experts: int
    predictor: PredictorDesign = PredictorDesign()


class Stream(NamedTuple):
    hidden: Activations
    shared: Activations  # The shared experts' sum, which waits here to be convolved with the routed ones'.


def embed(ops: Ops, config: InklingConfig, params: Params, rows: Activations, tokens: TokenIds) -> Stream:
    return Stream(inkling_parts.embedded(ops, config, params, rows, tokens), jnp.zeros_like(rows))


def before_experts(
    ops: Ops, config: InklingConfig, spec: LayerSpec, params: Params, stream: Stream, state: StateArrays, batch: Batch
) -> LayerOutput:
    attended, memory = _attend(ops, config, spec, params, stream.hidden, Memory(*state), batch)
    x = ops.add_scaled(stream.hidden, attended, 1.0)
    if not spec.experts:
        output = feed_forward.dense(ops, config, params, x, batch)
        output = ops.map(lambda value, scale: value * scale, output, params["ffn_scale"])
        x, state = _add_convolved(ops, params, x, output, memory, batch)
        return LayerOutput(stream._replace(hidden=x), state)
    routed, shared_weights = _route(ops, config, params, x, batch)
    shared = _shared_experts(ops, params, routed.x, shared_weights, batch)
    return LayerOutput(Stream(x, shared), tuple(memory), routed)


def finish_layer(ops: Ops, config: InklingConfig, end: LayerEnd, batch: Batch) -> tuple[Stream, StateArrays]:
    output = ops.combine(end.carry.shared, end.outputs, end.routed.routing.weights, 1.0)
    x, state = _add_convolved(ops, end.params, end.carry.hidden, output, Memory(*end.state), batch)
    return Stream(x, output), state


def route(ops: Ops, config: InklingConfig, params: Params, stream: Stream, batch: Batch) -> Routed:
    return _route(ops, config, params, stream.hidden, batch)[0]


def head(ops: Ops, config: InklingConfig, params: Params, stream: Stream, rows: Matrix, count: Count) -> Array:
    return transformer.head(ops, config, params, stream.hidden, rows, count)


def _attend(
    ops: Ops, config: InklingConfig, spec: LayerSpec, params: Params, x: Activations, memory: Memory, batch: Batch
) -> tuple[Activations, Memory]:
    sizes, epsilon = config.attention(bool(spec.state.window)), config.norm_epsilon
    normed = ops.rms_norm(x, params["attn_norm"], epsilon)
    queries, keys, values, relative = project(ops, params, normed, batch, "attn_q", "attn_k", "attn_v", "attn_rel")
    keys, past_keys = convolve(ops, params["attn_k_conv"], keys, memory.keys, batch)
    values, past_values = convolve(ops, params["attn_v_conv"], values, memory.values, batch)
    queries = ops.rms_norm(queries, params["attn_q_norm"], epsilon)
    keys = ops.rms_norm(keys, params["attn_k_norm"], epsilon)
    if (gains := inkling_parts.sharpening(ops, config, sizes, batch)) is not None:
        queries, relative = (ops.map(lambda value, gain: value * gain, each, gains) for each in (queries, relative))
    biases = inkling_parts.age_biases(ops, sizes, params, relative, batch)
    scale = 1 / sizes.head_width
    attended, cache = ops.attend(queries, keys, values, memory[:2], batch, scale, sizes.window, age_biases=biases)
    (attended,) = project(ops, params, attended, batch, "attn_output")
    attended, past_attended = convolve(ops, params["attn_post_conv"], attended, memory.attended, batch)
    return attended, Memory(cache[0], cache[1], past_keys, past_values, past_attended, memory.fed_forward)


def _route(
    ops: Ops, config: InklingConfig, params: Params, x: Activations, batch: Batch
) -> tuple[Routed, Float[Array, "tokens shared_experts"]]:
    """The router's last rows rate the shared experts. Their weights and the picks' add up to one total."""
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    of_routed, of_shared = jnp.split(project(ops, params, normed, batch, "router")[0], [config.experts], axis=1)
    picks = ops.route(of_routed, config.top_k, batch.real_tokens, config.router, params["choice_bias"]).experts
    logits = jnp.concatenate([jnp.take_along_axis(of_routed, jnp.maximum(picks, 0), axis=1), of_shared], axis=1)
    shares = ops.map(
        lambda logit, total, scale: times_sigmoid(config.router.scale * scale / (total + 1e-30), logit),
        logits,
        ops.sum(sigmoid, logits, axis=1)[:, None],
        params["ffn_scale"],
    )
    picked, shared = jnp.split(shares, [config.top_k], axis=1)
    return Routed(normed, Routing(picks, jnp.where(picks >= 0, picked, 0))), shared


def _shared_experts(ops: Ops, params: Params, x: Activations, shares: Array, batch: Batch) -> Activations:
    hidden = ops.swiglu(*project(ops, params, x, batch, "ffn_gate", "ffn_up"))
    (outputs,) = ops.linear(hidden, [params["ffn_down"]], batch.real_tokens, heads=shares.shape[1])
    return weighted_sum(ops, outputs.reshape(*shares.shape, -1), shares)


def _add_convolved(
    ops: Ops, params: Params, x: Activations, output: Activations, memory: Memory, batch: Batch
) -> tuple[Activations, StateArrays]:
    output, past = convolve(ops, params["ffn_post_conv"], output, memory.fed_forward, batch)
    return ops.add_scaled(x, output, 1.0), tuple(memory._replace(fed_forward=past))


def layers(config: InklingConfig) -> list[LayerSpec]:
    return feed_forward.layer_specs(config, [inkling_parts.state(config, layer) for layer in range(config.layers)])


def workload(config: InklingConfig) -> Workload:
    usual = transformer.workload(config, inkling_parts.attention_workload(config))
    floats = usual.layer_floats + (config.shared_experts + 2) * config.width
    return replace(usual, width=2 * config.width, layer_floats=floats, by_head_input=config.shared_width)


def weights(config: InklingConfig) -> Iterator[Weight]:
    for weight in _published_weights(config):
        origins = *weight.origins["safetensors"], *_module_origins(config, weight)
        yield weight._replace(origins={"safetensors": origins})


def _module_origins(config: InklingConfig, weight: Weight) -> Iterator[Origin]:
    """Where transformers saves a weight of the text model by itself. Gate and up do not alternate there."""
    if weight.layer is not None and weight.expert is not None:
        yield from feed_forward.usual_experts(config, weight.layer, weight.expert, weight.name)
        return
    for origin in weight.origins["safetensors"]:
        name = origin.tensor
        for published, own in MODULE_NAMES.items():
            name = name.replace(published, own)
        if not origin.runs:
            yield origin._replace(tensor=name)
            continue
        *stack, rows, columns = origin.shape
        part = weight.name.removeprefix("ffn_")
        yield Origin(re.sub("shared_w13_weight|w13_dn", f"{part}_proj", name), (*stack, rows // 2, columns))


def _published_weights(config: InklingConfig) -> Iterator[Weight]:
    yield from inkling_parts.outer_weights(config)
    for layer in range(config.layers):
        sizes = config.attention(layer in config.sliding_layers)
        yield vector("attn_norm", config.width, "attn_norm.weight", layer)
        yield from inkling_parts.attention_weights(config, sizes, layer)
        for part in "qk":
            yield vector(f"attn_{part}_norm", sizes.head_width, f"attn.{part}_norm.weight", layer)
        for part in "kv":
            yield taps_weight(config, f"attn_{part}_conv", sizes.key_width, f"attn.{part}_sconv", layer)
        yield taps_weight(config, "attn_post_conv", config.width, "attn_sconv", layer)
        yield taps_weight(config, "ffn_post_conv", config.width, "mlp_sconv", layer)
        yield vector("ffn_norm", config.width, "mlp_norm.weight", layer)
        yield from _network_weights(config, layer)
        if config.is_routed(layer):
            yield from inkling_parts.routed_weights(config, layer, config.experts + config.shared_experts)


def _network_weights(config: InklingConfig, layer: int) -> Iterator[Weight]:
    """Of a dense layer, or of all shared experts, one below another. Gate and up alternate, row by row."""
    width, count, hidden = config.width, config.shared_experts, config.hidden_width
    if config.is_routed(layer):
        gate_up = Origin("mlp.shared_experts.shared_w13_weight", (count, 2 * hidden, width), runs=(1, 2))
        down, scale = Origin("mlp.shared_experts.shared_w2_weight", (count, width, hidden)), "mlp.gate.global_scale"
    else:
        count, hidden = 1, config.dense_width
        gate_up = Origin("mlp.w13_dn.weight", (2 * hidden, width), runs=(1, 2))
        down, scale = Origin("mlp.w2_md.weight", (width, hidden)), "mlp.global_scale"
    yield layer_weight("ffn_gate", (count * hidden, width), "dense", layer, gate_up)
    yield layer_weight("ffn_up", (count * hidden, width), "dense", layer, gate_up._replace(first_row=1))
    yield layer_weight("ffn_down", (count * width, hidden), "dense", layer, down)
    yield vector("ffn_scale", 1, scale, layer)


def from_hf(fields: Fields) -> InklingConfig:
    for key in "shared_expert_sink", "use_global_scale":
        require(fields, key, (True,))
    require(fields, "final_logit_softcapping", (0,))
    shared_experts = fields.count("n_shared_experts", 2, most=MAX_SHARED_EXPERTS)
    config = InklingConfig.from_hf(fields.with_defaults(sliding_window_size=512), shared_experts=shared_experts)
    if fields.get("dense_intermediate_size"):  # As published.
        hidden, dense = config.hidden_width, fields.count("dense_intermediate_size")
    else:  # As transformers saves it.
        hidden, dense = fields.count("moe_intermediate_size"), config.hidden_width
    leading = range(fields.optional_count("dense_mlp_idx"))
    return replace(
        config,
        hidden_width=hidden,
        dense_width=dense,
        shared_width=shared_experts * hidden,
        dense_layers=layers_of_kind(fields, "mlp_layer_types", "dense", ("sparse",), config.layers, leading),
        logit_scale=1 / fields.number("logits_mup_width_multiplier", 24.0),
    )


def with_predictor_from_hf(fields: Fields) -> InklingConfig:
    """The published configs describe the MTP layers beside the text model, and transformers does within it."""
    published = fields.section("mtp_config")
    text = (fields if fields.get("text_config") is None else fields.section("text_config")).with_defaults(
        mtp_local_layer_ids=published.get("local_layer_ids"),
        chain_hidden_post_norm=published.get("chain_hidden_post_norm"),
    )
    design = PredictorDesign(
        is_sliding=0 in text.items("mtp_local_layer_ids", int),
        has_last_norm=bool(text.get("chain_hidden_post_norm")),
        is_hidden_first=bool(text.get("mtp_hidden_states_first", True)),
    )
    return replace(transformer.text_model(from_hf)(fields), predictor=design)


def from_gguf(header: GgufHeader) -> NoReturn:
    raise ModelError(f"{header.fields.where}: a GGUF of the first Inkling is not supported. Use its safetensors.")


INKLING = Family(
    model_type="inkling",
    gguf_architecture="inkling",
    other_model_types=("inkling_mm_model",),
    config_class=InklingConfig,
    config_from_hf=with_predictor_from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r"model\.audio\..*",
    layers=layers,
    workload=workload,
    embed=embed,
    before_experts=before_experts,
    finish_layer=finish_layer,
    head=head,
    route=route,
    hidden=lambda stream: stream.hidden,
    with_hidden=lambda stream, hidden: stream._replace(hidden=hidden),
)
FAMILIES = (INKLING,)
