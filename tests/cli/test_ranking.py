"""`colibri models --memory`, and `colibri plan` of a short name, with no network."""

import re
import shlex
import shutil
import socket
from dataclasses import replace

import pytest
from huggingface_hub import constants

from colibri_jax.machine.disk import describe_disk
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan import ranking, survey
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.measure import probes
from colibri_jax.store.importing import staging
from colibri_jax.store.locate import locate
from colibri_jax.store.recipes import recipes
from tests.released.surface import colibri, json_of

ENCODERS = {"all-minilm-l6", "e5-small", "multilingual-minilm-l12", "ms-marco-minilm-l6"}
FEW = ("granite-3.1-1b", "granite-4.0-350m", "olmoe-1b-7b", "qwen3-8b", "qwen3-30b-a3b", "gemma-4-31b", "gpt-oss-20b")
DISK = ("--disk-rate", "2G")


@pytest.fixture(autouse=True)
def offline_machine(monkeypatch, tmp_path):
    """It has 16 GiB, set rates, empty caches and no network."""

    def refuse(*address):
        pytest.fail(f"The network was asked for {address}.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(survey, "probe_machine", lambda whole_process: Machine(16 * GIB, "a test", 200 * MIB, 4))
    monkeypatch.setattr(probes.KernelProbe, "decode_bytes_s", lambda _, name: 30e9 if name == "q4_k" else 20e9)
    monkeypatch.setattr(probes.KernelProbe, "prompt_products_s", lambda _, name: 200e9)
    monkeypatch.setattr(probes, "python_steps_s", lambda: 1e7)
    with_free_disk(monkeypatch, 100 * GIB)


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(ranking, "language_recipes", lambda: {name: recipes()[name] for name in FEW})


def with_free_disk(monkeypatch, nbytes):
    for module in (staging, ranking):
        monkeypatch.setattr(module, "describe_disk", lambda path: replace(describe_disk(path), free_bytes=nbytes))


def ranked(*flags):
    return {each["name"]: each for each in json_of("models", *flags, *DISK)["models"]}


def test_every_language_model_is_ranked_by_speed_and_then_by_size():
    models = list(ranked("--memory", "8G").values())
    assert sorted(each["name"] for each in models) == sorted(recipes().keys() - ENCODERS)
    fast = [each for each in models if (each["tok_s"] or 0) >= 10]
    usable = [each for each in models if 3 <= (each["tok_s"] or 0) < 10]
    slow = [each for each in models if each["fits"] and each["tok_s"] < 3]
    too_large = [each for each in models if not each["fits"]]
    assert all([fast, usable, slow, too_large])
    assert models == [
        *sorted(fast, key=lambda each: -each["parameters"]),
        *sorted(usable, key=lambda each: -each["parameters"]),
        *sorted(slow, key=lambda each: -each["tok_s"]),
        *sorted(too_large, key=lambda each: each["least_memory_bytes"]),
    ]
    assert all(each["fits"] == (each["least_memory_bytes"] <= 8 * GIB) for each in models)


@pytest.mark.parametrize(
    "flags", [("--memory", "6G"), ("--memory", "12G", "--gpu-memory", "8G", "--gpu-rate", "400G", "--context", "2048")]
)
def test_the_ranking_has_the_figures_of_each_models_plan(few, flags):
    models = ranked(*flags)
    for name in ("granite-3.1-1b", "qwen3-30b-a3b"):
        plan = json_of("plan", name, *flags, *DISK)
        assert (models[name]["tok_s"], models[name]["ttft_s"]) == (
            plan["speed"]["decode_tok_s"],
            plan["speed"]["ttft_s"],
        )
        assert models[name]["is_estimated"] == any("estimated" in text for text in plan["warnings"])
    assert (models["granite-3.1-1b"]["is_estimated"], models["qwen3-30b-a3b"]["is_estimated"]) == (False, True)


def test_a_model_that_runs_is_never_shown_at_no_speed(few):
    table = colibri("models", "--memory", "6G", "--disk-rate", "10M").output
    assert re.search(r"gemma-4-31b ~ +31B +<0\.01 ", table), table


def test_the_least_memory_is_enough_to_import_and_run_and_less_is_not(few):
    least = ranked("--memory", "300M", "--reserve", "100M")["qwen3-8b"]["least_memory_bytes"]
    for memory, fits in ((least, True), (least - 1, False)):
        flags = "--memory", memory, "--reserve", "100M"
        plan = json_of("plan", "qwen3-8b", *flags, *DISK)
        can_start = plan["verdict"] != "too-small" and not any("also imports" in text for text in plan["warnings"])
        assert ranked(*flags)["qwen3-8b"]["fits"] == can_start == fits


def test_the_table_fits_80_columns_and_ends_with_commands_that_work(few):
    lines = colibri("models", "--memory", "3G", *DISK).output.splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines if line.split()[:1] and line.split()[0] in FEW] == list(
        ranked("--memory", "3G")
    )
    choice = json_of("models", "--memory", "3G", *DISK)["choice"]
    assert lines[-2:] == [f"  colibri plan {choice} --memory 3G --disk-rate 2G", f"  colibri chat {choice} --memory 3G"]
    assert colibri(*shlex.split(lines[-2])[1:]).status == 0
    assert "None fits the memory" in colibri("models", "--memory", "100M", *DISK).output


