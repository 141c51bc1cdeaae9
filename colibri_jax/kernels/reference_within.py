"""`Ops.attend_within` in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array

from colibri_jax.kernels.operands import Relative
from colibri_jax.kernels.reference_states import EXACT

TILE_ROWS = 128  # The scores of so many queries exist at a time, which keeps memory linear in the tokens.


class WithinOps:
    def attend_within(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        spans: Array,
        count: Array,
        head_width: int,
        scale: float,
        behind: int | None = None,
        ahead: int | None = None,
        relative: Relative | None = None,
    ) -> Array:
        def by_head(x: Array) -> Array:
            """`[rows, key-value heads, the heads that share one, head_width]`."""
            return x.reshape(len(x), keys.shape[1] // head_width, -1, head_width)

        head_queries, head_keys, head_values = by_head(queries), by_head(keys)[:, :, 0], by_head(values)[:, :, 0]
        tile = min(TILE_ROWS, len(queries))
        reach = len(keys) if behind is None or ahead is None else min(len(keys), behind + tile + ahead)
        if relative:
            key_table = jnp.einsum("kgi,bghi->kbgh", head_keys, by_head(relative.queries), precision=EXACT)

        def attend_tile(first_row: Array) -> Array:
            rows = jnp.minimum(first_row + jnp.arange(tile), len(queries) - 1)
            seen = jnp.clip(first_row - (behind or 0), 0, len(keys) - reach) + jnp.arange(reach)
            distances = rows[:, None] - seen[None]
            scores = jnp.einsum("rghi,kgi->rkgh", head_queries[rows], head_keys[seen], precision=EXACT)
            if relative:
                last = len(relative.buckets) - 1
                buckets = jnp.asarray(relative.buckets)[jnp.clip(distances + last // 2, 0, last)]
                table = jnp.einsum("rghi,bghi->rbgh", head_queries[rows], by_head(relative.keys), precision=EXACT)
                scores += table[jnp.arange(tile)[:, None], buckets] + key_table[seen[None], buckets]
            sees = (rows[:, None] < count) & (spans[rows, :1] <= seen[None]) & (seen[None] < spans[rows, 1:])
            if behind is not None:
                sees &= distances <= behind
            if ahead is not None:
                sees &= -distances <= ahead
            weights = jax.nn.softmax(scores * scale, axis=1, where=sees[:, :, None, None])
            return jnp.einsum("rkgh,kgi->rghi", weights, head_values[seen], precision=EXACT)

        head_queries, head_keys, head_values, spans = map(jnp.asarray, (head_queries, head_keys, head_values, spans))
        tiles = jax.lax.map(attend_tile, jnp.arange(0, len(queries), tile))
        return tiles.reshape(-1, queries.shape[1])[: len(queries)]
