import ctypes
import mmap
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import colibri_jax
from colibri_jax.engine import pool
from colibri_jax.engine.cache import Snapshot, StateCache
from colibri_jax.engine.pool import SPARE_PAGES
from colibri_jax.errors import BudgetError, PromptError
from colibri_jax.machine.memory import anonymous_rss_bytes
from colibri_jax.models.state import State, entry_state, kv_state, latent_state

KV = kv_state(kv_heads=1, head_width=2)
CHUNK = 300

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux takes pages back.")


def copy_row(arrays, source, target):
    return tuple(array.at[target].set(array[source]) for array in arrays)


def make_cache(*states, drawn=None, context=200, lazy=True, copy_row=copy_row):
    drawn = [] if drawn is None else drawn
    return StateCache(
        states,
        3,
        context,
        np.float32,
        jnp.zeros,
        copy_row,
        drawn.append,
        lambda nbytes: drawn.append(-nbytes),
        lazy=lazy,
        lock=threading.RLock(),
        chunk_tokens=CHUNK,
    )


def memory_of(array):
    """Writable, and with no reference to the array, as a kernel has it."""
    values = (ctypes.c_float * array.size).from_address(array.block_until_ready().unsafe_buffer_pointer())
    return np.frombuffer(values, np.float32).reshape(len(array), -1)


