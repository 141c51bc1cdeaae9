"""A folder as diffusers saves it, as one source. A tensor's name starts with its component's folder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.store.sources.from_safetensors import SMALL_FILES, TOKENIZER, prefixed
from colibri_jax.store.sources.model_files import ModelFiles
from colibri_jax.store.sources.source import Source, Tensor, by_name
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
            found = chain.from_iterable(denoiser[0].gguf(file).tensors for file in denoiser[1])
            return (replace(tensor, name=tensor.name.removeprefix(_COMFY_PREFIX)) for tensor in found)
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
