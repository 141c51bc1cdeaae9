"""The `colibri` command, as a process of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import pytest

import colibri_jax
from colibri_jax.store.locate import locate
from colibri_jax.store.records.history import read_history
from tests import templates, tiny
from tests.store.probes import ROOT

RUN_KEYS = (
    "text prompt_tokens token_ids logprobs load_s ttft_s prefill_tok_s decode_tok_s peak_rss_bytes disk_read_bytes "
    "hit_rate backend"
)
PLAN_KEYS = (
    "mem_available_bytes reserve_bytes budget_bytes weights_bytes gap_bytes device_bytes host_bytes cold_bytes "
    "kv_bytes hot_layers predicted_peak_bytes predicted_decode_tok_s verdict"
)


def start(*arguments, module="colibri_jax"):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT, **pipes)


def colibri(*arguments, stdin=b"", status=0, **options):
    process = start(*arguments, **options)
    out, err = (data.decode() for data in process.communicate(stdin, timeout=300))
    assert process.returncode == status, err
    assert "Traceback" not in err
    return out, err


def test_run_gives_the_answer_of_the_library_and_logs_its_placement(moe):
    out, err = colibri("run", moe, "--prompt", "hello", "--max_tokens=9", "--ignore-eos", "--hot-layers", 2, "--json")
    result = json.loads(out)
    with colibri_jax.load(moe) as model:
        assert result["logprobs"] == model.generate("hello", max_tokens=9, ignore_eos=True).logprobs
    assert result.keys() >= set(RUN_KEYS.split())
    assert result["disk_read_bytes"] > 0
    assert 0 < result["hit_rate"] < 1
    lines = "budget .* from .*", "weights .*disk.*", "hot layers: 0, 2; cold layers: 1, 3", "reading .* reader direct.*"
    assert re.search("\n".join([*lines, "back end cpu-.*", "ready in"]), err), err


def test_a_prompt_from_standard_input_may_start_with_a_byte_order_mark(moe):
    out, err = colibri("run", moe, "--prompt", "-", "--raw", "--max-tokens", 5, "--quiet", stdin=b"\xef\xbb\xbfthe dog")
    with colibri_jax.load(moe) as model:
        assert (out, err) == (model.generate("the dog", raw=True, max_tokens=5).text + "\n", "")


def test_the_smallest_budget_named_holds_for_the_whole_process(tmp_path):
    tiny.save_hf(tmp_path, "granitemoe", hidden_size=256, intermediate_size=1024, num_local_experts=24)
    store = colibri("convert", tmp_path)[0].strip()
    run = "run", store, "--prompt", "the dog " * 50, "--raw", "--ignore-eos", "--json", "--memory"
    least_mib = int(re.search(r"--memory (\d+)M", colibri(*run, "100M", status=1)[1])[1])
    result = json.loads(colibri(*run, f"{least_mib}M")[0])
    assert result["peak_rss_bytes"] <= least_mib << 20
    assert result["hit_rate"] < 0.9


def test_plan_prints_json_and_imports_nothing(dense, tmp_path):
    arguments = dense, "--memory", "1G", "--hot-layers", 2, "--cold-dir", tmp_path / "cold", "--json"
    plan = json.loads(colibri(*arguments, module="colibri_jax.plan")[0])
    assert plan.keys() >= set(PLAN_KEYS.split())
    assert (plan["verdict"], plan["budget_bytes"], plan["hot_layers"]) == ("tiered", 1 << 30, 2)
    assert not (tmp_path / "cold").exists()


def test_a_plan_for_the_server_counts_its_batch_and_its_requests(moe):
    alone, served = (
        json.loads(colibri("plan", moe, "--memory", "2G", "--json", *more)[0]) for more in ([], ["--serve"])
    )
    assert (alone["batch_size"], served["batch_size"]) == (1, 4)
    assert served["predicted_peak_bytes"] - alone["predicted_peak_bytes"] > 72 << 20
    assert alone["usual_peak_bytes"] < served["usual_peak_bytes"] < served["predicted_peak_bytes"] - (60 << 20)


def test_chat_keeps_its_history_and_outlives_a_prompt_that_is_too_long(dense):
    out, err = colibri("chat", dense, "--max-tokens", 4, stdin=b"one\n" + b"x" * 300 + b"\ntwo\n/clear\none\n")
    with colibri_jax.load(dense) as model:
        first = model.generate("one", max_tokens=4).text
        turns = [
            {"role": role, "content": text} for role, text in [("user", "one"), ("assistant", first), ("user", "two")]
        ]
        assert out == f"{first}\n{model.generate(turns, max_tokens=4).text}\n{first}\n"
    assert "the context is 256" in err


def test_a_named_chat_resumes_without_computing_its_past_again(dense, tmp_path):
    chat = "chat", dense, "--max-tokens", 4, "--sessions", tmp_path, "--session"
    whole, _ = colibri(*chat, "whole", "--system", "be quick", stdin=b"the lazy dog " * 9 + b"\ntwo\n")
    first, _ = colibri(*chat, "parts", "--system", "be quick", stdin=b"the lazy dog " * 9)
    second, err = colibri(*chat, "parts", stdin=b"two\n")
    assert first + second == whole
    assert int(re.search(r"(\d+) prompt tokens", err)[1]) < 30
    colibri(*chat, "parts", stdin=b"/clear\n")
    assert not list((tmp_path / "parts").glob("*.kv"))


def test_chat_samples_as_the_model_asks_and_keeps_reasoning_apart(dense, tmp_path):
    shutil.copytree(dense, model := tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 3.0}')
    (template := tmp_path / "own.jinja").write_text(templates.REASONER)
    flags = model, "--max-tokens", 12, "--seed", 1, "--chat-template", template
    out, _ = colibri("chat", *flags, "--sessions", tmp_path, "--session", "s", stdin=b"one\n")
    with colibri_jax.load(model, chat_template=template) as library:
        sampled = library.generate("one", max_tokens=12, seed=1, temperature=3.0)
        assert out == sampled.text + "\n" != library.generate("one", max_tokens=12, seed=1).text + "\n"
        plain = library.generate("one", max_tokens=12, thinking=False)
    assert read_history(tmp_path / "s")[1] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": sampled.reasoning,
    }
    ran = json.loads(colibri("run", *flags, "--prompt", "one", "--thinking", "off", "--json")[0])
    assert (ran["content"], ran["reasoning"]) == (plain.text, "")


def test_a_chat_slides_past_its_context_and_compacts_to_a_summary(dense, tmp_path):
    chat = "chat", dense, "--max-tokens", 4, "--sessions", tmp_path, "--session", "long", "--system", "be quick"
    out, err = colibri(*chat, stdin=b"/compact\n" + b"the quick brown fox\n" * 15 + b"last\n/compact\n")
    assert re.search("no old turns.*no longer sees the first.*30 messages were replaced", err, re.DOTALL), err
    system, _, summary, last, _ = json.loads((tmp_path / "long/chat.json").read_text())["messages"]
    assert (system["content"], last["content"]) == ("be quick", "last")
    assert out.endswith(summary["content"] + "\n")


def test_decide_prints_the_probabilities_of_the_library(dense):
    out, _ = colibri("decide", dense, "--prompt", "why", "--choice", "the sky", "--choice", "no", "--json")
    with colibri_jax.load(dense) as model:
        assert json.loads(out)["probabilities"] == model.decide("why", ["the sky", "no"]).probabilities


def test_ctrl_c_stops_the_answer_and_not_the_chat(tmp_path):
    tiny.save_hf(tmp_path, "llama", max_position_embeddings=100_000)
    process = start("chat", tmp_path, "--ignore-eos", "--context", 100_000)
    process.stdin.write(b"hello\n")
    process.stdin.flush()
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(b"/help\n", timeout=60)
    assert process.returncode == 0
    assert int(re.search(rb"(\d+) generated", err)[1]) < 50_000
    assert err.count(b"Ctrl-C stops an answer") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "The prompt is empty"),
        (["--prompt", "x" * 300], r"has \d+ tokens, but the context is 256"),
        (["--prompt", "x", "--memory", "lots"], "memory: 'lots' is not a size"),
        (["--prompt", "x", "--gpu-layers", "20"], "asks for a GPU"),
        (["--prompt", "x", "--cold-dir", "/proc/nowhere"], "/proc/nowhere"),
    ],
)
def test_a_mistake_gets_one_message(dense, arguments, message):
    out, err = colibri("run", dense, "--quiet", *arguments, status=1)
    assert out == ""
    assert re.fullmatch(rf"colibri: .*{message}.*\n", err), err


def test_version_names_jax_and_the_compiler():
    out, _ = colibri("--version")
    assert re.match(rf"colibri {colibri_jax.__version__} \(JAX {jax.__version__}, kernels built with \w+ \d+", out)


def test_a_written_config_runs_the_plan_that_wrote_it(moe, tmp_path):
    config = tmp_path / "colibri.yaml"
    plan = json.loads(colibri("plan", moe, "--hot-layers", "1,3", "--write-config", config, "--json")[0])
    _, err = colibri("run", "--config", config, "--prompt", "hello", "--max-tokens", 1)
    assert plan["hot_layer_indices"] == [1, 3]
    assert "hot layers: 1, 3; cold layers: 0, 2" in err
    assert f"hot_layers = [1, 3], from {config}, line" in err


def test_bench_times_two_requests_against_the_bound(moe):
    report = json.loads(colibri("bench", moe, "--hot-layers", 0, "--max-tokens", 8, "--json")[0])
    assert (report["prompt_tokens"], report["generated_tokens"]) == (248, 8)
    assert report["disk_read_bytes"] > 0
    assert report["share_of_bound"] == pytest.approx(report["decode_tok_s"] / report["bound_tok_s"])
    out, _ = colibri("bench", moe, "--prompt-tokens", 20, "--max-tokens", 4)
    assert re.search(r"prefill .* tok/s +20 tokens\n.*\n +of the bound .* memory bandwidth", out), out
    assert "do not fit a context of 256" in colibri("bench", moe, "--prompt-tokens", 250, status=1)[1]


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_what_the_terminals_encoding_lacks_is_escaped(moe, monkeypatch, encoding):
    with colibri_jax.load(moe) as model:
        text = model.generate("the dog", raw=True, max_tokens=40, ignore_eos=True).text
    assert max(text) > "\xff"
    monkeypatch.setenv("PYTHONIOENCODING", encoding)
    process = start("run", moe, "--prompt", "the dog", "--raw", "--max-tokens", 40, "--ignore-eos")
    assert process.communicate()[0] == f"{text}\n".encode(encoding, "backslashreplace")
    assert process.returncode == 0


def test_a_printed_path_keeps_bytes_that_are_not_utf8(moe, tmp_path, monkeypatch):
    locate(path := shutil.copy(moe, tmp_path / os.fsdecode(b"caf\xe9.gguf")), tmp_path / "cold").open()
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8:strict")
    assert os.fsencode(path) in start("models", "--cold-dir", tmp_path / "cold").communicate()[0]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, paths are always UTF-8")
@pytest.mark.parametrize(
    ("command", "text"),
    [(["models", "--config"], "cold_dir: café"), (["ablate"], "name: Café\nmodel: a\nvary: {kv_dtype: [q8]}")],
    ids=["config", "spec"],
)
def test_a_path_that_the_locale_cannot_spell_is_refused(tmp_path, monkeypatch, command, text):
    (path := tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "cannot be a path in this locale" in colibri(*command, path, status=1)[1]


def test_a_line_that_is_not_in_the_terminals_encoding_does_not_end_a_chat(moe, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    err = colibri("chat", moe, "--max-tokens", 2, stdin=b"caf\xe9\nhello\n")[1]
    assert "not valid Unicode" in err and "prompt tokens" in err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize(("flag", "stack"), [("-v", ""), ("-d", ""), ("-d", "ulimit -s 65536;")])
def test_each_refusal_under_a_ulimit_names_one_that_gets_further(moe, flag, stack):
    limit, purposes = "100000", []
    while len(purposes) < 3:
        run = sys.executable, "-m", "colibri_jax", "run", moe, "--prompt", "a", "--max-tokens", "2"
        done = subprocess.run(
            ["sh", "-c", f'{stack} ulimit {flag} {limit}; exec "$@"', "sh", *run], capture_output=True, cwd=ROOT
        )
        if not done.returncode:
            break
        purpose, limit = re.search(
            rf"and (starting|a place).* Run `ulimit {flag} (\d+)`", done.stderr.decode()
        ).groups()
        purposes.append(purpose)
    assert (purposes, done.returncode) == (["starting", "a place"], 0)
