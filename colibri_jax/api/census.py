"""Where a running model's blocks are, and what has moved."""

import dataclasses
from typing import Any

import jax
import numpy as np

from colibri_jax.api.spaces import memory_of
from colibri_jax.engine.engine import Engine
from colibri_jax.errors import ColibriError
from colibri_jax.notation.tables import Table
from colibri_jax.plan.figures import layout_of


def placement_map(engine: Engine) -> Table:
    tiers, placement = engine.tiers, layout_of(engine.plan).placement
    with tiers.lock:
        cold = set(tiers.missing(range(len(tiers.sizes))))
        on_device = set(tiers.device_pool.slots if tiers.device_pool else ())
        hot = {*placement.host_hot, *placement.device_hot} if engine.tiering.residence.is_loaded else set()
    records = [
        {
            "block": block.index,
            "role": block.role,
            "layer": block.layer,
            "expert": block.expert,
            "bytes": block.nbytes,
            "tier": "disk" if block.index in cold else "device" if block.index in on_device else "host",
            "hot": block.index in hot,
        }
        for block in engine.store.outline.blocks
        if tiers.sizes[block.index]
    ]
    return Table(f"The blocks of {engine.plan.model}", records)


def counters(engine: Engine) -> dict[str, Any]:
    tiers = engine.tiers
    return {
        **dataclasses.asdict(tiers.traffic),
        "read_bytes": tiers.read_bytes,
        "reads": tiers.host.totals.read_count,
        "weights_bytes": engine.weights_bytes(),
        "kv_bytes": engine.cache.committed_bytes,
    }


def resident_copy(engine: Engine, index: int) -> jax.Array:
    """A slot may be filled again at any time, so no user gets the slab itself."""
    tiers = engine.tiers
    with tiers.lock:
        tiers.rest()
        if not tiers.sizes[index] or (index not in tiers.device.slots and tiers.host.is_missing([index])[0]):
            where = (
                "on the Vulkan device alone"
                if tiers.sizes[index] and not tiers.missing([index])
                else "not in memory here"
            )
            raise ColibriError(f"{engine.store.outline.blocks[index].label} is {where}. `dequantize` reads any block.")
        pool = tiers.device if index in tiers.device.slots else tiers.host
        kind = "device" if pool is tiers.device else "pinned_host"
        return jax.device_put(np.array(pool.memory(index)), memory_of(engine.device, kind))
