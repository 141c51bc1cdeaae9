"""Norms and dense products, each as the weights that it needs and the function over them."""

from collections.abc import Iterator

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.weights import Weight, whole


def norm_weight(name: str, width: int, hf: str, layer: int | None = None, gguf: str = "") -> Weight:
    return whole(name, (width,), "trunk", f"{hf}.weight", f"{gguf or name}.weight", layer)


def projection_weights(name: str, shape: tuple[int, int], hf: str, layer: int, bias: bool = False) -> Iterator[Weight]:
    """A dense matrix and its bias, under the name that GGUF gives them."""
    yield whole(name, shape, "dense", f"{hf}.weight", f"{name}.weight", layer)
    if bias:
        yield whole(f"{name}_bias", shape[:1], "trunk", f"{hf}.bias", f"{name}.bias", layer)


def project(ops: Ops, params: Params, x: Activations, batch: Batch, *names: str) -> list[Activations]:
    """`x` through each named matrix and its bias, if it has one."""
    outputs = ops.linear(x, [params[name] for name in names], batch.real_tokens)
    biases = [params.get(f"{name}_bias") for name in names]
    return [y if bias is None else ops.add_bias(y, bias) for y, bias in zip(outputs, biases, strict=True)]
