"""Inkling 2's tower: a picture at its own size after a class row, through blocks whose outputs have learned scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import (
    Chunk,
    KeysAndValues,
    attended,
    cut,
    padded,
    turned,
)
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import canvas, embedding, inkling, safetensors_only, tower, vit
from colibri_jax.models.stacks.towers.inkling import PREFIX, PaddedPatches
from colibri_jax.models.stacks.towers.tower import CHANNELS, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.pictures.tokens import Grid

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class Inkling2TowerConfig(TowerConfig):
    table_side: int  # The learned positions are a square, which is stretched over the picture.
    projector_hidden_width: int
    theta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_pairs_for_two_axes()

    @property
    def widest_in_projector(self) -> int:
        return self.projector_hidden_width

    def rows_of(self, grid: Grid) -> tuple[int, int]:
        rows = grid.tokens * self.merge**2 + 1  # With the class row.
        return rows, rows


def grid(config: Inkling2TowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    return canvas.covering(config, canvas.shrunk((width, height), partial(canvas.covering, config), most_tokens))


def scale(config: Inkling2TowerConfig, image: "Image", grid: Grid) -> Pixels:
    """`encode` pads it, as no pixel can hold the padding's value."""
    return canvas.scaled(config, image, canvas.shrunk(image.size, partial(canvas.covering, config), grid.tokens))


def encode(run: Runner, config: Inkling2TowerConfig, pixels: Pixels) -> Floats:
    picture = PaddedPatches.of(config, pixels, canvas.covering(config, (pixels.shape[1], pixels.shape[0])))
    chunks = run.layer(0, partial(_embedded, run, config, picture))
    states = tower.through_blocks(run, config, keys_and_values, block, chunks)
    return tower.projected(run, config, projector, tower.merged(config, states[:-1]))


def embed(
    ops: Ops,
    config: Inkling2TowerConfig,
    params: Params,
    x: Activations,
    batch: Batch,
    taps: tuple[Array, Array],
    is_class: Array,
) -> Activations:
    x = embedding.with_table(ops, project(ops, params, x, batch, "patch_embd")[0], params["position_embd"], *taps)
    x = jnp.where(is_class[:, None], params["class_embd"] + params["class_position"], x)
    return vit.layer_norm(ops, config, params, "input_norm", x)


def keys_and_values(
    ops: Ops, config: Inkling2TowerConfig, params: Params, x: Activations, batch: Batch
) -> KeysAndValues:
    return vit.keys_and_values(ops, config, params, x, batch, interleaved=True)


def block(
    ops: Ops, config: Inkling2TowerConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues
) -> Array:
    def with_output(x: Activations, name: str, values: Activations) -> Activations:
        (output,) = project(ops, params, values, batch, name)
        return ops.map(lambda x, output, gain: x + output * gain, x, output, params[f"{name}_scale"])

    (queries,) = project(ops, params, vit.layer_norm(ops, config, params, "attn_norm", x), batch, "attn_q")
    queries = turned(ops, queries, batch.rotation, config.head_width, interleaved=True)
    x = with_output(x, "attn_output", attended(ops, queries, held, batch, config.head_width, config.head_width**-0.5))
    (hidden,) = project(ops, params, vit.layer_norm(ops, config, params, "ffn_norm", x), batch, "ffn_up")
    return with_output(x, "ffn_down", ops.map(gelu, hidden))


