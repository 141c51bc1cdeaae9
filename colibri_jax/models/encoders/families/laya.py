"""Laya, a decision model: ModernBERT, a few plain transformer layers, and a scorer for each option's marker.

The layers of that *head* are the last of the stack. A token's mark is the type of its question.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders import parts
from colibri_jax.models.encoders.families import modernbert
from colibri_jax.models.encoders.families.modernbert import ModernBertConfig
from colibri_jax.models.encoders.family import EncoderFamily
from colibri_jax.models.encoders.parts import STATELESS, Module, activate, layer_norm, linear
from colibri_jax.models.encoders.tasks import side_file
from colibri_jax.models.family import LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.weights import Weight

QUESTION_TYPES = ("choice", "score", "noul")  # In the order of their embedding's rows.
HEAD = replace(STATELESS, kind="head")
MAX_HEAD_LAYERS = 64

# A temperature is for questions with at most so many options. Then come its names in the JSON and in a GGUF.
_OPTION_BUCKETS = ((2, "2", "2"), (5, "3-5", "3_5"), (10, "6-10", "6_10"), (math.inf, "11+", "11"))
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 0.5, 5.0  # The `laya` package keeps them within these.
_USUAL_LENGTH, _USUAL_QUESTION_TOKENS = 512, 192
_LENGTHS_BY_QUESTION_TOKENS = {192: 512, 256: 1024}  # Of the published checkpoints. A GGUF has only the key.
_GGUF_TEMPLATE = "tokenizer.chat_template.systemone"


@dataclass(frozen=True, kw_only=True)
class LayaConfig(ModernBertConfig):
    decider: str = "laya"
    head_layers: int  # They count among `layers`.
    question_tokens: int  # What a question and its options are cut to.
    temperatures: tuple[tuple[float, ...], ...]  # By the type of a question, and the bucket of its number of options.

    @property
    def body_layers(self) -> int:
        return self.layers - self.head_layers

    @property
    def of_head(self) -> "LayaConfig":
        """With the sizes of the head's layers, which follow from the width alone."""
        heads = max(self.width // 64, 1)
        head_width = self.width // heads
        sizes: dict[str, Any] = {"heads": heads, "kv_heads": heads, "head_width": head_width}
        return replace(self, **sizes, attention_scale=head_width**-0.5, hidden_width=4 * self.width, norm_epsilon=1e-5)

    def temperature(self, question_type: str, option_count: int) -> float:
        bucket = next(index for index, (most, _, _) in enumerate(_OPTION_BUCKETS) if option_count <= most)
        return self.temperatures[QUESTION_TYPES.index(question_type)][bucket]


def before_experts(
    ops: Ops, config: LayaConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    if spec != HEAD:
        return modernbert.before_experts(ops, config, spec, params, x, state, batch)
    x, head = _leave_body(ops, config, params, x, batch), config.of_head
    normed = layer_norm(ops, head, params, "attn_norm", x)
    queries, keys, values = project(ops, params, normed, batch, "attn_q", "attn_k", "attn_v")
    attended = parts.attend(ops, head, queries, keys, values, batch)
    x = ops.add_scaled(x, project(ops, params, attended, batch, "attn_output")[0], 1.0)
    normed = layer_norm(ops, head, params, "ffn_norm", x)
    hidden = activate(ops, "relu", project(ops, params, normed, batch, "ffn_up")[0])
    return LayerOutput(ops.add_scaled(x, project(ops, params, hidden, batch, "ffn_down")[0], 1.0), state)


def _leave_body(ops: Ops, config: LayaConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    """The body's last norm, and the question's type. Whatever follows the body has their weights; elsewhere, `x`."""
    if "token_types" not in params:
        return x
    assert batch.marks is not None
    types = parts.rows_at(ops, params, "token_types", batch.marks[:, 0], x)
    return ops.add_scaled(layer_norm(ops, config, params, "output_norm", x), types, 1.0)


def pooled_head(ops: Ops, config: LayaConfig, params: Params, markers: Activations, count: Count) -> Activations:
    normed = layer_norm(ops, config.of_head, params, "scorer_norm", markers)
    return linear(ops, params, "score", activate(ops, "gelu", linear(ops, params, "scorer", normed, count)), count)


def layers(config: LayaConfig) -> list[LayerSpec]:
    return modernbert.layers(config)[: config.body_layers] + [HEAD] * config.head_layers


def workload(config: LayaConfig) -> Workload:
    body, head = parts.workload(config, hidden_copies=3), parts.workload(config.of_head, hidden_copies=2)
    return replace(
        body,
        layer_floats=max(body.layer_floats, head.layer_floats + 2 * config.width),
        widest_input=max(body.widest_input, head.widest_input),
        heads=max(body.heads, head.heads),
    )


def weights(config: LayaConfig) -> Iterator[Weight]:
    top, width, after_body = Module(), config.width, config.body_layers if config.head_layers else None
    for weight in modernbert.body_weights(config, Module(("encoder.",)), config.body_layers):
        yield weight._replace(layer=after_body) if weight.name.startswith("output_norm") else weight
    yield top.rows("token_types", (len(QUESTION_TYPES), width), "type_emb")._replace(layer=after_body)
    for index in range(config.head_layers):
        module = top.within(f"head.layers.{index}.", config.body_layers + index)
        yield from module.norm("attn_norm", width, "norm1")
        attending = dict.fromkeys(("attn_q", "attn_k", "attn_v"), width)
        yield from module.fused(attending, width, "self_attn.in_proj_", "attn_qkv", bias=True)
        yield from module.linear("attn_output", (width, width), "self_attn.out_proj")
        yield from module.norm("ffn_norm", width, "norm2")
        yield from module.linear("ffn_up", (4 * width, width), "linear1")
        yield from module.linear("ffn_down", (width, 4 * width), "linear2")
    yield from top.norm("scorer_norm", width, "scorer.0", gguf="cls.norm")
    yield from top.linear("scorer", (width, width), "scorer.1", gguf="cls")
    yield from top.score("scorer.3", width)


def from_hf(fields: Fields) -> LayaConfig:
    require(fields, "model_type", ("modernbert",))
    own = side_file(fields, "rl_agent_config.json").with_defaults(head_layers=2, temperature=[1.0] * 3)
    require(own, "option_layout", ("sequential",))
    by_type, by_options = own.items("temperature", object), own.section("temperature_by_options")
    if len(by_type) != len(QUESTION_TYPES):
        raise ModelError(f"{own.where}: temperature has {len(by_type)} values; it needs one each for {QUESTION_TYPES}.")
    return _config(
        modernbert.body_from_hf(fields),
        own.where,
        [
            [by_options.get(f"{kind}:{bucket}", usual) for _, bucket, _ in _OPTION_BUCKETS]
            for kind, usual in zip(QUESTION_TYPES, by_type, strict=True)
        ],
        head_layers=own.optional_count("head_layers", most=MAX_HEAD_LAYERS),
        question_tokens=own.count("head_max_len", _USUAL_QUESTION_TOKENS),
        usual_length=own.count("max_len", _USUAL_LENGTH),
    )


def from_gguf(header: GgufHeader) -> LayaConfig:
    """Its counts of layers and its list of their widths take in the head's."""
    fields = header.fields
    require(fields, "decision.type", ("laya",))
    if "level {{ o.key }}: " not in str(fields.get(_GGUF_TEMPLATE)):  # Julia has the same layers and type.
        raise ModelError(f"{fields.where} words its options in another way than Laya does, which is not supported.")
    head_layers = fields.optional_count("decision.block_count", most=MAX_HEAD_LAYERS)
    body_layers, widths = fields.count("block_count") - head_layers, fields.get("feed_forward_length")
    body_widths = widths[:body_layers] if isinstance(widths, list) else widths
    question_tokens = fields.count("decision.max_head_tokens", _USUAL_QUESTION_TOKENS)
    keys = [f"decision.temperature.{kind}" for kind in QUESTION_TYPES]
    return _config(
        modernbert.body_from_gguf(header.overridden({"block_count": body_layers, "feed_forward_length": body_widths})),
        fields.where,
        [[fields.get(f"{key}.{bucket}", fields.get(key, 1.0)) for _, _, bucket in _OPTION_BUCKETS] for key in keys],
        head_layers=head_layers,
        question_tokens=question_tokens,
        usual_length=_LENGTHS_BY_QUESTION_TOKENS.get(question_tokens, 4 * question_tokens),
    )


def _config(body: dict[str, Any], where: str, temperatures: list[list[Any]], **own: Any) -> LayaConfig:
    if body["width"] % max(body["width"] // 64, 1):
        raise ModelError(f"{where}: a width of {body['width']} does not divide among the heads of Laya's last layers.")
    clamped = tuple(tuple(_temperature(value, where) for value in by_bucket) for by_bucket in temperatures)
    return LayaConfig(**body | {"layers": body["layers"] + own["head_layers"]}, temperatures=clamped, **own)


def _temperature(value: Any, where: str) -> float:
    if type(value) not in (int, float) or not -math.inf < value < math.inf:
        raise ModelError(f"{where}: a temperature is {value!r:.60}; each must be a finite number.")
    return float(min(max(value, _LEAST_TEMPERATURE), _MOST_TEMPERATURE))


LAYA = EncoderFamily(
    model_type="laya",
    gguf_architecture="laya",
    config_class=LayaConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r"temperature|act_head\..*",  # The config has the one. The other says whether to ask a person.
    layers=layers,
    workload=workload,
    first_carry=modernbert.first_carry,
    before_experts=before_experts,
    last_states=_leave_body,
    pooled_head=pooled_head,
)
FAMILIES = (LAYA,)
