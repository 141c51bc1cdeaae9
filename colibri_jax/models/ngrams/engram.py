"""Engram: before some layers, the streams gain what a table holds for the n-grams that end in the token.

Each length of n-gram has several heads. A head hashes it to a row of its own part of the table, of a prime size.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import Value, if_negative, maximum, sigmoid, sqrt
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import ModelConfig, Ngrams, Params
from colibri_jax.models.header import Fields
from colibri_jax.models.mixers.compressed import flat, named
from colibri_jax.models.ngrams.hashes import primes_from, rows_by_head
from colibri_jax.models.projections import project
from colibri_jax.models.streams.hyper_connections import Streams
from colibri_jax.models.weights import Origin, Weight

MAX_TABLES, MAX_NGRAM_TOKENS, MAX_HEADS, MAX_ROW_WIDTH = 16, 8, 64, 4096
MAX_ROWS = 2**31 - 1
SEED_PER_LAYER = 10007
LEAST_MATCH = 1e-6


@dataclass(frozen=True)
class Table:
    layer: int
    multipliers: tuple[int, ...]  # For the token, for the one before it, and so on.
    sizes: tuple[int, ...]  # Of each head's part: all those for two tokens, then those for three, and so on.

    @property
    def name(self) -> str:
        return f"engram_{self.layer}"


@dataclass(frozen=True)
class Engram:
    tables: tuple[Table, ...]
    row_width: int
    pad_token: int  # It stands for those before a sequence's start.
    class_count: int
    # For each token. Those that differ only in case, accents or spacing share one. Empty until a tokenizer is read.
    classes: tuple[int, ...] = ()
    has_joint_gate: bool = False  # Whether the source has multiplied the two weights of a gate.

    @property
    def input_width(self) -> int:
        return len(self.tables[0].sizes) * self.row_width


@dataclass(frozen=True, kw_only=True)
class EngramConfig(ModelConfig):
    engram: Engram | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engram:
            _check(self, self.engram)

    @property
    def ngram_tokens(self) -> int:
        return len(self.engram.tables[0].multipliers) if self.engram else 1

    @property
    def needs_tokenizer(self) -> bool:
        return self.engram is not None and not self.engram.classes

    def with_classes(self, classes: tuple[int, ...]) -> Self:
        return replace(self, engram=self.engram and replace(self.engram, classes=classes))


def _check(config: EngramConfig, engram: Engram) -> None:
    layers = [table.layer for table in engram.tables]
    if not layers or layers != sorted(set(layers) & set(range(config.layers))):
        raise ModelError(f"The model's Engram layers, {layers!s:.60}, must ascend and be among its {config.layers}.")
    length, heads = config.ngram_tokens, len(engram.tables[0].sizes)
    for table in engram.tables:
        is_whole = length > 1 and (len(table.multipliers), len(table.sizes)) == (length, heads)
        fits = all(0 <= each < 1 << 63 for each in table.multipliers) and sum(table.sizes) <= MAX_ROWS
        if not (is_whole and fits and heads % (length - 1) == 0 and min(table.sizes, default=0) > 0):
            raise ModelError(f"The hashes of layer {table.layer}'s Engram table are incomplete or out of range.")
    if not 0 <= engram.pad_token < config.vocabulary:
        raise ModelError(f"The model's Engram padding, {engram.pad_token}, is none of its {config.vocabulary} tokens.")
    classes = engram.classes
    if classes and (len(classes), min(classes), max(classes) + 1) != (config.vocabulary, 0, engram.class_count):
        raise ModelError(
            f"The model's config calls for {config.vocabulary} tokens in {engram.class_count} Engram classes; its "
            f"tokenizer has {len(classes)} in {max(classes) + 1}. Check that both belong together."
        )


def from_hf(fields: Fields) -> Engram | None:
    if not (layers := _layers(fields, "engram_layer_ids")):
        return None
    length, class_count = (
        fields.count("engram_max_ngram_size", most=MAX_NGRAM_TOKENS),
        fields.count("engram_compressed_vocab_size"),
    )
    heads = (length - 1) * fields.count("engram_n_heads", most=MAX_HEADS)
    primes = primes_from(fields.count("engram_vocab_size"))
    tables = tuple(
        Table(layer, _multipliers(layer, length, class_count), tuple(itertools.islice(primes, heads)))
        for layer in layers
    )
    rows = [sum(table.sizes) for table in tables]
    if (stated := fields.get("engram_num_embeddings", rows)) != rows:
        raise ModelError(f"{fields.where}: engram_num_embeddings is {stated!r:.60}, but its other keys make {rows}.")
    row_width = fields.count("engram_head_dim", most=MAX_ROW_WIDTH)
    return Engram(tables, row_width, fields.optional_count("engram_pad_token_id"), class_count)


def from_gguf(fields: Fields) -> Engram | None:
    """It has the tables' constants, and their rows, one table after another."""
    if not (layers := _layers(fields, "ple.layers")):
        return None
    length = fields.count("ple.ngram_size", most=MAX_NGRAM_TOKENS)
    heads = (length - 1) * fields.count("ple.heads_per_ngram", most=MAX_HEADS)
    multipliers, sizes = (tuple(fields.items(f"ple.{key}", int)) for key in ("layer_multipliers", "head_vocab_sizes"))
    if fields.items("ple.head_offsets", int) != [0, *itertools.accumulate(sizes[:-1])]:
        raise ModelError(f"{fields.where}: ple.head_offsets does not put the heads' rows end to end, as it must.")
    if not (classes := tuple(fields.items("engram.token_map", int))):
        raise ModelError(f"{fields.where}: engram.token_map is missing. Convert the model again.")
    tables = tuple(
        Table(layer, multipliers[index * length :][:length], sizes[index * heads :][:heads])
        for index, layer in enumerate(layers)
    )
    row_width = fields.count("embedding_length_per_layer_input", most=MAX_ROW_WIDTH)
    return Engram(tables, row_width, fields.optional_count("engram.pad_token_id"), max(classes) + 1, classes, True)


