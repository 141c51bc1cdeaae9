"""Programs as the manual and the notebooks write them."""

import io
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import colibri_jax
from tests.released import surface
from tests.released.models import ANSWER_TOKENS, PROMPT, SETTINGS, greedy, recorded

LAYERS, EXPERTS, TOP_K, WIDTH = 2, 6, 2, 64  # Of the tiny olmoe.
ANSWER = recorded("answers")["olmoe"]["token_ids"]

# The classes of docs/notebooks.md, which also note what they are handed.
PLUGINS = """
import colibri_jax

calls = {"Counting.record": [], "Counting.expect": [], "Again": [], "Again.record": [], "Again.guess": []}


class Counting(colibri_jax.Policy):
    def record(self, stage, shares, tokens, now):
        calls["Counting.record"].append((stage, shares.copy(), tokens, now))
        self.worth[stage] += shares * tokens

    def expect(self, stage, shares, tokens):
        calls["Counting.expect"].append((stage, shares.copy(), tokens))


class Again(colibri_jax.Prefetcher):
    def __init__(self, layers, experts):
        calls["Again"].append((layers, experts))
        self.last = {}

    def record(self, layer, chosen):
        calls["Again.record"].append((layer, chosen.copy()))
        self.last[layer] = chosen[-1]

    def guess(self, layer, lookahead):
        calls["Again.guess"].append((layer, lookahead.copy()))
        return self.last.get(layer, [])
"""
OWN = {"policy": "released_plugins:Counting", "prefetcher": "released_plugins:Again"}
CACHED = {"hot_layers": 0, "cache_size": "300K"}


@pytest.fixture
def plugin_calls(tmp_path, monkeypatch):
    """Puts the module in the working folder, and gives what one of its methods has been called with."""
    (tmp_path / "released_plugins.py").write_text(PLUGINS)
    monkeypatch.chdir(tmp_path)
    yield lambda method: sys.modules["released_plugins"].calls[method]
    sys.modules.pop("released_plugins", None)


@pytest.fixture(scope="module")
def model(source_of):
    with colibri_jax.load(source_of("olmoe"), **SETTINGS) as model:
        yield model


def test_plugins_are_handed_what_the_manual_says(source_of, model, plugin_calls):
    with colibri_jax.load(source_of("olmoe"), **SETTINGS, **CACHED, **OWN) as streamed:
        assert list(greedy(streamed).token_ids) == ANSWER
        blocks = list(streamed.blocks())
    routing = np.asarray(model.routing(PROMPT).experts)

    assert plugin_calls("Again") == [(LAYERS, EXPERTS)]
    for layer in range(LAYERS):
        chosen = next(chosen for own, chosen in plugin_calls("Again.record") if own == layer)
        np.testing.assert_array_equal(chosen, routing[layer])
    assert {lookahead.shape[1] for _, lookahead in plugin_calls("Again.guess")} == {TOP_K}

    visits = [call for call in plugin_calls("Counting.record") if blocks[call[0]][0]["role"] == "expert"]
    for layer, (stage, shares, tokens, _) in enumerate(visits[:LAYERS]):
        assert [(block["layer"], block["expert"]) for block in blocks[stage]] == [(layer, e) for e in range(EXPERTS)]
        assert tokens == len(PROMPT)
        np.testing.assert_allclose(shares * tokens, np.bincount(routing[layer].ravel(), minlength=EXPERTS))
    times = [now for *_, now in visits]
    assert times == sorted(times)
    assert times[-1] - times[LAYERS - 1] == pytest.approx(ANSWER_TOKENS - 1)


def test_a_policy_class_is_told_of_earlier_processes(source_of, tmp_path):
    expected = []

    class Expecting(colibri_jax.Policy):
        def expect(self, stage, shares, tokens):
            expected.append((len(self.worth[stage]), len(shares), tokens > 0))

    settings = SETTINGS | CACHED | {"heat_profile": True, "heat_file": tmp_path / "own.routing"}
    with colibri_jax.load(source_of("olmoe"), **settings) as first:
        greedy(first)
    with colibri_jax.load(source_of("olmoe"), **settings, policy=Expecting, prefetcher=colibri_jax.Prefetcher) as later:
        assert list(greedy(later).token_ids) == ANSWER
    assert (EXPERTS, EXPERTS, True) in expected


def test_plugins_are_flags_of_a_run(sample, plugin_calls):
    flags = [*surface.FLAGS, "--hot-layers", 0, "--policy", OWN["policy"], "--prefetcher", OWN["prefetcher"]]
    answer = surface.json_of("run", surface.SAMPLE, *flags, "--prompt", "Why?", "--max-tokens", 4)

    assert answer["token_ids"] == list(sample.generate("Why?", max_tokens=4).token_ids)
    assert plugin_calls("Counting.record")
    assert plugin_calls("Again.record")


def test_a_trace_is_replayed_through_a_plugin(plugin_calls):
    rows = surface.json_of("trace", "replay", surface.SAMPLE_TRACE, "--policy", OWN["policy"], "--size", "50%")
    assert plugin_calls("Counting.record")

    replay = colibri_jax.read_trace(surface.SAMPLE_TRACE).replay([sys.modules["released_plugins"].Counting], ["50%"])
    assert list(replay) == rows
    assert "Counting" in json.dumps(rows)


