"""A model's weights as the operands of its functions, wherever the tiers have put them."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.jit.compiling import Fixed
from colibri_jax.engine.jit.functions import MASK
from colibri_jax.formats.packing import Packing, to_panels
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.operands import Experts, Matrix, Rows
from colibri_jax.models.family import EXPERT_BIASES, LayerSpec, Params
from colibri_jax.store.store import Store
from colibri_jax.tiers.tiers import Tiers


class Weights:
    """Whatever this hands out for a cold block is valid only while that block is leased."""

    def __init__(self, store: Store, tiers: Tiers, device: jax.Device) -> None:
        self._blocks, self._pool, self._stages = store.outline.blocks, tiers.device, store.outline.stages
        self._experts, self._offsets = store.outline.config.experts, functools.cache(store.offsets)
        self._device, self._host = device, tiers.host
        self._host_biases: dict[int | None, tuple[Any, ...]] = {}
        self.trunk: dict[int | None, dict[str, Any]] = defaultdict(dict)
        arrays = store.read_trunk()
        for path in list(arrays):
            *prefix, name = path.split(".")
            self.trunk[int(prefix[1]) if prefix else None][name] = self._operand(arrays.pop(path))

    def set_resident(self, resident: frozenset[int]) -> None:
        """The operands of resident blocks are made once, here, since those blocks do not move."""
        stages = self._stages
        self._resident_rows = {block: self._put(self._rows(block)[0]) for block in stages.output if block in resident}
        self._resident_dense: dict[int, Params] = {}
        self.resident_experts: dict[int, list[Experts]] = {}  # Has every layer that is resident as a whole.
        for layer, (dense, experts) in enumerate(zip(stages.dense, stages.experts, strict=True)):
            if resident.issuperset(dense):
                self._resident_dense[layer] = self._put(self._dense(layer))
                if resident.issuperset(experts):
                    self.resident_experts[layer] = self._put(self.experts(experts))

    def is_resident(self, layer: int) -> bool:
        return layer in self.resident_experts

    def mask(self, masks: Mapping[int, NDArray[np.bool_]]) -> None:
        """Take these experts out of their layers, and put all others back. It holds from the next `set_resident`."""
        for layer, params in self.trunk.items():
            params.pop(MASK, None)
            if layer is not None and layer in masks:
                params[MASK] = self._put(masks[layer])

    def layer(self, index: int) -> Params:
        """A layer's trunk arrays and dense matrices."""
        return self._resident_dense.get(index) or self._dense(index)

    def run(self, layers: range, specs: Sequence[LayerSpec]) -> Fixed:
        """Resident layers, as `Functions.resident_run` takes them."""
        return Fixed([(specs[i], self._dense(i), self.experts(self._stages.experts[i])) for i in layers])

    def rows(self, block: int) -> Rows:
        """A block of the embedding or of the output matrix."""
        return self._resident_rows.get(block) or self._rows(block)[0]

    def experts(self, blocks: Sequence[int], on_host: bool = False) -> list[Experts]:
        """Some experts of one layer, grouped by their slab and by how they are packed. Usually all are alike."""
        pool = self._host if on_host else self._pool
        groups: dict[tuple[int, int], Experts] = {}
        for index in blocks:
            block, slab = self._blocks[index], pool.slab(index)
            key = id(block.parts), id(slab)  # Blocks that are packed alike share one tuple of parts.
            if (group := groups.get(key)) is None:
                places: Any = np.empty((self._experts, 4), np.int32)
                places[:] = -1, *(part.offset for part in block.parts)
                packings = tuple(part.packing for part in block.parts)
                group = groups[key] = Experts(slab.array, places, packings, self._biases(block.layer, on_host))
            group.places[block.expert, 0] = pool.slots[index]
            if block.in_place:
                group.places[block.expert, 1:] = self._offsets(index)
        return list(groups.values())

    def _biases(self, layer: int | None, on_host: bool) -> tuple[Any, ...]:
        biases = tuple(self.trunk[layer][name] for name in EXPERT_BIASES if name in self.trunk[layer])
        if on_host and layer not in self._host_biases:
            self._host_biases[layer] = tuple(map(np.asarray, biases))
        return self._host_biases[layer] if on_host else biases

    def _dense(self, index: int) -> Params:
        params = dict(self.trunk[index])
        for block in self._stages.dense[index]:
            for part, rows in zip(self._blocks[block].parts, self._rows(block), strict=True):
                params[part.name] = (*params.get(part.name, ()), rows)
        return params

    def _rows(self, block: int) -> list[Rows]:
        slab, slot = self._pool.slab(block).array, self._pool.slots[block]
        parts = zip(self._blocks[block].parts, self._offsets(block), strict=True)
        return [Rows(slab, _place(slot, offset), part.packing) for part, offset in parts]

    def _operand(self, array: NDArray[np.float32]) -> jax.Array | Matrix:
        """A trunk matrix, such as a router, becomes a slab of its own with one slot."""
        if array.ndim == 1:
            return self._put(array)
        panels: Any = to_panels(array.view(np.uint8), ENCODINGS["f32"])[None]
        return self._put((Rows(panels, _place(0, 0), Packing("f32", "panels", *array.shape)),))

    def _put(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x, self._device), tree)


def _place(slot: int, offset: int) -> Any:
    return np.array([slot, offset], np.int32)
