"""Qwen-Image 2.1's denoiser: one stream of tokens, with one modulation for all layers.

The *prefix* is the prompt and any pictures to edit. It never sees the picture that is being made, and its modulation is
that of no noise. So it passes the layers once, and each step attends to the keys and values that it left.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import gelu_tanh, silu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation
from colibri_jax.models.stacks.chunks import (
    Attention,
    Chunk,
    KeysAndValues,
    attended,
    cut,
    gathered,
    held_rows,
    mapped,
    padded,
    padded_rows,
    turned,
)
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import CHUNK_ROWS, Floats, Runner, StackConfig, Work
from colibri_jax.models.transformer import MAX_HEAD_WIDTH
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.pictures.tokens import Grid

TIME_WIDTH, THETA = 256, 10_000.0
MODULATIONS = 5  # A scale and a gate for each half of a layer, and the last norm's scale.


@dataclass(frozen=True, kw_only=True)
class DenoiserConfig(StackConfig):
    heads: int
    hidden_width: int
    text_width: int
    channels: int  # Of a latent.
    axis_widths: tuple[int, ...]  # Of a head, the values that turn with time, with the row and with the column.
    norm_epsilon: float

    @property
    def head_width(self) -> int:
        return self.width // self.heads


class Modulation(NamedTuple):
    """For one level of noise."""

    attention_scale: Floats
    attention_gate: Floats
    network_scale: Floats
    network_gate: Floats
    output_scale: Floats


class Segment(NamedTuple):
    """A part of the prefix: projected text, or the latents of one picture."""

    rows: Floats
    grid: Grid | None = None


class Keeper(Protocol):
    """Holds the prefix's keys and values, in memory or on disk. Gives them back by the number that it gave."""

    def keep(self, array: Floats) -> int: ...

    def fetch(self, number: int) -> Floats: ...

    def close(self) -> None: ...


class Prefix(NamedTuple):
    rows: int
    time: int  # At which the new picture lies.
    kept: list[list[int]]  # For each layer, the keeper's number for each chunk.


