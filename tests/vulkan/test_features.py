"""What works on a CPU works with experts on the device, with the same results."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import colibri_jax
from colibri_jax import Edit
from experiments.gpu.report import verdicts
from tests.cli.test_commands import colibri
from tests.cuda.rig import PROMPT, SAMPLED, SMALL
from tests.engine.test_one_call import step
from tests.serve.running import Server
from tests.vulkan.test_tiers import NO_REUSE, load, on_device

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def on_both(source, ask, **settings):
    with colibri_jax.load(source, **SMALL | settings) as model:
        expected = ask(model)
    with load(source, 0.5, hot_layer_limit="40%", **settings) as model:
        return expected, ask(model)


def test_a_batch_a_draft_and_a_prefix(moe, pose):
    def ask(model):
        batch = model.generate_many([PROMPT[:9], PROMPT[9:], PROMPT[3:5]], **SAMPLED)
        alone = model.generate(PROMPT[9:], max_tokens=24, ignore_eos=True)
        assert alone.accepted_tokens and alone.cached_tokens
        return [each.logprobs for each in (*batch, alone)]

    pose("own")
    expected, found = on_both(moe, ask, batch_size=3, draft=moe)
    assert found == expected


def test_taps_and_interventions(moe, pose):
    def ask(model):
        found = [model.hidden_states(PROMPT[:9])]
        with model.intervene(masked_experts={2: [0, 1, 2]}):
            found.append(model.generate(PROMPT[:3], **SAMPLED).logprobs)
        with model.intervene(*(Edit.scale(point, 0.5) for point in ("router_logits", "expert_outputs"))):
            return [*found, model.logits(PROMPT[:9])]

    pose("own")
    for expected, found in zip(*on_both(moe, ask), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_the_trace_has_the_cpus_uses_and_agrees_with_the_counters(moe, pose, tmp_path):
    def traced(name, share=None, **settings):
        with load(moe, share, trace=tmp_path / name, speculation=False, **settings) as model:
            model.generate(PROMPT[:5], **SAMPLED)
            counted = model.counters()
        lines = pd.read_json(tmp_path / name, lines=True)
        return lines[lines.source.notna()], counted

    pose("own")
    (expected, _), (found, counted) = traced("cpu", device="cpu"), traced("gpu", 0.5, hot_layer_limit="30%")
    uses = [sorted(zip(each.token, each.block, strict=True)) for each in (found, expected)]
    assert uses[0] == uses[1] and set(found.tier) == {"device", "host", "disk"}
    assert found["bytes"].sum() == counted["used_bytes"]
    assert found[found.source == "disk"]["bytes"].sum() == counted["missed_bytes"]
    assert '"event":"promote"' in (tmp_path / "gpu").read_text()


def test_the_servers_metrics_have_the_device(moe):
    with Server("serve", moe, "--device", "vulkan", "--max-tokens", 4) as server:
        assert server.chat(messages=[{"role": "user", "content": "why"}]).usage
        assert server.metric("weights_bytes", tier="device") > 0


def test_the_gpu_checks_rehearsal_passes(tmp_path):
    command = [sys.executable, "-m", "experiments.gpu", "--rehearse", "--device", "vulkan", "--out", tmp_path / "out"]
    done = subprocess.run([*command, "--rows", "ram", "prompt"], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out").read_text())
    assert [row["row"] for row in results["rows"]] == ["ram", "prompt"] and len(results["checks"]) == 11


def test_each_row_is_held_to_its_target():
    figures = {"cpu": {"tok_s": 10}, "device": {"tok_s": 20}, "ram": {"tok_s": 19}, "prompt": {"tok_s": 5}}
    figures |= {"peer, device": {"tok_s": 20}, "peer, ram": {"tok_s": 1}}
    assert [each.is_met for each in verdicts(defaultdict(dict, figures), is_vulkan=True)] == [True, False, None]


@pytest.mark.real_model
def test_granite_has_the_same_logits_with_none_some_and_all_of_its_experts_on_the_device(pose, watched):
    settings = {"quantize": "q8_0", "context": 128, "heat_profile": False} | NO_REUSE
    with colibri_jax.load(GRANITE, **settings) as model:
        tokens = model.tokenize("The sky is blue because", raw=True)
        steps = [tokens, *([token] for token in tokens * 2)]
        expected = [step(model, each) for each in steps]
        answer = model.generate(tokens, max_tokens=8, temperature=0)

    pose("own")
    for gpu_memory, expert_counts in ("1M", [0]), ("200M", range(1, 768)), ("1500M", [768]):
        watched.peak_bytes = 0
        with colibri_jax.load(GRANITE, device="vulkan", gpu_memory=gpu_memory, **settings) as model:
            held = on_device(model)
            for each, logits in zip(steps, expected, strict=True):
                np.testing.assert_array_equal(step(model, each), logits)
            assert len(held) in expert_counts and watched.peak_bytes <= model.plan.vulkan.budget_bytes
            assert bool(on_device(model) - held) == (gpu_memory == "200M")

    flags = "--quantize", "q8_0", "--device", "vulkan", "--gpu-memory", "300M", "--memory", "1G", "--context", 128
    asked = "--prompt", "The sky is blue because", "--raw", "--max-tokens", 8, "--temperature", 0, "--json"
    result = json.loads(colibri("run", GRANITE, *flags, *asked)[0])
    assert (result["logprobs"], result["backend"]) == (answer.logprobs, f"{answer.backend}+vulkan")
    assert result["peak_rss_bytes"] < 1 << 30 and result["disk_read_bytes"]
