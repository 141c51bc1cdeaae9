"""MiMo-V2: mostly short windows with sinks and a rotation of their own, and values that are narrower than keys.

The window is 129 from safetensors, as in transformers, and 128 from a GGUF.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import deepseek
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.projections import also_in_gguf, fused_origins, project, projection_weights
from colibri_jax.models.reading import window_pattern
from colibri_jax.models.reading.spellings import entries_by_layer, layers_of_kind
from colibri_jax.models.rope import LaggingRope, Rope, rope_from_gguf, rope_from_hf, rope_parameters
from colibri_jax.models.state import kv_state
from colibri_jax.models.transformer import MAX_HEAD_WIDTH
from colibri_jax.models.weights import Weight, whole

ROTARY_SHARE = 0.334


@dataclass(frozen=True, kw_only=True)
class MimoConfig(MixtureConfig):
    value_width: int
    value_scale: float
    window: int
    sliding_kv_heads: int
    sliding_rope: Rope = Rope(())
    sliding_layers: tuple[int, ...] = ()
    sink_layers: tuple[int, ...] = ()
    # If safetensors has the three inputs' matrices in one tensor: in so many shards, each with rows of all three.
    qkv_shards: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.sliding_kv_heads or self.sliding_kv_heads % max(self.qkv_shards, 1):
            raise ModelError(f"The model's windows have {self.sliding_kv_heads} key-value heads, which share unevenly.")
        if self.value_width > self.head_width:
            raise ModelError(f"The model's values are {self.value_width} wide; the limit is its keys' width.")

    @property
    def other_ropes(self) -> tuple[LaggingRope, ...]:
        return (LaggingRope(self.sliding_rope),)

    def kv_heads_in(self, layer: int) -> int:
        return self.sliding_kv_heads if layer in self.sliding_layers else self.kv_heads


def before_experts(
    ops: Ops, config: MimoConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    window = spec.state.window
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    queries, keys, values = project(ops, params, normed, batch, "attn_q", "attn_k", "attn_v")
    rotation = batch.other_rotations[0] if window else batch.rotation
    queries, keys = ops.rotate(queries, keys, rotation, False, Heads(config.head_width, config.head_width))
    attended, kv = ops.attend(queries, keys, values, kv, batch, config.attention_scale, window, params.get("sinks"))
    (attended,) = project(ops, params, attended, batch, "attn_output")
    x = ops.add_scaled(x, attended, config.value_scale)  # All is linear from the values to here.
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch)
    return LayerOutput(x, kv, routed)


def layers(config: MimoConfig) -> list[LayerSpec]:
    full = kv_state(config.kv_heads, config.head_width, 0, config.value_width)
    sliding = kv_state(config.sliding_kv_heads, config.head_width, config.window, config.value_width)
    states = [sliding if layer in config.sliding_layers else full for layer in range(config.layers)]
    return feed_forward.layer_specs(config, states)


def workload(config: MimoConfig) -> Workload:
    widest = replace(config, kv_heads=max(config.kv_heads, config.sliding_kv_heads))
    return transformer.workload(config, attention.workload(widest))


def weights(config: MimoConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from _input_weights(config, layer)
        shape = config.width, config.heads * config.value_width
        yield from projection_weights("attn_output", shape, "self_attn.o_proj", layer)
        if layer in config.sink_layers:
            yield whole("sinks", (config.heads,), "trunk", "self_attn.attention_sink_bias", "attn_sinks.weight", layer)
        yield from mixture.weights(config, layer)


def _input_weights(config: MimoConfig, layer: int) -> Iterator[Weight]:
    """Either kind of source may have them in one tensor."""
    kv_heads, shards = config.kv_heads_in(layer), config.qkv_shards
    sizes = {
        "attn_q": config.heads * config.head_width,
        "attn_k": kv_heads * config.head_width,
        "attn_v": kv_heads * config.value_width,
    }
    in_gguf = fused_origins(f"blk.{layer}.attn_qkv", sizes, config.width)
    in_hf = fused_origins(f"model.layers.{layer}.self_attn.qkv_proj", sizes, config.width)
    for name, rows in sizes.items():
        separate = projection_weights(name, (rows, config.width), f"self_attn.{name[-1]}_proj", layer, config.qkv_bias)
        for weight in also_in_gguf(separate, in_gguf):
            fused = in_hf[weight.name]
            if shards > 1:
                runs = rows // shards, fused.shape[0] // shards
                fused = fused._replace(first_row=fused.first_row // shards, runs=runs)
            yield weight.found_at("safetensors", fused) if shards else weight


def from_hf(fields: Fields) -> MimoConfig:
    """transformers and the published repositories spell much differently. The former's keys come first."""
    value_scale = fields.number("attention_value_scale", 1.0 if "attention_value_scale" in fields.values else 0.707)
    fields = fields.with_defaults(
        head_dim=192,
        v_head_dim=128,
        max_position_embeddings=131072,
        rms_norm_eps=fields.get("layernorm_epsilon", 1e-5),
    )
    for key in "num_attention_heads", "head_dim", "v_head_dim":
        require(fields, f"swa_{key}", (fields.get(key),))
    require(fields, "topk_method", ("noaux_tc",))
    require(fields, "n_shared_experts", (0,))
    require(fields, "attention_projection_layout", ("split", "fused_qkv"))
    kv_heads, earlier_tokens = fields.count("num_key_value_heads"), fields.optional_count("sliding_window_size")
    config = MimoConfig.from_hf(
        _with_rope_of("full_attention", fields),
        value_width=fields.count("v_head_dim", most=MAX_HEAD_WIDTH),
        value_scale=value_scale,
        window=earlier_tokens + 1 if earlier_tokens else fields.count("sliding_window", 129),
        sliding_kv_heads=fields.count("swa_num_key_value_heads", 2 * kv_heads),
        qkv_shards=_qkv_shards(fields),
    )
    every = range(config.layers)
    usual = _marked(
        fields, "hybrid_layer_pattern", 1, config.layers, [layer for layer in every if layer and (layer + 1) % 6]
    )
    sliding = layers_of_kind(fields, "layer_types", "sliding_attention", ("full_attention",), config.layers, usual)
    has_sinks = {
        True: fields.get("add_swa_attention_sink_bias", True),
        False: fields.get("add_full_attention_sink_bias", False),
    }
    dense = _marked(fields, "moe_layer_freq", 0, config.layers, [0])
    return replace(
        deepseek.with_experts(config, fields.overridden({"moe_layer_freq": None})),
        dense_layers=layers_of_kind(fields, "mlp_layer_types", "dense", ("sparse",), config.layers, dense),
        sliding_layers=sliding,
        sliding_rope=rope_from_hf(_with_rope_of("sliding_attention", fields), config.head_width, config.max_context),
        sink_layers=tuple(layer for layer in every if has_sinks[layer in sliding]),
        qkv_bias=config.attention_bias,
        attention_bias=False,
    )


