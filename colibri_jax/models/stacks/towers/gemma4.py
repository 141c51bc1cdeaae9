"""Gemma 4's tower: Gemma's own block over a picture of a set area, with half of each head turned by each axis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Array

from colibri_jax.kernels.formulas import clip
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import MAX_LAYERS, Params
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.kin.gemma import GEGLU, HF_DEFAULTS
from colibri_jax.models.projections import project
from colibri_jax.models.rope import axial_rotation, rope_parameters
from colibri_jax.models.stacks.chunks import (
    Chunk,
    KeysAndValues,
    attended,
    cut,
    padded,
    rows_of,
    turned,
)
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import tower
from colibri_jax.models.stacks.towers.tower import CHANNELS, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.pictures.tokens import Grid

PREFIXES = "model.vision_tower.", "vision_tower."
USUAL_TOKENS, MERGE, THETA = 280, 3, 100.0  # An mmproj file states none of these.
LIMITS = "input_min", "input_max", "output_min", "output_max"


@dataclass(frozen=True, kw_only=True)
class Gemma4TowerConfig(TowerConfig):
    table_side: int  # So many learned positions along each axis.
    clips: bool  # Whether each product has limits on what goes in and on what comes out.
    standardizes: bool
    theta: float = THETA
    has_kernel: bool = False  # Whether a patch's channels come first, as in a GGUF.


def grid(config: Gemma4TowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    side = config.patch * config.merge
    scale = math.sqrt(most_tokens * side**2 / (width * height))
    longest = min(most_tokens, config.table_side // config.merge)
    return Grid(*(min(max(math.floor(scale * each / side), 1), longest) for each in (height, width)))


def encode(run: Runner, config: Gemma4TowerConfig, pixels: Pixels) -> Floats:
    patches = Patches.of(config, pixels)
    chunks = run.layer(0, partial(_embedded, run, config, patches))
    states = tower.through_blocks(run, config, keys_and_values, block, chunks)
    pooled = tower.averaged(config, states) * np.float32(config.width**0.5)
    return tower.projected(run, config, projector, pooled)


def embed(ops: Ops, config: Gemma4TowerConfig, params: Params, x: Activations, batch: Batch, places: Array) -> Array:
    across, down = (rows_of(ops, params["position_embd"], places[:, axis]) for axis in range(2))
    return ops.map(
        lambda x, across, down: x + (across + down), *project(ops, params, x, batch, "patch_embd"), across, down
    )


def keys_and_values(ops: Ops, config: Gemma4TowerConfig, params: Params, x: Activations, batch: Batch) -> KeysAndValues:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    keys = _turned_heads(ops, config, params, "attn_k", normed, batch)
    values = _clipped(ops, config, params, "attn_v", normed, batch)
    return keys, ops.rms_norm(values, None, config.norm_epsilon, config.head_width)


def block(
    ops: Ops, config: Gemma4TowerConfig, params: Params, x: Activations, batch: Batch, held: KeysAndValues
) -> Array:
    def norm(name: str, values: Activations) -> Activations:
        return ops.rms_norm(values, params[name], config.norm_epsilon)

    def product(name: str, values: Activations) -> Activations:
        return _clipped(ops, config, params, name, values, batch)

    queries = _turned_heads(ops, config, params, "attn_q", norm("attn_norm", x), batch)
    mixed = product("attn_out", attended(ops, queries, held, batch, config.head_width, 1.0))
    x = ops.add_scaled(x, norm("attn_post_norm", mixed), 1.0)
    normed = norm("ffn_norm", x)
    hidden = ops.map(GEGLU, product("ffn_gate", normed), product("ffn_up", normed))
    return ops.add_scaled(x, norm("ffn_post_norm", product("ffn_down", hidden)), 1.0)


def projector(ops: Ops, config: Gemma4TowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    if config.standardizes:
        x = ops.map(lambda x, bias, scale: (x - bias) * scale, x, params["std_bias"], params["std_scale"])
    return project(ops, params, ops.rms_norm(x, None, config.norm_epsilon), batch, "projection")[0]


def _clipped(ops: Ops, config: Gemma4TowerConfig, params: Params, name: str, x: Activations, batch: Batch) -> Array:
    if not config.clips:
        return project(ops, params, x, batch, name)[0]
    limits = [params[f"{name}_{limit}"] for limit in LIMITS]
    return ops.map(clip, *project(ops, params, ops.map(clip, x, *limits[:2]), batch, name), *limits[2:])


def _turned_heads(
    ops: Ops, config: Gemma4TowerConfig, params: Params, name: str, x: Activations, batch: Batch
) -> Array:
    """A patch's first halves and its second halves are turned as if they were two patches."""
    heads = ops.rms_norm(_clipped(ops, config, params, name, x, batch), params[f"{name}_norm"], config.norm_epsilon)
    count, half = len(x), config.head_width // 2
    halves = heads.reshape(count, -1, 2, half).swapaxes(1, 2).reshape(2 * count, -1)
    rotation = batch.rotation.reshape(count, 2, 2, -1).swapaxes(1, 2).reshape(2 * count, 2, -1)
    return turned(ops, halves, rotation, half).reshape(count, 2, -1, half).swapaxes(1, 2).reshape(count, -1)


def _embedded(run: Runner, config: Gemma4TowerConfig, patches: Patches, params: Params) -> list[Chunk]:
    half, chunks = config.head_width // 2, []
    rotation = axial_rotation([(patches.columns, half), (patches.rows, half)], config.theta)
    places = np.stack([patches.columns, config.table_side + patches.rows], axis=1)
    for _, batch, own in cut(len(places), rotation):
        x = 2 * (patches.normalized(config, own) - np.float32(0.5))
        x = tower.channels_first(x) if config.has_kernel else x.reshape(len(x), -1)
        chunks.append(Chunk(run.call(embed, params, padded(x), batch, padded(places[own])), batch, own))
    return chunks


