"""Image models against diffusers."""

import logging
import shutil

import gguf
import numpy as np
import pytest
import torch
from PIL import Image

import colibri_jax
from colibri_jax import BudgetError, ModelError, PromptError, SettingsError
from colibri_jax.api.model import runtime_of
from colibri_jax.generation.painting.keeper import OnDisk
from colibri_jax.generation.painting.scheduler import PaintingScheduler
from colibri_jax.plan import make_plan
from tests import tiny as language
from tests.pictures import tiny

PROMPT, SIZE = "A red fox in the snow", (96, 64)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(scope="module")
def model(painter):
    with colibri_jax.load(painter[0]) as model:
        yield model


def painted(model, prompt=PROMPT, **options):
    found = []
    image = model.generate_image(prompt, on_step=lambda step, latents: found.append(latents), **options)
    return np.stack(found), image


def assert_alike(ours, theirs, tolerance=2e-4):
    np.testing.assert_allclose(ours[0], theirs[0], atol=tolerance)
    assert (ours[1].size, ours[1].mode) == (theirs[1].size, theirs[1].mode)
    assert np.asarray(theirs[1]).std() > 20, "The oracle's picture must show something."
    assert np.abs(np.asarray(ours[1], int) - np.asarray(theirs[1], int)).max() <= 1


def test_each_step_and_the_pixels_match_diffusers(model, painter):
    noise = tiny.noise_for(SIZE)
    ours = painted(model, size=SIZE, steps=4, latents=noise)
    assert_alike(ours, tiny.painted_by(painter[1], PROMPT, SIZE, 4, noise))


def test_a_picture_and_a_prompt_of_several_chunks_match(model, painter):
    size, prompt = (96, 1440), "A fox. " * 150
    noise = tiny.noise_for(size)
    ours = painted(model, prompt, size=size, steps=2, latents=torch.from_numpy(noise))
    assert_alike(ours, tiny.painted_by(painter[1], prompt, size, 2, noise))


def test_an_edit_of_two_pictures_with_guidance_matches(model, painter):
    noise, pictures = tiny.noise_for(SIZE), [tiny.picture(150, 100, 1), tiny.picture(60, 130, 2, "RGBA")]
    shared = {"negative_prompt": "blurred", "latents": noise}
    ours = painted(model, size=SIZE, steps=3, images=pictures, guidance=2.5, resolution=80, **shared)
    options = {"image": pictures, "true_cfg_scale": 2.5, "output_resolution": 80}
    assert_alike(ours, tiny.painted_by(painter[1], PROMPT, SIZE, 3, **shared, **options), tolerance=1e-3)


def test_an_edit_keeps_the_shape_of_its_last_picture(model):
    assert model.generate_image(PROMPT, images=tiny.picture(150, 100), steps=1, resolution=80).size == SIZE


def test_turbo_takes_its_own_levels(tmp_path, caplog):
    pipeline = tiny.save_pipeline(tmp_path, sample_sigmas=[1.0, 0.8, 0.3], scheduler={"shift": 2.0})
    noise = tiny.noise_for(SIZE)
    with colibri_jax.load(tmp_path) as model, caplog.at_level(logging.WARNING):
        ours = painted(model, size=SIZE, steps=9, latents=noise)
    assert_alike(ours, tiny.painted_by(pipeline, PROMPT, SIZE, 9, noise))
    assert "distilled for 3" in caplog.text


@pytest.mark.parametrize(
    "settings", [{"hot_layers": 0}, {"hot_layers": 2, "prefetch": False}, {"device_memory": "1M"}, {"threads": 1}]
)
def test_a_seed_gives_the_same_pixels_wherever_the_weights_are(model, painter, settings):
    options = {"size": SIZE, "steps": 2, "seed": 7}
    with colibri_jax.load(painter[0], **settings) as other:
        assert other.generate_image(PROMPT, **options).tobytes() == model.generate_image(PROMPT, **options).tobytes()
        assert runtime_of(other).figures()["host_bytes"] == other.plan.trunk_bytes


def test_a_prefix_that_waits_on_disk_gives_the_same_pixels(model, monkeypatch):
    options = {"size": SIZE, "steps": 2, "seed": 7, "resolution": 80, "images": tiny.picture(150, 100)}
    wanted, plan, fetched = model.generate_image(PROMPT, **options), PaintingScheduler.plan, []
    monkeypatch.setattr(PaintingScheduler, "plan", lambda *arguments: plan(*arguments)._replace(spills=True))
    fetch = OnDisk.fetch
    monkeypatch.setattr(OnDisk, "fetch", lambda keeper, number: fetched.append(number) or fetch(keeper, number))
    assert model.generate_image(PROMPT, **options).tobytes() == wanted.tobytes()
    assert fetched == [0, 1, 2, 3] * 2