@linux_only
@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 600)), max_size=25))
def test_sequences_keep_their_own_pages_and_whatever_memory_is_not_returned_is_paid_for(lengths):
    """A page's parts here are smaller than a page of the system, larger, and no multiple of it."""
    drawn = []
    cache = make_cache(KV, latent_state(3, 50), drawn=drawn, context=600)
    memories = [memory_of(array) for arrays in cache.arrays for array in arrays]
    sequences = [cache.open() for _ in range(3)]
    for index, length in lengths:
        held = sequences[index]
        if length < len(held.tokens):
            cache.rollback(held, length)
        kept = len(held.pages)
        cache.extend(held, [7] * (length - len(held.tokens)))
        pages = [page for each in sequences for page in cache.page_table[each.row, : -(-len(each.tokens) // 64)]]
        assert len(set(pages)) == len(pages)
        for memory in memories:
            memory[held.pages[kept:]] = 1 + index
            assert all((memory[each.pages] == 1 + each.row).all() for each in sequences)
        written_bytes = sum(4 * np.count_nonzero(memory) for memory in memories)
        ends_bytes = len(memories) * 2 * mmap.PAGESIZE  # Past the last page in use, and at the array's own end.
        assert written_bytes - ends_bytes <= sum(drawn) == cache.committed_bytes <= 30 * cache.page_bytes
    for held in sequences:
        cache.close(held)
    assert sum(drawn) <= SPARE_PAGES * cache.page_bytes + len(memories) * 2 * mmap.PAGESIZE


class PlainModel:
    """Steps on a cache as kernels would, with a digest of all the tokens so far as each token's key and state."""

    def __init__(self, window, is_recurrent, lazy):
        state = entry_state(20) + entry_state(20, window=window) + State(recurrent=((1,),) * is_recurrent)
        self.window, self.drawn = window, []
        self.cache = make_cache(state, drawn=self.drawn, context=2500, lazy=lazy, copy_row=self.copy_row)
        self.full, self.windowed, *self.states = map(memory_of, self.cache.arrays[0])

    def copy_row(self, arrays, source, target):
        self.states[0][target] = self.states[0][source]
        return arrays

    def step(self, feeds, fails):
        before, saves = {held: len(held.tokens) for held in feeds}, {}
        for held, tokens in feeds.items():
            saves[held] = self.cache.saves(held, len(tokens)) if self.states else None
            self.cache.extend(held, tokens)
        for held, start in before.items():
            positions, digests = np.arange(start, len(held.tokens)), self.digests(held)
            for memory, table in zip((self.full, self.windowed), self.cache.tables(), strict=True):
                memory[table[held.row, positions // 64], positions % 64] = digests[positions]
            for memory in self.states:
                memory[saves[held][saves[held] >= 0], 0] = digests[positions][saves[held] >= 0]
                memory[held.row] = digests[-1]
        for held, start in before.items():
            self.check(held, start)
        (self.cache.recover if fails else self.cache.commit)(before)

    def check(self, held, first_query):
        """That all is there which the tokens from `first_query` on attend to."""
        digests, firsts = self.digests(held), (0, max(first_query + 1 - self.window, 0))
        for memory, table, first in zip((self.full, self.windowed), self.cache.tables(), firsts, strict=True):
            positions = np.arange(first, len(held.tokens))
            assert (memory[table[held.row, positions // 64], positions % 64] == digests[positions]).all()
        assert all(memory[held.row] == digests[-1] for memory in self.states if held.tokens)

    def digests(self, held):
        return 1 + np.cumsum(held.tokens) % 1_000_003


@pytest.mark.parametrize(
    ("window", "is_recurrent", "lazy"), [(2, False, True), (65, False, False), (130, False, True), (100, True, True)]
)
def test_random_steps_rollbacks_and_closes_leave_every_sequence_what_it_needs(window, is_recurrent, lazy):
    random, model = np.random.default_rng(window), PlainModel(window, is_recurrent, lazy)
    cache, longest = model.cache, 0
    sequences = [cache.open() for _ in range(3)]
    for _ in range(500):
        held, action = sequences[index := random.integers(3)], random.random()
        length = len(held.tokens)
        if action < 0.7:
            held.snapshots_due = {Snapshot(random.integers(4)): length + int(random.integers(1, 100))}
            counts = random.multinomial(random.choice([3, CHUNK]), random.dirichlet([1] * 3))
            fitting = [(each, n) for each, n in zip(sequences, counts, strict=True) if 0 < n <= 2500 - len(each.tokens)]
            before = [len(each.tokens) for each in sequences]
            model.step({each: random.integers(1000, size=n).tolist() for each, n in fitting}, fails := action < 0.04)
            assert not fails or is_recurrent or [len(each.tokens) for each in sequences] == before
            if action > 0.5 and not is_recurrent and held in dict(fitting):  # As after draft tokens.
                accepted = max(len(held.tokens) - 15, length)
                assert cache.rollback(held, accepted) == accepted
        elif action < 0.8 and held.lasting_snapshots:
            assert cache.rollback(held, point := max(held.lasting_snapshots)) == point
        elif action < 0.85:
            wanted = int(random.integers(length + 1))
            least = max((point for point in held.lasting_snapshots if point <= wanted), default=0)
            assert least <= cache.rollback(held, wanted) <= wanted
        elif action < 0.87:
            cache.close(held)
            sequences[index] = cache.open()
        for each in sequences:
            model.check(each, len(each.tokens))
            longest = max(longest, len(each.tokens))
        most_bytes = model.full.nbytes + model.windowed.nbytes + sum(memory.nbytes for memory in model.states)
        assert sum(model.drawn) == cache.committed_bytes <= most_bytes
    assert longest > 2000 and 2 * model.windowed.nbytes < model.full.nbytes


def test_drafts_that_are_rolled_back_across_an_edge_draw_its_page_once():
    cache = make_cache(KV, drawn=(drawn := []))
    cache.extend(held := cache.open(), [7] * 126)
    for _ in range(5):
        cache.extend(held, [7] * 8)
        cache.rollback(held, 127)
    assert drawn == [64 * (2 + 2) * 4] * 3


@pytest.mark.parametrize("lazy", [True, False], ids=["the system refuses", "committed from the start"])
def test_memory_that_stays_is_not_repaid_or_drawn_again(monkeypatch, lazy):
    monkeypatch.setattr(pool, "discard_memory", lambda address, nbytes: not lazy)
    cache = make_cache(KV, drawn=(drawn := []), lazy=lazy)
    cache.extend(held := cache.open(), [7] * 200)
    before = list(drawn)
    cache.rollback(held, 0)
    cache.extend(held, [7] * 200)
    assert drawn == before


def test_a_page_that_the_budget_refuses_is_not_taken():
    def refuse(nbytes):
        raise BudgetError("No room.")

    cache = make_cache(KV)
    cache._full_pool._draw, held = refuse, cache.open()
    for _ in range(2):
        with pytest.raises(BudgetError):
            cache.extend(held, [7])
    assert (held.pages, cache.committed_bytes) == ([], 0)


@linux_only
def test_the_process_shrinks_by_what_is_repaid():
    cache = make_cache(kv_state(8, 64), kv_state(8, 64), drawn=(drawn := []), context=4096)
    cache.extend(held := cache.open(), [7] * 4096)
    for array in (*cache.arrays[0], *cache.arrays[1]):
        memory_of(array)[: len(held.pages)] = 1
        memory_of(array)[len(held.pages) :] = 0  # Unlike the kernels' zeros, these were never lazy.
    cache.rollback(held, 4096 - 3 * 64)  # Which returns the untouched pages too.
    before_bytes, drawn[:] = anonymous_rss_bytes(), []
    cache.rollback(held, 0)
    assert -sum(drawn) == 61 * cache.page_bytes == pytest.approx(before_bytes - anonymous_rss_bytes(), rel=0.05)


@linux_only
@pytest.mark.parametrize("kv_dtype", ["q8", "f32"])
def test_a_long_request_leaves_the_ledger_and_later_answers_as_they_were(moe, kv_dtype):
    options, long_prompt = {"max_tokens": 8, "ignore_eos": True}, [3 + token % 50 for token in range(240)]
    with colibri_jax.load(moe, hot_layers=0, kv_dtype=kv_dtype, context=256) as model:
        cache, accounts = model._engine.cache, model._engine.tiers.ledger.accounts
        answers, pages = [], []
        for prompt in [[1, 2], long_prompt] * 2:
            answers.append(model.generate(prompt, **options).logprobs)
            pages.append(accounts["KV cache"] / cache.page_bytes)
            assert accounts["KV cache"] == cache.committed_bytes
    assert (pages, answers[2:]) == ([1, 4, 1, 4], answers[:2])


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
