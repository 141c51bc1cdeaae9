"""Settings by keyword, variable and file, seen through the start-up log, which names each that is not a default."""

import logging
import re

import pytest
import yaml

import colibri_jax
from colibri_jax.plan import make_plan
from tests.released import surface
from tests.released.models import PROMPT, greedy

# The default, None where there is none or the planner decides; and other values, spelled as the log spells them.
SETTINGS = {
    "memory": (None, "8G"),
    "reserve": (None, "64M"),
    "context": (None, "128"),
    "batch_size": ("1", "2"),
    "kv_dtype": (None, "q8", "f16", "f32"),
    "in_place": ("False", "True"),
    "keep_download": ("8G", "1G"),
    "cold_dir": (None, "~/cold"),
    "mirror": ("False", "True"),
    "quantize": (None, "q8_0", "q6_k", "q5_k", "q4_k", "q4_0"),
    "tiering": ("True", "False"),
    "hot_layers": (None, "6", "all", "[0, 4]"),
    "cache_size": (None, "1G"),
    "hot_layer_limit": (None, "40%", "1G"),
    "pin": ("False", "True"),
    "preload": ("False", "True"),
    "reader": ("direct", "tensorstore", "mmap"),
    "policy": ("frequency", "lru", "mine:Policy"),
    "prefetch": ("True", "False"),
    "prefetcher": ("lookahead", "mine:Prefetcher"),
    "prefix_reuse": ("True", "False"),
    "sessions": (None, "~/kv"),
    "sessions_size": ("4G", "1G"),
    "overflow": (None, "window", "error"),
    "speculation": ("True", "False"),
    "draft": (None, "./draft.gguf"),
    "heat_profile": ("True", "False"),
    "heat_file": (None, "~/mine.routing"),
    "compile_cache": ("True", "False"),
    "chunk_tokens": (None, "4096"),
    "kernels": (None, "avx512", "avx512bw", "avx2", "neon", "portable", "jax"),
    "threads": (None, "3"),
    "device": ("auto", "cpu", "gpu"),
    "gpu_memory": (None, "8G"),
    "gpu_layers": (None, "0"),
    "host_compute": ("False", "True"),
    "devices": ("1", "2"),
    "device_memory": (None, "1G"),
    "coordinator": (None, "127.0.0.1:7001"),
    "num_hosts": ("1", "2"),
    "host_index": ("0", "1"),
    "trace": (None, "~/trace.jsonl"),
}
SERVING = {
    "host": ("127.0.0.1", "localhost"),
    "port": ("8000", "0"),
    "allow_no_key": ("False", "True"),
    "max_body": ("4M", "1M"),
    "max_queue": ("64", "8"),
    "keep_alive_s": ("15", "0.5"),
    "drain_s": ("600", "1.5"),
}
ALIASES = [
    ("ctx_len", "128", "context", "128"),
    ("cold_mmap", "true", "reader", "mmap"),
    ("storage.cold_layer_dir", "~/cold", "cold_dir", "~/cold"),
    ("storage.tiering.offload_dir", "~/cold", "cold_dir", "~/cold"),
    ("layers.cold.path", "~/cold", "cold_dir", "~/cold"),
    ("storage.hot_layer_limit", "40%", "hot_layer_limit", "40%"),
    ("storage.tiering.enabled", "no", "tiering", "False"),
    ("storage.tiering.cache_size", "8 GiB", "cache_size", "8G"),
    ("inference.max_context", "128", "context", "128"),
    ("inference.batch_size", "2", "batch_size", "2"),
    ("layers.hot.count", "3", "hot_layers", "3"),
    ("layers.hot.indices", "0,2-3", "hot_layers", "[0, 2, 3]"),
    ("layers.hot.pin", "yes", "pin", "True"),
    ("layers.cold.preload", "on", "preload", "True"),
    ("server.host", "localhost", "host", "localhost"),
    ("server.port", "0", "port", "0"),
    ("server.api_key", "secret", "api_key", "***"),
]


def chosen(log: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) = (.*), from ", log, re.MULTILINE))


def chosen_by_command(*flags) -> dict[str, str]:
    """This command reads the variables and the file like any other, and acts on none of them."""
    outcome = surface.colibri("models", "--recipes", *flags)
    assert outcome.status == 0, outcome.log
    return chosen(outcome.log)


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config").write_text(text)
        return tmp_path / "config"

    return write


def test_each_setting_is_a_variable_and_a_key_with_its_released_default(config, monkeypatch):
    table = SETTINGS | SERVING
    defaults = {name: values[0] for name, values in table.items() if values[0] is not None}
    assert chosen_by_command("--config", config(yaml.safe_dump(defaults))) == {}

    for index in range(1, max(map(len, table.values()))):
        others = {name: values[index] for name, values in table.items() if index < len(values)}
        flat = "\n".join(f"{name} = {value}" for name, value in others.items())
        assert chosen_by_command("--config", config(flat)) == others
        assert chosen_by_command("--config", config(yaml.safe_dump(others))) == others
        with monkeypatch.context() as patch:
            for name, value in others.items():
                patch.setenv(f"COLIBRI_{name.upper()}", value)
            assert chosen_by_command() == others


