"""A model's multi-token-prediction (MTP) layer, as a family of one layer.

It takes the model's last hidden states at a token, joined with the embedding of the next token, and gives logits for
the token after that. Its own last hidden states can stand in for the model's, to predict further.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import mixture
from colibri_jax.models.family import (
    GIVEN_HIDDEN,
    PREDICTOR_SUFFIX,
    Carry,
    Family,
    LastHidden,
    LayerOutput,
    LayerSpec,
    Params,
    StateArrays,
    TokenIds,
)
from colibri_jax.models.projections import norm_weight
from colibri_jax.models.streams.hyper_connections import Streams
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import SourceKind, Weight, whole

# An expression for how a tensor's name starts in a source, and how it starts in the predictor's family. None leaves it
# out. LAYER stands for `Predictor.number_in_source`.
Renaming = tuple[str, str | None]


def routed_layer(config: mixture.C, **changes: Any) -> mixture.C:
    return replace(config, layers=1, dense_layers=(), spare_layers=0, is_multimodal=False, **changes)


def dense_layer(config: mixture.C, **changes: Any) -> mixture.C:
    hidden_width = config.dense_width or config.hidden_width
    return routed_layer(config, experts=0, top_k=0, shared_width=0, hidden_width=hidden_width, **changes)


def normed(ops: Ops, config: TransformerConfig, params: Params, x: Activations) -> Activations:
    return ops.rms_norm(x, params["output_norm"], config.norm_epsilon)


def all_streams(ops: Ops, config: TransformerConfig, params: Params, carry: Carry) -> Activations:
    return carry.streams.reshape(len(carry.streams), -1)


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """How a family's MTP layer differs from its other layers. Each function takes that family's config."""

    base: Family[Any]
    variant: Family[Any] | None = None  # What computes the layer after the join, if `base` does not.
    one_layer: Callable[[Any], TransformerConfig]  # From the model's config, that of a model with only this layer.
    last_hidden: LastHidden
    own_last_hidden: LastHidden | None = None  # If the variant has another carry.
    embedded: Callable[[Ops, Any, Params, Activations], Activations] = lambda ops, config, params, rows: rows
    is_hidden_first: Callable[[Any], bool] = lambda config: False  # Among the inputs of the join.
    stream_count: Callable[[Any], int] = lambda config: 1
    has_norm_for_each_stream: bool = True  # Or else one weight for the given hidden states of all.
    first_carry: Callable[[Streams], Carry] = lambda streams: streams[:, 0]
    as_stored: Callable[[Any, Weight], Weight] = lambda config, weight: weight  # For the weights of the join.
    number_in_source: Callable[[Any], int] = lambda config: config.layers  # If that counts it among the model's layers.
    renamings: Mapping[SourceKind, tuple[Renaming, ...]] = field(default_factory=dict)  # Tried before the usual ones.

    def last_hidden_in(self, family: Family[Any]) -> LastHidden:
        """For the model's family, or for this one's."""
        return self.own_last_hidden if family.given_width and self.own_last_hidden else self.last_hidden

    @property
    def _layer(self) -> Family[Any]:
        return self.variant or self.base

    def hidden_width(self, config: Any) -> int:
        return self.stream_count(config) * config.width

    @cached_property
    def family(self) -> Family[Any]:
        """Its weights have the names of a first layer's. `store/sources/predictors.py` gives a source's those."""
        return replace(
            self._layer,
            model_type=self.base.model_type + PREDICTOR_SUFFIX,
            other_model_types=(),
            weights=self._weights,
            workload=self._workload,
            pick_rows=None,
            given_width=self.hidden_width,
            embed=self._embed,
            before_experts=self._before_experts,
            route=None,
        )

    def _weights(self, config: TransformerConfig) -> Iterator[Weight]:
        width, of_base = config.width, list(self._layer.weights(config))
        norm_width = self.hidden_width(config) if self.has_norm_for_each_stream else width
        of_join = (
            norm_weight("embedding_norm", width, "model.layers.0.enorm", gguf="blk.0.nextn.enorm"),
            norm_weight("hidden_norm", norm_width, "model.layers.0.hnorm", gguf="blk.0.nextn.hnorm"),
            whole("join", (width, 2 * width), "dense", "eh_proj.weight", "nextn.eh_proj.weight", layer=0),
        )
        yield from (weight for weight in of_base if weight.layer is None)
        yield from (self.as_stored(config, weight) for weight in of_join)
        yield from (weight for weight in of_base if weight.layer is not None)

    def _workload(self, config: TransformerConfig) -> Workload:
        usual, paired = self._layer.workload(config), 2 * self.hidden_width(config)
        return replace(
            usual,
            width=usual.width + paired,
            layer_floats=usual.layer_floats + paired,
            widest_input=max(usual.widest_input, paired),
        )

    def _embed(self, ops: Ops, config: TransformerConfig, params: Params, rows: Activations, _: TokenIds) -> Streams:
        """For each stream, the embedding and the hidden states side by side."""
        embedded = ops.rms_norm(self.embedded(ops, config, params, rows), params["embedding_norm"], config.norm_epsilon)
        hidden = ops.rms_norm(params[GIVEN_HIDDEN], params["hidden_norm"], config.norm_epsilon, config.width)
        hidden = hidden.reshape(len(rows), -1, config.width)
        embedded = jnp.broadcast_to(embedded[:, None], hidden.shape)
        return jnp.concatenate([hidden, embedded] if self.is_hidden_first(config) else [embedded, hidden], axis=-1)

    def _before_experts(
        self,
        ops: Ops,
        config: TransformerConfig,
        spec: LayerSpec,
        params: Params,
        paired: Streams,
        state: StateArrays,
        batch: Batch,
    ) -> LayerOutput:
        tokens, streams, _ = paired.shape
        (joined,) = ops.linear(paired.reshape(tokens * streams, -1), [params["join"]], batch.real_tokens * streams)
        carry = self.first_carry(joined.reshape(tokens, streams, -1))
        return self._layer.before_experts(ops, config, spec, params, carry, state, batch)
