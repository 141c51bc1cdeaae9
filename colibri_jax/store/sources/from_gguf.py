"""A GGUF file, or the parts of a split one, as a source."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader, keys_asked
from colibri_jax.models.reading.variants import GGUF_KEYS, refuse_ignored
from colibri_jax.models.registry import find_family
from colibri_jax.store.sources import ollama
from colibri_jax.store.sources.folder_layouts import EMBEDDER, EMBEDDING_DECODERS
from colibri_jax.store.sources.gguf_header import GgufFile, read_gguf
from colibri_jax.store.sources.gguf_scales import with_scales_applied
from colibri_jax.store.sources.matching import GGUF_TOWERS
from colibri_jax.store.sources.predictors import as_whole_model, predictor_source
from colibri_jax.store.sources.source import FLOATS, Allowance, Source, Tensor, by_name, read_rows
from colibri_jax.text.spec import TextSpec

MAX_VECTOR = 1 << 16
# Those that describe the model, and lack its architecture's name.
UNPREFIXED_KEYS = ("prism.", "tokenizer.chat_template.systemone")
POOLING_TYPES = (1, 2, 3)  # llama.cpp's numbers for the mean, the first token and the last.

_PARTS_OF_MODELS = {
    "clip": "a vision tower. Pass the language model's GGUF, with this beside it or as its --vision.",
    **dict.fromkeys(
        ("qwen_image", "qwen_image21", "qwen_image_21"),
        "a denoiser. Pass its image model, such as Qwen/Qwen-Image-2.1, and this as its --denoiser.",
    ),
}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def gguf_files(path: Path) -> list[Path]:
    """Every part of the model that `path` belongs to, in order."""
    parts = list(map(path.with_name, part_names(path.name)))
    if parts == [path]:
        return parts
    for part in parts:
        if not part.is_file():
            raise ModelError(f"{part} is missing; the model has {len(parts)} parts. Download it into the same folder.")
    return parts


def part_names(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, _, total = match.groups()
    return [f"{stem}-{number:05}-of-{total}.gguf" for number in range(1, int(total) + 1)] or [name]


def gguf_source(
    paths: Sequence[Path],
    read_header: Callable[[Path], GgufFile] = read_gguf,
    read_tensor: Callable[[Tensor], bytes] = lambda tensor: read_rows(tensor, 0, tensor.rows).tobytes(),
    label: str = "",
    may_embed: bool = True,
) -> Source:
    """The readers and `label` are for files that are not here yet. Unless it `may_embed`, pooling is passed over."""
    allowance = Allowance()

    def read_charged(path: Path) -> GgufFile:
        header = read_header(path)
        allowance.charge(header.memory_bytes, path)
        return header

    first, where = read_charged(paths[0]), label or str(paths[0])
    metadata = first.metadata
    if (parts := metadata.get("split.count") or 1) != len(paths):
        raise ModelError(
            f"{where} belongs to a model of {parts!r:.20} parts, but its name says {len(paths)}. "
            "Keep the parts in one folder, named like model-00001-of-00003.gguf."
        )
    if part := _PARTS_OF_MODELS.get(str(metadata.get("general.architecture"))):
        raise ModelError(f"{where} is only {part}")
    is_pooled = _is_pooled_decoder(metadata)
    family = find_family(_family_name(metadata, is_pooled and may_embed), "gguf", where)
    architecture = metadata["general.architecture"]
    later_tensors = (tensor for path in paths[1:] for tensor in read_charged(path).tensors)
    tensors = ollama.usual_tensors(architecture, by_name(itertools.chain(first.tensors, later_tensors)))

    def read_vector(name: str) -> list[float]:
        tensor = tensors.get(name)
        if not tensor or tensor.encoding not in FLOATS or len(tensor.shape) != 1 or tensor.shape[0] > MAX_VECTOR:
            raise ModelError(f"{where}: the tensor {name} is missing or is not a short vector. Download it again.")
        return np.frombuffer(read_tensor(tensor), FLOATS[tensor.encoding]).astype(np.float32).tolist()

    def read_text() -> TextSpec | None:
        from colibri_jax.text.sources.encoders.from_gguf import encoder_text_from_gguf
        from colibri_jax.text.sources.from_gguf import text_from_gguf

        # Parsed again, so that no source holds a vocabulary.
        keys = ollama.usual_tokenizer(read_header(paths[0]).metadata)
        return encoder_text_from_gguf(keys) if config.is_encoder else text_from_gguf(keys)

    def as_decoder(embedder: Source) -> Source:
        return replace(gguf_source(paths, read_header, read_tensor, label, may_embed=False), name=embedder.name)

    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith((prefix, *UNPREFIXED_KEYS))}
    fields = Fields(ollama.usual_keys(architecture, values), where)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    around_predictor = as_whole_model(shapes)
    with keys_asked() as asked:
        config = family.config_from_gguf(GgufHeader(fields, around_predictor or shapes, read_vector))
    refuse_ignored(fields, asked, GGUF_KEYS)
    if any(name.startswith(GGUF_TOWERS) for name in tensors):
        config = replace(config, is_multimodal=True)
    tensors = with_scales_applied(tensors, family.weights(config))
    text_bytes, is_unigram = _tokenizer_bytes(metadata), metadata.get("tokenizer.ggml.model") == "t5"
    source = Source(gguf_name(paths[0]), "gguf", family, config, tensors, text_bytes, read_text, is_unigram)
    if is_pooled:
        source = replace(source, as_decoder=as_decoder)
    return predictor_source(source) if around_predictor else source


def _is_pooled_decoder(metadata: Mapping[str, Any]) -> bool:
    """One with routed experts stays a language model."""
    architecture = metadata.get("general.architecture")
    is_dense = architecture in EMBEDDING_DECODERS and not metadata.get(f"{architecture}.expert_count")
    return is_dense and metadata.get(f"{architecture}.pooling_type") in POOLING_TYPES


def _family_name(metadata: Mapping[str, Any], is_embedder: bool) -> object:
    architecture = metadata.get("general.architecture")
    if architecture == "modern-bert" and "modern-bert.decision.type" in metadata:
        return "laya"
    return f"{architecture}{EMBEDDER}" if is_embedder else architecture


def gguf_name(path: PurePath) -> str:
    return f"{match[1]}.gguf" if (match := _PART.fullmatch(path.name)) else path.name


def _tokenizer_bytes(metadata: Mapping[str, Any]) -> int:
    """As JSON, each token and each merge gains some ten bytes of quotes, commas and digits."""

    def json_bytes(key: str) -> int:
        items = metadata.get(f"tokenizer.ggml.{key}")
        return sum(len(str(item).encode()) + 10 for item in items) if isinstance(items, list) else 0

    tokens, merges = json_bytes("tokens"), json_bytes("merges")
    if (model := metadata.get("tokenizer.ggml.model")) in ("bert", "t5"):  # No merges. A score is as long as a token.
        return tokens if model == "bert" else 2 * tokens
    return tokens + (merges or 2 * tokens)  # SentencePiece lists no merges; about two are derived for each token.