def _layers(fields: Fields, key: str) -> list[int]:
    layers = fields.items(key, int)
    if len(layers) > MAX_TABLES or min(layers, default=0) < 0:
        raise ModelError(f"{fields.where}: {key} is {layers!r:.60}; it must name at most {MAX_TABLES} layers.")
    return layers


def _multipliers(layer: int, count: int, class_count: int) -> tuple[int, ...]:
    """The model is defined by these draws from NumPy's generator. Each is odd, and times a class it fits an int64."""
    bound = np.iinfo(np.int64).max // class_count // 2
    draws = np.random.default_rng(SEED_PER_LAYER * layer).integers(bound, size=count, dtype=np.int64)
    return tuple((2 * draws + 1).tolist())


def table_weights(engram: Engram) -> Iterator[Weight]:
    all_rows, first_row = sum(sum(table.sizes) for table in engram.tables), 0
    for table in engram.tables:
        shape = sum(table.sizes), engram.row_width
        hf = Origin(f"layers.{table.layer}.engram.embed.weight", shape)
        gguf = Origin("per_layer_token_embd.weight", (all_rows, engram.row_width), first_row)
        yield Weight(table.name, shape, "table", {"safetensors": (hf,), "gguf": (gguf,)})
        first_row += shape[0]


def layer_weights(engram: Engram, streams: int, width: int, layer: int) -> Iterator[Weight]:
    """A key for each stream, and one value."""
    yield named("engram_kv", ((streams + 1) * width, engram.input_width), "dense", "engram.wkv.weight", layer)
    for part in ("gate",) if engram.has_joint_gate else ("q", "k"):
        yield flat(named(f"engram_{part}", (streams, width), "trunk", f"engram.{part}_weight", layer))


def pick_rows(config: EngramConfig, ngrams: Ngrams) -> dict[str, NDArray[np.int64]]:
    if not (engram := config.engram):
        return {}
    class_of = engram.classes or range(config.vocabulary)  # A config that lacks them can be traced, but not imported.
    tokens = np.where(ngrams < 0, engram.pad_token, ngrams)
    classes = np.array([class_of[token] for token in tokens.ravel().tolist()], np.uint64).reshape(tokens.shape)
    rows = {}
    for table in engram.tables:
        first_rows = np.cumsum((0, *table.sizes[:-1]))
        rows[table.name] = rows_by_head(classes, table.multipliers, table.sizes) + first_rows
    return rows


def recall(ops: Ops, params: Params, streams: Streams, rows: Activations, epsilon: float, batch: Batch) -> Streams:
    """Each stream gains as much of the rows' value as it matches its key."""
    tokens, count, width = streams.shape

    def share(total: Value) -> Value:
        root = sqrt(maximum(abs(total) * width**-0.5, LEAST_MATCH))
        return sigmoid(if_negative(total, -root, root))

    keys, value = jnp.split(project(ops, params, rows, batch, "engram_kv")[0], [count * width], axis=1)
    if (gate := params.get("engram_gate")) is None:
        gate = ops.map(lambda query, key: query * key, params["engram_q"], params["engram_k"])
    keys = ops.rms_norm(keys, gate, epsilon, width).reshape(streams.shape)
    queries = ops.rms_norm(streams.reshape(tokens, -1), None, epsilon, width).reshape(streams.shape)
    shares = ops.map(share, ops.sum(lambda query, key: query * key, queries, keys, axis=-1))
    return ops.map(lambda old, new, share: old + new * share, streams, value[:, None], shares[..., None])