def modulations(run: Runner, config: DenoiserConfig, levels: Floats, params: Params) -> list[Modulation]:
    """With the conditioner's weights."""
    frequencies = np.exp(-math.log(THETA) * np.arange(TIME_WIDTH // 2, dtype=np.float32) / (TIME_WIDTH // 2))
    angles = (1000 * levels[:, None] * frequencies).astype(np.float64)
    waves = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    found = mapped(run, modulate, params, waves, np.empty((len(levels), MODULATIONS * config.width), np.float32))
    found = found.reshape(len(levels), MODULATIONS, -1)
    found[:, 0::2] += 1
    found[:, 1::2] = np.tanh(found[:, 1::2])
    return [Modulation(*each) for each in found]


def modulate(ops: Ops, config: DenoiserConfig, params: Params, waves: Activations, batch: Batch) -> Activations:
    (time,) = project(ops, params, ops.map(silu, *project(ops, params, waves, batch, "time_in")), batch, "time_out")
    return jnp.concatenate(project(ops, params, ops.map(silu, time), batch, "modulation", "output_scale"), axis=1)


def project_text(ops: Ops, config: DenoiserConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    (hidden,) = project(ops, params, ops.rms_norm(x, params["text_norm"], config.norm_epsilon), batch, "text_in")
    return project(ops, params, ops.map(gelu_tanh, hidden), batch, "text_out")[0]


def read_prefix(
    run: Runner, config: DenoiserConfig, segments: Sequence[Segment], modulation: Modulation, keeper: Keeper
) -> Prefix:
    """Text attends to what is before it. A picture attends to all of itself too."""
    count, time, start = sum(len(segment.rows) for segment in segments), 0, 0
    x, positions = np.empty((count, config.width), np.float32), np.empty((3, count), np.int32)
    ends = np.arange(1, count + 1, dtype=np.int32)
    for rows, grid in segments:
        own = slice(start, start := start + len(rows))
        if grid:
            mapped(run, embed, run.trunk(0), rows, x[own])
            positions[:, own], ends[own] = _positions(grid, time), own.stop
        else:
            x[own], positions[:, own] = rows, time + np.arange(len(rows))
        time += max(grid) if grid else len(rows)
    chunks = [each._replace(x=padded(x[each.rows])) for each in cut(count, _rotation(config, positions), ends)]
    del x
    attention = Attention(run, count, config.width)
    kept: list[list[int]] = []

    def through(params: Params) -> None:
        kept.append([])
        for x, batch, rows in chunks:
            attention.put(found := run.call(keys_and_values, params, x, batch, modulation), rows.start)
            kept[-1].append(keeper.keep(np.stack([np.asarray(each)[: rows.stop - rows.start] for each in found])))
        if len(kept) < config.layers:
            attention.finish(block, params, chunks, modulation)

    for layer in range(config.layers):
        run.layer(layer, through)
    return Prefix(count, time, kept)


class Denoiser:
    """The steps for one prefix. Several may share an `Attention`."""

    def __init__(
        self, run: Runner, config: DenoiserConfig, prefix: Prefix, grid: Grid, keeper: Keeper, attention: Attention
    ) -> None:
        self._run, self._config, self._prefix, self._keeper, self._attention = run, config, prefix, keeper, attention
        rotation = _rotation(config, _positions(grid, prefix.time))
        self._empty = list(cut(grid.tokens, rotation, prefix.rows + grid.tokens))

    def velocity(self, latents: Floats, modulation: Modulation) -> Floats:
        run, last = self._run, self._config.layers - 1
        chunks = [
            Chunk(run.call(embed, run.trunk(0), padded(latents[rows]), batch), batch, rows)
            for _, batch, rows in self._empty
        ]
        for layer in range(self._config.layers):
            run.layer(layer, partial(self._through, layer, chunks, modulation))
        return gathered(
            [each._replace(x=run.call(head, run.trunk(last), each.x, each.batch, modulation)) for each in chunks]
        )

    def _through(self, layer: int, chunks: list[Chunk], modulation: Modulation, params: Params) -> None:
        for index, number in enumerate(self._prefix.kept[layer]):
            self._attention.put(list(map(padded, self._keeper.fetch(number))), index * CHUNK_ROWS)
        self._attention.remember(keys_and_values, params, chunks, modulation, first_row=self._prefix.rows)
        self._attention.finish(block, params, chunks, modulation)


def embed(ops: Ops, config: DenoiserConfig, params: Params, latents: Activations, batch: Batch) -> Activations:
    return project(ops, params, latents, batch, "latent_in")[0]


def keys_and_values(
    ops: Ops, config: DenoiserConfig, params: Params, x: Activations, batch: Batch, modulation: Modulation
) -> KeysAndValues:
    normed = _scaled_norm(ops, config, x, modulation.attention_scale)
    keys, values = project(ops, params, normed, batch, "attn_k", "attn_v")
    return _turned(ops, config, keys, params["attn_k_norm"], batch), values


def block(
    ops: Ops,
    config: DenoiserConfig,
    params: Params,
    x: Activations,
    batch: Batch,
    held: KeysAndValues,
    modulation: Modulation,
) -> Activations:
    (queries,) = project(ops, params, _scaled_norm(ops, config, x, modulation.attention_scale), batch, "attn_q")
    queries = _turned(ops, config, queries, params["attn_q_norm"], batch)
    mixed = attended(ops, queries, held, batch, config.head_width, config.head_width**-0.5)
    x = _add_gated(ops, x, modulation.attention_gate, *project(ops, params, mixed, batch, "attn_output"))
    fed = feed_forward.network(ops, params, _scaled_norm(ops, config, x, modulation.network_scale), batch)
    return _add_gated(ops, x, modulation.network_gate, fed)


def head(
    ops: Ops, config: DenoiserConfig, params: Params, x: Activations, batch: Batch, modulation: Modulation
) -> Array:
    return project(ops, params, _scaled_norm(ops, config, x, modulation.output_scale), batch, "latent_out")[0]


def _scaled_norm(ops: Ops, config: DenoiserConfig, x: Activations, scale: Any) -> Activations:
    return ops.layer_norm(x, scale, None, config.norm_epsilon)


def _add_gated(ops: Ops, x: Activations, gate: Any, y: Activations) -> Activations:
    return ops.map(lambda x, gate, y: x + gate * y, x, gate, y)


def _turned(ops: Ops, config: DenoiserConfig, x: Activations, norm: Array, batch: Batch) -> Activations:
    return turned(ops, ops.rms_norm(x, norm, config.norm_epsilon), batch.rotation, config.head_width, interleaved=True)


def _positions(grid: Grid, time: int) -> NDArray[np.int32]:
    """Rows and columns are counted from the picture's middle."""
    rows, columns = np.indices(grid, np.int32).reshape(2, -1)
    return np.stack([np.full_like(rows, time), rows - (grid.rows + 1) // 2, columns - (grid.columns + 1) // 2])


def _rotation(config: DenoiserConfig, positions: NDArray[np.int32]) -> Floats:
    return axial_rotation(list(zip(positions, config.axis_widths, strict=True)), THETA)


def conditioner_weights(config: DenoiserConfig) -> Iterator[Weight]:
    """The matrices that a picture needs once, before its first step. They are a stack of one layer."""
    names, width = Names(0, ("",)), config.width
    yield names.matrix("time_in", (width, TIME_WIDTH), "time_text_embed.timestep_embedder.linear_1")
    yield names.matrix("time_out", (width, width), "time_text_embed.timestep_embedder.linear_2")
    yield names.matrix("modulation", (4 * width, width), "modulation.1")
    yield names.matrix("output_scale", (width, width), "norm_out.linear")
    norm = Origin("txt_in.text_norm.weight", (config.text_width,), change="plus_one")
    yield names.weight("text_norm", norm.shape, "trunk", norm)
    yield names.matrix("text_in", (width, config.text_width), "txt_in.in_layer")
    yield names.matrix("text_out", (width, width), "txt_in.out_layer")


def weights(config: DenoiserConfig) -> Iterator[Weight]:
    width, hidden = config.width, config.hidden_width
    yield Names(0, ("",)).matrix("latent_in", (width, config.channels), "img_in", role="trunk")
    for layer in range(config.layers):
        names = Names(layer, (prefix := f"transformer_blocks.{layer}.",))
        for name, hf in ("attn_k", "to_k"), ("attn_v", "to_v"), ("attn_q", "to_q"), ("attn_output", "to_out.0"):
            yield names.matrix(name, (width, width), f"attn.{hf}")
        for part in "q", "k":
            yield names.vector(f"attn_{part}_norm", config.head_width, f"attn.norm_{part}.weight")
        for name, hf, first_row in ("ffn_gate", "gate_layer", 0), ("ffn_up", "proj", hidden):
            in_one = Origin(f"{prefix}img_mlp.gate_up.weight", (2 * hidden, width), first_row)  # As ComfyUI has them.
            yield names.matrix(name, (hidden, width), f"img_mlp.{hf}").also_at("safetensors", in_one)
        yield names.matrix("ffn_down", (width, hidden), "img_mlp.out")
    yield Names(config.layers - 1, ("",)).matrix("latent_out", (config.channels, width), "proj_out", role="trunk")


def conditioner_work(config: DenoiserConfig, text_tokens: int, steps: int) -> Work:
    width, widest = config.width, max(config.width, config.text_width)
    rows = min(padded_rows(text_tokens), CHUNK_ROWS)
    return Work(
        call_floats=max(padded_rows(steps + 1) * (2 * MODULATIONS + 2) * width, 4 * rows * widest),
        held_floats=0,
        host_floats=2 * rows * widest,
        widest_input=widest,
        heads=1,
        head_width=config.head_width,
        keys=0,
        products=(6 * (steps + 1) * width + text_tokens * (width + config.text_width)) * width,
        attention_products=0,
    )


def work(config: DenoiserConfig, tokens: int, prefix_rows: int, prompts: int, steps: int) -> Work:
    """Without what its keeper holds."""
    width, layer_weights = config.width, config.width * (4 * config.width + 3 * config.hidden_width)
    rows = min(padded_rows(max(tokens, prefix_rows)), CHUNK_ROWS)
    in_step = padded_rows(tokens) + 2 * held_rows(tokens, prefix_rows)
    attended_pairs = steps * tokens * (prefix_rows + tokens) + prefix_rows**2
    return Work(
        call_floats=rows * (3 * width + 3 * config.hidden_width),
        held_floats=max(in_step, 3 * held_rows(prefix_rows)) * width,
        # The prefix as NumPy makes it, a chunk's keys and values on their way, the rotations and the latents.
        host_floats=(prefix_rows + 4 * min(padded_rows(prefix_rows), CHUNK_ROWS)) * width
        + (prompts * tokens + prefix_rows) * (3 * config.head_width + 6 * config.channels),
        widest_input=max(width, config.hidden_width),
        heads=config.heads,
        head_width=config.head_width,
        keys=held_rows(tokens, prefix_rows),
        products=prompts * config.layers * (steps * tokens + prefix_rows) * layer_weights,
        attention_products=prompts * config.layers * 2 * attended_pairs * width,
        passes=prompts * (steps + 1),
    )


def from_hf(fields: Fields) -> DenoiserConfig:
    require(fields, "_class_name", ("QwenImage21Transformer2DModel",))
    require(fields, "patch_size", (1,))
    require(fields, "causal_condition", (True,))
    channels, head_width = fields.count("in_channels", 64), fields.count("attention_head_dim", 128, MAX_HEAD_WIDTH)
    require(fields, "out_channels", (channels,))
    heads = fields.count("num_attention_heads", 32)
    axis_widths = fields.with_defaults(axes_dims_rope=[16, 56, 56]).items("axes_dims_rope", int)
    if len(axis_widths) != 3 or sum(axis_widths) != head_width or any(each < 2 or each % 2 for each in axis_widths):
        raise ModelError(f"{fields.where}: axes_dims_rope must be three even widths that add up to {head_width}.")
    return DenoiserConfig(
        width=heads * head_width,
        layers=fields.count("num_layers", 32, MAX_LAYERS),
        heads=heads,
        hidden_width=heads * head_width * fields.count("mlp_ratio", 3),
        text_width=fields.count("context_in_dim", 4096),
        channels=channels,
        axis_widths=tuple(axis_widths),
        norm_epsilon=fields.number("eps", 1e-6),
    )
