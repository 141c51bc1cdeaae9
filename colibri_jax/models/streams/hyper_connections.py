"""Manifold-constrained hyper-connections: several residual streams in place of one.

At each *site*, which is a layer's attention or its feed-forward part, the streams themselves decide three mixes:

    mixes = mixes_at(ops, connections, params, "attn", streams, count)
    result = sublayer(collapse(ops, streams, mixes.pre))
    streams = expand(ops, streams, result, mixes)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from colibri_jax.kernels.formulas import Value, if_negative, sigmoid, times_sigmoid
from colibri_jax.kernels.operands import Activations, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.arithmetic import weighted_sum
from colibri_jax.models.family import Params
from colibri_jax.models.header import Fields
from colibri_jax.models.weights import Origin, Weight

MAX_STREAMS, MAX_ROUNDS = 8, 1000
SITES = ("attn", "ffn")

Streams = Float[Array, "tokens streams width"]
Shares = Float[Array, "tokens streams"]


@dataclass(frozen=True)
class HyperConnections:
    streams: int
    rounds: int  # Of Sinkhorn's normalization.
    epsilon: float  # Added to shares and to their sums.
    norm_epsilon: float

    @classmethod
    def from_hf(cls, fields: Fields, norm_epsilon: float) -> Self:
        streams, rounds = fields.count("hc_mult", 4, MAX_STREAMS), fields.count("hc_sinkhorn_iters", 20, MAX_ROUNDS)
        return cls(streams, rounds, fields.number("hc_eps", 1e-6), norm_epsilon)

    @classmethod
    def from_gguf(cls, fields: Fields, norm_epsilon: float) -> Self:
        streams = fields.count("hyper_connection.count", most=MAX_STREAMS)
        rounds = fields.count("hyper_connection.sinkhorn_iterations", most=MAX_ROUNDS)
        return cls(streams, rounds, fields.number("hyper_connection.epsilon"), norm_epsilon)

    @property
    def mix_sizes(self) -> tuple[int, int, int]:
        return self.streams, self.streams, self.streams**2

    def live_floats(self, width: int) -> int:
        """For a `Workload`: the streams before, between and after a layer's sites, their norm or mix, and the mixes."""
        return 4 * self.streams * width + 8 * sum(self.mix_sizes)


class Mixes(NamedTuple):
    pre: Shares  # Of each stream in the site's input.
    post: Shares  # Of the site's result in each stream.
    residual: Float[Array, "tokens old new"]  # Of each stream in each. Its rows and columns add up to about 1.


def weights(connections: HyperConnections, width: int, layer: int, hf_layers: str = "model.layers") -> Iterator[Weight]:
    """Those of both sites. A source has one scale for each of the three mixes, which is repeated for their values."""
    size, repeat = sum(connections.mix_sizes), partial(np.repeat, repeats=connections.mix_sizes)
    for site in SITES:
        for part, shape in ("fn", (size, connections.streams * width)), ("base", (size,)), ("scale", (size,)):
            name = f"hc_{site}_{part}"
            origin = Origin("", (3,), change=repeat) if part == "scale" else Origin("", shape)
            hf = origin._replace(tensor=f"{hf_layers}.{layer}.{name}")
            gguf = origin._replace(tensor=f"blk.{layer}.{name}.weight")
            yield Weight(name, shape, "trunk", {"safetensors": (hf,), "gguf": (gguf,)}, layer)


def spread(connections: HyperConnections, x: Activations) -> Streams:
    """The first streams: each is the token's embedding."""
    return jnp.repeat(x[:, None], connections.streams, axis=1)


def mixes_at(
    ops: Ops, connections: HyperConnections, params: Params, site: str, streams: Streams, count: Count
) -> Mixes:
    def activated(product: Value, scale: Value, base: Value, gain: Value, least: Value) -> Value:
        logit = product * scale + base
        return if_negative(gain, logit, times_sigmoid(gain, logit) + least)

    # One call serves all three mixes. A negative gain leaves the last one's logits as they are.
    gains, leasts = (
        jnp.asarray(np.repeat(values, connections.mix_sizes), jnp.float32)
        for values in ([1.0, 2.0, -1.0], [connections.epsilon, 0.0, 0.0])
    )
    products = _products(ops, connections, params, site, streams, count)
    values = ops.map(activated, products, params[f"hc_{site}_scale"], params[f"hc_{site}_base"], gains, leasts)
    n = connections.streams
    pre, post, logits = jnp.split(values, [n, 2 * n], axis=1)
    return Mixes(pre, post, ops.sinkhorn(logits.reshape(-1, n, n), connections.rounds, connections.epsilon))


def head_shares(ops: Ops, connections: HyperConnections, params: Params, streams: Streams, count: Count) -> Shares:
    """For a model whose head is a site too, with the weights `hc_head_fn`, `hc_head_scale` and `hc_head_base`."""
    return ops.map(
        lambda product, scale, base: sigmoid(product * scale + base) + connections.epsilon,
        _products(ops, connections, params, "head", streams, count),
        params["hc_head_scale"],
        params["hc_head_base"],
    )


def collapse(ops: Ops, streams: Streams, shares: Shares) -> Activations:
    return weighted_sum(ops, streams, shares)


def mean(ops: Ops, streams: Streams) -> Activations:
    return ops.sum(lambda value: value / streams.shape[1], streams, axis=1)


def expand(ops: Ops, streams: Streams, result: Activations, mixes: Mixes) -> Streams:
    mixed = ops.sum(lambda old, share: old * share, streams[:, :, None], mixes.residual[..., None], axis=1)
    return ops.map(lambda old, new, share: old + new * share, mixed, result[:, None], mixes.post[..., None])


def hidden(streams: Streams) -> Activations:
    """What a user's tap sees: their mean."""
    return streams.mean(axis=1)


def with_hidden(streams: Streams, changed: Activations) -> Streams:
    """Every stream moves by as much as the tap moved their mean."""
    return streams + (changed - hidden(streams))[:, None]


def _products(
    ops: Ops, connections: HyperConnections, params: Params, site: str, streams: Streams, count: Count
) -> Array:
    normed = ops.rms_norm(streams.reshape(len(streams), -1), None, connections.norm_epsilon)
    return ops.linear(normed, [params[f"hc_{site}_fn"]], count)[0]
