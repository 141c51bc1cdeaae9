"""The header of a GGUF that lists which layers have a window, and whose two kinds of layer differ in their heads."""

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields

PATTERN = "attention.sliding_window_pattern"


def sliding_layers(fields: Fields) -> tuple[int, ...]:
    pattern = fields.items(PATTERN, int)
    if len(pattern) != fields.count("block_count"):
        raise ModelError(f"{fields.where}: {PATTERN} must have an entry for each layer.")
    return tuple(layer for layer, is_sliding in enumerate(pattern) if is_sliding)


def of_kind(fields: Fields, is_sliding: bool) -> Fields:
    """With the head counts of one kind of layer, in place of the lists for all."""
    sliding, values = set(sliding_layers(fields)), dict(fields.values)
    for key in "attention.head_count", "attention.head_count_kv":
        if isinstance(counts := fields.get(key), list):
            values[key] = [count for layer, count in enumerate(counts) if (layer in sliding) == is_sliding] or counts
    return Fields(values, fields.where)
