"""The jitted functions of one model: its family's, over its back end's `Ops`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from colibri_jax.engine.jit.compiling import Fixed, Jitted
from colibri_jax.engine.jit.executables import open_executables
from colibri_jax.kernels.backend import Backend
from colibri_jax.kernels.operands import PLAIN_ROUTER, Batch, Experts, Matrix, Router, Routing, Rows
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Carry, ExpertSpec, LayerOutput, LayerSpec, Params, Routed, StateArrays
from colibri_jax.store.outline import Outline

MASK = "expert_mask"  # Among a layer's params: the experts that a user has taken out.


@jax.tree_util.register_static
@dataclass(frozen=True)
class _ArrayType:
    shape: tuple[int, ...]
    dtype: type


@jax.tree_util.register_static
@dataclass(frozen=True)
class Wanted:
    """Whether a run of layers is to return its routers' picks."""

    picks: bool


@dataclass(frozen=True)
class _Masking:
    """Ops under which a router never picks the masked experts."""

    ops: Ops
    mask: Array

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def route(
        self, scores: Array, top_k: int, count: Array, router: Router = PLAIN_ROUTER, bias: Array | None = None
    ) -> Routing:
        lowest = jnp.finfo(scores.dtype).min
        if bias is not None:  # A group's two best are added, and must not overflow.
            return self.ops.route(scores, top_k, count, router, jnp.where(self.mask, lowest / 4, bias))
        return self.ops.route(jnp.where(self.mask[None], lowest, scores), top_k, count, router)


