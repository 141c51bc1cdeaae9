"""The memory of a model's multi-token-prediction (MTP) layer, which runs on the host in an engine of its own.

What each draft token needs is hot: the dense matrices and the output matrix. The experts and the embedding stream.

Its store has copies of the embedding and the output matrix, since each draft token reads all of the latter, and the
model's own may be on disk, on a GPU or in floats.
"""

from dataclasses import replace
from typing import NamedTuple

from colibri_jax.kernels.backend import Backend
from colibri_jax.models.drafting.predictors import predictor_of
from colibri_jax.plan import footprint
from colibri_jax.plan.split import Splitter
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline

KEPT_HIDDEN_TOKENS = 1024  # The model's last hidden states are kept for so many of the latest tokens.
STREAMING_BYTES = footprint.DRAFT_COMPILER_BYTES  # The readers, and the further functions that streaming compiles.


class DraftSizes(NamedTuple):
    least_bytes: int  # All that it adds to the process, with no cache.
    most_cache_bytes: int  # With so many more, all of it is hot.

    def cache_bytes(self, spare_bytes: int, model_wants_bytes: int) -> int:
        """Its share of what the budget can spare: it and the model each get the same fraction of what they want."""
        all_wanted = max(self.most_cache_bytes + model_wants_bytes, 1)
        return min(max(spare_bytes, 0) * self.most_cache_bytes // all_wanted, self.most_cache_bytes)


def predictor_sizes(predictor: Outline, backend: Backend, settings: Settings, context: int) -> DraftSizes:
    hidden_width = predictor_of(predictor.family).hidden_width(predictor.config)
    hidden_bytes = 4 * hidden_width * (min(context, KEPT_HIDDEN_TOKENS) + footprint.SMALL_CHUNK)
    whole_bytes = footprint.draft_bytes(predictor, backend, settings, context) + hidden_bytes + STREAMING_BYTES
    splitter, hot = Splitter(predictor, Settings()), [predictor.stages.output, *predictor.stages.dense]
    cold_bytes = splitter.total_bytes - splitter.size(hot) - splitter.full_ring(hot) if settings.tiering else 0
    return DraftSizes(whole_bytes - cold_bytes, cold_bytes)


def with_placement(own: Settings, predictor: Outline, sizes: DraftSizes, planned_bytes: int) -> Settings:
    """The settings with which its engine keeps to `planned_bytes`."""
    cache_bytes = planned_bytes - sizes.least_bytes
    if cache_bytes >= sizes.most_cache_bytes:
        return replace(own, tiering=False)
    return replace(
        own,
        tiering=True,
        placement=tuple("host" if block.role in ("dense", "output") else "disk" for block in predictor.blocks),
        cache_size=cache_bytes,
        hot_layer_limit=predictor.block_bytes - sizes.most_cache_bytes + cache_bytes,
    )
