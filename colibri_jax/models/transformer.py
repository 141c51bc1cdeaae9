"""What decoder-only transformers with one residual stream share: most of a config, and all around their layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import PLAIN_ROUTER, Activations, Count, Matrix, Router
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models.family import MAX_LAYERS, ModelConfig, Params, Routed
from colibri_jax.models.header import Fields, GgufHeader, keys_asked, require
from colibri_jax.models.projections import norm_weight
from colibri_jax.models.reading.variants import CONFIG_KEYS, refuse_ignored
from colibri_jax.models.rope import rope_from_gguf, rope_from_hf, rope_parameters
from colibri_jax.models.weights import Weight, whole

MAX_HEAD_WIDTH = 1024


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(ModelConfig):
    """The fields that both kinds of source spell alike for every such model."""

    heads: int
    kv_heads: int
    head_width: int
    hidden_width: int  # Inside the feed-forward network, or inside one expert.
    norm_epsilon: float
    attention_scale: float
    attention_bias: bool = False
    qkv_bias: bool = False  # Without one on the attention's output, which `attention_bias` has too.
    qk_norm: str | None = None  # Over each "head", or the "whole" of a token's queries and of its keys.
    mlp_bias: bool = False
    router: Router = PLAIN_ROUTER

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"The model's {self.heads} heads cannot share {self.kv_heads} key-value heads evenly.")
        if self.head_width % 2:
            raise ModelError(f"The model's heads are {self.head_width} wide; rotary embeddings need an even width.")
        super().__post_init__()
        group_size, left_over = divmod(self.experts, self.router.groups)
        is_grouped = self.router.kept_groups < self.router.groups
        if is_grouped and (left_over or group_size < 2 or group_size * self.router.kept_groups < self.top_k):
            raise ModelError(
                f"The model's {self.experts} experts do not make {self.router.groups} groups to pick from."
            )

    def is_routed(self, layer: int) -> bool:
        return bool(self.experts)

    @property
    def network_width(self) -> int:
        """Inside the widest feed-forward network that is not a routed expert."""
        return 0 if self.experts else self.hidden_width

    @property
    def widest_hidden(self) -> int:
        return self.hidden_width

    @classmethod
    def from_hf(cls, fields: Fields, **own_fields: Any) -> Self:
        require(fields, "hidden_act", ("silu",))
        width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        head_width = fields.count("head_dim", width // heads, most=MAX_HEAD_WIDTH)
        max_context = fields.count("max_position_embeddings", 2048)
        return cls(
            vocabulary=fields.count("vocab_size"),
            width=width,
            layers=fields.count("num_hidden_layers", most=MAX_LAYERS),
            heads=heads,
            kv_heads=fields.count("num_key_value_heads", heads),
            head_width=head_width,
            hidden_width=fields.count("intermediate_size"),
            max_context=max_context,
            norm_epsilon=fields.number("rms_norm_eps", 1e-6),
            rope=rope_from_hf(fields, head_width, max_context),
            attention_scale=head_width**-0.5,
            tied_embedding=bool(fields.get("tie_word_embeddings")),
            attention_bias=bool(fields.get("attention_bias")),
            mlp_bias=bool(fields.get("mlp_bias")),
            spare_layers=fields.optional_count("num_nextn_predict_layers", MAX_LAYERS),
            **own_fields,
        )

    @classmethod
    def from_gguf(cls, header: GgufHeader, interleaved: bool = False, **own_fields: Any) -> Self:
        fields, shapes = header.fields, header.shapes
        width, heads = fields.count("embedding_length"), fields.uniform_count("attention.head_count")
        head_width = fields.count("attention.key_length", width // heads, most=MAX_HEAD_WIDTH)
        require(fields, "attention.value_length", (head_width,))
        max_context = fields.count("context_length")
        has_bias = "blk.0.attn_output.bias" in shapes
        return cls(
            vocabulary=fields.count("vocab_size", shapes.get("token_embd.weight", (None,))[0]),
            width=width,
            layers=gguf_layer_count(fields),
            heads=heads,
            kv_heads=fields.uniform_count("attention.head_count_kv", heads),
            head_width=head_width,
            hidden_width=fields.uniform_count("feed_forward_length", gguf_expert_width(header)),
            max_context=max_context,
            norm_epsilon=fields.number("attention.layer_norm_rms_epsilon"),
            rope=replace(rope_from_gguf(header, head_width, max_context), interleaved=interleaved),
            attention_scale=head_width**-0.5,
            tied_embedding="output.weight" not in shapes,
            attention_bias=has_bias,
            qkv_bias=("blk.0.attn_q.bias" in shapes or "blk.0.attn_qkv.bias" in shapes) and not has_bias,
            qk_norm="head" if "blk.0.attn_q_norm.weight" in shapes else None,
            spare_layers=fields.optional_count("nextn_predict_layers", MAX_LAYERS),
            mlp_bias="blk.0.ffn_up.bias" in shapes,
            **own_fields,
        )


C = TypeVar("C", bound=TransformerConfig)


def gguf_layer_count(fields: Fields) -> int:
    """Without those that predict further tokens."""
    spare_layers = fields.optional_count("nextn_predict_layers", MAX_LAYERS)
    return max(fields.count("block_count", most=MAX_LAYERS) - spare_layers, 1)


def gguf_expert_width(header: GgufHeader) -> int | None:
    """Inside one expert. Ollama's files leave it to the tensors."""
    widths = (shape[-1] for name, shape in header.shapes.items() if name.endswith(".ffn_down_exps.weight"))
    in_tensors, key = next(widths, None), "expert_feed_forward_length"
    return header.fields.uniform_count(key, in_tensors) if header.fields.get(key) else in_tensors


