"""Gated DeltaNet, which mixes tokens through a state of a fixed size in place of a KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params, StateArrays
from colibri_jax.models.projections import project, projection_weights
from colibri_jax.models.state import State, convolution_state
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Role, Weight, whole


@dataclass(frozen=True)
class Delta:
    layers: tuple[int, ...]
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int
    is_tiled: bool = False  # The order of the heads: see `Ops.delta`.
    is_fused: bool = False  # Whether safetensors has its inputs' matrices in two tensors, key head by key head.

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width


@dataclass(frozen=True, kw_only=True)
class DeltaConfig(TransformerConfig):
    delta: Delta

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self)


def check(config: DeltaConfig) -> None:
    if config.delta.heads % config.delta.key_heads or config.delta.taps < 2:
        raise ModelError("The model's DeltaNet needs heads that share their keys evenly, and two taps or more.")


def weights(config: DeltaConfig, layer: int) -> Iterator[Weight]:
    delta, width, hf, gguf = config.delta, config.width, f"model.layers.{layer}.linear_attn", f"blk.{layer}"
    keys, values, heads = delta.key_heads * delta.key_width, delta.heads * delta.value_width, delta.heads

    def parts(fused: str, sizes: dict[str, int], groups: int = 1) -> dict[str, Origin]:
        """A tensor of several matrices. With `groups`, each has a run of rows in every group."""
        total, origins, first = sum(sizes.values()), {}, 0
        for name, rows in sizes.items():
            runs = (rows // groups, total // groups) if groups > 1 else None
            origins[name], first = Origin(f"{fused}.weight", (total, width), first, runs), first + rows // groups
        return origins

    qkv, z = {"delta_q": keys, "delta_k": keys, "delta_v": values}, {"delta_gate": values}
    b, a = {"delta_strength": heads}, {"delta_step": heads}
    separate = (
        parts(f"{hf}.in_proj_qkv", qkv)
        | parts(f"{hf}.in_proj_z", z)
        | parts(f"{hf}.in_proj_b", b)
        | parts(f"{hf}.in_proj_a", a)
    )
    grouped = parts(f"{hf}.in_proj_qkvz", qkv | z, delta.key_heads) | parts(f"{hf}.in_proj_ba", b | a, delta.key_heads)
    in_gguf = (
        parts(f"{gguf}.attn_qkv", qkv)
        | parts(f"{gguf}.attn_gate", z)
        | parts(f"{gguf}.ssm_beta", b)
        | parts(f"{gguf}.ssm_alpha", a),
        parts(f"{gguf}.attn_qkv_gate", qkv | z) | parts(f"{gguf}.ssm_beta_alpha", b | a),
        parts(f"{gguf}.ssm_in", qkv | z, delta.key_heads) | parts(f"{gguf}.ssm_ba", b | a, delta.key_heads),
    )
    for name, rows in (qkv | z | b | a).items():
        role: Role = "trunk" if name in b | a else "dense"
        from_hf = (grouped if delta.is_fused else separate)[name]
        yield Weight(
            name, (rows, width), role, {"safetensors": (from_hf,), "gguf": tuple(each[name] for each in in_gguf)}, layer
        )

    taps = (delta.channels, delta.taps)
    for name, size, from_hf, from_gguf in (
        (
            "delta_taps",
            taps[0] * taps[1],
            Origin(f"{hf}.conv1d.weight", (taps[0], 1, taps[1])),
            Origin(f"{gguf}.ssm_conv1d.weight", taps),
        ),
        ("delta_rates", heads, Origin(f"{hf}.A_log", (heads,), change="minus_exp"), Origin(f"{gguf}.ssm_a", (heads,))),
    ):
        yield Weight(name, (size,), "trunk", {"safetensors": (from_hf,), "gguf": (from_gguf,)}, layer)
    yield whole("delta_step_bias", (heads,), "trunk", "linear_attn.dt_bias", "ssm_dt.bias", layer)
    yield whole("delta_norm", (delta.value_width,), "trunk", "linear_attn.norm.weight", "ssm_norm.weight", layer)
    yield from projection_weights("ssm_out", (width, values), "linear_attn.out_proj", layer)


def state(config: DeltaConfig) -> State:
    delta = config.delta
    memory = State(recurrent=((delta.heads, delta.key_width, delta.value_width),))
    return convolution_state(delta.channels, delta.taps) + memory


def workload(config: DeltaConfig) -> Workload:
    return Workload(width=config.width, layer_floats=5 * config.delta.channels, widest_input=config.delta.channels)


def mix(
    ops: Ops,
    config: DeltaConfig,
    params: Params,
    x: Activations,
    arrays: StateArrays,
    batch: Batch,
    has_sigmoid_gate: bool = False,
) -> tuple[Activations, StateArrays]:
    names = "delta_q", "delta_k", "delta_v", "delta_gate", "delta_strength", "delta_step"
    *inputs, gates, strengths, steps = project(ops, params, x, batch, *names)
    mixed, past = ops.convolve(jnp.concatenate(inputs, axis=1), params["delta_taps"], arrays[0], batch)
    read, memory = ops.delta(mixed, strengths, steps, params["delta_rates"], arrays[1], batch, config.delta.is_tiled)
    normed = ops.rms_norm(read, params["delta_norm"], config.norm_epsilon)
    gated = ops.gate(normed, gates) if has_sigmoid_gate else ops.swiglu(gates, normed)
    return project(ops, params, gated, batch, "ssm_out")[0], (past, memory)
