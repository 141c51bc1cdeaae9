"""ModernBERT: rotary positions, a gated network, and in most layers attention to near tokens only."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from colibri_jax.kernels.operands import Activations, Batch, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders import parts
from colibri_jax.models.encoders.family import EncoderConfig, EncoderFamily
from colibri_jax.models.encoders.parts import ACTIVATIONS, STATELESS, Module, activate, layer_norm, linear
from colibri_jax.models.encoders.tasks import (
    GGUF_POOLINGS,
    Activation,
    Reranker,
    embedder_from_gguf,
    require_one_score,
    task_from_hf,
)
from colibri_jax.models.family import LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.rope import LaggingRope, Rope, rope_from_gguf, rope_from_hf
from colibri_jax.models.weights import Weight

BODY = Module(("", "model."))
LOCAL = replace(STATELESS, kind="local")


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig):
    activation: Activation = "gelu"
    local_layers: tuple[int, ...]
    reach: int  # How far a local layer looks in each direction.
    local_rope: Rope
    norm_bias: bool = False
    classifier_activation: Activation = "gelu"
    classifier_bias: bool = False

    @property
    def other_ropes(self) -> tuple[LaggingRope, ...]:
        return (LaggingRope(self.local_rope),)


def first_carry(ops: Ops, config: ModernBertConfig, params: Params, words: Activations, batch: Batch) -> Activations:
    return layer_norm(ops, config, params, "token_embd_norm", words)


def before_experts(
    ops: Ops,
    config: ModernBertConfig,
    spec: LayerSpec,
    params: Params,
    x: Activations,
    state: StateArrays,
    batch: Batch,
) -> LayerOutput:
    normed = layer_norm(ops, config, params, "attn_norm", x) if "attn_norm" in params else x  # The first has none.
    queries, keys, values = project(ops, params, normed, batch, "attn_q", "attn_k", "attn_v")
    rotation, reach = (batch.other_rotations[0], config.reach) if spec == LOCAL else (batch.rotation, None)
    queries, keys = ops.rotate(queries, keys, rotation, False)
    attended = parts.attend(ops, config, queries, keys, values, batch, behind=reach, ahead=reach)
    x = ops.add_scaled(x, project(ops, params, attended, batch, "attn_output")[0], 1.0)
    normed, activation = layer_norm(ops, config, params, "ffn_norm", x), ACTIVATIONS[config.activation]
    hidden = ops.map(lambda gate, up: activation(gate) * up, *project(ops, params, normed, batch, "ffn_gate", "ffn_up"))
    return LayerOutput(ops.add_scaled(x, project(ops, params, hidden, batch, "ffn_down")[0], 1.0), state)


def last_states(ops: Ops, config: ModernBertConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    return layer_norm(ops, config, params, "output_norm", x)


def pooled_head(ops: Ops, config: ModernBertConfig, params: Params, pooled: Activations, count: Count) -> Activations:
    if not config.reranker:
        return parts.embedder_head(ops, config, params, pooled, count)
    hidden = activate(ops, config.classifier_activation, linear(ops, params, "pooler", pooled, count))
    score = linear(ops, params, "score", layer_norm(ops, config, params, "pooler_norm", hidden), count)
    return activate(ops, config.reranker.activation, score)


def layers(config: ModernBertConfig) -> list[LayerSpec]:
    return [LOCAL if layer in config.local_layers else STATELESS for layer in range(config.layers)]


def weights(config: ModernBertConfig) -> Iterator[Weight]:
    yield from body_weights(config, BODY, config.layers)
    if not config.reranker:
        yield from parts.embedder_weights(config)
        return
    head, width = Module(), config.width
    yield from head.linear("pooler", (width, width), "head.dense", config.classifier_bias, gguf="cls")
    yield from head.norm("pooler_norm", width, "head.norm", config.norm_bias, gguf="cls.norm")
    yield from head.score("classifier", width)


def body_weights(config: ModernBertConfig, body: Module, layer_count: int) -> Iterator[Weight]:
    width, hidden, norm_bias = config.width, config.hidden_width, config.norm_bias
    yield body.embedding(config, "embeddings.tok_embeddings")
    yield from body.norm("token_embd_norm", width, "embeddings.norm", norm_bias)
    for layer in range(layer_count):
        module = body.within(f"layers.{layer}.", layer)
        if layer:
            yield from module.norm("attn_norm", width, "attn_norm", norm_bias)
        attending = dict.fromkeys(("attn_q", "attn_k", "attn_v"), width)
        yield from module.fused(attending, width, "attn.Wqkv.", "attn_qkv", config.attention_bias)
        yield from module.linear("attn_output", (width, width), "attn.Wo", config.attention_bias)
        yield from module.norm("ffn_norm", width, "mlp_norm", norm_bias)
        yield from module.fused({"ffn_gate": hidden, "ffn_up": hidden}, width, "mlp.Wi.", "ffn_up", config.mlp_bias)
        yield from module.linear("ffn_down", (width, hidden), "mlp.Wo", config.mlp_bias)
    yield from body.norm("output_norm", width, "final_norm", norm_bias)


def body_from_hf(fields: Fields) -> dict[str, Any]:
    """The fields of a `ModernBertConfig`, but for those of its task."""
    sizes, max_context = parts.sizes_from_hf(fields), fields.count("max_position_embeddings", 8192)
    count, period = sizes["layers"], fields.count("global_attn_every_n_layers", 3)
    usual = [layer for layer in range(count) if layer % period]
    local = layers_of_kind(fields, "layer_types", "sliding_attention", ("full_attention",), count, usual)

    def rope(kind: str, old_key: str, theta: float) -> Rope:
        own = fields.section("rope_parameters").section(kind).with_defaults(rope_theta=fields.number(old_key, theta))
        parameters = {**own.values, **fields.section("rope_scaling").values}
        return rope_from_hf(Fields({"rope_parameters": parameters}, fields.where), sizes["head_width"], max_context)

    return sizes | {
        "max_context": max_context,
        "norm_epsilon": fields.number("norm_eps", 1e-5),
        "activation": parts.activation_in(fields, "hidden_activation"),
        "local_layers": tuple(sorted(local)),
        "reach": fields.count("local_attention", 128) // 2,
        "rope": rope("full_attention", "global_rope_theta", 160_000),
        "local_rope": rope("sliding_attention", "local_rope_theta", 10_000),
        **{key: bool(fields.get(key)) for key in ("attention_bias", "mlp_bias", "norm_bias")},
    }


def from_hf(fields: Fields) -> ModernBertConfig:
    body = body_from_hf(fields)
    config = ModernBertConfig(**body, **task_from_hf(fields, body["width"]))
    if not config.reranker:
        return config
    require(fields, "classifier_pooling", ("cls", "mean"))
    return replace(
        config,
        reranker=replace(config.reranker, pooling=fields.get("classifier_pooling", "cls")),
        classifier_activation=parts.activation_in(fields, "classifier_activation"),
        classifier_bias=bool(fields.get("classifier_bias")),
    )


def body_from_gguf(header: GgufHeader) -> dict[str, Any]:
    fields, sizes, pattern = header.fields, parts.sizes_from_gguf(header), "attention.sliding_window_pattern"
    if isinstance(fields.get(pattern), list):
        local = [layer for layer, is_local in enumerate(fields.items(pattern, int)) if is_local]
    else:
        local = [layer for layer in range(sizes["layers"]) if layer % fields.count(pattern, 3)]
    window = fields.optional_count("attention.sliding_window")
    local_header = header.overridden({"rope.freq_base": fields.number("rope.freq_base_swa", 10_000)})
    return sizes | {
        "activation": parts.activation_in(fields, "hidden_activation"),
        "local_layers": tuple(local if window else ()),
        "reach": window // 2,
        "rope": rope_from_gguf(header, sizes["head_width"], sizes["max_context"]),
        "local_rope": rope_from_gguf(local_header, sizes["head_width"], sizes["max_context"]),
        "attention_bias": "blk.0.attn_output.bias" in header.shapes,
        "mlp_bias": "blk.0.ffn_down.bias" in header.shapes,
        "norm_bias": "output_norm.bias" in header.shapes,
    }


def from_gguf(header: GgufHeader) -> ModernBertConfig:
    fields, config = header.fields, ModernBertConfig(**body_from_gguf(header))
    if "cls.output.weight" not in header.shapes:
        return replace(config, embedder=embedder_from_gguf(fields))
    require_one_score(parts.rows_in(header, "cls.output.weight"), fields.where)
    require(fields, "classifier.pooling_type", (1, 2))
    return replace(
        config,
        reranker=Reranker(GGUF_POOLINGS[fields.get("classifier.pooling_type", 1)]),
        classifier_activation=parts.activation_in(fields, "classifier.activation"),
        classifier_bias="cls.bias" in header.shapes,
    )


MODERNBERT = EncoderFamily(
    model_type="modernbert",
    gguf_architecture="modern-bert",
    config_class=ModernBertConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r"(decoder|head\.(dense|norm)|cls|cls\.norm)\.(weight|bias)",  # They predict masked tokens.
    layers=layers,
    workload=lambda config: parts.workload(config, hidden_copies=3),
    first_carry=first_carry,
    before_experts=before_experts,
    last_states=last_states,
    pooled_head=pooled_head,
)
FAMILIES = (MODERNBERT,)
