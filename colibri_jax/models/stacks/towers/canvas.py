"""For towers that keep a picture's proportions, and fill what it leaves of its last tokens."""

from bisect import bisect_right
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from colibri_jax.models.stacks.towers.tower import CHANNELS, Pixels, TowerConfig
from colibri_jax.pictures.tokens import Grid

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # The width and the height in pixels.


def covering(config: TowerConfig, size: Size) -> Grid:
    side = config.patch * config.merge
    return Grid(rows=-(-size[1] // side), columns=-(-size[0] // side))


def shrunk(size: Size, grid_of: Callable[[Size], Grid], most_tokens: int) -> Size:
    """The largest size of these proportions, and no larger than this one, that takes no more tokens."""

    def with_longer_side(pixels: int) -> Size:
        width, height = (max(side * pixels // max(size), 1) for side in size)
        return width, height

    lengths = range(1, max(size) + 1)
    return with_longer_side(bisect_right(lengths, most_tokens, key=lambda each: grid_of(with_longer_side(each)).tokens))


def scaled(config: TowerConfig, image: "Image", size: Size) -> Pixels:
    return np.asarray(image.resize(size, config.resample))


def on_black(config: TowerConfig, pixels: Pixels, grid: Grid) -> Pixels:
    """The picture lies at the top left."""
    width, height = config.size_of(grid)
    canvas = np.zeros((height, width, CHANNELS), np.uint8)
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
    return canvas
