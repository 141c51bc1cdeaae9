import json

import pytest
import tokenizers

import colibri_jax
from experiments.hostile_inputs import TRAPS
from tests import tiny
from tests.serve.running import Server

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
