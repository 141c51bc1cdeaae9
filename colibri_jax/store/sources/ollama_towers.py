"""The vision tower that Ollama keeps in a language model's GGUF, put as an mmproj file has it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.models.stacks.towers.tower import CHANNELS
from colibri_jax.store.sources.gguf_header import GgufFile
from colibri_jax.store.sources.source import Tensor, by_name

_TOWER = ("v.", "mm.")  # Start the names of its tensors.
_DEEP_MERGER = re.compile(r"v\.deepstack_merger\.(\d{1,6})\.(?:linear_)?(.*)")

Tensors = Mapping[str, Tensor]


class Mmproj(NamedTuple):
    fields: Fields
    tensors: Tensors  # Each keeps the name that it has in its file.
    config_changes: Mapping[str, Any]


@dataclass(frozen=True)
class _Spelling:
    projector: str
    tensors: Mapping[str, str]  # Parts of names, replaced in this order.
    keys: Mapping[str, str] = field(default_factory=dict)  # Without the architecture's prefix.
    # Where Ollama's converter leaves the weights as they were published, and llama.cpp's does not.
    config_changes: Mapping[str, Any] = field(default_factory=dict)
    finish: Callable[[Fields, Tensors], tuple[Fields, Tensors]] = lambda fields, tensors: (fields, tensors)


def _finish_gemma3(fields: Fields, tensors: Tensors) -> tuple[Fields, Tensors]:
    side_patches = fields.count("vision.image_size") // fields.count("vision.patch_size")
    side_tokens = fields.count("mm.tokens_per_image", 256) ** 0.5
    return fields.overridden({"vision.projector.scale_factor": round(side_patches / side_tokens)}), tensors


def _finish_llama4(fields: Fields, tensors: Tensors) -> tuple[Fields, Tensors]:
    merge = 1 / fields.number("vision.pixel_shuffle_ratio", 0.5)
    return fields.overridden({"vision.projector.scale_factor": round(min(merge, 1 << 30))}), tensors


def _finish_qwen(fields: Fields, tensors: Tensors) -> tuple[Fields, Tensors]:
    """A DeepStack merger is numbered by its order, and the kernel's first two axes are one, as GGUF allows four."""
    blocks, found = fields.items("vision.deepstack_visual_indexes", int), {}
    for name, tensor in tensors.items():
        if match := _DEEP_MERGER.fullmatch(name):
            if int(match[1]) >= len(blocks):
                raise ModelError(f"{fields.where}: vision.deepstack_visual_indexes has no block for {tensor.name}.")
            name = f"v.deepstack.{blocks[int(match[1])]}.{match[2]}"
        elif name == "v.patch_embd.weight" and len(tensor.shape) == 4 and not tensor.shape[0] % CHANNELS:
            tensor = replace(tensor, shape=(tensor.shape[0] // CHANNELS, CHANNELS, *tensor.shape[1:]))
        found[name] = tensor
    if (up := found.get("v.blk.0.ffn_up.weight")) and up.shape:
        fields = fields.with_defaults(**{"vision.feed_forward_length": up.shape[0]})
    return fields, found


_BLOCK = {".attn_output.": ".attn_out.", ".attn_norm.": ".ln1.", ".ffn_norm.": ".ln2."}
_MLP = {".mlp.fc1.": ".ffn_up.", ".mlp.fc2.": ".ffn_down."}
_QWEN = _Spelling(
    "qwen3vl_merger",
    {
        "v.patch_embed.": "v.patch_embd.",
        "v.pos_embed.": "v.position_embd.",
        ".norm1.": ".ln1.",
        ".norm2.": ".ln2.",
        ".mlp.linear_fc1.": ".ffn_up.",
        ".mlp.linear_fc2.": ".ffn_down.",
        "v.merger.norm.": "v.post_ln.",
        "v.merger.linear_fc1.": "mm.0.",
        "v.merger.linear_fc2.": "mm.2.",
    },
    keys={"vision.shortest_edge": "vision.image_min_pixels", "vision.longest_edge": "vision.image_max_pixels"},
    config_changes={"has_kernel_by_frame": False},
    finish=_finish_qwen,
)
_SPELLINGS = {
    "gemma3": _Spelling(
        "gemma3",
        {
            "v.patch_embedding.": "v.patch_embd.",
            "v.position_embedding.": "v.position_embd.",
            ".layer_norm1.": ".ln1.",
            ".layer_norm2.": ".ln2.",
            **_BLOCK,
            **_MLP,
            "v.post_layernorm.": "v.post_ln.",
            "mm.mm_": "mm.",
        },
        finish=_finish_gemma3,
    ),
    "mistral3": _Spelling(
        "pixtral",
        {
            "v.patch_conv.": "v.patch_embd.",
            "v.encoder_norm.": "v.pre_ln.",
            **_BLOCK,
            "mm.norm.": "mm.input_norm.",
            ".merging_layer.": ".",
            "mm.linear_": "mm.",
        },
        keys={"spatial_merge_size": "vision.spatial_merge_size"},
        config_changes={"is_interleaved": False},
    ),
    "llama4": _Spelling(
        "llama4",
        {
            "v.patch_embedding.": "v.patch_embd.",
            "v.class_embedding": "v.class_embd",
            "v.positional_embedding_vlm": "v.position_embd.weight",
            "v.layernorm_pre.": "v.pre_ln.",
            "v.layernorm_post.": "v.post_ln.",
            "v.vision_adapter.mlp.fc": "mm.model.mlp.",
            "mm.linear_1.": "mm.model.fc.",
            **_BLOCK,
            **_MLP,
        },
        keys={"vision.layer_norm_epsilon": "vision.attention.layer_norm_epsilon"},
        finish=_finish_llama4,
    ),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _QWEN),
}
_KEYS = {"embedding_length": "vision.projection_dim", "vision.rope.freq_base": "rope.freq_base"}


def as_mmproj(header: GgufFile, where: str) -> Mmproj | None:
    """None if the file has no tower, or one whose names are not known here."""
    architecture = str(header.metadata.get("general.architecture"))
    own = by_name(tensor for tensor in header.tensors if tensor.name.startswith(_TOWER))
    if not own or not (spelling := _SPELLINGS.get(architecture)):
        return None
    keys, values = {**_KEYS, **spelling.keys}, {"projector_type": spelling.projector}
    for full_key, value in header.metadata.items():
        key = full_key.removeprefix(f"{architecture}.")
        if value and (key in keys or key.startswith(("vision.", "mm."))):  # What a config lacks is written as zero.
            values[keys.get(key, key)] = value
    tensors = {_renamed(name, spelling): tensor for name, tensor in own.items()}
    return Mmproj(*spelling.finish(Fields(values, where), tensors), spelling.config_changes)


def _renamed(name: str, spelling: _Spelling) -> str:
    for theirs, usual in spelling.tensors.items():
        name = name.replace(theirs, usual)
    return name
