"""Gemma 3: five sliding layers to each full one, and norms before and after both halves of a layer.

A GGUF gets llama.cpp's attention scale for the model of 62 layers. Ollama's files get the published rope scaling of 8
if their context is 131,072 or more, and their logit cap is ignored, as Gemma 3 has none.
"""

from collections.abc import Iterator
from dataclasses import replace

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.kin import gemma
from colibri_jax.models.kin.gemma import FULL, FULL_THETA, SLIDING, SLIDING_THETA, GemmaConfig
from colibri_jax.models.mixers import attention
from colibri_jax.models.reading.spellings import layers_of_kind, with_one_added
from colibri_jax.models.rope import Rope, rope_from_gguf, rope_from_hf
from colibri_jax.models.state import kv_state
from colibri_jax.models.weights import Weight

LAYERS_OF_27B = 62  # GGUF has no key for the attention's scale, which is another in this model alone.
STRETCHED_CONTEXT, STRETCH = 131072, 8.0  # The models with this context slow their full layers' rotation.


def before_experts(
    ops: Ops, config: GemmaConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    batch = gemma.rotated_for(spec.kind, batch)
    attended, kv = attention.attend(ops, config, params, normed, kv, batch, window=spec.state.window)
    x = gemma.add_normed(ops, config, x, attended, params["post_attention_norm"])
    x = gemma.add_normed(ops, config, x, gemma.network(ops, config, params, x, batch), params["post_ffw_norm"])
    return LayerOutput(x, kv)


def layers(config: GemmaConfig) -> list[LayerSpec]:
    kinds = map(config.kind_of, range(config.layers))
    return [
        LayerSpec(kv_state(config.kv_heads, config.head_width, config.window_of(kind)), kind=kind) for kind in kinds
    ]


def workload(config: GemmaConfig) -> Workload:
    usual = transformer.workload(config, attention.workload(config))
    return replace(usual, layer_floats=usual.layer_floats + config.width)


def weights(config: GemmaConfig) -> Iterator[Weight]:
    yield from map(with_one_added, transformer.outer_weights(config))
    for layer in range(config.layers):
        yield from map(with_one_added, gemma.norm_weights(config, layer))
        yield from map(with_one_added, attention.weights(config, layer))
        yield from feed_forward.network_weights(config, layer, config.hidden_width)


def from_hf(fields: Fields) -> GemmaConfig:
    config = GemmaConfig.from_hf(gemma.usual_hf_fields(fields).with_defaults(vocab_size=262208, num_hidden_layers=26))
    usual = gemma.all_but_every(fields.count("sliding_window_pattern", gemma.FULL_PERIOD), config.layers)

    def rope(kind: str, theta: float, **scaling: object) -> Rope:
        parameters = {**fields.section("rope_parameters").section(kind).values, **scaling}
        own = Fields({"rope_parameters": parameters, "rope_theta": theta}, fields.where)
        return rope_from_hf(own, config.head_width, config.max_context)

    return replace(
        gemma.completed(config, fields),
        attention_scale=fields.number("query_pre_attn_scalar", 256) ** -0.5,
        sliding_layers=layers_of_kind(fields, "layer_types", SLIDING, (FULL,), config.layers, usual),
        window=fields.count("sliding_window", 4096),
        rope=rope(FULL, fields.number("rope_theta", FULL_THETA), **fields.section("rope_scaling").values),
        sliding_rope=rope(SLIDING, fields.number("rope_local_base_freq", SLIDING_THETA)),
    )


def from_gguf(header: GgufHeader) -> GemmaConfig:
    fields = header.fields if header.fields.get("rope.freq_base") else _from_ollama(header.fields)
    config = GemmaConfig.from_gguf(replace(header, fields=fields))
    window = fields.optional_count("attention.sliding_window")
    sliding = Fields({"rope.freq_base": fields.number("rope.freq_base_swa", SLIDING_THETA)}, fields.where)
    scalar = config.width / config.heads if config.layers == LAYERS_OF_27B else config.head_width
    return replace(
        gemma.completed(config, fields),
        attention_scale=scalar**-0.5,
        sliding_layers=gemma.sliding_layers_from_gguf(fields, config.layers) if window else (),
        window=window,
        sliding_rope=rope_from_gguf(replace(header, fields=sliding), config.head_width, config.max_context),
    )


def _from_ollama(fields: Fields) -> Fields:
    """Its files name the rotations otherwise or not at all, and some state a cap on the logits that Gemma 3 has not."""
    usual: dict[str, object] = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": fields.number("rope.global.freq_base", FULL_THETA),
        "rope.freq_base_swa": fields.number("rope.local.freq_base", SLIDING_THETA),
    }
    if fields.count("context_length") >= STRETCHED_CONTEXT:
        usual["rope.scaling.factor"] = STRETCH
    return fields.overridden({"final_logit_softcapping": None}).with_defaults(**usual)


GEMMA3 = Family(
    model_type="gemma3",
    gguf_architecture="gemma3",
    config_class=GemmaConfig,
    config_from_hf=gemma.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=workload,
    before_experts=before_experts,
    head=gemma.head,
)
FAMILIES = (GEMMA3,)
