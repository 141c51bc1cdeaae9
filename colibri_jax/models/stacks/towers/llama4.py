"""Llama 4's tower: a picture is laid on a canvas of square tiles, and each tile is read alone.

Where there are several, one more tile shows the whole picture, stretched. A `Grid` counts the tokens of the canvas.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array
from ml_dtypes import bfloat16

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import Chunk, KeysAndValues, cut, padded, rows_of
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import tower, vit
from colibri_jax.models.stacks.towers.tower import CHANNELS, Layout, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.pictures.tokens import Grid

if TYPE_CHECKING:
    from PIL.Image import Image

PREFIXES = "vision_model.", "model.vision_model."
PROJECTOR_PREFIXES = "multi_modal_projector.", "model.multi_modal_projector."
NEXT_TILE, NEXT_ROW, WHOLE_PICTURE = "<|tile_x_separator|>", "<|tile_y_separator|>", "<|image|>"
USUAL_TILES, THETA = 16, 10_000.0  # An mmproj file states neither.
MAX_TILES = 256
# A block's second norm in a GGUF. Since Gemma 4 shares its name in transformers, the converter gives it Gemma's.
FFN_NORMS = "ln2", "attn_post_norm"


@dataclass(frozen=True, kw_only=True)
class Llama4TowerConfig(TowerConfig):
    tile_side: int  # In pixels.
    most_tiles: int  # Of a canvas.
    adapter_width: int
    theta: float
    fills_canvas: bool = False  # Whether a picture is enlarged to the largest canvas, or else to one tile at most.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_pairs_for_two_axes()
        if not self.side_tokens or self.tile_side % (self.patch * self.merge):
            raise ModelError(
                f"The vision tower's tiles of {self.tile_side} pixels cannot be cut into tokens of "
                f"{self.patch * self.merge}. Check its config."
            )

    @property
    def side_tokens(self) -> int:
        return self.tile_side // (self.patch * self.merge)

    @property
    def tile_patches(self) -> int:
        return (self.tile_side // self.patch) ** 2

    @property
    def widest_in_projector(self) -> int:
        return self.adapter_width

    def canvas_of(self, grid: Grid) -> tuple[int, int]:
        """Its rows and columns of tiles."""
        return math.ceil(grid.rows / self.side_tokens), math.ceil(grid.columns / self.side_tokens)

    def rows_of(self, grid: Grid) -> tuple[int, int]:
        """Each tile has a class token after its patches."""
        return _with_whole(math.prod(self.canvas_of(grid))) * (self.tile_patches + 1), self.tile_patches + 1


def grid(config: Llama4TowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    """The canvas that leaves the least room around the picture, or if none holds it, the one that shrinks it least."""
    most_tiles = max(min(config.most_tiles, most_tokens // (config.side_tokens**2 + 1) - 1), 1)
    scales = {
        (rows, columns): config.tile_side * min(Fraction(rows, height), Fraction(columns, width))
        for rows in range(1, most_tiles + 1)
        for columns in range(1, most_tiles // rows + 1)
    }
    holding = [scale for scale in scales.values() if scale >= 1]
    best = min(holding) if holding and not config.fills_canvas else max(scales.values())
    rows, columns = min((canvas for canvas, scale in scales.items() if scale == best), key=math.prod)
    return Grid(rows * config.side_tokens, columns * config.side_tokens)


def layout(config: Llama4TowerConfig, grid: Grid) -> Layout:
    (rows, columns), tile = config.canvas_of(grid), config.side_tokens**2
    row: list[int | str] = [*(tile, NEXT_TILE) * (columns - 1), tile, NEXT_ROW]
    return [*(row * rows if rows * columns > 1 else ()), WHOLE_PICTURE, tile]


def tiled(config: Llama4TowerConfig, image: "Image", grid: Grid) -> Pixels:
    """The tiles, one below another. The picture lies at the canvas's top left, and the rest is black."""
    (rows, columns), side = config.canvas_of(grid), config.tile_side
    tiles = np.empty((_with_whole(rows * columns), side, side, CHANNELS), np.uint8)
    scaled = image.resize(_scaled_size(config, image.size, config.size_of(grid)), config.resample)
    for index, (row, column) in enumerate(np.ndindex(rows, columns)):
        tiles[index] = np.asarray(scaled.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
    if rows * columns > 1:
        tiles[-1] = np.asarray(image.resize((side, side), config.resample))
    return tiles.reshape(-1, side, CHANNELS)


def _scaled_size(config: Llama4TowerConfig, size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    (width, height), (most_width, most_height) = size, canvas
    if not config.fills_canvas:
        most_width = min(max(width, config.tile_side), most_width)
        most_height = min(max(height, config.tile_side), most_height)
    across, down = most_width / width, most_height / height
    if across < down:
        return most_width, min(max(math.floor(height * across), 1), most_height)
    return min(max(math.floor(width * down), 1), most_width), most_height


def _with_whole(canvas_tiles: int) -> int:
    return canvas_tiles + 1 if canvas_tiles > 1 else 1


def encode(run: Runner, config: Llama4TowerConfig, pixels: Pixels) -> Floats:
    """All tiles go through a layer together, so that its weights are read once."""
    chunks = run.layer(0, partial(_embedded, run, config, Patches.of(config, pixels)))
    states = tower.through_blocks(run, config, keys_and_values, block, chunks)
    without_class_tokens = states.reshape(-1, config.tile_patches + 1, config.width)[:, :-1]
    return tower.projected(run, config, projector, tower.merged(config, without_class_tokens))


def embed(
    ops: Ops, config: Llama4TowerConfig, params: Params, x: Activations, batch: Batch, places: Array, is_class: Array
) -> Activations:
    """A class token's row of `x` is zeros."""
    (x,) = project(ops, params, x, batch, "patch_embd")
    learned = rows_of(ops, params["position_embd"], places)
    x = ops.map(
        lambda x, token, is_class, place: x + token * is_class + place, x, params["class_embd"], is_class, learned
    )
    return vit.layer_norm(ops, config, params, "input_norm", x)


def keys_and_values(ops: Ops, config: Llama4TowerConfig, params: Params, x: Activations, batch: Batch) -> KeysAndValues:
    return vit.keys_and_values(ops, config, params, x, batch, interleaved=True)


def block(
    ops: Ops, config: Llama4TowerConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues
) -> Array:
    return vit.block(ops, config, params, x, batch, held, interleaved=True, activation=gelu)


def projector(ops: Ops, config: Llama4TowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    x = vit.layer_norm(ops, config, params, "output_norm", x.reshape(-1, config.width)).reshape(x.shape)
    for name in "adapter_1", "adapter_2":
        x = ops.map(gelu, project(ops, params, x, batch, name)[0])
    return project(ops, params, x, batch, "projection")[0]


def _embedded(run: Runner, config: Llama4TowerConfig, patches: Patches, params: Params) -> list[Chunk]:
    count, half = config.tile_patches, config.head_width // 2
    tile, in_tile = np.divmod(np.arange(len(patches.rows) // count * (count + 1), dtype=np.int32), count + 1)
    is_class = in_tile == count
    # The first tile's patches give every tile's places. They turn from 1 on, so that the class token has 0.
    rows, columns = patches.rows[:count], patches.columns[:count]
    places = np.append(rows * math.isqrt(count) + columns, np.int32(count))[in_tile]
    rotation = axial_rotation([(np.append(each + 1, 0)[in_tile], half) for each in (columns, rows)], config.theta)
    sources, starts = tile * count + np.minimum(in_tile, count - 1), tile * (count + 1)
    levels, chunks = levels_of(config), []
    for _, batch, own in cut(len(places), rotation, starts=starts, ends=starts + count + 1):
        x = tower.channels_first(levels[patches.pixels[sources[own]], np.arange(CHANNELS)])
        x[is_class[own]] = 0
        more = padded(places[own]), padded(is_class[own, None].astype(np.float32))
        chunks.append(Chunk(run.call(embed, params, padded(x), batch, *more), batch, own))
    return chunks


def levels_of(config: Llama4TowerConfig) -> Floats:
    """What each byte of each channel is normalized to. The published processor rounds every step to bfloat16."""
    mean, deviation = np.array([config.mean, config.deviation], bfloat16)
    scaled = (np.arange(256, dtype=np.float32)[:, None] * np.float32(1 / 255)).astype(bfloat16)
    return ((scaled - mean) / deviation).astype(np.float32)


def weights(config: Llama4TowerConfig) -> Iterator[Weight]:
    width, hidden, adapter = config.width, config.hidden_width, config.adapter_width
    names = Names(0, PREFIXES, "v.")
    yield names.matrix("patch_embd", (width, CHANNELS * config.patch**2), "patch_embedding.linear", "patch_embd")
    yield names.vector("class_embd", width, "class_embedding", "class_embd")
    table = Origin("positional_embedding_vlm", (config.tile_patches + 1, width))
    yield names.weight("position_embd", table.shape, "dense", table, table._replace(tensor="position_embd.weight"))
    yield from names.layer_norm("input_norm", width, "layernorm_pre", "pre_ln")
    for number, layer in tower.blocks_of(config):
        names = Names(layer, tuple(f"{prefix}model.layers.{number}." for prefix in PREFIXES), f"v.blk.{number}.")
        yield from names.layer_norm("attn_norm", width, "input_layernorm", "ln1")
        for part in "q", "k", "v":
            yield from names.biased(f"attn_{part}", (width, width), f"self_attn.{part}_proj", f"attn_{part}")
        yield from names.biased("attn_output", (width, width), "self_attn.o_proj", "attn_out")
        spellings = (names.layer_norm("ffn_norm", width, "post_attention_layernorm", each) for each in FFN_NORMS)
        for earlier, later in zip(*spellings, strict=True):
            yield earlier.also_at("gguf", *later.origins["gguf"])
        yield from names.biased("ffn_up", (hidden, width), "mlp.fc1", "ffn_up")
        yield from names.biased("ffn_down", (width, hidden), "mlp.fc2", "ffn_down")
    names = Names(config.layers - 1, PREFIXES)
    yield from names.layer_norm("output_norm", width, "layernorm_post", "v.post_ln")
    yield names.matrix("adapter_1", (adapter, width * config.merge**2), "vision_adapter.mlp.fc1", "mm.model.mlp.1")
    yield names.matrix("adapter_2", (adapter, adapter), "vision_adapter.mlp.fc2", "mm.model.mlp.2")
    names = Names(config.layers - 1, PROJECTOR_PREFIXES)
    yield names.matrix("projection", (config.output_width, adapter), "linear_1", "mm.model.fc")


def from_hf(fields: Fields) -> Llama4TowerConfig:
    vision, processor = fields.section("vision_config"), fields.section("image_processor")
    depth, rope = vision.count("num_hidden_layers", 34, MAX_LAYERS), rope_parameters(vision)
    tile_side, patch = vision.count("image_size", 448), vision.count("patch_size", 14, tower.MAX_PATCH)
    merges = {1 / merge: merge for merge in range(1, tower.MAX_MERGE + 1)}
    require(vision, "pixel_shuffle_ratio", tuple(merges))
    require(vision, "hidden_act", ("gelu",))
    require(vision, "num_channels", (CHANNELS,))
    require(vision, "vision_feature_layer", (-1,))
    require(rope, "rope_type", ("default",))
    require(processor, "do_normalize", (True,))
    for side in "height", "width":
        require(processor.section("size"), side, (tile_side,))
    merge = merges[vision.get("pixel_shuffle_ratio", 0.5)]
    most_tiles = processor.count("max_patches", USUAL_TILES, MAX_TILES)
    return Llama4TowerConfig(
        width=vision.count("hidden_size", 768),
        layers=2 + depth,
        depth=depth,
        heads=vision.count("num_attention_heads", 16),
        hidden_width=vision.count("intermediate_size", 5632),
        norm_epsilon=vision.number("norm_eps", 1e-5),
        output_width=fields.section("text_config").count("hidden_size", 5120),
        patch=patch,
        merge=merge,
        usual_tokens=_most_tokens(most_tiles, tile_side // (patch * merge)),
        tile_side=tile_side,
        most_tiles=most_tiles,
        adapter_width=vision.count("projector_input_dim", 4096),
        theta=rope.number("rope_theta", vision.number("rope_theta", THETA)),
        fills_canvas=bool(processor.get("resize_to_max_canvas")),
        **tower.processing_from_hf(processor, 0.5, 0.5, tower.BILINEAR),
    )


def from_gguf(header: GgufHeader) -> Llama4TowerConfig:
    fields, sizes = header.fields, tower.sizes_from_gguf(header.fields)
    merge, tile_side = (
        fields.count("vision.projector.scale_factor", 2, tower.MAX_MERGE),
        fields.count("vision.image_size"),
    )
    return Llama4TowerConfig(
        layers=2 + sizes["depth"],
        merge=merge,
        usual_tokens=_most_tokens(USUAL_TILES, tile_side // (sizes["patch"] * merge)),
        tile_side=tile_side,
        most_tiles=USUAL_TILES,
        adapter_width=(*header.shapes.get("mm.model.mlp.1.weight", ()), 1)[0],
        theta=fields.number("rope.freq_base", THETA),
        resample=tower.BILINEAR,
        **sizes,
    )


def _most_tokens(canvas_tiles: int, side_tokens: int) -> int:
    """There is a separator for each tile."""
    return _with_whole(canvas_tiles) * (side_tokens**2 + 1)


FAMILY = TowerFamily(
    model_type="llama4_vision",
    config_class=Llama4TowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    tensors=r"(model\.)?(vision_model|multi_modal_projector)\.",
    marks=Marks("<|image_start|>", "<|image_end|>", "<|patch|>"),
    separators=(NEXT_TILE, NEXT_ROW, WHOLE_PICTURE),
    grid=grid,
    scale=tiled,
    layout=layout,
    encode=encode,
)
