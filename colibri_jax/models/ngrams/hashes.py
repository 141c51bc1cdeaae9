"""The hash of n-grams that these layers share, and the prime sizes of their heads' parts of a table."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from colibri_jax.notation.sizes import round_up

_SIEVE_LENGTH = 1 << 15


def rows_by_head(ids: NDArray[np.uint64], multipliers: Sequence[int], sizes: Sequence[int]) -> NDArray[np.int64]:
    """Each head's row within its own part. The heads for two tokens come first, then as many for three, and so on."""
    hashes = np.bitwise_xor.accumulate(ids * np.array(multipliers, np.uint64), axis=1)[:, 1:]
    by_head = hashes.repeat(len(sizes) // hashes.shape[1], axis=1)
    return (by_head % np.array(sizes, np.uint64)).astype(np.int64)


def primes_from(least: int) -> Iterator[int]:
    """By a sieve, since a header may ask for thousands of large ones."""
    for start in itertools.count(max(least, 2), _SIEVE_LENGTH):
        is_prime = np.ones(_SIEVE_LENGTH, bool)
        for divisor in range(2, math.isqrt(start + _SIEVE_LENGTH) + 1):
            first_multiple = max(divisor * divisor, round_up(start, divisor))
            is_prime[first_multiple - start :: divisor] = False
        yield from (start + np.flatnonzero(is_prime)).tolist()