def test_an_ablation_runs_plugins_in_its_trials(plugin_calls, tmp_path):
    base = {"max_tokens": 3, "context": 64, "hot_layers": 0, "prefetcher": OWN["prefetcher"]}
    spec = {"base": base, "vary": {"policy": [OWN["policy"]]}, "prompts": ["Why?"], "repeats": 1, "baseline": "none"}
    report = colibri_jax.ablate(spec, tmp_path / "run", model=surface.SAMPLE)

    assert [trial["status"] for trial in report.trials] == ["ok"]
    files = ["spec.yaml", "code/released_plugins.py", "report.html", "report.csv", "trials.csv"]
    assert [name for name in files if not (report.path / name).is_file()] == []
    assert json.loads((report.path / "run.json").read_text()).keys() >= {
        *("version", "versions", "machine", "available_bytes", "variants")
    }
    row = json.loads((report.path / "rows.jsonl").read_text().splitlines()[0])
    assert row.keys() >= {"variant", "repeat", "status", "figures", "requests", "output_hash", "reader", "plan"}
    assert row["figures"].keys() >= {
        *("ready_s", "load_s", "first_ttft_s", "second_ttft_s", "mean_token_ms", "median_token_ms", "p95_token_ms"),
        *("idle_rss_bytes", "peak_rss_bytes", "cgroup_peak_bytes", "gpu_peak_bytes", "weights_bytes"),
        *("kv_bytes", "runtime_bytes", "scratch_bytes", "swap_bytes", "major_faults", "read_bytes", "hit_rate"),
        *("kernel_read_bytes", "reads", "median_read_ms", "p95_read_ms", "other_traffic_bytes"),
    }


def test_a_store_is_converted_checked_and_removed(source_of, tmp_path):
    cold = ["--cold-dir", tmp_path]
    store = Path(surface.colibri("convert", source_of("llama"), *cold).output.strip())
    block = next(store.glob("blocks-*/*/c.0.0"))
    whole = block.read_bytes()
    block.write_bytes(bytes(len(whole)))

    assert surface.colibri("doctor", store, *cold, "--device", "cpu", "--deep").status == 1
    surface.colibri("doctor", store, *cold, "--device", "cpu", "--repair")
    assert block.read_bytes() == whole
    assert surface.colibri("models", *cold, "--remove", store.name).status == 0
    assert not store.exists()


def test_a_plans_config_file_runs(tmp_path):
    config = tmp_path / "plan.yaml"
    assert surface.colibri("plan", surface.SAMPLE, *surface.FLAGS, "--write-config", config).status == 0

    with colibri_jax.load(config=config) as model:
        assert model.plan.context == 64
        assert list(greedy(model).token_ids) == recorded("answers")["tiny-v1"]["token_ids"]


def test_the_ways_to_ask_agree(model, sample):
    assert [list(each.token_ids) for each in model.generate_many([PROMPT], max_tokens=2)] == [ANSWER[:2]]
    answer = sample.generate([{"role": "user", "content": "Why?"}], max_tokens=4)
    stream = sample.stream("Why?", max_tokens=4)

    assert "".join(stream) == answer.text
    assert (stream.completion.token_ids, answer.finish_reason) == (answer.token_ids, "length")
    decision = sample.decide("Why?", ["a", "b"])
    assert decision.choice == max("ab", key=decision.probabilities.get)
    assert decision.logprobs["a"] == pytest.approx(float(sample.logprobs("Why?", ["a"])[0].sum()), abs=1e-4)


def test_a_chat_resumes_a_released_session(tmp_path, monkeypatch):
    session = tmp_path / "trip" / "chat.json"
    session.parent.mkdir(mode=0o700)
    session.write_bytes((surface.CHECKPOINTS / "session-v1" / "chat.json").read_bytes())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Why?\n/exit\nNever asked.\n")))
    flags = ["--device", "cpu", "--no-speculation", "--no-heat-profile", "--sessions", tmp_path, "--max-tokens", 2]

    assert surface.colibri("chat", surface.SAMPLE, *flags, "--session", "trip").status == 0
    messages = json.loads(session.read_text())["messages"]
    assert [each["content"] for each in messages if each["role"] == "user"] == ["Why is the sky blue?", "Why?"]


def test_looking_inside(model):
    logits = model.logits(PROMPT)
    logprobs = np.asarray(jax.nn.log_softmax(np.asarray(logits)))[np.arange(len(PROMPT) - 1), PROMPT[1:]]

    assert isinstance(logits, jax.Array)
    np.testing.assert_array_equal(model.logits([PROMPT], positions=[-1]), np.asarray(logits)[None, -1:])
    assert model.perplexity(PROMPT) == pytest.approx(np.exp(-logprobs.mean()), rel=1e-4)
    assert model.hidden_states(PROMPT, layers=[1]).shape == (1, len(PROMPT), WIDTH)
    assert model.routing(PROMPT).weights.shape == (LAYERS, len(PROMPT), TOP_K)
    assert model.counters().keys() >= {
        *("used_bytes", "missed_bytes", "read_bytes", "reads", "wasted_bytes", "evicted_bytes", "promoted_bytes"),
        *("demoted_bytes", "wait_s", "weights_bytes", "kv_bytes"),
    }


