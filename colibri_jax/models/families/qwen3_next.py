"""Qwen3-Next, Qwen3.5 and Qwen3.6: mostly gated DeltaNet, now and then gated attention, and a gated shared expert."""

from dataclasses import replace
from functools import partial

from colibri_jax.models import decoder
from colibri_jax.models.config import Config, Delta, config_from_hf, layers_of_kind
from colibri_jax.models.families import qwen
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields, GgufHeader


def from_hf(fields: Fields, is_routed: bool, is_fused: bool = False) -> Config:
    fields = fields.with_defaults(head_dim=256, partial_rotary_factor=0.25, norm_topk_prob=True, intermediate_size=1)
    config, interval = config_from_hf(fields), fields.count("full_attention_interval", 4)
    usual = [index for index in range(config.layers) if (index + 1) % interval]
    delta = Delta(
        layers=layers_of_kind(fields, "layer_types", "linear_attention", config.layers, usual),
        heads=fields.count("linear_num_value_heads"),
        key_heads=fields.count("linear_num_key_heads"),
        key_width=fields.count("linear_key_head_dim"),
        value_width=fields.count("linear_value_head_dim"),
        taps=fields.count("linear_conv_kernel_dim"),
        is_fused=is_fused,
    )
    config = replace(config, delta=delta, qk_norm="head", has_attention_gate=True, norms_add_one=True)
    if not is_routed:
        return config
    shared = fields.count("shared_expert_intermediate_size")
    return replace(qwen.with_experts(config, fields), shared_width=shared, has_shared_gate=True)


def from_gguf(header: GgufHeader, is_tiled: bool) -> Config:
    config, fields = qwen.from_gguf(header), header.fields
    heads = fields.count("ssm.time_step_rank")
    delta = Delta(
        layers=tuple(index for index in range(config.layers) if f"blk.{index}.ssm_conv1d.weight" in header.shapes),
        heads=heads,
        key_heads=fields.count("ssm.group_count"),
        key_width=fields.count("ssm.state_size"),
        value_width=fields.count("ssm.inner_size") // heads,
        taps=fields.count("ssm.conv_kernel"),
        is_tiled=is_tiled,
    )
    return replace(
        config, delta=delta, qk_norm="head", has_attention_gate=True, has_shared_gate=bool(config.shared_width)
    )


_NAMES = Names(shared="mlp.shared_expert", gguf_norm="post_attention_norm")

FAMILIES = tuple(
    decoder.family(
        name,
        gguf,
        partial(from_hf, is_routed=is_routed, is_fused=is_next),
        partial(from_gguf, is_tiled=not is_next),
        _NAMES,
    )
    for name, gguf, is_routed, is_next in (
        ("qwen3_next", "qwen3next", True, True),
        ("qwen3_5", "qwen35", False, False),
        ("qwen3_5_moe", "qwen35moe", True, False),
    )
)
