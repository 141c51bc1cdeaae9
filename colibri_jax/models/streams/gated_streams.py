"""Several residual streams, which each half of a layer reads through gates of a low rank, and adds its result to."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxtyping import Array, Float

from colibri_jax.kernels.formulas import silu, times_sigmoid
from colibri_jax.kernels.operands import Activations, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.projections import norm_weight
from colibri_jax.models.streams.hyper_connections import Streams
from colibri_jax.models.weights import Origin, Role, Weight, whole

WriteGates = Float[Array, "tokens streams"]


@dataclass(frozen=True)
class GatedStreams:
    count: int
    rank: int
    norm_epsilon: float


def weights(streams: GatedStreams, width: int, site: str, hf: str, layer: int | None = None) -> Iterator[Weight]:
    """`site` starts their names, as in GGUF. The site after the last layer only reads, and has to be in the trunk."""
    all_width, rank = streams.count * width, streams.rank
    role: Role = "trunk" if layer is None else "dense"

    def matrix(name: str, shape: tuple[int, int], module: str) -> Weight:
        return whole(f"{site}_{name}", shape, role, f"{hf}.{module}.weight", f"{site}_{name}.weight", layer)

    def or_merged(weight: Weight, first_row: int) -> Weight:
        merged = Origin(f"blk.{layer}.{site}_down_inject.weight", (rank + streams.count, all_width), first_row)
        return weight.also_at("gguf", merged)

    yield norm_weight(f"{site}_norm", all_width, f"{hf}.hc_norm", layer)
    down = matrix("down", (rank, all_width), "input_mix_weight_down")
    if layer is None:
        yield down
    else:
        yield or_merged(down, 0)
        yield or_merged(matrix("inject", (streams.count, all_width), "block_inject_weight"), rank)
    yield matrix("up", (all_width, rank), "input_mix_weight_up")


def read(
    ops: Ops, streams: GatedStreams, params: Params, site: str, x: Streams, count: Count
) -> tuple[Activations, list[WriteGates]]:
    """The site's input, and the gates for `write`, which the last site lacks."""
    normed, share = each_normed(ops, x, params[f"{site}_norm"], streams.norm_epsilon), 1 / streams.count
    matrices = [params[name] for name in (f"{site}_down", f"{site}_inject") if name in params]
    narrow, *write_gates = ops.linear(normed.reshape(len(x), -1), matrices, count)
    (gates,) = ops.linear(ops.map(lambda value: silu(value * share), narrow), [params[f"{site}_up"]], count)
    mixed = ops.sum(lambda value, gate: times_sigmoid(value * share, gate), normed, gates.reshape(x.shape), axis=1)
    return mixed, write_gates


def read_roughly(ops: Ops, streams: GatedStreams, params: Params, site: str, x: Streams) -> Activations:
    """With every gate half open, which takes no dense matrix."""
    normed = each_normed(ops, x, params[f"{site}_norm"], streams.norm_epsilon)
    return ops.sum(lambda value: value * (0.5 / streams.count), normed, axis=1)


def write(ops: Ops, x: Streams, result: Activations, gates: WriteGates) -> Streams:
    share = 1 / x.shape[1]
    return ops.map(
        lambda old, new, gate: old + times_sigmoid(2 * new, gate * share), x, result[:, None], gates[..., None]
    )


def each_normed(ops: Ops, x: Streams, weight: Array, epsilon: float) -> Streams:
    """Each stream has its own part of the weight."""
    return ops.rms_norm(x.reshape(len(x), -1), weight, epsilon, x.shape[2]).reshape(x.shape)
