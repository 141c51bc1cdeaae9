"""What the cases of the operations are made of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from colibri_jax.kernels.cuda.modules import Module
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.state import State

PAGES = np.array([[4, 0, 2, 7, 9, 11], [5, 1, 3, 6, 8, 10]], np.int32)


@dataclass(frozen=True)
class Case:
    name: str  # It starts with the operation's.
    function: Callable[..., Any]  # Of the `Ops`, and then of the arguments.
    arguments: tuple[Any, ...]
    modules: Sequence[Module] = ()  # Besides the common one.


def normal(*shape: int, seed: int = 0, scale: float = 1.0) -> NDArray[np.float32]:
    return (scale * np.random.default_rng([seed, *shape]).normal(size=shape)).astype(np.float32)


def steps_of(lengths: Sequence[int]) -> Iterator[Batch]:
    """Two long steps of two sequences, one of a few tokens, and one of a single token. All but the last are padded."""
    tokens = sorted(((s, p) for s, length in enumerate(lengths) for p in range(length)), key=lambda t: t[1] // 50)
    for step, padding in (tokens[:90], 7), (tokens[90:-6], 1), (tokens[-6:-1], 3), (tokens[-1:], 0):
        sequences, positions = np.array(step + [(0, 0)] * padding, np.int32).T
        yield Batch(np.int32(len(step)), sequences, positions, PAGES, np.zeros(1, np.float32))


def unfilled(state: State, dtype: DTypeLike) -> tuple[NDArray[Any], ...]:
    """Reading any of it would show."""
    return tuple(
        np.full((12, *page.shape_in(dtype)), -1 if dtype == np.int8 else np.nan, dtype) for page in state.paged
    )
