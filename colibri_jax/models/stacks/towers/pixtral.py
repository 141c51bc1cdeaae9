"""Pixtral, the tower of Mistral 3: a picture at its own size, with Llama's block, and a separator after each row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import SWIGLU, Formula, gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import (
    KeysAndValues,
    attended,
    turned,
)
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import embedding, openai_clip, tower
from colibri_jax.models.stacks.towers.tower import CHANNELS, Layout, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Weight
from colibri_jax.pictures.tokens import Grid

PREFIXES = "vision_tower.", "model.vision_tower."
PROJECTOR_PREFIXES = "multi_modal_projector.", "model.multi_modal_projector."
ROW_BREAK = "[IMG_BREAK]"
THETA, NORM_EPSILON = 10_000.0, 1e-5
COLOURS = {"image_mean": list(openai_clip.MEAN), "image_std": list(openai_clip.DEVIATION)}
GATES = {"silu": SWIGLU, "gelu": Formula.of(lambda gate, up: gelu(gate) * up)}


@dataclass(frozen=True, kw_only=True)
class PixtralConfig(TowerConfig):
    longest_side: int  # In pixels. A larger picture is scaled down to it.
    gate: str
    theta: float
    has_merger: bool  # Pixtral 12B has none, and makes a token of each patch.
    merger_epsilon: float
    has_projector_bias: bool
    is_interleaved: bool = False  # llama.cpp's converter makes neighbours of the values that turn together.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_pairs_for_two_axes()
        if self.gate not in GATES:
            raise ModelError(f"The vision tower's gate is {self.gate!r:.40}; it must be {' or '.join(GATES)}.")

    @property
    def widest_in_projector(self) -> int:
        return self.output_width


def grid(config: PixtralConfig, width: int, height: int, most_tokens: int) -> Grid:
    """While that makes too many tokens, the longer side loses one."""
    side = config.patch * config.merge
    longest_side = min(config.longest_side, most_tokens * side)
    while True:
        shrink = max(height / longest_side, width / longest_side, 1)
        found = Grid(*(max(math.ceil(math.floor(each / shrink) / side), 1) for each in (height, width)))
        if _length(found) <= most_tokens:
            return found
        longest_side = (max(found) - 1) * side


def layout(config: PixtralConfig, grid: Grid) -> Layout:
    """The closing mark ends the last row."""
    row: list[int | str] = [grid.columns, ROW_BREAK]
    return (row * grid.rows)[:-1]


def _length(grid: Grid) -> int:
    return grid.tokens + grid.rows - 1


def encode(run: Runner, config: PixtralConfig, pixels: Pixels) -> Floats:
    patches = Patches.of(config, pixels)
    chunks = embedding.embedded(run, config, embed, patches, _rotation(config, patches))
    states = tower.through_blocks(run, config, keys_and_values, block, chunks)
    return tower.projected(run, config, projector, tower.merged(config, states))


def embed(ops: Ops, config: PixtralConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    (x,) = project(ops, params, x, batch, "patch_embd")
    return ops.rms_norm(x, params["input_norm"], config.norm_epsilon)


def keys_and_values(ops: Ops, config: PixtralConfig, params: Params, x: Activations, batch: Batch) -> KeysAndValues:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    keys, values = project(ops, params, normed, batch, "attn_k", "attn_v")
    return turned(ops, keys, batch.rotation, config.head_width, config.is_interleaved), values


def block(ops: Ops, config: PixtralConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues) -> Array:
    (queries,) = project(ops, params, ops.rms_norm(x, params["attn_norm"], config.norm_epsilon), batch, "attn_q")
    queries = turned(ops, queries, batch.rotation, config.head_width, config.is_interleaved)
    mixed = attended(ops, queries, held, batch, config.head_width, config.head_width**-0.5)
    x = ops.add_scaled(x, project(ops, params, mixed, batch, "attn_out")[0], 1.0)
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    hidden = ops.map(GATES[config.gate], *project(ops, params, normed, batch, "ffn_gate", "ffn_up"))
    return ops.add_scaled(x, project(ops, params, hidden, batch, "ffn_down")[0], 1.0)


def projector(ops: Ops, config: PixtralConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    """A row of `x` has a token's patches one after another. The merger takes them channel by channel."""
    if config.has_merger:
        normed = ops.rms_norm(x.reshape(-1, config.width), params["merger_norm"], config.merger_epsilon)
        by_channel = normed.reshape(len(x), -1, config.width).swapaxes(1, 2).reshape(x.shape)
        (x,) = project(ops, params, by_channel, batch, "merger")
    (hidden,) = project(ops, params, x, batch, "up")
    return project(ops, params, ops.map(gelu, hidden), batch, "down")[0]


def _rotation(config: PixtralConfig, patches: Patches) -> Floats:
    """Of a whole head's frequencies, the even ones turn with the row and the odd ones with the column."""
    by_row, by_column = (axial_rotation([(places, config.head_width)], config.theta) for places in patches[1:])
    return np.concatenate([by_row[..., ::2], by_column[..., 1::2]], axis=2)