def from_gguf(header: GgufHeader) -> MimoConfig:
    fields = header.fields.with_defaults(expert_weights_norm=True)
    require(fields, "rope.scaling.type", ("none",))
    of_sliding, of_full = (window_pattern.of_kind(fields, is_sliding) for is_sliding in (True, False))
    header = replace(header, fields=of_full.overridden({"attention.value_length": None}))
    config = MimoConfig.from_gguf(
        header,
        value_width=fields.count("attention.value_length", most=MAX_HEAD_WIDTH),
        value_scale=fields.number("attention.value_scale", 1.0),
        window=fields.count("attention.sliding_window"),
        sliding_kv_heads=of_sliding.uniform_count("attention.head_count_kv"),
    )
    of_windows = fields.overridden({"rope.freq_base": fields.get("rope.freq_base_swa")})
    return replace(
        deepseek.with_gguf_experts(config, header),
        sliding_layers=window_pattern.sliding_layers(fields),
        sliding_rope=rope_from_gguf(replace(header, fields=of_windows), config.head_width, config.max_context),
        sink_layers=tuple(layer for layer in range(config.layers) if f"blk.{layer}.attn_sinks.weight" in header.shapes),
    )


def _with_rope_of(kind: str, fields: Fields) -> Fields:
    """As the config of a model whose only rotation is that of this kind of layer."""
    parameters = rope_parameters(fields)
    if parameters.get(kind) is not None:
        own = parameters.section(kind).values
    else:
        for key in "rope_type", "type":
            require(parameters, key, ("default",))
        full_theta = parameters.number("rope_theta", fields.number("rope_theta", 5e6))
        theta = full_theta if kind == "full_attention" else fields.number("swa_rope_theta", 1e4)
        own = {**parameters.values, "rope_theta": theta}
    changed = fields.overridden({"rope_scaling": None, "rope_parameters": dict(own)})
    return changed.with_defaults(partial_rotary_factor=ROTARY_SHARE)


def _qkv_shards(fields: Fields) -> int:
    """The FP8 checkpoints were saved from one GPU for each key-value head of a full layer."""
    if fields.get("attention_projection_layout") != "fused_qkv":
        return 0
    require(fields, "attention_bias", (False,))
    is_fp8 = fields.section("quantization_config").get("quant_method") == "fp8"
    return fields.count("num_key_value_heads") if is_fp8 else 1


def _marked(fields: Fields, key: str, mark: int, layers: int, usual: list[int]) -> list[int]:
    """The layers that have this mark in a list of zeros and ones. Without a list, the `usual` ones."""
    marks = entries_by_layer(fields, key, int, layers)
    return [layer for layer, found in enumerate(marks) if found == mark] if marks else usual


MIMO_V2 = Family(
    model_type="mimo_v2_flash",
    gguf_architecture="mimo2",
    other_model_types=("mimo_v2",),
    config_class=MimoConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r"(audio_encoder|speech_embeddings)\..*",
    layers=layers,
    workload=workload,
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (MIMO_V2,)
