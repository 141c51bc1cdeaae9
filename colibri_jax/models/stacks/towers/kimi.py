"""Kimi K2.5's tower, MoonViT: a picture at its own size on black, with both learned positions and rotations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import KeysAndValues
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import canvas, embedding, tower, vit
from colibri_jax.models.stacks.towers.tower import CHANNELS, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.pictures.tokens import Grid

if TYPE_CHECKING:
    from PIL.Image import Image

PREFIXES = ("vision_tower.",)
MOST_PATCHES, MOST_SIDE_PATCHES, THETA, EPSILON = 16384, 512, 10_000.0, 1e-5
BEGIN, CONTENT, END, PAD = "<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"
# The publisher's keys that choose among its towers, such as Kimi K3's, and their values for this one.
VARIANT = {
    "hidden_act": "gelu_pytorch_tanh",
    "activation_func": "gelu_pytorch_tanh",
    "norm_type": "layernorm",
    "pos_emb_type": "divided_fixed",
    "pos_emb_interpolation_mode": "bicubic",
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmerger",
    "projector_hidden_act": "gelu",
}


@dataclass(frozen=True, kw_only=True)
class KimiTowerConfig(TowerConfig):
    table_side: int  # The learned positions are a square, which is stretched over the picture.
    most_patches: int  # The processor's limits. They count whole patches, before the picture is padded.
    most_side_patches: int
    projector_epsilon: float
    theta: float = THETA
    has_pairs_by_axis: bool = False  # As a GGUF has. Otherwise a head's pairs take column and row in turn.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_pairs_for_two_axes()


def grid(config: KimiTowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    return canvas.covering(config, _scaled_size(config, width, height, most_tokens))


def scale(config: KimiTowerConfig, image: "Image", grid: Grid) -> Pixels:
    return canvas.on_black(config, canvas.scaled(config, image, _scaled_size(config, *image.size, grid.tokens)), grid)


def _scaled_size(config: KimiTowerConfig, width: int, height: int, most_tokens: int) -> canvas.Size:
    patches = max(width // config.patch, 1) * max(height // config.patch, 1)
    longest = config.most_side_patches * config.patch
    factor = min(1.0, math.sqrt(config.most_patches / patches), longest / max(width, height))
    size = max(int(width * factor), 1), max(int(height * factor), 1)
    return canvas.shrunk(size, partial(canvas.covering, config), most_tokens)


def encode(run: Runner, config: KimiTowerConfig, pixels: Pixels) -> Floats:
    patches = Patches.of(config, pixels)
    taps = embedding.table_taps(patches, config.table_side, embedding.CUBIC)
    chunks = embedding.embedded(run, config, embed, patches, _rotation(config, patches), *taps)
    states = tower.through_blocks(run, config, keys_and_values, block, chunks)
    return tower.projected(run, config, projector, tower.merged(config, states))


def embed(
    ops: Ops, config: KimiTowerConfig, params: Params, x: Activations, batch: Batch, entries: Array, shares: Array
) -> Activations:
    (x,) = project(ops, params, x, batch, "patch_embd")
    return embedding.with_table(ops, x, params["position_embd"], entries, shares)


def keys_and_values(ops: Ops, config: KimiTowerConfig, params: Params, x: Activations, batch: Batch) -> KeysAndValues:
    return vit.keys_and_values(ops, config, params, x, batch, interleaved=True)


def block(
    ops: Ops, config: KimiTowerConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues
) -> Array:
    return vit.block(ops, config, params, x, batch, held, interleaved=True)


def projector(ops: Ops, config: KimiTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    patches = vit.layer_norm(ops, config, params, "output_norm", x.reshape(-1, config.width))
    patches = ops.layer_norm(patches, params["norm"], params["norm_bias"], config.projector_epsilon)
    (hidden,) = project(ops, params, patches.reshape(x.shape), batch, "up")
    return project(ops, params, ops.map(gelu, hidden), batch, "down")[0]


def _rotation(config: KimiTowerConfig, patches: Patches) -> Floats:
    half = config.head_width // 2
    by_axis = axial_rotation([(patches.columns, half), (patches.rows, half)], config.theta)
    if config.has_pairs_by_axis:
        return by_axis
    return by_axis.reshape(len(by_axis), 2, 2, -1).swapaxes(2, 3).reshape(by_axis.shape)


def weights(config: KimiTowerConfig) -> Iterator[Weight]:
    width, hidden, side, names = config.width, config.hidden_width, config.table_side, Names(0, PREFIXES, "v.")
    yield from names.biased(
        "patch_embd", (width, CHANNELS, config.patch, config.patch), "patch_embed.proj", "patch_embd"
    )
    tables = (Origin(f"{tensor}.weight", (side, side, width)) for tensor in ("patch_embed.pos_emb", "position_embd"))
    yield names.weight("position_embd", (side**2, width), "dense", *tables)
    for number, layer in tower.blocks_of(config):
        names = Names(layer, (f"vision_tower.encoder.blocks.{number}.",), f"v.blk.{number}.")
        yield from names.layer_norm("attn_norm", width, "norm0", "ln1")
        yield from names.fused(dict.fromkeys(("attn_q", "attn_k", "attn_v"), width), width, "wqkv", "attn_qkv")
        yield from names.biased("attn_output", (width, width), "wo", "attn_out")
        yield from names.layer_norm("ffn_norm", width, "norm1", "ln2")
        yield from names.biased("ffn_up", (hidden, width), "mlp.fc0", "ffn_up")
        yield from names.biased("ffn_down", (width, hidden), "mlp.fc1", "ffn_down")
    last, merged = config.layers - 1, width * config.merge**2
    yield from Names(last, PREFIXES, "v.").layer_norm("output_norm", width, "encoder.final_layernorm", "post_ln")
    names = Names(last, ("mm_projector.",), "mm.")
    yield from names.layer_norm("norm", width, "pre_norm", "input_norm")
    yield from names.biased("up", (merged, merged), "proj.0", "1")
    yield from names.biased("down", (config.output_width, merged), "proj.2", "2")


def from_hf(fields: Fields) -> KimiTowerConfig:
    """The publisher and transformers spell most keys differently."""
    vision, processor = fields.section("vision_config"), fields.section("image_processor")
    processor = processor.overridden(processor.section("media_proc_cfg").values)
    for key, value in VARIANT.items():
        require(vision, key, (value,))
    require(processor, "fixed_output_tokens", ())

    def size(key: str, default: int, prefix: str = "vt_") -> int:
        return vision.count(prefix + key, vision.count(key, default))

    side, kernel = size("pos_emb_height", 64, "init_"), vision.items("merge_kernel_size", int) or [2, 2]
    if side != size("pos_emb_width", 64, "init_") or kernel != kernel[:1] * 2 or not 0 < kernel[0] <= tower.MAX_MERGE:
        raise ModelError(
            f"{vision.where}: the table of positions and merge_kernel_size must be squares, the latter with a side "
            f"from 1 to {tower.MAX_MERGE}."
        )
    depth, most_patches = size("num_hidden_layers", 27), processor.count("max_patches", MOST_PATCHES)
    most_side_patches = processor.section("size").count("max_height", MOST_SIDE_PATCHES)
    most_side_patches = processor.count("patch_limit_on_one_side", most_side_patches)
    return KimiTowerConfig(
        width=size("hidden_size", 1152),
        layers=2 + depth,
        depth=depth,
        heads=size("num_attention_heads", 16),
        hidden_width=size("intermediate_size", 4304),
        norm_epsilon=EPSILON,
        output_width=fields.section("text_config").count("hidden_size", 7168),
        patch=vision.count("patch_size", 14, tower.MAX_PATCH),
        merge=kernel[0],
        table_side=side,
        projector_epsilon=vision.number("projector_ln_eps", fields.number("projection_layer_norm_eps", EPSILON)),
        theta=rope_parameters(vision).number("rope_theta", THETA),
        **_limits(processor.count("in_patch_limit", most_patches), most_side_patches, kernel[0]),
        **tower.processing_from_hf(processor, 0.5, 0.5, tower.BICUBIC),
    )


def from_gguf(header: GgufHeader) -> KimiTowerConfig:
    """The file's one epsilon is the projector's."""
    fields, sizes = header.fields, tower.sizes_from_gguf(header.fields)
    merge, patch_pixels = fields.count("vision.projector.scale_factor", 2, tower.MAX_MERGE), sizes["patch"] ** 2
    most_pixels = fields.count("vision.image_max_pixels", MOST_PATCHES * patch_pixels, 1 << 32)
    sizes["norm_epsilon"] = EPSILON
    return KimiTowerConfig(
        layers=2 + sizes["depth"],
        merge=merge,
        table_side=header.shapes.get("v.position_embd.weight", (1,))[0],
        projector_epsilon=fields.number("vision.attention.layer_norm_epsilon", EPSILON),
        has_pairs_by_axis=True,
        resample=tower.BICUBIC,
        **_limits(max(most_pixels // patch_pixels, 1), MOST_SIDE_PATCHES, merge),
        **sizes,
    )


def _limits(most_patches: int, most_side_patches: int, merge: int) -> dict[str, Any]:
    """Partial patches and padding add up to two tokens to each row and each column."""
    usual_tokens = most_patches // merge**2 + 4 * (most_side_patches // merge + 1)
    return {"most_patches": most_patches, "most_side_patches": most_side_patches, "usual_tokens": usual_tokens}


FAMILY = TowerFamily(
    model_type="kimi_k25_vision",
    config_class=KimiTowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    tensors=r"(vision_tower|mm_projector)\.",
    marks=Marks(f"{BEGIN}image{CONTENT}", f"{END}\n", PAD),
    mark_tokens=(BEGIN, CONTENT, END, PAD),
    grid=grid,
    scale=scale,
    encode=encode,
)
