"""Put a model's weights into the memory space that a user names."""

from typing import Literal, get_args

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.packed_expert import Arithmetic, PackedExpert
from colibri_jax.api.selections import indices
from colibri_jax.engine.engine import Engine
from colibri_jax.errors import MachineError, ModelError, SettingsError
from colibri_jax.models.family import EXPERT_BIASES
from colibri_jax.store.blocks import as_gate_up_down
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.readers.failover import read_block
from colibri_jax.store.readers.registry import open_reader
from colibri_jax.store.store import Store
from colibri_jax.store.stored_block import StoredBlock

Space = Literal["device", "pinned_host", "tensorstore"]


def memory_of(device: jax.Device, kind: str) -> jax.sharding.Sharding:
    """The sharding that puts an array into one of JAX's memory kinds."""
    kinds = [memory.kind for memory in device.addressable_memories()]
    if kind not in kinds:
        raise MachineError(f"JAX has no {kind} memory for {device}, only {', '.join(kinds)}.")
    return jax.sharding.make_single_device_sharding(device, memory_kind=kind)


def hold_expert(engine: Engine, layer: int, index: int, space: Space) -> PackedExpert:
    """It comes from the store and not from the tiers, so the engine's cache and counters do not change."""
    if space not in get_args(Space):
        raise SettingsError(f"space is {space!r:.80}; it may be {', '.join(get_args(Space))}.")
    store, outline = engine.store, engine.store.outline
    (layer,) = indices([layer], outline.config.layers, "layer")
    if not (spec := outline.layers[layer].experts):
        raise ModelError(f"Layer {layer} of {engine.plan.model} is dense: it has no router and no experts.")
    (index,) = indices([index], outline.config.experts, "expert")
    block = outline.blocks[outline.stages.experts[layer][index]]

    arithmetic = Arithmetic(engine.backend.ops, tuple(part.packing for part in block.expert_parts), spec.activation)
    places = np.array([[0, *as_gate_up_down(store.offsets(block.index))]], np.int32)
    biases = _biases(store, layer, index)
    if space == "tensorstore":
        # These few values are on the model's device, which makes a function that takes them run there.
        places, biases = jax.device_put((places, biases), memory_of(engine.device, "device"))
        return PackedExpert(StoredBlock(store, block.index), places, biases, arithmetic)

    sharding, data = memory_of(engine.device, space), aligned_zeros(block.nbytes)
    read_block(store, open_reader("direct", store), block.index, data)
    packed, places, biases = jax.device_put((data, places, biases), sharding)
    return PackedExpert(packed, places, biases, arithmetic)


def _biases(store: Store, layer: int, index: int) -> tuple[NDArray[np.float32], ...]:
    """The trunk has each matrix's biases for one expert after another, if the model has any."""
    paths = [path for name in EXPERT_BIASES if (path := f"layers.{layer}.{name}") in store.outline.trunk]
    if not paths:
        return ()
    trunk = store.read_trunk()
    return tuple(trunk[path].reshape(store.outline.config.experts, -1)[index].copy() for path in paths)