def test_seeds_differ_and_are_reported(model):
    first, second = (model.generate_image(PROMPT, size=SIZE, steps=1) for _ in range(2))
    assert first.tobytes() != second.tobytes()
    assert model.generate_image(PROMPT, size=SIZE, steps=1, seed=first.info["seed"]).tobytes() == first.tobytes()


def test_plain_jax_agrees(painter):
    noise = tiny.noise_for(size := (32, 32))
    with colibri_jax.load(painter[0], kernels="jax") as model:
        assert_alike(
            painted(model, size=size, steps=2, latents=noise), tiny.painted_by(painter[1], PROMPT, size, 2, noise)
        )


def test_a_gguf_denoiser_matches_its_dequantized_weights(painter, tmp_path):
    folder = shutil.copytree(painter[0], tmp_path / "model")
    weights = language.hf_weights(folder / "transformer")
    for shard in (folder / "transformer").glob("*.safetensors*"):
        shard.unlink()
    for name in [name for name in weights if name.endswith("gate_layer.weight")]:
        fused = [weights.pop(name), weights.pop(name.replace("gate_layer", "proj"))]
        weights[name.replace("gate_layer", "gate_up")] = np.concatenate(fused)
    tensors = {f"model.diffusion_model.{name}": values for name, values in weights.items()}
    path = tmp_path / "denoiser.gguf"
    tiny.write_gguf(path, "qwen_image", tensors, None, lambda name, each: "q8_0" if "mlp" in name else "f32")
    noise = tiny.noise_for(SIZE)
    with colibri_jax.load(folder, denoiser=path) as model:
        assert runtime_of(model).store.outline.encodings == {"f32", "q8_0"}
        ours = painted(model, size=SIZE, steps=2, latents=noise)
    np.testing.assert_allclose(ours[0], tiny.painted_by(painter[1], PROMPT, SIZE, 2, noise)[0], atol=0.05)
    with pytest.raises(ModelError, match=r"only a denoiser.*--denoiser"):
        colibri_jax.load(path)


def test_quantizing_leaves_the_autoencoder_alone(painter):
    noise = tiny.noise_for(SIZE)
    with colibri_jax.load(painter[0], quantize="q8_0") as model:
        outline, ours = runtime_of(model).store.outline, painted(model, size=SIZE, steps=2, latents=noise)
    encodings = {
        part: {each.packing.encoding for block in outline.blocks if block.layer in layers for each in block.parts}
        for part, (_, layers) in outline.config.stacks.items()
    }
    assert [part for part, found in encodings.items() if "q8_0" in found] == ["text encoder", "denoiser"]
    np.testing.assert_allclose(ours[0], tiny.painted_by(painter[1], PROMPT, SIZE, 2, noise)[0], atol=0.1)


def test_progress_counts_the_steps_and_an_interrupt_leaves_the_model_usable(painter, model):
    def progress(stage, done, total):
        seen.append((stage, done, total))
        if (stage, done) == ("denoise", 2) and total == 5:
            raise KeyboardInterrupt

    seen, options = [], {"size": SIZE, "seed": 1}
    with colibri_jax.load(painter[0], progress=progress, hot_layers=1) as other:
        with pytest.raises(KeyboardInterrupt):
            other.generate_image(PROMPT, steps=5, **options)
        seen.clear()
        image = other.generate_image(PROMPT, steps=3, **options)
    assert [done for stage, done, _ in seen if stage == "denoise"] == [0, 1, 2, 3]
    assert ("decode", 64, 64) in seen
    assert image.tobytes() == model.generate_image(PROMPT, steps=3, **options).tobytes()


