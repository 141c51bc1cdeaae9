"""Norms and dense products, each as the weights that it needs and the function over them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.weights import Origin, Weight, whole


def norm_weight(name: str, width: int, hf: str, layer: int | None = None, gguf: str = "") -> Weight:
    return whole(name, (width,), "trunk", f"{hf}.weight", f"{gguf or name}.weight", layer)


def projection_weights(name: str, shape: tuple[int, int], hf: str, layer: int, bias: bool = False) -> Iterator[Weight]:
    """A dense matrix and its bias, under the name that GGUF gives them."""
    yield whole(name, shape, "dense", f"{hf}.weight", f"{name}.weight", layer)
    if bias:
        yield whole(f"{name}_bias", shape[:1], "trunk", f"{hf}.bias", f"{name}.bias", layer)


def fused_origins(tensor: str, rows: Mapping[str, int], columns: int) -> dict[str, Origin]:
    """Of matrices that lie one above another in one tensor, and of their biases, by the weights' names."""
    total, first, origins = sum(rows.values()), 0, {}
    for name, count in rows.items():
        origins[name] = Origin(f"{tensor}.weight", (total, columns), first)
        origins[f"{name}_bias"] = Origin(f"{tensor}.bias", (total,), change=partial(_columns, first, count))
        first += count
    return origins


def also_in_gguf(weights: Iterable[Weight], origins: Mapping[str, Origin]) -> Iterator[Weight]:
    """The weights, with one more place to look for those that `origins` names."""
    for weight in weights:
        yield weight.also_at("gguf", origins[weight.name]) if weight.name in origins else weight


def project(ops: Ops, params: Params, x: Activations, batch: Batch, *names: str) -> list[Activations]:
    """`x` through each named matrix and its bias, if it has one."""
    biases = [params.get(f"{name}_bias") for name in names]
    return ops.linear(x, [params[name] for name in names], batch.real_tokens, biases=biases)


def _columns(first: int, count: int, values: NDArray[np.float32]) -> NDArray[np.float32]:
    return values[:, first : first + count]
