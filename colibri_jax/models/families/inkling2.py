"""Inkling-2: layers that attend over the residual stream's groups, clipped heads, and sinks that each token computes.

Each pass through a looped layer is a layer of its own here, with its own state and its own copy of the weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import minimum, softcap, sqrt
from colibri_jax.kernels.operands import Activations, Batch, Count, Matrix, Router
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.arithmetic import situ
from colibri_jax.models.family import (
    MAX_EXPERTS,
    MAX_LAYERS,
    ExpertSpec,
    Family,
    LayerEnd,
    LayerOutput,
    LayerSpec,
    Params,
    Routed,
    StateArrays,
    TokenIds,
)
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.kin import inkling_parts
from colibri_jax.models.kin import inkling_residuals as residuals
from colibri_jax.models.kin.inkling_parts import (
    MODEL,
    Attention,
    InklingBaseConfig,
    Memory,
    convolve,
    layer_weight,
    matrix,
    taps_weight,
    vector,
    with_input_added,
)
from colibri_jax.models.kin.inkling_residuals import Loop, Stream
from colibri_jax.models.projections import project
from colibri_jax.models.reading import window_pattern
from colibri_jax.models.rope import Rope
from colibri_jax.models.state import MAX_TAPS
from colibri_jax.models.transformer import MAX_HEAD_WIDTH
from colibri_jax.models.weights import Origin, Weight


class Visit(NamedTuple):
    layer: int  # As a source numbers it.
    is_repeat: bool = False


class Place(NamedTuple):
    """Where in the model a layer stands."""

    is_first: bool
    opens_group: bool
    is_repeat: bool
    starts_pass: bool  # Any but the first.


@dataclass(frozen=True, kw_only=True)
class Inkling2Config(InklingBaseConfig):
    group_layers: int
    longest_head: float  # Queries and keys are clipped to this length,
    longest_relative: float  # and the vectors that make biases to this.
    gate_cap: float
    up_cap: float
    logit_cap: float
    loop: Loop | None = None

    @property
    def visits(self) -> list[Visit]:
        """One for each of `layers`."""
        if not (loop := self.loop):
            return [Visit(layer) for layer in range(self.layers)]
        repeats = [Visit(layer, True) for _ in range(1, loop.passes) for layer in range(loop.start, loop.end)]
        once = [Visit(layer) for layer in range(self.layers - len(repeats))]
        return once[: loop.end] + repeats + once[loop.end :]

    @property
    def groups(self) -> int:
        return self.visits[-1].layer // self.group_layers + 1

    @property
    def looped_groups(self) -> int:
        return (self.loop.end - self.loop.start) // self.group_layers if self.loop else 0


def embed(ops: Ops, config: Inkling2Config, params: Params, rows: Activations, tokens: TokenIds) -> Stream:
    hidden = inkling_parts.embedded(ops, config, params, rows, tokens)
    return residuals.new_stream(hidden, config.groups, config.looped_groups)


def before_experts(
    ops: Ops, config: Inkling2Config, spec: LayerSpec, params: Params, stream: Stream, state: StateArrays, batch: Batch
) -> LayerOutput:
    place, sizes, epsilon = spec.kind, config.attention(bool(spec.state.window)), config.norm_epsilon
    assert isinstance(place, Place)
    sources = residuals.sources_of(ops, stream)
    if place.starts_pass:
        stream, sources = residuals.start_pass(stream, sources)
    messages = residuals.messages(ops, params, stream) if place.is_repeat else {}

    def with_message(receiver: str, x: Activations) -> Activations:
        return residuals.receive(ops, params, receiver, x, messages[receiver], epsilon, batch) if messages else x

    mixes = [stream.hidden] if place.is_first else residuals.mix(ops, sources, params["attn_res_query"])
    if sizes.window and not messages:  # Queries, keys and values have one input.
        inputs = [ops.rms_norm(mixes[0], params["attn_norm"], epsilon)]
    else:
        norms = [params["attn_norm" if sizes.window else f"attn_{part}_inp_norm"] for part in "qkv"]
        each = zip("qkv", mixes if len(mixes) == 3 else mixes * 3, norms, strict=True)
        inputs = [ops.rms_norm(with_message(part, x), norm, epsilon) for part, x, norm in each]
    attended, memory = _attend(ops, config, sizes, params, inputs, Memory(*state), batch)
    if place.opens_group:
        stream = residuals.with_new_group(stream, sources, attended)
    else:
        stream = stream._replace(hidden=ops.add_scaled(stream.hidden, attended, 1.0))
    x = with_message("ffn", _mixed(ops, stream, params["ffn_res_query"]))
    return LayerOutput(stream, tuple(memory), feed_forward.route(ops, config, params, x, batch))


def finish_layer(ops: Ops, config: Inkling2Config, end: LayerEnd, batch: Batch) -> tuple[Stream, StateArrays]:
    stream, memory = end.carry, Memory(*end.state)
    output = ops.combine(jnp.zeros_like(stream.hidden), end.outputs, end.routed.routing.weights, 1.0)
    output, past = convolve(ops, end.params["ffn_post_conv"], output, memory.fed_forward, batch)
    return stream._replace(hidden=ops.add_scaled(stream.hidden, output, 1.0)), tuple(memory._replace(fed_forward=past))


def route(ops: Ops, config: Inkling2Config, params: Params, stream: Stream, batch: Batch) -> Routed:
    """Without any message, since its gates are not in the trunk."""
    return feed_forward.route(ops, config, params, _mixed(ops, stream, params["ffn_res_query"]), batch)


def before_head(ops: Ops, config: Inkling2Config, params: Params, stream: Stream, count: Count) -> Activations:
    return _mixed(ops, stream, params["output_res_query"])


def head(ops: Ops, config: Inkling2Config, params: Params, x: Activations, rows: Matrix, count: Count) -> Array:
    logits = transformer.head(ops, config, params, x, rows, count)
    return ops.map(lambda logit: softcap(logit, config.logit_cap), logits)


def _mixed(ops: Ops, stream: Stream, query: Array) -> Activations:
    return residuals.mix(ops, residuals.sources_of(ops, stream), query)[0]


def _attend(
    ops: Ops,
    config: Inkling2Config,
    sizes: Attention,
    params: Params,
    inputs: Sequence[Activations],
    memory: Memory,
    batch: Batch,
) -> tuple[Activations, Memory]:
    """`inputs` are those of queries, keys and values, or one for all."""
    names = "attn_q", "attn_rel", "attn_gate", "attn_sink_proj"
    if len(inputs) == 1:
        queries, relative, gates, sinks, keys, values = project(
            ops, params, inputs[0], batch, *names, "attn_k", "attn_v"
        )
        key_taps = value_taps = None
    else:
        queries, relative, gates, sinks = project(ops, params, inputs[0], batch, *names)
        keys, key_taps = _with_token_taps(ops, sizes, params, "attn_k", inputs[1], batch)
        values, value_taps = _with_token_taps(ops, sizes, params, "attn_v", inputs[2], batch)
    keys, past_keys = convolve(ops, params["attn_k_conv"], keys, memory.keys, batch, key_taps)
    values, past_values = convolve(ops, params["attn_v_conv"], values, memory.values, batch, value_taps)

    gains = inkling_parts.sharpening(ops, config, sizes, batch)
    queries = _clipped(ops, queries, sizes.heads, config.longest_head, params["attn_q_clip"], gains)
    relative = _clipped(ops, relative, sizes.heads, config.longest_relative, params["attn_rel_clip"], gains)
    keys = _clipped(ops, keys, sizes.kv_heads, config.longest_head)
    values = ops.rms_norm(values, None, config.norm_epsilon, sizes.head_width)
    biases, scale = inkling_parts.age_biases(ops, sizes, params, relative, batch), sizes.head_width**-0.5
    attended, cache = ops.attend(queries, keys, values, memory[:2], batch, scale, sizes.window, sinks, biases)

    (attended,) = project(ops, params, ops.gate(attended, gates), batch, "attn_output")
    attended, past_attended = convolve(ops, params["attn_post_conv"], attended, memory.attended, batch)
    return attended, Memory(cache[0], cache[1], past_keys, past_values, past_attended, memory.fed_forward)


def _with_token_taps(
    ops: Ops, sizes: Attention, params: Params, name: str, x: Activations, batch: Batch
) -> tuple[Activations, Array | None]:
    """Keys or values. In a full layer, each token adds taps of its own to their convolution."""
    if sizes.window:
        return project(ops, params, x, batch, name)[0], None
    projected, taps = project(ops, params, x, batch, name, f"{name}_conv_proj")
    return projected, taps.reshape(len(x), sizes.kv_heads, -1)


def _clipped(
    ops: Ops, x: Activations, heads: int, longest: float, scales: Array | None = None, gains: Array | None = None
) -> Activations:
    """Each head times its `scales`, shortened if it is too long, and then times its token's gain."""
    one, by_head = jnp.ones((1, 1), x.dtype), x.reshape(len(x), heads, -1)
    scales = one if scales is None else scales.reshape(heads, -1)
    squares = ops.sum(lambda value, scale: (value * scale) * (value * scale), by_head, scales, axis=2)
    clipped = ops.map(
        lambda value, scale, square, gain: value * scale * minimum(longest / (sqrt(square) + 1e-6), 1.0) * gain,
        *(by_head, scales, squares[..., None], one if gains is None else gains[..., None]),
    )
    return clipped.reshape(x.shape)


