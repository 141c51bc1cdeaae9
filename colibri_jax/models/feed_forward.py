"""The second half of a layer: one gated network, or a router and its experts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from colibri_jax.kernels.formulas import SWIGLU, Formula
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import EXPERT_PARTS, ExpertSpec, LayerSpec, Params, Routed
from colibri_jax.models.header import Fields, require
from colibri_jax.models.projections import also_in_gguf, fused_origins, norm_weight, project, projection_weights
from colibri_jax.models.state import State
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import LazyOrigins, Origin, SourceKind, Weight, whole

UNSTATED, SOFTMAX, SIGMOID, SOFTMAX_OF_PICKS, SQRT_SOFTPLUS = range(5)  # GGUF's numbers for the gating functions.

# Where a source keeps an expert's matrix, by layer, expert and part.
ExpertOrigins = Callable[[TransformerConfig, int, int, str], tuple[Origin, ...]]


def part_shape(config: TransformerConfig, hidden: int, part: str) -> tuple[int, int]:
    return (config.width, hidden) if part == "down" else (hidden, config.width)


def stacked(gate_up: str, down: str, config: TransformerConfig, expert: int, part: str) -> Origin:
    """In two tensors for all experts. The first has each one's gate above its up."""
    experts, hidden, width = config.experts, config.hidden_width, config.width
    if part == "down":
        return Origin(down, (experts, width, hidden), expert * width)
    first_row = 2 * expert * hidden + (hidden if part == "up" else 0)
    return Origin(gate_up, (experts, 2 * hidden, width), first_row)


def usual_experts(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    prefix = f"model.layers.{layer}.mlp.experts"
    single = Origin(f"{prefix}.{expert}.{part}_proj.weight", part_shape(config, config.hidden_width, part))
    return single, stacked(f"{prefix}.gate_up_proj", f"{prefix}.down_proj", config, expert, part)


def usual_gguf_experts(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    """GGUF stacks the experts part by part, or names each, or stacks gate and up together."""
    shape, prefix = part_shape(config, config.hidden_width, part), f"blk.{layer}.ffn"
    return (
        Origin(f"{prefix}_{part}_exps.weight", (config.experts, *shape), expert * shape[0]),
        Origin(f"{prefix}_{part}.{expert}.weight", shape),
        stacked(f"{prefix}_gate_up_exps.weight", f"{prefix}_down_exps.weight", config, expert, part),
    )


@dataclass(frozen=True)
class Names:
    """What a family's sources call these weights."""

    router: str = "mlp.gate"
    experts: ExpertOrigins = usual_experts
    shared: str = "mlp.shared_experts"
    gguf_norm: str = "ffn_norm"
    gguf_experts: ExpertOrigins = usual_gguf_experts


USUAL_NAMES = Names()


def weights(config: TransformerConfig, layer: int, names: Names = USUAL_NAMES) -> Iterator[Weight]:
    """For a model in which every layer has experts, or none has."""
    yield input_norm_weight(config, layer, names)
    if config.experts:
        yield from router_weights(config, layer, names)
        yield from expert_weights(config, layer, names)
    else:
        yield from network_weights(config, layer, config.hidden_width)


def input_norm_weight(config: TransformerConfig, layer: int, names: Names) -> Weight:
    return norm_weight("ffn_norm", config.width, "post_attention_layernorm", layer, names.gguf_norm)


def network_weights(
    config: TransformerConfig, layer: int, hidden: int, hf: str = "mlp", suffix: str = ""
) -> Iterator[Weight]:
    """A GGUF may keep the gate above the up, under the name of the up."""
    rows = {f"ffn_gate{suffix}": hidden, f"ffn_up{suffix}": hidden}
    fused = fused_origins(f"blk.{layer}.ffn_up{suffix}", rows, config.width)
    for part in EXPERT_PARTS:
        shape = part_shape(config, hidden, part)
        separate = projection_weights(f"ffn_{part}{suffix}", shape, f"{hf}.{part}_proj", layer, config.mlp_bias)
        yield from also_in_gguf(separate, fused)


def router_weights(config: TransformerConfig, layer: int, names: Names) -> Iterator[Weight]:
    shape = config.experts, config.width
    yield whole("router", shape, "trunk", f"{names.router}.weight", "ffn_gate_inp.weight", layer)
    if config.router.is_sigmoid:
        hf = f"{names.router}.e_score_correction_bias"
        yield whole("choice_bias", (config.experts,), "trunk", hf, "exp_probs_b.bias", layer)


def expert_weights(config: TransformerConfig, layer: int, names: Names) -> Iterator[Weight]:
    shapes = {part: part_shape(config, config.hidden_width, part) for part in EXPERT_PARTS}
    finders: dict[SourceKind, ExpertOrigins] = {"safetensors": names.experts, "gguf": names.gguf_experts}
    for expert in range(config.experts):
        for part, shape in shapes.items():
            yield Weight(part, shape, "expert", LazyOrigins(finders, config, layer, expert, part), layer, expert)


def require_softmax_router(gguf_fields: Fields) -> None:
    """For an architecture that itself settles whether the picks' weights add up to 1."""
    require(gguf_fields, "expert_gating_func", (UNSTATED, SOFTMAX, SOFTMAX_OF_PICKS))


def require_plain_router(gguf_fields: Fields) -> None:
    require(gguf_fields, "expert_gating_func", (SOFTMAX,))
    require(gguf_fields, "expert_weights_norm", (True,))


def layer_specs(config: TransformerConfig, states: Sequence[State], activation: Formula = SWIGLU) -> list[LayerSpec]:
    """Layers with these states, and with experts where the config says so."""
    experts = ExpertSpec(activation)
    return [LayerSpec(state, experts if config.is_routed(layer) else None) for layer, state in enumerate(states)]


def dense(ops: Ops, config: TransformerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    """The norm and the network of a layer without experts."""
    return network(ops, params, ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon), batch)


def route(ops: Ops, config: TransformerConfig, params: Params, x: Activations, batch: Batch) -> Routed:
    """The norm and the router of a layer with experts."""
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    (scores,) = project(ops, params, normed, batch, "router")
    return Routed(normed, ops.route(scores, config.top_k, batch.real_tokens, config.router, params.get("choice_bias")))


def network(
    ops: Ops, params: Params, x: Activations, batch: Batch, suffix: str = "", activation: Formula = SWIGLU
) -> Activations:
    """An activation of one operand makes it a network without a gate."""
    names = (f"ffn_gate{suffix}", f"ffn_up{suffix}")[-activation.operand_count :]
    hidden = ops.map(activation, *project(ops, params, x, batch, *names))
    return project(ops, params, hidden, batch, f"ffn_down{suffix}")[0]
