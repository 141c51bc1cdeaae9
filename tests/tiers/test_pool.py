"""The C++ slot table, against one in plain Python that sorts all blocks for every eviction."""

import math
import sys
from collections import Counter

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_jax.tiers.native.library import EventKind
from colibri_jax.tiers.pool import Pool

SIZES = 4096, 8192, 12288
SAME_SIZE_VICTIM_DIVISOR = 2
MOST_BLOCKS = 48


class PlainPool:
    def __init__(self, sizes):
        self.sizes, self.worth, self.limit = sizes, [0.0] * len(sizes), 0
        self.pins, self.spare, self.evicted = {}, Counter(), []

    @property
    def committed(self):
        return sum(self.sizes[block] for block in self.pins) + sum(self.spare.elements())

    def victims(self, most_worth=math.inf):
        """Of equal worth, the slab that came first gives way, and then the lower block."""
        free = [block for block, pins in self.pins.items() if not pins and self.worth[block] <= most_worth]
        return sorted(free, key=lambda block: (self.worth[block], self.sizes.index(self.sizes[block]), block))

    def evict(self, block):
        del self.pins[block]
        self.spare[self.sizes[block]] += 1
        self.evicted.append(block)

    def make_some_room(self, most_worth=math.inf):
        if size := next((size for size in self.sizes if self.spare[size]), None):
            self.spare[size] -= 1
        elif victims := self.victims(most_worth):
            self.evict(victims[0])
        else:
            return False
        return True

    def set_limit(self, nbytes):
        self.limit = nbytes
        while self.committed > nbytes and self.make_some_room():
            pass

    def cheap_victim(self, size, most_worth):
        victim = next((block for block in self.victims(most_worth) if self.sizes[block] == size), None)
        if victim is None:
            return None
        passed_over = self.spare.total() + sum(self.worth[block] < self.worth[victim] for block in self.victims())
        return victim if passed_over <= len(self.victims()) // SAME_SIZE_VICTIM_DIVISOR else None

    def claim(self, block, most_worth):
        size, pinned = self.sizes[block], sum(self.sizes[each] for each, pins in self.pins.items() if pins)
        if block in self.pins or pinned + size > self.limit:
            return False
        self.set_limit(self.limit)
        while not self.spare[size] and self.committed + size > self.limit:
            if (victim := self.cheap_victim(size, most_worth)) is not None:
                self.evict(victim)
            elif not self.make_some_room(most_worth):
                return False
        self.spare[size] = max(self.spare[size] - 1, 0)
        self.pins[block] = 1
        return True


worths = st.sampled_from([-np.inf, -1.0, 0.0, 2.0, np.inf, np.nan]) | st.floats(-9, 9)
actions = st.sampled_from(["use"] * 8 + ["rank"] * 3 + ["hold", "offer", "unpin", "unpin", "limit"])


@settings(max_examples=200)
@given(
    sizes=st.lists(st.sampled_from(SIZES), min_size=1, max_size=MOST_BLOCKS),
    slots=st.integers(1, MOST_BLOCKS // 2),
    steps=st.lists(st.tuples(actions, st.integers(0, 999), worths), min_size=60, max_size=150),
)
def test_the_table_keeps_and_evicts_what_the_plain_one_does(sizes, slots, steps):
    pool, plain = Pool(sizes, jax.devices("cpu")[0]), PlainPool(sizes)
    pool.set_accounts(is_counting=True, is_tracing=True)
    for each in pool, plain:
        each.set_limit(slots * max(sizes))
    for action, number, stated_worth in steps:
        block, worth = number % len(sizes), float(np.fmin(stated_worth, sys.float_info.max))
        if action == "rank":
            pool.set_worth(block, np.array([stated_worth]))
            plain.worth[block] = worth
        elif action == "limit":
            for each in pool, plain:
                each.set_limit((1 + number % slots) * max(sizes))
        elif action != "unpin":
            most_worth = worth if action == "offer" else math.inf
            assert pool.pin_if_whole(block) == (block in plain.pins)
            if block in plain.pins:
                plain.pins[block] += 1
            else:
                assert pool.claim(block, most_worth) == plain.claim(block, most_worth)
        if action in ("use", "offer", "unpin") and plain.pins.get(block):
            pool.unpin([block])
            plain.pins[block] -= 1
        assert (set(pool.slots), pool.committed_bytes) == (set(plain.pins), plain.committed)
        assert len({pool.memory(each).ctypes.data for each in pool.slots}) == len(plain.pins)
    assert [event[:2] for event in pool.take_events()] == [(EventKind.EVICT, block) for block in plain.evicted]


def test_a_victim_of_the_wanted_size_is_preferred_only_if_it_is_in_the_less_worthy_half():
    def victim(small_rank):
        sizes = [8192] * 16 + [4096, 4096]
        pool = Pool(sizes, jax.devices("cpu")[0])
        pool.set_limit(sum(sizes[:-1]))
        pool.set_worth(0, np.array([*range(16), small_rank - 0.5]))
        for block in range(18):
            assert pool.claim(block)
            pool.unpin([block])
        return set(range(18)) - set(pool.slots)

    assert (victim(8), victim(9)) == ({16}, {0})