class Functions:
    """Each private method is pure, and the attribute of the same name is that method, jitted.

    Layers of the same spec, shapes and encodings share one executable.
    """

    def __init__(self, backend: Backend, outline: Outline, device: jax.Device, keep_compiled: bool) -> None:
        self._ops, self._family, self._config = backend.ops, outline.family, outline.config
        on_disk = None
        if keep_compiled:
            code = [*Path(__file__).parent.glob("*.py"), *backend.source_files(), *self._family.source_files()]
            on_disk = open_executables(repr((self._ops, self._family.model_type, self._config)), code, device)
        jitted = partial(Jitted, on_disk=on_disk, out_shardings=jax.sharding.SingleDeviceSharding(device))
        self._jitted_zeros = jitted(self._zeros)
        self.begin = jitted(self._begin)
        self.look_up = jitted(self._look_up, donate_argnums=0)
        self.embed = jitted(self._embed) if self._family.embed else None
        self.before_experts = jitted(self._before_experts, donate_argnums=3)
        self.experts = jitted(self._experts, donate_argnums=0)
        self.merge = jitted(self._merge, donate_argnums=0)
        self.after_experts = jitted(self._after_experts)
        self.resident_layer = jitted(self._resident_layer, donate_argnums=(4, 5))
        self.resident_run = jitted(self._resident_run, donate_argnums=(3, 4))
        self.head = jitted(self._head)
        self.read_page = jitted(self._read_page)
        self.copy_row = jitted(self._copy_row, donate_argnums=0)
        self.write_page = jitted(self._write_page, donate_argnums=0)

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Array:
        return self._jitted_zeros(_ArrayType(shape, dtype))

    def _zeros(self, like: _ArrayType) -> Array:
        return self._ops.zeros(like.shape, like.dtype)

    def _begin(self, batch: Batch) -> tuple[Batch, Array, Array]:
        """The batch as JAX arrays, and the buffers for its tokens' vectors and for its experts' outputs."""
        tokens, config = len(batch.positions), self._config
        vectors = self._ops.zeros((tokens, config.width), np.float32)
        return batch, vectors, self._ops.zeros((tokens, config.top_k, config.width), np.float32)

    def _look_up(self, vectors: Array, rows: Rows, indices: Array) -> Array:
        return self._ops.embed(vectors, rows, indices, self._config.embedding_scale)

    def _embed(self, params: Params, vectors: Array, tokens: Array) -> Carry:
        assert self._family.embed
        return self._family.embed(self._ops, self._config, params, vectors, tokens)

    def _before_experts(
        self,
        spec: LayerSpec,
        params: Params,
        carry: Carry,
        state: StateArrays,
        batch: Batch,
        next_router: Params | None,
    ) -> tuple[LayerOutput, Array | None]:
        """With the next layer's trunk arrays, it also gives what that layer's router picks for this carry."""
        family, config = self._family, self._config
        output = family.before_experts(self._ops_for(params), config, spec, params, carry, state, batch)
        # The barrier keeps XLA from fusing the layer with what comes after it, which would change its rounding.
        output = jax.lax.optimization_barrier(output)
        if next_router is None or family.route is None:
            return output, None
        return output, family.route(
            self._ops_for(next_router), config, next_router, output.carry, batch
        ).routing.experts

    def _ops_for(self, params: Params) -> Any:
        return _Masking(self._ops, params[MASK]) if MASK in params else self._ops

    def _experts(self, outputs: Array, spec: ExpertSpec, x: Array, picks: Array, groups: Sequence[Experts]) -> Array:
        for experts in groups:
            outputs = jax.lax.optimization_barrier(self._ops.experts(outputs, x, picks, experts, spec.clamp))
        return outputs

    def _merge(self, outputs: Array, others: Array, is_other: Array) -> Array:
        return jnp.where(is_other[..., None], others, outputs)

    def _after_experts(self, carry: Carry, routed: Routed, outputs: Array) -> Carry:
        return self._family.after_experts(self._ops, self._config, carry, routed, outputs)

    def _resident_run(
        self,
        run: Fixed,
        operands: Sequence[Array],
        carry: Carry,
        states: list[StateArrays],
        outputs: Array,
        batch: Batch,
        wanted: Wanted,
    ) -> tuple[Carry, list[StateArrays], Array, list[Array | None]]:
        """Several resident layers in one call. Weights flush the CPU's caches, so each call from Python is slow."""
        layer = jax.jit(lambda *args: self._resident_layer(*args))  # Traced once for each kind of layer.
        picks = []
        for index, (spec, params, groups) in enumerate(run.tree(operands)):
            carry, states[index], outputs, routing = layer(spec, params, groups, carry, states[index], outputs, batch)
            picks.append(routing.experts if routing and wanted.picks else None)
        return carry, states, outputs, picks

    def _resident_layer(
        self,
        spec: LayerSpec,
        params: Params,
        groups: Sequence[Experts],
        carry: Carry,
        state: StateArrays,
        outputs: Array,
        batch: Batch,
    ) -> tuple[Carry, StateArrays, Array, Routing | None]:
        """A layer whose weights are all in place, with nothing read back."""
        (carry, state, routed), _ = self._before_experts(spec, params, carry, state, batch, None)
        if routed is None:
            return carry, state, outputs, None
        assert spec.experts
        outputs = self._experts(outputs, spec.experts, routed.x, routed.routing.experts, groups)
        return self._after_experts(carry, routed, outputs), state, outputs, routed.routing

    def _read_page(self, arrays: StateArrays, page: Array) -> StateArrays:
        return tuple(jax.lax.dynamic_index_in_dim(array, page, keepdims=False) for array in arrays)

    def _write_page(self, arrays: StateArrays, page: Array, parts: StateArrays) -> StateArrays:
        pairs = zip(arrays, parts, strict=True)
        return tuple(jax.lax.dynamic_update_index_in_dim(array, part, page, 0) for array, part in pairs)

    def _copy_row(self, arrays: StateArrays, source: Array, target: Array) -> StateArrays:
        return self._write_page(arrays, target, self._read_page(arrays, source))

    def _head(self, params: Params, carry: Carry, matrix: Matrix, count: Array) -> Array:
        return self._family.head(self._ops, self._config, params, carry, matrix, count)
