"""Pictures in and out on the emulated GPU, with the CPU's bits."""

import pytest

import colibri_jax
from tests.cuda.rig import load
from tests.pictures import tiny

pytestmark = pytest.mark.usefixtures("gpu")


def test_an_edit_has_the_same_pixels(painter):
    options = {"size": (32, 32), "steps": 2, "seed": 1, "resolution": 32, "images": tiny.picture(40, 40)}
    with colibri_jax.load(painter[0], device="cpu") as model:
        expected = model.generate_image("A fox", **options).tobytes()
    with colibri_jax.load(painter[0], gpu_layers=2) as model:
        assert model.plan.gpu_bytes and model.plan.device_ring_bytes
        assert model.generate_image("A fox", **options).tobytes() == expected


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_a_picture_gives_the_same_answer(seer_of, kind):
    options = {"images": tiny.picture(30, 52), "max_tokens": 3, "ignore_eos": True}
    with colibri_jax.load(seer_of(kind).folder, device="cpu", context=128) as model:
        expected = model.generate("the quick brown fox " * 3, **options).logprobs
    with load(seer_of(kind).folder, 0.5) as model:
        assert model.generate("the quick brown fox " * 3, **options).logprobs == expected
