"""Write a GGUF of random weights in a published model's shape, with the encodings of a Q4_K_M.

python -m experiments.shapes qwen3-30b/config.json qwen3-30b.gguf --vocabulary granite.gguf

It takes a `qwen3_moe` or a `glm_moe_dsa`. The vocabulary is another model's, padded. The answers are nonsense, and
the routers hardly favour any expert.
"""

import argparse
import functools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from colibri_jax.models.config import Config, stored_config
from colibri_jax.models.families.deepseek import SIGMOID
from colibri_jax.models.weights import Weight
from colibri_jax.settings.mixes import parse_mix
from colibri_jax.store.importing.precision import fitting, wanted_encoding
from colibri_jax.store.sources.from_safetensors import read_config, read_json
from experiments.encodings import plausible_groups

FAMILIES = "qwen3_moe", "glm_moe_dsa"
MIX = parse_mix("q4_k")
# Random attention gives every token the same average. At full strength, all would pick the same few experts.
ATTENTION_GAIN = 0.02


def metadata(config: Config, theta: float) -> Iterator[tuple[str, int | float | bool]]:
    latent, indexer = config.latent, config.indexer
    yield from {
        "block_count": config.layers,
        "context_length": config.max_context,
        "embedding_length": config.width,
        "feed_forward_length": config.dense_width,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_width,
        "attention.value_length": latent.value_width if latent else config.head_width,
        "attention.layer_norm_rms_epsilon": config.norm_epsilon,
        "rope.dimension_count": config.rope.width,
        "rope.freq_base": theta,
        "expert_count": config.experts,
        "expert_used_count": config.top_k,
        "expert_feed_forward_length": config.hidden_width,
    }.items()
    if latent and indexer:
        yield from {
            "attention.q_lora_rank": latent.query_rank,
            "attention.kv_lora_rank": latent.rank,
            "attention.indexer.head_count": indexer.heads,
            "attention.indexer.key_length": indexer.width,
            "attention.indexer.top_k": indexer.top_k,
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": config.router.normalizes,
            "expert_weights_scale": config.router.scale,
        }.items()


def add_vocabulary(writer: gguf.GGUFWriter, donor: gguf.GGUFReader, size: int) -> None:
    for key, field in donor.fields.items():
        if key.startswith("tokenizer."):
            value = field.contents()
            if key.endswith(".tokens"):
                value += [f"[PAD{index}]" for index in range(len(value), size)]
            elif key.endswith(".token_type"):
                value += [gguf.TokenType.UNUSED.value] * (size - len(value))
            writer.add_key_value(key, value, field.types[0], field.types[-1])


@functools.cache
def groups_of(kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    return plausible_groups(kind, np.random.default_rng(0))


def random_data(weight: Weight, kind: gguf.GGMLQuantizationType, rng: np.random.Generator) -> NDArray[np.generic]:
    *outer, columns = shape = weight.origins["gguf"][0].shape
    if kind != gguf.GGMLQuantizationType.F32:
        picks = rng.integers(len(groups_of(kind)), size=(*outer, columns // gguf.GGML_QUANT_SIZES[kind][0]))
        return groups_of(kind).take(picks, axis=0)
    if outer:
        return rng.standard_normal(shape, np.float32) / np.float32(columns**0.5)
    return np.full(shape, ATTENTION_GAIN if weight.name == "attn_norm" else "bias" not in weight.name, np.float32)


def write(source: Path, path: Path, donor: Path, layers: int | None) -> None:
    family, config = read_config(source)
    if family.model_type not in FAMILIES:
        sys.exit(f"{source} is a {family.model_type}; this writes {' and '.join(FAMILIES)}.")
    config, values = replace(config, layers=layers or config.layers), read_json(source)
    writer = gguf.GGUFWriter(path, family.gguf_architecture)
    flat = stored_config(family, config)
    assert isinstance(flat, Config)
    for key, value in metadata(flat, float(values.get("rope_parameters", values)["rope_theta"])):
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}[type(value)]
        add(f"{family.gguf_architecture}.{key}", value)
    add_vocabulary(writer, gguf.GGUFReader(donor), config.vocabulary)
    tensors = []
    for weight in (weight for weight in family.weights(config) if not weight.expert):
        encoding = weight.role != "trunk" and fitting(wanted_encoding(MIX, weight, config.layers), weight)
        kind, origin = gguf.GGMLQuantizationType[(encoding or "f32").upper()], weight.origins["gguf"][0]
        shape = gguf.quant_shape_to_byte_shape(origin.shape, kind)
        writer.add_tensor_info(origin.tensor, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        tensors.append((weight, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for weight, kind in tensors:
        writer.write_tensor_data(random_data(weight, kind, rng))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="The published config.json.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--vocabulary", type=Path, required=True, help="A GGUF with no more tokens than the model.")
    parser.add_argument("--layers", type=int, help="Keep only so many.")
    given = parser.parse_args()
    write(given.config, given.output, given.vocabulary, given.layers)


if __name__ == "__main__":
    main()
