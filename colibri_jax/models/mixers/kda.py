"""Kimi Delta Attention: the delta rule over a state of a fixed size, each of whose rows decays at its own rate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import Value, exp, sigmoid, softplus
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.arithmetic import unit_length
from colibri_jax.models.family import Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.projections import norm_weight, project, projection_weights
from colibri_jax.models.state import MAX_TAPS, State, convolution_state
from colibri_jax.models.transformer import MAX_HEAD_WIDTH, TransformerConfig
from colibri_jax.models.weights import Origin, Weight, whole


@dataclass(frozen=True)
class Kda:
    layers: tuple[int, ...]
    heads: int
    head_width: int
    taps: int
    lower_bound: float | None = None  # Of a decay's logarithm, which is then this times a sigmoid.
    has_full_gate: bool = False  # Whether one matrix makes the output's gates, or else two of low rank.

    def __post_init__(self) -> None:
        if self.taps < 2:
            raise ModelError("The model's linear attention needs two taps or more.")

    @property
    def channels(self) -> int:
        return self.heads * self.head_width


@dataclass(frozen=True, kw_only=True)
class KdaConfig(TransformerConfig):
    kda: Kda


def from_hf(fields: Fields, layers: Iterable[int], lower_bound: float | None = None) -> Kda:
    """Publishers keep its keys in a section, and transformers beside the others. `lower_bound` is the default."""
    own = fields.section("linear_attn_config").with_defaults(
        num_heads=fields.get("linear_num_heads"),
        head_dim=fields.get("linear_head_dim", 128),
        short_conv_kernel_size=fields.get("linear_conv_kernel_dim", 4),
        gate_lower_bound=lower_bound,
    )
    return Kda(
        layers=tuple(layers),
        heads=own.count("num_heads"),
        head_width=own.count("head_dim", most=MAX_HEAD_WIDTH),
        taps=own.count("short_conv_kernel_size", most=MAX_TAPS),
        lower_bound=_lower_bound(own, "gate_lower_bound"),
        has_full_gate=bool(own.get("use_full_rank_gate")),
    )


def from_gguf(header: GgufHeader, layer_count: int) -> Kda:
    fields = header.fields
    layers = tuple(layer for layer in range(layer_count) if f"blk.{layer}.ssm_a" in header.shapes)
    return Kda(
        layers=layers,
        heads=fields.count("attention.head_count"),
        head_width=fields.count("kda.head_dim", most=MAX_HEAD_WIDTH),
        taps=fields.count("ssm.conv_kernel", most=MAX_TAPS),
        lower_bound=_lower_bound(fields, "kda.gate_lower_bound"),
        has_full_gate=any(f"blk.{layer}.ssm_g.weight" in header.shapes for layer in layers),
    )


def weights(config: KdaConfig, layer: int) -> Iterator[Weight]:
    kda, width, hf, gguf = config.kda, config.width, f"model.layers.{layer}.self_attn", f"blk.{layer}"
    channels, heads, rank = kda.channels, kda.heads, kda.head_width
    low_rank_gate = ("ssm_g_a", (rank, width), "g_a"), ("ssm_g_b", (channels, rank), "g_b")
    for name, shape, hf_name in (
        *((f"attn_{part}", (channels, width), part) for part in "qkv"),
        ("ssm_beta", (heads, width), "b"),
        ("ssm_f_a", (rank, width), "f_a"),
        ("ssm_f_b", (channels, rank), "f_b"),
        *([("ssm_g", (channels, width), "g")] if kda.has_full_gate else low_rank_gate),
        ("attn_output", (width, channels), "o"),
    ):
        yield from projection_weights(name, shape, f"self_attn.{hf_name}_proj", layer)

    # Sources differ in the axes of length 1 that they give these tensors.
    tap_shapes = (channels, 1, kda.taps), (1, channels, 1, kda.taps), (channels, kda.taps)
    for part in "qkv":
        in_hf = tuple(Origin(f"{hf}.{part}_conv1d.weight", shape) for shape in tap_shapes)
        in_gguf = tuple(Origin(f"{gguf}.ssm_conv1d_{part}.weight", shape) for shape in tap_shapes)
        yield Weight(
            f"kda_{part}_taps", (channels * kda.taps,), "trunk", {"safetensors": in_hf, "gguf": in_gguf}, layer
        )

    def as_rates(logarithms: NDArray[np.float32]) -> NDArray[np.float32]:
        return -np.exp(logarithms.ravel()[:heads])

    rate_shapes = (heads,), (1, 1, heads, 1), (heads, 1)
    padded = (max(heads, kda.head_width),)  # As Kimi K3 has it.
    in_hf = tuple(Origin(f"{hf}.A_log", shape, change=as_rates) for shape in (*rate_shapes, padded))
    in_gguf = tuple(Origin(f"{gguf}.ssm_a", shape) for shape in rate_shapes)
    yield Weight("kda_rates", (heads,), "trunk", {"safetensors": in_hf, "gguf": in_gguf}, layer)
    yield whole("kda_step_bias", (channels,), "trunk", "self_attn.dt_bias", "ssm_dt.bias", layer)
    yield norm_weight("kda_norm", kda.head_width, "self_attn.o_norm", layer, "ssm_norm")


def state(config: KdaConfig) -> State:
    """The latest queries, keys and values, and then the memory."""
    kda = config.kda
    past = convolution_state(kda.channels, kda.taps)
    return past + past + past + State(recurrent=((kda.heads, kda.head_width, kda.head_width),))


def workload(config: KdaConfig) -> Workload:
    return Workload(width=config.width, layer_floats=14 * config.kda.channels, widest_input=config.kda.channels)


def mix(
    ops: Ops, config: KdaConfig, params: Params, x: Activations, arrays: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    kda, (*pasts, memory) = config.kda, arrays
    names = "attn_q", "attn_k", "attn_v", "ssm_beta", "ssm_f_a", "ssm_g" if kda.has_full_gate else "ssm_g_a"
    *inputs, strengths, steps, gates = project(ops, params, x, batch, *names)
    (steps,) = project(ops, params, steps, batch, "ssm_f_b")
    if not kda.has_full_gate:
        (gates,) = project(ops, params, gates, batch, "ssm_g_b")
    for index, part in enumerate("qkv"):
        inputs[index], pasts[index] = ops.convolve(inputs[index], params[f"kda_{part}_taps"], pasts[index], batch)
    queries, keys, values = inputs
    queries, keys = (
        unit_length(ops, queries, kda.head_width, kda.head_width**-0.5),
        unit_length(ops, keys, kda.head_width),
    )
    decays, strengths = _decays(ops, kda, params, steps), ops.map(sigmoid, strengths)
    read, memory = ops.recur(queries, keys, values, decays, strengths, memory, batch)
    gated = ops.gate(ops.rms_norm(read, params["kda_norm"], config.norm_epsilon), gates)
    return project(ops, params, gated, batch, "attn_output")[0], (*pasts, memory)


def _decays(ops: Ops, kda: Kda, params: Params, steps: Activations) -> Activations:
    def decay(step: Value, bias: Value, rate: Value) -> Value:
        """A head's rate is negative."""
        if kda.lower_bound is None:
            return exp(rate * softplus(step + bias))
        return exp(kda.lower_bound * sigmoid(-rate * (step + bias)))

    by_head = kda.heads, kda.head_width
    operands = steps.reshape(-1, *by_head), params["kda_step_bias"].reshape(by_head), params["kda_rates"][:, None]
    return ops.map(decay, *operands).reshape(steps.shape)


def _lower_bound(fields: Fields, key: str) -> float | None:
    bound = fields.get(key)
    if bound is None:
        return None
    if type(bound) not in (int, float) or not -1e6 < bound < 0:
        raise ModelError(f"{fields.where}: {key} is {bound!r:.60}; it must be a negative number.")
    return float(bound)
