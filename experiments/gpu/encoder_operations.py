"""Cases for the operations that encoders are made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.kernels import formulas
from colibri_jax.kernels.operands import Relative
from experiments.gpu.cases import Case, normal

LENGTHS = 3, 140, 1, 20


def spans_of(lengths: Sequence[int], padding: int = 0) -> NDArray[np.int32]:
    """Of texts that lie end to end."""
    ends = np.cumsum(lengths)
    spans = np.repeat(np.stack([ends - lengths, ends], axis=1), lengths, axis=0)
    return np.pad(spans, ((0, padding), (0, 0))).astype(np.int32)


def random_relative(buckets: int, width: int, farthest: int) -> Relative:
    table: Any = np.random.default_rng(0).integers(buckets, size=2 * farthest + 1, dtype=np.int32)
    keys, queries = (normal(buckets, width, seed=seed) for seed in (5, 6))
    return Relative(keys, queries, table)


def encoder_cases() -> Iterator[Case]:
    x, residual, weight, bias = normal(3, 2101) + 2, normal(3, 2101, seed=1), normal(2101), normal(2101, seed=1)
    yield Case("layer_norm", lambda ops, x, weight: ops.layer_norm(x, weight, None, 1e-5), (x, weight))
    yield Case(
        "layer_norm, with bias and residual",
        lambda ops, x, weight, bias, residual: ops.layer_norm(x, weight, bias, 1e-12, residual),
        (x, weight, bias, residual),
    )
    yield Case("map, gelu", lambda ops, x: ops.map(formulas.gelu, x), (normal(3, 301, scale=6),))
    yield _attention_case("whole", 80)
    yield _attention_case("local", 16, behind=20, ahead=33)
    yield _attention_case("causal", 16, ahead=0)
    yield _attention_case("relative", 24, relative=random_relative(12, 2 * 24, farthest=90))


def _attention_case(name: str, head_width: int, relative: Relative | None = None, **limits: int) -> Case:
    def function(ops: Any, vectors: Any, spans: Any, relative: Relative | None) -> Any:
        return ops.attend_within(*vectors, spans, np.int32(sum(LENGTHS)), head_width, 0.3, relative=relative, **limits)

    spans = spans_of(LENGTHS, padding=30)
    vectors = [normal(len(spans), heads * head_width, seed=seed) for seed, heads in enumerate((2, 1, 1))]
    return Case(f"attend_within, {name}", function, (vectors, spans, relative))
