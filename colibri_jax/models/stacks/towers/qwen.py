"""The tower of Qwen3-VL and of Qwen3.5 to 3.8: a picture at its own size, with rotations by row and column.

Qwen3-VL also merges the output of some inner blocks, for the language model's first layers. That is its DeepStack.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import Attention, Chunk, gathered, mapped
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import embedding, tower, vit
from colibri_jax.models.stacks.towers.embedding import FRAMES
from colibri_jax.models.stacks.towers.tower import CHANNELS, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Weight
from colibri_jax.pictures.tokens import Grid

PREFIXES = "model.visual.", "visual."
# What the published processors and text models have. An mmproj file states none of it. With Qwen3.5's 32 pairs, these
# sections give the same turns as its own 11, 11 and 10.
LEAST_PIXELS, MOST_PIXELS, SECTIONS = 256**2, 4096**2, (24, 20, 20)
THETA = 10_000.0


@dataclass(frozen=True, kw_only=True)
class QwenTowerConfig(TowerConfig):
    table_side: int  # The learned positions are a square, which is stretched over the picture.
    least_pixels: int
    deep_blocks: tuple[int, ...]
    theta: float = THETA
    has_kernel_by_frame: bool = False  # As an mmproj file has.

    def __post_init__(self) -> None:
        super().__post_init__()
        is_ordered = list(self.deep_blocks) == sorted({*self.deep_blocks} & {*range(self.depth)})
        if self.head_width % 4 or not is_ordered or len(self.sections) != 3:
            raise ModelError(
                "The vision tower needs heads that are a multiple of 4 wide, DeepStack blocks that it has, in order, "
                "and three rotary sections. Check its config."
            )

    @property
    def planes(self) -> int:
        return 1 + len(self.deep_blocks)


def grid(config: QwenTowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    return nearest_grid(config.patch * config.merge, config.least_pixels, width, height, most_tokens)


def nearest_grid(side: int, least_pixels: int, width: int, height: int, most_tokens: int) -> Grid:
    """For tokens with a side of so many pixels."""
    most_pixels = most_tokens * side**2
    rows, columns = round(height / side), round(width / side)
    if rows * columns > most_tokens:
        shrink = math.sqrt(height * width / most_pixels)
        rows, columns = (math.floor(each / shrink / side) for each in (height, width))
    elif rows * columns * side**2 < (least_pixels := min(least_pixels, most_pixels)):
        stretch = math.sqrt(least_pixels / (height * width))
        rows, columns = (math.ceil(each * stretch / side) for each in (height, width))
    rows = min(max(rows, 1), most_tokens)  # A thin strip keeps one row or column, and is squeezed to the limit.
    return Grid(rows, min(max(columns, 1), most_tokens // rows))


def encode(run: Runner, config: QwenTowerConfig, pixels: Pixels) -> Floats:
    patches = Patches.of(config, pixels)
    chunks = _embedded(run, config, patches)
    attention, deep = Attention(run, len(patches.rows), config.width), []
    for number, layer in tower.blocks_of(config):
        attention.through(layer, vit.keys_and_values, vit.block, chunks)
        if number in config.deep_blocks:
            deep.append(list(chunks))
    del attention
    vectors = np.empty((config.planes, len(patches.rows) // config.merge**2, config.output_width), np.float32)
    for plane, (states, out) in enumerate(zip([chunks, *deep], vectors, strict=True)):
        merged = gathered(states).reshape(len(out), -1)
        run.layer(1 + config.depth + plane, partial(mapped, run, merger, x=merged, out=out))
    return vectors


def embed(
    ops: Ops, config: QwenTowerConfig, params: Params, x: Activations, batch: Batch, corners: Array, shares: Array
) -> Activations:
    if config.has_kernel_by_frame:
        first, second = project(ops, params, x, batch, "patch_embd", "patch_embd_1")
        x = ops.add_scaled(first, second, 1.0)
    else:
        (x,) = project(ops, params, embedding.in_each_frame(x), batch, "patch_embd")
    return embedding.with_table(ops, x, params["position_embd"], corners, shares)


def merger(ops: Ops, config: QwenTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    """The last block's merger norms each patch, and an inner one's a token's patches together."""
    normed = vit.layer_norm(ops, config, params, "norm", x.reshape(-1, params["norm"].size)).reshape(x.shape)
    (hidden,) = project(ops, params, normed, batch, "up")
    return project(ops, params, ops.map(gelu, hidden), batch, "down")[0]


def _embedded(run: Runner, config: QwenTowerConfig, patches: Patches) -> list[Chunk]:
    half = config.head_width // 2
    rotation = axial_rotation([(patches.rows, half), (patches.columns, half)], config.theta)
    by_row, by_column = _neighbours(config, patches.rows), _neighbours(config, patches.columns)
    corners, shares = embedding.crossed(by_row, by_column, config.table_side)
    return embedding.embedded(run, config, embed, patches, rotation, corners, shares)


def _neighbours(config: QwenTowerConfig, places: NDArray[np.int32]) -> embedding.Taps:
    """Along one axis: the two entries of the table that each patch lies between, and their shares."""
    last = config.table_side - 1
    below, share = np.divmod(places.astype(np.float32) * np.float32(last) / np.float32(max(places.max(), 1)), 1)
    entries = np.minimum(np.stack([below, below + 1], axis=1), last).astype(np.int32)
    return entries, np.stack([1 - share, share], axis=1)


