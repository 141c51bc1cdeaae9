"""Heat: the share of recent tokens that used a block, as an exponential moving average."""

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


def update_heat(heat: Vector, shares: Vector | float, tokens: float, half_life_tokens: Vector | float) -> None:
    """Move `heat`, in place, towards the `shares` that `tokens` more tokens showed."""
    heat += (1 - 0.5 ** (tokens / half_life_tokens)) * (shares - heat)
