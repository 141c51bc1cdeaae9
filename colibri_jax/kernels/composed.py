"""The operations that need no kernel of their own. Every back end has them from here."""

from typing import cast

from jaxtyping import Array, Float

from colibri_jax.kernels.formulas import SWIGLU
from colibri_jax.kernels.operands import Activations, Batch, Chosen, Entries
from colibri_jax.kernels.ops import Ops


class ComposedOps:
    """`attend_latent` and `select` are released names, for a user's own mixer. No family calls them."""

    def swiglu(self, gate: Activations, up: Activations) -> Activations:
        return cast(Ops, self).map(SWIGLU, gate, up)

    def attend_latent(
        self,
        queries: Activations,
        latents: Activations,
        cache: Array,
        batch: Batch,
        scale: float,
        value_width: int,
        chosen: Chosen | None = None,
    ) -> tuple[Activations, Array]:
        ops = cast(Ops, self)
        cache = ops.remember(cache, latents, batch)
        return ops.attend_to(queries, [Entries(cache, chosen=chosen)], batch, scale, value_width), cache

    def select(
        self,
        queries: Activations,
        keys: Activations,
        weights: Float[Array, "tokens heads"],
        cache: Array,
        batch: Batch,
        count: int,
    ) -> tuple[Chosen, Array]:
        ops = cast(Ops, self)
        cache = ops.remember(cache, keys, batch)
        return ops.choose(queries, weights, Entries(cache), batch, count), cache
