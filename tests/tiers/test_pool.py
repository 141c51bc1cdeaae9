"""Which block an eviction takes, against sorting them all."""

from functools import partial

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.pool import SAME_SIZE_VICTIM_DIVISOR, Pool
from colibri_jax.tiers.slab import Slab

SMALL, LARGE = 4096, 8192

blocks = st.tuples(st.sampled_from([SMALL, LARGE]), st.sampled_from([-np.inf, -1, 0, 2, np.inf]), st.booleans())


@given(st.lists(blocks, min_size=1, max_size=40))
def test_the_least_worthy_block_goes_unless_one_near_it_has_the_wanted_size(cached):
    sizes, worth, pinned = map(list, zip(*cached, strict=True))
    limit, evicted = sum(sizes), []
    pool = Pool(
        partial(Slab, cpu=jax.devices("cpu")[0]),
        [*sizes, SMALL],
        Ledger(limit),
        limit,
        lambda: np.array([*worth, 0.0]),
        evicted.append,
    )
    for block, is_pinned in enumerate(pinned):
        assert pool.claim(block)
        if not is_pinned:
            pool.unpin(block)
    free = sorted((block for block in range(len(sizes)) if not pinned[block]), key=worth.__getitem__)
    near = [block for block in free[: len(free) // SAME_SIZE_VICTIM_DIVISOR + 1] if sizes[block] == SMALL]
    assert pool.claim(len(sizes)) == bool(free)
    assert evicted == (near or free)[:1]