def test_the_plan_gives_memory_and_seconds_for_a_size(painter):
    small, large = (make_plan(painter[0], size=size, steps=8) for size in ("256x128", (2048, 2048)))
    assert small.to_json()["image"]["width"] == 256
    assert 0 < small.image.seconds < large.image.seconds
    assert small.least_budget_bytes < large.least_budget_bytes
    assert large.predicted_peak_bytes == max(stack.peak_bytes for stack in large.image.stacks)
    assert "256x128 in 8 steps" in str(small)
    with colibri_jax.load(painter[0], memory=small.least_budget_bytes + (1 << 20)) as model:
        with pytest.raises(BudgetError, match="2048x2048, which --size sets") as refusal:
            model.generate_image(PROMPT, size=(2048, 2048))
        assert model.replan(memory=refusal.value.needed_bytes).budget_bytes == refusal.value.needed_bytes


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"size": (100, 64)}, SettingsError, "nearest is 96x64"),
        ({"size": (8192, 64)}, SettingsError, "from 32 to 4096"),
        ({"size": "big"}, SettingsError, "like 768x512"),
        ({"steps": 0}, SettingsError, "steps"),
        ({"step": 2}, SettingsError, "Did you mean steps"),
        ({"size": SIZE, "latents": np.zeros((1, 8, 4, 6))}, PromptError, r"takes \(1, 24, 8\)"),
        ({"size": SIZE, "latents": np.full((1, 24, 8), np.nan)}, PromptError, "not finite"),
        ({"images": [b"GIF89a"]}, PromptError, "Picture 1 is damaged"),
        ({"images": [tiny.picture(8, 8)] * 17}, PromptError, "limit is 16"),
        ({"prompt": " "}, PromptError, "empty"),
        ({"prompt": "fox " * 9000}, PromptError, "4096 tokens"),
    ],
)
def test_bad_requests_name_their_cause(model, options, error, words):
    with pytest.raises(error, match=words):
        model.generate_image(**{"prompt": PROMPT} | options)


def test_each_kind_of_model_refuses_the_other_kind_of_work(model, dense):
    for ask in (lambda: model.generate("Hi"), lambda: model.logits([1]), lambda: model.hidden_states([1])):
        with pytest.raises(ModelError, match="is an image model"):
            ask()
    with colibri_jax.load(dense) as other, pytest.raises(ModelError, match="cannot make pictures"):
        other.generate_image(PROMPT)
    with pytest.raises(ModelError, match=r"has no model_index\.json"):
        colibri_jax.load(dense, denoiser="a.gguf")


def test_another_pipeline_or_a_missing_file_is_named(painter, tmp_path):
    folder = shutil.copytree(painter[0], tmp_path / "model")
    next((folder / "transformer").glob("*00002-of*")).unlink()
    with pytest.raises(ModelError, match="lacks transformer/diffusion_pytorch_model-00002"):
        colibri_jax.load(folder)
    tiny.edit_json(folder / "model_index.json", _class_name="FluxPipeline")
    with pytest.raises(ModelError, match="'FluxPipeline' of diffusers"):
        colibri_jax.load(folder)


def test_a_denoiser_that_comfyui_folded_gives_the_same_picture(painter, tmp_path):
    weights = language.hf_weights(painter[0] / "transformer")
    shape, folded = list(weights["img_in.weight"].shape), weights["img_in.weight"].reshape(-1, 256)
    rounded = gguf.dequantize(gguf.quantize(folded, Q8_0), Q8_0).reshape(shape)

    def picture_from(name, matrix, noted=None):
        keys, tensors = noted and {"comfy.gguf.orig_shape.img_in.weight": noted}, weights | {"img_in.weight": matrix}
        path = tiny.write_gguf(
            tmp_path / name, "qwen_image", tensors, keys, lambda _, each: "q8_0" if each is folded else "f32"
        )
        with colibri_jax.load(painter[0], denoiser=path) as model:
            return model.generate_image("A fox", size=(32, 32), steps=1, seed=1).tobytes()

    assert picture_from("folded.gguf", folded, shape) == picture_from("plain.gguf", rounded)
    with pytest.raises(ModelError, match=r"was \[3, 5\]"):
        picture_from("damaged.gguf", folded, [3, 5])


def test_noise_in_bfloat16_is_taken_and_an_empty_negative_prompt_is_none(painter):
    noise, options = torch.from_numpy(tiny.noise_for((32, 32))).bfloat16(), {"size": (32, 32), "steps": 1}
    with colibri_jax.load(painter[0]) as model:
        wanted = model.generate_image("A fox", latents=noise.float().numpy(), **options)
        assert model.generate_image("A fox", latents=noise, negative_prompt="", **options).tobytes() == wanted.tobytes()


def test_a_photo_too_large_for_the_budget_is_named_as_the_cause(painter):
    photo = tiny.encoded(Image.new("1", (8900, 8900)))
    with (
        colibri_jax.load(painter[0], memory="1G", size=(64, 64)) as model,
        pytest.raises(BudgetError, match=r"Decoding the largest takes up to 1\.05 GiB"),
    ):
        model.generate_image("A fox", images=photo, resolution=64)


def test_a_budget_that_fits_no_picture_is_told_what_the_usual_one_takes(painter):
    with pytest.raises(BudgetError, match="a picture of 1024x1024"):
        colibri_jax.load(painter[0], memory="20M")
