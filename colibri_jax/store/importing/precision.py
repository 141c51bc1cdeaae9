"""Which encoding a matrix gets in a store."""

from dataclasses import replace
from functools import cache
from itertools import groupby

from colibri_jax.errors import SettingsError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.weights import Role, Weight
from colibri_jax.settings.mixes import Mix
from colibri_jax.store.blocks import Block, Part, cut_blocks
from colibri_jax.store.outline import Outline
from colibri_jax.store.sources.source import FLOATS, Tensor

# What may be quantized. Models that were trained in FP8 are published in nothing finer.
ORIGINALS = {*FLOATS, "f8_e4m3", "fp8"}
# For rows that a group of 256 does not divide: the smallest group of 32 that is no coarser.
FALLBACKS = {"q4_k": "q5_0", "q5_k": "q8_0", "q6_k": "q8_0"}
# Asked of a whole model, these give way to q6_k where an error costs most.
RAISED = {"q4_k": "q6_k", "q5_k": "q6_k"}

# For each role, the parts of a mix that apply to it. The first one that the mix names decides.
_PARTS = {
    "expert": ("experts",),
    "dense": ("dense",),
    "embedding": ("embedding", "dense"),
    "table": ("embedding", "dense"),
    "output": ("output", "dense"),
}


def wanted_encoding(mix: Mix, weight: Weight, layers: int) -> str | None:
    """None for a matrix that the mix leaves as it is."""
    if weight.keeps_encoding:
        return None
    for part in _PARTS[weight.role]:
        if part in mix.parts:
            return mix.parts[part]
    return RAISED[mix.rest] if mix.rest in RAISED and _is_sensitive(weight, layers) else mix.rest


def stored_encoding(weight: Weight, tensor: Tensor, wanted: str | None) -> str:
    if wanted not in (None, tensor.encoding) and tensor.encoding not in ORIGINALS:
        raise SettingsError(
            f"{tensor.path} is already quantized ({tensor.name} is {tensor.encoding}), and quantizing twice would "
            "lose more. Leave out --quantize, name only the parts that hold floats, as in --quantize dense=q8_0, "
            "or pass the model's floating-point weights."
        )
    return fitting(wanted, weight) or tensor.encoding


def require_applied(model: str, target: str | None, is_applied: bool) -> None:
    if target and not is_applied:
        raise SettingsError(f"{model} has no part that --quantize {target} names. Name another, such as dense.")


def with_mix(outline: Outline, mix: Mix) -> Outline:
    """The model as an import with this mix would store it, whatever its encodings are now."""
    layouts: dict[tuple[Part, ...], tuple[Part, ...]] = {}  # Blocks that are alike share one tuple.

    @cache  # A layer's experts are alike.
    def cut_anew(role: Role, layer: int | None, parts: tuple[Part, ...]) -> list[tuple[int, tuple[Part, ...]]]:
        matrices = {}
        for part in parts:  # The last part of a matrix has its whole shape.
            weight = Weight(part.name, (part.first_row + part.packing.rows, part.packing.columns), role, {}, layer)
            encoding = fitting(wanted_encoding(mix, weight, outline.config.layers), weight) or part.packing.encoding
            matrices[part.name] = weight, encoding
        return [(block.nbytes, layouts.setdefault(block.parts, block.parts)) for block in cut_blocks(matrices.values())]

    blocks: list[Block] = []
    for (role, layer, expert), owned in groupby(outline.blocks, lambda block: (block.role, block.layer, block.expert)):
        for nbytes, parts in cut_anew(role, layer, tuple(part for block in owned for part in block.parts)):
            blocks.append(Block(len(blocks), role, layer, expert, nbytes, parts))
    return replace(outline, blocks=tuple(blocks))


def fitting(wanted: str | None, weight: Weight) -> str | None:
    """`wanted` or its fallback, whichever has groups that divide the weight's rows. None if neither has."""
    if not wanted:
        return None
    choices = wanted, FALLBACKS.get(wanted, wanted)
    return next((name for name in choices if weight.shape[-1] % ENCODINGS[name].group_weights == 0), None)


def _is_sensitive(weight: Weight, layers: int) -> bool:
    """The output matrix, and the value and down projections of half the layers, which gives Q4_K_M's size."""
    if weight.layer is None:
        return weight.role == "output"
    # The first and the last eighth of the layers, and every third one between.
    past_start = weight.layer - layers // 8
    is_chosen = past_start < 0 or past_start % 3 == 2 or weight.layer >= 7 * layers // 8
    return is_chosen and not {"v", "down"}.isdisjoint(weight.name.split("_"))
