"""The MTP layer of a model on the Hub."""

import pytest
from huggingface_hub import constants

from colibri_jax.plan.survey import locate_draft
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import locate
from tests import predictors, tiny
from tests.store.test_hub import hub, weights_fetched  # noqa: F401


@pytest.mark.parametrize("form", ["shards", "inside", "beside"])
def test_only_the_files_that_hold_it_are_fetched_and_it_then_opens_offline(hub, models, cold, monkeypatch, form):  # noqa: F811
    predictors.save(folder := models / "glm", "glm4_moe")
    name, files = "tiny/glm:F32", {"mtp-glm-F32.gguf" if form == "beside" else "glm-F32.gguf"}
    if form == "inside":
        predictors.save_gguf(folder, folder / "glm-F32.gguf")
    elif form == "beside":
        predictors.save_apart(folder, folder)
    else:
        tiny._shard(folder, 4)  # In order of the tensors' names, so the MTP layer is in the last two.
        name, files = "tiny/glm", {f"model-0000{number}-of-00004.safetensors" for number in (1, 3, 4)}
    settings, model = Settings.parse({"draft": "mtp", "cold_dir": cold}), locate(name, cold).outline
    store = locate_draft(name, settings, model).open()
    assert store.outline.family.model_type == "glm4_moe_mtp"
    assert weights_fetched(hub) == files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_draft(name, settings, model).open().path == store.path
