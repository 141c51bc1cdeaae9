import threading

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.engine.cache import Snapshot, StateCache
from colibri_jax.errors import PromptError
from colibri_jax.models.state import State, kv_state, latent_state

KV = kv_state(kv_heads=1, head_width=2)


def copy_row(arrays, source, target):
    return tuple(array.at[target].set(array[source]) for array in arrays)


def make_cache(*states, drawn=None):
    return StateCache(
        states,
        3,
        200,
        np.float32,
        jnp.zeros,
        copy_row,
        ([] if drawn is None else drawn).append,
        lazy=True,
        lock=threading.RLock(),
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 200)), max_size=25))
def test_sequences_never_share_a_page_and_only_the_most_pages_held_are_paid_for(lengths):
    drawn, most = [], 0
    cache = make_cache(KV, latent_state(3), drawn=drawn)
    sequences = [cache.open() for _ in range(3)]
    for index, length in lengths:
        held = sequences[index]
        if length < len(held.tokens):
            cache.rollback(held, length)
        cache.extend(held, [7] * (length - len(held.tokens)))
        pages = [page for each in sequences for page in cache.page_table[each.row, : -(-len(each.tokens) // 64)]]
        assert len(set(pages)) == len(pages)
        most = max(most, len(pages))
    assert sum(drawn) == most * 64 * (2 + 2 + 3) * 4


def test_recurrent_state_is_rolled_back_for_one_sequence_alone():
    cache = make_cache(KV, State(recurrent=((2,),)))
    first, second = cache.open(), cache.open()

    def feed(held, token):
        before, (save,) = len(held.tokens), cache.saves(held, 1)
        cache.extend(held, [token])
        cache.arrays[1] = (cache.arrays[1][0].at[held.row].add(token),)
        if save >= 0:
            cache.arrays[1] = copy_row(cache.arrays[1], held.row, save)
        cache.commit({held: before})

    first.snapshots_due[Snapshot.PROMPT] = 1
    for held, token in (first, 1), (first, 2), (first, 3), (second, 5), (second, 6):
        feed(held, token)
    assert (cache.rollback(first, 2), cache.resumable_length(second, 1), cache.resumable_length(second, 2)) == (1, 0, 2)
    assert (first.tokens, cache.arrays[1][0][:3, 0].tolist()) == ([1], [1, 11, 0])


def test_arrays_lost_to_an_interrupt_empty_every_sequence():
    cache = make_cache(KV)
    first, second = cache.open(), cache.open()
    cache.extend(first, [1, 2])
    cache.extend(second, [3])
    cache.arrays[0][0].delete()
    cache.recover({first: 1})
    assert first.tokens == second.tokens == []
    assert not cache.arrays[0][0].is_deleted()


def test_the_context_and_the_batch_size_are_limits():
    cache = make_cache(KV)
    sequences = [cache.open() for _ in range(3)]
    with pytest.raises(PromptError, match="batch_size"):
        cache.open()
    with pytest.raises(PromptError, match=r"201 tokens.*200"):
        cache.extend(sequences[0], [0] * 201)
