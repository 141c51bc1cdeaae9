"""What a vision tower gives the engine: how large it wants a picture, and a vector for each of its tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.family import MAX_LAYERS
from colibri_jax.models.header import Fields, require
from colibri_jax.models.stacks.chunks import Attention, Chunk, KeysAndValues, gathered, held_rows, mapped, padded_rows
from colibri_jax.models.stacks.stack import CHUNK_ROWS, Floats, Runner, StackConfig, StackFamily, Work
from colibri_jax.models.transformer import MAX_HEAD_WIDTH
from colibri_jax.pictures.tokens import Grid, Placed

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]  # `[height, width, channels]`
Layout = Sequence[int | str]  # A picture's tokens in order: so many vectors, or the spelling of a separator.

CHANNELS = 3
BILINEAR, BICUBIC = 2, 3  # As Pillow and transformers number them.
MAX_PATCH, MAX_MERGE = 256, 16


@dataclass(frozen=True, kw_only=True)
class TowerConfig(StackConfig):
    """Layer 0 embeds the patches, `depth` blocks follow, and the last layers project to the language model."""

    depth: int
    heads: int
    hidden_width: int
    norm_epsilon: float
    output_width: int
    patch: int  # Pixels along a patch's side,
    merge: int  # and patches along a token's.
    usual_tokens: int  # The most that its publisher's processor makes of a picture.
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    resample: int
    is_bidirectional: bool = False  # Whether the tokens of a picture see each other in the language model.
    # For the language model's rotary pairs: how many turn with time, row and column. Empty if it has one axis.
    sections: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.width % self.heads or self.head_width > MAX_HEAD_WIDTH or self.layers > MAX_LAYERS:
            raise ModelError(
                f"A vision tower of width {self.width} cannot have {self.heads} heads and {self.layers} layers."
            )

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def planes(self) -> int:
        """A token's first vector stands for its embedding. Any others are added after the first layers."""
        return 1

    @property
    def widest_in_projector(self) -> int:
        """Of the values between a token's merged patches and its vector, where they may be wider than both."""
        return 0

    def require_pairs_for_two_axes(self) -> None:
        """For a tower that turns half of each head by the row, and half by the column."""
        if self.head_width % 4:
            raise ModelError(f"The vision tower has heads of {self.head_width} values, and needs a multiple of 4.")

    def rows_of(self, grid: Grid) -> tuple[int, int]:
        """How many rows go through a block, and how many of them each one attends to."""
        patches = grid.tokens * self.merge**2
        return patches, patches

    def size_of(self, grid: Grid) -> tuple[int, int]:
        """The width and the height in pixels."""
        return grid.columns * self.patch * self.merge, grid.rows * self.patch * self.merge


class Marks(NamedTuple):
    """The spellings of the tokens before and after a picture, and of the one whose rows of tables it takes."""

    opening: str  # May be empty.
    closing: str
    stand_in: str


C = TypeVar("C", bound=TowerConfig)


def stretched(config: TowerConfig, image: "Image", grid: Grid) -> Pixels:
    return np.asarray(image.resize(config.size_of(grid), config.resample))


def unbroken(config: TowerConfig, grid: Grid) -> Layout:
    return (grid.tokens,)


@dataclass(frozen=True, kw_only=True)
class TowerFamily(StackFamily[C]):
    """`config_from_hf` gets a whole config.json, with the processor's settings as the section `image_processor`."""

    gguf_architecture: str = "clip"
    tensors: str  # An expression for the start of its tensors' names, among the language model's.
    marks: Marks
    grid: Callable[[C, int, int, int], Grid]  # For a width, a height, and the most tokens.
    encode: Callable[[Runner, C, Pixels], Floats]  # Gives `[planes, tokens, output_width]`.
    scale: Callable[[C, "Image", Grid], Pixels] = stretched  # From a picture in RGB to what `encode` takes.
    layout: Callable[[C, Grid], Layout] = unbroken
    separators: tuple[str, ...] = ()  # All that a layout may have.
    mark_tokens: tuple[str, ...] = ()  # If a mark has several: all that the marks need of the tokenizer.
    reframe: Callable[[Sequence[str]], Sequence[str]] = list  # Changes a rendered prompt's texts around its pictures.


