import json

import pytest
import tokenizers

import colibri_jax
from experiments.hostile_inputs import TRAPS
from tests import templates, tiny
from tests.serve.browsing import browser, open_tab, site, tab  # noqa: F401 (These are fixtures.)
from tests.serve.running import ScriptedServer, Server

# Granite's marks, with a switch for reasoning, and branches that certain messages make costly.
TEMPLATE = (
    "{% if tools %}<|start|>tools, called after <|tool_call|>\n{{ tools | tojson }}<|end|>{% endif %}"
    + "{% for word in style %}{{ word }}{% endfor %}"
    + TRAPS
    + tiny.CHAT_TEMPLATE
    + "{% if enable_thinking %}<think>\n{% endif %}"
)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "talker"
    tiny.save_hf(folder, "granitemoe", vocab_size=352, num_hidden_layers=3, max_position_embeddings=32768)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|tool_call|>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="session")
def library(talker):
    with colibri_jax.load(talker, context=1024) as model:
        yield model


@pytest.fixture(scope="session")
def server(talker):
    with Server("serve", talker, "--context", 1024, "--hot-layers", 1) as running:
        yield running


def save_reasoner(folder, family):
    """A model with the ways of Qwen3.5, and tokens to fill in the middle."""
    tiny.save_hf(folder, family, vocab_size=352, max_position_embeddings=32768)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]
    )
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(templates.REASONER)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6, "top_k": 20}))
    return folder


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    return save_reasoner(tmp_path_factory.mktemp("models") / "reasoner", "qwen3_5")


@pytest.fixture(scope="session")
def actor(reasoner):
    """A recurrent model that says what it is told to."""
    with ScriptedServer("serve", reasoner, "--context", 4096, "--alias", "gpt-5,claude") as running:
        yield running.says("")
