"""The jitted functions of one model: its family's, over its back end's `Ops`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, update_wrapper
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from colibri_jax.engine.jit.card_layers import CardLayers
from colibri_jax.engine.jit.compiling import Jitted
from colibri_jax.engine.jit.executables import Executables, open_executables
from colibri_jax.engine.jit.layers import Layers
from colibri_jax.engine.jit.vulkan_layers import VulkanLayers
from colibri_jax.kernels.backend import Backend
from colibri_jax.kernels.operands import Batch, Rows
from colibri_jax.models.drafting.predictors import predictor_of
from colibri_jax.models.encoders.family import EncoderFamily
from colibri_jax.models.family import Carry, LayerOutput, ModelConfig, Params, StateArrays
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.native import in_step
from colibri_jax.tiers.native.cuda.in_step import CardLeases


@jax.tree_util.register_static
@dataclass(frozen=True)
class _ArrayType:
    shape: tuple[int, ...]
    dtype: type


class Functions:
    """Each attribute is the pure method of the same name, jitted: a private one, or one of `Layers`.

    Layers of the same spec, shapes and encodings share one executable.
    """

    def __init__(
        self,
        backend: Backend,
        outline: Outline,
        device: jax.Device,
        keep_compiled: bool,
        leases: CardLeases | None = None,
        gives_hidden: bool = False,
        has_vulkan: bool = False,
    ) -> None:
        self._ops, self._family, self._config = backend.ops, outline.family, outline.config
        parts = self._ops, self._family, self._config
        hidden_of = predictor_of(self._family).last_hidden_in(self._family) if gives_hidden else None
        on_cpu = VulkanLayers if has_vulkan else Layers
        layers = CardLayers(*parts, leases, hidden_of=hidden_of) if leases else on_cpu(*parts, hidden_of=hidden_of)
        self._layers = layers
        self._on_disk: Callable[[object], Executables | None] = lambda subject: None
        if keep_compiled:
            own_code = [*Path(__file__).parent.glob("*.py"), *Path(in_step.__file__).parent.rglob("in_step.py")]
            code = [*own_code, *backend.source_files(), *self._family.source_files()]
            self._on_disk = lambda subject: open_executables(repr(subject), code, device)
        on_disk = self._on_disk((self._ops, self._family.model_type, self._config, leases, gives_hidden, has_vulkan))
        self._sharding = jax.sharding.make_single_device_sharding(device)
        jitted = partial(Jitted, on_disk=on_disk, out_shardings=self._sharding)
        self._jitted_zeros = jitted(self._zeros)
        self.begin = jitted(self._begin)
        self.look_up = jitted(self._look_up, donate_argnums=0)
        self.embed = jitted(self._embed) if self._family.embed else None
        self.before_experts = jitted(layers.before_experts, donate_argnums=3)
        self.guess = jitted(layers.guess)
        self.experts = jitted(layers.experts, donate_argnums=0)
        self.merge = jitted(self._merge, donate_argnums=0)
        self.add = jitted(self._add)
        self.after_experts = jitted(layers.after_experts)
        self.finish = jitted(layers.finish, donate_argnums=3) if self._family.finish_layer else None
        self.resident_layer = jitted(layers.resident_layer, donate_argnums=(2, 3))
        self.leased_layer = jitted(layers.leased_layer, donate_argnums=(2, 3))
        self.resident_pass = jitted(layers.resident_pass, donate_argnums=3)
        self.leased_pass = jitted(layers.leased_pass, donate_argnums=3)
        self.before_head = jitted(layers.before_head) if self._family.before_head else None
        self.last_hidden = jitted(layers.last_hidden) if gives_hidden else None
        self.head = jitted(layers.head)
        self.first_carry = self.last_states = self.pooled_head = None
        if isinstance(family := self._family, EncoderFamily):
            self.first_carry = jitted(self._first_carry) if family.first_carry else None
            self.last_states = jitted(self._last_states) if family.last_states else None
            self.pooled_head = jitted(self._pooled_head)
        self.read_page = jitted(self._read_page)
        self.copy_row = jitted(self._copy_row, donate_argnums=0)
        self.write_page = jitted(self._write_page, donate_argnums=0)

    def compile_s(self) -> float:
        """The time that all of them have taken so far to compile, or to load."""
        return sum(each.compile_s for each in vars(self).values() if isinstance(each, Jitted))

    @cached_property
    def pausing_before_experts(self) -> Callable[..., LayerOutput]:
        from colibri_jax.engine.jit.stages import Staged  # Only taps need jax.extend, which is slow to import.

        return Staged(self._layers.pausing_before_experts, donate_argnum=3, sharding=self._sharding)

    def of_stack(self, function: Callable[..., Any], config: ModelConfig, donates: bool) -> Jitted:
        """`function(ops, config, ...)`, which is defined in one of the family's files. The caller keeps it."""
        bound = update_wrapper(partial(function, self._ops, config), function)
        on_disk = self._on_disk((self._ops, function.__module__, config))
        return Jitted(bound, on_disk, out_shardings=self._sharding, donate_argnums=0 if donates else ())

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Array:
        return self._jitted_zeros(_ArrayType(shape, dtype))

    def _zeros(self, like: _ArrayType) -> Array:
        return self._ops.zeros(like.shape, like.dtype)

    def _begin(self, batch: Batch) -> tuple[Batch, Array, Array]:
        """The batch as JAX arrays, and the buffers for its tokens' vectors and for its experts' outputs."""
        vectors = self._ops.zeros((len(batch.positions), self._config.width), np.float32)
        return batch, vectors, self._layers.expert_outputs(batch)

    def _look_up(self, vectors: Array, rows: Rows, indices: Array) -> Array:
        return self._ops.embed(vectors, rows, indices, self._config.embedding_scale)

    def _embed(self, params: Params, vectors: Array, tokens: Array) -> Carry:
        assert self._family.embed
        return self._family.embed(self._ops, self._config, params, vectors, tokens)

    def _first_carry(self, params: Params, vectors: Array, batch: Batch) -> Carry:
        assert isinstance(self._family, EncoderFamily) and self._family.first_carry
        return self._family.first_carry(self._ops, self._config, params, vectors, batch)

    def _last_states(self, params: Params, carry: Carry, batch: Batch) -> Array:
        assert isinstance(self._family, EncoderFamily) and self._family.last_states
        return self._family.last_states(self._ops, self._config, params, carry, batch)

    def _pooled_head(self, params: Params, pooled: Array, count: Array) -> Array:
        assert isinstance(self._family, EncoderFamily)
        return self._family.pooled_head(self._ops, self._config, params, pooled, count)

    def _merge(self, outputs: Array, others: Array, is_other: Array) -> Array:
        return jnp.where(is_other[..., None], others, outputs)

    def _add(self, x: Array, y: Array) -> Array:
        return self._ops.add_scaled(x, y, 1.0)

    def _read_page(self, arrays: StateArrays, page: Array) -> StateArrays:
        return tuple(jax.lax.dynamic_index_in_dim(array, page, keepdims=False) for array in arrays)

    def _write_page(self, arrays: StateArrays, page: Array, parts: StateArrays) -> StateArrays:
        pairs = zip(arrays, parts, strict=True)
        return tuple(jax.lax.dynamic_update_index_in_dim(array, part, page, 0) for array, part in pairs)

    def _copy_row(self, arrays: StateArrays, source: Array, target: Array) -> StateArrays:
        return self._write_page(arrays, target, self._read_page(arrays, source))
