import functools
import math
import re

from tests import tiny
from tests.models.published import Published, layers, under, weights
from tests.specimens import Specimen

SLIDING, FULL = "hybrid_sliding", "hybrid"
_COMMON = {
    "vocab_size": 320,
    "unpadded_vocab_size": 300,
    "head_dim": 16,
    "swa_head_dim": 16,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "sliding_window_size": 20,
    "d_rel": 8,
    "rel_extent": 30,
    "log_scaling_n_floor": 16,
    "log_scaling_alpha": 0.4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "route_scale": 2.0,
}
_UNEVEN = {"swa_head_dim": 24, "swa_num_attention_heads": 3, "swa_num_key_value_heads": 1, "sliding_window_size": 7}
_UNEVEN |= {"d_rel": 5, "rel_extent": 70, "conv_kernel_size": 3, "num_experts_per_tok": 2}
_SECOND = _COMMON | {"intermediate_size": 32, "qk_l2_clip_threshold": 3.0, "rel_l2_clip_threshold": 2.5}
_SECOND |= {"mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.0, "final_logit_softcapping": 3.0}


def _strengthen(model, random):
    """So that about half of the heads are clipped, and no mix is nearly even."""
    for name, parameter in model.named_parameters():
        if name.endswith("global_scale"):
            parameter += 1
        elif name.endswith((".scale", ".query")):
            parameter /= parameter.std()


def _save_first(folder, shape):
    """transformers saves the first Inkling under the published names only if it has its towers."""
    import transformers

    model_type, values, build = "inkling_text", tiny.SHAPE | shape, None
    if "dense_intermediate_size" in shape:
        towers = {"vision_config": {"patch_size": 2, "num_hidden_layers": 2}, "audio_config": {"n_mel_bins": 2}}
        model_type, values = "inkling_mm_model", towers | {"text_config": values, "vocab_size": 300}
        build = transformers.AutoModelForImageTextToText.from_config
    model = tiny.save_random(folder, model_type, values, build=build, adjust=_strengthen)
    return functools.partial(tiny.logits_of, model)


def _stack(*kinds, group):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds), "n_layers_per_attn_res_block": group}


def _loop(start, end, passes):
    return {
        "loop_config": {
            "core_start": start,
            "core_end": end,
            "num_passes": passes,
            "gate_rank": 12,
            "is_varloop": False,
        }
    }


SPECIMENS = (
    Specimen(
        "inkling",
        (
            _COMMON
            | {
                "num_hidden_layers": 3,
                "local_layer_ids": [0, 2],
                "dense_mlp_idx": 1,
                "logits_mup_width_multiplier": 2.0,
            }
            | {"intermediate_size": 32, "dense_intermediate_size": 96},
            _COMMON
            | _UNEVEN
            | {"layer_types": [FULL, SLIDING], "moe_intermediate_size": 24, "n_shared_experts": 3}
            | {
                "mlp_layer_types": ["sparse", "dense"],
                "vocab_size": 300,
                "log_scaling_n_floor": None,
                "logits_mup_width_multiplier": 0.5,
            },
        ),
        save=_save_first,
    ),
    Specimen(
        "inkling2",
        (_SECOND | _stack(SLIDING, FULL, SLIDING, group=2), _SECOND | _UNEVEN | _stack(FULL, SLIDING, group=3)),
        oracle="inkling2_text",
        adjust=_strengthen,
        is_design=True,
    ),
    Specimen(
        "inkling2_loop",
        (
            _SECOND | _stack(SLIDING, SLIDING, FULL, group=1) | _loop(1, 3, passes=2),
            _SECOND | _UNEVEN | _stack(SLIDING, SLIDING, FULL, SLIDING, SLIDING, group=2) | _loop(2, 4, passes=3),
        ),
        oracle="inkling2_loop_text",
        adjust=_strengthen,
    ),
)

MODEL = "model.llm"


def _numbers(numbers):
    return ",".join(map(str, numbers))


def _sliding(count):
    return [layer for layer in range(count) if (layer + 1) % 6]


def _outer(width):
    return under(MODEL, weights(embed=(201024, width), unembed=(201024, width), embed_norm=(width,), norm=(width,)))


def _every_layer(width, heads):
    queries, keys = (128 * heads, width), (1024, width)
    attention = weights(wq_du=queries, wk_dv=keys, wv_dv=keys, wr_du=(16 * heads, width), wo_ud=queries[::-1])
    return under("attn", attention) | weights(attn_sconv=(width, 1, 4), mlp_sconv=(width, 1, 4), mlp_norm=(width,))


def _plain_inputs(width):
    return weights(attn_norm=(width,)) | under("attn", weights(k_sconv=(1024, 1, 4), v_sconv=(1024, 1, 4)))


def _experts(count, width, hidden, shared=0):
    own = {"experts.w13_weight": (count, 2 * hidden, width), "experts.w2_weight": (count, width, hidden)}
    return under("mlp", own | {"gate.weight": (count + shared, width), "gate.bias": (count,)})


