"""Qwen3-VL's language model as a stack: the last layer's output for each token of one prompt, before any norm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward
from colibri_jax.models.families import qwen
from colibri_jax.models.families.qwen import QwenConfig
from colibri_jax.models.family import Params
from colibri_jax.models.projections import project
from colibri_jax.models.rope import rotation
from colibri_jax.models.stacks.chunks import (
    Attention,
    Chunk,
    KeysAndValues,
    attended,
    cut,
    gathered,
    held_rows,
    padded,
    padded_rows,
    turned,
)
from colibri_jax.models.stacks.stack import CHUNK_ROWS, Floats, Runner, Work
from colibri_jax.models.stacks.towers.tower import TowerConfig, pair_positions
from colibri_jax.models.weights import Weight
from colibri_jax.pictures.tokens import FIRST_ID, Placed, pictures_in


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Offset:
    """Of a chunk's first row among the keys."""

    rows: int


def encode(
    run: Runner, config: QwenConfig, tower: TowerConfig, tokens: Sequence[int], seen: Sequence[Floats]
) -> Floats:
    """`seen` has the tower's vectors for each picture among the tokens."""
    ids, pictures = np.array(tokens, np.int32), pictures_in(tokens)
    positions = pair_positions(tower, len(config.rope.frequencies), np.arange(len(ids), dtype=np.int32), pictures)
    chunks = []
    for _, batch, rows in cut(len(ids), rotation(config.rope, positions, len(ids))):
        is_picture = ids[rows] >= FIRST_ID
        x = run.look_up(padded(np.where(is_picture, 0, ids[rows]), -1))
        if pictures:
            x = run.call(_replaced, x, _plane(0, rows, pictures, seen), padded(is_picture))
        chunks.append(Chunk(x, batch, rows))
    attention = Attention(run, len(ids), config.kv_heads * config.head_width)

    def through(layer: int, params: Params) -> None:
        attention.remember(keys_and_values, params, chunks)
        for index, (x, batch, rows) in enumerate(chunks):
            x = run.call(block, params, x, batch, attention.held, _Offset(rows.start))
            if pictures and layer + 1 < tower.planes:
                x = run.call(_added, x, _plane(layer + 1, rows, pictures, seen))
            chunks[index] = Chunk(x, batch, rows)

    for layer in range(config.layers):
        run.layer(layer, partial(through, layer))
    return gathered(chunks)


def keys_and_values(ops: Ops, config: QwenConfig, params: Params, x: Activations, batch: Batch) -> KeysAndValues:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    keys, values = project(ops, params, normed, batch, "attn_k", "attn_v")
    keys = ops.rms_norm(keys, params["attn_k_norm"], config.norm_epsilon)
    return turned(ops, keys, batch.rotation, config.head_width), values


def block(
    ops: Ops, config: QwenConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues, offset: _Offset
) -> Activations:
    (queries,) = project(ops, params, ops.rms_norm(x, params["attn_norm"], config.norm_epsilon), batch, "attn_q")
    queries = ops.rms_norm(queries, params["attn_q_norm"], config.norm_epsilon)
    queries = turned(ops, queries, batch.rotation, config.head_width)
    mixed = attended(ops, queries, held, batch, config.head_width, config.attention_scale, ahead=offset.rows)
    x = ops.add_scaled(x, project(ops, params, mixed, batch, "attn_output")[0], 1.0)
    return ops.add_scaled(x, feed_forward.dense(ops, config, params, x, batch), 1.0)


def _replaced(ops: Ops, config: QwenConfig, x: Activations, vectors: Activations, is_picture: Array) -> Activations:
    return jnp.where(is_picture[:, None], vectors, x)


def _added(ops: Ops, config: QwenConfig, x: Activations, vectors: Activations) -> Activations:
    return ops.add_scaled(x, vectors, 1.0)


def _plane(plane: int, rows: slice, pictures: Sequence[Placed], seen: Sequence[Floats]) -> NDArray[np.float32]:
    """The pictures' vectors for a chunk, with zeros for its text."""
    found = np.zeros((padded_rows(rows.stop - rows.start), seen[0].shape[2]), np.float32)
    for placed, vectors in zip(pictures, seen, strict=True):
        start, stop = max(rows.start, placed.start), min(rows.stop, placed.stop)
        if start < stop:
            found[start - rows.start : stop - rows.start] = vectors[plane, start - placed.start : stop - placed.start]
    return found


def weights(config: QwenConfig) -> Iterator[Weight]:
    every = qwen.weights(replace(config, tied_embedding=False))
    return (weight for weight in every if weight.name not in ("output", "output_norm"))


def work(config: QwenConfig, tokens: int, prompts: int) -> Work:
    width, queries, keys = config.width, config.heads * config.head_width, config.kv_heads * config.head_width
    rows, layer_weights = (
        min(padded_rows(tokens), CHUNK_ROWS),
        width * (2 * queries + 2 * keys + 3 * config.hidden_width),
    )
    return Work(
        call_floats=rows * (4 * width + max(3 * queries, 3 * config.hidden_width)),
        held_floats=padded_rows(tokens) * width + 2 * held_rows(tokens) * keys,
        host_floats=rows * width + 8 * tokens * config.head_width,
        widest_input=max(width, queries, config.hidden_width),
        heads=config.heads,
        head_width=config.head_width,
        keys=held_rows(tokens),
        products=prompts * tokens * config.layers * layer_weights,
        attention_products=prompts * config.layers * tokens**2 * queries,
        passes=prompts,
    )
