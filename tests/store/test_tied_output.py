"""A tied config beside an output matrix of the model's own."""

import pytest
from safetensors.torch import load_file, save_file

from colibri_jax.store.sources.from_safetensors import folder_source
from tests import tiny


@pytest.mark.parametrize("factor", [1, 2])
def test_only_an_output_matrix_that_differs_from_the_tied_embedding_is_warned_of(tmp_path, caplog, factor):
    tiny.save_hf(tmp_path, "llama", tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, path)
    assert folder_source(tmp_path, "tiny").config.tied_embedding
    assert ("lm_head.weight, which differs" in caplog.text) == (factor != 1)
