"""The logit lens: what the model's head makes of each layer's output. No token's whole logits are ever held."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.probing.frames import Spell, require_rows, texts, token_columns
from colibri_jax.api.probing.scope import POSITION_BITS, TokenChoice, token_keys
from colibri_jax.engine.feeds import Indices, Logits, Readout
from colibri_jax.engine.observers.taps import Allowance, Site
from colibri_jax.generation.likelihood import Likelihood
from colibri_jax.notation.tables import data_frame

# While the lens runs and as its result is made: ids, logits and log-probabilities, each in two precisions.
CANDIDATE_BYTES = 64


@dataclass(frozen=True, eq=False, repr=False)
class LogitLens:
    """`top_*` are `[layers, tokens, top]`, best first. `logits` and `logprobs` are `[layers, tokens, targets]`."""

    layers: list[int]
    sequences: Indices
    positions: Indices
    token_ids: Indices
    targets: list[int]
    top_ids: jax.Array
    top_logprobs: jax.Array
    logits: jax.Array
    logprobs: jax.Array
    _spell: Spell = field(default=None)

    def __repr__(self) -> str:
        return f"LogitLens of {len(self.positions)} tokens in layers {self.layers}"

    def to_pandas(self) -> Any:
        """A row for each layer, token and candidate. `rank` counts from 0, and is missing in a target's own row."""
        targets = np.broadcast_to(np.array(self.targets, np.intp), self.logits.shape)
        ids = np.concatenate([self.top_ids, targets], axis=2)
        require_rows(ids.size)
        layer, row, column = np.indices(ids.shape).reshape(3, -1)
        tokens = token_columns(self.sequences, self.positions, self.token_ids, self._spell)
        is_target = column >= self.top_ids.shape[2]
        frame = data_frame(
            {"layer": np.array(self.layers)[layer]}
            | {name: values[row] for name, values in tokens.items()}
            | {
                "is_target": is_target,
                "rank": np.where(is_target, np.nan, column),
                "candidate_id": ids.ravel(),
                "candidate": texts(ids.ravel(), self._spell),
                "logprob": np.concatenate([self.top_logprobs, self.logprobs], axis=2).ravel(),
            }
        )
        return frame.astype({"rank": "Int64"})


class LensReader:
    """The tap that makes a `LogitLens`. A place is one layer's row for one token."""

    def __init__(
        self, layers: Sequence[int], tokens: TokenChoice, top: int, targets: Sequence[int], allowance: Allowance
    ) -> None:
        assert tokens.keys is not None
        self._layers, self._tokens, self._keys = list(layers), tokens, tokens.keys
        self._targets, self._count = np.array(targets, np.intp), len(layers) * len(tokens.keys)
        allowance.draw(self._count * (1 + top + len(targets)) * CANDIDATE_BYTES)
        self._likelihood = Likelihood([0] * self._count, top)
        self._logits = np.zeros((self._count, len(targets)), np.float32)

    def readout(self, site: Site) -> Readout | None:
        if site.layer not in self._layers or not len(rows := self._tokens.rows(site)):
            return None
        columns = np.searchsorted(self._keys, token_keys(site.sequences[rows], site.positions[rows]))
        return Readout(rows, self._layers.index(site.layer) * len(self._keys) + columns, self._take)

    def result(self, batch: Sequence[Sequence[int]], spell: Spell) -> LogitLens:
        def by_layer(values: NDArray[Any], dtype: type) -> jax.Array:
            return jax.device_put(values.astype(dtype).reshape(len(self._layers), len(self._keys), values.shape[1]))

        sequences, positions = np.divmod(self._keys, 1 << POSITION_BITS)
        top = self._likelihood.top(np.arange(self._count))
        return LogitLens(
            layers=self._layers,
            sequences=sequences,
            positions=positions,
            token_ids=np.array([batch[index][at] for index, at in zip(sequences, positions, strict=True)]),
            targets=self._targets.tolist(),
            top_ids=by_layer(top.ids, np.int32),
            top_logprobs=by_layer(top.logprobs, np.float32),
            logits=by_layer(self._logits, np.float32),
            logprobs=by_layer(self._logits - self._likelihood.log_sums[:, None], np.float32),
            _spell=spell,
        )

    def _take(self, places: Indices, first: int, logits: Logits) -> None:
        columns = self._targets - first
        here = np.flatnonzero((columns >= 0) & (columns < logits.shape[1]))
        self._logits[places[:, None], here] = logits[:, columns[here]]
        self._likelihood.take(places, first, logits)