def weights(config: PixtralConfig) -> Iterator[Weight]:
    width, hidden, names = config.width, config.hidden_width, Names(0, PREFIXES, "v.")
    yield names.matrix("patch_embd", (width, CHANNELS, config.patch, config.patch), "patch_conv", "patch_embd")
    yield names.vector("input_norm", width, "ln_pre.weight", "pre_ln.weight")
    for number, layer in tower.blocks_of(config):
        names = Names(layer, tuple(f"{prefix}transformer.layers.{number}." for prefix in PREFIXES), f"v.blk.{number}.")
        yield names.vector("attn_norm", width, "attention_norm.weight", "ln1.weight")
        for part in "q", "k", "v", "out":
            yield names.matrix(f"attn_{part}", (width, width), f"attention.{part[0]}_proj", f"attn_{part}")
        yield names.vector("ffn_norm", width, "ffn_norm.weight", "ln2.weight")
        for part, shape in ("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden)):
            yield names.matrix(f"ffn_{part}", shape, f"feed_forward.{part}_proj", f"ffn_{part}")
    names = Names(config.layers - 1, PROJECTOR_PREFIXES, "mm.")
    if config.has_merger:
        yield names.vector("merger_norm", width, "norm.weight", "input_norm.weight")
        yield names.matrix("merger", (width, width * config.merge**2), "patch_merger.merging_layer", "patch_merger")
    for name, digit, inputs in ("up", "1", width), ("down", "2", config.output_width):
        matrix, bias = names.biased(name, (config.output_width, inputs), f"linear_{digit}", digit)
        yield from (matrix, bias) if config.has_projector_bias else (matrix,)


def from_hf(fields: Fields) -> PixtralConfig:
    vision, text, processor = map(fields.section, ("vision_config", "text_config", "image_processor"))
    depth, rope = vision.count("num_hidden_layers", 24, MAX_LAYERS), rope_parameters(vision)
    require(vision, "model_type", ("pixtral",))
    require(vision, "hidden_act", tuple(GATES))
    require(vision, "num_channels", (CHANNELS,))
    require(rope, "rope_type", ("default", "axial"))
    require(fields, "projector_hidden_act", ("gelu",))
    require(fields, "vision_feature_layer", (-1, depth))
    require(processor, "do_center_crop", (False,))
    size = processor.section("size")
    if size.values and not size.get("longest_edge"):
        raise ModelError(f"{size.where}: only a longest_edge is supported, and it has none.")
    patch, merge = (
        vision.count("patch_size", 16, tower.MAX_PATCH),
        fields.count("spatial_merge_size", 2, tower.MAX_MERGE),
    )
    longest_side = size.count("longest_edge", vision.count("image_size", 1024))
    return PixtralConfig(
        width=vision.count("hidden_size", 1024),
        layers=2 + depth,
        depth=depth,
        heads=vision.count("num_attention_heads", 16),
        hidden_width=vision.count("intermediate_size", 4096),
        norm_epsilon=NORM_EPSILON,
        output_width=text.count("hidden_size", 4096),
        patch=patch,
        merge=merge,
        usual_tokens=_most_tokens(longest_side, patch * merge),
        longest_side=longest_side,
        gate=vision.get("hidden_act", "gelu"),
        theta=rope.number("rope_theta", vision.number("rope_theta", THETA)),
        has_merger=True,
        merger_epsilon=text.number("rms_norm_eps", 1e-5 if text.get("model_type") == "ministral3" else 1e-6),
        has_projector_bias=bool(fields.get("multimodal_projector_bias")),
        **tower.processing_from_hf(processor.with_defaults(**COLOURS), 0.5, 0.5, tower.BICUBIC),
    )


def from_gguf(header: GgufHeader) -> PixtralConfig:
    usual = {f"vision.{key}": value for key, value in COLOURS.items()}
    fields = header.fields.with_defaults(**usual, **{"vision.attention.layer_norm_epsilon": NORM_EPSILON})
    sizes, longest_side = tower.sizes_from_gguf(fields), fields.count("vision.image_size")
    has_merger = "mm.patch_merger.weight" in header.shapes
    merge = fields.count("vision.spatial_merge_size", 2, tower.MAX_MERGE) if has_merger else 1
    return PixtralConfig(
        layers=2 + sizes["depth"],
        merge=merge,
        usual_tokens=_most_tokens(longest_side, sizes["patch"] * merge),
        longest_side=longest_side,
        gate="gelu" if fields.get("use_gelu") else "silu",
        theta=fields.number("rope.freq_base", THETA),
        has_merger=has_merger,
        merger_epsilon=sizes["norm_epsilon"],
        has_projector_bias="mm.1.bias" in header.shapes,
        is_interleaved=True,
        resample=tower.BICUBIC,
        **sizes,
    )


def _most_tokens(longest_side: int, token_side: int) -> int:
    side_tokens = math.ceil(longest_side / token_side)
    return _length(Grid(side_tokens, side_tokens))


FAMILY = TowerFamily(
    model_type="pixtral_vision",
    config_class=PixtralConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    tensors=r"(model\.)?(vision_tower|multi_modal_projector)\.",
    spare_tensors=r"v\.token_embd\.img_break",  # A copy of the language model's row for the separator.
    marks=Marks("", "[IMG_END]", "[IMG]"),
    separators=(ROW_BREAK,),
    grid=grid,
    layout=layout,
    encode=encode,
)
