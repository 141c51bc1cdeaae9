"""The operations that need no kernel of their own. Every back end has them from here."""

from typing import cast

from colibri_jax.kernels.formulas import SWIGLU
from colibri_jax.kernels.operands import Activations
from colibri_jax.kernels.ops import Ops


class ComposedOps:
    def swiglu(self, gate: Activations, up: Activations) -> Activations:
        return cast(Ops, self).map(SWIGLU, gate, up)