def test_blocks_and_the_store(model):
    blocks = model.blocks().to_pandas()
    block = next(row for row in model.blocks() if row["role"] == "expert")

    assert set(blocks.columns) >= {"block", "role", "layer", "expert", "bytes", "tier", "hot"}
    assert (set(blocks.role), blocks.expert.nunique()) == ({"embedding", "output", "dense", "expert"}, EXPERTS)
    assert model.dequantize(block["block"]).keys() == {"gate", "up", "down"}
    np.testing.assert_array_equal(model.resident(block["block"]), model.store.block(block["block"]).read().result())
    assert block["bytes"] in model.store.arrays
    assert model.store.trunk["layers.0.router"].shape == (EXPERTS, WIDTH)
    assert (model.store.path / "manifest.json").is_file()


def test_an_intervention_is_handed_each_layers_output(model):
    handed, hidden_states = [], np.asarray(model.hidden_states(PROMPT))

    def note(layer, hidden, positions):
        handed.append((layer, np.array(hidden), np.array(positions)))
        return hidden

    with model.intervene(after_layer=note):
        assert model.generate(PROMPT, max_tokens=1).altered
    assert [layer for layer, *_ in handed] == list(range(LAYERS))
    for layer, hidden, positions in handed:
        np.testing.assert_array_equal(hidden, hidden_states[layer])
        np.testing.assert_array_equal(positions, np.arange(len(PROMPT)))
    with model.intervene(masked_experts=dict(enumerate(np.array([[0, 1], [0, 1]])))):
        assert np.asarray(model.routing(PROMPT).experts).min() == 2


def test_the_pure_functions_agree_with_the_engine(model):
    params = model.params(jnp.float32)
    logits = jax.jit(jax.vmap(colibri_jax.forward, (None, 0)))(params, np.array([PROMPT]))
    np.testing.assert_allclose(logits[0], model.logits(PROMPT), atol=1e-4)

    @jax.jit
    def with_experts(x):
        routing = colibri_jax.route(params, 0, x)
        outputs = jax.vmap(lambda index: colibri_jax.expert(params, 0, index, x), out_axes=1)(jnp.arange(EXPERTS))
        chosen = jnp.take_along_axis(outputs, routing.experts[..., None], axis=1)
        return x + (routing.weights[..., None] * chosen).sum(axis=1)

    before = model.hidden_states(PROMPT, before_experts=True)[0]
    np.testing.assert_allclose(with_experts(before), model.hidden_states(PROMPT)[0], atol=1e-4)


def test_an_export_is_read_back_with_the_released_config_too(model, tmp_path):
    """The folder's metadata is replaced by what the release wrote there, to stand for one of its exports."""
    model.export(tmp_path / "export", jnp.float32)
    path, released = tmp_path / "export" / "_CHECKPOINT_METADATA", recorded("export")
    metadata = json.loads(path.read_text())
    assert surface.kinds_of(metadata["custom_metadata"]).keys() >= surface.kinds_of(released["olmoe"]).keys()

    path.write_text(json.dumps(metadata | {"custom_metadata": released["olmoe"]}))
    params = colibri_jax.read_params(tmp_path / "export")
    logits = jax.jit(colibri_jax.forward)(params, np.array(PROMPT))
    np.testing.assert_allclose(logits, model.logits(PROMPT), atol=1e-4)


def test_a_placement_is_a_function_a_list_or_a_dictionary(source_of):
    with colibri_jax.load(source_of("olmoe"), **SETTINGS) as model:
        hot = [not (row["role"] == "expert" and row["layer"] > 0) for row in model.blocks()]
        for placement in (
            lambda block: "disk" if block.role == "expert" and block.layer > 0 else "host",
            ["host" if is_hot else "disk" for is_hot in hot],
            {index: "device" for index, is_hot in enumerate(hot) if is_hot},
        ):
            assert model.replan(placement=placement).verdict == "tiered"
            assert [row["hot"] for row in model.blocks()] == hot
            defaults = dict.fromkeys(["reserve", "tiering", "hot_layers", "hot_layer_limit", "cache_size", "placement"])
            assert model.replan(memory="1G", **defaults).verdict == "fits"


def test_progress_and_a_budget_that_is_too_small(source_of, tmp_path):
    calls = []
    with pytest.raises(colibri_jax.BudgetError) as refusal:
        colibri_jax.load(surface.SAMPLE, **SETTINGS, memory="1M")
    assert refusal.value.needed_bytes > 2**20

    colibri_jax.load(source_of("llama"), **SETTINGS, cold_dir=[tmp_path], progress=lambda *c: calls.append(c)).close()
    assert calls
    assert all(isinstance(stage, str) and 0 <= done <= total for stage, done, total in calls)
