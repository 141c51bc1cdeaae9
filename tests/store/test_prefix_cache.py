import errno

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax import RecordError, SettingsError
from colibri_jax.store.records import prefix_cache as module
from colibri_jax.store.records.history import read_history, session_folder, write_history
from colibri_jax.store.records.prefix_cache import PrefixCache
from colibri_jax.text.tokens import shared_length

PAGE_BYTES = 512
FILE_BYTES = 4096 + PAGE_BYTES + 16

# Runs of one token make sequences that share long beginnings.
sequences = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 30, 63, 64])), min_size=1, max_size=5).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


def page(tokens, index):
    """Like keys and values, it depends on all the tokens before."""
    return bytes(tokens[: 64 * (index + 1)]).ljust(PAGE_BYTES, b"\xff")


def put(prefix_cache, tokens):
    prefix_cache.put(tokens, lambda index: [memoryview(page(tokens, index))])


def found(prefix_cache, tokens):
    length = 0
    for key, shared, _ in prefix_cache.find(tokens):
        length += shared
        assert bytes(prefix_cache.read(key))[:length] == bytes(tokens[:length])
    return length


@given(st.lists(sequences, min_size=1, max_size=5), sequences, st.sampled_from([0, 1, 3, 100]))
def test_the_longest_prefix_is_found_within_the_limit_and_after_a_restart(tmp_path_factory, stored, asked, pages):
    folder = tmp_path_factory.mktemp("shelf")
    prefix_cache = PrefixCache(folder, "model", PAGE_BYTES, pages * FILE_BYTES)
    for tokens in stored:
        put(prefix_cache, tokens)
        assert sum(path.stat().st_size for path in folder.glob("*.kv*")) == prefix_cache.nbytes <= pages * FILE_BYTES
        assert found(prefix_cache, tokens) == min(len(tokens), 64 * pages)
    before = found(prefix_cache, asked)
    prefix_cache.close()
    prefix_cache = PrefixCache(folder, "model", PAGE_BYTES, pages * FILE_BYTES)
    assert found(prefix_cache, asked) == before
    assert pages < 100 or before == max(shared_length(tokens, asked) for tokens in stored)
    prefix_cache.close()


def test_what_was_used_longest_ago_goes_first(tmp_path):
    prefix_cache = PrefixCache(tmp_path, "model", PAGE_BYTES, 2 * FILE_BYTES)
    put(prefix_cache, [1])
    put(prefix_cache, [2])
    prefix_cache.find([1])
    put(prefix_cache, [3])
    assert [found(prefix_cache, [token]) for token in (1, 2, 3)] == [1, 0, 1]


def test_a_full_disk_gets_one_warning_and_leaves_no_part(tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    prefix_cache = PrefixCache(tmp_path, "model", PAGE_BYTES, 1 << 20)
    monkeypatch.setattr(module, "forget", full)
    put(prefix_cache, [1])
    put(prefix_cache, [2])
    assert (caplog.text.count("No space"), prefix_cache.find([1]), list(tmp_path.glob("*.kv*"))) == (1, [], [])


def test_a_temporary_shelf_goes_when_closed_or_when_its_process_has_died(tmp_path):
    live, dead = (PrefixCache.temporary(tmp_path, "model", PAGE_BYTES, 1 << 20) for _ in range(2))
    dead._lock.release()
    PrefixCache.temporary(tmp_path, "model", PAGE_BYTES, 1 << 20).close()
    assert list(tmp_path.iterdir()) == [live.folder]


@given(st.lists(st.tuples(sequences, st.booleans()), min_size=1, max_size=5), st.sampled_from([2, 4, 100]))
def test_states_and_pages_without_windows_stay_within_the_limit_and_come_back(tmp_path_factory, stored, files):
    sizes = PAGE_BYTES, files * FILE_BYTES, PAGE_BYTES // 4, PAGE_BYTES
    prefix_cache = PrefixCache(folder := tmp_path_factory.mktemp("states"), "model", *sizes)

    def state(tokens):
        return bytes(tokens).ljust(PAGE_BYTES, b"\xee")

    def states(tokens):
        keys = prefix_cache.find_states(tokens, prefix_cache.find(tokens))
        assert all(prefix_cache.read(key) == state(tokens[:length]) for length, key in keys.items())
        return set(keys)

    for tokens, is_whole in stored:
        contents = [memoryview(bytes(PAGE_BYTES if is_whole else PAGE_BYTES * 3 // 4))]
        prefix_cache.put(tokens, lambda _, c=contents: c, is_whole=lambda _, whole=is_whole: whole)
        lengths = {len(tokens), (len(tokens) + 1) // 2}
        prefix_cache.put_states(tokens, lengths, lambda length, t=tokens: [memoryview(state(t[:length]))])
        assert sum(path.stat().st_size for path in folder.glob("*.kv*")) == prefix_cache.nbytes <= files * FILE_BYTES
        if len(tokens) <= 64 * (files - 1):
            assert len(tokens) in states(tokens)
        if files == 100:
            assert lengths <= states(tokens)
            assert all(each.is_whole for each in prefix_cache.find(tokens)) or not is_whole
    before = [states(tokens) for tokens, _ in stored]
    prefix_cache.close()
    prefix_cache = PrefixCache(folder, "model", *sizes)
    assert [states(tokens) for tokens, _ in stored] == before
    prefix_cache.close()


def test_files_of_a_later_version_are_refused_and_kept(tmp_path):
    for name in "chat.json", "0" * 32 + ".kv":
        (tmp_path / name).write_text('{"version": 3, "kind": "new"}')
    for read in lambda: read_history(tmp_path), lambda: PrefixCache(tmp_path, "model", PAGE_BYTES, 1 << 20):
        with pytest.raises(RecordError, match=r"version 3\. Upgrade"):
            read()
    assert len(list(tmp_path.glob("[c0]*"))) == 2


def test_a_history_reads_back_and_a_damaged_one_is_set_aside(tmp_path, caplog):
    write_history(tmp_path, messages := [{"role": "user", "content": "héllo\n"}])
    (path := tmp_path / "chat.json").write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_history(tmp_path) == messages
    path.write_bytes(cut := path.read_bytes()[:-9])
    assert read_history(tmp_path) == []
    assert "damaged" in caplog.text
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [cut]


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".hidden", "x" * 300, "a\n"])
def test_a_sessions_name_is_no_path(tmp_path, name):
    with pytest.raises(SettingsError, match="cannot name a session"):
        session_folder(tmp_path, name)
