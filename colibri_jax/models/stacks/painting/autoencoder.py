"""Qwen-Image 2.1's autoencoder, between pixels with transparency and latents of 16 x 16 pixels each.

Each half is a stack of few layers. Rows stream through all of a layer's convolutions at once, and the whole picture
exists only between layers, where it is small.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.projections import project
from colibri_jax.models.stacks.chunks import Attention, KeysAndValues, attended, cut, gathered, held_rows, padded
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.painting.rows import NORM_EPSILON, Layers, Resampling, Rows, forked
from colibri_jax.models.stacks.stack import CHUNK_ROWS, Floats, Runner, StackConfig, Work
from colibri_jax.models.stacks.towers.tower import Pixels
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.pictures.tokens import Grid

LEVELS = 5  # The size halves from each to the next.
LATENT_PIXELS = 2 ** (LEVELS - 1)
ENCODER_LAYERS, DECODER_LAYERS = 2, 3
RGBA = 4
MAX_BLOCKS = 16
HELD_ROWS_PER_BLOCK = 16  # By its two convolutions, its own shortcut and the level's.


@dataclass(frozen=True, kw_only=True)
class CoderConfig(StackConfig):
    """Of the encoder or of the decoder. `width` is that of the smallest level, which attends."""

    widths: tuple[int, ...]  # What goes into its first level, and what comes out of each.
    frames: tuple[int, ...]  # For each level but the last: by how much it would change a video's length.
    blocks: int  # In each level.
    colours: int
    mean: tuple[float, ...]  # Of each channel of a latent.
    deviation: tuple[float, ...]

    @property
    def channels(self) -> int:
        return len(self.mean)


def encode(run: Runner, config: CoderConfig, pixels: Pixels) -> Floats:
    """Gives a latent for each token, row by row."""

    def shrink(params: Params) -> list[Array]:
        layers = Layers(run, params)
        rows = layers.convolved("conv_in", (row / np.float32(255) * 2 - 1 for row in pixels))
        for level in range(LEVELS - 1):
            how = Resampling(config.widths[level + 1], config.frames[level], 2)
            rows = layers.halved(f"level{level}_resample", *_blocks(layers, config, level, rows), how)
        return list(rows)

    def finish(params: Params) -> Floats:
        layers = Layers(run, params)
        rows, skipped = _blocks(layers, config, LEVELS - 1, _emptying(small))
        rows = layers.with_mean(rows, skipped, Resampling(config.width, 1, 1))
        rows = layers.convolved("conv_out", layers.activated("norm_out", _middle(run, config, params, rows)))
        return np.concatenate([np.asarray(row)[:, : config.channels] for row in layers.pointwise("quant", rows)])

    small = run.layer(0, shrink)
    mean, deviation = np.array([config.mean, config.deviation], np.float32)
    return (run.layer(1, finish) - mean) / deviation


def decode(run: Runner, config: CoderConfig, latents: Floats, grid: Grid, report: Callable[[int, int], None]) -> Pixels:
    """`report` is told how many rows of pixels are done, and how many there are."""
    mean, deviation = np.array([config.mean, config.deviation], np.float32)
    pixels = np.empty((grid.rows * LATENT_PIXELS, grid.columns * LATENT_PIXELS, config.colours), np.uint8)

    def begin(params: Params) -> list[Array]:
        layers, given = Layers(run, params), (latents * deviation + mean).reshape(*grid, -1)
        return list(_middle(run, config, params, layers.convolved("conv_in", layers.pointwise("quant", iter(given)))))

    def grown(layers: Layers, level: int, rows: Rows) -> Rows:
        how = Resampling(config.widths[level + 1], config.frames[level], 2)
        return layers.doubled(f"level{level}_resample", *_blocks(layers, config, level, rows), how)

    def finish(params: Params) -> None:
        layers, rows = Layers(run, params), _emptying(larger)
        for level in range(1, LEVELS - 1):
            rows = grown(layers, level, rows)
        for block in range(config.blocks):
            rows = layers.residual(f"level{LEVELS - 1}_block{block}", rows)
        for index, row in enumerate(layers.convolved("conv_out", layers.activated("norm_out", rows))):
            pixels[index] = np.round(np.clip(np.nan_to_num(np.asarray(row)) * 0.5 + 0.5, 0, 1) * 255)
            report(index + 1, len(pixels))

    small = run.layer(0, begin)
    larger = run.layer(1, lambda params: list(grown(Layers(run, params), 0, _emptying(small))))
    run.layer(2, finish)
    return pixels


def keys_and_values(ops: Ops, config: CoderConfig, params: Params, x: Activations, batch: Batch) -> KeysAndValues:
    _, keys, values = _attention_inputs(ops, params, x, batch)
    return keys, values


def attend(ops: Ops, config: CoderConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues) -> Array:
    """With one head, which is as wide as a row's channels."""
    mixed = attended(ops, _attention_inputs(ops, params, x, batch)[0], held, batch, config.width, config.width**-0.5)
    return ops.add_scaled(x, project(ops, params, mixed, batch, "attn_output")[0], 1.0)


