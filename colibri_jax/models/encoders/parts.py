"""What encoders share: norms with a bias, attention within a text, and the layers that follow pooling."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import Function, gelu, gelu_tanh, maximum, sigmoid, silu, tanh
from colibri_jax.kernels.operands import Activations, Batch, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.encoders.tasks import Activation
from colibri_jax.models.family import MAX_LAYERS, LayerSpec, Params
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import fused_origins
from colibri_jax.models.state import State
from colibri_jax.models.transformer import MAX_HEAD_WIDTH
from colibri_jax.models.weights import Origin, Role, Weight

ACTIVATIONS: dict[Activation, Function] = {
    "identity": lambda x: x,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: maximum(x, 0.0),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
}
_SPELLINGS: dict[str, Activation] = {  # Those of transformers.
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
STATELESS = LayerSpec(State())


@dataclass(frozen=True)
class Module:
    """Makes the weights of one part of a model. Its tensors may have any of the `prefixes` in safetensors."""

    prefixes: tuple[str, ...] = ("",)
    layer: int | None = None

    def within(self, path: str, layer: int | None = None) -> "Module":
        return Module(tuple(prefix + path for prefix in self.prefixes), layer)

    def weight(self, name: str, shape: tuple[int, ...], role: Role, *hf: str, gguf: str) -> Weight:
        origins = tuple(Origin(prefix + tensor, shape) for tensor in hf for prefix in self.prefixes)
        gguf = gguf if self.layer is None else f"blk.{self.layer}.{gguf}"
        return Weight(name, shape, role, {"safetensors": origins, "gguf": (Origin(gguf, shape),)}, self.layer)

    def norm(self, name: str, width: int, hf: str, bias: bool = True, gguf: str = "") -> Iterator[Weight]:
        """Old checkpoints say gamma and beta."""
        yield self.weight(name, (width,), "trunk", f"{hf}.weight", f"{hf}.gamma", gguf=f"{gguf or name}.weight")
        if bias:
            yield self.weight(
                f"{name}_bias", (width,), "trunk", f"{hf}.bias", f"{hf}.beta", gguf=f"{gguf or name}.bias"
            )

    def linear(self, name: str, shape: tuple[int, int], hf: str, bias: bool = True, gguf: str = "") -> Iterator[Weight]:
        """A layer's matrix is in a block, and any other in the trunk."""
        role: Role = "trunk" if self.layer is None else "dense"
        yield self.weight(name, shape, role, f"{hf}.weight", gguf=f"{gguf or name}.weight")
        if bias:
            yield self.weight(f"{name}_bias", shape[:1], "trunk", f"{hf}.bias", gguf=f"{gguf or name}.bias")

    def fused(self, rows: Mapping[str, int], columns: int, hf: str, gguf: str, bias: bool) -> Iterator[Weight]:
        """Matrices that lie one above another in one tensor. `hf` is followed by `weight` or `bias`."""
        for name, origin in fused_origins("", rows, columns).items():
            part = origin.tensor.removeprefix(".")
            if part == "weight":
                whole = self.weight(name, origin.shape, "dense", hf + part, gguf=f"{gguf}.{part}")
                yield _part_of(whole, (rows[name], columns), first_row=origin.first_row)
            elif bias:
                whole = self.weight(name, origin.shape, "trunk", hf + part, gguf=f"{gguf}.{part}")
                yield _part_of(whole, (rows[name.removesuffix("_bias")],), change=origin.change)

    def embedding(self, config: EncoderConfig, hf: str) -> Weight:
        shape = config.vocabulary, config.width
        return self.weight("embedding", shape, "embedding", f"{hf}.weight", gguf="token_embd.weight")

    def rows(self, name: str, shape: tuple[int, int], hf: str, gguf: str = "") -> Weight:
        """A trunk matrix. If it has one row, a GGUF may keep it as a vector."""
        weight = self.weight(name, shape, "trunk", f"{hf}.weight", gguf=f"{gguf or name}.weight")
        return weight.also_at("gguf", weight.origins["gguf"][0]._replace(shape=shape[1:])) if shape[0] == 1 else weight

    def score(self, hf: str, width: int) -> Iterator[Weight]:
        """The last layer of a classifier with one output."""
        yield self.rows("score", (1, width), hf, gguf="cls.output")
        yield self.weight("score_bias", (1,), "trunk", f"{hf}.bias", gguf="cls.output.bias")


def _part_of(whole: Weight, shape: tuple[int, ...], **where: Any) -> Weight:
    origins = {kind: tuple(origin._replace(**where) for origin in own) for kind, own in whole.origins.items()}
    return whole._replace(shape=shape, origins=origins)


