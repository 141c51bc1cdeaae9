"""Inkling-2's residual stream. Layers add to the sum of their *group*, and read a mix of all groups' sums so far.

A looped model runs some groups several times. Each later pass starts from where the first did, and its layers get
*messages*: mixes of the sums that the pass before it made.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from colibri_jax.kernels.formulas import tanh
from colibri_jax.kernels.operands import OUT_OF_THE_RUNNING, Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.arithmetic import softmax
from colibri_jax.models.family import Params
from colibri_jax.models.kin.inkling_parts import MODEL, matrix
from colibri_jax.models.projections import project
from colibri_jax.models.weights import Origin, Weight

SUM_EPSILON = 1e-6  # Whatever the other norms have.
RECEIVERS = "q", "k", "v", "ffn"  # The inputs of a layer, each of which gets a message.

Sums = Float[Array, "tokens groups width"]  # Normalized, the latest first.


@dataclass(frozen=True)
class Loop:
    start: int
    end: int  # The first layer after it.
    passes: int
    gate_rank: int


class Stream(NamedTuple):
    """Its shapes are the same in every layer, so that few kinds of layer are compiled."""

    hidden: Activations  # The sum of the open group.
    closed: Sums
    closed_count: Int[Array, " tokens"]  # The rest of `closed` means nothing.
    earlier_pass: Sums | None = None


class Sources(NamedTuple):
    """What a mix is made of: the open group's sum, and then the closed ones'."""

    sums: Sums
    sum_count: Int[Array, " tokens"]


def new_stream(hidden: Activations, groups: int, looped_groups: int) -> Stream:
    tokens, width = hidden.shape
    earlier_pass = jnp.zeros((tokens, looped_groups, width), hidden.dtype) if looped_groups else None
    return Stream(hidden, jnp.zeros((tokens, groups, width), hidden.dtype), jnp.zeros(tokens, jnp.int32), earlier_pass)


def sources_of(ops: Ops, stream: Stream) -> Sources:
    latest = ops.rms_norm(stream.hidden, None, SUM_EPSILON)
    return Sources(jnp.concatenate([latest[:, None], stream.closed], axis=1), stream.closed_count + 1)


def with_new_group(stream: Stream, sources: Sources, hidden: Activations) -> Stream:
    return Stream(hidden, sources.sums[:, :-1], sources.sum_count, stream.earlier_pass)


def start_pass(stream: Stream, sources: Sources) -> tuple[Stream, Sources]:
    """Set the loop's own sums aside. The sources that are left are those that its first layer had."""
    assert stream.earlier_pass is not None
    groups = stream.earlier_pass.shape[1]
    before_loop = Sources(jnp.roll(sources.sums, -groups, axis=1), sources.sum_count - groups)
    return stream._replace(earlier_pass=sources.sums[:, :groups]), before_loop


def mix(ops: Ops, sources: Sources, queries: Array) -> list[Activations]:
    """For each of the queries, which lie end to end, attention over the sums."""
    _, groups, width = sources.sums.shape
    sums, scale = sources.sums[:, None], width**-0.5
    scores = ops.sum(lambda value, query: value * query * scale, sums, queries.reshape(-1, 1, width), axis=3)
    scores = jnp.where(jnp.arange(groups)[None, None] < sources.sum_count[:, None, None], scores, OUT_OF_THE_RUNNING)
    mixes = ops.sum(lambda value, share: value * share, sums, softmax(ops, scores, axis=2)[..., None], axis=2)
    return list(jnp.unstack(mixes, axis=1))


def messages(ops: Ops, params: Params, stream: Stream) -> dict[str, Activations]:
    assert stream.earlier_pass is not None
    sources = Sources(stream.earlier_pass, jnp.full_like(stream.closed_count, stream.earlier_pass.shape[1]))
    queries = jnp.concatenate([params[f"loop_{receiver}_query"] for receiver in RECEIVERS])
    return dict(zip(RECEIVERS, mix(ops, sources, queries), strict=True))


def receive(
    ops: Ops, params: Params, receiver: str, x: Activations, message: Activations, epsilon: float, batch: Batch
) -> Activations:
    """Gates decide how much of `x` to forget, and how much of the message to take."""
    prefix, both = f"loop_{receiver}_ctrl", jnp.concatenate([x, message], axis=1)
    (narrow,) = project(ops, params, ops.rms_norm(both, None, epsilon, x.shape[1]), batch, f"{prefix}_down")
    gates = project(ops, params, narrow, batch, f"{prefix}_forget", f"{prefix}_gain")
    return ops.map(lambda x, message, forget, gain: (1 - tanh(forget)) * x + tanh(gain) * message, x, message, *gates)


def message_weights(loop: Loop, width: int, layer: int) -> Iterator[Weight]:
    """Safetensors has the whole loop's queries in two tensors, each with two rows for a layer."""
    first_row, rank = 2 * (layer - loop.start), loop.gate_rank
    places = ("attn", "queries", 0), ("k", "kv_queries", 0), ("v", "kv_queries", 1), ("mlp", "queries", 1)
    for index, (receiver, (module, tensor, row)) in enumerate(zip(RECEIVERS, places, strict=True)):
        shape = 2 * (loop.end - loop.start), width
        from_hf = Origin(f"{MODEL}.middle_cycle_cross_pass_{tensor}", shape, change=itemgetter(first_row + row))
        from_gguf = Origin(f"blk.{layer}.loop_msg_query.weight", (len(RECEIVERS), width), change=itemgetter(index))
        yield Weight(
            f"loop_{receiver}_query", (width,), "trunk", {"safetensors": (from_hf,), "gguf": (from_gguf,)}, layer
        )
        for part, shape in ("down", (rank, 2 * width)), ("forget", (width, rank)), ("gain", (width, rank)):
            yield matrix(f"loop_{receiver}_ctrl_{part}", shape, f"controllers.{module}.{part}_weight", layer)
