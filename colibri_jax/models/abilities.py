"""What a model can be asked for."""

from typing import Literal

from colibri_jax.errors import ModelError
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.family import ModelConfig
from colibri_jax.models.stacks.stack import StackConfig

Ability = Literal["generate", "embed", "rerank", "decide", "generate_images"]

_KINDS: dict[Ability, str] = {
    "generate": "a language model",
    "embed": "an embedder",
    "rerank": "a reranker",
    "decide": "a decision model",
    "generate_images": "an image model",
}
_DEEDS: dict[Ability, str] = {
    "generate": "generate text or give logits",
    "embed": "embed texts",
    "rerank": "rank documents",
    "decide": "decide questions",
    "generate_images": "make pictures",
}
_EXAMPLES: dict[Ability, str] = {
    "generate": "a language model, such as HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "an embedder, such as sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2",
    "decide": "a language model, or a decision model such as convaiinnovations/laya",
    "generate_images": "an image model, such as Qwen/Qwen-Image-2.1",
}


class AbilityError(ModelError):
    """A model was asked for what its kind cannot do."""


def abilities_of(config: ModelConfig) -> tuple[Ability, ...]:
    """The first is what it is made for."""
    if isinstance(config, StackConfig):
        return ("generate_images",)
    if not isinstance(config, EncoderConfig):
        return "generate", "decide"
    return ("embed",) if config.embedder else ("rerank",) if config.reranker else ("decide",)


def kind_of(config: ModelConfig) -> str:
    return _KINDS[abilities_of(config)[0]]


def require_ability(name: str, config: ModelConfig, ability: Ability) -> None:
    if ability not in abilities_of(config):
        raise refusal(name, config, ability)


def refusal(name: str, config: ModelConfig, ability: Ability) -> AbilityError:
    own = abilities_of(config)[0]
    message = f"{name} is {kind_of(config)}, so it cannot {_DEEDS[ability]}. Use {_EXAMPLES[ability]}."
    if (own, ability) == ("generate", "embed") and not config.experts:
        message += (
            " If it was published as an embedder, its store is older than this ability: delete the store that "
            "`colibri models` lists for it, and load the model again."
        )
    return AbilityError(message)
