"""What a token's rows of an n-gram table add to the residual streams: a gated value, and a convolution of that."""

from collections.abc import Iterator

from jaxtyping import Array

from colibri_jax.kernels.formulas import Value, if_negative, maximum, sigmoid, sqrt
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.ngrams.ngram_hashing import GGUF_TABLE, HashedTable, NgramHashing
from colibri_jax.models.projections import norm_weight, project, projection_weights
from colibri_jax.models.state import State, convolution_state
from colibri_jax.models.streams.gated_streams import GatedStreams, each_normed
from colibri_jax.models.streams.hyper_connections import Streams
from colibri_jax.models.weights import SHARD_NUMBER, Origin, Weight

HASH_TENSORS = r".*\.ple\.ple_embedding\.(layer_multipliers|ngram_heads_(offsets|vocab_sizes))"
LEAST_AGREEMENT = 1e-6


def weights(hashing: NgramHashing, table: HashedTable, streams: GatedStreams, width: int) -> Iterator[Weight]:
    layer, all_width, shape = table.layer, streams.count * width, (table.rows, hashing.columns)
    hf = f"model.layers.{layer}.ple"
    names = (f"{hf}.ple_embedding.ngram_embedding{shard}.weight" for shard in ("", f".shard_{SHARD_NUMBER}"))
    from_hf, from_gguf = tuple(Origin(name, shape) for name in names), (Origin(GGUF_TABLE, shape),)
    yield Weight(table.name, shape, "table", {"safetensors": from_hf, "gguf": from_gguf})
    yield from projection_weights("ple_key", (all_width, hashing.width), "ple.key_proj", layer)
    yield from projection_weights("ple_value", (width, hashing.width), "ple.value_proj", layer)
    for part in "key", "query", "conv":
        yield norm_weight(f"ple_{part}_norm", all_width, f"ple.norm_{part}", layer, f"ple_norm_{part}")
    from_hf = (Origin(f"{hf}.conv1d.weight", (all_width, 1, hashing.taps)),)
    from_gguf = (Origin(f"blk.{layer}.ple_conv1d.weight", (all_width, hashing.taps)),)
    yield Weight("ple_taps", (all_width * hashing.taps,), "trunk", {"safetensors": from_hf, "gguf": from_gguf}, layer)


def state(hashing: NgramHashing, streams: GatedStreams, width: int) -> State:
    return convolution_state(streams.count * width, hashing.taps, dilation=hashing.tokens)


def add(
    ops: Ops,
    hashing: NgramHashing,
    epsilon: float,
    params: Params,
    x: Streams,
    rows: Activations,
    past: Array,
    batch: Batch,
) -> tuple[Streams, Array]:
    def gate_of(product: Value) -> Value:
        """By the agreement's square root, with its sign."""
        agreement = product * x.shape[2] ** -0.5
        root = sqrt(maximum(abs(agreement), LEAST_AGREEMENT))
        return sigmoid(if_negative(agreement, -root, if_negative(-agreement, root, 0.0)))

    keys, values = project(ops, params, rows, batch, "ple_key", "ple_value")
    keys = each_normed(ops, keys.reshape(x.shape), params["ple_key_norm"], epsilon)
    queries = each_normed(ops, x, params["ple_query_norm"], epsilon)
    gates = ops.map(gate_of, ops.sum(lambda key, query: key * query, keys, queries, axis=2))
    gated = ops.map(lambda gate, value: gate * value, gates[..., None], values[:, None])
    normed = each_normed(ops, gated, params["ple_conv_norm"], epsilon).reshape(len(x), -1)
    mixed, past = ops.convolve(normed, params["ple_taps"], past, batch, dilation=hashing.tokens)
    return ops.map(lambda old, value, more: old + (value + more), x, gated, mixed.reshape(x.shape)), past
