"""Which rows of Qwen's n-gram tables a token reads: one for each head, by a hash of the token and those before it."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.family import Ngrams
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.ngrams.hashes import primes_from, rows_by_head
from colibri_jax.notation.sizes import round_up

MAX_NGRAM_TOKENS, MAX_HEADS_PER_NGRAM, MAX_TABLES = 8, 32, 8
GGUF_TABLE = "per_layer_token_embd.weight"

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment.
_SEED_STEP = 10007  # From one table's seed to the next.


@dataclass(frozen=True)
class HashedTable:
    """Each head has a range of rows. The heads for two tokens come first, then as many for three, and so on."""

    layer: int
    rows: int
    multipliers: tuple[int, ...]  # For the token's id, for the one before it, and so on.
    first_rows: tuple[int, ...]
    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        ranges, orders = list(zip(self.first_rows, self.sizes, strict=False)), len(self.multipliers) - 1
        is_divided = orders > 0 and len(self.first_rows) == len(self.sizes) > 0 and len(ranges) % orders == 0
        is_inside = all(0 <= first < first + size <= self.rows for first, size in ranges)
        if not (is_divided and is_inside and all(0 <= each < 1 << 64 for each in self.multipliers)):
            raise ModelError(
                f"The n-gram hash of layer {self.layer} does not fit its table of {self.rows} rows. Check the file."
            )

    @property
    def name(self) -> str:
        return f"ngrams_{self.layer}"

    def rows_for(self, ngrams: Ngrams, end_token: int) -> NDArray[np.int64]:
        """An n-gram does not reach back past the end of a text, or the sequence's start. The end token fills it up."""
        earlier = ngrams[:, 1:]
        is_cut_off = np.logical_or.accumulate((earlier == end_token) | (earlier < 0), axis=1)
        ids = np.concatenate([ngrams[:, :1], np.where(is_cut_off, end_token, earlier)], axis=1).astype(np.uint64)
        return rows_by_head(ids, self.multipliers, self.sizes) + np.array(self.first_rows)


@dataclass(frozen=True)
class NgramHashing:
    tables: tuple[HashedTable, ...]
    tokens: int  # In the longest n-gram.
    columns: int
    end_token: int
    taps: int  # Of the convolution over what the rows give.

    @property
    def width(self) -> int:
        """Of all the rows that a token reads of one table."""
        return len(self.tables[0].sizes) * self.columns

    @classmethod
    def from_hf(cls, fields: Fields) -> Self | None:
        """A checkpoint has the hash's constants as tensors too, but they follow from the config."""
        if not (numbers := sorted(set(fields.items("ple_layer_ids", int)))):
            return None
        tokens, vocabulary = fields.count("ngram_size", 3, MAX_NGRAM_TOKENS), fields.count("vocab_size")
        heads = (tokens - 1) * fields.count("heads_per_ngram", 8, MAX_HEADS_PER_NGRAM)
        width, seed = fields.count("ple_embed_dim", fields.get("hidden_size")), fields.get("seed", 1234)
        if not heads or width % heads or len(numbers) > MAX_TABLES or type(seed) is not int:
            raise ModelError(
                f"{fields.where}: the n-gram layers need an ngram_size above 1, heads that divide ple_embed_dim, a "
                f"whole number as seed, and at most {MAX_TABLES} ple_layer_ids."
            )
        primes, tables = primes_from(fields.count("ngram_vocab_size_base", 20_000_000)), []
        for index, number in enumerate(numbers):
            sizes = tuple(itertools.islice(primes, heads))
            *first_rows, total = itertools.accumulate(sizes, initial=0)
            rows = round_up(total, fields.count("make_ngram_vocab_size_divisible_by", 128))
            multipliers = _multipliers(seed + _SEED_STEP * index, tokens, vocabulary)
            tables.append(HashedTable(number - 1, rows, multipliers, tuple(first_rows), sizes))
        end_token = _token_id(fields, "eos_token_id")
        return cls(tuple(tables), tokens, width // heads, end_token, fields.count("ple_conv_kernel_size", 4))

    @classmethod
    def from_gguf(cls, header: GgufHeader) -> Self | None:
        fields, shape = header.fields, header.shapes.get(GGUF_TABLE, ())
        if not (layers := fields.items("ple.layers", int)):
            return None
        tokens = fields.count("ple.ngram_size", most=MAX_NGRAM_TOKENS)
        heads = (tokens - 1) * fields.count("ple.heads_per_ngram", most=MAX_HEADS_PER_NGRAM)
        multipliers, first_rows, sizes = (
            tuple(fields.items(f"ple.{key}", int)) for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes")
        )
        if (len(layers), len(shape), len(multipliers), len(sizes)) != (1, 2, tokens, heads):
            raise ModelError(
                f"{fields.where}: an n-gram layer needs the matrix {GGUF_TABLE}, {tokens} ple.layer_multipliers and "
                f"{heads} ple.head_vocab_sizes, and GGUF can describe only one such layer. Check the file."
            )
        table = HashedTable(layers[0], shape[0], multipliers, first_rows, sizes)
        return cls((table,), tokens, shape[1], _token_id(fields, "ple.eos_token_id"), fields.count("ple.conv_kernel"))


def _token_id(fields: Fields, key: str) -> int:
    """Of several, the first."""
    match fields.get(key):
        case int(token) | [int(token), *_] if 0 <= token < 1 << 31:
            return token
    raise ModelError(f"{fields.where}: {key} is {fields.get(key)!r:.60}; the n-gram hash needs a token's id there.")


def _multipliers(seed: int, count: int, vocabulary: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, small enough that a product with an id fits a signed 64-bit integer."""
    states = np.array([(seed + _GOLDEN_GAMMA * (index + 2)) % (1 << 64) for index in range(count)], np.uint64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        states = (states ^ (states >> np.uint64(shift))) * np.uint64(factor)
    bound = ((1 << 63) - 1) // vocabulary // 2
    return tuple(2 * (state % bound) + 1 for state in states.tolist())
