"""GGUF files that are laid out otherwise than llama.cpp's converter does by default, or that describe a variant."""

import gguf
import numpy as np
import pytest

from colibri_jax.errors import ModelError
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.sources import ollama
from colibri_jax.store.sources.from_gguf import gguf_source
from colibri_jax.store.sources.gguf_header import read_gguf
from colibri_jax.store.sources.source import read_floats, read_rows
from tests import tiny
from tests.models.checks import TOKENS, logits

MXFP4 = gguf.GGMLQuantizationType.MXFP4
OLLAMA_GPT_OSS = {
    "context_length": 256,
    "block_count": 2,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "expert_count": 6,
    "expert_used_count": 2,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": 20,
    "rope.freq_base": 1000.0,
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 64,
}
OLLAMA_NAMES = {
    "lm_head": "output",
    "model.embed_tokens": "token_embd",
    "model.layers": "blk",
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_out",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
    **{f"mlp.experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate_up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
}


def write(path, architecture, keys, tensors):
    """A tensor of bytes is MXFP4 under the number that Ollama first gave it."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        full_key = key if key.startswith("prism.") else f"{architecture}.{key}"
        writer.add_key_value(full_key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=MXFP4 if values.dtype == np.uint8 else None)
        if values.dtype == np.uint8:
            writer.tensors[0][name].dtype = 4
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def fused(tensors, whole, parts):
    tensors = dict(tensors)
    for first in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        tensors[first.replace(parts[0], whole)] = np.concatenate(pieces)
    return tensors


@pytest.fixture(scope="module")
def llama(originals, tmp_path_factory):
    """The path, the keys and the tensors of a usual file, which has biases."""
    path = tiny.save_gguf(originals / "llama", tmp_path_factory.mktemp("usual") / "llama.gguf")
    metadata = read_gguf(path).metadata
    keys = {key.removeprefix("llama."): value for key, value in metadata.items() if key.startswith("llama.")}
    return path, keys, tiny.gguf_weights(path)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """The oracle's logits, and the tensors as Ollama has them from OpenAI's own layout."""
    folder, tensors = tmp_path_factory.mktemp("gpt_oss"), {}
    oracle = tiny.logits_of(tiny.save_hf(folder, "gpt_oss"), TOKENS)
    for name, values in tiny.hf_weights(folder).items():
        for theirs, ours in OLLAMA_NAMES.items():
            name = name.replace(theirs, ours)
        tensors[name] = values.transpose(0, 2, 1) if values.ndim == 3 else values
    return oracle, fused(tensors, "attn_qkv", ("attn_q", "attn_k", "attn_v"))


def test_fused_tensors_lists_of_counts_and_towers_change_no_bit(llama, tmp_path):
    usual, keys, tensors = llama
    tensors = fused(fused(tensors, "attn_qkv", ("attn_q", "attn_k", "attn_v")), "ffn_up", ("ffn_gate", "ffn_up"))
    towers = dict.fromkeys(("v.blk.0.attn_q.weight", "a.conv.weight", "mm.0.weight"), np.ones(4, np.float32))
    lists = {"attention.head_count": [4, 4], "attention.head_count_kv": [0, 2], "feed_forward_length": [96, 96]}
    neutral = {"attention.causal": True, "logit_scale": 0.0, "swiglu_clamp_exp": [0.0, 0.0]}
    path = write(tmp_path / "fused.gguf", "llama", keys | lists | neutral, tensors | towers)
    np.testing.assert_array_equal(logits(path), logits(usual))
    assert gguf_source([path]).config.is_multimodal


def test_ollamas_gpt_oss_agrees_with_transformers(gpt_oss, tmp_path):
    oracle, tensors = gpt_oss
    np.testing.assert_allclose(logits(write(tmp_path / "m.gguf", "gptoss", OLLAMA_GPT_OSS, tensors)), oracle, atol=1e-4)
    labelled = {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    assert ollama.usual_tokenizer(labelled)["tokenizer.ggml.pre"] == "gpt-4o"


def test_ollamas_first_mxfp4_becomes_ggmls_and_is_not_left_in_place(gpt_oss, tmp_path):
    tensors, name = gpt_oss[1], "blk.0.ffn_down_exps.weight"
    usual = gguf.quantize(np.ascontiguousarray(tensors[name]), MXFP4).reshape(-1, 3 * 17)
    groups = usual.reshape(-1, 17)
    values = np.hstack([groups[:, 1:] & 15, groups[:, 1:] >> 4])
    early = np.hstack([groups[:, :1], values[:, ::2] | values[:, 1::2] << 4]).reshape(6, 64, -1)
    path = write(tmp_path / "m.gguf", "gptoss", OLLAMA_GPT_OSS, tensors | {name: early})
    source = gguf_source([path])
    np.testing.assert_array_equal(read_rows(source.tensors[name], 70, 9), usual[70:79])
    np.testing.assert_array_equal(read_floats(source.tensors[name], 70, 9), gguf.dequantize(usual[70:79], MXFP4))
    conversion = plan_conversion(source, None)
    assert [conversion.matrices[layer, 0, "down"].is_in_one_piece for layer in (0, 1)] == [False, True]


def test_ollamas_keys_for_mistral_3_mean_what_llama_cpps_do(llama, tmp_path):
    _, keys, tensors = llama

    def config(scaling, others):
        named = {f"rope.scaling.{key}": value for key, value in scaling.items()} | others
        return gguf_source([write(tmp_path / "m.gguf", "mistral3", keys | named, tensors)]).config

    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    usual = config(yarn | {"yarn_beta_fast": 2.0, "yarn_log_multiplier": 1.0}, {"attention.temperature_scale": 0.5})
    assert config(yarn | {"beta_fast": 2.0, "mscale_all_dim": 1.0}, {"rope.scaling_beta": 0.5}) == usual
    assert (usual.rope.gain, usual.query_growth) == (1, 0.5)
    assert config({"factor": 0.0, "beta_fast": 0.0}, {}) == config({}, {})
    assert config(yarn | {"yarn_attn_factor": 1.5}, {}).rope.gain == 1.5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        ("attention.causal", False),
        ("attention.scale", 0.5),
        ("attention.max_alibi_bias", 8.0),
        ("final_logit_softcapping", 30.0),
        ("swiglu_clamp_shexp", [0.0, 7.0]),
        ("attention.head_count_kv", [1, 2]),
    ],
)
def test_a_key_that_the_family_would_ignore_is_refused_by_name(llama, tmp_path, key, value):
    _, keys, tensors = llama
    with pytest.raises(ModelError, match=f"{key} .*not supported"):
        gguf_source([write(tmp_path / "m.gguf", "llama", keys | {key: value}, tensors)])


def test_a_scale_beside_a_weight_is_refused_by_name(llama, tmp_path):
    _, keys, tensors = llama
    path = write(tmp_path / "m.gguf", "llama", keys, tensors | {"blk.0.attn_q.scale": np.ones(1, np.float32)})
    with pytest.raises(ModelError, match=r"blk\.0\.attn_q\.scale"):
        plan_conversion(gguf_source([path]), None)
