"""DeBERTa-v3, which transformers files as v2: BERT's layers, but attention also weighs the distance between tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch, Count, Relative
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders import parts
from colibri_jax.models.encoders.families import bert
from colibri_jax.models.encoders.family import EncoderFamily
from colibri_jax.models.encoders.parts import Module, layer_norm
from colibri_jax.models.encoders.tasks import Activation, task_from_hf
from colibri_jax.models.family import LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.weights import Weight

BODY = Module(("", "deberta."))
MAX_CONTEXT = 16_384  # It has no absolute positions, and so no limit of its own.
MAX_SPAN = 4096


@dataclass(frozen=True, kw_only=True)
class DebertaConfig(bert.BertConfig):
    span: int  # The buckets of distances in each direction.
    longest_distance: int  # The far half of the buckets widen logarithmically up to this. 0 if each holds one distance.
    pooler_activation: Activation = "gelu"


class Carry(NamedTuple):
    hidden: Activations
    distances: Activations  # The normed embedding of each bucket that a step of this size can reach.


def buckets_of(config: DebertaConfig, token_count: int) -> NDArray[np.int32]:
    """For each distance from `1 - token_count` to `token_count - 1`. It rounds in float32, as transformers does."""
    distances, near = np.arange(1 - token_count, token_count), config.span // 2
    if config.longest_distance:
        logs = np.log(np.maximum(abs(distances), near).astype(np.float32) / near)
        far = near + np.ceil(logs / np.log(np.float32((config.longest_distance - 1) / near)) * (near - 1))
        distances = np.where(abs(distances) <= near, distances, np.sign(distances) * far)
    return np.clip(distances + config.span, 0, 2 * config.span - 1).astype(np.int32)


def first_carry(ops: Ops, config: DebertaConfig, params: Params, words: Activations, batch: Batch) -> Carry:
    buckets = buckets_of(config, len(words))
    reached = jnp.arange(buckets[0], buckets[-1] + 1, dtype=np.int32)
    distances = parts.rows_at(ops, params, "relative_embd", reached, jnp.zeros((len(reached), config.width)))
    return Carry(
        layer_norm(ops, config, params, "token_embd_norm", words),
        layer_norm(ops, config, params, "relative_embd_norm", distances),
    )


def before_experts(
    ops: Ops, config: DebertaConfig, spec: LayerSpec, params: Params, carry: Carry, state: StateArrays, batch: Batch
) -> LayerOutput:
    """The buckets become queries and keys by the same matrices as the tokens do."""
    x, distances = carry
    queries, keys, values = project(ops, params, x, batch, "attn_q", "attn_k", "attn_v")
    all_rows, buckets = batch._replace(real_tokens=jnp.int32(len(distances))), buckets_of(config, len(x))
    bucket_keys, bucket_queries = project(ops, params, distances, all_rows, "attn_k", "attn_q")
    relative = Relative(bucket_keys, bucket_queries, jnp.asarray(buckets - buckets[0]))
    attended = parts.attend(ops, config, queries, keys, values, batch, relative=relative)
    return LayerOutput(Carry(bert.after_attention(ops, config, params, x, attended, batch), distances), state)


def last_states(ops: Ops, config: DebertaConfig, params: Params, carry: Carry, batch: Batch) -> Activations:
    return carry.hidden


def pooled_head(ops: Ops, config: DebertaConfig, params: Params, pooled: Activations, count: Count) -> Activations:
    return bert.pooled_head(ops, config, params, pooled, count, config.pooler_activation)


def workload(config: DebertaConfig) -> Workload:
    """For each bucket, a layer holds its embedding as it came and as it goes on, a packed copy, a key and a query."""
    buckets = 2 * config.span
    tokens = parts.workload(config, hidden_copies=2)
    return replace(tokens, relative_buckets=buckets, fixed_floats=5 * buckets * config.width)


def weights(config: DebertaConfig) -> Iterator[Weight]:
    yield from body_weights(config, BODY)
    if not config.reranker:
        yield from parts.embedder_weights(config)
        return
    yield from Module().linear("pooler", (config.width, config.width), "pooler.dense")
    yield from Module().score("classifier", config.width)


def body_weights(config: DebertaConfig, body: Module) -> Iterator[Weight]:
    width = config.width
    yield body.embedding(config, "embeddings.word_embeddings")
    yield from body.norm("token_embd_norm", width, "embeddings.LayerNorm")
    yield body.rows("relative_embd", (2 * config.span, width), "encoder.rel_embeddings")
    yield from body.norm("relative_embd_norm", width, "encoder.LayerNorm")
    for layer in range(config.layers):
        module = body.within(f"encoder.layer.{layer}.", layer)
        for name, hf in ("attn_q", "query_proj"), ("attn_k", "key_proj"), ("attn_v", "value_proj"):
            yield from module.linear(name, (width, width), f"attention.self.{hf}")
        yield from bert.weights_after_attention(config, module)


def body_from_hf(fields: Fields) -> dict[str, Any]:
    """The fields of a `DebertaConfig`, but for those of its task."""
    sizes, positions = parts.sizes_from_hf(fields), fields.count("max_position_embeddings", 512)
    _require_v3(fields, sizes)
    longest, span = (
        _count_if_set(fields, "max_relative_positions") or positions,
        _count_if_set(fields, "position_buckets"),
    )
    if (span or longest) > MAX_SPAN or (span and not 1 <= span // 2 < longest - 1):
        raise ModelError(
            f"{fields.where}: {span or longest} buckets for distances of up to {longest} are not supported. There must "
            f"be from 2 to {MAX_SPAN}, and fewer than twice the distances."
        )
    return sizes | {
        "attention_scale": (3 * sizes["head_width"]) ** -0.5,  # A score is the sum of three products.
        "max_context": max(positions, MAX_CONTEXT),
        "norm_epsilon": fields.number("layer_norm_eps", 1e-7),
        "activation": parts.activation_in(fields, "hidden_act"),
        "span": span or longest,
        "longest_distance": longest if span else 0,
    }


def from_hf(fields: Fields) -> DebertaConfig:
    body, positions = body_from_hf(fields), fields.count("max_position_embeddings", 512)
    pooler_activation = parts.activation_in(fields, "pooler_hidden_act")
    config = DebertaConfig(**body, **task_from_hf(fields, body["width"]), pooler_activation=pooler_activation)
    return replace(config, usual_length=min(config.usual_length or positions, positions))


def _require_v3(fields: Fields, sizes: dict[str, Any]) -> None:
    """The defaults are transformers', which describe a model without relative positions."""
    fields = fields.with_defaults(
        relative_attention=False, share_att_key=False, position_biased_input=True, norm_rel_ebd="none", pos_att_type=[]
    )
    supported = {
        "relative_attention": (True,),
        "share_att_key": (True,),
        "position_biased_input": (False,),
        "norm_rel_ebd": ("layer_norm",),
        "pos_att_type": ("p2c|c2p", "c2p|p2c", ["p2c", "c2p"], ["c2p", "p2c"]),
        "type_vocab_size": (0,),
        "conv_kernel_size": (0,),
        "embedding_size": (sizes["width"],),
        "attention_head_size": (sizes["head_width"],),
    }
    for key, values in supported.items():
        require(fields, key, values)


def _count_if_set(fields: Fields, key: str) -> int:
    """transformers writes -1 for none."""
    return 0 if fields.get(key) == -1 else fields.optional_count(key)


def _from_gguf(header: GgufHeader) -> NoReturn:
    raise ModelError(f"{header.fields.where}: DeBERTa is not supported as a GGUF. Use the model's safetensors.")


DEBERTA = EncoderFamily(
    model_type="deberta-v2",
    gguf_architecture="",
    config_class=DebertaConfig,
    config_from_hf=from_hf,
    config_from_gguf=_from_gguf,
    weights=weights,
    # Pretraining leaves its two heads, and absolute positions that only those read.
    spare_tensors=(
        r"(cls\.predictions|lm_predictions|mask_predictions)\..*"
        r"|(deberta\.)?embeddings\.(position_embeddings\._?weight|word_embeddings\._weight)"
    ),
    layers=lambda config: [parts.STATELESS] * config.layers,
    workload=workload,
    first_carry=first_carry,
    before_experts=before_experts,
    last_states=last_states,
    pooled_head=pooled_head,
    hidden=lambda carry: carry.hidden,
    with_hidden=lambda carry, hidden: carry._replace(hidden=hidden),
)
FAMILIES = (DEBERTA,)