@pytest.mark.parametrize("function", [colibri_jax.load, make_plan], ids=["load", "make_plan"])
def test_each_setting_is_a_keyword(function, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("colibri_jax"), "propagate", True)
    others = {name: values[1] for name, values in SETTINGS.items()}
    # These would start JAX in another way, which a process can do only once.
    others |= {name: SETTINGS[name][0] for name in ("devices", "coordinator", "num_hosts", "host_index")}

    with caplog.at_level(logging.INFO, "colibri_jax"), pytest.raises(colibri_jax.ColibriError):
        function(tmp_path / "missing.gguf", **others)
    expected = {name: value for name, value in others.items() if value != SETTINGS[name][0]}
    assert chosen("\n".join(caplog.messages)) == expected


@pytest.mark.parametrize(("key", "text", "name", "value"), ALIASES)
def test_an_alias_sets_its_setting(config, key, text, name, value):
    for section in reversed(key.split(".")):
        text = {section: text}
    assert chosen_by_command("--config", config(yaml.safe_dump(text))) == {name: value}


def test_the_other_variables_are_read(config, monkeypatch):
    variables = {"CONFIG": config("threads = 3"), "MODEL": "./mine.gguf", "CTX_LEN": 128, "COLD_MMAP": 1}
    variables |= {"API_KEY": "secret", "ALLOW_HOSTS": "*", "ALLOW_ORIGINS": "*"}
    for name, value in variables.items():
        monkeypatch.setenv(f"COLIBRI_{name}", str(value))

    names = {"threads", "model", "context", "reader", "api_key", "allow_hosts", "allow_origins"}
    assert chosen_by_command().keys() == names


def test_a_keyword_beats_a_variable_which_beats_the_file(config, monkeypatch):
    path = config("context = 100\nbatch_size = 2\nkv_dtype = q8")
    monkeypatch.setenv("COLIBRI_CONTEXT", "110")
    monkeypatch.setenv("COLIBRI_BATCH_SIZE", "3")
    plan = make_plan(surface.SAMPLE, config=path, context=120, device="cpu")

    assert (plan.context, plan.batch_size, plan.kv_dtype) == (120, 3, "q8")


def test_the_planner_resolves_the_released_defaults(source_of):
    plan = make_plan(surface.SAMPLE, memory="1G", device="cpu")

    assert (plan.context, plan.batch_size, plan.kv_dtype) == (256, 1, "f16")
    assert (plan.budget_bytes, plan.reserve_bytes) == (2**30, 0)
    assert make_plan(source_of("llama"), device="cpu").kv_dtype == "f32"


def test_the_planner_takes_its_questions_as_keywords(source_of):
    questions = {"disk_rate": "500MB", "hosts": 2, "network_latency": "0.1ms", "network_rate": "1.1GB"}
    plan = make_plan(source_of("olmoe"), device="cpu", hot_layers=0, target_tok_s=20, remeasure=False, **questions)

    assert (plan.shares, plan.speed.disk_bytes_s, plan.advice.target.tok_s) == (2, 500e6, 20)


def test_the_sampling_options_keep_their_names_and_defaults(sample):
    defaults = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    defaults |= {"frequency_penalty": 0, "logit_bias": None, "stop": None}
    hot = {"max_tokens": 8, "temperature": 5, "seed": 1, "ignore_eos": True}

    assert sample.generate(PROMPT, **hot, **defaults).token_ids == sample.generate(PROMPT, **hot).token_ids
    assert sample.generate(PROMPT, **hot).token_ids != greedy(sample).token_ids
    assert sample.generate(PROMPT, **hot | {"temperature": 0}).token_ids == greedy(sample).token_ids
    assert list(sample.generate(PROMPT, max_tokens=2, logit_bias={7: 100}).token_ids) == [7, 7]


def test_an_ablations_spec_takes_every_released_key(tmp_path):
    """The spec is checked before its model is looked for."""
    spec = {"name": "all", "prompts": ["Why?"], "repeats": 1, "grid": True, "baseline": "none", "timeout_s": 60}
    spec |= {"quality": True, "quality_text": "The sky is blue.", "model": str(tmp_path / "missing.gguf")}
    spec["base"] = {"max_tokens": 4, "raw": True, "temperature": 0, "seed": 0, "trace": True, "memory_limit": "1G"}
    spec["vary"] = {"cache": ["cold", "warm", "hot"], "ctx_len": [64, "default"]}

    for workload in {"prompt_tokens": 16, "concurrency": 2}, {"rounds": 2, "raw": False}:
        with pytest.raises(colibri_jax.ModelError, match=r"missing\.gguf"):
            colibri_jax.ablate(spec | {"base": spec["base"] | workload}, out=tmp_path / "run")
