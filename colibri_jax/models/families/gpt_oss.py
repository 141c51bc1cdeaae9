"""gpt-oss: attention with sinks and, in every other layer, a window; experts with biases and a clamped activation."""

from collections.abc import Iterator
from dataclasses import replace

from colibri_jax.kernels.operands import Clamp
from colibri_jax.models import decoder, layers
from colibri_jax.models.config import MAX_EXPERTS, Config, config_from_gguf, config_from_hf, layers_of_kind
from colibri_jax.models.feed_forward import EXPERT_BIASES, PARTS, Names, part_shape
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.weights import Origin, Weight, whole

CLAMP = Clamp(slope=1.702, limit=7.0)


def from_hf(fields: Fields) -> Config:
    config = config_from_hf(
        fields.with_defaults(head_dim=64, rope_theta=150_000.0, rms_norm_eps=1e-5, attention_bias=True)
    )
    sliding = layers_of_kind(fields, "layer_types", "sliding_attention", config.layers, range(0, config.layers, 2))
    return replace(
        config,
        experts=fields.count("num_local_experts", most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", fields.get("experts_per_token")),
        windows=tuple(fields.count("sliding_window", 128) * (index in sliding) for index in range(config.layers)),
        clamp=Clamp(fields.number("swiglu_alpha", CLAMP.slope), fields.number("swiglu_limit", CLAMP.limit)),
    )


def from_gguf(header: GgufHeader) -> Config:
    fields = header.fields.with_defaults(**{"rope.scaling.yarn_truncate": False})
    config, window = config_from_gguf(replace(header, fields=fields)), fields.count("attention.sliding_window")
    windows = tuple(window * (index % 2 == 0) for index in range(config.layers))
    return replace(config.with_gguf_experts(header), windows=windows, clamp=CLAMP)


def expert_origins(config: Config, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    """Gate and up take turns, row by row. In floats, each expert's matrices are transposed; in MXFP4 they are not."""
    (rows, columns), is_inward = part_shape(config, config.hidden_width, part), part != "down"
    name, both = f"model.layers.{layer}.mlp.experts.{'gate_up' if is_inward else 'down'}_proj", rows * (1 + is_inward)
    packed = Origin(
        name, (config.experts, both, columns), expert * both + (part == "up"), (1, 2) if is_inward else None
    )
    floats = packed._replace(shape=(config.experts, columns, both), transposed=(columns, columns))
    return floats, packed._replace(encoding="mxfp4")


def layer_weights(config: Config, layer: int) -> Iterator[Weight]:
    """Attention, and the small weights that only this family has."""
    yield from layers.attention_weights(config, layer)
    yield whole("sinks", (config.heads,), "trunk", "self_attn.sinks", "attn_sinks.weight", layer)
    yield whole("router_bias", (config.experts,), "trunk", "mlp.router.bias", "ffn_gate_inp.bias", layer)
    for name, part in zip(EXPERT_BIASES, PARTS, strict=True):
        rows, prefix = part_shape(config, config.hidden_width, part)[0], f"model.layers.{layer}.mlp.experts"
        hf = Origin(f"{prefix}.down_proj_bias", (config.experts, rows))
        if part != "down":
            hf = Origin(
                f"{prefix}.gate_up_proj_bias", (config.experts, 2 * rows), change="odd" if part == "up" else "even"
            )
        gguf = Origin(f"blk.{layer}.ffn_{part}_exps.bias", (config.experts, rows))
        yield Weight(name, (config.experts * rows,), "trunk", {"safetensors": (hf,), "gguf": (gguf,)}, layer)


_NAMES = Names("mlp.router", expert_origins, gguf_norm="post_attention_norm")

FAMILIES = (decoder.family("gpt_oss", "gpt-oss", from_hf, from_gguf, _NAMES, layer_weights),)
