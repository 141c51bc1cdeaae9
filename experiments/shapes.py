"""Write a GGUF of random weights in a published model's shape, with the encodings of a Q4_K_M.

python -m experiments.shapes qwen3-30b/config.json qwen3-30b.gguf --vocabulary granite.gguf

It takes a `qwen3_moe`, a `glm_moe_dsa`, a `qwen4_exp`, or a `deepseek_v4`, which gets MXFP4 experts and Q8_0 elsewhere.
The vocabulary is another model's or a made-up one, padded. The answers are nonsense,
and without `--skew` the routers hardly favour any expert.
"""

import argparse
import functools
import math
import os
import string
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from colibri_jax.machine.cpu import thread_count
from colibri_jax.models.families.deepseek_v4 import V4Config
from colibri_jax.models.family import ModelConfig
from colibri_jax.models.header import Fields
from colibri_jax.models.registry import find_family
from colibri_jax.models.weights import Weight
from colibri_jax.notation.sizes import MIB, round_up
from colibri_jax.settings.mixes import parse_mix
from colibri_jax.store.importing.precision import fitting, wanted_encoding
from colibri_jax.store.sources.from_safetensors import read_json
from experiments.encodings import plausible_groups
from experiments.shape_metadata import METADATA

MIX = parse_mix("q4_k")
# Random attention gives every token the same average. At full strength, all would pick the same few experts.
ATTENTION_GAIN = 0.02
VECTORS = dict.fromkeys(
    ["attn_norm", "hc_attn_norm", "delta_norm", "attn_kv_a_norm", "attn_compressor_norm"], ATTENTION_GAIN
)
VECTORS |= {"delta_rates": -1}
# A matrix is made of pieces of one pool of groups. Each starts at a random place in it, so no two experts are alike.
POOL_BYTES, PIECE_BYTES = 16 * MIB, MIB // 2
# Each of these is one token of the made-up vocabulary, so a text of them has the same tokens in any engine.
WORDS = [f" {first}{second}" for first in string.ascii_letters for second in string.ascii_letters]


def add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """A tuple is an array of 64-bit numbers."""
    kinds = gguf.GGUFValueType
    if isinstance(value, tuple):
        writer.add_key_value(key, list(value), kinds.ARRAY, kinds.UINT64)
    elif isinstance(value, list):
        writer.add_array(key, value)
    else:
        writer.add_key_value(key, value, {int: kinds.UINT32, float: kinds.FLOAT32, bool: kinds.BOOL}[type(value)])


def with_layers(config: Any, count: int) -> Any:
    """The first ones. Of DeepSeek V4, the last, since its first three are unlike the rest and easy to prefetch for."""
    if not isinstance(config, V4Config):
        return replace(config, layers=count)
    dropped = config.layers - count
    indexed = tuple(layer - dropped for layer in config.indexed_layers if layer >= dropped)
    return replace(config, layers=count, ratios=config.ratios[dropped:], indexed_layers=indexed, hashed_layers=())


def in_proportion(values: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """A config whose vocabulary and table are to so many layers as the whole model's are to all.

    Beside a few layers, the whole output matrix would be most of what a token reads.
    """
    if "text_config" in values:
        return {**values, "text_config": in_proportion(values["text_config"], layers)}
    scaled = dict(values)
    for key in {"vocab_size", "ngram_vocab_size_base"} & set(values):
        scaled[key] = round_up(values[key] * layers // values["num_hidden_layers"], 256)
    return scaled | {"eos_token_id": scaled["vocab_size"] - 1}


def encoding_for(weight: Weight, config: ModelConfig) -> str:
    if weight.role == "trunk":
        return "f32"
    if isinstance(config, V4Config):
        return "mxfp4" if weight.role == "expert" else "q8_0"
    return fitting(wanted_encoding(MIX, weight, config.layers), weight) or "f32"


def add_vocabulary(writer: gguf.GGUFWriter, donor: gguf.GGUFReader, size: int) -> None:
    for key, field in donor.fields.items():
        if key.startswith("tokenizer."):
            value = field.contents()
            if key.endswith(".tokens"):
                value += [f"[PAD{index}]" for index in range(len(value), size)]
            elif key.endswith(".token_type"):
                value += [gguf.TokenType.UNUSED.value] * (size - len(value))
            writer.add_key_value(key, value, field.types[0], field.types[-1])


def add_made_up_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """The bytes, `WORDS` with their beginnings, and a token that ends the text."""
    merges = [("Ġ", letter) for letter in string.ascii_letters] + [(f"Ġ{word[1]}", word[2]) for word in WORDS]
    tokens = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    padding = [f"[PAD{index}]" for index in range(len(tokens) + 1, size)]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "<end>", *padding])
    writer.add_token_types([kinds.NORMAL] * len(tokens) + [kinds.CONTROL] + [kinds.UNUSED] * len(padding))
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_eos_token_id(len(tokens))


