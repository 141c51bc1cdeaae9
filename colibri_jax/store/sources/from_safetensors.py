"""A folder as transformers saves it, as a source."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from colibri_jax.errors import ModelError
from colibri_jax.machine.disk import drop_cached
from colibri_jax.machine.memory import collector_paused
from colibri_jax.models.family import Family, ModelConfig
from colibri_jax.models.header import Fields
from colibri_jax.models.registry import find_family
from colibri_jax.notation.json_text import parsed_bytes
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.sources.folder_layouts import (
    CLEF_HEAD,
    CONFIG,
    SENTENCE_CONFIG,
    SINGLE,
    Layout,
    is_decoder_embedder,
    read_layout,
)
from colibri_jax.store.sources.schemes.registry import QUANT_CONFIG, find_scheme
from colibri_jax.store.sources.schemes.scheme import ACTIVATION_SCALES
from colibri_jax.store.sources.shared_scale import join_shared_scales
from colibri_jax.store.sources.source import CONTAINERS, FLOATS, Allowance, Source, Tensor, by_name, open_source, stamp
from colibri_jax.store.sources.tied_output import warn_if_untied
from colibri_jax.text.sources.small_files import MAX_FILE_BYTES, json_object, read_bytes, read_json
from colibri_jax.text.spec import TextSpec

INDEX_MEMORY_BYTES = 384 * MIB  # An index lists the tensors of all shards.
MAX_AXES = 16
MAX_FILE_NAME_BYTES = 255
TOKENIZER_BYTES_PER_TOKEN = 70  # Of tokenizer.json, about.
_SHARD = re.compile(r"model-(\d+)-of-(\d+)\.safetensors")
_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}

INDEX, TOKENIZER, WORD_PIECES = "model.safetensors.index.json", "tokenizer.json", "vocab.txt"
TIKTOKEN, TEKKEN, HADAMARD = "tiktoken.model", "tekken.json", "hadamard_packing.json"
TOKENIZERS = (TOKENIZER, TIKTOKEN, TEKKEN)
CONFIG_EXTRAS = (QUANT_CONFIG, HADAMARD)  # `read_config` looks for these beside the config.
# All that is ever read from a language model's folder, apart from the weights.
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


def small_files(layout: Layout, exists: Callable[[str], bool]) -> list[str]:
    """Those that will be read. Mistral's own tokenizer and BERT's list count only where there is no other."""
    present = [name for name in SMALL_FILES if exists(layout.text_folder + name)]
    if TEKKEN in present and (TOKENIZER in present or TIKTOKEN in present):
        present.remove(TEKKEN)
    if layout.is_encoder and TOKENIZER not in present:
        present += filter(lambda name: exists(layout.text_folder + name), (WORD_PIECES, "added_tokens.json"))
    return list(dict.fromkeys([*(layout.text_folder + name for name in present), *layout.files]))


def folder_files(folder: Path) -> list[Path]:
    """Every file whose change would change the store. QUANT_CONFIG only decides whether there can be one."""
    layout, exists = read_layout(folder), _is_file_in(folder)
    names = [name for name in small_files(layout, exists) if name != QUANT_CONFIG]
    in_modules = filter(exists, (f"{path}/{SINGLE}" for path in layout.modules))
    return [folder / name for name in (*names, *in_modules)] + sorted(folder.glob("*.safetensors"))


def folder_stamps(folder: Path) -> dict[str, str]:
    """By path in the folder, since files in different modules have the same name."""
    return {str(path.relative_to(folder)): stamp([path])[path.name] for path in folder_files(folder)}


def tokenizer_bytes(file_bytes: Mapping[str, int], layout: Layout, config: ModelConfig) -> int:
    """The size of the model's tokenizer.json, or about that of the one that an import will build."""
    sizes = {name.removeprefix(layout.text_folder): nbytes for name, nbytes in file_bytes.items()}
    if TOKENIZER in sizes:
        return sizes[TOKENIZER]
    others = [sizes[name] for name in (*TOKENIZERS, WORD_PIECES) if name in sizes]
    return max(*others, TOKENIZER_BYTES_PER_TOKEN * config.vocabulary) if others else 0


def has_unigram_tokenizer(folder: Path, layout: Layout) -> bool:
    """Told by a key that only such a model has, since to parse the file would take memory that no plan has allowed."""
    path = folder / layout.text_folder / TOKENIZER
    return layout.is_encoder and path.is_file() and b'"unk_id"' in read_bytes(path)


@collector_paused()
def folder_source(folder: Path, name: str) -> Source:
    family, config = read_config(folder)
    config = completed(config, folder)
    layout, exists, allowance = read_layout(folder), _is_file_in(folder), Allowance()
    prefixes = dict.fromkeys(find_shards(folder), "")
    prefixes |= {folder / file: prefix for file, prefix in layout.further_weights(exists, folder).items()}
    headers = (prefixed(read_safetensors(path, allowance), prefix) for path, prefix in prefixes.items())
    tensors = join_quantized(by_name(tensor for header in headers for tensor in header), folder)
    sizes = {file: (folder / file).stat().st_size for file in small_files(layout, exists)}
    text_bytes, is_unigram = tokenizer_bytes(sizes, layout, config), has_unigram_tokenizer(folder, layout)
    source = Source(name, "safetensors", family, config, tensors, text_bytes, lambda: read_text(folder), is_unigram)
    warn_if_untied(source)
    return with_decoder(source, folder)


