"""What the tidy tables of results share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.feeds import Indices
from colibri_jax.errors import BudgetError
from colibri_jax.kernels import operands
from colibri_jax.machine.memory import available_memory
from colibri_jax.notation.sizes import format_size
from colibri_jax.notation.tables import data_frame

ROW_BYTES = 256  # Ten columns of eight bytes, and their copies while a table is built.

Spell = Callable[[Indices], list[str]] | None  # Each token's text. None for a model without a tokenizer.


class Routing(operands.Routing):
    """Each token's `experts`, best first, and their `weights`. Where there is no pick, the expert is -1."""

    def to_pandas(self) -> Any:
        """A row for each pick."""
        experts, weights = (np.reshape(each, (-1, *each.shape[-3:])) for each in map(np.asarray, self))
        require_rows(experts.size)
        picks = np.nonzero(experts >= 0)
        labels = dict(zip(("sequence", "layer", "position", "rank"), picks, strict=True))
        return data_frame(labels | {"expert": experts[picks], "weight": weights[picks]})


def require_rows(count: int) -> None:
    require_free_memory(count * ROW_BYTES, f"A table of {count:,} rows")


def require_free_memory(nbytes: int, what: str) -> None:
    """For a result, which is the caller's own."""
    if nbytes > (free := available_memory().nbytes):
        raise BudgetError(
            f"{what} would take {format_size(nbytes)}, and {format_size(free)} is free. "
            "Choose fewer layers, positions or sequences."
        )


def texts(token_ids: Indices, spell: Spell) -> NDArray[np.object_]:
    distinct, places = np.unique(token_ids, return_inverse=True)
    return np.array(spell(distinct) if spell else [None] * len(distinct), object)[places]


def token_columns(sequences: Indices, positions: Indices, token_ids: Indices, spell: Spell) -> dict[str, NDArray[Any]]:
    return {"sequence": sequences, "position": positions, "token_id": token_ids, "token": texts(token_ids, spell)}
