"""The colour statistics of OpenAI's CLIP, which several processors have as their defaults."""

from typing import Any

from colibri_jax.models.header import Fields
from colibri_jax.models.stacks.towers import tower

MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def processing_from_hf(processor: Fields, resample: int) -> dict[str, Any]:
    processor = processor.with_defaults(image_mean=list(MEAN), image_std=list(DEVIATION), do_normalize=True)
    return tower.processing_from_hf(processor, 0.0, 1.0, resample)
