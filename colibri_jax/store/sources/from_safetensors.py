"""A folder as transformers saves it, as a source."""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from colibri_jax.errors import ModelError
from colibri_jax.machine.disk import drop_cached
from colibri_jax.machine.memory import collector_paused
from colibri_jax.models.family import Family, ModelConfig
from colibri_jax.models.header import Fields
from colibri_jax.models.registry import find_family
from colibri_jax.notation.json_text import parsed_bytes
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.sources.schemes.registry import QUANT_CONFIG, find_scheme
from colibri_jax.store.sources.schemes.scheme import ACTIVATION_SCALES
from colibri_jax.store.sources.shared_scale import join_shared_scales
from colibri_jax.store.sources.source import CONTAINERS, FLOATS, Allowance, Source, Tensor, by_name, open_source
from colibri_jax.store.sources.tied_output import warn_if_untied
from colibri_jax.text.sources.small_files import MAX_FILE_BYTES, json_object, read_json
from colibri_jax.text.spec import TextSpec

INDEX_MEMORY_BYTES = 384 * MIB  # An index lists the tensors of all shards.
MAX_AXES = 16
MAX_FILE_NAME_BYTES = 255
TOKENIZER_BYTES_PER_TOKEN = 70  # Of tokenizer.json, about.
_SHARD = re.compile(r"model-(\d+)-of-(\d+)\.safetensors")
_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}

CONFIG, SINGLE, INDEX, TOKENIZER = "config.json", "model.safetensors", "model.safetensors.index.json", "tokenizer.json"
TIKTOKEN, TEKKEN, HADAMARD = "tiktoken.model", "tekken.json", "hadamard_packing.json"
TOKENIZERS = (TOKENIZER, TIKTOKEN, TEKKEN)
CONFIG_EXTRAS = (QUANT_CONFIG, HADAMARD)  # `read_config` looks for these beside the config.
# All that is ever read from a folder, apart from the weights.
SMALL_FILES = (
    CONFIG,
    *CONFIG_EXTRAS,
    INDEX,
    *TOKENIZERS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


def small_files(present: Collection[str]) -> list[str]:
    """Those that will be read. Mistral's own tokenizer counts only where there is no other."""
    has_other = TOKENIZER in present or TIKTOKEN in present
    return [name for name in SMALL_FILES if name in present and not (name == TEKKEN and has_other)]


def folder_files(folder: Path) -> list[Path]:
    """Every file whose change would change the store. QUANT_CONFIG only decides whether there can be one."""
    names = [name for name in small_files(_small_sizes(folder)) if name != QUANT_CONFIG]
    return [folder / name for name in names] + sorted(folder.glob("*.safetensors"))


def tokenizer_bytes(file_bytes: Mapping[str, int], config: ModelConfig) -> int:
    """The size of the model's tokenizer.json, or about that of the one that an import will build."""
    if TOKENIZER in file_bytes:
        return file_bytes[TOKENIZER]
    others = [file_bytes[name] for name in TOKENIZERS if name in file_bytes]
    return max(*others, TOKENIZER_BYTES_PER_TOKEN * config.vocabulary) if others else 0


@collector_paused()
def folder_source(folder: Path, name: str) -> Source:
    family, config = read_config(folder / CONFIG)
    config = completed(config, folder)
    allowance = Allowance()
    tensors = by_name(tensor for shard in find_shards(folder) for tensor in read_safetensors(shard, allowance))
    tensors = join_quantized(tensors, folder / CONFIG)
    text_bytes = tokenizer_bytes(_small_sizes(folder), config)
    source = Source(name, "safetensors", family, config, tensors, text_bytes, lambda: read_text(folder))
    warn_if_untied(source)
    return source


def config_source(folder: Path) -> Source:
    """What a config.json alone tells. Good for planning only."""
    family, config = read_config(folder / CONFIG)
    tensors = assumed_tensors(family, config, declared_encoding(folder / CONFIG), folder)
    text_bytes = TOKENIZER_BYTES_PER_TOKEN * config.vocabulary
    return Source(folder.name, "safetensors", family, config, tensors, text_bytes, lambda: None)


def declared_encoding(config: Path) -> str:
    """What a quantized model leaves as floats is bfloat16, though gpt-oss's config does not say so."""
    fields = _fields(config)
    sections = fields, fields.section("text_config")
    named = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    dtype = next(filter(None, named), None)
    return _DTYPES.get(str(dtype), "bf16" if find_scheme(fields, config.parent) else "f32")


def assumed_tensors(family: Family[Any], config: ModelConfig, encoding: str, folder: Path) -> dict[str, Tensor]:
    """What the folder's config leads one to expect. `encoding` is for the tensors that it does not call quantized."""
    scheme, tensors = find_scheme(_fields(folder / CONFIG), folder), {}
    for weight in family.weights(config):
        origins = weight.origins["safetensors"]
        name = origins[0].tensor
        if name in tensors:
            continue
        quantized = scheme.assume(weight, name.removesuffix(".weight")) if scheme and weight.role != "trunk" else None
        matching = [origin for origin in origins if quantized and origin.encoding == quantized]
        shape = (matching or origins)[0].shape
        tensors[name] = Tensor(name, quantized or encoding, shape, folder, 0)
    return tensors


def join_quantized(tensors: Mapping[str, Tensor], config: Path) -> dict[str, Tensor]:
    """The tensors of all shards, with the pieces of each quantized matrix joined into one. No weight is read."""
    tensors = join_shared_scales(tensors)
    if not (scheme := find_scheme(_fields(config), config.parent)):
        return tensors
    joined = list(scheme.join(tensors))
    for _, pieces in joined:
        for name in pieces:
            tensors.pop(name, None)
    untouched = [tensor for name, tensor in tensors.items() if not name.endswith(ACTIVATION_SCALES)]
    return by_name(untouched + [tensor for tensor, _ in joined])


def read_text(folder: Path) -> TextSpec | None:
    from colibri_jax.text.sources.from_folder import text_from_folder

    return text_from_folder(folder)


def read_config(path: Path) -> tuple[Family[Any], ModelConfig]:
    fields = _fields(path)
    family = find_family(fields.get("model_type"), "safetensors", fields.where)
    find_scheme(fields, path.parent)  # A method that cannot be read is refused before any download.
    if (path.parent / HADAMARD).exists():
        raise ModelError(
            f"{path.parent} has {HADAMARD}: its weights were rotated, and need a Hadamard transform of their inputs, "
            "which is not supported. Use the model that it was made from."
        )
    return family, family.config_from_hf(fields)


def completed(config: ModelConfig, folder: Path) -> ModelConfig:
    """With what it takes from the folder's tokenizer. A plan can do without that, and an import cannot."""
    if not config.needs_tokenizer:
        return config
    from colibri_jax.store.sources.token_classes import token_classes

    if (text := read_text(folder)) is None:
        raise ModelError(f"{folder} has no {TOKENIZER}, which this model's Engram layers need. Download it.")
    return config.with_classes(token_classes(text.tokenizer_json))


def find_shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    present = sorted(folder.glob("*.safetensors"))
    if present and (_is_whole_series(present) or not (folder / INDEX).exists()):
        return present
    if not (folder / INDEX).exists():
        raise ModelError(f"{folder} has no .safetensors files. Download them; other weight files are not read.")
    shards = [folder / name for name in shard_names(folder / INDEX)]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise ModelError(
            f"{folder} lacks {len(missing)} of its {len(shards)} shards, first {missing[0]}. Finish the download."
        )
    return shards


def _is_whole_series(shards: Sequence[Path]) -> bool:
    """Whether they are shards 1 to n of n. The index, which may be as long as all headers, then has nothing to add."""
    numbers = [match and tuple(map(int, match.groups())) for match in (_SHARD.fullmatch(each.name) for each in shards)]
    return numbers == [(number + 1, len(shards)) for number in range(len(shards))] and all(map(Path.is_file, shards))


def shard_names(index: Path) -> list[str]:
    listed = Fields(read_json(index, INDEX_MEMORY_BYTES), str(index)).section("weight_map").values.values()
    names = [name for name, _ in groupby(listed)]  # Neighbours mostly share a shard.
    for name in names:
        is_name = isinstance(name, str) and name.isprintable() and len(name.encode()) <= MAX_FILE_NAME_BYTES
        if not is_name or not name.endswith(".safetensors") or "/" in name:
            raise ModelError(f"{index} names the shard {name!r:.80}; a shard must be a .safetensors file beside it.")
    return sorted(set(names))


def read_safetensors(path: Path, allowance: Allowance | None = None) -> list[Tensor]:
    """The tensors that a file's header lists. The `safetensors` package maps the file and tells no offsets."""
    with open_source(path) as file:
        file_bytes = os.fstat(file.fileno()).st_size
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(MAX_FILE_BYTES, file_bytes - 8):
            raise _truncated(path, "it does not start with a whole safetensors header")
        data = file.read(header_bytes)
        drop_cached(file.fileno(), 0, MAX_FILE_BYTES)
    header = json_object(data, path)
    if allowance:
        allowance.charge(parsed_bytes(data), path)
    header.pop("__metadata__", None)
    return [_tensor(name, entry, path, 8 + header_bytes, file_bytes) for name, entry in header.items()]


def encoding_of(dtype: str) -> str:
    return dtype.lower() if dtype.lower() in FLOATS else dtype.upper()


def _small_sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in SMALL_FILES if (folder / name).is_file()}


