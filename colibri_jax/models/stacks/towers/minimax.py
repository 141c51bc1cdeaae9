"""MiniMax M3's tower: CLIP's blocks with rotations by time, row and column, over a picture sized as Qwen sizes it."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import KeysAndValues
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import embedding, openai_clip, qwen, safetensors_only, tower, vit
from colibri_jax.models.stacks.towers.embedding import FRAMES
from colibri_jax.models.stacks.towers.tower import CHANNELS, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Weight
from colibri_jax.pictures.tokens import Grid

PREFIX = "vision_tower.vision_model."
LEAST_PIXELS, MOST_PIXELS = 56**2, 672**2


@dataclass(frozen=True, kw_only=True)
class MiniMaxTowerConfig(TowerConfig):
    projector_hidden_width: int
    least_pixels: int
    theta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_width < 6:
            raise ModelError(f"The vision tower has heads of {self.head_width} values, and needs 2 for each of 3 axes.")

    @property
    def widest_in_projector(self) -> int:
        return max(self.output_width * self.merge**2, self.projector_hidden_width)


def grid(config: MiniMaxTowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    return qwen.nearest_grid(config.patch * config.merge, config.least_pixels, width, height, most_tokens)


def encode(run: Runner, config: MiniMaxTowerConfig, pixels: Pixels) -> Floats:
    patches, third = Patches.of(config, pixels), config.head_width // 6 * 2  # What is left of a head does not turn.
    axes = np.zeros_like(patches.rows), patches.rows, patches.columns
    rotation = axial_rotation([(places, third) for places in axes], config.theta)
    chunks = embedding.embedded(run, config, embed, patches, rotation)
    states = tower.through_blocks(run, config, vit.keys_and_values, block, chunks)
    return tower.projected(run, config, projector, tower.merged(config, states))


def embed(ops: Ops, config: MiniMaxTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    (x,) = project(ops, params, embedding.in_each_frame(x), batch, "patch_embd")
    return vit.layer_norm(ops, config, params, "input_norm", x)


def block(
    ops: Ops, config: MiniMaxTowerConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues
) -> Array:
    return vit.block(ops, config, params, x, batch, held, activation=gelu)


def projector(ops: Ops, config: MiniMaxTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    """One network takes each of a token's patches to the language model's width, and a second joins them."""

    def network(name: str, values: Activations) -> Activations:
        (hidden,) = project(ops, params, values, batch, f"{name}_up")
        return project(ops, params, ops.map(gelu, hidden), batch, f"{name}_down")[0]

    patches = [network("patch", each) for each in jnp.split(x, config.merge**2, axis=1)]
    return network("merge", jnp.concatenate(patches, axis=1))


def weights(config: MiniMaxTowerConfig) -> Iterator[Weight]:
    width, hidden, names = config.width, config.hidden_width, Names(0, (PREFIX,))
    kernel = width, CHANNELS, FRAMES, config.patch, config.patch
    yield names.matrix("patch_embd", kernel, "embeddings.patch_embedding")
    yield from names.layer_norm("input_norm", width, "pre_layrnorm", "")
    for number, layer in tower.blocks_of(config):
        names = Names(layer, (f"{PREFIX}encoder.layers.{number}.",))
        yield from names.layer_norm("attn_norm", width, "layer_norm1", "")
        for part in "q", "k", "v":
            yield from names.biased(f"attn_{part}", (width, width), f"self_attn.{part}_proj")
        yield from names.biased("attn_output", (width, width), "self_attn.out_proj")
        yield from names.layer_norm("ffn_norm", width, "layer_norm2", "")
        yield from names.biased("ffn_up", (hidden, width), "mlp.fc1")
        yield from names.biased("ffn_down", (width, hidden), "mlp.fc2")
    for name, prefix, inputs in (
        ("patch", "multi_modal_projector.", width),
        ("merge", "patch_merge_mlp.", config.output_width * config.merge**2),
    ):
        names = Names(config.layers - 1, (prefix,))
        yield from names.biased(f"{name}_up", (config.projector_hidden_width, inputs), "linear_1")
        yield from names.biased(f"{name}_down", (config.output_width, config.projector_hidden_width), "linear_2")


def from_hf(fields: Fields) -> MiniMaxTowerConfig:
    vision, processor = fields.section("vision_config"), fields.section("image_processor")
    vision = vision.overridden(vision.section("img_token_compression_config").values)  # Only the publisher has it.
    require(vision, "hidden_act", ("gelu",))
    require(vision, "position_embedding_type", ("rope",))
    require(vision, "rope_mode", ("3d",))
    require(vision, "image_token_compression_method", ("patch_merge",))
    require(vision, "temporal_patch_size", (FRAMES,))
    require(vision, "num_channels", (CHANNELS,))
    require(fields, "projector_hidden_act", ("gelu",))
    for section in fields, vision:
        require(section, "vision_feature_layer", (-1,))
        require(section, "vision_feature_select_strategy", ("full",))
    if processor.get("size") == [672, 672]:  # The publisher's spelling of the usual limits.
        processor = processor.overridden({"size": None})
    size, depth = processor.section("size"), vision.count("num_hidden_layers", 32, MAX_LAYERS)
    patch = vision.count("patch_size", 14, tower.MAX_PATCH)
    merge = vision.count("spatial_merge_size", 2, tower.MAX_MERGE)
    most_pixels = processor.count("max_pixels", size.get("longest_edge", MOST_PIXELS), 1 << 40)
    return MiniMaxTowerConfig(
        width=vision.count("hidden_size", 1280),
        layers=2 + depth,
        depth=depth,
        heads=vision.count("num_attention_heads", 16),
        hidden_width=vision.count("intermediate_size", 5120),
        norm_epsilon=vision.number("layer_norm_eps", 1e-5),
        output_width=fields.section("text_config").count("hidden_size", 6144),
        patch=patch,
        merge=merge,
        usual_tokens=max(most_pixels // (patch * merge) ** 2, 1),
        least_pixels=processor.count("min_pixels", size.get("shortest_edge", LEAST_PIXELS)),
        projector_hidden_width=fields.count("projector_hidden_size", 6144),
        theta=rope_parameters(vision).number("rope_theta", vision.number("rope_theta", 10_000.0)),
        **openai_clip.processing_from_hf(processor, tower.BICUBIC),
    )


FAMILY = TowerFamily(
    model_type="minimax_m3_vision",
    config_class=MiniMaxTowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=safetensors_only.from_gguf,
    weights=weights,
    tensors=r"(vision_tower|multi_modal_projector|patch_merge_mlp)\.",
    marks=Marks("]<]start of image[>[", "]<]end of image[>[", "]<]image[>["),
    grid=grid,
    encode=encode,
)
