"""BERT, and RoBERTa with its kin, which count positions from after their padding token. GGUF files all as BERT."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders import parts
from colibri_jax.models.encoders.family import EncoderConfig, EncoderFamily
from colibri_jax.models.encoders.parts import Module, activate, layer_norm, linear
from colibri_jax.models.encoders.tasks import Activation, Reranker, embedder_from_gguf, require_one_score, task_from_hf
from colibri_jax.models.family import LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.weights import Weight

BODY = Module(("", "bert.", "roberta."))


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    activation: Activation = "gelu"
    token_types: int = 2
    first_position: int = 0  # The rows of the source's position embedding that come before a text's first.


def first_carry(ops: Ops, config: BertConfig, params: Params, words: Activations, batch: Batch) -> Activations:
    assert batch.marks is not None
    types = parts.rows_at(ops, params, "token_types", jnp.minimum(batch.marks[:, 0], config.token_types - 1), words)
    positions = parts.rows_at(ops, params, "position_embd", batch.positions, words)
    return layer_norm(ops, config, params, "token_embd_norm", ops.add_scaled(words, types, 1.0), positions)


def before_experts(
    ops: Ops, config: BertConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    queries, keys, values = project(ops, params, x, batch, "attn_q", "attn_k", "attn_v")
    attended = parts.attend(ops, config, queries, keys, values, batch)
    return LayerOutput(after_attention(ops, config, params, x, attended, batch), state)


def after_attention(
    ops: Ops, config: BertConfig, params: Params, x: Activations, attended: Activations, batch: Batch
) -> Activations:
    x = layer_norm(ops, config, params, "attn_output_norm", project(ops, params, attended, batch, "attn_output")[0], x)
    hidden = activate(ops, config.activation, project(ops, params, x, batch, "ffn_up")[0])
    return layer_norm(ops, config, params, "layer_output_norm", project(ops, params, hidden, batch, "ffn_down")[0], x)


def pooled_head(
    ops: Ops,
    config: BertConfig,
    params: Params,
    pooled: Activations,
    count: Count,
    pooler_activation: Activation = "tanh",
) -> Activations:
    if not config.reranker:
        return parts.embedder_head(ops, config, params, pooled, count)
    hidden = activate(ops, pooler_activation, linear(ops, params, "pooler", pooled, count))
    return activate(ops, config.reranker.activation, linear(ops, params, "score", hidden, count))


def weights(config: BertConfig) -> Iterator[Weight]:
    yield from _embedding_weights(config)
    for layer in range(config.layers):
        module, square = BODY.within(f"encoder.layer.{layer}.", layer), (config.width, config.width)
        for name, hf in ("attn_q", "query"), ("attn_k", "key"), ("attn_v", "value"):
            yield from module.linear(name, square, f"attention.self.{hf}")
        yield from weights_after_attention(config, module)
    yield from _reranker_weights(config) if config.reranker else parts.embedder_weights(config)


def weights_after_attention(config: BertConfig, module: Module) -> Iterator[Weight]:
    width, hidden = config.width, config.hidden_width
    yield from module.linear("attn_output", (width, width), "attention.output.dense")
    yield from module.norm("attn_output_norm", width, "attention.output.LayerNorm")
    yield from module.linear("ffn_up", (hidden, width), "intermediate.dense")
    yield from module.linear("ffn_down", (width, hidden), "output.dense")
    yield from module.norm("layer_output_norm", width, "output.LayerNorm")


def _embedding_weights(config: BertConfig) -> Iterator[Weight]:
    module, width = BODY.within("embeddings."), config.width
    yield module.embedding(config, "word_embeddings")
    yield module.rows("token_types", (config.token_types, width), "token_type_embeddings")
    positions = module.rows("position_embd", (config.first_position + config.max_context, width), "position_embeddings")
    origins = (origin._replace(first_row=config.first_position) for origin in positions.origins["safetensors"])
    yield positions._replace(shape=(config.max_context, width)).found_at("safetensors", *origins)
    yield from module.norm("token_embd_norm", width, "LayerNorm")


def _reranker_weights(config: BertConfig) -> Iterator[Weight]:
    """BERT's first matrix is its pooler. RoBERTa's is in its classifier, and any pooler beside that goes unused."""
    is_roberta, square = config.first_position > 0, (config.width, config.width)
    yield from BODY.linear("pooler", square, "classifier.dense" if is_roberta else "pooler.dense", gguf="cls")
    yield from Module().score("classifier.out_proj" if is_roberta else "classifier", config.width)


def from_hf(fields: Fields, first_position: int = 0) -> BertConfig:
    require(fields, "position_embedding_type", ("absolute",))
    require(fields, "is_decoder", (False,))
    require(fields, "add_cross_attention", (False,))
    sizes, positions = parts.sizes_from_hf(fields), fields.count("max_position_embeddings", 512)
    if positions <= first_position:
        raise ModelError(
            f"{fields.where}: max_position_embeddings is {positions}, which leaves no position for a text."
        )
    return BertConfig(
        max_context=positions - first_position,
        first_position=first_position,
        norm_epsilon=fields.number("layer_norm_eps", 1e-12),
        activation=parts.activation_in(fields, "hidden_act"),
        token_types=fields.count("type_vocab_size", 2),
        **sizes,
        **task_from_hf(fields, sizes["width"]),
    )


def roberta_from_hf(fields: Fields) -> BertConfig:
    return from_hf(fields, first_position=fields.with_defaults(pad_token_id=1).optional_count("pad_token_id") + 1)


def from_gguf(header: GgufHeader) -> BertConfig:
    fields = header.fields
    config = BertConfig(
        activation=parts.activation_in(fields, "hidden_activation"),
        token_types=parts.rows_in(header, "token_types.weight"),
        **parts.sizes_from_gguf(header),
    )
    config = replace(config, max_context=parts.rows_in(header, "position_embd.weight"))
    if "cls.output.weight" not in header.shapes:
        return replace(config, embedder=embedder_from_gguf(fields))
    require_one_score(parts.rows_in(header, "cls.output.weight"), fields.where)
    if "cls.weight" not in header.shapes:
        raise ModelError(
            f"{fields.where} is a reranker whose pooler was left out when it was converted, so its scores would be "
            "wrong. Use the model's safetensors."
        )
    return replace(config, reranker=Reranker())


BERT = EncoderFamily(
    model_type="bert",
    gguf_architecture="bert",
    config_class=BertConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r"((bert|roberta)\.)?(embeddings\.position_ids|pooler\..*)|(cls\.(predictions|seq_relationship)|lm_head)\..*",
    layers=lambda config: [parts.STATELESS] * config.layers,
    workload=lambda config: parts.workload(config, hidden_copies=2),
    first_carry=first_carry,
    before_experts=before_experts,
    pooled_head=pooled_head,
)
ROBERTA = replace(
    BERT, model_type="xlm-roberta", other_model_types=("roberta", "camembert"), config_from_hf=roberta_from_hf
)
FAMILIES = (BERT, ROBERTA)
