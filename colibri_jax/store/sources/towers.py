"""A language model's vision tower as a source of its own: from its safetensors, an mmproj file or Ollama's GGUF."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.registry import find_family
from colibri_jax.models.stacks.registry import PROJECTORS, TOWERS, stack_named, tower_name
from colibri_jax.store.sources import ollama_towers
from colibri_jax.store.sources.folder_layouts import CONFIG
from colibri_jax.store.sources.gguf_header import GgufFile
from colibri_jax.store.sources.model_files import ModelFiles
from colibri_jax.store.sources.source import Source, Tensor, by_name

NAME_ENDING = " (vision)"
MMPROJ_ARCHITECTURE = "clip"
_SOUND = ("a.", "mm.a.")  # Start the names of an audio tower's tensors, which may share the file.


class NoTowerError(ModelError):
    """The model has no vision tower that can be used."""


def tower_in_folder(name: str, files: ModelFiles) -> Source:
    """Only the shards that hold the tower are read."""
    fields = files.fields(CONFIG)
    language_model = find_family(model_type := fields.get("model_type"), "safetensors", fields.where)
    family = stack_named(TOWERS.get(model_type) or tower_name(language_model))
    if not family or not fields.get("vision_config"):
        raise NoTowerError(f"{fields.where} describes no vision tower that is supported.")
    config, own = family.config_from_hf(with_processor(fields, files)), re.compile(family.tensors)
    tensors = (tensor for shard in files.shards("model", own) for tensor in files.safetensors(shard))
    if not (found := by_name(tensor for tensor in tensors if own.match(tensor.name))):
        raise NoTowerError(f"{files.label} lacks the weights of its vision tower.")
    return Source(name + NAME_ENDING, "safetensors", family, config, found, 0, lambda: None)


def tower_in_mmproj(name: str, files: ModelFiles, file: str) -> Source:
    header, where = files.gguf(file), f"{files.label}/{file}"
    if header.metadata.get("general.architecture") != MMPROJ_ARCHITECTURE:
        raise ModelError(f"{where} is no mmproj file. Give --vision the file that has mmproj in its name.")
    return _of_mmproj(name, header, where)


def tower_in_gguf(name: str, files: ModelFiles, file: str) -> Source:
    """Ollama keeps it in the language model's file, or in an mmproj file whose name does not say so."""
    header, where = files.gguf(file), f"{files.label}/{file}"
    if header.metadata.get("general.architecture") == MMPROJ_ARCHITECTURE:
        return _of_mmproj(name, header, where)
    if not (found := ollama_towers.as_mmproj(header, where)):
        raise NoTowerError(
            f"{where} holds no vision tower that is read, and no mmproj file beside it goes with it. "
            "Give --vision its mmproj file."
        )
    source = _source(name, found.fields, found.tensors)
    return replace(source, config=replace(source.config, **found.config_changes))


def _of_mmproj(name: str, header: GgufFile, where: str) -> Source:
    fields = Fields({key.removeprefix("clip."): value for key, value in header.metadata.items()}, where)
    return _source(name, fields, by_name(tensor for tensor in header.tensors if not tensor.name.startswith(_SOUND)))


def _source(name: str, fields: Fields, tensors: Mapping[str, Tensor]) -> Source:
    """From the keys and the tensors of an mmproj file."""
    projector = fields.get("vision.projector_type") or fields.get("projector_type")
    if not isinstance(projector, str) or projector not in PROJECTORS:
        raise NoTowerError(
            f"{fields.where} has the projector {projector!r:.40}; these are read: {', '.join(PROJECTORS)}."
        )

    def read_vector(tensor: str) -> NoReturn:
        raise AssertionError(f"A tower's config is made without reading {tensor}.")

    family = stack_named(PROJECTORS[projector])
    config = family.config_from_gguf(
        GgufHeader(fields, {key: each.shape for key, each in tensors.items()}, read_vector)
    )
    return Source(name + NAME_ENDING, "gguf", family, config, tensors, 0, lambda: None)


def with_processor(config: Fields, files: ModelFiles, folder: str = "") -> Fields:
    """With the image processor's settings as a section. transformers has saved them in either of two files."""
    nested, alone = f"{folder}processor_config.json", f"{folder}preprocessor_config.json"
    settings = files.fields(nested).get("image_processor") if files.has(nested) else None
    if settings is None and files.has(alone):
        settings = files.fields(alone).values
    return Fields({**config.values, "image_processor": settings or {}}, config.where)
