import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax import SettingsError
from colibri_jax.lab.ablations.spec import read_spec
from colibri_jax.lab.ablations.variants import answer_key, variants_of
from tests.store.probes import ROOT

SPEC = "model: a/b\nbase: {ctx_len: 99, memory: 1.5g}\nvary:\n  hot_layers: [0, '1,3', all]\n  prefetch: [on, off]\n"


def read(tmp_path, text, **how):
    (tmp_path / "spec.yaml").write_text(text, **how)
    return read_spec(tmp_path / "spec.yaml")


def names(**spec):
    return [(each.name, each.baseline) for each in variants_of(read_spec({"model": "a/b", **spec}))]


def test_each_setting_varies_alone_or_in_a_grid(tmp_path):
    untiered, *alone = variants_of(spec := read(tmp_path, SPEC))
    assert spec == read(tmp_path, SPEC, encoding="utf-8-sig", newline="\r\n")
    quiet = {"context": 99, "speculation": False, "prefix_reuse": False, "device": "cpu"}
    assert (untiered.settings, alone[1].settings) == (
        quiet | {"tiering": False},
        quiet | {"memory": "1536M", "hot_layers": [1, 3]},
    )
    assert [each.name for each in alone][2:] == ["hot_layers=all", "prefetch=on", "prefetch=off"]
    assert len(variants_of(read(tmp_path, SPEC + "grid: yes"))) == 1 + 3 * 2


def test_a_baseline_has_its_variant_s_workload_and_is_not_run_twice():
    assert names(vary={"hot_layers": [2, "all"]}) == [(f"hot_layers={n}", "hot_layers=all") for n in (2, "all")]
    assert names(vary={"prompt_tokens": [8, 16]})[2:] == [
        (f"prompt_tokens={n}", f"untiered, prompt_tokens={n}") for n in (8, 16)
    ]
    assert names(vary={"pin": [True]}, baseline="none") == [("pin=on", None)]


def test_what_varies_is_switched_on_and_only_placement_must_keep_the_answer():
    vary = {"draft": ["c/d"], "prefix_reuse": [True], "prompt_tokens": [100], "kv_dtype": ["q8"]}
    draft, reuse, long, kv = variants_of(read_spec({"model": "a/b", "vary": vary, "baseline": "none"}))
    assert [(each.settings["speculation"], each.settings["prefix_reuse"]) for each in (draft, reuse)] == [
        (1, 0),
        (0, 1),
    ]
    assert long.settings["context"] == 132
    assert answer_key(draft) == answer_key(reuse) not in (answer_key(long), answer_key(kv))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPEC + "repeat: 2", "no key repeat .*line 6.*Did you mean repeats"),
        (SPEC + "memory: 1G", "put it under base or vary"),
        (SPEC + "  hot_layer: [1]", "line 6.*Did you mean hot_layers"),
        (SPEC + "  promt_tokens: [1]", "Did you mean prompt_tokens"),
        (SPEC + "  memory: 1G", "needs a list"),
        (SPEC + "  memory: [1G, 1024M]", "1024M twice"),
        (SPEC + "  memory: [lots]", "not a size.*line 6"),
        (SPEC + "  layers.hot.count: [1]", "repeats hot_layers"),
        (SPEC + "model: c/d", "given twice"),
        (SPEC + "cache: tepid", "not one of cold, warm, hot"),
        (SPEC + "rounds: 3\nraw: yes", "Leave out prompt_tokens and raw"),
        (SPEC + f"  context: {list(range(1, 100))}\ngrid: true", "594 variants"),
        (SPEC + "baseline: {policy: null}", "baseline.policy has no value"),
        ("model: a/b", "varies nothing"),
        ("model: a/b\nvary: hot_layers", "vary is a section"),
        ("vary: {pin: [on]}", "names no model"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        read(tmp_path, text)


values = st.sampled_from([None, True, 0, 3, "all", "50%", "2G", "cold", [1, 2], "lru", "a b", {}, 1.5])
keys = st.sampled_from(["hot_layers", "hot_layer_limit", "memory_limit", "cache", "policy", "trace", "seed", "x"])
texts = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip)


@given(st.dictionaries(keys, values, max_size=1), st.dictionaries(keys, st.lists(values, max_size=2), max_size=2))
def test_any_spec_is_refused_or_reads_back_from_its_run_folder(tmp_path_factory, base, vary):
    try:
        spec = read_spec({"model": "a/b", "base": base, "vary": {"pin": [False], **vary}})
    except SettingsError:
        return
    assert read(tmp_path_factory.getbasetemp(), spec.to_yaml()) == spec
    assert len({variant.name for variant in variants_of(spec)}) == len(variants_of(spec))


@given(st.lists(texts, min_size=1, max_size=3))
def test_prompts_come_through_as_they_are(tmp_path_factory, prompts):
    spec = read_spec({"model": "a/b", "prompts": prompts, "vary": {"pin": [False]}})
    assert read(tmp_path_factory.getbasetemp(), spec.to_yaml()).method.prompts == tuple(prompts)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/specs/*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_specs_compare_something(path):
    assert len(variants_of(read_spec(path))) > 1


def test_a_gpu_is_used_only_where_the_spec_asks_for_one():
    def devices(vary):
        return [each.settings["device"] for each in variants_of(read_spec({"model": "a/b", "vary": vary}))]

    assert devices({"hot_layers": [0]}) == ["cpu", "cpu"]
    assert devices({"gpu_layers": [0, 2]}) == ["gpu", "cpu", "gpu"]
