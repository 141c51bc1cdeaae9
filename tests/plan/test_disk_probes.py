from types import SimpleNamespace

import pytest

from colibri_jax.plan import make_plan
from colibri_jax.plan.measure import disk_probes
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.store.locate import locate


@pytest.mark.parametrize(
    ("rates", "depth"),
    [([2, 3.2, 3.9, 4.1, 3.6], 4), ([1, 2, 4, 7.8, 8], 8), ([0.15, 0.12, 0.1, 0.1, 0.1], 1), ([1, 1, 1, 1, 1], 4)],
    ids=["noise", "a deep queue", "a spinning disk", "throttled"],
)
def test_the_depth_changes_only_for_a_clear_gain(rates, depth):
    assert disk_probes.best_depth(dict(zip(disk_probes.DEPTHS, rates, strict=True))) == depth


def test_large_blocks_get_a_shallow_queue():
    def depths(block_bytes):
        return disk_probes.useful_depths(SimpleNamespace(outline=SimpleNamespace(sizes=[block_bytes])))

    assert [depths(size << 20) for size in (1, 2, 7, 64)] == [[1, 2, 4, 8], [1, 2, 4], [1, 2], [1, 2]]
    assert disk_probes.best_depth({1: 4.0, 2: 3.9}) == 2


def test_the_depth_is_probed_once_for_a_disk_and_again_after_remeasure(moe, tmp_path, monkeypatch):
    store, probed = locate(moe).open(), []
    real = disk_probes.rates_by_depth

    def favouring_eight(store, depths):
        probed.append(rates := real(store, depths, 0.001))
        return rates | {8: 2 * max(rates.values())}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk_probes, "rates_by_depth", favouring_eight)
    assert (RateBook().queue_depth(store), probed) == (4, [])  # It is too small.
    monkeypatch.setattr(disk_probes, "FILE_BYTES", 1)
    assert RateBook().queue_depth(store) == RateBook().queue_depth(store) == 8
    assert len(probed) == 1
    make_plan(store.path, remeasure=True)
    RateBook().queue_depth(store)
    assert len(probed) == 2
