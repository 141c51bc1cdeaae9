"""A folder as diffusers saves it, as one source. A tensor's name starts with its component's folder."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.header import Fields
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.from_safetensors import SMALL_FILES, TOKENIZER, prefixed
from colibri_jax.store.sources.gguf_header import GgufFile
from colibri_jax.store.sources.model_files import ModelFiles
from colibri_jax.store.sources.source import Source, Tensor, by_name, read_floats
from colibri_jax.store.sources.towers import with_processor
from colibri_jax.text.spec import TextSpec

PIPELINE_INDEX = "model_index.json"
_CONFIGS = {
    "text_encoder": "config.json",
    "transformer": "config.json",
    "vae": "config.json",
    "scheduler": "scheduler_config.json",
}
_WEIGHTS = {"text_encoder": "model", "transformer": "diffusion_pytorch_model", "vae": "diffusion_pytorch_model"}
_PROCESSOR = "processor/"
_COMFY_PREFIX = "model.diffusion_model."
_COMFY_SHAPE = "comfy.gguf.orig_shape."  # Then a tensor's name.


def pipeline_source(name: str, files: ModelFiles, denoiser: tuple[ModelFiles, Sequence[str]] | None = None) -> Source:
    """`denoiser` is where a GGUF lies, and its parts. The folder's own denoiser then needs only its config."""
    from colibri_jax.models.stacks.painting import qwen_image

    index = files.fields(PIPELINE_INDEX)
    if (kind := index.get("_class_name")) != qwen_image.PIPELINE:
        raise ModelError(f"{name} is a {kind!r:.60} of diffusers, which is not supported. {qwen_image.PIPELINE} is.")
    components: dict[str, Fields] = {part: files.fields(f"{part}/{file}") for part, file in _CONFIGS.items()}
    components["text_encoder"] = with_processor(components["text_encoder"], files, _PROCESSOR)
    config = replace(qwen_image.from_components(index, components), has_gguf_denoiser=bool(denoiser))

    def tensors_of(part: str) -> Iterator[Tensor]:
        if denoiser and part == "transformer":
            return chain.from_iterable(_as_in_diffusers(denoiser[0].gguf(file)) for file in denoiser[1])
        return chain.from_iterable(map(files.safetensors, files.shards(f"{part}/{_WEIGHTS[part]}")))

    def read_text() -> TextSpec | None:
        from colibri_jax.text.sources.from_folder import text_from_folder

        return text_from_folder(files.folder / _PROCESSOR, generates=False)

    tensors = by_name(chain.from_iterable(prefixed(tensors_of(part), f"{part}/") for part in _WEIGHTS))
    for file in SMALL_FILES:
        if file == TOKENIZER or files.has(_PROCESSOR + file):
            files.small(_PROCESSOR + file)
    text_bytes = (files.folder / _PROCESSOR / TOKENIZER).stat().st_size
    return Source(name, "safetensors", qwen_image.FAMILY, config, tensors, text_bytes, read_text)


def _as_in_diffusers(file: GgufFile) -> Iterator[Tensor]:
    """ComfyUI's converter folds a matrix of short rows into rows of 256, and notes the shape that it had."""
    for stored in file.tensors:
        tensor = replace(stored, name=stored.name.removeprefix(_COMFY_PREFIX))
        shape = file.metadata.get(_COMFY_SHAPE + stored.name)
        if shape is None or stored.encoding not in ENCODINGS:
            yield tensor
            continue
        is_shape = isinstance(shape, list) and len(shape) == 2 and all(type(side) is int and side > 0 for side in shape)
        if not is_shape or math.prod(shape) != math.prod(stored.shape):
            raise ModelError(
                f"{stored.path} says that {stored.name:.120}, of the shape {stored.shape}, was {shape!r:.60}. "
                "Download it again."
            )
        yield replace(tensor, shape=tuple(shape), encoding="f32", assembly=_Unfolded((stored,), shape[1]))


@dataclass(frozen=True)
class _Unfolded:
    """As floats, since an encoding's group may span several of the true rows."""

    pieces: tuple[Tensor]
    columns: int

    def rows(self, first: int, count: int) -> Bytes:
        return self.floats(first, count).view(np.uint8)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        (stored,), values = self.pieces, count * self.columns
        first_stored, skipped = divmod(first * self.columns, stored.shape[-1])
        found = read_floats(stored, first_stored, math.ceil((skipped + values) / stored.shape[-1]))
        return found.reshape(-1)[skipped : skipped + values].reshape(count, self.columns)
