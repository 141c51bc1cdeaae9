from itertools import pairwise
from pathlib import Path
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.weights import Weight
from colibri_jax.store.blocks import SPLIT_BYTES, cut_blocks
from colibri_jax.store.extents import Extent, lay_out

OWNERS = [("output", None, None), ("dense", 0, None), ("dense", 1, None), ("expert", 0, 0), ("expert", 0, 1)]
MATRICES = st.tuples(st.sampled_from(OWNERS), st.integers(1, 200), st.integers(1, 3), st.sampled_from(list(ENCODINGS)))


@given(st.lists(MATRICES, min_size=1, max_size=8), st.integers(1, 200_000))
def test_blocks_hold_every_row_once_in_aligned_parts_under_the_limit(drawn, limit_bytes):
    matrices = [
        (Weight(f"w{number}", (rows, groups * ENCODINGS[encoding].group_weights), role, {}, layer, expert), encoding)
        for number, ((role, layer, expert), rows, groups, encoding) in enumerate(drawn)
    ]
    with mock.patch.dict(SPLIT_BYTES, dense=limit_bytes, output=limit_bytes):
        blocks = cut_blocks(matrices)

    for weight, encoding in matrices:
        held = [(block, part) for block in blocks for part in block.parts if part.name == weight.name]
        rows = [part.first_row + row for _, part in held for row in range(part.packing.rows)]
        assert rows == list(range(weight.shape[0]))
        assert {(b.role, b.layer, b.expert, p.packing.encoding, p.first_row % 16) for b, p in held} == {
            (weight.role, weight.layer, weight.expert, encoding, 0)
        }
    for index, block in enumerate(blocks):
        edges = [edge for part in block.parts for edge in (part.offset, part.offset + part.packing.nbytes)]
        assert (block.index, block.nbytes % 4096) == (index, 0)
        assert all(a <= b for a, b in pairwise([*edges, block.nbytes]))
        assert all(part.offset % 64 == 0 for part in block.parts)
        one_panel = len(block.parts) == 1 and block.parts[0].packing.rows <= 16
        assert edges[-1] <= limit_bytes or one_panel or block.role == "expert"
    experts = [block.expert for block in blocks if block.role == "expert"]
    assert len(experts) == len(set(experts))


def test_extents_are_rounded_outward_in_a_slot():
    extents = [Extent(Path("f"), 0, 4096), Extent(Path("f"), 8191, 2), Extent(Path("g"), 100, 10)]
    assert lay_out(extents) == (4096 + 8192 + 4096, (0, 4096 + 4095, 12288 + 100))
