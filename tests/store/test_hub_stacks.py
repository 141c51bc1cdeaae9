"""Image models and vision towers by their names on the Hub, and the upkeep of their stores."""

import shutil

import pytest
from safetensors.numpy import save_file

import colibri_jax
from colibri_jax.errors import ModelError
from colibri_jax.settings.schema import Settings
from colibri_jax.store.catalog import list_stores
from colibri_jax.store.download.gguf_tags import mmproj_file
from colibri_jax.store.download.hub_names import parse_hub_name
from colibri_jax.store.importing.repair import find_damage, repair
from colibri_jax.store.locate import locate, locate_vision, locate_with, vision_source
from colibri_jax.store.progress import silent
from colibri_jax.store.store import Store
from tests import tiny as language
from tests.pictures import seers, tiny
from tests.store.probes import flip
from tests.store.test_hub import hub, weights_fetched  # noqa: F401 (The first is a fixture.)

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def served(request):
    return request.getfixturevalue("hub")


def contents(store):
    return store.manifest.block_checksums, store.manifest.trunk_checksums


def tower_of(model, cold, **settings):
    settings = Settings(cold_dir=cold, **settings)
    return locate_vision(vision_source(model, locate_with(model, settings, to_plan=True), settings), settings)


def assert_repairable(store):
    flip(store.arrays.chunk(store.outline.blocks[-1]), 3)
    repair(store, find_damage(store, True, silent), silent)
    assert not find_damage(Store(store.path), True, silent).blocks


@pytest.mark.parametrize("keep_download", [0, 1 << 30])
def test_an_image_model_is_planned_from_headers_and_imported_as_its_folder_is(served, painter, cold, keep_download):
    shutil.copytree(painter[0], served.models / "painter")
    located = locate("tiny/painter", cold, keep_download=keep_download)
    assert not weights_fetched(served)
    store = located.open()
    assert contents(store) == contents(locate(painter[0], cold).open())
    assert bool(list(served.cache.rglob("*.safetensors"))) == bool(keep_download)
    assert_repairable(store)
    served.busy = lambda request: pytest.fail("A name stands for the revision that was imported.")
    assert locate("tiny/painter", cold).store


def test_a_gguf_denoiser_spares_the_download_of_the_other(served, painter, cold, tmp_path):
    shutil.copytree(painter[0], served.models / "painter")
    (served.models / "denoisers").mkdir()
    weights = language.hf_weights(painter[0] / "transformer")
    path = tiny.write_gguf(served.models / "denoisers/image-F32.gguf", "qwen_image", weights)
    wanted = contents(locate(painter[0], cold).open())
    for model, denoiser in (
        ("tiny/painter", "tiny/denoisers:F32"),
        ("tiny/painter", path),
        (painter[0], "tiny/denoisers:F32"),
    ):
        store = locate_with(model, Settings(cold_dir=cold, denoiser=str(denoiser), keep_download=0)).open()
        assert contents(store) == wanted
        assert_repairable(store)
    assert not [file for file in weights_fetched(served) if file.startswith("transformer/")]
    assert not any(each.is_only_copy for each in list_stores(cold))


def test_a_changed_folder_is_imported_again(painter, cold, tmp_path):
    folder = shutil.copytree(painter[0], tmp_path / "painter")
    assert locate(folder / "model_index.json", cold).open().outline.config.schedule.last_level == 0.02
    tiny.edit_json(folder / "scheduler/scheduler_config.json", shift_terminal=0.5)
    assert locate(folder, cold).open().outline.config.schedule.last_level == 0.5


def test_a_tower_fetches_only_its_own_shard_and_outlives_its_source(served, seer_of, cold):
    folder = shutil.copytree(seer_of("qwen3_vl").folder, served.models / "seer")
    weights = language.hf_weights(folder)
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{1 + ('visual' in name)}-of-00002.safetensors" for name in weights}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text("{}")
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map=shards)
    store = tower_of("tiny/seer", cold).open()
    assert weights_fetched(served) == {"model-00002-of-00002.safetensors"}
    assert contents(store) == contents(tower_of(folder, cold).open())
    assert_repairable(store)
    with pytest.raises(ModelError, match="only a model's vision tower"):
        colibri_jax.load(store.path)
    model = locate(folder, cold).open()
    shutil.rmtree(folder)
    assert tower_of(model.path, cold).store


def test_the_mmproj_file_beside_a_gguf_is_found_here_and_on_the_hub(served, seer_of, cold):
    (folder := served.models / "ggufs").mkdir()
    seers.save_mmproj(seer_of("gemma3"), folder / "mmproj-F16.gguf")
    (folder / "seer-Q4_0.gguf").write_bytes(b"Only its name is read.")
    settings = Settings(cold_dir=cold)
    here, there = (
        locate_vision(each, settings) for each in (folder / "seer-Q4_0.gguf", parse_hub_name("tiny/ggufs:Q4_0"))
    )
    assert contents(here.open()) == contents(there.open())
    assert weights_fetched(served) == {"mmproj-F16.gguf"}


@pytest.mark.parametrize(
    ("model", "others", "wanted"),
    [
        ("Qwen3-VL-8B-Q4_K_M.gguf", ["mmproj-F32.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("Q8_0/a-Q8_0-00001-of-00002.gguf", ["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (
            "b-4b-Q4_0.gguf",
            ["mmproj-a-4b-f16.gguf", "mmproj-b-4b-Q8_0.gguf", "mmproj-F16.gguf"],
            "mmproj-b-4b-Q8_0.gguf",
        ),
        ("b-4b.Q4_0.gguf", ["b-4b.mmproj-f16.gguf"], "b-4b.mmproj-f16.gguf"),
        ("b-4b-Q4_0.gguf", ["mmproj-b-12b-f16.gguf"], None),
    ],
)
def test_which_mmproj_file_goes_with_a_model(model, others, wanted):
    assert mmproj_file(model, [model, *others]) == wanted
