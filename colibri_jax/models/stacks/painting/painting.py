"""From prompts and noise to pixels: the turns of Qwen-Image's stacks, in order."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from colibri_jax.errors import ModelError
from colibri_jax.models.family import Params
from colibri_jax.models.stacks.chunks import Attention, mapped
from colibri_jax.models.stacks.painting import autoencoder, denoiser, text_encoder
from colibri_jax.models.stacks.painting.denoiser import Denoiser, Keeper, Modulation, Segment
from colibri_jax.models.stacks.painting.qwen_image import PainterConfig, Part, Sketch
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import qwen
from colibri_jax.models.stacks.towers.tower import Pixels
from colibri_jax.pictures.tokens import pictures_in

# The words that the model was trained with. The system's turn is read, and its states are dropped.
SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
USER_TURN = "<|im_start|>user\n{pictures}{prompt}<|im_end|>\n<|im_start|>assistant\n"
PICTURE = "<image{number}>{mark}"


@dataclass(frozen=True)
class Canvas:
    """One request, ready to compute."""

    sketch: Sketch
    prompts: Sequence[Sequence[int]]  # With guidance, the second says what to avoid.
    system_tokens: int
    guidance: float
    noise: Floats  # `[tokens, channels]`
    edited: Sequence[Pixels]  # With transparency,
    edited_on_white: Sequence[Pixels]  # and without.


class Studio(Protocol):
    """What the engine gives a painting."""

    keeper: Keeper

    def turn(self, part: Part) -> AbstractContextManager[Runner]: ...

    def stepped(self, steps: int, latents: Floats) -> None:
        """So many steps are done."""

    def decoded(self, rows: int, total: int) -> None: ...


def paint(studio: Studio, config: PainterConfig, canvas: Canvas) -> Pixels:
    sketch = canvas.sketch
    texts = _read_prompts(studio, config, canvas)
    edited: list[Segment] = []
    if canvas.edited:
        with studio.turn(Part.ENCODER) as run:
            pictures = zip(canvas.edited, sketch.edited, strict=True)
            edited = [Segment(autoencoder.encode(run, config.encoder, pixels), grid) for pixels, grid in pictures]

    levels = config.schedule.levels(sketch.steps, sketch.grid.tokens)
    with studio.turn(Part.CONDITIONER) as run:
        modulations, texts = run.layer(0, partial(_condition, run, config, levels, texts))

    with studio.turn(Part.DENOISER) as run:
        prefixes = [list(_interleaved(runs, edited)) for runs in texts]
        latents = _denoise(studio, run, config, canvas, prefixes, levels, modulations)

    with studio.turn(Part.DECODER) as run:
        return autoencoder.decode(run, config.decoder, latents, sketch.grid, studio.decoded)


def _read_prompts(studio: Studio, config: PainterConfig, canvas: Canvas) -> list[list[Floats]]:
    """For each prompt, the states of its runs of text: before, between and after the pictures."""
    seen, texts = [], []
    if canvas.edited:
        with studio.turn(Part.TOWER) as run:
            seen = [qwen.encode(run, config.tower, pixels) for pixels in canvas.edited_on_white]
    with studio.turn(Part.TEXT_ENCODER) as run:
        for tokens in canvas.prompts:
            states, pictures = text_encoder.encode(run, config.text, config.tower, tokens, seen), pictures_in(tokens)
            starts = [canvas.system_tokens, *(placed.stop for placed in pictures)]
            stops = [*(placed.start for placed in pictures), len(tokens)]
            texts.append([states[start:stop].copy() for start, stop in zip(starts, stops, strict=True)])
    return texts


def _condition(
    run: Runner, config: PainterConfig, levels: Floats, texts: list[list[Floats]], params: Params
) -> tuple[list[Modulation], list[list[Floats]]]:
    def projected(states: Floats) -> Floats:
        return mapped(
            run, denoiser.project_text, params, states, np.empty((len(states), config.denoiser.width), np.float32)
        )

    return denoiser.modulations(run, config.denoiser, levels, params), [list(map(projected, runs)) for runs in texts]


def _interleaved(runs: Sequence[Floats], edited: Sequence[Segment]) -> Iterator[Segment]:
    yield Segment(runs[0])
    for picture, text in zip(edited, runs[1:], strict=True):
        yield from (picture, Segment(text))


def _denoise(
    studio: Studio,
    run: Runner,
    config: PainterConfig,
    canvas: Canvas,
    segments: Sequence[Sequence[Segment]],
    levels: Floats,
    modulations: Sequence[Modulation],
) -> Floats:
    grid, latents, own = canvas.sketch.grid, canvas.noise, config.denoiser
    prefixes = [denoiser.read_prefix(run, own, each, modulations[-1], studio.keeper) for each in segments]
    attention = Attention(run, grid.tokens, own.width, max(prefix.rows for prefix in prefixes))
    wanted, *avoided = (Denoiser(run, own, prefix, grid, studio.keeper, attention) for prefix in prefixes)
    studio.stepped(0, latents)
    for step in range(canvas.sketch.steps):
        velocity = wanted.velocity(latents, modulations[step])
        for other in avoided:
            away = other.velocity(latents, modulations[step])
            velocity = away + np.float32(canvas.guidance) * (velocity - away)
        latents = latents + (levels[step + 1] - levels[step]) * velocity
        if not np.isfinite(latents).all():
            raise ModelError("The denoiser gave values that are not finite. Its weights may be damaged.")
        studio.stepped(step + 1, latents)
    return latents
