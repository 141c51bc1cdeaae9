"""The published decision models' configs, with the tensors that their own packages make of them, and no weights."""

import json
import math
import struct
from unittest.mock import MagicMock

import pytest

from colibri_jax.plan import make_plan
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.sources.from_safetensors import folder_source
from tests.encoders.tiny_deberta import V3, build_gliner2
from tests.encoders.tiny_laya import write_json

MODERNBERT = {
    "model_type": "modernbert",
    "hidden_activation": "gelu",
    "max_position_embeddings": 8192,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160000.0,
    "norm_eps": 1e-5,
}
LARGE = MODERNBERT | {"vocab_size": 50368, "hidden_size": 1024, "intermediate_size": 2624, "local_rope_theta": 10000.0}
LARGE |= {"num_hidden_layers": 28, "num_attention_heads": 16}
MMBERT = MODERNBERT | {"vocab_size": 256000, "hidden_size": 768, "intermediate_size": 1152, "local_rope_theta": 160000}
MMBERT |= {"num_hidden_layers": 22, "num_attention_heads": 12, "position_embedding_type": "sans_pos"}
UNCALIBRATED = {"head_layers": 2, "max_len": 1024, "head_max_len": 256, "act_costs": {"escalate": 0.5}}
ENGLISH = UNCALIBRATED | {
    "max_len": 512,
    "head_max_len": 192,
    "temperature": [1.6369030475616455, 1.2514300346374512, 1.983399510383606],
    "temperature_by_options": {
        "choice:2": 1.9063563346862793,
        "choice:3-5": 1.7601518630981445,
        "choice:6-10": 1.0000158548355103,
        "choice:11+": 0.10058280825614929,
        "score:3-5": 1.2514300346374512,
        "noul:2": 1.983399510383606,
    },
}
DEBERTA_LARGE = V3 | {
    "model_type": "deberta-v2",
    "vocab_size": 128011,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "max_position_embeddings": 512,
    "position_buckets": 256,
    "layer_norm_eps": 1e-7,
}
EXTRACTOR = {"architecture": "span", "counting_layer": "count_lstm", "max_width": 8, "token_pooling": "first"}


def save_header(folder, model, dtype, value_bytes):
    """A sparse model.safetensors. Gives the numbers of its tensors and of their values."""
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        start, end = end, end + value_bytes * tensor.numel()
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return len(header), end // value_bytes


def matched_config(folder, model, spare):
    """All values but those of the `spare` tensors must become weights."""
    source = folder_source(folder, "published")
    plan_conversion(source, None)
    needed = sum(tensor.numel() for name, tensor in model.state_dict().items() if not name.startswith(spare))
    assert sum(math.prod(weight.shape) for weight in source.family.weights(source.config)) == needed
    return source.config


@pytest.mark.parametrize(
    ("encoder", "agent", "counts", "many_choices_temperature"),
    [(LARGE, ENGLISH, (206, 421_293_830), 0.5), (MMBERT, UNCALIBRATED, (170, 321_908_998), 1.0)],
    ids=["laya", "multilingual"],
)
def test_laya_is_matched_whole_and_plans(encoder, agent, counts, many_choices_temperature, tmp_path):
    import torch
    import transformers
    from laya.common import DecisionModel

    write_json(tmp_path / "encoder/config.json", encoder)
    write_json(tmp_path / "rl_agent_config.json", agent)
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path / "encoder"))
        model = DecisionModel(body)
    assert save_header(tmp_path, model, "F16", 2) == counts
    config = matched_config(tmp_path, model, ("act_head.", "temperature"))
    assert config.temperature("choice", 11) == many_choices_temperature
    plan = make_plan(tmp_path, memory="800M", hot_layers=4)
    assert plan.context == agent["max_len"] and plan.cold_bytes and plan.kv_bytes == 0


def test_gliner2_is_matched_whole_and_plans(tmp_path):
    import torch
    import transformers

    write_json(tmp_path / "encoder_config/config.json", DEBERTA_LARGE)
    write_json(tmp_path / "config.json", EXTRACTOR | {"model_type": "extractor"})
    (tokenizer := MagicMock()).__len__.return_value = DEBERTA_LARGE["vocab_size"]
    with torch.device("meta"):
        model = build_gliner2(
            transformers.AutoConfig.from_pretrained(tmp_path / "encoder_config"), tokenizer, **EXTRACTOR
        )
    assert save_header(tmp_path, model, "F32", 4) == (419, 486_444_053)
    matched_config(tmp_path, model, ("span_rep.", "count_"))
    plan = make_plan(tmp_path, memory="1500M")
    assert plan.context == 4096 and plan.cold_bytes and plan.kv_bytes == 0
