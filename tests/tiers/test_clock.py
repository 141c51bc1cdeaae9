"""The time that policies are told."""

import pytest

from colibri_jax.tiers.clock import PassClock


@pytest.mark.parametrize(
    ("positions", "times"),
    [
        ([0.25, 0.5, 0.75, 0.25, 0.75, 0.5], [0.25, 0.5, 0.75, 1.25, 1.75, 2.5]),
        ([0.1, 0.1, 0.1, 0.1], [0.1, 1.1, 2.1, 3.1]),
        ([0.0, 0.5, 0.0], [1.0, 1.5, 2.0]),
    ],
)
def test_a_stage_that_is_not_later_than_the_last_one_begins_a_pass(positions, times):
    assert list(map(PassClock().advance, positions)) == times
