"""A config may tie the output matrix to the embedding although the files hold a matrix of its own."""

import logging

import numpy as np

from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.store.sources.matching import find
from colibri_jax.store.sources.source import Source, read_floats

log = logging.getLogger(__name__)

OUTPUT_NAMES = ("lm_head.weight", "language_model.lm_head.weight")
SAMPLED_ROWS = 16


def warn_if_untied(source: Source) -> None:
    """transformers would use both. Here the config decides, since a plan from the Hub has no weights to compare."""
    own = next((source.tensors[name] for name in OUTPUT_NAMES if name in source.tensors), None)
    if not source.config.tied_embedding or own is None or own.encoding not in ENCODINGS:
        return
    weights = source.family.weights(source.config)
    output = next((weight for weight in weights if "output" in (weight.role, weight.path)), None)  # It may be a table.
    if output is None:  # Most encoders have no use for one.
        return
    tied = find(output, source)
    rows = np.linspace(0, own.rows - 1, SAMPLED_ROWS, dtype=int).tolist()
    is_copy = own.shape == tied.tensor.shape and all(
        np.array_equal(read_floats(own, row, 1), tied.floats(row, 1)) for row in rows
    )
    if not is_copy:
        log.warning(
            "The config of %s ties the output matrix to the embedding, so its %s, which differs, is not used. To use "
            "it, as transformers does, set tie_word_embeddings to false in config.json.",
            source.name,
            own.name,
        )