def activation_in(fields: Fields, key: str) -> Activation:
    require(fields, key, tuple(_SPELLINGS))
    return _SPELLINGS[fields.get(key, "gelu")]


def sizes_from_hf(fields: Fields) -> dict[str, Any]:
    """The fields of an `EncoderConfig` that BERT's kin spell alike."""
    return _sizes(
        fields,
        fields.count("hidden_size"),
        fields.count("num_attention_heads"),
        vocabulary=fields.count("vocab_size"),
        layers=fields.count("num_hidden_layers", most=MAX_LAYERS),
        hidden_width=fields.count("intermediate_size"),
    )


def sizes_from_gguf(header: GgufHeader) -> dict[str, Any]:
    fields = header.fields
    require(fields, "attention.causal", (False,))
    return _sizes(
        fields,
        fields.count("embedding_length"),
        fields.uniform_count("attention.head_count"),
        vocabulary=rows_in(header, "token_embd.weight"),
        layers=fields.count("block_count", most=MAX_LAYERS),
        hidden_width=fields.uniform_count("feed_forward_length"),
        max_context=fields.count("context_length"),
        norm_epsilon=fields.number("attention.layer_norm_epsilon"),
    )


def rows_in(header: GgufHeader, tensor: str) -> int:
    """A matrix of one row may be kept as a vector."""
    shape = header.shapes.get(tensor)
    return Fields({tensor: shape and (1, *shape)[-2]}, header.fields.where).count(tensor)


def workload(config: EncoderConfig, hidden_copies: int) -> Workload:
    """For a layer that holds so many arrays as wide as its feed-forward network's inside."""
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    attending, feeding = 3 * queries + 4 * keys + 2 * config.head_width, hidden_copies * config.hidden_width
    dense_widths = [
        width for each in (config.embedder.dense if config.embedder else ()) for width in (each.inputs, each.outputs)
    ]
    pooled = 3 * max([len(config.pooling) * config.width, *dense_widths])
    return Workload(
        width=config.width,
        layer_floats=3 * config.width + max(attending, feeding, pooled),
        widest_input=max(config.width, queries, config.hidden_width, *dense_widths),
        heads=config.heads,
        attention_products=2 * queries,
        key_width=keys,
        attends_within=True,
    )


def layer_norm(
    ops: Ops, config: EncoderConfig, params: Params, name: str, x: Activations, residual: Activations | None = None
) -> Activations:
    return ops.layer_norm(x, params[name], params.get(f"{name}_bias"), config.norm_epsilon, residual)


def linear(ops: Ops, params: Params, name: str, x: Activations, count: Count) -> Activations:
    """For rows that are not a step's tokens."""
    return ops.linear(x, [params[name]], count, biases=[params.get(f"{name}_bias")])[0]


def activate(ops: Ops, activation: Activation, x: Activations) -> Activations:
    return x if activation == "identity" else ops.map(ACTIVATIONS[activation], x)


def rows_at(ops: Ops, params: Params, name: str, indices: Array, like: Activations) -> Activations:
    """The rows of a trunk matrix, for indices that all lie within it."""
    return ops.embed(like, params[name][0], indices, 1.0)


def attend(
    ops: Ops,
    config: EncoderConfig,
    queries: Activations,
    keys: Activations,
    values: Activations,
    batch: Batch,
    **options: Any,
) -> Activations:
    """Each token to those of its own text. The options are those of `Ops.attend_within`."""
    assert batch.bounds is not None
    scale = config.attention_scale
    return ops.attend_within(
        queries, keys, values, batch.bounds, batch.real_tokens, config.head_width, scale, **options
    )


def embedder_weights(config: EncoderConfig) -> Iterator[Weight]:
    for index, dense in enumerate(config.embedder.dense if config.embedder else ()):
        shape = dense.outputs, dense.inputs
        yield from Module().linear(f"dense_{index}", shape, f"{dense.folder}/linear", dense.has_bias)


def embedder_head(ops: Ops, config: EncoderConfig, params: Params, pooled: Activations, count: Count) -> Activations:
    assert config.embedder
    for index, dense in enumerate(config.embedder.dense):
        pooled = activate(ops, dense.activation, linear(ops, params, f"dense_{index}", pooled, count))
    return pooled


def _sizes(fields: Fields, width: int, heads: int, **others: Any) -> dict[str, Any]:
    head_width, left_over = divmod(width, heads)
    if left_over or head_width > MAX_HEAD_WIDTH:
        raise ModelError(f"{fields.where}: a width of {width} does not make {heads} heads of at most {MAX_HEAD_WIDTH}.")
    shapes = {"width": width, "heads": heads, "kv_heads": heads, "head_width": head_width}
    return shapes | {"attention_scale": head_width**-0.5} | others