def weights(config: Gemma4TowerConfig) -> Iterator[Weight]:
    width, patch, names = config.width, config.patch, Names(0, PREFIXES, "v.")
    shape = (width, CHANNELS, patch, patch) if config.has_kernel else (width, CHANNELS * patch**2)
    yield names.matrix("patch_embd", shape, "patch_embedder.input_proj", "patch_embd")
    table = Origin("patch_embedder.position_embedding_table", (2, config.table_side, width))
    in_gguf = table._replace(tensor="position_embd.weight")
    yield names.weight("position_embd", (2 * config.table_side, width), "dense", table, in_gguf)
    for number, layer in tower.blocks_of(config):
        prefixes = tuple(f"{prefix}encoder.layers.{number}." for prefix in PREFIXES)
        yield from _block_weights(config, Names(layer, prefixes, f"v.blk.{number}."))
    for name in ("std_bias", "std_scale") if config.standardizes else ():
        yield Names(config.layers - 1, PREFIXES, "v.").vector(name, width, name, name)
    names = Names(config.layers - 1, ("model.embed_vision.", "embed_vision."), "mm.")
    yield names.matrix("projection", (config.output_width, width), "embedding_projection", "input_projection")


def _block_weights(config: Gemma4TowerConfig, names: Names) -> Iterator[Weight]:
    width, hidden = config.width, config.hidden_width
    for name, size, hf, gguf in (
        ("attn_norm", width, "input_layernorm", "ln1"),
        ("attn_q_norm", config.head_width, "self_attn.q_norm", "attn_q_norm"),
        ("attn_k_norm", config.head_width, "self_attn.k_norm", "attn_k_norm"),
        ("attn_post_norm", width, "post_attention_layernorm", "attn_post_norm"),
        ("ffn_norm", width, "pre_feedforward_layernorm", "ln2"),
        ("ffn_post_norm", width, "post_feedforward_layernorm", "ffn_post_norm"),
    ):
        yield names.vector(name, size, f"{hf}.weight", f"{gguf}.weight")
    for name, shape, hf in (
        *((f"attn_{part}", (width, width), f"self_attn.{part[0]}_proj") for part in ("q", "k", "v", "out")),
        *((f"ffn_{part}", (hidden, width), f"mlp.{part}_proj") for part in ("gate", "up")),
        ("ffn_down", (width, hidden), "mlp.down_proj"),
    ):
        yield names.matrix(name, shape, f"{hf}.linear", name)
        for limit in LIMITS if config.clips else ():
            yield names.vector(f"{name}_{limit}", 1, f"{hf}.{limit}", f"{name}.{limit}")


def from_hf(fields: Fields) -> Gemma4TowerConfig:
    vision, text, processor = map(fields.section, ("vision_config", "text_config", "image_processor"))
    depth, width = vision.count("num_hidden_layers", 16, MAX_LAYERS), vision.count("hidden_size", 768)
    heads = vision.count("num_attention_heads", 12)
    require(vision, "hidden_activation", ("gelu_pytorch_tanh",))
    require(vision, "num_key_value_heads", (heads,))
    require(vision, "head_dim", (width // heads // 4 * 4,))
    return Gemma4TowerConfig(
        width=width,
        layers=2 + depth,
        depth=depth,
        heads=heads,
        hidden_width=vision.count("intermediate_size", 3072),
        norm_epsilon=vision.number("rms_norm_eps", 1e-6),
        output_width=text.count("hidden_size", HF_DEFAULTS["hidden_size"]),
        patch=vision.count("patch_size", 16, tower.MAX_PATCH),
        merge=vision.count("pooling_kernel_size", MERGE, tower.MAX_MERGE),
        usual_tokens=processor.count("max_soft_tokens", USUAL_TOKENS),
        is_bidirectional=text.get("use_bidirectional_attention") == "vision",
        table_side=vision.count("position_embedding_size", 10240),
        clips=bool(vision.get("use_clipped_linears")),
        standardizes=bool(vision.get("standardize")),
        theta=rope_parameters(vision).number("rope_theta", THETA),
        **tower.processing_from_hf(processor, 0.0, 1.0, tower.BICUBIC),
    )


def from_gguf(header: GgufHeader) -> Gemma4TowerConfig:
    """No key says whether a picture's tokens see each other. They do in the published models that standardize."""
    sizes, standardizes = tower.sizes_from_gguf(header.fields), "v.std_bias" in header.shapes
    return Gemma4TowerConfig(
        layers=2 + sizes["depth"],
        merge=header.fields.count("vision.projector.scale_factor", MERGE, tower.MAX_MERGE),
        usual_tokens=USUAL_TOKENS,
        is_bidirectional=standardizes,
        table_side=(1, 1, *header.shapes.get("v.position_embd.weight", ()))[-2],
        clips="v.blk.0.attn_q.input_max" in header.shapes,
        standardizes=standardizes,
        has_kernel=True,
        resample=tower.BICUBIC,
        **sizes,
    )


FAMILY = TowerFamily(
    model_type="gemma4_vision",
    config_class=Gemma4TowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=from_gguf,
    weights=weights,
    tensors=r"(model\.)?(vision_tower|embed_vision)\.",
    marks=Marks("<|image>", "<image|>", "<pad>"),
    grid=grid,
    encode=encode,
)
