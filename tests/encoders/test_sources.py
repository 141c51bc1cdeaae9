"""What an encoder's store takes from its source, seen in its answers."""

from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import colibri_jax
from colibri_jax.notation.sizes import MIB
from colibri_jax.plan import footprint
from colibri_jax.store.importing import building
from tests.encoders import tiny
from tests.store.probes import ROOT, python
from tests.text.test_encoder_tokenizers import edit

MEASURE_TOKENIZER = """
import re
from colibri_jax.machine.memory import trim_heap
from colibri_jax.text.sources.encoders.from_folder import encoder_text_from_folder
from colibri_jax.text.tokenizer import Tokenizer

def status_bytes(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

before = status_bytes("VmRSS")
spec = encoder_text_from_folder(Path(args[0]), {}, False)
import_bytes = status_bytes("VmHWM") - before
trim_heap()
before = status_bytes("VmRSS")
tokenizer = Tokenizer(spec)
print(import_bytes, status_bytes("VmRSS") - before)
"""


def test_the_committed_embedder_opens_and_gives_its_vector():
    # By sentence-transformers, from the folder that the store was imported from.
    expected = [-0.318953, -0.39279, -0.641938, 0.036001, 0.452675, 0.354527]
    with colibri_jax.load(ROOT / "checkpoints/tiny-embedder") as model:
        np.testing.assert_allclose(model.embed("the Bird is fast!", prompt_name="query"), expected, atol=2e-5)


def test_do_lower_case_spares_special_tokens_as_in_sentence_transformers(tmp_path):
    as_cased, text = tiny.save_embedder(tmp_path, num_hidden_layers=1), "The BIRD [SEP] is fast"
    edit(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(text)
    assert not np.allclose(expected, as_cased.encode(text), atol=1e-3)
    with colibri_jax.load(tmp_path) as model:
        np.testing.assert_allclose(model.embed(text), expected, atol=2e-5)


@pytest.mark.real_model
def test_a_large_unigram_tokenizer_takes_about_the_memory_that_plans_allow():
    path, pieces = (
        Path(hf_hub_download("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "tokenizer.json")),
        250_002,
    )
    imported, kept = map(int, python(MEASURE_TOKENIZER, path.parent).communicate()[0].split())
    json_bytes = path.stat().st_size
    for_import = building.TOKENIZER_FACTOR * json_bytes + building.UNIGRAM_PIECE_BYTES * pieces
    for_run = footprint.TOKENIZER_BYTES_PER_JSON_BYTE * json_bytes + footprint.UNIGRAM_PIECE_BYTES * pieces
    assert for_import - 100 * MIB < imported <= for_import
    assert for_run - 100 * MIB < kept <= for_run


def test_an_encoders_export_is_read_back(tmp_path):
    with colibri_jax.load(ROOT / "checkpoints/tiny-embedder") as model:
        model.export(tmp_path / "export")
        params, read = model.params(), colibri_jax.read_params(tmp_path / "export")
    assert (read.model_type, read.config) == ("bert", params.config)
    jax.tree.map(np.testing.assert_array_equal, read.weights, params.weights)
