"""GLiNER2 as a decision model: DeBERTa-v3, and a classifier for each label's marker. It does not extract here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders.families import deberta
from colibri_jax.models.encoders.family import EncoderFamily
from colibri_jax.models.encoders.parts import Module, activate, linear
from colibri_jax.models.encoders.tasks import side_file
from colibri_jax.models.family import Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.weights import Weight

USUAL_LENGTH = 4096  # The `gliner2` package cuts no text.


@dataclass(frozen=True, kw_only=True)
class Gliner2Config(deberta.DebertaConfig):
    decider: str = "gliner2"
    temperature: float = 1.0


def pooled_head(ops: Ops, config: Gliner2Config, params: Params, markers: Activations, count: Count) -> Activations:
    return linear(ops, params, "score", activate(ops, "relu", linear(ops, params, "scorer", markers, count)), count)


def workload(config: Gliner2Config) -> Workload:
    body = deberta.workload(config)
    return replace(body, widest_input=max(body.widest_input, 2 * config.width))


def weights(config: Gliner2Config) -> Iterator[Weight]:
    yield from deberta.body_weights(config, Module(("encoder.",)))
    yield from Module().linear("scorer", (2 * config.width, config.width), "classifier.0")
    yield from Module(("classifier.2", "classifier.3")).score("", 2 * config.width)  # A dropout may come before it.


def from_hf(fields: Fields) -> Gliner2Config:
    """Its two architectures differ in how they extract. Only `boundary` has a temperature."""
    require(fields, "model_type", ("deberta-v2",))
    own = side_file(fields, "config.json")
    require(own, "architecture", ("span", "boundary"))
    is_boundary = own.get("architecture") == "boundary"
    temperature = own.section("boundary_head").number("classification_temperature", 1.0) if is_boundary else 1.0
    return Gliner2Config(**deberta.body_from_hf(fields), usual_length=USUAL_LENGTH, temperature=temperature)


_BODY: EncoderFamily[Any] = deberta.DEBERTA
GLINER2 = replace(
    _BODY,
    model_type="gliner2",
    config_class=Gliner2Config,
    config_from_hf=from_hf,
    weights=weights,
    spare_tensors=r"(span_rep|count_pred|count_embed|boundary_head|record_decoder|relation_\w+)\..*",  # They extract.
    workload=workload,
    pooled_head=pooled_head,
)
FAMILIES = (GLINER2,)
