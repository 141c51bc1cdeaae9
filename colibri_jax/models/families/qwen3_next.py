"""Qwen3-Next, Qwen3.5 and Qwen3.6: mostly gated DeltaNet, now and then gated attention, and a gated shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import qwen
from colibri_jax.models.family import MAX_LAYERS, Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention, delta
from colibri_jax.models.mixers.delta import Delta, DeltaConfig
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.reading.spellings import layers_of_kind, with_one_added
from colibri_jax.models.weights import Weight

NAMES = Names(shared="mlp.shared_expert", gguf_norm="post_attention_norm")


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(DeltaConfig, MixtureConfig):
    has_attention_gate: bool = True
    norms_add_one: bool = False  # Whether safetensors holds most norms' weights less one.


def before_experts(
    ops: Ops, config: Qwen3NextConfig, spec: LayerSpec, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    if spec.state.recurrent:
        mixed, state = delta.mix(ops, config, params, normed, state, batch)
    else:
        mixed, state = attention.attend(ops, config, params, normed, state, batch, gated=config.has_attention_gate)
    x = ops.add_scaled(x, mixed, 1.0)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch)
    return LayerOutput(x, state, routed)


def layers(config: Qwen3NextConfig) -> list[LayerSpec]:
    recurrent, paged = delta.state(config), attention.states(config)
    states = [recurrent if layer in config.delta.layers else state for layer, state in enumerate(paged)]
    return feed_forward.layer_specs(config, states)


def workload(config: Qwen3NextConfig) -> Workload:
    return transformer.workload(config, attention.workload(config, config.has_attention_gate), delta.workload(config))


def weights(config: Qwen3NextConfig) -> Iterator[Weight]:
    for weight in _weights(config):
        yield with_one_added(weight) if config.norms_add_one else weight


def _weights(config: Qwen3NextConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        if layer in config.delta.layers:
            yield from delta.weights(config, layer)
        else:
            yield from attention.weights(config, layer, config.has_attention_gate)
        yield from mixture.weights(config, layer, NAMES)


def from_hf(
    fields: Fields, is_routed: bool, is_fused: bool = False, attention_kinds: tuple[str, ...] = ("full_attention",)
) -> Qwen3NextConfig:
    fields = fields.with_defaults(head_dim=256, partial_rotary_factor=0.25, norm_topk_prob=True, intermediate_size=1)
    layer_count = fields.count("num_hidden_layers", most=MAX_LAYERS)
    interval = fields.count("full_attention_interval", 4)
    usual = [layer for layer in range(layer_count) if (layer + 1) % interval]
    recurrent = Delta(
        layers=layers_of_kind(fields, "layer_types", "linear_attention", attention_kinds, layer_count, usual),
        heads=fields.count("linear_num_value_heads"),
        key_heads=fields.count("linear_num_key_heads"),
        key_width=fields.count("linear_key_head_dim"),
        value_width=fields.count("linear_value_head_dim"),
        taps=fields.count("linear_conv_kernel_dim"),
        is_fused=is_fused,
    )
    config = Qwen3NextConfig.from_hf(fields, delta=recurrent, qk_norm="head", norms_add_one=True)
    if not is_routed:
        return config
    shared_width = fields.count("shared_expert_intermediate_size")
    return replace(qwen.with_experts(config, fields), shared_width=shared_width, has_shared_gate=True)


def from_gguf(header: GgufHeader, is_tiled: bool) -> Qwen3NextConfig:
    fields, layer_count = header.fields, transformer.gguf_layer_count(header.fields)
    heads = fields.count("ssm.time_step_rank")
    recurrent = Delta(
        layers=tuple(layer for layer in range(layer_count) if f"blk.{layer}.ssm_conv1d.weight" in header.shapes),
        heads=heads,
        key_heads=fields.count("ssm.group_count"),
        key_width=fields.count("ssm.state_size"),
        value_width=fields.count("ssm.inner_size") // heads,
        taps=fields.count("ssm.conv_kernel"),
        is_tiled=bool(fields.get("ssm.v_head_reordered", is_tiled)),
    )
    config = Qwen3NextConfig.from_gguf(header, delta=recurrent)
    if fields.get("expert_count"):
        feed_forward.require_softmax_router(fields)
        config = mixture.with_gguf_experts(config, header)
    return replace(config, qk_norm="head", has_shared_gate=bool(config.shared_width))


QWEN3_NEXT = Family(
    model_type="qwen3_next",
    gguf_architecture="qwen3next",
    config_class=Qwen3NextConfig,
    config_from_hf=transformer.text_model(partial(from_hf, is_routed=True, is_fused=True)),
    config_from_gguf=partial(from_gguf, is_tiled=False),
    weights=weights,
    layers=layers,
    workload=workload,
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
QWEN3_5 = replace(
    QWEN3_NEXT,
    model_type="qwen3_5",
    gguf_architecture="qwen35",
    config_from_hf=transformer.text_model(partial(from_hf, is_routed=False)),
    config_from_gguf=partial(from_gguf, is_tiled=True),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe",
    gguf_architecture="qwen35moe",
    config_from_hf=transformer.text_model(partial(from_hf, is_routed=True)),
)
FAMILIES = (QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE)
