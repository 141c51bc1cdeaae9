"""What Ollama's converter writes otherwise than llama.cpp's, put as llama.cpp has it. Other files pass unchanged."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.schemes.mxfp4 import Mxfp4Groups
from colibri_jax.store.sources.schemes.scheme import nibbles
from colibri_jax.store.sources.source import Tensor, read_rows

ARCHITECTURE, PRE_TOKENIZER = "general.architecture", "tokenizer.ggml.pre"
EARLY_MXFP4 = "GGML type 4"  # A number that ggml has retired, and that Ollama's first files of gpt-oss use.
GROUP_WEIGHTS, GROUP_BYTES = 32, 17

_IN_LAYER = re.compile(r"(blk\.\d+\.)(.*)")


@dataclass(frozen=True)
class _Spelling:
    """Keys go without their architecture's prefix, and tensors without their layer's."""

    keys: Mapping[str, str] = field(default_factory=dict)
    omitted: Mapping[str, Any] = field(default_factory=dict)  # What Ollama's engine assumes.
    tensors: Mapping[str, str] = field(default_factory=dict)
    pre_tokenizer: str | None = None  # For a file that names none, or "default".


_DELTA_NET = _Spelling(tensors={"ssm_dt": "ssm_dt.bias"})
_SPELLINGS = {
    "gptoss": _Spelling(
        omitted={"rope.scaling.type": "yarn"},
        tensors={
            "attn_out.weight": "attn_output.weight",
            "attn_out.bias": "attn_output.bias",
            "attn_sinks": "attn_sinks.weight",
            "ffn_norm.weight": "post_attention_norm.weight",
            # Under this name, llama.cpp has each expert's gate above its up. Ollama's rows alternate.
            "ffn_gate_up_exps.weight": "ffn_gate_up_exps.interleaved.weight",
            "ffn_gate_up_exps.bias": "ffn_gate_up_exps.interleaved.bias",
        },
        pre_tokenizer="gpt-4o",
    ),
    "mistral3": _Spelling(
        keys={
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        },
        pre_tokenizer="tekken",
    ),
    "glm4moelite": _Spelling(pre_tokenizer="glm4"),
    "qwen3next": _DELTA_NET,
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET,
}


def usual_keys(architecture: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of the keys under the architecture's prefix."""
    if not (spelling := _SPELLINGS.get(architecture)):
        return values
    stated = {key: value for key, value in values.items() if not _is_unset_scaling(key, value)}
    return {**spelling.omitted, **{spelling.keys.get(key, key): value for key, value in stated.items()}}


def usual_tokenizer(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    spelling = _SPELLINGS.get(metadata[ARCHITECTURE])
    if spelling and spelling.pre_tokenizer and metadata.get(PRE_TOKENIZER) in (None, "", "default"):
        return {**metadata, PRE_TOKENIZER: spelling.pre_tokenizer}
    return metadata


def usual_tensors(architecture: str, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """By their usual names, unless those are taken. Each tensor keeps the name that it has in its file."""
    if not (spelling := _SPELLINGS.get(architecture)):
        return tensors

    def usual_name(name: str) -> str:
        match = _IN_LAYER.fullmatch(name)
        usual = match[1] + spelling.tensors.get(match[2], match[2]) if match else name
        return name if usual in tensors else usual

    return {usual_name(name): _in_usual_encoding(tensor) for name, tensor in tensors.items()}


def _in_usual_encoding(tensor: Tensor) -> Tensor:
    groups, left_over = divmod(tensor.shape[-1], GROUP_WEIGHTS)
    if tensor.encoding == EARLY_MXFP4 and not left_over:
        as_bytes = replace(tensor, encoding="U8", shape=(*tensor.shape[:-1], groups * GROUP_BYTES))
        return replace(tensor, encoding="mxfp4", assembly=_EarlyMxfp4((as_bytes,)))
    return tensor


def _is_unset_scaling(key: str, value: Any) -> bool:
    """Where a config has no rotary scaling, the converter writes zeros and empty texts."""
    return key.startswith("rope.scaling.") and not value and not isinstance(value, bool)


@dataclass(frozen=True)
class _EarlyMxfp4(Mxfp4Groups):
    """Each group is its exponent, and then bytes that hold neighbouring values, as in safetensors."""

    pieces: tuple[Tensor]

    def _read(self, first: int, count: int) -> tuple[Bytes, Bytes]:
        groups = read_rows(self.pieces[0], first, count).reshape(count, -1, GROUP_BYTES)
        return groups[..., :1], nibbles(groups[..., 1:].reshape(count, -1))
