"""The second half of a layer: one gated network, or a router with experts and perhaps a shared one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.config import Config
from colibri_jax.models.family import Params, Routed
from colibri_jax.models.layers import norm_weight, project, projection_weights
from colibri_jax.models.weights import Origin, Weight, whole

PARTS = ("gate", "up", "down")
EXPERT_BIASES = tuple(f"expert_{part}_bias" for part in PARTS)  # Among the params of a layer whose experts have them.

ExpertOrigins = Callable[[Config, int, int, str], tuple[Origin, ...]]  # In safetensors, by layer, expert and part.


def part_shape(config: Config, hidden: int, part: str) -> tuple[int, int]:
    return (config.width, hidden) if part == "down" else (hidden, config.width)


def stacked(inward: str, outward: str, config: Config, expert: int, part: str) -> Origin:
    """In two tensors for all experts. The first has each one's gate above its up."""
    experts, hidden, width = config.experts, config.hidden_width, config.width
    if part == "down":
        return Origin(outward, (experts, width, hidden), expert * width)
    return Origin(inward, (experts, 2 * hidden, width), (2 * expert + (part == "up")) * hidden)


def usual_experts(config: Config, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    prefix = f"model.layers.{layer}.mlp.experts"
    single = Origin(f"{prefix}.{expert}.{part}_proj.weight", part_shape(config, config.hidden_width, part))
    return single, stacked(f"{prefix}.gate_up_proj", f"{prefix}.down_proj", config, expert, part)


@dataclass(frozen=True)
class Names:
    """What a family's sources call these weights."""

    router: str = "mlp.gate"
    experts: ExpertOrigins = usual_experts
    shared: str = "mlp.shared_experts"
    gguf_norm: str = "ffn_norm"


def weights(config: Config, layer: int, names: Names) -> Iterator[Weight]:
    yield norm_weight(config, "ffn_norm", config.width, "post_attention_layernorm", layer, names.gguf_norm)
    if not config.is_routed(layer):
        yield from _network_weights(config, layer, config.dense_width or config.hidden_width, "mlp", "")
        return
    yield whole(
        "router", (config.experts, config.width), "trunk", f"{names.router}.weight", "ffn_gate_inp.weight", layer
    )
    if config.router.is_sigmoid:
        hf = f"{names.router}.e_score_correction_bias"
        yield whole("choice_bias", (config.experts,), "trunk", hf, "exp_probs_b.bias", layer)
    if config.shared_width:
        yield from _network_weights(config, layer, config.shared_width, names.shared, "_shexp")
    if config.has_shared_gate:
        gate = whole(
            "shared_gate", (1, config.width), "trunk", f"{names.shared}_gate.weight", "ffn_gate_inp_shexp.weight", layer
        )
        (origin,) = gate.origins["gguf"]
        yield gate._replace(origins={**gate.origins, "gguf": (origin._replace(shape=(config.width,)), origin)})
    for expert in range(config.experts):
        for part in PARTS:
            origins = names.experts(config, layer, expert, part), _gguf_expert(config, layer, expert, part)
            shape = part_shape(config, config.hidden_width, part)
            yield Weight(part, shape, "expert", {"safetensors": origins[0], "gguf": origins[1]}, layer, expert)


def route(ops: Ops, config: Config, params: Params, x: Activations, batch: Batch) -> Routed:
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    (scores,) = project(ops, params, normed, batch, "router")
    return Routed(normed, ops.route(scores, config.top_k, batch.real_tokens, config.router, params.get("choice_bias")))


def feed_forward(
    ops: Ops, config: Config, params: Params, x: Activations, batch: Batch
) -> tuple[Activations, Routed | None]:
    """`x` with all added but its routed experts, and the work for those."""
    if "router" not in params:
        normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
        return ops.add_scaled(x, _network(ops, params, normed, batch, ""), config.residual_scale), None
    routed = route(ops, config, params, x, batch)
    if config.shared_width:
        shared = _network(ops, params, routed.x, batch, "_shexp")
        if config.has_shared_gate:
            shared = ops.gate(shared, *project(ops, params, routed.x, batch, "shared_gate"))
        x = ops.add_scaled(x, shared, config.residual_scale)
    return x, routed


def _network_weights(config: Config, layer: int, hidden: int, hf: str, suffix: str) -> Iterator[Weight]:
    for part in PARTS:
        shape = part_shape(config, hidden, part)
        yield from projection_weights(f"ffn_{part}{suffix}", shape, f"{hf}.{part}_proj", layer, config.mlp_bias)


def _network(ops: Ops, params: Params, x: Activations, batch: Batch, suffix: str) -> Activations:
    gate, up = project(ops, params, x, batch, f"ffn_gate{suffix}", f"ffn_up{suffix}")
    return project(ops, params, ops.swiglu(gate, up), batch, f"ffn_down{suffix}")[0]


def _gguf_expert(config: Config, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    """GGUF stacks the experts part by part, or names each, or stacks gate and up together."""
    shape, prefix = part_shape(config, config.hidden_width, part), f"blk.{layer}.ffn"
    return (
        Origin(f"{prefix}_{part}_exps.weight", (config.experts, *shape), expert * shape[0]),
        Origin(f"{prefix}_{part}.{expert}.weight", shape),
        stacked(f"{prefix}_gate_up_exps.weight", f"{prefix}_down_exps.weight", config, expert, part),
    )