def _fields(path: Path) -> Fields:
    return Fields(read_json(path), str(path))


def _tensor(name: str, entry: Any, path: Path, start: int, file_bytes: int) -> Tensor:
    try:
        lengths, (begin, end) = entry["shape"], entry["data_offsets"]
        if not (type(lengths) is list and len(lengths) <= MAX_AXES and _is_size(begin) and _is_size(end)):
            raise ValueError
        encoding, shape, nbytes = _layout(entry["dtype"], *lengths)
    except (LookupError, TypeError, ValueError):
        raise _truncated(path, f"the entry of the tensor {name!r:.80} is malformed") from None
    if start + end > file_bytes:
        raise _truncated(path, f"it has {file_bytes:,} bytes and the tensor {name!r:.80} ends at {start + end:,}")
    if nbytes is not None and nbytes != end - begin:
        raise _truncated(path, f"the tensor {name!r:.80} has {end - begin} bytes, which does not fit its shape")
    return Tensor(name, encoding, shape, path, start + begin)


@lru_cache(maxsize=64, typed=True)  # Most of a large model's tensors have one of a few layouts.
def _layout(dtype: str, *shape: int) -> tuple[str, tuple[int, ...], int | None]:
    """The encoding, the shape and, if the type is known, the bytes."""
    if not isinstance(dtype, str) or not all(map(_is_size, shape)):
        raise ValueError
    encoding = encoding_of(dtype)
    value_bytes = np.dtype(FLOATS[encoding]).itemsize if encoding in FLOATS else CONTAINERS.get(encoding)
    return encoding, shape, value_bytes and value_bytes * math.prod(shape)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _truncated(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged: {reason}. Download it again.")
