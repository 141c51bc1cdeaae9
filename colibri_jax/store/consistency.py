"""Check a manifest that someone else may have written. Its checksum shows only that it is whole."""

from colibri_jax.errors import ColibriError, StoreError
from colibri_jax.models.family import MAX_EXPERTS, MAX_LAYERS
from colibri_jax.models.header import MAX_COUNT
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.store.blocks import PART_ALIGNMENT
from colibri_jax.store.manifest import MANIFEST
from colibri_jax.store.outline import Outline

MOST_TOKENIZER_BYTES, MOST_BLOCK_BYTES, MOST_TRUNK_BYTES = 256 * MIB, 4 * GIB, 4 * GIB


def require_consistent(outline: Outline, where: str, cure: str) -> None:
    """It goes through every weight, so a store that was found by its source, and so made here, is spared it."""
    try:
        _check(outline)
    except (ColibriError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StoreError(f"{where}/{MANIFEST} is refused: {error!r:.200}. {cure}") from error


def _check(outline: Outline) -> None:
    """The sizes are bounded, and the blocks and the trunk are those of the model that the config describes."""
    config = outline.config
    if not all(type(n) is int and n > 0 for shape in outline.trunk.values() for n in shape):
        raise ValueError("a trunk array has no valid shape")
    for what, value, most in (
        ("the tokenizer's size", outline.tokenizer_bytes, MOST_TOKENIZER_BYTES),
        ("the trunk's size", outline.trunk_bytes, MOST_TRUNK_BYTES),
        ("a block's size", max(block.nbytes for block in outline.stored_blocks), MOST_BLOCK_BYTES),
        ("the number of layers", config.layers, MAX_LAYERS),
        ("the number of experts", config.experts, MAX_EXPERTS),
        ("the context", config.max_context, MAX_COUNT),
    ):
        if type(value) is not int or not 0 <= value <= most:
            raise ValueError(f"{what} is not from 0 to {most}")
    shapes: dict[object, tuple[int, ...]] = dict(outline.trunk.items())
    for block in outline.stored_blocks:
        for part in block.parts:
            key, packing = (block.role, block.layer, block.expert, part.name), part.packing
            rows, columns = shapes.get(key, (0, packing.columns))
            if (part.first_row, packing.columns, part.offset % PART_ALIGNMENT) != (rows, columns, 0):
                raise ValueError(f"the parts of {block.label} do not follow one another")
            shapes[key] = rows + packing.rows, columns
    for weight in outline.family.weights(config):
        name = weight.path if weight.role == "trunk" else (weight.role, weight.layer, weight.expert, weight.name)
        if shapes.pop(name, None) != weight.shape:
            raise ValueError(f"{weight.path} does not have the config's shape")
    if shapes or not outline.stages:
        raise ValueError("it has weights that its config has not")