def _first():
    head_norms = under("attn", weights(q_norm=(128,), k_norm=(128,)))
    dense = under("mlp", weights(w13_dn=(32768, 4096), w2_md=(4096, 16384)) | {"global_scale": (1,)})
    shared = under("mlp.shared_experts", {"shared_w13_weight": (2, 4096, 4096), "shared_w2_weight": (2, 4096, 2048)})
    return (
        _outer(4096)
        | layers("0-41", _every_layer(4096, 32) | _plain_inputs(4096) | head_norms, MODEL)
        | layers(_numbers(_sliding(42)), {"attn.rel_logits_proj.proj": (16, 512)}, MODEL)
        | layers(_numbers(range(5, 42, 6)), {"attn.rel_logits_proj.proj": (16, 1024)}, MODEL)
        | layers("0-1", dense, MODEL)
        | layers("2-41", _experts(256, 4096, 2048, 2) | shared | {"mlp.gate.global_scale": (1,)}, MODEL)
    )


def _second(count, width, heads, experts):
    sliding, full = _sliding(count), range(5, count, 6)
    attention = weights(gate_attn=(128 * heads, width), attn_sink_proj=(heads, width))
    attention |= {"q_l2_clip.scale": (heads, 128), "rel_l2_clip.scale": (heads, 16), "rel_logits_proj.proj": (16, 1024)}
    each = _every_layer(width, heads) | under("attn", attention) | _experts(experts, width, width // 2)
    in_full = weights(q_input_norm=(width,), k_input_norm=(width,), v_input_norm=(width,))
    for part in "kv":
        in_full |= under(f"attn.{part}_sconv", {"static_w": (4, 1024), "weight_proj": (32, width)})
    queries = {f"attn_queries.{layer - 1}": (3, width) if layer in full else (width,) for layer in range(1, count)}
    queries |= {f"mlp_queries.{{0-{count - 1}}}": (width,), "output_query": (width,)}
    return (
        _outer(width)
        | layers(f"0-{count - 1}", each, MODEL)
        | layers(_numbers(sliding), _plain_inputs(width), MODEL)
        | layers(_numbers(full), in_full, MODEL)
        | under(f"{MODEL}.attn_res", queries)
    )


def _messages():
    gates = {"down_weight": (64, 4608), "gain_weight": (2304, 64), "forget_weight": (2304, 64)}
    each = {f"controllers.{part}.{name}": shape for part in ("attn", "k", "v", "mlp") for name, shape in gates.items()}
    queries = {f"{MODEL}.middle_cycle_cross_pass_{name}": (24, 2304) for name in ("queries", "kv_queries")}
    return layers("6-17", each, MODEL) | queries


def _config(model_type, count, width, heads, **own):
    text = {
        "torch_dtype": "bfloat16",
        "model_max_length": 1048576,
        "vocab_size": 201024,
        "unpadded_vocab_size": 200058,
        "hidden_size": width,
        "intermediate_size": width // 2,
        "num_hidden_layers": count,
        "local_layer_ids": _sliding(count),
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "swa_num_attention_heads": heads,
        "swa_num_key_value_heads": 8,
        "sconv_kernel_size": 4,
    }
    return {"model_type": model_type, "text_config": text | own}


def _padding(width):
    return 2 * (201024 - 200058) * width


def _values(tensors, pattern):
    shapes = Published("", "", "", {}, tensors, 0).shapes()
    return sum(math.prod(shape) for name, shape in shapes.items() if re.search(pattern, name))


_SMALL = {"n_routed_experts": 256, "num_experts_per_tok": 6, "n_shared_experts": 2, "sliding_window_size": 512}
_SMALL |= {"dense_mlp_idx": 2, "dense_intermediate_size": 16384, "logits_mup_width_multiplier": 16.0}
_MINI = _second(24, 2304, 24, 128)
# Two more copies of the looped layers and of their queries, and a second of what makes and gates the messages.
_LOOPED = r"(layers|mlp_queries)\.([6-9]|1[0-7])\b|attn_queries\.([5-9]|1[0-6])$"
_COPIES = 2 * _values(_MINI, _LOOPED) + _values(_messages(), "")
_DEFAULTS = (
    "transformers' default config, and the text model's names as it saves them, unquantized. The count is theirs."
)

PUBLISHED = (
    Published(
        "thinkingmachines/Inkling-Small",
        "inkling",
        "Its text config, and the names in one layer. The count is that of the text model's tensors.",
        _config("inkling_mm_model", 42, 4096, 32, log_scaling_n_floor=128000, **_SMALL),
        _first(),
        values=263_655_199_274,
        surplus=-_padding(4096),
    ),
    Published(
        "thinkingmachines/Inkling-2-Small",
        "inkling2",
        _DEFAULTS,
        _config("inkling2", 48, 4608, 48, n_routed_experts=384, num_experts_per_tok=8),
        _second(48, 4608, 48, 384),
        values=593_722_948_608,
        surplus=-_padding(4608),
    ),
    Published(
        "thinkingmachines/Inkling-2-Mini",
        "inkling2_loop",
        _DEFAULTS,
        _config("inkling2_loop", 24, 2304, 24, n_routed_experts=128, num_experts_per_tok=8),
        _MINI | _messages(),
        values=26_070_385_152,
        surplus=_COPIES - _padding(2304),
    ),
)