def text_model(from_hf: Callable[[Fields], C]) -> Callable[[Fields], C]:
    """`from_hf`, made to take the config.json of a multimodal model too, and to refuse keys that it would ignore."""

    def checked(fields: Fields) -> C:
        with keys_asked() as asked:
            config = from_hf(fields)
        for section in fields, rope_parameters(fields):
            refuse_ignored(section, asked, CONFIG_KEYS)
        return config

    def text_config(fields: Fields) -> C:
        if fields.get("text_config") is None:
            return checked(fields)
        text = fields.section("text_config")
        tied = {"tie_word_embeddings": fields.get("tie_word_embeddings") or text.get("tie_word_embeddings")}
        return replace(checked(text.overridden(tied)), is_multimodal=True)

    return text_config


def outer_weights(config: ModelConfig) -> Iterator[Weight]:
    """The weights before the first layer and after the last. A tied embedding is the output matrix."""
    shape = (config.vocabulary, config.width)
    embedding = ("model.embed_tokens.weight", "token_embd.weight")
    if config.tied_embedding:
        yield whole("output", shape, "output", *embedding)
    else:
        yield whole("embedding", shape, "embedding", *embedding)
        yield whole("output", shape, "output", "lm_head.weight", "output.weight")
    yield norm_weight("output_norm", config.width, "model.norm")


def add_experts(ops: Ops, config: ModelConfig, x: Activations, routed: Routed, outputs: ExpertOutputs) -> Activations:
    """The usual `after_experts`: their weighted sum joins the residual stream."""
    return ops.combine(x, outputs, routed.routing.weights, 1.0)


def head(ops: Ops, config: TransformerConfig, params: Params, x: Activations, rows: Matrix, count: Count) -> Array:
    normed = ops.rms_norm(x, params["output_norm"], config.norm_epsilon)
    return ops.linear(normed, [rows], count)[0]


def workload(config: TransformerConfig, *mixers: Workload) -> Workload:
    """Of whole layers, from that of their mixers of tokens. The first mixer is the one that attends."""
    widest_part = max(3 * config.network_width, *(mixer.layer_floats for mixer in mixers))
    routing = 2 * config.experts + 16 * config.top_k
    return replace(
        mixers[0],
        has_experts=bool(config.experts),
        picked_hidden=config.top_k * config.hidden_width,
        layer_floats=3 * config.width + widest_part + routing,
        widest_input=max(config.widest_hidden, *(mixer.widest_input for mixer in mixers)),
    )
