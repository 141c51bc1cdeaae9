import json

import pytest
import tokenizers

from colibri_jax.errors import ModelError
from colibri_jax.text.sources.from_folder import text_from_folder
from colibri_jax.text.tokenizer import Tokenizer

CONFIG = "tokenizer_config.json"


@pytest.fixture
def copy(trained):
    return tokenizers.Tokenizer.from_str(trained.to_str())


@pytest.fixture
def read(tmp_path, copy):
    """Saves `copy` and more files as an editor on Windows would, and reads the folder."""

    def read(files):
        for name, content in ({"tokenizer.json": copy.to_str()} | files).items():
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_text(text, encoding="utf-8-sig")
        return text_from_folder(tmp_path)

    return read


def test_a_folder_may_have_no_tokenizer(tmp_path):
    assert text_from_folder(tmp_path) is None


def test_a_sentencepiece_model_alone_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(ModelError, match=r"tokenizer\.model but no tokenizer\.json"):
        text_from_folder(tmp_path)


def test_stop_ids_come_from_every_place_that_names_one(read):
    files = {
        "generation_config.json": {"eos_token_id": [10, 11]},
        "config.json": {"eos_token_id": 0, "text_config": {"eos_token_id": 13}},
        CONFIG: {"eos_token": {"content": "<|im_end|>"}},
    }
    assert read(files).stop_ids == (0, 3, 10, 11, 13)


def test_a_model_that_cannot_stop_is_warned_of(read, caplog):
    assert read({}).stop_ids == ()
    assert "no end-of-sequence token" in caplog.text


def test_the_newest_place_for_a_template_wins(read):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    assert read({}).chat_template is None
    assert read({CONFIG: {"chat_template": "plain"}}).chat_template == "plain"
    assert read({CONFIG: {"chat_template": named}}).chat_template == "named"
    assert read({"chat_template.json": {"chat_template": "json"}}).chat_template == "json"
    assert read({"chat_template.jinja": "jinja"}).chat_template == "jinja"


def test_template_variables_come_from_both_files(read):
    files = {
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "</s>"},
        CONFIG: {"eos_token": "<|im_end|>", "pad_token": None, "add_bos_token": False},
    }
    assert read(files).special_tokens == {"bos_token": "<s>", "eos_token": "<|im_end|>"}


@pytest.mark.parametrize("length", [1, 20])
def test_saved_truncation_and_padding_are_switched_off(read, copy, trained, length):
    copy.enable_truncation(8)
    copy.enable_padding(length=8)
    assert Tokenizer(read({})).encode(" sky" * length) == trained.encode(" sky" * length).ids


@pytest.mark.parametrize(
    ("processor", "configured", "bos"),
    [("$A", False, []), ("$A", True, [0]), ("<s> $A", True, [0]), ("<s> $A </s>", None, [0])],
)
def test_a_prompt_gets_at_most_one_bos_and_never_eos(read, copy, trained, processor, configured, bos):
    copy.post_processor = tokenizers.processors.TemplateProcessing(processor, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = Tokenizer(read({CONFIG: {"bos_token": "<s>", "add_bos_token": configured}}))
    assert tokenizer.encode("sky") == bos + trained.encode("sky").ids


def test_a_message_cannot_spell_a_special_token_that_was_saved_as_normalized(read, copy):
    copy.add_special_tokens([tokenizers.AddedToken("<|late|>", normalized=True, special=True)])
    tokenizer = Tokenizer(read({"chat_template.jinja": "{{ messages[0].content }}"}))
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "<|late|>"}])) == "<|late|>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"model": '),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}}),
        (CONFIG, []),
        (CONFIG, {"chat_template": 7}),
        ("generation_config.json", {"eos_token_id": "</s>"}),
        ("chat_template.json", ""),
    ],
)
def test_a_damaged_file_is_named(read, name, content):
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        read({name: content})


def test_a_dangling_link_is_not_taken_for_an_absent_file(read, tmp_path):
    (tmp_path / "generation_config.json").symlink_to(tmp_path / "pruned")
    with pytest.raises(ModelError, match=r"Cannot read .*generation_config\.json"):
        read({})