def layers(config: Inkling2Config) -> list[LayerSpec]:
    capped, specs = situ(config.gate_cap, config.up_cap), []
    for layer, is_repeat in config.visits:
        starts_pass = is_repeat and config.loop is not None and layer == config.loop.start
        place = Place(layer == 0, layer % config.group_layers == 0, is_repeat, starts_pass)
        specs.append(LayerSpec(inkling_parts.state(config, layer), ExpertSpec(capped), place))
    return specs


def workload(config: Inkling2Config) -> Workload:
    usual = transformer.workload(config, inkling_parts.attention_workload(config))
    carried = (1 + config.groups + config.looped_groups) * config.width + 1
    inputs = (20 if config.loop else 8) * config.width  # Mixes, their norms, and any messages and gates.
    widest = max(usual.widest_input, 2 * config.width, config.loop.gate_rank) if config.loop else usual.widest_input
    return replace(usual, width=carried, layer_floats=usual.layer_floats + 3 * carried + inputs, widest_input=widest)


def weights(config: Inkling2Config) -> Iterator[Weight]:
    yield from inkling_parts.outer_weights(config)
    yield inkling_parts.outer_vector(config, "output_res_query", "attn_res.output_query")
    for index, visit in enumerate(config.visits):
        for weight in _layer_weights(config, visit):
            yield weight._replace(layer=index)