def weights(config: QwenTowerConfig) -> Iterator[Weight]:
    width, hidden, patch = config.width, config.hidden_width, config.patch
    names = Names(0, PREFIXES, "v.")
    if config.has_kernel_by_frame:
        yield (first := names.matrix("patch_embd", (width, CHANNELS, patch, patch), "", "patch_embd"))
        second = first.origins["gguf"][0]._replace(tensor="v.patch_embd.weight.1")
        yield first._replace(name="patch_embd_1").found_at("gguf", second)
    else:
        yield names.matrix("patch_embd", (width, CHANNELS, FRAMES, patch, patch), "patch_embed.proj", "patch_embd")
    yield names.vector("patch_embd_bias", width, "patch_embed.proj.bias", "patch_embd.bias")
    yield names.matrix("position_embd", (config.table_side**2, width), "pos_embed", "position_embd")
    for number, layer in tower.blocks_of(config):
        names = Names(layer, tuple(f"{prefix}blocks.{number}." for prefix in PREFIXES), f"v.blk.{number}.")
        yield from names.layer_norm("attn_norm", width, "norm1", "ln1")
        parts = dict.fromkeys(("attn_q", "attn_k", "attn_v"), width)
        apart = (weight for part in parts for weight in names.biased(part, (width, width), "", part))  # As Ollama has.
        for fused, alone in zip(names.fused(parts, width, "attn.qkv", "attn_qkv"), apart, strict=True):
            yield fused.also_at("gguf", *alone.origins["gguf"])
        yield from names.biased("attn_output", (width, width), "attn.proj", "attn_out")
        yield from names.layer_norm("ffn_norm", width, "norm2", "ln2")
        yield from names.biased("ffn_up", (hidden, width), "mlp.linear_fc1", "ffn_up")
        yield from names.biased("ffn_down", (width, hidden), "mlp.linear_fc2", "ffn_down")
    yield from _merger_weights(config, 0, "merger", ("v.post_ln", "mm.0", "mm.2"))
    for index, number in enumerate(config.deep_blocks):
        in_gguf = tuple(f"v.deepstack.{number}.{part}" for part in ("norm", "fc1", "fc2"))
        yield from _merger_weights(config, 1 + index, f"deepstack_merger_list.{index}", in_gguf)


def _merger_weights(config: QwenTowerConfig, plane: int, hf: str, gguf: tuple[str, ...]) -> Iterator[Weight]:
    names, merged = Names(1 + config.depth + plane, PREFIXES), config.width * config.merge**2
    yield from names.layer_norm("norm", merged if plane else config.width, f"{hf}.norm", gguf[0])
    yield from names.biased("up", (merged, merged), f"{hf}.linear_fc1", gguf[1])
    yield from names.biased("down", (config.output_width, merged), f"{hf}.linear_fc2", gguf[2])


def from_hf(fields: Fields) -> QwenTowerConfig:
    vision, processor = fields.section("vision_config"), fields.section("image_processor")
    require(vision, "hidden_act", ("gelu_pytorch_tanh",))
    require(vision, "temporal_patch_size", (FRAMES,))
    require(vision, "in_channels", (CHANNELS,))
    has_deep_blocks = str(fields.get("model_type")).startswith("qwen3_vl")
    deep_blocks = vision.with_defaults(deepstack_visual_indexes=[8, 16, 24]).items("deepstack_visual_indexes", int)
    deep_blocks = deep_blocks if has_deep_blocks else []
    depth, size = vision.count("depth", 27, MAX_LAYERS), processor.section("size")
    patch, merge = (
        vision.count("patch_size", 16, tower.MAX_PATCH),
        vision.count("spatial_merge_size", 2, tower.MAX_MERGE),
    )
    most_pixels = processor.count("max_pixels", size.get("longest_edge", MOST_PIXELS), 1 << 40)
    usual_sections = SECTIONS if has_deep_blocks else (11, 11, 10)
    return QwenTowerConfig(
        width=vision.count("hidden_size", 1152),
        layers=2 + depth + len(deep_blocks),
        depth=depth,
        heads=vision.count("num_heads", 16),
        hidden_width=vision.count("intermediate_size", 4304),
        norm_epsilon=1e-6,
        output_width=vision.count("out_hidden_size", 3584),
        patch=patch,
        merge=merge,
        usual_tokens=max(most_pixels // (patch * merge) ** 2, 1),
        least_pixels=processor.count("min_pixels", size.get("shortest_edge", LEAST_PIXELS)),
        table_side=math.isqrt(vision.count("num_position_embeddings", 2304)),
        deep_blocks=tuple(deep_blocks),
        theta=rope_parameters(vision).number("rope_theta", THETA),
        sections=tuple(rope_parameters(fields.section("text_config")).items("mrope_section", int) or usual_sections),
        **tower.processing_from_hf(processor, 0.5, 0.5, tower.BICUBIC),
    )


def from_gguf(header: GgufHeader) -> QwenTowerConfig:
    fields, sizes = header.fields, tower.sizes_from_gguf(header.fields)
    merge = fields.count("vision.spatial_merge_size", 2, tower.MAX_MERGE)
    deep_blocks = [n for n in range(sizes["depth"]) if f"v.deepstack.{n}.fc1.weight" in header.shapes]
    return QwenTowerConfig(
        layers=2 + sizes["depth"] + len(deep_blocks),
        merge=merge,
        usual_tokens=max(fields.count("vision.image_max_pixels", MOST_PIXELS) // (sizes["patch"] * merge) ** 2, 1),
        least_pixels=fields.count("vision.image_min_pixels", LEAST_PIXELS),
        table_side=math.isqrt(header.shapes.get("v.position_embd.weight", (1,))[0]),
        deep_blocks=tuple(deep_blocks),
        has_kernel_by_frame=True,
        sections=SECTIONS,
        resample=tower.BICUBIC,
        **sizes,
    )


FAMILY = TowerFamily(
    model_type="qwen3_vl_vision",
    config_class=QwenTowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    tensors=r"(model\.)?visual\.",
    marks=Marks("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    grid=grid,
    encode=encode,
)