class Patches(NamedTuple):
    """A picture's patches. Those of one token are neighbours."""

    pixels: NDArray[np.uint8]  # `[patches, patch, patch, channels]`
    rows: NDArray[np.int32]
    columns: NDArray[np.int32]

    @classmethod
    def of(cls, config: TowerConfig, pixels: Pixels) -> "Patches":
        patch, merge = config.patch, config.merge
        rows, columns = (side // (patch * merge) for side in pixels.shape[:2])
        squares = pixels.reshape(rows, merge, patch, columns, merge, patch, CHANNELS).transpose(0, 3, 1, 4, 2, 5, 6)
        token_row, token_column, row, column = np.indices(squares.shape[:4], np.int32).reshape(4, -1)
        return cls(squares.reshape(-1, patch, patch, CHANNELS), token_row * merge + row, token_column * merge + column)

    def normalized(self, config: TowerConfig, which: slice) -> Floats:
        mean, deviation = np.array([config.mean, config.deviation], np.float32)
        return (self.pixels[which] / np.float32(255) - mean) / deviation


def channels_first(patches: Floats) -> Floats:
    """Flat, as a convolution's kernel is."""
    return patches.transpose(0, 3, 1, 2).reshape(len(patches), -1)


def averaged(config: TowerConfig, x: Floats) -> Floats:
    """Over the patches of each token."""
    return x.reshape(-1, config.merge**2, x.shape[1]).mean(axis=1)


def through_blocks(
    run: Runner,
    config: TowerConfig,
    keys_and_values: Callable[..., KeysAndValues],
    block: Callable[..., Array],
    chunks: list[Chunk],
) -> Floats:
    """Every row, after the last block. The keys and values go first, to make room for the result."""
    attention = Attention(run, chunks[-1].rows.stop, config.width)
    for _, layer in blocks_of(config):
        attention.through(layer, keys_and_values, block, chunks)
    del attention
    return gathered(chunks)


def merged(config: TowerConfig, x: Floats) -> Floats:
    """The patches of each token, one after another."""
    return x.reshape(-1, config.merge**2 * config.width)


def projected(run: Runner, config: TowerConfig, projector: Callable[..., Array], x: Floats) -> Floats:
    """The last layer, on a row for each token. Gives the one plane."""
    vectors = np.empty((len(x), config.output_width), np.float32)
    return run.layer(config.layers - 1, partial(mapped, run, projector, x=x, out=vectors))[None]


def work(config: TowerConfig, grid: Grid) -> Work:
    (patches, attended_patches), width = config.rows_of(grid), config.width
    merged_width, patch_values = width * config.merge**2, 2 * CHANNELS * config.patch**2
    in_block = 8 * width + 4 * config.hidden_width
    in_ends = 3 * max(merged_width, patch_values) + 2 * config.widest_in_projector + config.output_width
    pixel_floats = patches * config.patch**2 * 3  # As Pillow has them, as an array, and as patches.
    return Work(
        call_floats=CHUNK_ROWS * max(in_block, in_ends),
        held_floats=(config.planes * padded_rows(patches) + 2 * held_rows(patches)) * width,
        host_floats=patches * (width + 4 * config.head_width) + pixel_floats + CHUNK_ROWS * in_ends,
        widest_input=max(merged_width, patch_values, config.hidden_width, config.widest_in_projector),
        heads=config.heads,
        head_width=config.head_width,
        keys=held_rows(patches),
        products=patches * config.depth * width * (4 * width + 2 * config.hidden_width),
        attention_products=2 * config.depth * patches * attended_patches * width,
    )


def pair_positions(config: TowerConfig, pairs: int, indices: NDArray[np.int32], pictures: Sequence[Placed]) -> Any:
    """For these tokens of a sequence, the position by which each of the language model's rotary pairs turns.

    The pairs take the three axes in turn. A picture lies at one time, and the text goes on after its longer side.
    """
    starts, rows, columns = np.array([(-1, 1, 1), *((each.start, *each.grid) for each in pictures)]).T
    saved = np.cumsum(rows * columns - np.maximum(rows, columns))  # The positions that pictures have saved so far.
    latest = np.maximum(np.searchsorted(starts, indices, side="right") - 1, 0)
    offsets = indices - starts[latest]
    axes = np.repeat((indices - saved[latest])[:, None], 3, axis=1)
    inside = (latest > 0) & (offsets < (rows * columns)[latest])
    own, (row, column) = latest[inside], np.divmod(offsets[inside], columns[latest[inside]])
    axes[inside] = (starts[own] - saved[own - 1])[:, None] + np.stack([0 * row, row, column], axis=1)
    turns, axis = np.divmod(np.arange(pairs), 3)
    return axes[:, np.where(turns < np.array(config.sections)[axis], axis, 0)]


def processing_from_hf(processor: Fields, mean: float, deviation: float, resample: int) -> dict[str, Any]:
    """The arguments are the defaults."""
    for key in "do_resize", "do_rescale":
        require(processor, key, (True,))
    require(processor, "resample", range(6))
    if abs(processor.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise ModelError(f"{processor.where}: a rescale_factor other than 1/255 is not supported.")
    if processor.get("do_normalize", deviation != 1):
        found = _colours(processor, "image_mean", mean), _colours(processor, "image_std", deviation)
    else:
        found = (0.0,) * CHANNELS, (1.0,) * CHANNELS
    return {"mean": found[0], "deviation": found[1], "resample": processor.get("resample", resample)}


def sizes_from_gguf(fields: Fields) -> dict[str, Any]:
    """All of a `TowerConfig` that every mmproj file spells alike."""
    return {
        "width": fields.count("vision.embedding_length"),
        "depth": fields.count("vision.block_count", most=MAX_LAYERS),
        "heads": fields.count("vision.attention.head_count"),
        "hidden_width": fields.count("vision.feed_forward_length"),
        "norm_epsilon": fields.number("vision.attention.layer_norm_epsilon", 1e-6),
        "output_width": fields.count("vision.projection_dim"),
        "patch": fields.count("vision.patch_size", most=MAX_PATCH),
        "mean": _colours(fields, "vision.image_mean", 0.5),
        "deviation": _colours(fields, "vision.image_std", 0.5),
    }


def blocks_of(config: TowerConfig) -> Iterator[tuple[int, int]]:
    """Each block's number in a source, and its layer."""
    return ((number, number + 1) for number in range(config.depth))


def _colours(fields: Fields, key: str, default: float) -> tuple[float, ...]:
    value = fields.get(key, default)
    values = value if isinstance(value, list) else [value] * CHANNELS
    least = 1e-6 if key.endswith("std") else -1e6
    if len(values) != CHANNELS or not all(type(each) in (int, float) and least <= each < 1e6 for each in values):
        raise ModelError(f"{fields.where}: {key} is {value!r:.60}; it must have a number for each of three colours.")
    return tuple(map(float, values))
