"""The plain block of a vision transformer, with layer norms and biases. A batch's rotation turns its heads."""

from jaxtyping import Array

from colibri_jax.kernels.formulas import Function, gelu_tanh
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.projections import project
from colibri_jax.models.stacks.chunks import KeysAndValues, attended, turned
from colibri_jax.models.stacks.towers.tower import TowerConfig


def layer_norm(ops: Ops, config: TowerConfig, params: Params, name: str, x: Activations) -> Activations:
    return ops.layer_norm(x, params[name], params[f"{name}_bias"], config.norm_epsilon)


def keys_and_values(
    ops: Ops, config: TowerConfig, params: Params, x: Activations, batch: Batch, interleaved: bool = False
) -> KeysAndValues:
    keys, values = project(ops, params, layer_norm(ops, config, params, "attn_norm", x), batch, "attn_k", "attn_v")
    return _turned(ops, config, keys, batch, interleaved), values


def block(
    ops: Ops,
    config: TowerConfig,
    params: Params,
    x: Activations,
    batch: Batch,
    held: KeysAndValues,
    interleaved: bool = False,
    activation: Function = gelu_tanh,
) -> Array:
    (queries,) = project(ops, params, layer_norm(ops, config, params, "attn_norm", x), batch, "attn_q")
    queries = _turned(ops, config, queries, batch, interleaved)
    mixed = attended(ops, queries, held, batch, config.head_width, config.head_width**-0.5)
    x = ops.add_scaled(x, project(ops, params, mixed, batch, "attn_output")[0], 1.0)
    (hidden,) = project(ops, params, layer_norm(ops, config, params, "ffn_norm", x), batch, "ffn_up")
    return ops.add_scaled(x, project(ops, params, ops.map(activation, hidden), batch, "ffn_down")[0], 1.0)


def _turned(ops: Ops, config: TowerConfig, x: Activations, batch: Batch, interleaved: bool) -> Activations:
    return x if batch.rotation is None else turned(ops, x, batch.rotation, config.head_width, interleaved)
