"""Have a model's files on disk a few at a time: each comes when a block needs it, and goes after the last that does."""

import dataclasses
import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from colibri_jax.errors import StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.sizes import format_size
from colibri_jax.store.blocks import Block
from colibri_jax.store.files import write_file
from colibri_jax.store.importing.block_writer import BlockWriter
from colibri_jax.store.importing.conversion import Conversion, fill_block
from colibri_jax.store.progress import Progress
from colibri_jax.store.sources.sharded import Sharded
from colibri_jax.store.trunk import Trunk

log = logging.getLogger(__name__)

Item = Block | str  # A trunk array goes by its path.
AT_HAND = -1  # The turn of an item whose files are no shards, and lie on this machine.


@dataclass(frozen=True)
class Shard:
    path: Path  # Where its tensors expect it. A file whose name starts alike is a download that was cut short.
    nbytes: int
    is_cached: bool  # Whether it is on this machine already, so that `fetch` only links to it.
    fetch: Callable[[Callable[[int], None]], None]  # It reports how many bytes it has.


class Shards:
    """A model's shards, in a folder that is named for their revision. Whatever lies beside that folder is deleted."""

    def __init__(self, shards: Sequence[Shard], progress: Progress) -> None:
        self._shards, self._progress, self._folder = shards, progress, shards[0].path.parent

    def pass_through(self, conversion: Conversion, writer: BlockWriter) -> Trunk:
        """Write the missing blocks, and gather the trunk. After a kill, no finished shard is fetched again."""
        shapes = conversion.outline.trunk
        kept = {name: self._folder / "trunk" / name for name in shapes}
        items: list[Item] = [*writer.missing, *(name for name, path in kept.items() if not path.is_file())]
        for batch in self.in_turn(conversion, items, writer.needed_bytes + conversion.outline.trunk_bytes):
            for name in (item for item in batch if isinstance(item, str)):
                kept[name].parent.mkdir(exist_ok=True)
                part_file = self._folder / "array"
                write_file(part_file, conversion.trunk[name].array(shapes[name]).tobytes())
                part_file.replace(kept[name])
            writer.write_some([item for item in batch if isinstance(item, Block)], partial(fill_block, conversion))
        kept_data = {name: read_file(path, 4 * math.prod(shapes[name])) for name, path in kept.items()}
        return {name: np.frombuffer(data, np.float32).reshape(shapes[name]) for name, data in kept_data.items()}

    def in_turn(self, conversion: Conversion, items: Sequence[Item], store_bytes: int) -> Iterator[list[Item]]:
        """Batches of the items, each while its shards are on disk. The disk must have `store_bytes` besides.

        Shard n is fetched in turn n. An item belongs to the turn of the last shard that it needs.
        """
        numbers = {shard.path: number for number, shard in enumerate(self._shards)}
        batches: dict[int, list[Item]] = defaultdict(list)
        last_turns: dict[int, int] = {}  # For each shard that is needed, the turn after which it is deleted.
        for item in items:
            needed = {numbers[path] for path in _files_of(conversion, item) if path in numbers}
            turn = max(needed, default=AT_HAND)
            batches[turn].append(item)
            for number in needed:
                last_turns[number] = max(turn, last_turns.get(number, 0))
        self._clear([self._shards[number] for number in last_turns])
        sizes = {number: 0 if self._shards[number].is_cached else self._shards[number].nbytes for number in last_turns}

        def bytes_on_disk(turn: int) -> int:
            return sum(sizes[number] for number, last in last_turns.items() if number <= turn <= last)

        peak = max(map(bytes_on_disk, last_turns), default=0)
        self._require_space(store_bytes, peak)
        if total := sum(sizes.values()):
            log.info("Downloading %s shard by shard, with at most %s of it on disk.", *map(format_size, (total, peak)))
        done = 0

        def report(count: int) -> None:
            self._progress("download", min(done + count, total), total)

        if AT_HAND in batches:
            yield batches[AT_HAND]
        for turn in sorted(last_turns):
            self._shards[turn].fetch(report)
            done += sizes[turn]
            yield batches[turn]
            for number in (number for number, last in last_turns.items() if last == turn):
                self._shards[number].path.unlink()

    def _clear(self, needed: Sequence[Shard]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for other in set(self._folder.parent.iterdir()) - {self._folder}:
            shutil.rmtree(other, ignore_errors=True)
        for path in self._files():
            if not path.name.startswith(tuple(shard.path.name for shard in needed)):
                path.unlink()

    def _require_space(self, store_bytes: int, peak_bytes: int) -> None:
        free_bytes = describe_disk(self._folder).free_bytes + sum(path.lstat().st_size for path in self._files())
        if free_bytes < store_bytes + peak_bytes:
            raise StoreError(
                f"cold_dir has {format_size(free_bytes)} free; the store needs {format_size(store_bytes)}, and the "
                f"shards that pass through {format_size(peak_bytes)}. Free space or pass --cold-dir."
            )

    def _files(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if not path.is_dir()]


def _files_of(conversion: Conversion, item: Item) -> Iterator[Path]:
    if isinstance(item, str):
        return _paths_in(conversion.trunk[item])
    first = item.parts[0]
    if isinstance(found := conversion.matrices[item.layer, item.expert, first.name], Sharded):
        return _paths_in([shard for shard, _ in found.holding(first.first_row, first.packing.rows)])
    return _paths_in([conversion.matrices[item.layer, item.expert, part.name] for part in item.parts])


def _paths_in(value: object) -> Iterator[Path]:
    """At any depth, since a weight may be made of several tensors."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, tuple | list):
        for element in value:
            yield from _paths_in(element)
    elif not isinstance(value, int | str) and dataclasses.is_dataclass(value):
        yield from _paths_in([getattr(value, field.name) for field in dataclasses.fields(value)])
