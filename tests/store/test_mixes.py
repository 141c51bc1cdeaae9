"""`--quantize` for a whole model and by part."""

import logging
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import colibri_jax
from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.settings.mixes import parse_mix
from colibri_jax.settings.schema import Settings
from colibri_jax.store.importing.precision import with_mix
from colibri_jax.store.importing.repair import find_damage, repair
from colibri_jax.store.locate import locate
from tests import tiny
from tests.store.probes import edit_json, flip, python, stored_weights

TOKENS = list(range(1, 40))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    tiny.save_hf(folder, "granitemoe", dtype="bfloat16", tie_word_embeddings=False, **tiny.WIDE)
    return folder


def encodings_by_role(outline):
    found = defaultdict(set)
    for block in outline.blocks:
        found[block.role] |= {part.packing.encoding for part in block.parts}
    return ["+".join(sorted(found[role])) for role in ("expert", "dense", "embedding", "output")]


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        (" Q8_0", "q8_0"),
        ("dense = q8_0, Experts=Q4_K", "experts=q4_k,dense=q8_0"),
        ("output=q8_0,q4_k", "q4_k,output=q8_0"),
    ],
)
def test_every_spelling_of_a_mix_names_one_store(wide, cold, written, canonical):
    assert Settings.parse({"quantize": written}).quantize == canonical
    assert locate(wide, cold, written).path.name.startswith(f"{wide.name}-{canonical}-")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("q3_k", "Cannot quantize to 'q3_k'"),
        ("q4_k,", "Cannot quantize to ''"),
        ("expert=q4_k", "'expert' is not a part.*experts, dense"),
        ("=q4_k", "'' is not a part"),
        ("dense=q4_k,dense=q8_0", "two encodings for dense"),
        ("q4_k,q8_0", "two encodings for the whole model"),
    ],
)
def test_a_bad_mix_is_told_why(written, message):
    with pytest.raises(SettingsError, match=message):
        Settings.parse({"quantize": written})


@pytest.mark.parametrize(
    ("mix", "expected", "most_error"),
    [
        ("q4_k", ["q4_k+q6_k", "q4_k+q6_k", "q4_k", "q6_k"], 0.075),
        ("q5_k,output=q8_0", ["q5_k+q6_k", "q5_k+q6_k", "q5_k", "q8_0"], 0.04),
        ("q6_k", ["q6_k"] * 4, 0.02),
        ("experts=q4_k,dense=q8_0", ["q4_k", "q8_0", "q8_0", "q8_0"], 0.075),
        ("experts=q6_k", ["q6_k", "bf16", "bf16", "bf16"], 0.02),
    ],
)
def test_each_part_gets_its_encoding_as_the_config_alone_foretells(wide, tmp_path, cold, mix, expected, most_error):
    plain, store = locate(wide, cold, None).open(), locate(wide, cold, mix).open()
    assert encodings_by_role(store.outline) == expected
    originals = stored_weights(plain)
    for path, array in stored_weights(store).items():
        assert np.linalg.norm(array - originals[path]) <= most_error * np.linalg.norm(originals[path]), path
    foretold = locate(shutil.copy(wide / "config.json", tmp_path), cold, mix, to_plan=True).outline
    assert foretold.blocks == store.outline.blocks == with_mix(plain.outline, parse_mix(mix)).blocks


def test_q4_k_raises_the_layers_that_llama_quantize_does(wide, tmp_path, cold):
    shutil.copy(wide / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=24)
    blocks = locate(tmp_path, cold, "q4_k", to_plan=True).outline.blocks
    raised = {(block.layer, part.name) for block in blocks for part in block.parts if part.packing.encoding == "q6_k"}
    layers = (0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23)
    assert raised == {(None, "output"), *((layer, name) for layer in layers for name in ("attn_v", "down"))}


def test_rows_that_256_does_not_divide_fall_back_with_a_notice_for_each_case(tmp_path, cold, caplog):
    tiny.save_hf(tmp_path / "odd", "llama", intermediate_size=40)
    store = locate(tmp_path / "odd", cold, "q4_k").open()
    assert encodings_by_role(store.outline) == ["", "f32+q5_0+q8_0", "q5_0", "q8_0"]
    notices = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    cases = {notice.split("stored as ")[1].split(" needs")[0] for notice in notices}
    assert (len(notices), cases) == (4, {"q5_0: q4_k", "q8_0: q6_k", "f32: q4_k", "f32: q6_k"})


def test_parts_that_are_not_named_may_be_quantized_already(models, cold):
    path = tiny.save_gguf(models / "moe", models / "half.gguf", lambda name: "q4_0" if "exps" in name else "f16")
    assert encodings_by_role(locate(path, cold, "dense=q8_0").outline) == ["q4_0", "q8_0", "", "q8_0"]
    with pytest.raises(SettingsError, match=r"already quantized.*dense=q8_0"):
        locate(path, cold, "q8_0")


def test_a_mix_that_names_nothing_in_the_model_is_refused(originals, cold):
    with pytest.raises(SettingsError, match="has no part that --quantize experts=q4_k names"):
        locate(originals / "llama", cold, "experts=q4_k")


def test_weights_that_are_not_finite_are_named(wide, tmp_path, cold):
    path = shutil.copytree(wide, tmp_path / "bad") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"][7, 7] = torch.nan
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"lm_head.weight .* not finite"):
        locate(path.parent, cold, "q4_k").open()


def test_a_mixed_store_is_repaired_and_runs(wide, cold):
    store = locate(wide, cold, mix := "experts=q6_k,dense=q8_0").open()
    flip(store.extents(len(store.outline.blocks) - 1)[0].path, 5)
    damage = find_damage(store, True, lambda *_: None)
    assert len(damage.blocks) == 1
    repair(store, damage, lambda *_: None)
    logits = []
    for quantize in (None, mix):
        with colibri_jax.load(wide, cold_dir=cold, quantize=quantize) as model:
            logits.append(np.asarray(model.logits(TOKENS)))
    assert 0 < np.linalg.norm(logits[1] - logits[0]) < 0.1 * np.linalg.norm(logits[0])


def test_quantizing_stays_within_the_imports_bound(tmp_path, cold):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 16, "num_attention_heads": 8}
    tiny.save_hf(tmp_path / "large", "granitemoe", dtype="bfloat16", **shape)
    code = """
from colibri_jax.machine.memory import peak_rss_bytes, rss_bytes
located = locate(args[0], Path(args[1]), "experts=q4_k,dense=q8_0")
before = rss_bytes()
located.open()
print(peak_rss_bytes() - before, located.import_bytes)
"""
    output, errors = python(code, tmp_path / "large", cold).communicate()
    assert not errors
    added, bound = map(int, output.split())
    assert added < bound
