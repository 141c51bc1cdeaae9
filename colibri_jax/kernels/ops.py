"""The operations that layers are written with. All activations are float32."""

from collections.abc import Sequence
from typing import Protocol

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from colibri_jax.kernels.formulas import SWIGLU, Formula, Function
from colibri_jax.kernels.operands import (
    PLAIN_RATING,
    PLAIN_ROUTER,
    Activations,
    Batch,
    Biases,
    Chosen,
    Count,
    Entries,
    Experts,
    Heads,
    Matrix,
    Rating,
    Relative,
    Router,
    Routing,
    Rows,
)

ExpertOutputs = Float[Array, "tokens top_k width"]


class Ops(Protocol):
    """Hashable, so that it can be a static argument. What padding tokens get is finite and otherwise unspecified."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """A new array of zeros. The C++ twin's costs memory only where it has been written."""

    def embed(self, x: Activations, rows: Rows, indices: Int[Array, " tokens"], scale: float) -> Activations:
        """`x`, with each token whose index lies within `rows` replaced by that row times `scale`."""

    def rms_norm(self, x: Activations, weight: Array | None, epsilon: float, size: int = 0) -> Activations:
        """Each `size` values of a row by themselves, as heads are: by default as many as the weight has, or all.

        The weight repeats along the row.
        """

    def layer_norm(
        self, x: Activations, weight: Array, bias: Array | None, epsilon: float, residual: Activations | None = None
    ) -> Activations:
        """Each row of `x + residual`, with a mean of 0 and a variance of 1, times the weight and plus the bias."""

    def map(self, formula: Function | Formula, *operands: Array) -> Array:
        """The formula for each value of these float32 arrays, which broadcast as NumPy's do. See `formulas.py`."""

    def sum(self, formula: Function | Formula, *operands: Array, axis: int) -> Array:
        """The sum along one axis of what `map` would give."""

    def sinkhorn(self, logits: Float[Array, "tokens n n"], rounds: int, epsilon: float) -> Array:
        """Each row's softmax plus `epsilon`. Then columns and rows in turn are divided by their sums plus `epsilon`.

        The columns have the first turn and the last, and `rounds` in all.
        """

    def centre(self, x: Activations) -> Activations:
        """Each row less its mean."""

    def add_bias(self, x: Activations, bias: Float[Array, " width"]) -> Activations: ...

    def gate(self, x: Activations, gates: Activations) -> Activations:
        """Each row cut into as many pieces as it has gates, each times its gate's sigmoid."""

    def linear(
        self, x: Activations, matrices: Sequence[Matrix], count: Count, heads: int = 1, biases: Biases | None = None
    ) -> list[Activations]:
        """`x @ matrix.T` for each matrix. With `heads`, one matrix has a run of rows for each part of `x`.

        A bias is added to the finished product, so the bits are those of `add_bias`.
        """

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
        keys: Activations | None,
        values: Activations | None,
        cache: tuple[Array, ...],
        batch: Batch,
        scale: float,
        window: int,
        sinks: Float[Array, "*tokens heads"] | None = None,
        age_biases: Float[Array, "tokens heads ages"] | None = None,
        is_chunked: bool = False,
    ) -> tuple[Activations, tuple[Array, ...]]:
        """Put the keys and values into the paged cache, unless it has them, and attend causally within each sequence.

        Values may be narrower than keys. A window starts at a multiple of its length if it `is_chunked`. A head's sink
        is a score that joins its softmax and brings no value. Its biases join the scaled scores of the latest
        positions, from the token's own backwards. `batch.last_seen` moves the end of what a token sees.
        """

    def attend_within(
        self,
        queries: Activations,
        keys: Activations,
        values: Activations,
        spans: Int[Array, "tokens 2"],
        count: Count,
        head_width: int,
        scale: float,
        behind: int | None = None,
        ahead: int | None = None,
        relative: Relative | None = None,
    ) -> Activations:
        """Attention within whole texts, with no cache. Neighbouring heads may share keys and values.

        Query row `r` sees the key rows `k` with `spans[r, 0] <= k < spans[r, 1]` and `r - behind <= k <= r + ahead`,
        and gets zeros if there are none. Rows with equal spans are neighbours. There may be more or fewer rows of keys
        than of queries, of which `count` are real.
        """

    def remember(self, cache: Array, vectors: Activations, batch: Batch, ratio: int = 1, window: int = 0) -> Array:
        """A cache of `Entries`, with the vector of each token that completes one."""

    def attend_to(
        self,
        queries: Activations,
        parts: Sequence[Entries],
        batch: Batch,
        scale: float,
        value_width: int,
        sinks: Float[Array, " heads"] | None = None,
    ) -> Activations:
        """One softmax over one or two parts, of which each token must see an entry. A value is a vector's start."""

    def choose(
        self,
        queries: Activations,
        weights: Float[Array, "tokens heads"],
        among: Entries,
        batch: Batch,
        count: int,
        rating: Rating = PLAIN_RATING,
    ) -> Chosen:
        """The `count` blocks of entries with the largest weighted sum of the heads' scores, the lower on a tie.

        The cache has one head. If it has a window, blocks are single entries, and any runs are of whole blocks.
        """

    def convolve(
        self,
        x: Activations,
        taps: Array,
        state: Array,
        batch: Batch,
        bias: Array | None = None,
        token_taps: Float[Array, "tokens groups taps"] | None = None,
        dilation: int = 1,
        applies_silu: bool = True,
    ) -> tuple[Activations, Array]:
        """Each channel's causal convolution. `state` is `[rows, channels, (taps - 1) * dilation]`.

        `taps` is flat, channel by channel, the oldest first. A token's own are added to those of a group of channels.
        """

    def pool(
        self, values: Activations, scores: Activations, state: Array, batch: Batch, ratio: int
    ) -> tuple[Activations, Array]:
        """Each channel's mean over the token's group of `ratio` so far, weighted by the softmax of its scores.

        `state` is `[rows, channels, groups, POOLED_FLOATS]`. With two groups, they overlap: a row of values or scores
        has those for the next group, and then those for the token's own.
        """

    def recur(
        self,
        queries: Activations,
        keys: Activations,
        values: Activations,
        decays: Activations,
        strengths: Float[Array, "tokens heads"] | None,
        state: Array,
        batch: Batch,
    ) -> tuple[Activations, Array]:
        """Linear attention. `state` is `[rows, heads, key, value]`, and neighbouring heads may share query and key.

        A head's state is multiplied by its decay, or by one for each of its rows. It gains the key times the value, and
        is read with the query. With strengths, this is the delta rule: the value is first lessened by what
        the key recalls, and multiplied by the strength.
        """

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
        activation: Formula = SWIGLU,
    ) -> ExpertOutputs:
        """`outputs`, with each choice of an expert that is here replaced by what that expert makes of the token.

        The activation takes gate and up, or up alone for experts without a gate.
        Which experts share a call depends on when they arrive from disk, so that must change no bit.
        """

    def combine(
        self, x: Activations, outputs: ExpertOutputs, weights: Float[Array, "tokens top_k"], scale: float
    ) -> Activations:
        """`x` plus `scale` times the weighted sum of the experts' outputs, taken in the order of the picks."""
