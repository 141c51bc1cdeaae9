"""Cloudflare's Clef: a dense Qwen3.5 or Qwen3.6 reads a state and its questions, and `clef_head.py` answers them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward
from colibri_jax.models.encoders import parts
from colibri_jax.models.encoders.families import clef_head
from colibri_jax.models.encoders.families.clef_head import Evidence, JointHead, Schema
from colibri_jax.models.encoders.family import EncoderConfig, EncoderFamily
from colibri_jax.models.encoders.tasks import side_file
from colibri_jax.models.families.qwen3_next import QWEN3_5, Qwen3NextConfig
from colibri_jax.models.family import MAX_LAYERS, LayerOutput, LayerSpec, Ngrams, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention, delta
from colibri_jax.models.projections import project
from colibri_jax.models.weights import Weight

USUAL_LENGTH = 16_384
HEAD_CONFIG = "joint_head_config.json"


@dataclass(frozen=True, kw_only=True)
class ClefConfig(EncoderConfig, Qwen3NextConfig):
    """Its `layers` are those of the body, and then those of the head."""

    head: JointHead

    @property
    def body_layers(self) -> int:
        return self.layers - len(self.head.kinds)


class ClefCarry(NamedTuple):
    states: Activations  # The head reads the body's last, and leaves them as they are.
    schema: Schema
    words: Activations  # For each option, the mean of its tokens' rows of the output matrix.
    evidence: Evidence | None = None
    logits: Activations | None = None


def pick_rows(config: ClefConfig, ngrams: Ngrams) -> dict[str, NDArray[np.int64]]:
    return {"output": ngrams}


def first_carry(ops: Ops, config: ClefConfig, params: Params, x: Activations, batch: Batch) -> ClefCarry:
    schema = clef_head.schema_of(batch)
    return ClefCarry(x, schema, clef_head.means(ops, params["output"][:, 0], schema.options))


def before_experts(
    ops: Ops, config: ClefConfig, spec: LayerSpec, params: Params, carry: ClefCarry, state: StateArrays, batch: Batch
) -> LayerOutput:
    if spec.kind not in ("attention", "delta"):
        return LayerOutput(_head_layer(ops, config, spec, params, carry, batch), state)
    mix, x = _attend if spec.kind == "attention" else _recur, carry.states
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    x = ops.add_scaled(x, mix(ops, config, params, normed, batch), 1.0)
    x = ops.add_scaled(x, feed_forward.dense(ops, config, params, x, batch), 1.0)
    return LayerOutput(carry._replace(states=x), state)


def _head_layer(
    ops: Ops, config: ClefConfig, spec: LayerSpec, params: Params, carry: ClefCarry, batch: Batch
) -> ClefCarry:
    head, schema = config.head, carry.schema
    if spec.kind == "gathering":
        normed = ops.rms_norm(carry.states, params["output_norm"], config.norm_epsilon)
        return carry._replace(evidence=clef_head.gather(ops, head, params, normed, carry.words, schema, batch))
    assert carry.evidence
    if spec.kind == "scoring":
        return carry._replace(logits=clef_head.score(ops, head, params, carry.evidence, schema))
    layer = clef_head.route if spec.kind == "routing" else clef_head.join
    return carry._replace(evidence=layer(ops, head, params, carry.evidence, schema, batch))


def _attend(ops: Ops, config: ClefConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    gated_queries, keys, values = project(ops, params, x, batch, "attn_q", "attn_k", "attn_v")
    queries, gates = attention.split_gates(config, gated_queries)
    queries, keys = attention.normed_and_turned(ops, config, params, queries, keys, batch)
    attended = parts.attend(ops, config, queries, keys, values, batch, ahead=0)
    return project(ops, params, ops.gate(attended, gates), batch, "attn_output")[0]


def _recur(ops: Ops, config: ClefConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    """The texts use one state in turn: the kernels clear it at each position 0."""
    state = tuple(jnp.zeros((1, *shape), jnp.float32) for shape in delta.state(config).recurrent)
    in_turn = batch._replace(sequences=jnp.zeros_like(batch.positions), saves=jnp.full_like(batch.positions, -1))
    return delta.mix(ops, config, params, x, state, in_turn)[0]


def last_states(ops: Ops, config: ClefConfig, params: Params, carry: ClefCarry, batch: Batch) -> Activations:
    assert carry.logits is not None
    return carry.logits


def layers(config: ClefConfig) -> list[LayerSpec]:
    body = ["delta" if layer in config.delta.layers else "attention" for layer in range(config.body_layers)]
    return [replace(parts.STATELESS, kind=kind) for kind in (*body, *config.head.kinds)]


def workload(config: ClefConfig) -> Workload:
    """Each layer writes a whole new carry."""
    body, head = QWEN3_5.workload(config), clef_head.workload(config.head, config.width)
    return replace(
        body,
        width=body.width + head.width,
        layer_floats=head.width + max(body.layer_floats, body.width + head.layer_floats),
        fixed_floats=delta.state(config).recurrent_bytes // 4,
        widest_input=max(body.widest_input, head.widest_input),
        heads=max(body.heads, head.heads),
        key_width=max(body.key_width, head.key_width),
        attends_within=True,
    )


def weights(config: ClefConfig) -> Iterator[Weight]:
    """No logits are computed, so the output matrix is a table. If it is tied, the store has the embedding twice."""
    for weight in QWEN3_5.weights(replace(config, layers=config.body_layers)):
        if weight.role == "output":
            if config.tied_embedding:
                yield weight._replace(name="embedding", role="embedding")
            yield weight._replace(role="table")
        else:
            yield weight._replace(layer=config.body_layers) if weight.name == "output_norm" else weight
    yield from clef_head.weights(config.head, config.width, config.body_layers)


def from_hf(fields: Fields) -> ClefConfig:
    require(fields, "model_type", ("qwen3_5", "qwen3_5_text"))
    body, own = QWEN3_5.config_from_hf(fields), side_file(fields, HEAD_CONFIG)
    require(own, "hidden_size", (body.width,))
    head = JointHead(
        width=own.count("width"),
        hidden_width=own.count("feedforward"),
        heads=own.count("heads"),
        routing_layers=own.optional_count("routing_layers", MAX_LAYERS),
        joint_layers=own.count("layers", most=MAX_LAYERS),
    )
    return _config(body, head)


def from_gguf(header: GgufHeader) -> ClefConfig:
    fields = header.fields
    require(fields, "decision.type", ("clef",))
    require(fields, "expert_count", (0,))
    for key in fields.values:
        if key.startswith(("decision.temperature.", "decision.score_bias.")):
            raise ModelError(f"{fields.where}: {key:.80} would change Clef's probabilities, and is not supported.")
    head = JointHead(
        width=parts.rows_in(header, "decision.proj_memory.weight"),
        hidden_width=parts.rows_in(header, "dec.blk.0.ffn_up.weight"),
        heads=fields.count("decision.head_count"),
        routing_layers=fields.optional_count("decision.routing_block_count", MAX_LAYERS),
        joint_layers=fields.count("decision.block_count", most=MAX_LAYERS),
        norm_epsilon=fields.number("attention.layer_norm_epsilon"),
    )
    return _config(QWEN3_5.config_from_gguf(header), head)


def _config(body: Qwen3NextConfig, head: JointHead) -> ClefConfig:
    values: dict[str, Any] = vars(body) | {"layers": body.layers + len(head.kinds)}
    return ClefConfig(**values, head=head, decider="clef", usual_length=USUAL_LENGTH)


CLEF = EncoderFamily(
    model_type="clef",
    gguf_architecture="clef",
    config_class=ClefConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=workload,
    pick_rows=pick_rows,
    first_carry=first_carry,
    before_experts=before_experts,
    last_states=last_states,
    pooled_head=lambda ops, config, params, logits, count: logits,
    hidden=lambda carry: carry.states,
    with_hidden=lambda carry, states: carry._replace(states=states),
)
FAMILIES = (CLEF,)
