"""Encoders beside a server's main model, in one budget."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan import footprint
from colibri_jax.plan.companions import beside, locate_companions, share_out, with_least_for_all
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.configuration import configure
from colibri_jax.settings.schema import Serving, Settings
from colibri_jax.store.blocks import cut_blocks
from colibri_jax.store.locate import locate
from tests.encoders.tiny_laya import save_laya
from tests.plan.outlines import DENSE, MACHINE, MOE


@pytest.fixture(scope="module")
def decider(tmp_path_factory):
    return save_laya(tmp_path_factory.mktemp("models") / "decider")


@pytest.fixture(scope="module")
def encoders(decider):
    """Of about 50 MiB and 1 GiB."""

    def widened(name, hidden_width):
        config = replace(outline.config, hidden_width=hidden_width)
        weights = (weight for weight in outline.family.weights(config) if weight.role != "trunk")
        return replace(outline, name=name, config=config, blocks=cut_blocks((weight, "f32") for weight in weights))

    outline = locate(decider).outline
    return [widened("small", 20_000), widened("large", 400_000)]


def planned(main, encoders, **settings):
    shares = share_out(main, encoders, MACHINE, Settings(**settings))
    return plan_for(main, beside(MACHINE, shares), Settings(**settings)), shares


@given(main=st.sampled_from([DENSE, MOE]), memory=st.integers(1, 24 * 1024))
def test_all_stay_within_one_budget_or_the_least_for_all_is_named(encoders, main, memory):
    plan, shares = planned(main, encoders, memory=memory * MIB)
    least_bytes = planned(main, encoders, memory=0)[0].least_budget_bytes
    assert with_least_for_all(plan).least_budget_bytes == least_bytes
    assert (plan.verdict == "too-small") == (memory * MIB < least_bytes)
    assert plan.predicted_peak_bytes <= max(memory * MIB, least_bytes)
    taken_bytes = sum(share.companion.nbytes for share in shares)
    assert least_bytes > plan_for(main, MACHINE, Settings()).least_budget_bytes
    assert plan.runtime_bytes > MACHINE.process_bytes + taken_bytes
    assert all(share.plan.predicted_peak_bytes <= share.plan.budget_bytes for share in shares)


@pytest.mark.parametrize(("spare_gib", "expected"), [(0, [False, False]), (1, [True, False]), (16, [True, True])])
def test_a_companion_is_resident_if_that_is_cheap(encoders, spare_gib, expected):
    least_bytes = planned(MOE, encoders, memory=0)[0].least_budget_bytes
    plan, shares = planned(MOE, encoders, memory=least_bytes + spare_gib * GIB)
    assert [each.is_resident for each in plan.companions] == [not share.plan.cold_bytes for share in shares] == expected
    assert f"large, {'resident' if expected[1] else 'streamed'}" in str(plan)
    assert [each["model"] for each in plan.to_json()["companions"]] == ["small", "large"]


def test_the_main_models_settings_do_not_reach_a_companion(encoders, tmp_path):
    own = {"context": 100, "hot_layers": 20, "quantize": "q4_0", "trace": tmp_path, "chunk_tokens": 16}
    _, shares = planned(DENSE, encoders, threads=3, **own)
    for share in shares:
        assert (share.plan.context, share.plan.threads) == (512, 3)
        assert all(getattr(share.settings, name) is None for name in own)


def test_an_encoders_server_keeps_no_room_for_answers(encoders, monkeypatch):
    before = [footprint.server_bytes(each, Settings(), Serving()) for each in (encoders[0], DENSE)]
    monkeypatch.setattr(footprint, "GRAMMAR_CHECK_BYTES", 0)
    assert footprint.server_bytes(encoders[0], Settings(), Serving()) == before[0]
    assert footprint.server_bytes(DENSE, Settings(), Serving()) < before[1]


def test_a_language_model_and_a_second_of_one_name_are_refused(dense, decider):
    for names, words in (([dense], "is a language model"), ([decider, decider], "Two of the models")):
        with pytest.raises(SettingsError, match=words):
            locate_companions(Serving(with_models=tuple(map(str, names))), Settings(), MOE)


@pytest.mark.parametrize(
    "text", ["with = a/b, https://u:secret@localhost/c", "with_models:\n - a/b\n - https://u:secret@localhost/c"]
)
def test_a_file_names_companions_and_the_log_hides_their_passwords(tmp_path, text, caplog):
    (tmp_path / "file").write_text(text)
    with caplog.at_level("INFO", "colibri_jax"):
        serving = configure({"config": tmp_path / "file"}, "a test", serves=True).serving
    assert serving.with_models == ("a/b", "https://u:secret@localhost/c")
    assert "a/b, https://localhost/c" in caplog.text
