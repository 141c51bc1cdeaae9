"""GLM-4.5's MTP layer: one more layer with experts."""

from colibri_jax.models.drafting.predictor import Predictor, normed, routed_layer
from colibri_jax.models.families.glm4_moe import GLM4_MOE

PREDICTORS = (Predictor(base=GLM4_MOE, one_layer=routed_layer, last_hidden=normed),)
