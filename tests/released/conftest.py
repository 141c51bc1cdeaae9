"""A program written against release 4768ba6 keeps working. These tests hold every later tree to that.

They use the public surface alone, and accept additions. When one fails, mend the package: `recorded/` comes from
the release (see `record.py`), and is not written again from a later tree.
"""

import pytest

import colibri_jax
from tests.released import models, surface


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    """The path of a sample store or of a family's tiny checkpoint, by its name."""
    folder = tmp_path_factory.mktemp("released")

    def source(name):
        if name in models.SAMPLES:
            return models.CHECKPOINTS / name
        return folder / name if (folder / name).exists() else models.write_checkpoint(folder / name, name)

    return source


@pytest.fixture(scope="module")
def sample():
    with colibri_jax.load(surface.SAMPLE, **models.SETTINGS) as model:
        yield model
