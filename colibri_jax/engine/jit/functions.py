"""The jitted functions of one model. Layers of the same shape and encodings share one executable."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from colibri_jax.engine.jit.compiling import Fixed, Jitted
from colibri_jax.engine.jit.executables import Executables
from colibri_jax.kernels.operands import Batch, Experts, Matrix, Router, Routing, Rows
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.config import Config
from colibri_jax.models.family import Family, LayerOutput, Params, Routed, StateArrays
from colibri_jax.models.state import State

MASK = "expert_mask"  # Among a layer's params: the experts that a user has taken out.


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Blank:
    shape: tuple[int, ...]
    dtype: type


@jax.tree_util.register_static
@dataclass(frozen=True)
class Wanted:
    routing: bool


@dataclass(frozen=True)
class _Masking:
    """Ops under which a router never picks the masked experts."""

    ops: Ops
    mask: Array

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def route(self, scores: Array, top_k: int, count: Array, router: Router, bias: Array | None) -> Routing:
        lowest = jnp.finfo(scores.dtype).min
        if bias is not None:
            return self.ops.route(scores, top_k, count, router, jnp.where(self.mask, lowest / 4, bias))
        return self.ops.route(jnp.where(self.mask[None], lowest, scores), top_k, count, router)


class Functions:
    """Each method is pure. The attributes of the same names are the methods, jitted."""

    def __init__(self, ops: Ops, family: Family, config: Config, device: jax.Device, keep_compiled: bool) -> None:
        self._ops, self._family, self._config = ops, family, config
        kept = Executables(repr((ops, family.model_type, config)), device) if keep_compiled else None
        jitted = partial(Jitted, kept=kept, out_shardings=jax.sharding.SingleDeviceSharding(device))
        self._blank = jitted(self._zeros)
        self.begin = jitted(self._begin)
        self.embed = jitted(self._embed, donate_argnums=0)
        self.layer = jitted(self._layer, donate_argnums=3)
        self.experts = jitted(self._experts, donate_argnums=0)
        self.merge = jitted(self._merge, donate_argnums=0)
        self.combine = jitted(self._combine)
        self.resident_layer = jitted(self._resident_layer, donate_argnums=(4, 5))
        self.resident_run = jitted(self._resident_run, donate_argnums=(3, 4))
        self.head = jitted(self._head)
        self.read_page = jitted(self._read_page)
        self.copy_row = jitted(self._copy_row, donate_argnums=0)
        self.write_page = jitted(self._write_page, donate_argnums=0)

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Array:
        return self._blank(_Blank(shape, dtype))

    def _zeros(self, blank: _Blank) -> Array:
        return self._ops.zeros(blank.shape, blank.dtype)

    def _begin(self, batch: Batch) -> tuple[Batch, Array, Array]:
        """The batch as JAX arrays, and the buffers for its embeddings and for its experts' outputs."""
        tokens, config = len(batch.positions), self._config
        x = self._ops.zeros((tokens, config.width), np.float32)
        return batch, x, self._ops.zeros((tokens, config.top_k, config.width), np.float32)

    def _embed(self, x: Array, rows: Rows, indices: Array) -> Array:
        return self._ops.embed(x, rows, indices, self._config.embedding_scale)

    def _layer(
        self, state: State, params: Params, x: Array, arrays: StateArrays, batch: Batch, following: Params | None
    ) -> tuple[LayerOutput, Array | None]:
        """All of a layer but its routed experts. With `following`, also a guess at the next layer's experts."""
        # The barrier keeps XLA from fusing the layer with what comes after it, which would change its rounding.
        output = jax.lax.optimization_barrier(
            self._family.layer(self._ops_for(params), self._config, state, params, x, arrays, batch)
        )
        if following is None or self._family.route is None:
            return output, None
        guess = self._family.route(self._ops_for(following), self._config, following, output.x, batch)
        return output, guess.routing.experts

    def _ops_for(self, params: Params) -> Any:
        return _Masking(self._ops, params[MASK]) if MASK in params else self._ops

    def _experts(self, outputs: Array, x: Array, picks: Array, groups: Sequence[Experts]) -> Array:
        for experts in groups:
            outputs = jax.lax.optimization_barrier(self._ops.experts(outputs, x, picks, experts, self._config.clamp))
        return outputs

    def _merge(self, outputs: Array, others: Array, is_other: Array) -> Array:
        return jnp.where(is_other[..., None], others, outputs)

    def _combine(self, x: Array, outputs: Array, routed: Routed) -> Array:
        return self._ops.combine(x, outputs, routed.routing.weights, self._config.residual_scale)

    def _resident_run(
        self,
        run: Fixed,
        operands: Sequence[Array],
        x: Array,
        arrays: list[StateArrays],
        outputs: Array,
        batch: Batch,
        wanted: Wanted,
    ) -> tuple[Array, list[StateArrays], Array, list[Array | None]]:
        """Several resident layers in one call. Streaming weights empty the CPU's caches, so each call is slow."""
        layer = jax.jit(lambda *args: self._resident_layer(*args))  # Traced once for each kind of layer.
        chosen = []
        for index, (state, params, groups) in enumerate(run.tree(operands)):
            x, arrays[index], outputs, routing = layer(state, params, groups, x, arrays[index], outputs, batch)
            chosen.append(routing.experts if routing and wanted.routing else None)
        return x, arrays, outputs, chosen

    def _resident_layer(
        self,
        state: State,
        params: Params,
        groups: Sequence[Experts],
        x: Array,
        arrays: StateArrays,
        outputs: Array,
        batch: Batch,
    ) -> tuple[Array, StateArrays, Array, Routing | None]:
        """A layer whose weights are all in place, with nothing read back."""
        (x, arrays, routed), _ = self._layer(state, params, x, arrays, batch, None)
        if routed is not None:
            outputs = self._experts(outputs, routed.x, routed.routing.experts, groups)
            x = self._combine(x, outputs, routed)
        return x, arrays, outputs, routed and routed.routing

    def _read_page(self, arrays: StateArrays, page: Array) -> StateArrays:
        return tuple(jax.lax.dynamic_index_in_dim(array, page, keepdims=False) for array in arrays)

    def _write_page(self, arrays: StateArrays, page: Array, parts: StateArrays) -> StateArrays:
        return tuple(jax.lax.dynamic_update_index_in_dim(*each, page, 0) for each in zip(arrays, parts, strict=True))

    def _copy_row(self, arrays: StateArrays, source: Array, target: Array) -> StateArrays:
        return self._write_page(arrays, target, self._read_page(arrays, source))

    def _head(self, x: Array, norm: Array, matrix: Matrix, count: Array) -> Array:
        return self._ops.linear(self._ops.rms_norm(x, norm, self._config.norm_epsilon), [matrix], count)[0]
