"""The tower of GLM-5.3-Flash: a picture at its own size on black, and blocks with RMS norms and a clamped SwiGLU."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxtyping import Array

from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.arithmetic import clamped_swiglu
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import KeysAndValues, attended, turned
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import canvas, embedding, openai_clip, safetensors_only, tower
from colibri_jax.models.stacks.towers.embedding import FRAMES
from colibri_jax.models.stacks.towers.tower import CHANNELS, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Weight
from colibri_jax.pictures.tokens import Grid

if TYPE_CHECKING:
    from PIL.Image import Image

PREFIXES = "model.visual.", "visual."
MERGER_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class GlmTowerConfig(TowerConfig):
    merger_width: int
    least_tokens: int
    swiglu_limit: float
    theta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_pairs_for_two_axes()

    @property
    def widest_in_projector(self) -> int:
        """The gate's values and those that it gates."""
        return 2 * self.merger_width


def grid(config: GlmTowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    def with_height(pixels: int) -> Grid:
        return canvas.covering(config, (max(width * pixels // height, 1), pixels))

    found, least_tokens = with_height(height), min(config.least_tokens, most_tokens)
    if found.tokens < least_tokens:
        factor = math.sqrt(least_tokens * (config.patch * config.merge) ** 2 / (height * width))
        found = canvas.covering(config, (math.ceil(width * factor), math.ceil(height * factor)))
    if found.tokens <= most_tokens:
        return found
    tallest = bisect_right(range(1, height + 1), most_tokens, key=lambda pixels: with_height(pixels).tokens)
    return with_height(tallest) if tallest else Grid(1, 1)


def scale(config: GlmTowerConfig, image: "Image", grid: Grid) -> Pixels:
    """Only a picture with less than the least area is enlarged."""
    (width, height), (full_width, full_height) = image.size, config.size_of(grid)
    factor = min(full_width / width, full_height / height)
    if width * height >= config.least_tokens * (config.patch * config.merge) ** 2:
        factor = min(factor, 1.0)
    size = max(int(width * factor), 1), max(int(height * factor), 1)
    return canvas.on_black(config, canvas.scaled(config, image, size), grid)


def encode(run: Runner, config: GlmTowerConfig, pixels: Pixels) -> Floats:
    patches, half = Patches.of(config, pixels), config.head_width // 2
    rotation = axial_rotation([(patches.rows, half), (patches.columns, half)], config.theta)
    chunks = embedding.embedded(run, config, embed, patches, rotation)
    states = tower.through_blocks(run, config, keys_and_values, block, chunks)
    return tower.projected(run, config, merger, tower.merged(config, states))


def embed(ops: Ops, config: GlmTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    return project(ops, params, embedding.in_each_frame(x), batch, "patch_embd")[0]


def keys_and_values(ops: Ops, config: GlmTowerConfig, params: Params, x: Activations, batch: Batch) -> KeysAndValues:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    keys, values = project(ops, params, normed, batch, "attn_k", "attn_v")
    return _turned_heads(ops, config, params["attn_k_norm"], keys, batch), values


def block(ops: Ops, config: GlmTowerConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues) -> Array:
    (queries,) = project(ops, params, ops.rms_norm(x, params["attn_norm"], config.norm_epsilon), batch, "attn_q")
    queries = _turned_heads(ops, config, params["attn_q_norm"], queries, batch)
    mixed = attended(ops, queries, held, batch, config.head_width, config.head_width**-0.5)
    x = ops.add_scaled(x, project(ops, params, mixed, batch, "attn_output")[0], 1.0)
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    return ops.add_scaled(x, _feed_forward(ops, config, params, normed, batch), 1.0)


def merger(ops: Ops, config: GlmTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    """A convolution joins a token's patches, so their channels come first."""
    normed = ops.rms_norm(x, params["output_norm"], config.norm_epsilon)
    by_channel = normed.reshape(len(x), -1, config.width).swapaxes(1, 2).reshape(x.shape)
    (x,) = project(ops, params, by_channel, batch, "downsample")
    (x,) = project(ops, params, x, batch, "projection")
    x = ops.map(gelu, ops.layer_norm(x, params["norm"], params["norm_bias"], MERGER_EPSILON))
    return _feed_forward(ops, config, params, x, batch)


def _turned_heads(ops: Ops, config: GlmTowerConfig, norm: Array, x: Activations, batch: Batch) -> Activations:
    return turned(ops, ops.rms_norm(x, norm, config.norm_epsilon), batch.rotation, config.head_width)


def _feed_forward(ops: Ops, config: GlmTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    hidden = ops.map(clamped_swiglu(config.swiglu_limit), *project(ops, params, x, batch, "ffn_gate", "ffn_up"))
    return project(ops, params, hidden, batch, "ffn_down")[0]


def weights(config: GlmTowerConfig) -> Iterator[Weight]:
    width, hidden, output = config.width, config.hidden_width, config.output_width
    kernel = width, CHANNELS, FRAMES, config.patch, config.patch
    yield from Names(0, PREFIXES).biased("patch_embd", kernel, "patch_embed.proj")
    for number, layer in tower.blocks_of(config):
        names = Names(layer, tuple(f"{prefix}blocks.{number}." for prefix in PREFIXES))
        yield names.vector("attn_norm", width, "norm1.weight")
        yield from names.fused(dict.fromkeys(("attn_q", "attn_k", "attn_v"), width), width, "attn.qkv", "")
        for part in "q", "k":
            yield names.vector(f"attn_{part}_norm", config.head_width, f"attn.{part}_norm.weight")
        yield from names.biased("attn_output", (width, width), "attn.proj")
        yield names.vector("ffn_norm", width, "norm2.weight")
        for part in "gate", "up":
            yield from names.biased(f"ffn_{part}", (hidden, width), f"mlp.{part}_proj")
        yield from names.biased("ffn_down", (width, hidden), "mlp.down_proj")
    names = Names(config.layers - 1, PREFIXES)
    yield names.vector("output_norm", width, "post_layernorm.weight")
    yield from names.biased("downsample", (output, width, config.merge, config.merge), "downsample")
    yield names.matrix("projection", (output, output), "merger.proj")
    yield from names.layer_norm("norm", output, "merger.post_projection_norm", "")
    for part in "gate", "up":
        yield names.matrix(f"ffn_{part}", (config.merger_width, output), f"merger.{part}_proj")
    yield names.matrix("ffn_down", (output, config.merger_width), "merger.down_proj")


def from_hf(fields: Fields) -> GlmTowerConfig:
    vision, processor = fields.section("vision_config"), fields.section("image_processor")
    require(vision, "hidden_act", ("silu",))
    require(vision, "attention_bias", (True,))
    require(vision, "temporal_patch_size", (FRAMES,))
    require(vision, "in_channels", (CHANNELS,))
    require(processor, "patch_expand_factor", (1,))
    depth = vision.count("depth", 24, MAX_LAYERS)
    return GlmTowerConfig(
        width=vision.count("hidden_size", 1024),
        layers=2 + depth,
        depth=depth,
        heads=vision.count("num_heads", 16),
        hidden_width=vision.count("intermediate_size", 4096),
        norm_epsilon=vision.number("rms_norm_eps", 1e-5),
        output_width=vision.count("out_hidden_size", 1536),
        patch=vision.count("patch_size", 14, tower.MAX_PATCH),
        merge=vision.count("spatial_merge_size", 2, tower.MAX_MERGE),
        usual_tokens=processor.count("max_image_tokens", 8000),
        least_tokens=processor.count("min_image_tokens", 16),
        merger_width=vision.count("projection_intermediate_size", 10240),
        swiglu_limit=vision.number("swiglu_limit", 10.0),
        theta=rope_parameters(vision).number("rope_theta", 10_000.0),
        **openai_clip.processing_from_hf(processor, tower.BICUBIC),
    )


FAMILY = TowerFamily(
    model_type="glm5_next_vision",
    config_class=GlmTowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=safetensors_only.from_gguf,
    weights=weights,
    tensors=r"(model\.)?visual\.",
    marks=Marks("<|begin_of_image|>", "<|end_of_image|>", "<|image|>"),
    grid=grid,
    scale=scale,
    encode=encode,
)
