"""Gemma 3's tower, which is SigLIP: a picture is stretched to one square, and its patches are averaged in groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.kin.gemma import HF_DEFAULTS
from colibri_jax.models.projections import project
from colibri_jax.models.stacks.chunks import mapped, rows_of
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import embedding, tower, vit
from colibri_jax.models.stacks.towers.tower import CHANNELS, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.pictures.tokens import Grid

PREFIXES = tuple(f"{outer}vision_tower.{inner}" for outer in ("", "model.") for inner in ("vision_model.", ""))
PROJECTOR_PREFIXES = "multi_modal_projector.", "model.multi_modal_projector."


@dataclass(frozen=True, kw_only=True)
class SiglipConfig(TowerConfig):
    has_swapped_names: bool = False  # Early mmproj files call a block's up matrix down, and its down matrix up.

    @property
    def side_tokens(self) -> int:
        return math.isqrt(self.usual_tokens)


def grid(config: SiglipConfig, width: int, height: int, most_tokens: int) -> Grid:
    return Grid(config.side_tokens, config.side_tokens)


def encode(run: Runner, config: SiglipConfig, pixels: Pixels) -> Floats:
    patches = Patches.of(config, pixels)
    places = patches.rows * config.side_tokens * config.merge + patches.columns
    chunks = embedding.embedded(run, config, embed, patches, None, places)
    states = tower.through_blocks(run, config, vit.keys_and_values, vit.block, chunks)
    pooled = tower.averaged(config, mapped(run, last_norm, run.trunk(config.layers - 1), states, states))
    return tower.projected(run, config, projector, pooled)


def embed(ops: Ops, config: SiglipConfig, params: Params, x: Activations, batch: Batch, places: Array) -> Activations:
    (x,) = project(ops, params, x, batch, "patch_embd")
    return ops.add_scaled(x, rows_of(ops, params["position_embd"], places), 1.0)


def last_norm(ops: Ops, config: SiglipConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    return vit.layer_norm(ops, config, params, "output_norm", x)


def projector(ops: Ops, config: SiglipConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    return project(ops, params, ops.rms_norm(x, params["soft_norm"], config.norm_epsilon), batch, "projection")[0]


def weights(config: SiglipConfig) -> Iterator[Weight]:
    width, hidden, names = config.width, config.hidden_width, Names(0, PREFIXES, "v.")
    kernel, patch_count = (width, CHANNELS, config.patch, config.patch), config.usual_tokens * config.merge**2
    yield from names.biased("patch_embd", kernel, "embeddings.patch_embedding", "patch_embd")
    yield names.matrix("position_embd", (patch_count, width), "embeddings.position_embedding", "position_embd")
    up, down = ("ffn_down", "ffn_up") if config.has_swapped_names else ("ffn_up", "ffn_down")
    for number, layer in tower.blocks_of(config):
        names = Names(layer, tuple(f"{prefix}encoder.layers.{number}." for prefix in PREFIXES), f"v.blk.{number}.")
        yield from names.layer_norm("attn_norm", width, "layer_norm1", "ln1")
        for part in "q", "k", "v":
            yield from names.biased(f"attn_{part}", (width, width), f"self_attn.{part}_proj", f"attn_{part}")
        yield from names.biased("attn_output", (width, width), "self_attn.out_proj", "attn_out")
        yield from names.layer_norm("ffn_norm", width, "layer_norm2", "ln2")
        yield from names.biased("ffn_up", (hidden, width), "mlp.fc1", up)
        yield from names.biased("ffn_down", (width, hidden), "mlp.fc2", down)
    yield from Names(config.layers - 1, PREFIXES, "v.").layer_norm("output_norm", width, "post_layernorm", "post_ln")
    names = Names(config.layers - 1, PROJECTOR_PREFIXES, "mm.")
    norm = Origin("mm_soft_emb_norm.weight", (width,), change="plus_one"), Origin("soft_emb_norm.weight", (width,))
    yield names.weight("soft_norm", (width,), "trunk", *norm)
    stored = Origin("mm_input_projection_weight", (width, config.output_width), transposed=(width, width))
    in_gguf = stored._replace(tensor="input_projection.weight")
    yield names.weight("projection", (config.output_width, width), "dense", stored, in_gguf)


def from_hf(fields: Fields) -> SiglipConfig:
    vision, processor = fields.section("vision_config"), fields.section("image_processor")
    require(vision, "hidden_act", ("gelu_pytorch_tanh",))
    require(vision, "num_channels", (CHANNELS,))
    require(processor, "do_pan_and_scan", (False,))
    depth, patch = vision.count("num_hidden_layers", 12, MAX_LAYERS), vision.count("patch_size", 16, tower.MAX_PATCH)
    side_patches, side_tokens = (
        vision.count("image_size", 224) // patch,
        math.isqrt(fields.count("mm_tokens_per_image", 256)),
    )
    return SiglipConfig(
        width=vision.count("hidden_size", 768),
        layers=2 + depth,
        depth=depth,
        heads=vision.count("num_attention_heads", 12),
        hidden_width=vision.count("intermediate_size", 3072),
        norm_epsilon=vision.number("layer_norm_eps", 1e-6),
        output_width=fields.section("text_config").count("hidden_size", HF_DEFAULTS["hidden_size"]),
        patch=patch,
        merge=_quotient(side_patches, side_tokens, fields),
        usual_tokens=side_tokens**2,
        is_bidirectional=True,
        **tower.processing_from_hf(processor, 0.5, 0.5, tower.BILINEAR),
    )


def from_gguf(header: GgufHeader) -> SiglipConfig:
    fields, sizes = header.fields, tower.sizes_from_gguf(header.fields)
    merge = fields.count("vision.projector.scale_factor", 4, tower.MAX_MERGE)
    down = header.shapes.get("v.blk.0.ffn_down.weight")
    return SiglipConfig(
        layers=2 + sizes["depth"],
        merge=merge,
        usual_tokens=_quotient(fields.count("vision.image_size") // sizes["patch"], merge, fields) ** 2,
        is_bidirectional=True,
        resample=tower.BILINEAR,
        has_swapped_names=down == (sizes["hidden_width"], sizes["width"]) != (sizes["width"],) * 2,
        **sizes,
    )


def _quotient(side_patches: int, divisor: int, fields: Fields) -> int:
    if not side_patches or side_patches % divisor:
        raise ModelError(f"{fields.where}: a side of {side_patches} patches cannot be divided by {divisor}.")
    return side_patches // divisor


FAMILY = TowerFamily(
    model_type="gemma3_vision",
    config_class=SiglipConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    tensors=r"(model\.)?(vision_tower|multi_modal_projector)\.",
    spare_tensors=r".*vision_(tower|model)\.head\..*",
    marks=Marks("\n\n<start_of_image>", "<end_of_image>\n\n", "<pad>"),
    grid=grid,
    encode=encode,
)
