"""Models that can go on only from some of their tokens: those with windows, and recurrent ones."""

import json
import shutil
from contextlib import contextmanager

import pytest

import colibri_jax
from colibri_jax.api.loading import open_model
from colibri_jax.generation import scheduler, sequences
from colibri_jax.settings.configuration import configure
from colibri_jax.store.progress import silent
from tests.generation.test_scheduler import OPTIONS, finish, ids, start
from tests.models.checks import always_draft
from tests.released import models

SETTINGS = {"context": 2048, "chunk_tokens": 256, "batch_size": 2}
SYSTEM = ids(0, 900)  # Longer than all that a sequence keeps of its windows.
PROMPT = [*SYSTEM, *ids(1, 300)]
SAMPLES = {"gpt_oss": "windowed", "qwen3_next": "recurrent"}


@pytest.fixture(scope="module", params=SAMPLES)
def source(request, tmp_path_factory):
    folder = models.write_checkpoint(tmp_path_factory.mktemp("model") / request.param, request.param)
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    return folder


@contextmanager
def keeping_every_page(source, **settings):
    """As if no layer had a window."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("colibri_jax.engine.cache.pool_pages", lambda *_: 2 * 2048 // 64)
        model = colibri_jax.load(source, **SETTINGS, speculation=False, **settings)
    with model:
        model._engine.cache.trim_windows = lambda sequence: None
        yield model


@pytest.fixture(scope="module")
def truth(source):
    with keeping_every_page(source, prefix_reuse=False) as model:
        yield lambda prompt: model.generate(prompt, **OPTIONS)


def reused(model, truth, prompt):
    answer = model.generate(prompt, **OPTIONS)
    assert answer.logprobs == truth(prompt).logprobs
    cache = model._engine.cache
    assert model._engine.tiers.ledger.accounts["KV cache"] == cache.committed_bytes <= model.plan.kv_bytes
    return answer.cached_tokens


def test_a_retry_a_next_turn_and_a_shared_start_are_reused_with_the_same_bits(source, truth):
    answered = [*PROMPT, *truth(PROMPT).token_ids]
    with colibri_jax.load(source, **SETTINGS) as model:
        assert sum(array.nbytes for arrays in model._engine.cache.arrays for array in arrays) == model.plan.kv_bytes
        always_draft(model, answered)
        assert reused(model, truth, PROMPT) == 0
        assert reused(model, truth, PROMPT) >= len(PROMPT) - 8
        assert reused(model, truth, [*answered, *ids(2, 200)]) >= len(answered) - 4
        assert reused(model, truth, [*SYSTEM, 7, *ids(3, 200)]) < len(SYSTEM)
        assert reused(model, truth, [*SYSTEM, 8, *ids(4, 200)]) == len(SYSTEM)
        together = [start(model, [*SYSTEM[::-1], *ids(seed, 200)]) for seed in (5, 6)]
        finish(model)
        assert [answer.cached_tokens for answer in together] == [0, len(SYSTEM)]


def test_a_session_goes_on_after_a_restart_and_after_damage(source, truth, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "PAGING_S", -1)  # A pause after every page.
    follow_up = [*PROMPT, *truth(PROMPT).token_ids, 5, 6]
    with colibri_jax.load(source, **SETTINGS, sessions=tmp_path, speculation=False) as model:
        model.generate(PROMPT, **OPTIONS)
    with colibri_jax.load(source, **SETTINGS, sessions=tmp_path, speculation=False) as model:
        assert reused(model, truth, follow_up) == len(follow_up) - 3
        model._scheduler.sequences.forget()
        assert reused(model, truth, [*PROMPT[:-3], 9, 9]) >= len(PROMPT) - 8
        model._scheduler.sequences.forget()
        for path in tmp_path.glob("*.kv"):
            if json.loads((data := path.read_bytes())[:4096])["version"] == 2:
                path.write_bytes(data[:-20] + bytes([data[-20] ^ 1]) + data[-19:])
        assert reused(model, truth, follow_up) < len(SYSTEM)
    assert "damaged" in caplog.text


def test_a_conversation_that_loses_its_slot_comes_back_from_disk(source, truth):
    configuration = configure({"model": source, **SETTINGS, "speculation": False}, "a test")
    with open_model(configuration, silent, whole_process=False, serves=True) as model:
        for prompt in PROMPT, ids(7, 20), ids(8, 20):
            model.generate(prompt, **OPTIONS)
        assert all(len(each.tokens) < 100 for each in model._scheduler.sequences.all)
        assert reused(model, truth, [*PROMPT, *truth(PROMPT).token_ids, 5]) == len(PROMPT) + 11


@pytest.mark.parametrize("source", ["gpt_oss"], indirect=True)
def test_any_prefix_of_a_windowed_session_of_version_1_is_reused(source, truth, tmp_path):
    with keeping_every_page(source, sessions=tmp_path) as model:
        model.generate(PROMPT, **OPTIONS)
    assert {json.loads(path.read_bytes()[:4096])["version"] for path in tmp_path.glob("*.kv")} == {1}
    with colibri_jax.load(source, **SETTINGS, sessions=tmp_path, speculation=False) as model:
        assert reused(model, truth, [*SYSTEM, 7, 8]) == len(SYSTEM)


def test_the_sessions_of_version_2_open(source, truth, tmp_path, monkeypatch):
    shutil.copytree(models.CHECKPOINTS / "session-v2" / SAMPLES[source.name], folder := tmp_path / "session")
    subject = json.loads(next(folder.iterdir()).read_bytes()[:4096])["subject"]
    monkeypatch.setattr(sequences, "checksum", lambda causes: subject)  # It depends on where the checkpoint lay.
    prompt = [(37 * position + 11) % 300 for position in range(102)]
    with colibri_jax.load(source, **SETTINGS, sessions=folder, speculation=False) as model:
        answer = model.generate(prompt, **OPTIONS)
    assert answer.cached_tokens == 100
    assert answer.logprobs == pytest.approx(truth(prompt).logprobs, abs=1e-3)
