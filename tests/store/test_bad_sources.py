"""A source that cannot be run gets one clear message, before anything is written."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from colibri_jax.errors import ModelError
from colibri_jax.store.locate import locate
from tests import tiny
from tests.store.probes import edit_json

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def refused(cold):
    def check(model, message):
        with pytest.raises(ModelError, match=message):
            locate(model, cold, None)
        assert not cold.exists()

    return check


def edit_tensors(path, changes):
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.parametrize(("model", "file"), [("moe.gguf", "moe.gguf"), ("llama", f"llama/{SHARD}")])
def test_a_truncated_file_is_named(models, refused, model, file):
    os.truncate(models / file, (models / file).stat().st_size - 100)
    refused(models / model, f"{file} is truncated")


def test_foreign_files_and_folders_are_told_what_to_pass(models, tmp_path, refused):
    refused(models / "moe/tokenizer.json", "is not a GGUF")
    refused(models / "moe/model.safetensors", "Pass its folder")
    refused(models, "such as .*moe.gguf")
    refused("", "name is empty")
    (tmp_path / "manifest.json").write_text('{"name": "a web page"}')
    refused(tmp_path, "is not a store")
    (models / "moe/model.safetensors").rename(models / "moe/pytorch_model.bin")
    refused(models / "moe", "no .safetensors files")


@pytest.mark.parametrize("typed", ["models/moee", "./models/moee", "models/moe.ggu"])
def test_a_mistyped_path_gets_a_suggestion_and_not_the_hub(models, refused, monkeypatch, typed):
    monkeypatch.setattr("colibri_jax.store.download.hub.find", lambda *_: pytest.fail("asked the Hub"))
    monkeypatch.chdir(models.parent)
    refused(typed, "There is no file or folder .* Did you mean .*models/moe")


def test_a_missing_shard_is_named(models, refused):
    (models / "llama" / SHARD).unlink()
    refused(models / "llama", SHARD)


def test_a_missing_or_renamed_part_of_a_gguf_is_named(models, refused):
    first = tiny.save_gguf(models / "moe", models / "split.gguf", split=2)
    (models / "split-00002-of-00002.gguf").unlink()
    refused(first, "split-00002-of-00002.gguf is missing")
    refused(first.rename(models / "alone.gguf"), "a model of 2 parts")


@pytest.mark.parametrize("name", ["../moe/model.safetensors", "{models}/moe/model.safetensors", "config.json"])
def test_an_index_cannot_lead_outside_its_folder(models, refused, name):
    (models / "llama" / SHARD).unlink()  # A whole series of shards needs no index.
    edit_json(models / "llama/model.safetensors.index.json", weight_map={"x": name.format(models=models)})
    refused(models / "llama", "must be a .safetensors file beside it")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' model, which is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantization_config \(awq\)"),
        ({"intermediate_size": 64}, r"input_linear.weight .* has the shape \(6, 192, 64\)"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0 changes the model's arithmetic"),
        ({"is_causal": False}, "is_causal = False changes"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta = 0.1 changes"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2.input_layernorm"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1.* does not use"),
    ],
)
def test_a_config_that_does_not_describe_the_weights_is_refused(models, refused, changes, message):
    edit_json(models / "moe/config.json", **changes)
    refused(models / "moe", message)


def test_only_tensors_that_change_nothing_may_go_unused(models, cold, refused):
    path = models / "moe/model.safetensors"
    edit_tensors(path, {"lm_head.weight": torch.ones(300, 64), "model.rotary_emb.inv_freq": torch.ones(8)})
    assert locate(models / "moe", cold, None).outline.config.tied_embedding
    edit_tensors(path, {"model.layers.0.self_attn.q_norm.weight": torch.ones(16)})
    refused(models / "moe", "q_norm.weight, which")


def test_an_unsupported_encoding_is_named(models, refused):
    tiny.save_hf(models / "wide", "llama", **tiny.WIDE)
    path = tiny.save_gguf(models / "wide", models / "q8_1.gguf")
    data = bytearray(path.read_bytes())
    data[data.index(b"token_embd.weight") + len("token_embd.weight") + 20] = 9  # The type, after two axes.
    path.write_bytes(data)
    refused(path, "token_embd.weight .* is Q8_1")
    edit_tensors(models / "moe/model.safetensors", {"model.norm.weight": torch.ones(64, dtype=torch.int8)})
    refused(models / "moe", "model.norm.weight .* is I8")


def test_a_refused_tokenizer_leaves_no_half_store(models, cold):
    (models / "moe/tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        locate(models / "moe", cold, None).open()
    assert not any(path.is_dir() for path in cold.iterdir())
