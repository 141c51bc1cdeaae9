"""What works on a CPU works on the emulated GPU, in three tiers, with the same results."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import colibri_jax
from colibri_jax import Edit
from tests import tiny
from tests.cuda.rig import PROMPT, SAMPLED, SMALL, answer_of, load
from tests.specimens import specimens

pytestmark = pytest.mark.usefixtures("gpu")


def on_both(source, ask, **settings):
    """What `ask` gives on the CPU, and on the GPU."""
    with colibri_jax.load(source, device="cpu", **SMALL | settings) as model:
        expected = ask(model)
    with load(source, 0.5, hot_layer_limit="40%", **settings) as model:
        return expected, ask(model)


def test_a_batch(moe):
    def ask(model):
        return [each.logprobs for each in model.generate_many([PROMPT[:9], PROMPT[9:], PROMPT[3:5]], **SAMPLED)]

    expected, found = on_both(moe, ask, batch_size=3)
    assert found == expected


@pytest.mark.parametrize("model_type", ["olmoe", "qwen3_next"])
def test_a_prefix_is_reused(tmp_path, model_type):
    tiny.save_hf(tmp_path, model_type)
    with load(tmp_path, 0.5) as model:
        first, again = (model.generate(PROMPT, **SAMPLED) for _ in range(2))
    assert again.logprobs == first.logprobs
    assert first.cached_tokens == 0 and again.cached_tokens > len(PROMPT) / 2


def test_windows_that_are_trimmed_give_the_cpus_bits(tmp_path):
    tiny.save_hf(tmp_path, "gpt_oss", max_position_embeddings=2048)

    def ask(model):
        assert model._engine.cache.needs_snapshots
        return model.generate(PROMPT * 11, **SAMPLED).logprobs

    expected, found = on_both(tmp_path, ask, context=2048)
    assert found == expected


def test_matrices_are_leased_again_after_the_experts(tmp_path):
    specimen = specimens()["nemotron_h"]
    specimen.saved(tmp_path, next(shape for shape in specimen.shapes if shape.get("moe_latent_size")))
    with colibri_jax.load(tmp_path, device="cpu", **SMALL) as model:
        expected = answer_of(model)
    with load(tmp_path, 0, hot_layers=0) as model:
        assert any(model._engine.store.outline.late_blocks) and model.plan.cold_bytes
        assert answer_of(model) == expected


def test_a_session_that_the_gpu_saved_goes_on_on_the_cpu_and_on_the_gpu(moe, tmp_path):
    with load(moe, 0.5, sessions=tmp_path) as model:
        first = model.generate(PROMPT, **SAMPLED)
    for device in "cpu", "gpu":
        with load(moe, device=device, sessions=tmp_path) as model:
            again = model.generate(PROMPT, **SAMPLED)
        assert (again.cached_tokens, again.logprobs) == (len(PROMPT) - 1, first.logprobs)


def test_a_draft_on_the_cpu_speculates_for_the_gpu(moe):
    expected, found = on_both(moe, lambda model: model.generate(PROMPT[:5], max_tokens=24, ignore_eos=True), draft=moe)
    assert found.logprobs == expected.logprobs
    assert found.backend.endswith("cuda") and found.accepted_tokens > 0


def test_taps_and_interventions(moe):
    def ask(model):
        found = [model.hidden_states(PROMPT[:9]), *model.routing(PROMPT[:9])]
        with model.intervene(
            after_layer=lambda layer, x, positions: x * (1 + (layer == 1)), masked_experts={2: [0, 1, 2]}
        ):
            found += [model.logits(PROMPT[:9]), model.generate(PROMPT[:3], **SAMPLED).logprobs]
        with model.intervene(masked_experts={2: [0, 1, 2]}):
            found.append(model.generate(PROMPT[:3], **SAMPLED).logprobs)
        with model.intervene(*(Edit.scale(point, 0.5) for point in ("heads", "router_logits", "expert_outputs"))):
            found += [model.logit_lens(PROMPT[:9]).top_logprobs, model.activations(PROMPT[:9], "attention_output")[1]]
        return [*found, model.logits(PROMPT[:9])]

    for expected, found in zip(*on_both(moe, ask), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_the_trace_has_the_cpus_uses_and_agrees_with_the_counters(moe, tmp_path):
    def traced(name, **settings):
        with load(moe, trace=tmp_path / name, speculation=False, **settings) as model:
            model.generate(PROMPT[:5], **SAMPLED)
            counted = model.counters()
        lines = pd.read_json(tmp_path / name, lines=True)
        return lines[lines.source.notna()], counted

    (expected, _), (found, counted) = traced("cpu", device="cpu"), traced("gpu", gpu_share=0.5, hot_layer_limit="30%")
    assert sorted(zip(found.token, found.block, strict=True)) == sorted(
        zip(expected.token, expected.block, strict=True)
    )
    assert set(found.tier) == {"device", "host", "disk"}
    assert found["bytes"].sum() == counted["used_bytes"]
    assert found[found.source == "disk"]["bytes"].sum() == counted["missed_bytes"]
    assert (tmp_path / "gpu").read_text().count('"event":"promote"') > 10


def test_uses_that_take_no_lease_are_counted_all_the_same(moe, tmp_path):
    used = []
    for trace in None, tmp_path / "trace":
        with load(moe, gpu_layers=2, trace=trace, speculation=False) as model:
            model.generate([5], **SAMPLED)
            used.append(model.counters()["used_bytes"])
    assert used[0] == used[1]


def test_preferring_cached_experts_misses_less(moe):
    missed = []
    for prefer_cached in 0, 1:
        with load(moe, 0.4, hot_layer_limit="25%", prefer_cached=prefer_cached, speculation=False) as model:
            model.generate([5], **SAMPLED | {"max_tokens": 30})
            missed.append(model.counters()["missed_bytes"])
    assert missed[1] < 0.8 * missed[0]


def test_two_gpus_share_the_experts_and_give_the_cpus_answer(moe):
    def logprobs(*flags):
        answer = "run", moe, "--prompt", "Why?", "--max-tokens", "8", "--ignore-eos", "--context", "64", "--json"
        command, environment = [sys.executable, "-m", "experiments.emulator"], os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
        done = subprocess.run([*command, *answer, *flags], env=environment, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)["logprobs"]

    assert logprobs("--devices", "2", "--gpu-layers", "1") == logprobs("--device", "cpu")
