"""Encoders' folders, here and on the Hub. Every layout holds a tiny BERT, so that only the files differ."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from colibri_jax.errors import ModelError
from colibri_jax.models.registry import find_family
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.store.catalog import list_stores
from colibri_jax.store.importing.repair import find_damage, repair
from colibri_jax.store.locate import locate
from colibri_jax.store.progress import silent
from colibri_jax.store.sources import from_safetensors
from colibri_jax.store.sources.folder_layouts import read_layout
from colibri_jax.store.sources.from_safetensors import folder_source, folder_stamps
from tests.store.probes import flip
from tests.store.test_hub import hub  # noqa: F401
from tests.text.test_encoder_tokenizers import WORD_PIECES, bert, edit, xlm_roberta

GATE = Weight("gate", (1,), "trunk", {"safetensors": (Origin("joint_head.gate", (1,)),)})
OTHER_FORMS = [
    "pytorch_model.bin",
    "tf_model.h5",
    "onnx/model.onnx",
    "openvino/openvino_model.bin",
    "multilingual/model.safetensors",
    "multilingual/rl_agent_config.json",
    "multilingual/encoder/config.json",
    "2_Dense/pytorch_model.bin",
]
SIDE_FILES = {
    "bert": {
        "modules.json",
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
    },
    "laya": {"rl_agent_config.json"},
    "gliner2": {"config.json"},
    "clef": {"joint_head_config.json"},
}
POOLED = [{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "1_Pooling", "type": "a.Pooling"}]


def write(path, value):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(json.dumps(value))


def move(folder, subfolder, *names):
    (folder / subfolder).mkdir()
    for name in names:
        (folder / name).rename(folder / subfolder / name)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORD_PIECES), max_position_embeddings=32, **sizes)
    for part in (transformers.BertModel(config), bert()):
        part.save_pretrained(root / "plain")
    stack = [modules.Transformer(str(root / "plain")), modules.Pooling(32), modules.Dense(32, 16)]
    SentenceTransformer(modules=stack, device="cpu").save(str(root / "bert"), create_model_card=False)

    laya, gliner2, clef = (shutil.copytree(root / "plain", root / name) for name in ("laya", "gliner2", "clef"))
    move(laya, "encoder", "config.json")
    move(laya, "tokenizer", "tokenizer.json", "tokenizer_config.json")
    write(laya / "rl_agent_config.json", {"head_layers": 2})
    move(gliner2, "encoder_config", "config.json")
    write(gliner2 / "config.json", {"model_type": "extractor"})
    write(clef / "joint_head_config.json", {"layers": 1})
    save_file({"gate": np.array(0.25, np.float32)}, clef / "joint_head.safetensors")
    (clef / "model.safetensors").rename(clef / "model-00001-of-00001.safetensors")
    write(clef / "model.safetensors.index.json", {"weight_map": {"any": "model-00001-of-00001.safetensors"}})
    for name in SIDE_FILES:
        for file in OTHER_FORMS:
            write(root / name / file, "never read")
    return root


@pytest.fixture
def models(layouts, tmp_path, monkeypatch):
    family = find_family("bert", "safetensors", "")
    with_gate = replace(family, weights=lambda config: [*family.weights(config), GATE])
    monkeypatch.setattr(from_safetensors, "find_family", lambda name, *_: with_gate if name == "clef" else family)
    return shutil.copytree(layouts, tmp_path / "models")


def content(store):
    return store.outline.config, store.manifest.block_checksums, store.manifest.trunk_checksums, store.text()


@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_family_gets_the_encoders_config_and_the_side_files(layouts, name):
    layout = read_layout(layouts / name)
    assert (layout.family, layout.fields.get("model_type")) == (name, "bert")
    assert set(layout.fields.get("side_files")) == SIDE_FILES[name] | {"tokenizer_config.json"}
    for file in SIDE_FILES[name]:
        assert layout.fields.get("side_files")[file] == json.loads((layouts / name / file).read_text())


def test_further_tensors_join_under_their_prefix_and_a_scalar_is_a_vector(models, cold):
    assert folder_source(models / "bert", "bert").tensors["2_Dense/linear.weight"].shape == (16, 32)
    assert locate(models / "clef", cold).open().read_trunk()["gate"].tolist() == [0.25]


@pytest.mark.parametrize("keep_download", [0, 1 << 30])
@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_name_gives_the_folders_store_and_fetches_nothing_else(hub, models, cold, name, keep_download):  # noqa: F811
    local = locate(models / name, cold).open()
    located = locate(f"tiny/{name}", cold, keep_download=keep_download)
    assert (located.outline.config, located.outline.blocks) == (local.outline.config, local.outline.blocks)
    assert not [file for file in hub.fetched if file.endswith(".safetensors")]
    assert content(located.open()) == content(local)
    assert not set(OTHER_FORMS) & set(hub.sent)


@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_download_imports_again_offline(hub, models, cold, tmp_path, monkeypatch, name):  # noqa: F811
    online = locate(f"tiny/{name}", cold).open()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert content(locate(f"tiny/{name}", tmp_path / "other").open()) == content(online)


@pytest.mark.parametrize("name", ["tiny/bert", "tiny/laya", "models/bert", "models/laya"])
def test_a_repair_finds_the_tokenizer_and_all_weights(hub, models, cold, name):  # noqa: F811
    store = locate(name, cold, keep_download=0).open()
    flip(store.path / "tokenizer.json", 5)
    shutil.rmtree(store.path / "trunk")
    for block in store.outline.blocks:
        flip(store.arrays.chunk(block), 5)
    repair(store, find_damage(store, True, silent), silent)
    assert not find_damage(store, True, silent).labels


def test_what_transformers_left_in_the_cache_is_completed_before_a_plan(hub, models, cold):  # noqa: F811
    for file in ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download("tiny/bert", file)
    hub.fetched.clear()
    located, local = locate("tiny/bert", cold), locate(models / "bert", cold).open()
    assert located.outline.config == local.outline.config
    assert content(located.open()) == content(local)
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("bert", "1_Pooling/config.json"),
        ("bert", "2_Dense/model.safetensors"),
        ("bert", "config.json"),
        ("laya", "encoder/config.json"),
        ("laya", "tokenizer/tokenizer.json"),
        ("gliner2", "encoder_config/config.json"),
        ("clef", "joint_head_config.json"),
    ],
)
def test_each_file_has_a_stamp_of_its_own(models, cold, name, file):
    locate(models / name, cold).open()
    assert not list_stores(cold)[0].is_only_copy
    before = folder_stamps(models / name)
    (models / name / file).write_bytes((models / name / file).read_bytes() + b" ")
    assert {key for key, stamp in folder_stamps(models / name).items() if stamp != before[key]} == {file}
    assert list_stores(cold)[0].is_only_copy


@pytest.mark.parametrize(
    ("config", "listed", "family"),
    [
        ({"model_type": "qwen3"}, POOLED, "qwen3_embedder"),
        ({"model_type": "mistral"}, POOLED, "mistral_embedder"),
        ({"model_type": "qwen3"}, POOLED[:1], "qwen3"),
        ({"model_type": "qwen2", "auto_map": {"AutoModel": "own.Model"}}, POOLED, "qwen2"),
        ({"model_type": "granite"}, POOLED, "granite"),
    ],
)
def test_a_decoder_is_an_embedder_only_if_it_is_pooled_and_has_no_code(tmp_path, config, listed, family):
    write(tmp_path / "config.json", config)
    write(tmp_path / "modules.json", listed)
    write(tmp_path / "vocab.txt", "")
    layout = read_layout(tmp_path)
    assert layout.family == family
    if family == config["model_type"]:
        assert (layout.fields.values, list(folder_stamps(tmp_path))) == (config, ["config.json"])


def test_side_files_as_windows_and_early_releases_save_them_give_the_same_model(models, cold):
    folder = models / "bert"
    edit(folder / "sentence_bert_config.json", max_seq_length=9)
    before = content(locate(folder, cold).open())
    (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    for path in folder.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert content(locate(folder, cold).open()) == before


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        *(([POOLED[0], {"type": "Dense", "path": path}], "must name a folder") for path in ("..", "/a", "a/b", "a\0")),
        (POOLED * 9, "18 modules, and the limit is 16"),
        ({"path": ""}, "not a list of modules"),
        ([{"path": 1, "type": "Pooling"}], "not a list of modules"),
        ([{"path": "0_BERT", "type": "BERT"}], "starts with a module in 0_BERT"),
    ],
)
def test_a_bad_list_of_modules_is_refused(models, cold, listed, message):
    write(models / "bert/modules.json", listed)
    with pytest.raises(ModelError, match=message):
        locate(models / "bert", cold)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("bert", "2_Dense/model.safetensors", "2_Dense only as pytorch_model.bin"),
        ("laya", "encoder/config.json", "lacks encoder/config.json"),
        ("gliner2", "encoder_config/config.json", "lacks encoder_config/config.json"),
        ("clef", "joint_head.safetensors", "lacks joint_head.safetensors"),
    ],
)
def test_a_missing_file_is_named_before_any_download(hub, models, cold, name, file, message):  # noqa: F811
    (models / name / file).unlink()
    for model in (models / name, f"tiny/{name}"):
        with pytest.raises(ModelError, match=message):
            locate(model, cold)
    assert not [file for file in hub.fetched if not file.endswith(".json")]


@pytest.mark.parametrize("name", ["tiny/bert", "models/bert"])
def test_a_unigram_tokenizer_is_known_before_an_import_and_after_it(hub, models, cold, name):  # noqa: F811
    before = locate("models/bert", cold)
    xlm_roberta().save_pretrained(models / "bert")
    located = locate(name, cold)
    assert (before.outline.unigram_pieces, located.outline.unigram_pieces) == (0, len(WORD_PIECES))
    assert located.open().outline.unigram_pieces == len(WORD_PIECES)


def test_a_folder_without_weights_is_planned_from_its_configs(models, cold):
    whole = locate(models / "bert", cold).outline
    for path in (models / "bert").rglob("*.safetensors"):
        path.unlink()
    assert locate(models / "bert", cold, to_plan=True).outline.blocks == whole.blocks
