"""GGUF files of the tiny seers, with the names and the keys that Ollama's converter gives their towers."""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.numpy import save_file

from colibri_jax.store.sources.gguf_header import read_gguf
from tests import tiny as language
from tests.pictures import tiny

# From the names in transformers.
_RENAMED = {
    r"^(model\.)?(vision_tower(\.vision_model)?(\.embeddings)?|vision_model|visual)\.": "v.",
    r"^(model\.)?multi_modal_projector\.": "mm.",
    r"\.((encoder|transformer|model)\.layers|blocks)\.": ".blk.",
    r"(self_attn|attention)\.(o|out)_proj": "attn_output",
    r"(?:self_attn|attention)\.([qkv])_proj": r"attn_\1",
    r"feed_forward\.(\w+)_proj": r"ffn_\1",
    r"\.(attention_norm|input_layernorm)": ".attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"ln_pre": "encoder_norm",
    r"input_projection_weight": "input_projection.weight",
    r"patch_embedding\.linear": "patch_embedding",
    r"patch_embed\.proj": "patch_embed",
    r"attn\.proj": "attn_out",
    r"merger_list": "merger",
}


def tower_of(seer):
    """The architecture, the tensors and the keys."""
    config, tensors = json.loads((seer.folder / "config.json").read_text()), {}
    vision, architecture = config["vision_config"], config["model_type"].replace("_", "")
    for name, values in language.hf_weights(seer.folder).items():
        if re.search("visual|vision|multi_modal", name):
            tensors |= _converted(name, values)
    keys = {
        "embedding_length": config["text_config"]["hidden_size"],
        "vision.embedding_length": vision["hidden_size"],
        "vision.patch_size": vision["patch_size"],
    }
    if architecture == "qwen3vl":
        size = seer.processor.image_processor.size
        keys |= {"vision.block_count": vision["depth"], "vision.attention.head_count": vision["num_heads"]}
        keys |= {"vision.shortest_edge": size.shortest_edge, "vision.longest_edge": size.longest_edge}
        keys |= {f"vision.{key}": vision[key] for key in ("deepstack_visual_indexes", "spatial_merge_size")}
    else:
        keys |= {"vision.block_count": vision["num_hidden_layers"], "vision.image_size": vision["image_size"]}
        keys |= {"vision.attention.head_count": vision["num_attention_heads"]}
        keys |= {"vision.feed_forward_length": vision["intermediate_size"]}
    if architecture == "gemma3":
        keys |= {"mm.tokens_per_image": config["mm_tokens_per_image"], "vision.attention.layer_norm_epsilon": 1e-6}
    elif architecture == "mistral3":
        keys |= {"spatial_merge_size": config["spatial_merge_size"], "vision.rope.freq_base": 10000.0}
    elif architecture == "llama4":  # Its converter finds no rope_theta in a newer config.
        keys |= {"vision.layer_norm_epsilon": 1e-5, "vision.pixel_shuffle_ratio": 0.5, "vision.rope.freq_base": 0.0}
    return architecture, tensors, {f"{architecture}.{key}": value for key, value in keys.items()}


def _converted(name, values):
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    if "attn.qkv" in name:
        return {name.replace(".qkv", f"_{part}"): each for part, each in zip("qkv", np.split(values, 3), strict=True)}
    if values.ndim == 5:
        values = values.reshape(-1, *values.shape[2:])
    return {name: values + 1 if name.endswith("soft_emb_norm.weight") else values}


def save_text_model(seer, path, architecture, tensors=None, keys=None):
    """Of a seer whose text model is a plain Mistral, with any further tensors and keys."""
    folder = shutil.copytree(seer.folder, path.parent / "text")
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))
    weights = {
        name.replace("language_model.", ""): values
        for name, values in language.hf_weights(folder).items()
        if not re.search("vision|multi_modal", name)
    }
    save_file(weights, folder / "model.safetensors")
    llama = language.save_gguf(folder, folder / "llama.gguf")
    own = {
        key.replace("llama.", f"{architecture}."): value
        for key, value in read_gguf(llama).metadata.items()
        if not key.startswith("general.")
    }
    own["tokenizer.chat_template"] = seer.processor.chat_template
    for index, token in seer.processor.tokenizer.added_tokens_decoder.items():
        own["tokenizer.ggml.tokens"][index] = token.content
        own["tokenizer.ggml.token_type"][index] = int(gguf.TokenType.CONTROL)
    return tiny.write_gguf(path, architecture, language.gguf_weights(llama) | (tensors or {}), own | (keys or {}))
