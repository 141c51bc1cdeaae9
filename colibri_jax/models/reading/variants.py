"""Keys that change a model's arithmetic. A source that sets one, in a family that never asks for it, is refused.

So a family accepts such a key by reading it, if only with `require`.
"""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields

# For each key, the values with which it changes nothing. A name with `*` is a group, of which a family must read one.
NeutralValues = Mapping[str, tuple[Any, ...]]

_OFF, _NO_FACTOR = (0,), (0, 1)  # llama.cpp takes a factor of 0 for none.

GGUF_KEYS: NeutralValues = {
    "prism.hadamard.*": (),
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "attention.scale": _OFF,
    "attention.output_scale": _NO_FACTOR,
    "attention.value_scale": _NO_FACTOR,
    "attention.temperature_*": _OFF,
    "attention.max_alibi_bias": _OFF,
    "attention.clamp_kqv": _OFF,
    "attention.qk_clip": _OFF,
    "attention.sliding_window": _OFF,
    "attention.sliding_window_pattern": _OFF,
    "attention.shared_kv_layers": _OFF,
    "attn_logit_softcapping": _OFF,
    "router_logit_softcapping": _OFF,
    "final_logit_softcapping": _OFF,
    "final_logit_sigmoid_capping": _OFF,
    "embedding_scale": _NO_FACTOR,
    "residual_scale": _NO_FACTOR,
    "logit_scale": _NO_FACTOR,
    "hidden_activation": ("silu", "swiglu"),
    "swiglu_clamp*": _OFF,
    "expert_weights_scale": _NO_FACTOR,
    "expert_group_count": _NO_FACTOR,
    "use_parallel_residual": (False,),
    "swin_norm": (False,),
    "num_loops": _NO_FACTOR,
    "loop.count": _NO_FACTOR,
    "rope.freq_base_swa": _OFF,
    "rope.scaling.alpha": _OFF,
    "rope.scaling.mscale": _NO_FACTOR,
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": _OFF,
    "ssm.dt_b_c_rms": (False,),
}

CONFIG_KEYS: NeutralValues = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "alibi": (False,),
    "no_rope_layers": (1,),
    "output_gate_type": ("silu", "swish"),
    "clip_qkv": _OFF,
    "attention_multiplier": (),
    "attention_value_scale": (1,),
    "llama_4_scaling_beta": _OFF,
    "attn_logit_softcapping": _OFF,
    "final_logit_softcapping": _OFF,
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "swiglu_limit": _OFF,
}


def refuse_ignored(fields: Fields, asked: Collection[str], keys: NeutralValues) -> None:
    """`asked` is what `keys_asked` gave. A list has a value for each layer."""
    for pattern, neutral in keys.items():
        if any(fnmatchcase(key, pattern) for key in asked):
            continue
        for key in _set_keys(fields, pattern):
            value = fields.values[key]
            if any(item not in neutral for item in (value if isinstance(value, list) else [value])):
                raise ModelError(
                    f"{fields.where}: {key:.80} = {value!r:.60} changes the model's arithmetic in a way that is not "
                    "supported for its architecture. Use a version of the model without it."
                )


def _set_keys(fields: Fields, pattern: str) -> list[str]:
    is_group = pattern.endswith("*")
    keys = [key for key in fields.values if key.startswith(pattern[:-1])] if is_group else [pattern]
    return [key for key in keys if fields.values.get(key) is not None]