def _layer_weights(config: Inkling2Config, visit: Visit) -> Iterator[Weight]:
    layer, width = visit.layer, config.width
    sizes, scale = config.attention(layer in config.sliding_layers), (config.taps + 1) ** -0.5
    if layer:
        yield _query_weight("attn_res_query", 1 if sizes.window else 3, width, f"attn_queries.{layer - 1}", layer)
    if config.loop and visit.is_repeat:
        yield from residuals.message_weights(config.loop, width, layer)
    yield from inkling_parts.attention_weights(config, sizes, layer)
    yield matrix("attn_gate", (sizes.query_width, width), "attn.gate_attn.weight", layer)
    yield matrix("attn_sink_proj", (sizes.heads, width), "attn.attn_sink_proj.weight", layer)
    for part, size in ("q", sizes.head_width), ("rel", config.relative_width):
        name, shape = f"attn_{part}_clip", (sizes.heads, size)
        from_hf, from_gguf = Origin(f"attn.{part}_l2_clip.scale", shape), Origin(f"{name}.weight", shape)
        yield layer_weight(name, (sizes.heads * size,), "trunk", layer, from_hf, gguf=from_gguf)
    if sizes.window:
        yield vector("attn_norm", width, "attn_norm.weight", layer)
        for part in "kv":
            yield taps_weight(config, f"attn_{part}_conv", sizes.key_width, f"attn.{part}_sconv", layer, scale)
    else:
        for part in "qkv":
            yield vector(f"attn_{part}_inp_norm", width, f"{part}_input_norm.weight", layer)
        for part in "kv":
            yield from _dynamic_convolution_weights(config, sizes, part, layer)
    yield taps_weight(config, "attn_post_conv", width, "attn_sconv", layer, scale)
    yield taps_weight(config, "ffn_post_conv", width, "mlp_sconv", layer, scale)
    yield _query_weight("ffn_res_query", 1, width, f"mlp_queries.{layer}", layer)
    yield vector("ffn_norm", width, "mlp_norm.weight", layer)
    yield from inkling_parts.routed_weights(config, layer, config.experts)


