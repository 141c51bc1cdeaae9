"""The launches of products with packed matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from colibri_jax.formats.packing import PANEL_ROWS, Packing
from colibri_jax.kernels.cuda.launches import THREADS, TILE, Buffer, Call, Launch, blocks
from colibri_jax.kernels.cuda.modules import Modules, is_float
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Biases, Experts, Matrix

FEW_TOKENS = 16  # Up to so many, each token takes a panel by itself. More share a tile of weights.
RUN, RUN_BYTES = 32, 48  # The columns that share a scale, and what they take as a product's input.
_PANEL_THREADS = 128
_TOKENS_AT_ONCE = 4  # Of the few. Most of a bucket is padding, whose blocks would only be started and ended.
_PACKED_COLUMNS = 4 * THREADS  # By one block at a time.


class _Choices(NamedTuple):
    chosen: Buffer | None
    places: Buffer
    experts: int


class _Product(NamedTuple):
    """As in device/product.h."""

    choices: _Choices
    slab: Buffer
    slot_bytes: int
    which: int
    rows: int
    columns: int
    inputs: Buffer
    out: Buffer
    out_stride: int
    items: int
    real_items: Buffer | None = None
    shares: Buffer | None = None
    order: Buffer | None = None
    biases: Buffer | None = None
    items_per_input: int = 1
    heads: int = 1
    head_rows: int = 1 << 30
    first_row: int = 0


class Inputs:
    """Vectors in the form that each matrix takes. `launches` packs them, once any matrix has asked for runs."""

    def __init__(self, modules: Modules, call: Call, x: Array, heads: int = 1) -> None:
        self._modules, self._call, self.tokens = modules, call, len(x)
        self._count, self._columns = len(x) * heads, x.shape[1] // heads
        self.floats = call.operand(x)
        self._runs: Buffer | None = None
        self.launches: list[Launch] = []

    def for_matrix(self, packing: Packing) -> Buffer:
        if is_float(packing.encoding):
            return self.floats
        if self._runs is None:
            self._runs = _new_runs(self._call, self._count, self._columns)
            grid, arguments = _packing_grid(self.tokens, self._count, self._columns), (self._runs, self._columns)
            self.launches.append(Launch(self._modules.common, "pack", grid, THREADS, (self.floats, *arguments)))
        return self._runs


def linear(
    modules: Modules, x: Array, matrices: Sequence[Matrix], count: Array, heads: int, biases: Biases
) -> list[Array]:
    call, launches, outputs = Call(), [], []
    inputs, real_items, tokens = Inputs(modules, call, x, heads), call.operand(count), len(x)
    for matrix, bias in zip(matrices, map(call.optional, biases), strict=True):
        width, first_row = sum(rows.packing.rows for rows in matrix), 0
        outputs.append(out := call.result((tokens, width)))
        for rows in matrix:
            packing, place = rows.packing, _Choices(None, call.operand(rows.place), 1)
            product = _Product(
                *(place, call.operand(rows.slab), rows.slab.shape[1], 0, packing.rows, packing.columns),
                *(inputs.for_matrix(packing), out.plus(4 * first_row), width, tokens, real_items),
                biases=bias.plus(4 * first_row) if bias else None,
                heads=heads,
                head_rows=width // heads,
                first_row=first_row,
            )
            tiles_keep_to_a_head = heads == 1 or not (product.head_rows % TILE or first_row % TILE)
            shares = blocks(tokens, TILE) if tokens > FEW_TOKENS and tiles_keep_to_a_head else 0
            launches.append(_multiply(modules, packing, product, tokens, shares))
            first_row += packing.rows
    return call.launch([*inputs.launches, *launches], *outputs)


def expert_launches(
    modules: Modules,
    call: Call,
    inputs: Inputs,
    chosen: Buffer,
    top_k: int,
    experts: Experts,
    places: Buffer,
    activation: Formula,
    outputs: Buffer,
) -> list[Launch]:
    """Those that follow `inputs.launches`. `places` stands for `experts.places`."""
    (gate, up, down), tokens = experts.packings, inputs.tokens
    items, hidden, choices = tokens * top_k, gate.rows, _Choices(chosen, places, len(experts.places))
    slab, both = call.operand(experts.slab), call.result((items, 2 * hidden))
    gate_biases, up_biases, down_biases = map(call.optional, experts.biases or [None] * 3)
    launches, shares, order, most_shares = [], None, None, 0
    if tokens > FEW_TOKENS:
        most_shares = items // TILE + min(choices.experts, items)
        shares, order = call.result((most_shares, 3), np.int32), call.result((items,), np.int32)
        arguments = choices, items, order, shares, most_shares
        launches.append(Launch(modules.common, "sort_choices", (1,), THREADS, arguments))

    def product(which: int, source: Buffer, out: Buffer, out_stride: int) -> _Product:
        shape = experts.packings[which].rows, experts.packings[which].columns
        matrices = choices, slab, experts.slab.shape[1], which, *shape
        return _Product(*matrices, source, out, out_stride, items, shares=shares, order=order)

    for which, packing in enumerate([gate] if gate == up else [gate, up]):
        first = product(which, inputs.for_matrix(packing), both.plus(4 * which * hidden), 2 * hidden)
        first = first._replace(items_per_input=top_k)
        launches.append(
            _multiply(
                modules, packing, first, tokens, most_shares, matrices=activation.operand_count if gate == up else 1
            )
        )

    takes_floats = is_float(down.encoding)
    activated = call.result((items, hidden)) if takes_floats else _new_runs(call, items, hidden)
    targets = (None, activated) if takes_floats else (activated, None)
    activating = choices, both, gate_biases, up_biases, targets, hidden, tuple(activation.words().tolist())
    launches.append(Launch(modules.common, "activate", _packing_grid(tokens, items, hidden), THREADS, activating))

    last = product(2, activated, outputs, down.rows)._replace(biases=down_biases)
    return [*launches, _multiply(modules, down, last, tokens, most_shares)]


def _multiply(
    modules: Modules, packing: Packing, product: _Product, tokens: int, shares: int, matrices: int = 1
) -> Launch:
    """With no `shares`, each item goes by itself."""
    module = modules.products(packing.encoding, packing.layout)
    if shares:
        return Launch(module, "multiply_many", (shares, blocks(packing.rows, TILE), matrices), THREADS, product)
    items_at_once = product.items // tokens * min(tokens, _TOKENS_AT_ONCE)
    grid = items_at_once, blocks(packing.rows, PANEL_ROWS), matrices
    return Launch(module, "multiply_few", grid, _PANEL_THREADS, product)


def _new_runs(call: Call, count: int, columns: int) -> Buffer:
    return call.result((count, columns // RUN * RUN_BYTES), np.uint8)


def _packing_grid(tokens: int, count: int, columns: int) -> tuple[int, int]:
    return count, blocks(columns, _PACKED_COLUMNS) if tokens <= FEW_TOKENS else 1
