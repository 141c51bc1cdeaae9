"""Cut a model's matrices into blocks. The cut depends on the model alone, never on a budget."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from colibri_jax.formats.packing import PANEL_ROWS, Packing
from colibri_jax.models.weights import Role, Weight
from colibri_jax.notation.sizes import MIB, round_up

ALIGNMENT = 4096  # What direct reads ask of offsets, lengths and addresses.
PART_ALIGNMENT = 64

# The size past which a block is split by output rows. An embedding's blocks are small because a token needs one
# row of one of them. An expert is never split: a token needs all of it at once.
SPLIT_BYTES: dict[Role, int] = {"dense": 96 * MIB, "output": 16 * MIB, "embedding": 1 * MIB}

T = TypeVar("T")
_Matrix = tuple[str, tuple[int, ...], str]  # Its name, shape and encoding.


@dataclass(frozen=True)
class Part:
    """The rows from `first_row` on of the weight called `name`, `offset` bytes into a block."""

    name: str
    first_row: int
    offset: int
    packing: Packing


@dataclass(frozen=True, slots=True)
class Block:
    """The unit of placement and of reading. `index` is its place in the model's list of blocks."""

    index: int
    role: Role
    layer: int | None
    expert: int | None
    nbytes: int  # A multiple of ALIGNMENT.
    parts: tuple[Part, ...]
    in_place: bool = False  # Whether it lies in a GGUF. Only `Store.offsets` then knows where its parts land.

    @property
    def weights(self) -> int:
        return sum(part.packing.rows * part.packing.columns for part in self.parts)

    @property
    def expert_parts(self) -> tuple[Part, ...]:
        """An expert's gate, up and down, as the kernels take them."""
        return as_gate_up_down(self.parts)

    @property
    def label(self) -> str:
        if self.expert is not None:
            return f"block {self.index} (layer {self.layer}, expert {self.expert})"
        if self.layer is not None:
            return f"block {self.index} (layer {self.layer}, dense)"
        matrix = self.parts[0].name if self.role == "table" else self.role
        return f"block {self.index} ({matrix} rows from {self.parts[0].first_row})"


def as_gate_up_down(of_parts: Sequence[T]) -> tuple[T, ...]:
    """From something for each of an expert's parts. One without a gate has its up matrix in both places."""
    return of_parts[0], *of_parts[-2:]


def cut_blocks(matrices: Iterable[tuple[Weight, str]]) -> tuple[Block, ...]:
    """The blocks for these weights and their encodings, in the order given.

    An owner is a role, a layer and an expert. Owners whose matrices are alike share one tuple of `parts`.
    """
    owners: dict[tuple[Role, int | None, int | None], list[_Matrix]] = defaultdict(list)
    for weight, encoding in matrices:
        owners[weight.role, weight.layer, weight.expert].append((weight.name, weight.shape, encoding))
    blocks: list[Block] = []

    @functools.cache
    def cut(owned: tuple[_Matrix, ...], role: Role) -> list[tuple[int, tuple[Part, ...]]]:
        return [(_nbytes(parts), parts) for parts in _fill(owned, SPLIT_BYTES.get(role))]

    for (role, layer, expert), owned in owners.items():
        for nbytes, parts in cut(tuple(owned), role):
            blocks.append(Block(len(blocks), role, layer, expert, nbytes, parts))
    return tuple(blocks)


def _fill(matrices: Sequence[_Matrix], limit_bytes: int | None) -> Iterator[tuple[Part, ...]]:
    """Fill one block after another with whole panels, up to the limit."""
    parts: list[Part] = []
    for name, (rows, columns), encoding in matrices:
        panel_bytes = Packing(encoding, "panels", PANEL_ROWS, columns).nbytes
        done = 0
        while done < rows:
            room = rows if limit_bytes is None else (limit_bytes - _end(parts)) // panel_bytes * PANEL_ROWS
            if room <= 0 and parts:
                yield tuple(parts)
                parts = []
                continue
            taken = min(rows - done, max(room, PANEL_ROWS))
            parts.append(Part(name, done, _end(parts), Packing(encoding, "panels", taken, columns)))
            done += taken
    yield tuple(parts)


def _end(parts: Sequence[Part]) -> int:
    return round_up(parts[-1].offset + parts[-1].packing.nbytes, PART_ALIGNMENT) if parts else 0


def _nbytes(parts: Sequence[Part]) -> int:
    return round_up(_end(parts), ALIGNMENT)