@functools.cache
def pool_of(kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    """Random groups, one in each row."""
    rng = np.random.default_rng(0)
    groups = plausible_groups(kind, rng)
    return groups.take(rng.integers(len(groups), size=POOL_BYTES // groups.shape[1]), axis=0)


def random_pieces(
    weight: Weight, kind: gguf.GGMLQuantizationType, skew: float, rng: np.random.Generator
) -> Iterator[NDArray[np.generic]]:
    """A tensor's data, in order."""
    origin = weight.origins["gguf"][0]
    if kind != gguf.GGMLQuantizationType.F32:
        pool, groups = pool_of(kind), math.prod(origin.shape) // gguf.GGML_QUANT_SIZES[kind][0]
        piece_groups = PIECE_BYTES // pool.shape[1]
        for done in range(0, groups, piece_groups):
            start = rng.integers(len(pool) - piece_groups)
            yield pool[start : start + min(piece_groups, groups - done)]
    elif len(origin.shape) > 1:
        values = rng.standard_normal(origin.shape, np.float32) / np.float32(origin.shape[-1] ** 0.5)
        if "ffn_gate_inp" in origin.tensor:  # An expert whose scores vary more is more often among the best.
            values *= rng.lognormal(0, skew, (len(values), 1)).astype(np.float32)
        yield values
    else:
        value = VECTORS.get(weight.name, 0 if weight.name.endswith(("bias", "base")) else 1)
        yield np.full(origin.shape, value, np.float32)


def write(
    values: Mapping[str, Any], path: Path, donor: Path | None = None, layers: int | None = None, skew: float = 0
) -> None:
    """`values` are those of a config.json."""
    if (model_type := values.get("model_type")) not in METADATA:
        sys.exit(f"The config is of a {model_type}; this writes {', '.join(METADATA)}.")
    family = find_family(model_type, "safetensors", "the config")
    config = family.config_from_hf(Fields(values, "the config"))
    config = with_layers(config, layers or config.layers)
    writer = gguf.GGUFWriter(path, family.gguf_architecture)
    for key, value in METADATA[model_type](config).items():
        add_key(writer, f"{family.gguf_architecture}.{key}", value)
    if donor:
        add_vocabulary(writer, gguf.GGUFReader(donor), config.vocabulary)
    else:
        add_made_up_vocabulary(writer, config.vocabulary)
    tensors, data_bytes = [], 0
    for weight in family.weights(config):
        if (origin := weight.origins["gguf"][0]).first_row:  # Its tensor has been added for an earlier weight.
            continue
        kind = gguf.GGMLQuantizationType[encoding_for(weight, config).upper()]
        shape = gguf.quant_shape_to_byte_shape(origin.shape, kind)
        writer.add_tensor_info(origin.tensor, shape, np.dtype(np.uint8), math.prod(shape), kind)
        tensors.append((weight, kind, data_bytes))
        data_bytes += round_up(math.prod(shape), writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header_bytes = round_up(path.stat().st_size, writer.data_alignment)
    os.truncate(path, header_bytes + data_bytes)

    def write_tensor(index: int) -> None:
        weight, kind, offset = tensors[index]
        with path.open("r+b") as file:
            file.seek(header_bytes + offset)
            for piece in random_pieces(weight, kind, skew, np.random.default_rng(index)):
                file.write(piece.data)

    with ThreadPoolExecutor(thread_count()) as threads:
        list(threads.map(write_tensor, range(len(tensors))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="The published config.json.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--vocabulary", type=Path, help="A GGUF with no more tokens than the model.")
    parser.add_argument("--layers", type=int, help="Keep only so many.")
    parser.add_argument("--skew", type=float, default=0, help="The spread of the logarithm of each expert's gain.")
    parser.add_argument("--in-proportion", action="store_true", help="Cut the vocabulary and tables as the layers.")
    given = parser.parse_args()
    if given.in_proportion and not given.layers:
        parser.error("--in-proportion needs --layers.")
    values = read_json(given.config)
    if given.in_proportion:
        values = in_proportion(values, given.layers)
    write(values, given.output, given.vocabulary, given.layers, given.skew)


if __name__ == "__main__":
    main()
