"""Qwen-Image 2.1: six stacks that take turns, as the layers of one model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from colibri_jax.errors import ModelError
from colibri_jax.models.families.qwen import QwenConfig
from colibri_jax.models.families.qwen3_vl import QWEN3_VL
from colibri_jax.models.family import MAX_LAYERS, ModelConfig
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.stacks.painting import autoencoder, denoiser, text_encoder
from colibri_jax.models.stacks.painting.autoencoder import LATENT_PIXELS, CoderConfig
from colibri_jax.models.stacks.painting.denoiser import DenoiserConfig
from colibri_jax.models.stacks.painting.schedule import Schedule
from colibri_jax.models.stacks.stack import StackConfig, StackFamily, Work
from colibri_jax.models.stacks.towers import qwen, tower
from colibri_jax.models.stacks.towers.qwen import QwenTowerConfig
from colibri_jax.models.weights import Weight
from colibri_jax.pictures.tokens import Grid

PIPELINE = "QwenImage21Pipeline"
TOKEN_PIXELS = 2 * LATENT_PIXELS  # The side of what the text encoder takes as one token. Sizes are multiples of it.
USUAL_SIDE = 1024
MAX_PROMPT_TOKENS = 4096


class Part(StrEnum):
    """In the order of their turns."""

    TOWER = "vision tower"
    TEXT_ENCODER = "text encoder"
    ENCODER = "image encoder"
    CONDITIONER = "conditioner"
    DENOISER = "denoiser"
    DECODER = "image decoder"


class Stack(NamedTuple):
    config: ModelConfig
    layers: range  # Of the whole model.


class Sketch(NamedTuple):
    """All of a request that decides its memory and its time. A grid is of latents."""

    grid: Grid
    steps: int
    text_tokens: int  # Of its longest prompt.
    prompts: int = 1  # Two with guidance.
    edited: tuple[Grid, ...] = ()
    decoding_bytes: int = 0  # The most for any of those pictures.

    @property
    def prefix_rows(self) -> int:
        return self.text_tokens + sum(grid.tokens for grid in self.edited)


@dataclass(frozen=True, kw_only=True)
class PainterConfig(StackConfig):
    """`vocabulary` and `width` are the text encoder's, and `layers` counts those of all stacks."""

    tower: QwenTowerConfig
    text: QwenConfig
    encoder: CoderConfig
    denoiser: DenoiserConfig
    decoder: CoderConfig
    schedule: Schedule
    has_gguf_denoiser: bool = False

    @cached_property
    def stacks(self) -> dict[Part, Stack]:
        conditioner = replace(self.denoiser, layers=1)
        found, first = {}, 0
        for part, config in zip(
            Part, (self.tower, self.text, self.encoder, conditioner, self.denoiser, self.decoder), strict=True
        ):
            found[part] = Stack(config, range(first, first := first + config.layers))
        return found

    def kept_floats(self, sketch: Sketch) -> int:
        """Of the prefixes' keys and values."""
        return 2 * sketch.prompts * sketch.prefix_rows * self.denoiser.layers * self.denoiser.width

    def carried_floats(self, sketch: Sketch, part: Part) -> int:
        """What earlier turns leave for later ones, and what this one adds to that."""
        edited = sum(grid.tokens for grid in sketch.edited)
        floats = edited * LATENT_PIXELS**2 + (edited + sketch.grid.tokens) * self.denoiser.channels
        floats += sketch.prompts * sketch.text_tokens * (self.width + self.denoiser.width)
        floats += denoiser.MODULATIONS * (sketch.steps + 1) * self.denoiser.width
        if part in (Part.TOWER, Part.TEXT_ENCODER):
            floats += (self.tower.planes + 2) * (edited // 4 + sketch.text_tokens) * self.width
        return floats

    def work(self, sketch: Sketch) -> dict[Part, Work]:
        """Of the stacks that have a turn."""
        found, prompts = {}, sketch.prompts
        seen = [Grid(grid.rows // 2, grid.columns // 2) for grid in sketch.edited]
        if seen:
            largest = tower.work(self.tower, max(seen, key=lambda grid: grid.tokens))
            products = {name: len(seen) * getattr(largest, name) for name in ("products", "attention_products")}
            found[Part.TOWER] = replace(largest, passes=len(seen), **products)
        found[Part.TEXT_ENCODER] = text_encoder.work(
            self.text, sketch.text_tokens + sum(each.tokens for each in seen), prompts
        )
        if seen:
            found[Part.ENCODER] = autoencoder.work(self.encoder, sketch.edited, decodes=False)
        found[Part.CONDITIONER] = denoiser.conditioner_work(self.denoiser, sketch.text_tokens, sketch.steps)
        found[Part.DENOISER] = denoiser.work(
            self.denoiser, sketch.grid.tokens, sketch.prefix_rows, prompts, sketch.steps
        )
        found[Part.DECODER] = autoencoder.work(self.decoder, [sketch.grid], decodes=True)
        return found


def grid_of(size: tuple[int, int]) -> Grid:
    """For a width and a height."""
    return Grid(size[1] // LATENT_PIXELS, size[0] // LATENT_PIXELS)


def size_of(grid: Grid) -> tuple[int, int]:
    return grid.columns * LATENT_PIXELS, grid.rows * LATENT_PIXELS


def size_like(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The same shape, with about the area of a square of this side."""
    ratio = size[0] / size[1]
    width = math.sqrt(side * side * ratio)
    columns, rows = (max(round(length / TOKEN_PIXELS), 1) for length in (width, width / ratio))
    return columns * TOKEN_PIXELS, rows * TOKEN_PIXELS


# For each stack, its weights and the folder that has them.
_SOURCES: dict[Part, tuple[Callable[[Any], Iterator[Weight]], str]] = {
    Part.TOWER: (qwen.weights, "text_encoder/"),
    Part.TEXT_ENCODER: (text_encoder.weights, "text_encoder/"),
    Part.ENCODER: (autoencoder.encoder_weights, "vae/"),
    Part.CONDITIONER: (denoiser.conditioner_weights, "transformer/"),
    Part.DENOISER: (denoiser.weights, "transformer/"),
    Part.DECODER: (autoencoder.decoder_weights, "vae/"),
}


def weights(config: PainterConfig) -> Iterator[Weight]:
    """Only the two large stacks are quantized. The others are small, and an error there goes straight to the pixels."""
    quantized = {Part.TEXT_ENCODER} if config.has_gguf_denoiser else {Part.TEXT_ENCODER, Part.DENOISER}
    for part, (own_config, layers) in config.stacks.items():
        own_weights, folder = _SOURCES[part]
        for weight in own_weights(own_config):
            origins = tuple(each._replace(tensor=folder + each.tensor) for each in weight.origins["safetensors"])
            layer = None if weight.layer is None else layers[weight.layer]
            yield weight._replace(origins={"safetensors": origins}, layer=layer, keeps_encoding=part not in quantized)


def from_components(index: Fields, components: dict[str, Fields]) -> PainterConfig:
    """From model_index.json, and each component's config by its folder. The text encoder's has its processor's."""
    for fields in components.values():
        require(fields, "quantization_config", (None,))
    require(components["text_encoder"], "model_type", ("qwen3_vl",))
    text, seeing = QWEN3_VL.config_from_hf(components["text_encoder"]), qwen.from_hf(components["text_encoder"])
    denoising, (encoder, decoder) = denoiser.from_hf(components["transformer"]), autoencoder.from_hf(components["vae"])
    layers = seeing.layers + text.layers + encoder.layers + 1 + denoising.layers + decoder.layers
    if (denoising.text_width, denoising.channels) != (text.width, decoder.channels) or layers > MAX_LAYERS:
        raise ModelError(
            f"{index.where}: the denoiser does not fit the text encoder or the autoencoder. Check the folders."
        )
    return PainterConfig(
        vocabulary=text.vocabulary,
        width=text.width,
        layers=layers,
        max_context=MAX_PROMPT_TOKENS,
        tower=seeing,
        text=text,
        encoder=encoder,
        denoiser=denoising,
        decoder=decoder,
        schedule=Schedule.from_hf(components["scheduler"], index),
    )


def _only_from_components(header: Fields | GgufHeader) -> NoReturn:
    raise ModelError("Qwen-Image is read from a diffusers folder, which has model_index.json.")


FAMILY = StackFamily(
    model_type="qwen_image_21",
    gguf_architecture="qwen_image_21",
    config_class=PainterConfig,
    config_from_hf=_only_from_components,
    config_from_gguf=_only_from_components,
    weights=weights,
    # The language model's head, and the autoencoder's convolutions over time.
    spare_tensors=r"text_encoder/(lm_head|model\.(language_model\.)?norm)\.weight|vae/.*\.time_conv\..*",
)
