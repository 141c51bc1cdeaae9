"""The memory that a Vulkan device needs besides its slots."""

from collections.abc import Collection
from typing import NamedTuple

from colibri_jax.kernels.vulkan.programs import FLOAT_ENCODINGS, ExpertKind
from colibri_jax.notation.sizes import MIB, round_up

MOST_TOKENS, MOST_ITEMS = 512, 4096  # Of one submission. An item is a token's choice of an expert.
# Also of one submission, since a driver resets a device that is busy for seconds. No device has checked the figure.
MOST_PRODUCTS = 40_000_000_000
MOST_STAGING_BYTES = 8 * MIB
ALLOCATIONS = 4
_RUN, _QUANTIZED_RUN_BYTES = 32, 48
_GROUP_COUNTS_BYTES, _TASK_BYTES = 64, 32  # As in experts.cc.


class Scratch(NamedTuple):
    """The fields after the first two are sizes in bytes."""

    tokens: int
    items: int
    x: int
    biases: int
    prepared_x: int
    hidden: int  # There are two: the gate's and the up's.
    prepared_hidden: int
    outputs: int
    tables: int
    staging: int

    @property
    def nbytes(self) -> int:
        return self.shared_bytes + self.prepared_x + 2 * self.hidden + self.prepared_hidden

    @property
    def shared_bytes(self) -> int:
        """The part that the host writes or reads, which may lie in the host's memory."""
        return self.x + self.biases + self.tables + self.outputs + self.staging


def scratch_for(kinds: Collection[ExpertKind], experts: int, top_k: int, tokens: int, copied_bytes: int) -> Scratch:
    """For steps of up to `tokens`. `copied_bytes` is the largest block that is to be copied, or zero."""
    width, hidden = (max(kind.packings[which].columns for kind in kinds) for which in (0, 2))
    most_items = min(MOST_ITEMS, MOST_PRODUCTS // (3 * width * hidden))
    tokens = max(min(tokens, MOST_TOKENS, most_items // top_k), 1)
    items = tokens * top_k

    def prepared_bytes(which: int, columns: int) -> int:
        takes_floats = any(kind.packings[which].encoding in FLOAT_ENCODINGS for kind in kinds)
        return round_up(columns, _RUN) // _RUN * (4 * _RUN if takes_floats else _QUANTIZED_RUN_BYTES)

    biased_experts = min(experts, items) if any(kind.has_biases for kind in kinds) else 0
    return Scratch(
        tokens=tokens,
        items=items,
        x=4 * tokens * width,
        biases=4 * biased_experts * (2 * hidden + width),
        prepared_x=tokens * prepared_bytes(0, width),
        hidden=4 * items * hidden,
        prepared_hidden=items * prepared_bytes(2, hidden),
        outputs=4 * items * width,
        tables=_GROUP_COUNTS_BYTES + items * (_TASK_BYTES + 4),
        staging=min(copied_bytes, MOST_STAGING_BYTES),
    )
