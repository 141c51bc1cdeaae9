"""The families whose multi-token-prediction layer can draft. One's file is imported when it is first asked for."""

import importlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from colibri_jax.errors import ModelError
from colibri_jax.models.family import PREDICTOR_SUFFIX, Family

if TYPE_CHECKING:
    from colibri_jax.models.drafting.predictor import Predictor

# For each model's `model_type`, its file in `families/`.
FILES = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "kimi_k2"), "deepseek"),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), "qwen3_next"),
    **{
        name: name
        for name in ("deepseek_v4", "glm4_moe", "glm5_next", "glm_moe_dsa", "inkling", "nemotron_h", "qwen4_exp")
    },
    "mimo_v2_flash": "mimo_v2",
}


class _PredictorFamilies(Mapping[str, Family[Any]]):
    """By their own `model_type`."""

    def __getitem__(self, model_type: str) -> Family[Any]:
        if model_type not in list(self):
            raise KeyError(model_type)
        return _predictor(model_type.removesuffix(PREDICTOR_SUFFIX)).family

    def __iter__(self) -> Iterator[str]:
        return (model_type + PREDICTOR_SUFFIX for model_type in FILES)

    def __len__(self) -> int:
        return len(FILES)


PREDICTOR_FAMILIES = _PredictorFamilies()


def is_predictor(family: Family[Any]) -> bool:
    return family.given_width is not None


def predictor_of(family: Family[Any]) -> "Predictor":
    """For a model's family, or for its predictor's own."""
    if (model_type := family.model_type.removesuffix(PREDICTOR_SUFFIX)) in FILES:
        return _predictor(model_type)
    raise ModelError(
        f"Drafting from MTP layers is not supported for {family.model_type} models. It is for these: "
        f"{', '.join(sorted(FILES))}. Leave out --draft, or pass a small model with the same tokenizer."
    )


def _predictor(model_type: str) -> "Predictor":
    module = importlib.import_module(f"{__package__}.families.{FILES[model_type]}")
    return next(predictor for predictor in module.PREDICTORS if predictor.base.model_type == model_type)
