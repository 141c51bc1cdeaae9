"""What stores and sessions hold of pictures must open forever."""

import json
import shutil

import pytest

from colibri_jax.models.config import config_json, read_config
from colibri_jax.models.stacks.registry import FILES, stack_named
from colibri_jax.store.records.history import read_history, write_history
from tests.encoders.test_stored_configs import keeps
from tests.store.probes import ROOT

LINES = map(json.loads, (ROOT / "checkpoints/stack-configs-v1.jsonl").read_text().splitlines())
STORED = {line["family"]: line["config"] for line in LINES}


@pytest.mark.parametrize("name", FILES)
def test_a_stored_config_opens_and_loses_nothing(name):
    family = stack_named(name)
    config = read_config(family.config_class, STORED[name])
    assert keeps(json.loads(json.dumps(config_json(family, config))), STORED[name])
    assert {weight.layer for weight in family.weights(config)} - {None} == set(range(config.layers))


def test_a_chat_with_a_picture_opens_and_goes_on_without_one_that_is_lost(tmp_path, caplog):
    folder = shutil.copytree(ROOT / "checkpoints/chat-v2", tmp_path / "chat")
    question, answer = read_history(folder)
    assert (question["content"], question["images"][0].size, answer["content"]) == ("What is this?", (8, 6), "Noise.")
    write_history(folder, [question, answer])
    assert (folder / "chat.json").read_text() == (ROOT / "checkpoints/chat-v2/chat.json").read_text()
    next((folder / "pictures").iterdir()).write_bytes(b"damaged")
    assert read_history(folder)[0] == {"role": "user", "content": "What is this?"}
    assert "without one of its pictures" in caplog.text
    write_history(folder, [answer])
    assert json.loads((folder / "chat.json").read_text())["version"] == 1
    assert not list((folder / "pictures").iterdir())
