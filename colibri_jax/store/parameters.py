"""A store's weights as ordinary arrays."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from colibri_jax.errors import ModelError, SettingsError, StoreError
from colibri_jax.formats import packing
from colibri_jax.models.config import config_json, read_config, stored_config
from colibri_jax.models.pure import Params
from colibri_jax.models.registry import FAMILIES, find_family
from colibri_jax.notation.sizes import format_size
from colibri_jax.settings.fields import expand, folder
from colibri_jax.store.arrays import as_os_error
from colibri_jax.store.extents import aligned_array, aligned_zeros
from colibri_jax.store.files import try_space
from colibri_jax.store.readers.failover import read_block
from colibri_jax.store.readers.registry import open_reader
from colibri_jax.store.readers.table_reader import TableReader
from colibri_jax.store.store import Store
from colibri_jax.store.tables import Table
from colibri_jax.store.trunk import quiet_absl

_dequantize = jax.jit(packing.dequantize, static_argnums=1)


@dataclass(frozen=True)
class Unread:
    """An array that is made when it is asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    make: Callable[[], NDArray[Any]]


def dequantize_block(store: Store, index: int, only: str | None = None) -> dict[str, jax.Array]:
    """The rows that a block holds of each matrix, or of one, in float32."""
    block = store.outline.blocks[index]
    data = aligned_zeros(block.nbytes)
    read_block(store, open_reader("direct", store), index, data)
    parts = (
        (part, at) for part, at in zip(block.parts, store.offsets(index), strict=True) if only in (None, part.name)
    )
    return {part.name: _dequantize(data[at : at + part.packing.nbytes], part.packing) for part, at in parts}


def weight_tree(store: Store, dtype: DTypeLike) -> dict[str, Any]:
    """What `Params.weights` holds, with each leaf `Unread`. The trunk stays float32."""
    if np.dtype(dtype).name not in ("float32", "bfloat16", "float16"):
        raise SettingsError(f"dtype is {np.dtype(dtype).name}; it may be float32, bfloat16 or float16.")
    outline, trunk = store.outline, store.read_trunk()
    tree: dict[str, Any] = {"layers": [{} for _ in range(outline.config.layers)]}

    def add(parent: dict[str, Any], stage: range, stacked: bool = False) -> None:
        for name in dict.fromkeys(part.name for index in stage for part in outline.blocks[index].parts):
            runs = [(i, part.packing) for i in stage for part in outline.blocks[i].parts if part.name == name]
            rows, columns = sum(run.rows for _, run in runs), runs[0][1].columns
            shape = (len(stage), rows // len(stage), columns) if stacked else (rows, columns)
            blocks = [index for index, _ in runs]
            parent[name] = Unread(shape, np.dtype(dtype), partial(_gather, store, blocks, name, shape, dtype))

    for weight in outline.family.weights(outline.config):
        if weight.role == "trunk":
            parent, array = tree if weight.layer is None else tree["layers"][weight.layer], trunk[weight.path]
            parent[weight.name] = Unread(array.shape, array.dtype, array.copy)
    for table in outline.tables:
        shape = table.rows, table.columns
        tree[table.name] = Unread(shape, np.dtype(dtype), partial(_whole_table, store, table, dtype))
    add(tree, outline.stages.embedding)
    add(tree, outline.stages.output)
    for layer, dense, experts in zip(tree["layers"], outline.stages.dense, outline.stages.experts, strict=True):
        add(layer, dense)
        if experts:
            add(layer.setdefault("experts", {}), experts, stacked=True)
    return tree


def tree_bytes(tree: Any) -> int:
    return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def export(store: Store, path: Path, dtype: DTypeLike) -> None:
    """Write the tree as an Orbax checkpoint, holding one array at a time."""
    tree = weight_tree(store, dtype)
    if path.exists():
        raise StoreError(f"{path} exists. Export to a new folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try_space(path.parent, tree_bytes(tree))
        with quiet_absl(), as_os_error(path):
            _save(
                tree,
                path,
                {
                    "model_type": store.outline.family.model_type,
                    "config": config_json(store.outline.family, store.outline.config),
                },
            )
    except OSError as error:
        raise StoreError(f"Cannot write {format_size(tree_bytes(tree))} to {path}: {error.strerror}.") from error


def read_params(path: str | os.PathLike[str]) -> Params:
    """The parameters that `Model.export` wrote."""
    import orbax.checkpoint as ocp

    place = expand(folder(path)).absolute()
    try:
        with quiet_absl(), ocp.PyTreeCheckpointer() as checkpointer:
            about = checkpointer.metadata(place).custom_metadata
            family = FAMILIES.get(about["model_type"]) or find_family(about["model_type"], "safetensors", str(place))
            config = stored_config(family, read_config(family.config_class, about["config"]))
            return Params(jax.device_put(checkpointer.restore(place)), family.model_type, config)
    except (OSError, ValueError, LookupError, TypeError, ModelError) as error:
        raise StoreError(f"{place} is not a whole checkpoint from Model.export ({error!r:.200}).") from error


def _save(tree: Any, path: Path, metadata: dict[str, Any]) -> None:
    import asyncio

    import orbax.checkpoint as ocp

    class OneByOne(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
        async def serialize(self, values: Sequence[Unread], infos: Sequence[Any], args: Any = None) -> list[Any]:
            for value, info, arg in zip(values, infos, args or [ocp.SaveArgs()] * len(values), strict=True):
                for commit in await super().serialize([value.make()], [info], [arg]):
                    await asyncio.to_thread(commit.result)
            return []

        def memory_size(self, values: Sequence[Unread]) -> list[tuple[int, int]]:
            return [(tree_bytes(value), tree_bytes(value)) for value in values]

    registry = ocp.type_handlers.create_type_handler_registry((Unread, OneByOne()))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, type_handler_registry=registry)) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree), custom_metadata=metadata)


def _whole_table(store: Store, table: Table, dtype: DTypeLike) -> NDArray[Any]:
    array, reader = np.empty((table.rows, table.columns), dtype), TableReader(store, table)
    for first in table.first_rows:
        rows = np.arange(first, min(first + table.segment_rows, table.rows))
        values = np.empty((len(rows), table.columns), np.float32)
        reader.read_into(values, rows)
        array[rows] = values
    return array


def _gather(store: Store, blocks: list[int], name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    array = aligned_array(shape, dtype).reshape(-1, shape[-1])
    done = 0
    for index in blocks:
        rows = dequantize_block(store, index, name)[name]
        array[done : (done := done + len(rows))] = rows
    return array.reshape(shape)
