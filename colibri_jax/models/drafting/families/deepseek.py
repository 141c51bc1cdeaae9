"""DeepSeek-V3's MTP layer, and those of the models that are built like it: one more layer with experts."""

from colibri_jax.models.drafting.predictor import Predictor, normed, routed_layer
from colibri_jax.models.families import deepseek

PREDICTORS = tuple(Predictor(base=family, one_layer=routed_layer, last_hidden=normed) for family in deepseek.FAMILIES)