def _attention_inputs(ops: Ops, params: Params, x: Activations, batch: Batch) -> list[Array]:
    (together,) = project(ops, params, ops.rms_norm(x, params["attn_norm"], NORM_EPSILON), batch, "attn_qkv")
    return jnp.split(together, 3, axis=1)


def _blocks(layers: Layers, config: CoderConfig, level: int, rows: Rows) -> tuple[Rows, Rows]:
    """What a level's blocks give, and its input for the shortcut around them."""
    rows, skipped = forked(rows)
    for block in range(config.blocks):
        rows = layers.residual(f"level{level}_block{block}", rows)
    return rows, skipped


def _middle(run: Runner, config: CoderConfig, params: Params, rows: Rows) -> Rows:
    layers = Layers(run, params)
    whole = np.stack(list(layers.residual("middle0", rows)))
    x = whole.reshape(-1, config.width)
    chunks = [each._replace(x=padded(x[each.rows])) for each in cut(len(x))]
    attention = Attention(run, len(x), config.width)
    attention.remember(keys_and_values, params, chunks)
    attention.finish(attend, params, chunks)
    return layers.residual("middle1", iter(gathered(chunks).reshape(whole.shape)))


def _emptying(rows: list[Any]) -> Rows:
    """Each is freed once it has been used."""
    rows.reverse()
    while rows:
        yield rows.pop()


def encoder_weights(config: CoderConfig) -> Iterator[Weight]:
    first, last = Names(0, ("encoder.",)), Names(1, ("encoder.",))
    yield from first.biased("conv_in", (config.widths[0], config.colours, 3, 3), "conv_in")
    for level in range(LEVELS):
        yield from _level_weights(config, first if level < LEVELS - 1 else last, level, "down")
    yield from _middle_weights(config, last)
    yield from _output_weights(last, config.width, 2 * config.channels)  # A mean, and a variance that is not used.
    yield from Names(1, ("",)).biased("quant", (2 * config.channels, 2 * config.channels, 1, 1), "quant_conv")


def decoder_weights(config: CoderConfig) -> Iterator[Weight]:
    first, second, last = (Names(layer, ("decoder.",)) for layer in range(DECODER_LAYERS))
    yield from Names(0, ("",)).biased("quant", (config.channels, config.channels, 1, 1), "post_quant_conv")
    yield from first.biased("conv_in", (config.width, config.channels, 3, 3), "conv_in")
    yield from _middle_weights(config, first)
    for level in range(LEVELS):
        yield from _level_weights(config, last if level else second, level, "up")
    yield from _output_weights(last, config.widths[-1], config.colours)


def _level_weights(config: CoderConfig, names: Names, level: int, way: str) -> Iterator[Weight]:
    (before, after), hf = config.widths[level : level + 2], f"{way}_blocks.{level}"
    for block in range(config.blocks):
        yield from _block_weights(
            names, f"level{level}_block{block}", f"{hf}.resnets.{block}", after if block else before, after
        )
    if level < LEVELS - 1:
        yield from names.biased(f"level{level}_resample", (after, after, 3, 3), f"{hf}.{way}sampler.resample.1")


def _block_weights(names: Names, name: str, hf: str, before: int, after: int) -> Iterator[Weight]:
    for number, inputs in (1, before), (2, after):
        yield _norm_weight(names, f"{name}_norm{number}", f"{hf}.norm{number}", (inputs, 1, 1, 1))
        yield from names.biased(f"{name}_conv{number}", (after, inputs, 3, 3), f"{hf}.conv{number}")
    if before != after:
        yield from names.biased(f"{name}_shortcut", (after, before, 1, 1), f"{hf}.conv_shortcut")