def with_decoder(source: Source, folder: Path) -> Source:
    """Gives a decoder that embeds its `as_decoder`."""

    def as_decoder(embedder: Source) -> Source:
        from colibri_jax.text.sources.from_folder import text_from_folder

        fields = Fields(read_json(folder / CONFIG), str(folder / CONFIG))
        family = find_family(fields.get("model_type"), "safetensors", fields.where)
        modules = tuple(f"{path}/" for path in read_layout(folder).modules)
        return replace(
            embedder,
            family=family,
            config=family.config_from_hf(fields),
            tensors={name: tensor for name, tensor in embedder.tensors.items() if not name.startswith(modules)},
            read_text=lambda: text_from_folder(folder),
        )

    return replace(source, as_decoder=as_decoder) if is_decoder_embedder(source.family) else source


def prefixed(tensors: Iterable[Tensor], prefix: str) -> Iterable[Tensor]:
    return [replace(tensor, name=prefix + tensor.name) for tensor in tensors] if prefix else tensors


def config_source(folder: Path) -> Source:
    """What a config.json alone tells. Good for planning only."""
    family, config = read_config(folder)
    tensors = assumed_tensors(family, config, declared_encoding(folder), folder)
    text_bytes = TOKENIZER_BYTES_PER_TOKEN * config.vocabulary
    is_unigram = has_unigram_tokenizer(folder, read_layout(folder))
    return Source(folder.name, "safetensors", family, config, tensors, text_bytes, lambda: None, is_unigram)


def declared_encoding(folder: Path) -> str:
    """What a quantized model leaves as floats is bfloat16, though gpt-oss's config does not say so."""
    fields = read_layout(folder).fields
    sections = fields, fields.section("text_config")
    named = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    dtype = next(filter(None, named), None)
    return _DTYPES.get(str(dtype), "bf16" if find_scheme(fields, folder) else "f32")


def assumed_tensors(family: Family[Any], config: ModelConfig, encoding: str, folder: Path) -> dict[str, Tensor]:
    """What the folder's config leads one to expect. `encoding` is for the tensors that it does not call quantized."""
    scheme, tensors = find_scheme(read_layout(folder).fields, folder), {}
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


def join_quantized(tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """The tensors of all shards, with the pieces of each quantized matrix joined into one. No weight is read."""
    tensors = join_shared_scales(tensors)
    if not (scheme := find_scheme(read_layout(folder).fields, folder)):
        return tensors
    joined = list(scheme.join(tensors))
    for _, pieces in joined:
        for name in pieces:
            tensors.pop(name, None)
    untouched = [tensor for name, tensor in tensors.items() if not name.endswith(ACTIVATION_SCALES)]
    return by_name(untouched + [tensor for tensor, _ in joined])


def read_text(folder: Path) -> TextSpec | None:
    from colibri_jax.text.sources.encoders.from_folder import encoder_text_from_folder
    from colibri_jax.text.sources.from_folder import text_from_folder

    layout = read_layout(folder)
    if not layout.is_encoder:
        return text_from_folder(folder)
    lowercase = bool(layout.side_files.get(SENTENCE_CONFIG, {}).get("do_lower_case"))
    return encoder_text_from_folder(folder / layout.text_folder, layout.fields.values, lowercase)


def read_config(folder: Path) -> tuple[Family[Any], ModelConfig]:
    layout = read_layout(folder)
    fields = layout.fields
    family = find_family(layout.family, "safetensors", fields.where)
    find_scheme(fields, folder)  # A method that cannot be read is refused before any download.
    if (folder / HADAMARD).exists():
        raise ModelError(
            f"{folder} has {HADAMARD}: its weights were rotated, and need a Hadamard transform of their inputs, "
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
    """Those of the backbone."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    present = sorted(set(folder.glob("*.safetensors")) - {folder / CLEF_HEAD})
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
        tensors = parse_safetensors(file, path, os.fstat(file.fileno()).st_size, allowance)
        drop_cached(file.fileno(), 0, MAX_FILE_BYTES)
    return tensors


def parse_safetensors(file: BinaryIO, path: Path, file_bytes: int, allowance: Allowance | None) -> list[Tensor]:
    """The tensors will be read from `path`."""
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > min(MAX_FILE_BYTES, file_bytes - 8):
        raise _truncated(path, "it does not start with a whole safetensors header")
    data = file.read(header_bytes)
    header = json_object(data, path)
    if allowance:
        allowance.charge(parsed_bytes(data), path)
    header.pop("__metadata__", None)
    return [_tensor(name, entry, path, 8 + header_bytes, file_bytes) for name, entry in header.items()]


def encoding_of(dtype: str) -> str:
    return dtype.lower() if dtype.lower() in FLOATS else dtype.upper()


def _is_file_in(folder: Path) -> Callable[[str], bool]:
    return lambda name: (folder / name).is_file()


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
