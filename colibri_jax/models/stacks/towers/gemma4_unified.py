"""What Gemma 4's unified models have for a tower: each token's pixels are projected, and no block follows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Array

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.kin.gemma import HF_DEFAULTS
from colibri_jax.models.projections import project
from colibri_jax.models.stacks.chunks import cut, padded, rows_of
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers import gemma4, safetensors_only, tower
from colibri_jax.models.stacks.towers.tower import CHANNELS, Patches, Pixels, TowerFamily
from colibri_jax.models.weights import Origin, Weight

PREFIXES = tuple(f"{outer}{inner}" for inner in ("vision_embedder.", "embed_vision.") for outer in ("model.", ""))
PROJECTOR_PREFIXES = tuple(
    f"{outer}embed_vision.{inner}" for inner in ("", "multimodal_embedder.") for outer in ("model.", "")
)
LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class UnifiedTowerConfig(gemma4.Gemma4TowerConfig):
    """A patch is all of a token's pixels. One layer holds every weight."""

    @property
    def head_width(self) -> int:
        """Nothing attends."""
        return 1


def encode(run: Runner, config: UnifiedTowerConfig, pixels: Pixels) -> Floats:
    return run.layer(0, partial(_vectors, run, config, Patches.of(config, pixels)))[None]


def embed(ops: Ops, config: UnifiedTowerConfig, params: Params, x: Activations, batch: Batch, places: Array) -> Array:
    def norm(name: str, values: Activations) -> Activations:
        return ops.layer_norm(values, params[name], params[f"{name}_bias"], LAYER_NORM_EPSILON)

    (x,) = project(ops, params, norm("pixel_norm", x), batch, "patch_embd")
    across, down = (rows_of(ops, params["position_embd"], places[:, axis]) for axis in range(2))
    x = ops.map(lambda x, across, down: x + (across + down), norm("patch_norm", x), across, down)
    return gemma4.projector(ops, config, params, norm("position_norm", x), batch)


def _vectors(run: Runner, config: UnifiedTowerConfig, patches: Patches, params: Params) -> Floats:
    places = np.stack([2 * patches.columns, 2 * patches.rows + 1], axis=1)  # The table's rows take the axes in turn.
    vectors = np.empty((len(places), config.output_width), np.float32)
    for _, batch, own in cut(len(places)):
        x = patches.normalized(config, own).reshape(own.stop - own.start, -1)
        vectors[own] = np.asarray(run.call(embed, params, padded(x), batch, padded(places[own])))[: len(x)]
    return vectors


def weights(config: UnifiedTowerConfig) -> Iterator[Weight]:
    width, patch_values, names = config.width, CHANNELS * config.patch**2, Names(0, PREFIXES)
    yield from names.layer_norm("pixel_norm", patch_values, "patch_ln1", "")
    yield from names.biased("patch_embd", (width, patch_values), "patch_dense")
    yield from names.layer_norm("patch_norm", width, "patch_ln2", "")
    table = Origin("pos_embedding", (config.table_side, 2, width))
    yield names.weight("position_embd", (2 * config.table_side, width), "dense", table)
    yield from names.layer_norm("position_norm", width, "pos_norm", "")
    yield Names(0, PROJECTOR_PREFIXES).matrix("projection", (config.output_width, width), "embedding_projection")


def from_hf(fields: Fields) -> UnifiedTowerConfig:
    vision, text, processor = map(fields.section, ("vision_config", "text_config", "image_processor"))
    width, pooling = vision.count("mm_embed_dim", 3840), vision.count("pooling_kernel_size", 3, tower.MAX_MERGE)
    patch = pooling * vision.count("patch_size", 16, tower.MAX_PATCH // pooling)
    require(vision, "output_proj_dims", (width,))
    require(vision, "model_patch_size", (patch,))
    return UnifiedTowerConfig(
        width=width,
        layers=1,
        depth=0,
        heads=1,
        hidden_width=0,
        norm_epsilon=vision.number("rms_norm_eps", 1e-6),
        output_width=text.count("hidden_size", HF_DEFAULTS["hidden_size"]),
        patch=patch,
        merge=1,
        usual_tokens=processor.count("max_soft_tokens", gemma4.USUAL_TOKENS),
        # The default holds only where the key is absent. A null turns it off.
        is_bidirectional=text.values.get("use_bidirectional_attention", "vision") == "vision",
        table_side=vision.count("mm_posemb_size", 1120),
        clips=False,
        standardizes=False,
        **tower.processing_from_hf(processor, 0.0, 1.0, tower.BICUBIC),
    )


FAMILY = TowerFamily(
    model_type="gemma4_unified_vision",
    config_class=UnifiedTowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=safetensors_only.from_gguf,
    weights=weights,
    tensors=r"(model\.)?(vision_embedder|embed_vision)\.",
    marks=gemma4.FAMILY.marks,
    grid=gemma4.grid,
    encode=encode,
)
