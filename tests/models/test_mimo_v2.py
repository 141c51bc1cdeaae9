"""MiMo-V2 as its repositories spell it, which transformers does not."""

import json

import numpy as np
import pytest

from tests import tiny
from tests.models.checks import TOKENS, logits

TILE = 16
SHAPE = tiny.SHAPE | {"head_dim": 48, "v_head_dim": 32, "sliding_window_size": 9}
SHAPE |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
AS_MODULE = {
    "layer_types": ["sliding_attention", "full_attention"],
    "mlp_layer_types": ["sparse", "dense"],
    "rms_norm_eps": 0.01,
    "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 300.0}}
    | {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}},
}
AS_PUBLISHED = {
    "model_type": "mimo_v2",
    "attention_projection_layout": "fused_qkv",
    "hybrid_layer_pattern": [1, 0],
    "moe_layer_freq": [1, 0],
    "rms_norm_eps": None,
    "layernorm_epsilon": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "swa_rope_theta": 50.0,
}


def round_to_fp8(model, random):
    import torch

    for parameter in model.parameters():
        parameter.copy_(parameter.to(torch.float8_e4m3fn))


@pytest.mark.parametrize("is_fp8", [False, True])
def test_fused_inputs_lie_whole_in_floats_and_shard_by_shard_in_fp8(tmp_path, is_fp8):
    import safetensors.torch
    import torch

    model = tiny.save_random(tmp_path, "mimo_v2_flash", SHAPE | AS_MODULE, adjust=round_to_fp8)
    tensors, shards = safetensors.torch.load_file(tmp_path / "model.safetensors"), 2 if is_fp8 else 1
    for prefix in "model.layers.0.self_attn", "model.layers.1.self_attn":
        parts = [tensors.pop(f"{prefix}.{part}_proj.weight").reshape(shards, -1, 64) for part in "qkv"]
        fused = torch.cat(parts, dim=1).reshape(-1, 64)
        tensors[f"{prefix}.qkv_proj.weight"] = fused.to(torch.float8_e4m3fn) if is_fp8 else fused
        if is_fp8:
            tensors[f"{prefix}.qkv_proj.weight_scale_inv"] = torch.ones(len(fused) // TILE, 64 // TILE)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    quantization = {"quant_method": "fp8", "weight_block_size": [TILE, TILE]} if is_fp8 else None
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | AS_PUBLISHED | {"quantization_config": quantization}))
    np.testing.assert_allclose(logits(tmp_path), tiny.logits_of(model, TOKENS), atol=1e-4)
