"""Blocks that stay in the GGUF they came in, where each of their parts is one extent."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from colibri_jax.errors import ModelError, StoreError
from colibri_jax.notation.sizes import round_up
from colibri_jax.store.blocks import ALIGNMENT, Block, Part
from colibri_jax.store.extents import Extent, FileState, file_state, lay_out
from colibri_jax.store.files import joint_checksum
from colibri_jax.store.importing.conversion import Conversion
from colibri_jax.store.sources.source import has_stamp


@dataclass(frozen=True)
class Places:
    """Where the blocks that are in place lie."""

    files: Sequence[str]  # Absolute, or from the store's folder.
    # For each block, the index of a file and an offset in it for one part after another. Empty if the store has it.
    starts: Sequence[Sequence[int]]


def leave_in_place(conversion: Conversion) -> Conversion:
    """The same blocks in GGUF's layout. One that has a weight to be put together or converted goes into the store."""
    # A slot's size and its parts, by the identity of the original parts: blocks that shared those share these.
    shared: dict[int, tuple[int, tuple[Part, ...]]] = {}

    def lies_as_needed(layer: int | None, expert: int | None, name: str, encoding: str) -> bool:
        found = conversion.matrices[layer, expert, name]
        return found.is_in_one_piece and found.tensor.encoding == encoding

    def leave(block: Block) -> Block:
        if not all(lies_as_needed(block.layer, block.expert, part.name, part.packing.encoding) for part in block.parts):
            return block
        if id(block.parts) not in shared:
            parts = tuple(replace(part, offset=0, packing=replace(part.packing, layout="rows")) for part in block.parts)
            shared[id(block.parts)] = slot_bytes(parts), parts
        return Block(block.index, block.role, block.layer, block.expert, *shared[id(block.parts)], in_place=True)

    outline = conversion.outline
    tables = tuple(
        replace(table, in_place=lies_as_needed(None, None, table.name, table.encoding)) for table in outline.tables
    )
    return replace(conversion, outline=replace(outline, blocks=tuple(map(leave, outline.blocks)), tables=tables))


def slot_bytes(parts: Sequence[Part]) -> int:
    """Room for the parts wherever in a page each one starts, so that blocks alike share a slab and its functions."""
    return sum(round_up(ALIGNMENT - 1 + part.packing.nbytes, ALIGNMENT) for part in parts)


def find_places(conversion: Conversion) -> Places | None:
    files: dict[Path, int] = {}
    starts: list[list[int]] = []
    for block in conversion.outline.stored_blocks:
        starts.append([])
        if not block.in_place:
            continue
        for part in block.parts:
            found = conversion.matrices[block.layer, block.expert, part.name]
            offset = found.tensor.offset + (found.first_row + part.first_row) * found.tensor.row_bytes
            file_index = files.setdefault(found.tensor.path, len(files))
            starts[-1] += [file_index, offset]
    return Places(list(map(str, files)), starts) if files else None


def checksum_in_slot(extents: Sequence[Extent], slot: memoryview) -> str:
    """The checksum of the parts alone: around them, a slot has bytes of their neighbours and of earlier blocks."""
    starts = lay_out(extents).data_offsets
    return joint_checksum(slot[start : start + extent.length] for extent, start in zip(extents, starts, strict=True))


class Original:
    """The files that a store's blocks lie in. `stamps` are those that the files had when the store was made."""

    def __init__(self, store: Path, places: Places, stamps: Mapping[str, str]) -> None:
        self.paths = [store / file for file in places.files]
        self._store, self._starts, self._stamps = store, places.starts, stamps

    @property
    def cure(self) -> str:
        return (
            f"restore the file, or run `colibri models --remove {shlex.quote(self._store.name)}` and pass the GGUF "
            "with --in-place again."
        )

    def extents(self, block: Block) -> tuple[Extent, ...]:
        starts, states = self._starts[block.index], self._states
        places = zip(starts[::2], starts[1::2], block.parts, strict=True)
        return tuple(Extent(self.paths[file], at, part.packing.nbytes, states[file]) for file, at, part in places)

    def require(self) -> None:
        """Raise a StoreError if a file is gone or was replaced. From now on, a read fails if its file has changed."""
        self._states  # noqa: B018

    @cached_property
    def _states(self) -> list[FileState]:
        return list(map(self._examine, self.paths))

    def _examine(self, path: Path) -> FileState:
        """The modification time may differ, as after a copy: each block's checksum is verified anyway."""
        try:
            if path.is_file():
                state = file_state(path.stat())
                if has_stamp(path, self._stamps.get(path.name, "")):
                    return state
            problem = "has changed" if path.exists() else "is missing"
        except (OSError, ModelError):
            problem = "cannot be read"
        raise StoreError(f"{self._store} runs {path} in place, and that file {problem}. To go on, {self.cure}")