def test_a_disk_with_room_for_the_store_but_not_for_its_download_is_marked(few, monkeypatch):
    with_free_disk(monkeypatch, 20 * GIB)
    found = json_of("models", "--memory", "32G", *DISK)
    first = found["models"][0]
    assert first["name"] == "qwen3-30b-a3b"
    assert first["store_bytes"] < 20 * GIB < first["disk_bytes"]
    assert not first["has_disk_room"]
    assert found["choice"] == next(each["name"] for each in found["models"] if each["has_disk_room"])
    assert "34.6 GiB!" in colibri("models", "--memory", "32G", *DISK).output
    assert "The store has room, but not with" in colibri("plan", "qwen3-30b-a3b", *DISK).output


def test_a_model_on_this_machine_is_planned_from_its_files(few, moe, tmp_path):
    snapshot = tmp_path / "hub/models--Qwen--Qwen3-8B-GGUF/snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    file = shutil.copy(moe, snapshot / "Qwen3-8B-Q4_K_M.gguf")
    weights_bytes = json_of("plan", file, *DISK)["weights_bytes"]
    cached = ranked("--rank")["qwen3-8b"]
    assert (cached["weights_bytes"], cached["is_downloaded"], cached["is_estimated"]) == (weights_bytes, True, False)
    assert cached["disk_bytes"] == cached["store_bytes"]

    shutil.copytree(locate(file, tmp_path / "other").open().path, locate("qwen3-8b", to_plan=True).path)
    shutil.rmtree(tmp_path / "hub")
    stored = ranked("--rank")["qwen3-8b"]
    assert (stored["weights_bytes"], stored["download_bytes"], stored["disk_bytes"]) == (weights_bytes, 0, 0)


def test_a_setting_that_some_models_cannot_have_leaves_the_others_ranked(few):
    found = json_of("models", "--context", "8192", *DISK)
    assert [each["name"] for each in found["refused"]] == ["olmoe-1b-7b"]
    assert "at most 4096" in found["refused"][0]["reason"]
    assert len(found["models"]) == len(FEW) - 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--memory", "much"), "is not a size"),
        (("--memory", "8G", "--remove", "x"), "one at a time"),
        (("--gpu-rate", "500G", *DISK), "No recipe can have these settings.*Suppose one with --gpu-memory"),
    ],
)
def test_bad_flags_are_refused(few, flags, message):
    outcome = colibri("models", *flags)
    assert (outcome.status, outcome.output) == (1, "")
    assert re.search(message, outcome.log)


def test_each_rate_is_measured_once_and_that_is_announced(few, monkeypatch):
    measured = []
    monkeypatch.setattr(probes.KernelProbe, "decode_bytes_s", lambda _, name: measured.append(name) or 20e9)
    assert "Measuring" in colibri("models", "--rank", *DISK).log
    first = len(measured)
    assert "Measuring" not in colibri("models", "--rank", *DISK).log
    assert len(measured) == first > 0
    colibri("models", "--remeasure", *DISK)
    assert len(measured) == 2 * first
