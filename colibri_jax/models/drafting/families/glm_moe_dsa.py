"""GLM-5's MTP layer, which has an indexer of its own."""

from functools import partial

from colibri_jax.kernels.operands import Activations
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.drafting.predictor import Predictor, normed, routed_layer
from colibri_jax.models.families.glm_moe_dsa import GLM_MOE_DSA, GlmDsaConfig, hidden
from colibri_jax.models.family import Carry, Params


def _normed_without_choice(ops: Ops, config: GlmDsaConfig, params: Params, carry: Carry) -> Activations:
    return normed(ops, config, params, hidden(carry))


PREDICTORS = (
    Predictor(
        base=GLM_MOE_DSA,
        one_layer=partial(routed_layer, layers_without_indexer=()),
        last_hidden=_normed_without_choice,
    ),
)
