"""Packing texts into steps, and an encoder's plans and traces."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax import BudgetError
from colibri_jax.api.model import runtime_of
from colibri_jax.engine.texts import Text
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.plan import make_plan
from tests.encoders import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.save_embedder(folder := tmp_path_factory.mktemp("embedder"), "modernbert", max_position_embeddings=8192)
    return folder


@pytest.fixture(scope="module")
def scheduler(folder):
    with colibri_jax.load(folder, chunk_tokens=256, hot_layers=1) as model:
        yield runtime_of(model).scheduler


def job_of(lengths, token=7):
    return EncoderJob([Text([(token + at) % 100 for at in range(length)], spans=[(0, length)]) for length in lengths])


def finish(scheduler, *jobs):
    scheduler.submit(jobs)
    steps = 0
    while scheduler.has_work:
        scheduler.step()
        steps += 1
    return steps


@given(st.lists(st.lists(st.integers(1, 128), max_size=6), min_size=1, max_size=3))
def test_any_mix_of_jobs_gives_each_text_its_own_bits(scheduler, lengths):
    jobs = [job_of(own, token) for token, own in enumerate(lengths)]
    steps = finish(scheduler, *jobs)
    assert steps <= 1 + sum(map(sum, lengths)) // 128  # Any step but the last is over half full.
    for token, (own, job) in enumerate(zip(lengths, jobs, strict=True)):
        assert job.has_ended and not job.error
        for length, output in list(zip(own, job.outputs, strict=True))[:2]:
            finish(scheduler, alone := job_of([length], token))
            np.testing.assert_array_equal(output, alone.outputs[0])


def test_a_short_job_does_not_wait_for_a_long_one_and_a_cancelled_one_stops(scheduler):
    scheduler.submit([long := job_of([128] * 50), short := job_of([100])])
    scheduler.step()
    scheduler.step()
    assert short.has_ended and not long.has_ended
    long.cancel()
    assert finish(scheduler) == 1
    assert long.has_ended and long.computed_tokens < 1000


def test_scratch_stays_borrowed_between_steps_and_goes_back_at_the_end(scheduler):
    accounts = scheduler.engine.tiers.ledger.accounts
    at_rest = accounts["scratch"]
    scheduler.submit([job_of([128] * 6)])
    scheduler.step()
    assert accounts["scratch"] > at_rest
    finish(scheduler)
    assert accounts["scratch"] == at_rest


def test_a_job_that_fails_does_so_alone(scheduler):
    bad = EncoderJob([Text([1, 2], marks=np.zeros((5, 1), np.int32), spans=[(0, 2)])])
    finish(scheduler, bad, good := job_of([5]))
    assert isinstance(bad.error, ValueError)
    assert good.has_ended and not good.error and good.outputs[0].any()


def test_a_text_beyond_the_usual_steps(folder):
    import torch
    import transformers

    tokens = np.random.default_rng(0).integers(5, 100, 4200).tolist()
    with colibri_jax.load(folder, context=4200) as model:
        found = model.embed([tokens], normalize=False)
    with torch.no_grad():
        wanted = transformers.AutoModel.from_pretrained(folder)(torch.tensor([tokens])).last_hidden_state.mean(1)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@given(st.integers(1, 8192), st.none() | st.integers(1, 4096), st.sampled_from(["jax", None]))
def test_a_planned_step_holds_the_longest_text(folder, context, chunk_tokens, kernels):
    from colibri_jax.plan.machine import Machine
    from colibri_jax.plan.planner import plan_for
    from colibri_jax.settings.schema import Settings
    from colibri_jax.store.locate import locate_with

    settings = Settings(context=context, chunk_tokens=chunk_tokens, kernels=kernels)
    plan = plan_for(locate_with(folder, settings, to_plan=True).outline, Machine(1 << 40, "", 0, 2), settings)
    assert plan.chunk_tokens >= plan.context == context
    assert plan.kv_bytes == 0 and plan.verdict == "fits"


def test_the_plan_speaks_of_texts(folder):
    plan = make_plan(folder, batch_size=4)
    assert plan.context == 128  # Where its publisher cuts, though it has more positions.
    assert "encode" in repr(plan) and "decode" not in repr(plan) and plan.speed.prefill_tok_s > 0
    assert any("no effect: batch_size" in warning for warning in plan.warnings)
    with pytest.raises(BudgetError, match="A text of 128 tokens takes"):
        colibri_jax.load(folder, memory="1M")


def test_a_trace_shows_each_layer_being_read(folder, tmp_path):
    with colibri_jax.load(folder, hot_layers=0, trace=tmp_path / "trace.jsonl") as model:
        before = model.embed(tiny.TEXTS)
        model.replan(hot_layers=None)
        np.testing.assert_array_equal(model.embed(tiny.TEXTS), before)
    events = (trace := colibri_jax.read_trace(tmp_path / "trace.jsonl")).to_pandas()
    assert "ablate" not in repr(trace)  # It takes no encoder.
    assert {0, 1, 2} <= set(events.layer.dropna())