def _middle_weights(config: CoderConfig, names: Names) -> Iterator[Weight]:
    width, hf = config.width, "mid_block.attentions.0"
    for block in range(2):
        yield from _block_weights(names, f"middle{block}", f"mid_block.resnets.{block}", width, width)
    yield _norm_weight(names, "attn_norm", f"{hf}.norm", (width, 1, 1))
    yield from names.biased("attn_qkv", (3 * width, width, 1, 1), f"{hf}.to_qkv")
    yield from names.biased("attn_output", (width, width, 1, 1), f"{hf}.proj")


def _output_weights(names: Names, inputs: int, outputs: int) -> Iterator[Weight]:
    yield _norm_weight(names, "norm_out", "norm_out", (inputs, 1, 1, 1))
    yield from names.biased("conv_out", (outputs, inputs, 3, 3), "conv_out")


def _norm_weight(names: Names, name: str, hf: str, shape: tuple[int, ...]) -> Weight:
    return names.weight(name, shape[:1], "trunk", Origin(f"{hf}.gamma", shape))


def work(config: CoderConfig, grids: Sequence[Grid], decodes: bool) -> Work:
    """For one picture after another."""
    tokens, columns = max(grid.tokens for grid in grids), max(grid.columns for grid in grids)
    scales = [2 ** (level if decodes else LEVELS - 1 - level) for level in range(LEVELS)]  # Against a latent's side.
    levels = list(zip(scales, pairwise(config.widths), strict=True))
    row_floats = [scale * columns * max(widths) for scale, widths in levels]
    token_products = 40 * config.width**2  # In the middle.
    for scale, (before, after) in levels:
        resampled_pixels = 0 if scale == scales[-1] else 4 if decodes else 1 / 4
        token_products += int(9 * scale**2 * after * (before + (2 * config.blocks - 1 + resampled_pixels) * after))
    return Work(
        call_floats=max(14 * max(row_floats), 8 * CHUNK_ROWS * config.width),
        held_floats=HELD_ROWS_PER_BLOCK * config.blocks * sum(row_floats) + 4 * held_rows(tokens) * config.width,
        host_floats=2 * tokens * (config.width + LATENT_PIXELS**2),
        widest_input=9 * max(config.widths),
        heads=1,
        head_width=config.width,
        keys=held_rows(tokens),
        products=sum(grid.tokens for grid in grids) * token_products,
        attention_products=2 * sum(grid.tokens**2 for grid in grids) * config.width,
        passes=len(grids),
    )


def from_hf(fields: Fields) -> tuple[CoderConfig, CoderConfig]:
    """The encoder's and the decoder's."""
    require(fields, "_class_name", ("AutoencoderKLQwenImage21",))
    for key, supported in (
        ("is_residual", (True,)),
        ("patch_size", (1,)),
        ("in_channels", (RGBA,)),
        ("out_channels", (3, RGBA)),
    ):
        require(fields, key, supported)
    fields = fields.with_defaults(dim_mult=[1, 2, 4, 8, 8], temperal_downsample=[False, True, True, True])
    factors, halves_time = fields.items("dim_mult", int), fields.items("temperal_downsample", bool)
    channels, blocks = fields.count("z_dim", 64), fields.count("num_res_blocks", 2, MAX_BLOCKS)
    mean = fields.items("latents_mean", object)
    if len(factors) != LEVELS or min(factors) < 1 or len(halves_time) != LEVELS - 1:
        raise ModelError(f"{fields.where}: dim_mult must have {LEVELS} factors, and temperal_downsample one less.")
    if len(mean) != channels or not all(type(each) in (int, float) and abs(each) < 1e30 for each in mean):
        raise ModelError(f"{fields.where}: latents_mean must be a list of {channels} numbers.")
    shared: dict[str, Any] = {
        "mean": tuple(map(float, mean)),
        "deviation": tuple(fields.numbers("latents_std", channels)),
    }
    frames, base = tuple(2 if each else 1 for each in halves_time), fields.count("base_dim", 96)
    down = tuple(base * factor for factor in (1, *factors))
    up = tuple(fields.count("decoder_base_dim", base) * factor for factor in (factors[-1], *factors[::-1]))
    colours = fields.count("out_channels", RGBA)
    return (
        CoderConfig(
            width=down[-1], layers=ENCODER_LAYERS, widths=down, frames=frames, blocks=blocks, colours=RGBA, **shared
        ),
        CoderConfig(
            width=up[0],
            layers=DECODER_LAYERS,
            widths=up,
            frames=frames[::-1],
            blocks=blocks + 1,
            colours=colours,
            **shared,
        ),
    )