def _query_weight(name: str, count: int, width: int, hf: str, layer: int) -> Weight:
    shape = (count, width) if count > 1 else (width,)
    from_hf, from_gguf = Origin(f"{MODEL}.attn_res.{hf}", shape), Origin(f"blk.{layer}.{name}.weight", shape)
    return Weight(name, (count * width,), "trunk", {"safetensors": (from_hf,), "gguf": (from_gguf,)}, layer)


def _dynamic_convolution_weights(config: Inkling2Config, sizes: Attention, part: str, layer: int) -> Iterator[Weight]:
    """Sources have these taps newest first, but for the fixed ones in a GGUF."""
    name, hf, taps = f"attn_{part}_conv", f"attn.{part}_sconv", config.taps
    scale, shape = (2 * taps + 1) ** -0.5, (sizes.kv_heads * taps, config.width)
    fixed = taps_weight(config, name, sizes.key_width, hf, layer, scale)
    by_age = Origin(
        f"{MODEL}.layers.{layer}.{hf}.static_w",
        (taps, sizes.key_width),
        change=lambda rows: with_input_added(rows[::-1].T, scale),
    )
    yield fixed.found_at("safetensors", by_age)
    own = Origin(
        f"{hf}.weight_proj", shape, change=lambda rows: rows.reshape(sizes.kv_heads, taps, -1)[:, ::-1] * scale
    )
    yield layer_weight(f"{name}_proj", shape, "trunk", layer, own, gguf=own._replace(tensor=f"{name}_proj.weight"))


def from_hf(fields: Fields, sharpening_start: int = 128000) -> Inkling2Config:
    for key in "use_value_norm_no_gamma", "attn_res_normalize_values":
        require(fields, key, (True,))
    for key in "n_shared_experts", "dense_mlp_idx", "use_global_scale":
        require(fields, key, (0,))
    require(fields, "scoring_func", ("sigmoid",))
    fields = fields.with_defaults(
        intermediate_size=fields.get("moe_intermediate_size"),
        sliding_window_size=1024,
        model_max_length=1 << 20,
        log_scaling_n_floor=sharpening_start,
    )
    return Inkling2Config.from_hf(
        fields,
        group_layers=fields.count("n_layers_per_attn_res_block", 6),
        longest_head=fields.number("qk_l2_clip_threshold", 512**0.5),
        longest_relative=fields.number("rel_l2_clip_threshold", 8.0),
        gate_cap=fields.number("mlp_gate_softcap", 4.0),
        up_cap=fields.number("mlp_up_softcap", 25.0),
        logit_cap=fields.number("final_logit_softcapping", 30.0),
    )


