"""The operations that layers are written with. All activations are float32."""

from collections.abc import Sequence
from typing import Protocol

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from colibri_jax.kernels.operands import (
    PLAIN_ROUTER,
    Activations,
    Batch,
    Clamp,
    Count,
    Experts,
    Heads,
    Matrix,
    Router,
    Routing,
    Rows,
)

ExpertOutputs = Float[Array, "tokens top_k width"]
Chosen = Int[Array, "tokens count"]  # Positions, ascending, and then -1.


class Ops(Protocol):
    """Hashable, so that it can be a static argument. What padding tokens get is finite and otherwise unspecified."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """A new array of zeros. The C++ twin's costs memory only where it has been written."""

    def embed(self, x: Activations, rows: Rows, indices: Int[Array, " tokens"], scale: float) -> Activations:
        """`x`, with each token whose index lies within `rows` replaced by that row times `scale`."""

    def rms_norm(self, x: Activations, weight: Float[Array, " width"], epsilon: float) -> Activations:
        """Rows that are longer than the weight are normalised piece by piece, as heads are."""

    def centre(self, x: Activations) -> Activations:
        """Each row less its mean."""

    def add_bias(self, x: Activations, bias: Float[Array, " width"]) -> Activations: ...

    def gate(self, x: Activations, gates: Activations) -> Activations:
        """Each row cut into as many pieces as it has gates, each times its gate's sigmoid."""

    def linear(self, x: Activations, matrices: Sequence[Matrix], count: Count, heads: int = 1) -> list[Activations]:
        """`x @ matrix.T` for each matrix. With `heads`, one matrix has a run of rows for each part of `x`."""

    def rotate(
        self,
        queries: Activations,
        keys: Activations,
        rotation: Float[Array, "tokens 2 pairs"],
        interleaved: bool,
        heads: Heads | None = None,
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
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Activations, tuple[Array, ...]]:
        """Put the keys and values into the paged cache, then attend causally within each sequence.

        A head's sink is a score that joins its softmax and brings no value.
        """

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
        """The same with one vector for each token, which is every head's key and begins with its value."""

    def select(
        self,
        queries: Activations,
        keys: Activations,
        weights: Float[Array, "tokens heads"],
        cache: Array,
        batch: Batch,
        count: int,
    ) -> tuple[Chosen, Array]:
        """Cache the keys, and give the `count` positions with the largest weighted sum of their positive scores."""

    def convolve(self, x: Activations, taps: Array, state: Array, batch: Batch) -> tuple[Activations, Array]:
        """SiLU of each channel's causal convolution. `state` is `[rows, channels, taps - 1]`, and `taps` flat."""

    def delta(
        self,
        mixed: Activations,
        strengths: Activations,
        steps: Activations,
        rates: Array,
        state: Array,
        batch: Batch,
        tiled: bool,
    ) -> tuple[Activations, Array]:
        """The gated delta rule, over `mixed` queries, keys and values. `state` is `[rows, heads, key, value]`.

        A head's state decays by `exp(rate * softplus(step))`, and learns by `sigmoid(strength)`. The heads that share
        a key are neighbours, or if `tiled`, a whole set of keys apart.
        """

    def swiglu(self, gate: Activations, up: Activations) -> Activations: ...

    def add_scaled(self, x: Activations, y: Activations, scale: float) -> Activations:
        """`x + scale * y`."""

    def route(
        self,
        scores: Float[Array, "tokens experts"],
        top_k: int,
        count: Count,
        router: Router = PLAIN_ROUTER,
        bias: Array | None = None,
        handicaps: Float[Array, " experts"] | None = None,
    ) -> Routing:
        """Pick each token's experts, the lower index on a tie.

        A handicap lowers an expert's merit by that share of the spread from the token's worst to its best. It sways
        all picks but the best few, and neither their order nor their weights.
        """

    def experts(
        self,
        outputs: ExpertOutputs,
        x: Activations,
        chosen: Int[Array, "tokens top_k"],
        experts: Experts,
        clamp: Clamp | None = None,
    ) -> ExpertOutputs:
        """`outputs`, with each choice of an expert that is here replaced by what that expert makes of the token.

        Which experts share a call depends on when they arrive from disk, so that must change no bit.
        """

    def combine(
        self, x: Activations, outputs: ExpertOutputs, weights: Float[Array, "tokens top_k"], scale: float
    ) -> Activations:
        """`x` plus `scale` times the weighted sum of the experts' outputs, taken in the order of the picks."""
