"""The second half of a layer in models that mix dense layers with routed ones, and may have a shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward
from colibri_jax.models.family import MAX_EXPERTS, LayerSpec, Params, Routed
from colibri_jax.models.feed_forward import USUAL_NAMES, Names
from colibri_jax.models.header import GgufHeader
from colibri_jax.models.projections import project
from colibri_jax.models.transformer import TransformerConfig, gguf_expert_width
from colibri_jax.models.weights import Weight, whole

SHARED = "_shexp"  # Ends the names of a shared expert's matrices.


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(TransformerConfig):
    dense_layers: tuple[int, ...] = ()  # In a model with experts, the layers without,
    dense_width: int = 0  # and the width inside their networks.
    shared_width: int = 0  # Inside the expert that every token takes.
    has_shared_gate: bool = False

    def is_routed(self, layer: int) -> bool:
        return bool(self.experts) and layer not in self.dense_layers

    @property
    def network_width(self) -> int:
        if not self.experts:
            return self.hidden_width
        return max(self.dense_width if self.dense_layers else 0, self.shared_width)

    @property
    def widest_hidden(self) -> int:
        return max(self.hidden_width, self.dense_width, self.shared_width)


C = TypeVar("C", bound=MixtureConfig)


def with_gguf_experts(config: C, header: GgufHeader) -> C:
    fields, shapes = header.fields, header.shapes
    shared_widths = (shape[0] for name, shape in shapes.items() if name.endswith("ffn_up_shexp.weight") and shape)
    return replace(
        config,
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.uniform_count("expert_used_count"),
        hidden_width=gguf_expert_width(header) or config.hidden_width,
        dense_width=config.hidden_width,
        dense_layers=tuple(layer for layer in range(config.layers) if f"blk.{layer}.ffn_up.weight" in shapes),
        shared_width=next(shared_widths, 0),
    )


def weights(config: MixtureConfig, layer: int, names: Names = USUAL_NAMES) -> Iterator[Weight]:
    yield feed_forward.input_norm_weight(config, layer, names)
    if not config.is_routed(layer):
        yield from feed_forward.network_weights(config, layer, config.dense_width or config.hidden_width)
        return
    yield from feed_forward.router_weights(config, layer, names)
    if config.shared_width:
        yield from feed_forward.network_weights(config, layer, config.shared_width, names.shared, SHARED)
    if config.has_shared_gate:
        yield _shared_gate_weight(config, layer, names)
    yield from feed_forward.expert_weights(config, layer, names)


def dense_or_routed(
    ops: Ops, config: MixtureConfig, spec: LayerSpec, params: Params, x: Activations, batch: Batch, scale: float = 1.0
) -> tuple[Activations, Routed | None]:
    """`x` plus `scale` times the layer's network or shared expert, and the work for its routed experts."""
    if not spec.experts:
        return ops.add_scaled(x, feed_forward.dense(ops, config, params, x, batch), scale), None
    routed = feed_forward.route(ops, config, params, x, batch)
    if config.shared_width:
        shared = feed_forward.network(ops, params, routed.x, batch, SHARED)
        if config.has_shared_gate:
            shared = ops.gate(shared, *project(ops, params, routed.x, batch, "shared_gate"))
        x = ops.add_scaled(x, shared, scale)
    return x, routed


def _shared_gate_weight(config: MixtureConfig, layer: int, names: Names) -> Weight:
    """One row, which a GGUF may hold as a vector."""
    hf = f"{names.shared}_gate.weight"
    gate = whole("shared_gate", (1, config.width), "trunk", hf, "ffn_gate_inp_shexp.weight", layer)
    (as_row,) = gate.origins["gguf"]
    as_vector = as_row._replace(shape=(config.width,))
    return gate.found_at("gguf", as_vector, as_row)