def from_gguf(header: GgufHeader) -> Inkling2Config:
    fields = header.fields.overridden({"rope.dimension_count": None})  # It is 0.
    of_sliding, of_full = (window_pattern.of_kind(fields, is_sliding) for is_sliding in (True, False))
    window = fields.count("attention.sliding_window")
    sliding = Attention(
        heads=of_sliding.uniform_count("attention.head_count"),
        kv_heads=of_sliding.uniform_count("attention.head_count_kv"),
        head_width=fields.count("attention.key_length_swa", fields.get("attention.key_length"), most=MAX_HEAD_WIDTH),
        biased_ages=window,
        window=window,
    )
    config = Inkling2Config.from_gguf(
        replace(header, fields=of_full),
        padded_vocabulary=fields.count("vocab_size"),
        sliding=sliding,
        sliding_layers=window_pattern.sliding_layers(fields),
        biased_ages=fields.count("attention.relative_extent"),
        relative_width=fields.count("attention.relative_length", most=MAX_HEAD_WIDTH),
        taps=fields.count("shortconv.l_cache", most=MAX_TAPS),
        sharpening_start=fields.count("attention.log_scale_floor"),
        sharpening_rate=fields.number("attention.log_scale_alpha"),
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.count("expert_used_count"),
        router=Router(scale=fields.number("expert_weights_scale", 1.0), is_sigmoid=True),
        group_layers=fields.count("attn_res.block_size"),
        longest_head=fields.number("attention.qk_clip"),
        longest_relative=fields.number("attention.relative_clip"),
        gate_cap=fields.number("activation.situ_beta"),
        up_cap=fields.number("activation.situ_linear_beta"),
        logit_cap=fields.number("final_logit_softcapping"),
    )
    hidden = fields.count("expert_feed_forward_length")
    return replace(config, vocabulary=fields.count("vocab_size_unpadded"), hidden_width=hidden, rope=Rope(()))


def loop_from_hf(fields: Fields) -> Inkling2Config:
    own = fields.section("loop_config")
    loop = Loop(
        start=own.count("core_start", fields.get("loop_layer_index_start", 6)),
        end=own.count("core_end", fields.get("loop_layer_index_end", 18)),
        passes=own.count("num_passes", fields.get("loop_num_passes", 3)),
        gate_rank=own.count("gate_rank", fields.get("loop_gate_rank", 64)),
    )
    return _looped(from_hf(fields, sharpening_start=8192), loop)


def loop_from_gguf(header: GgufHeader) -> Inkling2Config:
    loop = Loop(*(header.fields.count(f"loop.{key}") for key in ("start", "end", "count", "gate_rank")))
    return _looped(from_gguf(header), loop)


def _looped(config: Inkling2Config, loop: Loop) -> Inkling2Config:
    is_aligned = not (loop.start % config.group_layers or loop.end % config.group_layers)
    if not (is_aligned and loop.start < loop.end <= config.layers and loop.passes > 1):
        raise ModelError(
            f"The model runs layers {loop.start} to {loop.end - 1} of its {config.layers} in {loop.passes} passes. "
            f"A loop needs whole groups of {config.group_layers} layers, and two passes or more."
        )
    if (count := config.layers + (loop.passes - 1) * (loop.end - loop.start)) > MAX_LAYERS:
        raise ModelError(f"With its loop, the model runs {count} layers; the limit is {MAX_LAYERS}.")
    return replace(config, layers=count, loop=loop)


INKLING2 = Family(
    model_type="inkling2",
    gguf_architecture="inkling2",
    config_class=Inkling2Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=workload,
    embed=embed,
    before_experts=before_experts,
    finish_layer=finish_layer,
    before_head=before_head,
    head=head,
    route=route,
    hidden=lambda stream: stream.hidden,
    with_hidden=lambda stream, hidden: stream._replace(hidden=hidden),
)
INKLING2_LOOP = replace(
    INKLING2,
    model_type="inkling2_loop",
    gguf_architecture="inkling2_loop",
    config_from_hf=transformer.text_model(loop_from_hf),
    config_from_gguf=loop_from_gguf,
)
FAMILIES = INKLING2, INKLING2_LOOP
