"""A decoder that embeds is a language model too, if its source has an output matrix."""

from colibri_jax.errors import ModelError
from colibri_jax.models.abilities import require_ability
from colibri_jax.models.family import ModelConfig
from colibri_jax.store.sources.matching import find
from colibri_jax.store.sources.source import Source


def language_model_of(source: Source) -> Source:
    """Any other encoder is refused."""
    if source.as_decoder and _has_output(decoder := source.as_decoder(source)):
        return decoder
    require_ability(source.name, source.config, "generate")
    return source


def read_like(source: Source, config: ModelConfig) -> Source:
    """As it was read for the store that has this config."""
    return language_model_of(source) if source.as_decoder and not config.is_encoder else source


def _has_output(decoder: Source) -> bool:
    try:
        find(next(weight for weight in decoder.family.weights(decoder.config) if weight.role == "output"), decoder)
    except ModelError:
        return False
    return True
