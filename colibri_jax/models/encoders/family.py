"""What an encoder's family gives the engine, beyond what every `Family` does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders.tasks import Embedder, Pooling, Reranker
from colibri_jax.models.family import Carry, Family, Params
from colibri_jax.models.transformer import TransformerConfig


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(TransformerConfig):
    """One of `embedder`, `reranker` and `decider` is set."""

    embedder: Embedder | None = None
    reranker: Reranker | None = None
    decider: str = ""  # The name of its layout of questions.
    usual_length: int = 0  # Where its publisher cuts a text, which may be before its positions end.

    @property
    def is_encoder(self) -> bool:
        return True

    @property
    def usual_context(self) -> int:
        return min(self.usual_length or self.max_context, self.max_context)

    @property
    def mark_count(self) -> int:
        """The columns of `Batch.marks`. The first is a token's type, such as which text of a pair it is from."""
        return 1

    @property
    def pooling(self) -> tuple[Pooling, ...]:
        if self.embedder:
            return self.embedder.pooling
        return (self.reranker.pooling if self.reranker else "mean",)


C = TypeVar("C", bound=EncoderConfig)


def _no_logits(*_: object) -> NoReturn:
    raise ModelError("An encoder has no output matrix, and so gives no logits.")


@dataclass(frozen=True, kw_only=True)
class EncoderFamily(Family[C]):
    """A pass is `first_carry`, `before_experts` for each layer, and `last_states`. Then come pooling and `pooled_head`.

    A step holds whole texts, and `Batch.bounds` tells them apart. So no layer has state, and a carry may hold arrays
    of any shape. These functions get the trunk arrays that belong to no layer.
    """

    head: Callable[..., NoReturn] = _no_logits
    # From the tokens' rows of the embedding. The rows of any tables are among its params. None if they are the carry.
    first_carry: Callable[[Ops, C, Params, Activations, Batch], Carry] | None = None
    # A row for each token, at most `Workload.width` wide. None if the last carry is that.
    last_states: Callable[[Ops, C, Params, Carry, Batch], Activations] | None = None
    # The outputs, from a row for each pooled span of tokens.
    pooled_head: Callable[[Ops, C, Params, Activations, Count], Activations]
