"""A model's weights as the operands of its functions, wherever the tiers have put them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.jit.layers import ResidentLayer, WholeModel
from colibri_jax.engine.jit.steering import MASK
from colibri_jax.formats.packing import Packing, to_panels
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.operands import Experts, Matrix, Rows
from colibri_jax.models.family import EXPERT_BIASES, Params
from colibri_jax.store.blocks import as_gate_up_down
from colibri_jax.store.store import Store
from colibri_jax.tiers.tiers import Tiers

SlotOf = Callable[[int], int]


class Weights:
    """Whatever this hands out for a cold block is valid only while that block is leased.

    What it hands out *to lease* has the block's index in place of its slot, and a jitted function's lease swaps them.
    """

    def __init__(self, store: Store, tiers: Tiers, device: jax.Device) -> None:
        self._blocks, self._pool, self._stages = store.outline.blocks, tiers.device, store.outline.stages
        self._experts, self._offsets = store.outline.config.experts, functools.cache(store.offsets)
        self._device, self._host, self._specs = device, tiers.host, store.outline.layers
        self._late_blocks = store.outline.late_blocks
        self._host_biases: dict[int | None, tuple[Any, ...]] = {}
        self.trunk: dict[int | None, dict[str, Any]] = defaultdict(dict)
        self._first_place = self._put(_place(0, 0))
        arrays = store.read_trunk()
        for path in list(arrays):
            *prefix, name = path.split(".")
            self.trunk[int(prefix[1]) if prefix else None][name] = self._operand(arrays.pop(path))

    def set_resident(self, resident: frozenset[int]) -> None:
        """The operands of resident blocks are made once, here, since those blocks do not move."""
        stages = self._stages
        self._resident_rows = {block: self._put(self._rows(block)[0]) for block in stages.output if block in resident}
        self._resident_dense: dict[int, Params] = {}
        self.resident_layers: dict[int, ResidentLayer] = {}
        for layer, (dense, experts) in enumerate(zip(stages.dense, stages.experts, strict=True)):
            if resident.issuperset(dense):
                params = self._resident_dense[layer] = self._put(self._params(layer))
                if resident.issuperset(experts):
                    groups = self._put(self.experts(experts))
                    self.resident_layers[layer] = ResidentLayer(self._specs[layer], params, groups)

    def is_resident(self, layer: int) -> bool:
        return layer in self.resident_layers

    @property
    def is_all_resident(self) -> bool:
        """Whether all is that comes after the embedding."""
        return len(self.resident_layers) == len(self._specs) and len(self._resident_rows) == len(self._stages.output)

    def mask(self, masks: Mapping[int, NDArray[np.bool_]]) -> None:
        """Take these experts out of their layers, and put all others back. It holds from the next `set_resident`."""
        for layer, params in self.trunk.items():
            params.pop(MASK, None)
            if layer is not None and layer in masks:
                params[MASK] = self._put(masks[layer])

    def layer(self, index: int) -> Params:
        """A layer's trunk arrays and dense matrices."""
        return self._resident_dense.get(index) or self._params(index)

    def whole_model(self) -> WholeModel:
        """Its places are NumPy arrays, to be compiled in."""
        layers = [
            ResidentLayer(spec, self._params(layer), self.experts(self._stages.experts[layer]))
            for layer, spec in enumerate(self._specs)
        ]
        return WholeModel(layers, dict(self.trunk[None]), [self._rows(block)[0] for block in self._stages.output])

    def dense_to_lease(self, layer: int) -> dict[str, Matrix]:
        return self.dense(layer, _own_index)

    def late_to_lease(self, layer: int) -> dict[str, Matrix]:
        return self.late(layer, _own_index)

    def experts_to_lease(self, layer: int, on_host: bool = False) -> list[Experts]:
        return self._grouped(self._stages.experts[layer], _own_index, on_host)

    def rows_to_lease(self, block: int) -> Rows:
        return self._rows(block, _own_index)[0]

    def rows(self, block: int) -> Rows:
        """A block of the embedding or of the output matrix."""
        return self._resident_rows.get(block) or self._rows(block)[0]

    def experts(self, blocks: Sequence[int], on_host: bool = False) -> list[Experts]:
        """Some experts of one layer, grouped by their slab and by how they are packed. Usually all are alike."""
        return self._grouped(blocks, (self._host if on_host else self._pool).slots.__getitem__, on_host)

    def _grouped(self, blocks: Sequence[int], slot_of: SlotOf, on_host: bool) -> list[Experts]:
        pool = self._host if on_host else self._pool
        groups: dict[tuple[int, int], Experts] = {}
        for index in blocks:
            block, slab = self._blocks[index], pool.slab(index)
            key = id(block.parts), id(slab)  # Blocks that are packed alike share one tuple of parts.
            if (group := groups.get(key)) is None:
                places: Any = np.empty((self._experts, 4), np.int32)
                places[:] = -1, *(part.offset for part in block.expert_parts)
                packings = tuple(part.packing for part in block.expert_parts)
                group = groups[key] = Experts(slab.array, places, packings, self._biases(block.layer, on_host))
            group.places[block.expert, 0] = slot_of(index)
            if block.in_place:
                group.places[block.expert, 1:] = as_gate_up_down(self._offsets(index))
        return list(groups.values())

    def _biases(self, layer: int | None, on_host: bool) -> tuple[Any, ...]:
        biases = tuple(self.trunk[layer][name] for name in EXPERT_BIASES if name in self.trunk[layer])
        if on_host and layer not in self._host_biases:
            self._host_biases[layer] = tuple(map(np.asarray, biases))
        return self._host_biases[layer] if on_host else biases

    def _params(self, layer: int) -> Params:
        return self.trunk[layer] | self.dense(layer)

    def dense(self, layer: int, slot_of: SlotOf | None = None) -> dict[str, Matrix]:
        return self._matrices(self._stages.dense[layer], slot_of)

    def late(self, layer: int, slot_of: SlotOf | None = None) -> dict[str, Matrix]:
        """Those of the dense matrices that are read after the experts."""
        experts, matrices = self._specs[layer].experts, self._matrices(self._late_blocks[layer], slot_of)
        return {name: matrices[name] for name in experts.late_matrices} if experts else {}

    def _matrices(self, blocks: range, slot_of: SlotOf | None) -> dict[str, Matrix]:
        matrices: dict[str, Matrix] = {}
        for block in blocks:
            for part, rows in zip(self._blocks[block].parts, self._rows(block, slot_of), strict=True):
                matrices[part.name] = (*matrices.get(part.name, ()), rows)
        return matrices

    def _rows(self, block: int, slot_of: SlotOf | None = None) -> list[Rows]:
        slab, slot = self._pool.slab(block).array, slot_of(block) if slot_of else self._pool.slots[block]
        parts = zip(self._blocks[block].parts, self._offsets(block), strict=True)
        return [Rows(slab, _place(slot, offset), part.packing) for part, offset in parts]

    def _operand(self, array: NDArray[np.float32]) -> jax.Array | Matrix:
        """A trunk matrix, such as a router, becomes a slab of its own with one slot."""
        if array.ndim == 1:
            return self._put(array)
        panels: Any = to_panels(array.view(np.uint8), ENCODINGS["f32"])[None]
        return (Rows(self._put(panels), self._first_place, Packing("f32", "panels", *array.shape)),)

    def _put(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x, self._device), tree)


def _own_index(block: int) -> int:
    return block


def _place(slot: int, offset: int) -> Any:
    return np.array([slot, offset], np.int32)
