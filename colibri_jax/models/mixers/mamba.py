"""Mamba-2, which mixes tokens through a state of a fixed size in place of a KV cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import exp, silu, softplus
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import transformer
from colibri_jax.models.family import Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import project, projection_weights
from colibri_jax.models.state import State, convolution_state
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight, whole

# As JSON's parser gives it, and as transformers 5 writes it.
_UNLIMITED_STEPS = ([0, math.inf], [0, {"__float__": "Infinity"}])


@dataclass(frozen=True)
class Mamba:
    layers: tuple[int, ...]
    heads: int
    head_width: int
    groups: int  # Of neighbouring heads, which share a key (Mamba's B), a query (its C) and a norm.
    key_width: int  # Mamba's state size.
    taps: int
    has_bias: bool  # On its two matrices.
    has_convolution_bias: bool

    def __post_init__(self) -> None:
        if self.heads % self.groups or not self.head_width or self.taps < 2:
            raise ModelError("The model's Mamba layers need heads that make even groups, and two taps or more.")

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_width

    @property
    def channels(self) -> int:
        """Of the convolution: values, keys and queries."""
        return self.inner_width + 2 * self.groups * self.key_width

    @property
    def projected_width(self) -> int:
        """Gates, channels, and each head's step."""
        return self.inner_width + self.channels + self.heads


@dataclass(frozen=True, kw_only=True)
class MambaConfig(TransformerConfig):
    mamba: Mamba


def require_unlimited_steps(fields: Fields, key: str = "time_step_limit") -> None:
    """transformers applies a limit to a prompt's tokens and not to later ones, so it defines no one model."""
    require(fields, key, _UNLIMITED_STEPS)


def from_gguf(header: GgufHeader, layer_count: int) -> Mamba:
    fields, shapes = header.fields, header.shapes
    layers = tuple(layer for layer in range(layer_count) if f"blk.{layer}.ssm_in.weight" in shapes)
    heads = fields.count("ssm.time_step_rank")
    return Mamba(
        layers=layers,
        heads=heads,
        head_width=fields.count("ssm.inner_size") // heads,
        groups=fields.count("ssm.group_count"),
        key_width=fields.count("ssm.state_size"),
        taps=fields.count("ssm.conv_kernel"),
        has_bias=any(f"blk.{layer}.ssm_in.bias" in shapes for layer in layers),
        has_convolution_bias=any(f"blk.{layer}.ssm_conv1d.bias" in shapes for layer in layers),
    )


def weights(config: MambaConfig, layer: int, module: str) -> Iterator[Weight]:
    """`module` is the mixer's name within a layer of safetensors."""
    mamba, hf, gguf = config.mamba, f"model.layers.{layer}.{module}", f"blk.{layer}"
    heads, channels, inner_width = mamba.heads, mamba.channels, mamba.inner_width

    def vector(name: str, in_hf: Origin, in_gguf: Origin) -> Weight:
        return Weight(name, (math.prod(in_hf.shape),), "trunk", {"safetensors": (in_hf,), "gguf": (in_gguf,)}, layer)

    inward, outward = (mamba.projected_width, config.width), (config.width, inner_width)
    yield from projection_weights("ssm_in", inward, f"{module}.in_proj", layer, mamba.has_bias)
    yield from projection_weights("ssm_out", outward, f"{module}.out_proj", layer, mamba.has_bias)
    yield vector(
        "ssm_taps",
        Origin(f"{hf}.conv1d.weight", (channels, 1, mamba.taps)),
        Origin(f"{gguf}.ssm_conv1d.weight", (channels, mamba.taps)),
    )
    if mamba.has_convolution_bias:
        yield whole("ssm_taps_bias", (channels,), "trunk", f"{module}.conv1d.bias", "ssm_conv1d.bias", layer)
    yield whole("ssm_step_bias", (heads,), "trunk", f"{module}.dt_bias", "ssm_dt.bias", layer)
    yield vector("ssm_rates", Origin(f"{hf}.A_log", (heads,), change="minus_exp"), Origin(f"{gguf}.ssm_a", (heads, 1)))
    yield vector("ssm_skips", Origin(f"{hf}.D", (heads,)), Origin(f"{gguf}.ssm_d", (heads, 1)))
    yield vector(
        "ssm_norm",
        Origin(f"{hf}.norm.weight", (inner_width,)),
        Origin(f"{gguf}.ssm_norm.weight", (mamba.groups, inner_width // mamba.groups)),
    )


def state(config: MambaConfig) -> State:
    mamba = config.mamba
    memory = State(recurrent=((mamba.heads, mamba.key_width, mamba.head_width),))
    return convolution_state(mamba.channels, mamba.taps) + memory


def workload(config: MambaConfig) -> Workload:
    """Of whole layers, with either mixer."""
    mamba, mixers = config.mamba, [attention.workload(config)]
    if mamba.layers:
        floats = 2 * mamba.projected_width + 2 * mamba.channels + 3 * mamba.inner_width
        mixers.append(Workload(width=config.width, layer_floats=floats, widest_input=mamba.inner_width))
    return transformer.workload(config, *mixers)


def mix(
    ops: Ops, config: MambaConfig, params: Params, x: Activations, arrays: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    mamba, (past, memory) = config.mamba, arrays
    inner_width, by_head = mamba.inner_width, (len(x), mamba.heads, mamba.head_width)

    (projected,) = project(ops, params, x, batch, "ssm_in")
    gates, channels, steps = jnp.split(projected, [inner_width, inner_width + mamba.channels], axis=1)
    channels, past = ops.convolve(channels, params["ssm_taps"], past, batch, params.get("ssm_taps_bias"))
    values, keys, queries = jnp.split(channels, [inner_width, inner_width + mamba.groups * mamba.key_width], axis=1)

    # The longer a head's step, the more it forgets and the more it takes in.
    steps = ops.map(lambda step, bias: softplus(step + bias), steps, params["ssm_step_bias"])
    decays = ops.map(lambda step, rate: exp(step * rate), steps, params["ssm_rates"])
    stepped = ops.map(lambda value, step: value * step, values.reshape(by_head), steps[..., None])
    read, memory = ops.recur(queries, keys, stepped.reshape(values.shape), decays, None, memory, batch)

    gated = ops.map(
        lambda recalled, value, gate, skip: (recalled + skip * value) * silu(gate),
        *(each.reshape(by_head) for each in (read, values, gates)),
        params["ssm_skips"][:, None],
    )
    group_width = inner_width // mamba.groups
    normed = ops.rms_norm(gated.reshape(values.shape), params["ssm_norm"], config.norm_epsilon, group_width)
    return project(ops, params, normed, batch, "ssm_out")[0], (past, memory)