def projector(ops: Ops, config: Inkling2TowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    (hidden,) = project(ops, params, x, batch, "up")
    return project(ops, params, ops.map(gelu, hidden), batch, "down")[0]


def _embedded(run: Runner, config: Inkling2TowerConfig, picture: PaddedPatches, params: Params) -> list[Chunk]:
    """The class row has position 0, and the patches count from 1. It is held last, which attention cannot tell."""
    patches, half, chunks = picture.patches, config.head_width // 2, []
    axes = [(np.pad(places + 1, (0, 1)), half) for places in (patches.columns, patches.rows)]
    entries, shares = embedding.table_taps(patches, config.table_side, embedding.LINEAR)
    is_class = np.arange(len(entries) + 1) == len(entries)
    for _, batch, own in cut(len(is_class), axial_rotation(axes, config.theta)):
        flat = picture.normalized(config, own).reshape(-1, CHANNELS * config.patch**2)
        room = (0, own.stop - own.start - len(flat)), (0, 0)  # For the class row.
        x, *taps = (padded(np.pad(each, room)) for each in (flat, entries[own], shares[own]))
        chunks.append(Chunk(run.call(embed, params, x, batch, tuple(taps), padded(is_class[own])), batch, own))
    return chunks


def weights(config: Inkling2TowerConfig) -> Iterator[Weight]:
    width, hidden, names = config.width, config.hidden_width, Names(0, (f"{PREFIX}backbone.",))
    yield names.matrix("patch_embd", (width, CHANNELS * config.patch**2), "embeddings.patch_embedding")
    table = Origin("embeddings.position_embedding", (config.table_side**2, width))
    yield names.weight("position_embd", table.shape, "dense", table)
    yield names.vector("class_embd", width, "embeddings.class_embedding")
    yield names.vector("class_position", width, "embeddings.cls_position_embedding")
    yield from names.layer_norm("input_norm", width, "ln_pre", "")
    for number, layer in tower.blocks_of(config):
        names = Names(layer, (f"{PREFIX}backbone.layers.{number}.",))
        yield from names.layer_norm("attn_norm", width, "ln_1", "")
        for part in "q", "k", "v":
            yield from names.biased(f"attn_{part}", (width, width), f"self_attn.{part}_proj")
        yield from names.biased("attn_output", (width, width), "self_attn.out_proj")
        yield names.vector("attn_output_scale", width, "ls_1.gamma")
        yield from names.layer_norm("ffn_norm", width, "ln_2", "")
        yield from names.biased("ffn_up", (hidden, width), "mlp.c_fc")
        yield from names.biased("ffn_down", (width, hidden), "mlp.c_proj")
        yield names.vector("ffn_down_scale", width, "ls_2.gamma")
    names = Names(config.layers - 1, (PREFIX,))
    yield names.matrix("up", (config.projector_hidden_width, width * config.merge**2), "proj_in")
    yield names.matrix("down", (config.output_width, config.projector_hidden_width), "proj_out")


def from_hf(fields: Fields) -> Inkling2TowerConfig:
    """The publisher and transformers spell the patch's size and the token's differently."""
    vision = fields.section("vision_config")
    require(vision, "hidden_act", ("gelu",))
    require(vision, "projector_bias", (False,))
    require(vision, "num_channels", (CHANNELS,))
    depth, width = vision.count("num_hidden_layers", 23, MAX_LAYERS), vision.count("hidden_size", 1024)
    return Inkling2TowerConfig(
        width=width,
        layers=2 + depth,
        depth=depth,
        heads=vision.count("num_attention_heads", 16),
        hidden_width=vision.count("intermediate_size", int(min(width * vision.number("mlp_ratio", 4.0), 1 << 40))),
        norm_epsilon=vision.number("layer_norm_eps", 1e-5),
        output_width=vision.count("text_hidden_size", 4608),
        patch=vision.count("native_patch_size", vision.get("patch_size", 20), tower.MAX_PATCH),
        merge=vision.count("adapter_merge_size", vision.get("spatial_merge_size", 2), tower.MAX_MERGE),
        usual_tokens=inkling.USUAL_TOKENS,
        table_side=vision.count("posemb_grid_size", 32),
        projector_hidden_width=vision.count("projection_hidden_dim", 4096),
        theta=rope_parameters(vision).number("rope_theta", 10_000.0),
        **tower.processing_from_hf(fields.section("image_processor"), 0.5, 0.5, inkling.LANCZOS),
    )


FAMILY = TowerFamily(
    model_type="inkling2_vision",
    config_class=Inkling2TowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=safetensors_only.from_gguf,
    weights=weights,
    tensors=inkling.FAMILY.tensors,
    marks=inkling.MARKS,
    reframe=inkling.reframe,
    grid=grid,
    scale=scale,
    encode=encode,
)
