import pytest

from colibri_jax.store.locate import locate
from tests.tiers.rig import BLOCKS


@pytest.fixture(scope="module")
def store(moe):
    store = locate(moe).open()
    assert len(store.outline.blocks) == BLOCKS
    return store
