"""A picture within a conversation, and within a prompt's tokens.

In a message it is a *mark*: a short text that names its digest, and so passes through any chat template. In a prompt it
is a run of ids that no vocabulary reaches. They are drawn from its content, so whatever compares tokens to reuse a
prefix tells pictures apart. Some towers have *separators* within that run: ordinary tokens between rows or tiles.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.pictures.picture import Picture

FIRST_ID = 1 << 30
# One id has 30 bits of the digest, which two pictures may be made to share. So many together cannot be.
TELLING_TOKENS = 4

Pictures = Mapping[str, Picture]  # By their marks.

_MARK = re.compile(r"(\[picture [0-9a-f]{32}\])")


class Grid(NamedTuple):
    """Of a picture's tokens, which go row by row."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Placed(NamedTuple):
    picture: Picture
    grid: Grid
    start: int
    stop: int
    separators: tuple[int, ...] = ()  # Counted from `start`.

    @property
    def vector_positions(self) -> NDArray[np.intp]:
        """For each of the tower's vectors, the position of its token."""
        return np.delete(np.arange(self.start, self.stop), self.separators)

    @property
    def telling_stop(self) -> int:
        """A prefix that ends here or later is of this picture and of no other."""
        return int(self.vector_positions[:TELLING_TOKENS][-1]) + 1


class FirstToken(int):
    """It carries its picture along, so that a prompt stays a list of ids."""

    picture: Picture
    grid: Grid
    length: int
    separators: tuple[int, ...]

    def placed_at(self, start: int) -> Placed:
        return Placed(self.picture, self.grid, start, start + self.length, self.separators)


class Illustrated(str):
    """It carries along the pictures that it has marks of, so that a message's content stays a text."""

    pictures: Pictures


def mark_of(picture: Picture) -> str:
    return f"[picture {picture.digest}]"


def illustrated(parts: Iterable[str | Picture], before: str = "") -> str:
    """A message's content from its parts. Texts are on lines of their own, and a picture touches its neighbours."""
    pieces = [before]
    pictures: dict[str, Picture] = {}
    follows_text = False
    for part in parts:
        if isinstance(part, str):
            pieces.append(f"\n{part}" if follows_text else part)
            pictures |= pictures_among([part])
        else:
            pieces.append(mark_of(part))
            pictures[mark_of(part)] = part
        follows_text = isinstance(part, str)
    if not pictures:
        return "".join(pieces)
    content = Illustrated("".join(pieces))
    content.pictures = pictures
    return content


def pictures_among(contents: Iterable[object]) -> dict[str, Picture]:
    return {mark: each for text in contents if isinstance(text, Illustrated) for mark, each in text.pictures.items()}


def split_at_marks(text: str, pictures: Pictures) -> tuple[list[str], list[Picture]]:
    """The texts around the pictures, which are one more than those. What only looks like a mark stays text."""
    texts, found, start = [], [], 0
    for mark in _MARK.finditer(text) if pictures else ():
        if mark[0] in pictures:
            texts.append(text[start : mark.start()])
            found.append(pictures[mark[0]])
            start = mark.end()
    return [*texts, text[start:]], found


def tokens_of(picture: Picture, grid: Grid, tower: str, layout: Sequence[int | None] = ()) -> list[int]:
    """`tower` tells apart all that could make other vectors of the same picture.

    `layout` has a separator's id, or None for a vector, at each place. Without it, the run is the grid's vectors.
    """
    length = len(layout) or grid.tokens
    noise = hashlib.shake_128(f"{picture.digest} {tuple(grid)} {tower}".encode()).digest(4 * length)
    ids = (np.frombuffer(noise, "<u4") % FIRST_ID + FIRST_ID).tolist()
    separators = {offset: token for offset, token in enumerate(layout) if token is not None}
    for offset, token in separators.items():
        ids[offset] = token
    ids[0] = first = FirstToken(ids[0])
    first.picture, first.grid, first.length, first.separators = picture, grid, length, tuple(separators)
    return ids


def pictures_in(tokens: Sequence[int]) -> tuple[Placed, ...]:
    if FirstToken not in map(type, tokens):
        return ()
    return tuple(each.placed_at(at) for at, each in enumerate(tokens) if type(each) is FirstToken)


def overlapping(pictures: Iterable[Placed], start: int, stop: int) -> Iterator[Placed]:
    return (placed for placed in pictures if placed.start < stop and start < placed.stop)


def of_text(tokens: Iterable[int]) -> list[int]:
    """Without those of pictures."""
    return [token for token in tokens if token < FIRST_ID]
