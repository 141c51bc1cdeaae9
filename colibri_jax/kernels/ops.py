"""The operations that layers are written with. All activations are float32."""

from collections.abc import Sequence
from typing import Protocol

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from colibri_jax.kernels.operands import Activations, Batch, Count, Experts, Matrix, Routing, Rows

ExpertOutputs = Float[Array, "tokens top_k width"]


class Ops(Protocol):
    """Hashable, so that it can be a static argument. What padding tokens get is finite and otherwise unspecified."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """A new array of zeros. The C++ twin's costs memory only where it has been written."""

    def embed(self, x: Activations, rows: Rows, indices: Int[Array, " tokens"], scale: float) -> Activations:
        """`x`, with each token whose index lies within `rows` replaced by that row times `scale`."""

    def rms_norm(self, x: Activations, weight: Float[Array, " width"], epsilon: float) -> Activations: ...

    def linear(self, x: Activations, matrices: Sequence[Matrix], count: Count) -> list[Activations]:
        """`x @ matrix.T` for each matrix."""

    def rotate(
        self, queries: Activations, keys: Activations, rotation: Float[Array, "tokens 2 pairs"], interleaved: bool
    ) -> tuple[Activations, Activations]:
        """Apply rotary position embeddings to every head."""

    def attend(
        self,
        queries: Activations,
        keys: Activations,
        values: Activations,
        cache: tuple[Array, ...],
        batch: Batch,
        scale: float,
        window: int,
    ) -> tuple[Activations, tuple[Array, ...]]:
        """Put the keys and values into the paged cache, then attend causally within each sequence."""

    def swiglu(self, gate: Activations, up: Activations) -> Activations: ...

    def add_scaled(self, x: Activations, y: Activations, scale: float) -> Activations:
        """`x + scale * y`."""

    def route(self, scores: Float[Array, "tokens experts"], top_k: int, count: Count) -> Routing:
        """Pick each token's experts, the lower index on a tie. The softmax covers the chosen ones only."""

    def experts(
        self, outputs: ExpertOutputs, x: Activations, chosen: Int[Array, "tokens top_k"], experts: Experts
    ) -> ExpertOutputs:
        """`outputs`, with each choice of an expert that is here replaced by what that expert makes of the token."""

    def combine(
        self, x: Activations, outputs: ExpertOutputs, weights: Float[Array, "tokens top_k"], scale: float
    ) -> Activations:
        """`x` plus `scale` times the weighted sum of the experts' outputs, taken in rank order."""
