"""Gemma 4: Gemma's layer with heads of two widths, and by size a shared KV, experts, or an embedding for each layer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import Value, gelu_tanh
from colibri_jax.kernels.operands import Activations, Batch, Count, Heads, Matrix, Routing
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.family import (
    MAX_EXPERTS,
    ExpertSpec,
    Family,
    LayerEnd,
    LayerOutput,
    LayerSpec,
    Ngrams,
    Params,
    Routed,
    StateArrays,
    TokenIds,
)
from colibri_jax.models.feed_forward import Names, part_shape, stacked
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.kin import gemma
from colibri_jax.models.kin.gemma import FULL, FULL_THETA, GEGLU, SLIDING, SLIDING_THETA, GemmaConfig
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import norm_weight, project, projection_weights
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.rope import Rope, rope_from_gguf, rope_from_hf
from colibri_jax.models.state import State, kv_state
from colibri_jax.models.transformer import MAX_HEAD_WIDTH, TransformerConfig
from colibri_jax.models.weights import Origin, Weight, whole

TABLE = "per_layer_token_embd"
PER_LAYER_MATRICES = ("per_layer_model_proj", "inp_gate", "proj")
UNIFIED = "gemma4_unified"  # The same text model, with other defaults.

USUAL_ROPES = {
    SLIDING: {"rope_theta": SLIDING_THETA},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": FULL_THETA},
}
# Checkpoints keep weights for keys and values even in the layers that borrow theirs.
SPARE_TENSORS = r".*\.(k_proj|v_proj|k_norm|attn_k|attn_v|attn_k_norm)\.weight|(model\.)?vision_embedder\..*"


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    """`kv_heads` and `head_width` are those of the full layers."""

    sliding_kv_heads: int = 1
    sliding_head_width: int = 0
    keys_are_values: bool = False  # In the full layers, before their norms and the rotation.
    borrowing_layers: int = 0  # So many of the last have no keys and values of their own.
    dense_width: int = 0  # Inside the network that each layer has, with or without experts,
    borrower_dense_width: int = 0  # and inside that of a layer that borrows.
    per_layer_width: int = 0  # Of the embedding that a token has for each layer.

    @property
    def network_width(self) -> int:
        return max(self.dense_width, self.borrower_dense_width)

    @property
    def widest_hidden(self) -> int:
        return max(self.hidden_width, self.network_width, self.per_layer_width)

    def heads_of(self, kind: object) -> "Gemma4Config":
        """With the `kv_heads` and `head_width` of this kind of layer."""
        if kind == SLIDING:
            return replace(self, kv_heads=self.sliding_kv_heads, head_width=self.sliding_head_width)
        return self

    def lender_of(self, layer: int) -> int | None:
        """The last layer of the same kind that has keys and values, if this one has none."""
        owners = range(self.layers - self.borrowing_layers)
        if layer in owners:
            return None
        for owner in reversed(owners):
            if self.kind_of(owner) == self.kind_of(layer):
                return owner
        raise ModelError(f"The model's layer {layer} shares its keys and values, but no layer of its kind has any.")


class PerLayer(NamedTuple):
    """What the layers make their own embeddings from."""

    embedding: Activations  # The usual one.
    rows: Float[Array, "tokens layers width"]  # Of the table, rolled so that the next layer's comes first.


class Carry(NamedTuple):
    hidden: Activations
    per_layer: PerLayer | None = None
    dense: Activations | None = None  # The dense network's output, while it waits for the experts'.


def pick_rows(config: Gemma4Config, ngrams: Ngrams) -> Mapping[str, NDArray[np.int64]]:
    return {TABLE: ngrams} if config.per_layer_width else {}


def embed(ops: Ops, config: Gemma4Config, params: Params, x: Activations, tokens: TokenIds) -> Carry:
    if not config.per_layer_width:
        return Carry(x)
    unscaled = ops.map(lambda value: value / config.embedding_scale, x)
    return Carry(x, PerLayer(unscaled, params[TABLE].reshape(len(x), config.layers, -1)))


def before_experts(
    ops: Ops, config: Gemma4Config, spec: LayerSpec, params: Params, carry: Carry, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(carry.hidden, params["attn_norm"], config.norm_epsilon)
    attended, kv = _attend(ops, config.heads_of(spec.kind), spec, params, normed, kv, batch)
    carry = carry._replace(hidden=gemma.add_normed(ops, config, carry.hidden, attended, params["post_attention_norm"]))
    dense = gemma.network(ops, config, params, carry.hidden, batch)
    if not spec.experts:
        return LayerOutput(_end_layer(ops, config, params, carry, dense, batch), kv)
    dense = ops.rms_norm(dense, params["post_ffw_norm_1"], config.norm_epsilon)
    return LayerOutput(carry._replace(dense=dense), kv, route(ops, config, params, carry, batch))


def route(ops: Ops, config: Gemma4Config, params: Params, carry: Carry, batch: Batch) -> Routed:
    normed = ops.rms_norm(carry.hidden, params["router_norm"], config.norm_epsilon)
    (scores,) = project(ops, params, normed, batch, "router")
    picks, shares = ops.route(scores, config.top_k, batch.real_tokens)
    shares = ops.map(lambda share, scale: share * scale, shares, params["expert_scales"][jnp.maximum(picks, 0)])
    return Routed(ops.rms_norm(carry.hidden, params["pre_ffw_norm_2"], config.norm_epsilon), Routing(picks, shares))


def finish_layer(ops: Ops, config: Gemma4Config, end: LayerEnd, batch: Batch) -> tuple[Carry, StateArrays]:
    dense = end.carry.dense
    mixed = ops.combine(jnp.zeros_like(dense), end.outputs, end.routed.routing.weights, 1.0)
    both = gemma.add_normed(ops, config, dense, mixed, end.params["post_ffw_norm_2"])
    return _end_layer(ops, config, end.params, end.carry, both, batch), end.state


def head(ops: Ops, config: Gemma4Config, params: Params, carry: Carry, rows: Matrix, count: Count) -> Array:
    return gemma.head(ops, config, params, carry.hidden, rows, count)


def _attend(
    ops: Ops, config: Gemma4Config, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    width, epsilon = config.head_width, config.norm_epsilon
    rotation, heads = gemma.rotated_for(spec.kind, batch).rotation, Heads(width, width)
    names = [name for name in ("attn_q", "attn_k", "attn_v") if name in params]
    queries, *own = project(ops, params, x, batch, *names)
    queries = ops.rms_norm(queries, params["attn_q_norm"], epsilon)
    keys = values = None
    if spec.lender is None:
        keys = ops.rms_norm(own[0], params["attn_k_norm"], epsilon)
        values = ops.rms_norm(own[-1], None, epsilon, width)  # Without a matrix for values, these are the keys.
        queries, keys = ops.rotate(queries, keys, rotation, False, heads)
    else:
        queries, _ = ops.rotate(queries, queries[:, :width], rotation, False, heads)
    if spec.kind == FULL:  # Only in the sliding layers do the tokens of a picture see each other.
        batch = batch._replace(last_seen=None)
    attended, kv = ops.attend(queries, keys, values, kv, batch, config.attention_scale, config.window_of(spec.kind))
    return project(ops, params, attended, batch, "attn_output")[0], kv


def _end_layer(ops: Ops, config: Gemma4Config, params: Params, carry: Carry, y: Activations, batch: Batch) -> Carry:
    """Add the second half's output `y`, and then any embedding of the layer's own, and scale the whole."""
    x, per_layer = carry.hidden, carry.per_layer
    y = ops.rms_norm(y, params["post_ffw_norm"], config.norm_epsilon)
    if per_layer:
        x = ops.add_scaled(x, y, 1.0)
        y = _own_embedding(ops, config, params, x, per_layer, batch)
        per_layer = per_layer._replace(rows=jnp.roll(per_layer.rows, -1, axis=1))
    return Carry(ops.map(lambda x, y, scale: (x + y) * scale, x, y, params["layer_output_scale"]), per_layer)


def _own_embedding(
    ops: Ops, config: Gemma4Config, params: Params, x: Activations, per_layer: PerLayer, batch: Batch
) -> Activations:
    def gated(gate: Value, projected: Value, row: Value) -> Value:
        return gelu_tanh(gate) * (projected + row * config.per_layer_width**0.5) * 0.5**0.5

    (projected,) = project(ops, params, per_layer.embedding, batch, "per_layer_model_proj")
    projected = ops.rms_norm(projected, params["per_layer_proj_norm"], config.norm_epsilon)
    hidden = ops.map(gated, *project(ops, params, x, batch, "inp_gate"), projected, per_layer.rows[:, 0])
    return ops.rms_norm(project(ops, params, hidden, batch, "proj")[0], params["post_norm"], config.norm_epsilon)


def layers(config: Gemma4Config) -> list[LayerSpec]:
    late_matrices = PER_LAYER_MATRICES if config.per_layer_width else ()
    experts = ExpertSpec(GEGLU, late_matrices=late_matrices) if config.experts else None

    def spec(layer: int) -> LayerSpec:
        kind, lender = config.kind_of(layer), config.lender_of(layer)
        own = config.heads_of(kind)
        state = kv_state(own.kv_heads, own.head_width, config.window_of(kind)) if lender is None else State()
        return LayerSpec(state, experts, kind, lender)

    return list(map(spec, range(config.layers)))


def workload(config: Gemma4Config) -> Workload:
    full, sliding = (attention.workload(config.heads_of(kind)) for kind in (FULL, SLIDING))
    usual, key_width = transformer.workload(config, full, sliding), max(full.key_width, sliding.key_width)
    per_layer = config.width + config.layers * config.per_layer_width if config.per_layer_width else 0
    return replace(
        usual,
        width=(2 if config.experts else 1) * config.width + per_layer,
        layer_floats=usual.layer_floats + 3 * config.width + key_width + per_layer + 4 * config.per_layer_width,
        key_width=key_width,
    )


def weights(config: Gemma4Config) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    if config.per_layer_width:
        shape = config.vocabulary, config.layers * config.per_layer_width
        yield whole(TABLE, shape, "table", "model.embed_tokens_per_layer.weight", f"{TABLE}.weight")
    for layer in range(config.layers):
        dense_width = config.dense_width if config.lender_of(layer) is None else config.borrower_dense_width
        yield from gemma.norm_weights(config, layer)
        yield whole("layer_output_scale", (1,), "trunk", "layer_scalar", "layer_output_scale.weight", layer)
        yield from _attention_weights(config, layer)
        yield from feed_forward.network_weights(config, layer, dense_width)
        if config.per_layer_width:
            yield from _per_layer_weights(config, layer)
        if config.experts:
            yield from _mixture_weights(config, layer)


def _attention_weights(config: Gemma4Config, layer: int) -> Iterator[Weight]:
    kind = config.kind_of(layer)
    lacking: tuple[str, ...] = ("attn_v",) if config.keys_are_values and kind == FULL else ()
    if config.lender_of(layer) is not None:
        lacking = ("attn_k", "attn_v")
    return (weight for weight in attention.weights(config.heads_of(kind), layer) if not weight.name.startswith(lacking))


def _per_layer_weights(config: Gemma4Config, layer: int) -> Iterator[Weight]:
    """Sources have one projection of the embedding for all layers. Each layer takes its own rows, and the norm."""
    own, width = config.per_layer_width, config.width
    shape, first_row = (config.layers * own, width), layer * own
    hf = Origin("model.per_layer_model_projection.weight", shape, first_row)
    gguf = Origin("per_layer_model_proj.weight", shape, first_row)
    yield Weight("per_layer_model_proj", (own, width), "dense", {"safetensors": (hf,), "gguf": (gguf,)}, layer)
    yield norm_weight("per_layer_proj_norm", own, "model.per_layer_projection_norm")._replace(layer=layer)
    yield from projection_weights("inp_gate", (own, width), "per_layer_input_gate", layer)
    yield from projection_weights("proj", (width, own), "per_layer_projection", layer)
    yield norm_weight("post_norm", width, "post_per_layer_input_norm", layer)


def _mixture_weights(config: Gemma4Config, layer: int) -> Iterator[Weight]:
    hf, gguf, width, experts = f"model.layers.{layer}.router", f"blk.{layer}.ffn", (config.width,), (config.experts,)

    def trunk(name: str, in_hf: Origin, *in_gguf: Origin) -> Weight:
        return Weight(name, in_hf.shape, "trunk", {"safetensors": (in_hf,), "gguf": in_gguf}, layer)

    def over_root_width(scales: NDArray[np.float32]) -> NDArray[np.float32]:
        return scales * np.float32(config.width**-0.5)

    yield trunk(
        "router_norm",
        Origin(f"{hf}.scale", width, change=over_root_width),
        Origin(f"{gguf}_gate_inp.scale", width, change=over_root_width),
    )
    yield trunk(
        "expert_scales",
        Origin(f"{hf}.per_expert_scale", experts),
        Origin(f"{gguf}_down_exps.scale", experts),
        Origin(f"{gguf}_gate_inp.per_expert_scale", experts),  # In Ollama's files.
    )
    yield norm_weight("pre_ffw_norm_2", config.width, "pre_feedforward_layernorm_2", layer)
    yield norm_weight("post_ffw_norm_1", config.width, "post_feedforward_layernorm_1", layer)
    yield norm_weight("post_ffw_norm_2", config.width, "post_feedforward_layernorm_2", layer)
    names = Names("router.proj", _expert_origins)
    yield from feed_forward.router_weights(config, layer, names)
    yield from feed_forward.expert_weights(config, layer, names)


def _expert_origins(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    prefix = f"model.layers.{layer}.experts"
    single = Origin(f"{prefix}.{expert}.{part}_proj.weight", part_shape(config, config.hidden_width, part))
    return stacked(f"{prefix}.gate_up_proj", f"{prefix}.down_proj", config, expert, part), single


def from_hf(fields: Fields) -> Gemma4Config:
    if str(fields.get("model_type")).startswith(UNIFIED):
        fields = fields.with_defaults(
            hidden_size_per_layer_input=0, sliding_window=1024, max_position_embeddings=262144
        )
    fields = fields.with_defaults(
        vocab_size=262144,
        num_hidden_layers=30,
        vocab_size_per_layer_input=262144,
        hidden_size_per_layer_input=256,
        rope_parameters=USUAL_ROPES,
    )
    config = Gemma4Config.from_hf(gemma.usual_hf_fields(fields))
    usual = gemma.all_but_every(gemma.FULL_PERIOD, config.layers)
    sliding_layers = layers_of_kind(
        fields, "layer_types", SLIDING, (FULL,), config.layers - 1, usual
    )  # Never the last.
    full_kv_heads, full_head_width = _full_heads(fields, config)
    if per_layer_width := fields.optional_count("hidden_size_per_layer_input"):
        require(fields, "vocab_size_per_layer_input", (config.vocabulary,))
    config = replace(
        gemma.completed(config, fields),
        attention_scale=1.0,
        kv_heads=full_kv_heads,
        head_width=full_head_width,
        rope=_rope_from_hf(fields, FULL, full_head_width, config.max_context),
        sliding_layers=sliding_layers,
        window=fields.count("sliding_window", 512),
        sliding_kv_heads=config.kv_heads,
        sliding_head_width=config.head_width,
        sliding_rope=_rope_from_hf(fields, SLIDING, config.head_width, config.max_context),
        keys_are_values=bool(fields.get("attention_k_eq_v")),
        borrowing_layers=fields.optional_count("num_kv_shared_layers", config.layers - 1),
        dense_width=config.hidden_width,
        borrower_dense_width=config.hidden_width * (2 if fields.get("use_double_wide_mlp") else 1),
        per_layer_width=per_layer_width,
    )
    if not fields.get("enable_moe_block"):
        return config
    return replace(
        config,
        experts=fields.count("num_experts", most=MAX_EXPERTS),
        top_k=fields.count("top_k_experts"),
        hidden_width=fields.count("moe_intermediate_size", fields.get("expert_intermediate_size")),
    )


def _full_heads(fields: Fields, sliding: Gemma4Config) -> tuple[int, int]:
    """The key-value heads of a full layer, and their width. Newer configs list what differs layer by layer."""
    if fields.get("per_layer_config") is None:
        kv_heads = fields.count("num_global_key_value_heads", sliding.kv_heads)
        width = fields.count("global_head_dim", 512, MAX_HEAD_WIDTH)
        return kv_heads if fields.get("attention_k_eq_v") else sliding.kv_heads, width
    by_layer = fields.section("per_layer_config")
    for own in map(by_layer.section, by_layer.values):
        if others := own.values.keys() - {"num_key_value_heads", "head_dim"}:
            raise ModelError(f"{own.where}: {min(others):.60} cannot differ from layer to layer; only the heads can.")
    last = by_layer.section(str(sliding.layers - 1))
    width = last.count("head_dim", sliding.head_width, MAX_HEAD_WIDTH)
    return last.count("num_key_value_heads", sliding.kv_heads), width


def _rope_from_hf(fields: Fields, kind: str, head_width: int, max_context: int) -> Rope:
    """A proportional one has the frequencies of a whole head, of which only the first share turn."""
    parameters = fields.section("rope_parameters").section(kind)
    require(parameters, "rope_type", ("default", "proportional"))
    theta = parameters.number("rope_theta", SLIDING_THETA if kind == SLIDING else FULL_THETA)
    rope = rope_from_hf(Fields({"rope_theta": theta}, parameters.where), head_width, max_context)
    if parameters.get("rope_type") != "proportional":
        return rope
    turning, factor = parameters.number("partial_rotary_factor", 1) * head_width // 2, parameters.number("factor", 1)
    return Rope(tuple(each / factor if pair < turning else 0.0 for pair, each in enumerate(rope.frequencies)))


def from_gguf(header: GgufHeader) -> Gemma4Config:
    feed_forward.require_softmax_router(header.fields)
    fields = header.fields.with_defaults(**{"rope.freq_base": FULL_THETA})
    first, last = _of_layer(fields, 0), _of_layer(fields, -1)  # A sliding layer and a full one.
    config = Gemma4Config.from_gguf(replace(header, fields=last))
    sliding_layers = gemma.sliding_layers_from_gguf(fields, config.layers)
    first_full = min({*range(config.layers)} - {*sliding_layers}, default=0)
    sliding_width = fields.count("attention.key_length_swa", most=MAX_HEAD_WIDTH)
    sliding = {
        "rope.freq_base": fields.get("rope.freq_base_swa", SLIDING_THETA),
        "rope.dimension_count": fields.get("rope.dimension_count_swa"),
    }
    without_factors = replace(header, fields=Fields(sliding, fields.where), shapes={})
    config = replace(
        gemma.completed(config, fields),
        attention_scale=1.0,
        sliding_layers=sliding_layers,
        window=fields.count("attention.sliding_window"),
        sliding_kv_heads=first.count("attention.head_count_kv"),
        sliding_head_width=sliding_width,
        sliding_rope=rope_from_gguf(without_factors, sliding_width, config.max_context),
        keys_are_values=not {f"blk.{first_full}.attn_{part}.weight" for part in ("v", "qkv")} & header.shapes.keys(),
        borrowing_layers=fields.optional_count("attention.shared_kv_layers", config.layers - 1),
        dense_width=first.count("feed_forward_length"),
        borrower_dense_width=config.hidden_width,
        per_layer_width=fields.optional_count("embedding_length_per_layer_input"),
    )
    if not fields.get("expert_count"):
        return config
    return replace(
        config,
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.count("expert_used_count"),
        hidden_width=last.count("expert_feed_forward_length"),
    )


def _of_layer(fields: Fields, layer: int) -> Fields:
    """GGUF has a list for a number that differs from layer to layer."""
    own = {key: value[layer] for key, value in fields.values.items() if isinstance(value, list) and value}
    return fields.overridden(own)


GEMMA4 = Family(
    model_type="gemma4",
    gguf_architecture="gemma4",
    other_model_types=(UNIFIED,),
    config_class=Gemma4Config,
    config_from_hf=gemma.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=SPARE_TENSORS,
    layers=layers,
    workload=workload,
    pick_rows=pick_rows,
    embed=embed,
    before_experts=before_experts,
    finish_layer=finish_layer,
    head=head,
    route=route,
    hidden=lambda carry: carry.hidden,
    with_hidden=lambda carry, hidden: carry._replace(hidden=hidden),
)
FAMILIES = (GEMMA4,)
