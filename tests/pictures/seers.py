"""Tiny random language models with vision towers. Each comes with transformers' model and processor."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from tests import tiny as language
from tests.pictures import tiny
from tests.specimens import gemma, llama4, mistral3, qwen4_exp

PATCH = 4
_QWEN_VISION = tiny.QWEN_VISION | {"patch_size": PATCH}
_PLAIN_VISION = {key: value for key, value in _QWEN_VISION.items() if "deepstack" not in key}
_PARTIAL_ROPE = tiny.ROPE | {"partial_rotary_factor": 0.5}
_QWENS = {
    "qwen3_vl": ({"head_dim": 16, "rope_parameters": tiny.ROPE, "num_hidden_layers": 3}, _QWEN_VISION),
    "qwen3_vl_moe": (
        {"head_dim": 16, "rope_parameters": tiny.ROPE} | language.FAMILY_SHAPES["qwen3_moe"],
        _QWEN_VISION,
    ),
    "qwen3_5": (language.FAMILY_SHAPES["qwen3_5"] | {"rope_parameters": _PARTIAL_ROPE}, _PLAIN_VISION),
    "qwen4_exp": (qwen4_exp.SPECIMENS[0].shapes[0] | {"rope_parameters": _PARTIAL_ROPE}, _PLAIN_VISION),
}
_GEMMA_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA_VISION |= {"patch_size": PATCH}
KINDS = (*_QWENS, "gemma3", "gemma4", "gemma4_bidirectional", "mistral3", "mistral3_biased", "llama4")
LONG = {"max_position_embeddings": 4096}


class Seer(NamedTuple):
    folder: Path
    model: Any
    processor: Any

    def logits(self, messages):
        """The token ids and the logits after each."""
        import torch

        inputs = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        with torch.no_grad():
            return inputs["input_ids"][0].tolist(), self.model(**inputs).logits[0].numpy()


def save(folder: Path, kind: str) -> Seer:
    makers = {"gemma3": _gemma3, "gemma4": _gemma4, "mistral3": _mistral3, "llama4": _llama4}
    model, processor = (_qwen if kind in _QWENS else makers[kind.partition("_")[0]])(folder, kind)
    tiny.save_processor(processor, folder)
    return Seer(folder, model, processor)


def _saved(folder, model_type, values, adjust=None):
    import transformers

    def with_small_kernels(model, random):
        for values in (each for each in model.parameters() if each.ndim > 3):
            values *= (values.shape[-1] / values[0].numel()) ** 0.5
        if adjust:
            adjust(model, random)

    build = transformers.AutoModelForImageTextToText.from_config
    return language.save_random(folder, model_type, values, build=build, adjust=with_small_kernels)


def _qwen(folder, kind):
    processor = tiny.qwen_processor(tiny.tokenizer_with(folder, tiny.QWEN_MARKS), PATCH, 16 * 16, 160 * 8 * 8)
    text, vision = _QWENS[kind]
    values = {"text_config": language.SHAPE | LONG | text, "vision_config": vision}
    return _saved(folder, kind, values | tiny.qwen_ids(processor.tokenizer)), processor


def _gemma_tokenizer(folder, opening, closing, image):
    named = {"boi_token": opening, "eoi_token": closing, "image_token": image}
    sounds = {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")}
    tokenizer = tiny.tokenizer_with(folder, ["<pad>"], **named, **sounds)
    return tokenizer, {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}


def _gemma3(folder, kind):
    import transformers

    tokenizer, ids = _gemma_tokenizer(folder, "<start_of_image>", "<end_of_image>", "<image_soft_token>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    template = tiny.PARTS_TEMPLATE.replace("PICTURE", "<start_of_image>")
    values = {"text_config": language.SHAPE | LONG | gemma.GEMMA3.shapes[0], "mm_tokens_per_image": 36}
    values |= {"vision_config": _GEMMA_VISION | {"image_size": 48, "vision_use_head": False}}
    values |= {name.replace("_id", "_index"): token for name, token in ids.items()}
    return _saved(folder, kind, values), transformers.Gemma3Processor(images, tokenizer, template, 36)


def _gemma4(folder, kind):
    import transformers

    def with_limits(model, random):
        gemma.with_random_scalars(model, random)
        for name, values in model.named_buffers():
            if name.endswith(("put_min", "put_max")):
                values.fill_(random.uniform(1, 2) * (-1 if name.endswith("min") else 1))
            elif name.endswith("std_bias"):
                values.copy_(values.new_tensor(random.normal(size=values.shape)))

    is_large = kind.endswith("bidirectional")
    tokenizer, ids = _gemma_tokenizer(folder, "<|image>", "<image|>", "<|image|>")
    images = transformers.Gemma4ImageProcessorPil(patch_size=PATCH, max_soft_tokens=70)
    template = tiny.PARTS_TEMPLATE.replace("PICTURE", "<|image|>")
    processor = tiny.with_any_parts(transformers.Gemma4Processor)(None, images, tokenizer, None, template)
    text = language.SHAPE | LONG | gemma.GEMMA4.shapes[is_large] | {"pad_token_id": tokenizer.vocab["<pad>"]}
    vision = _GEMMA_VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 90}
    vision |= {"standardize": is_large, "use_clipped_linears": not is_large}
    text |= {"use_bidirectional_attention": "vision" if is_large else None}
    return _saved(folder, "gemma4", {"text_config": text, "vision_config": vision, **ids}, with_limits), processor


def _mistral3(folder, kind):
    """The biased one has the plain text model, and the other choice wherever the tower's config has one."""
    import transformers

    from tests.pictures.without_torchvision import pixtral_processor

    is_biased, marks = kind.endswith("biased"), ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer, merge = tiny.tokenizer_with(folder, marks), 3 if is_biased else 2
    images = transformers.PixtralImageProcessorPil(patch_size=PATCH, size={"longest_edge": 148})
    template = tiny.PARTS_TEMPLATE.replace("PICTURE", "[IMG]")
    text = {"model_type": "mistral", "head_dim": 16} if is_biased else mistral3.SPECIMENS[0].shapes[0]
    vision = _GEMMA_VISION | {"image_size": 148, "hidden_act": "gelu" if is_biased else "silu"}
    values = {"text_config": language.SHAPE | LONG | text, "tie_word_embeddings": False}
    values |= {"vision_config": vision | {"rope_theta": 100.0 if is_biased else 10000.0}}
    values |= {"spatial_merge_size": merge, "multimodal_projector_bias": is_biased}
    values |= {"image_token_index": tokenizer.vocab["[IMG]"]}
    return _saved(folder, "mistral3", values), pixtral_processor()(images, tokenizer, PATCH, merge, template)


def _llama4(folder, kind):
    import transformers

    from tests.pictures.without_torchvision import llama4_images

    marks = "image_start", "image_end", "image", "patch", "tile_x_separator", "tile_y_separator"
    tokenizer = tiny.tokenizer_with(folder, [f"<|{mark}|>" for mark in marks])
    images = llama4_images().Llama4ImageProcessor(size={"height": 32, "width": 32})
    template = tiny.PARTS_TEMPLATE.replace("PICTURE", "<|image|>")
    processor = tiny.with_any_parts(transformers.Llama4Processor)(images, tokenizer, PATCH, chat_template=template)
    vision = _GEMMA_VISION | {"image_size": 32, "intermediate_size": 128}  # The adapter takes that many, too.
    vision |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 40)
    values = {"text_config": language.SHAPE | LONG | llama4.LLAMA4.shapes[0], "vision_config": vision}
    return _saved(folder, kind, values | {"image_token_index": tokenizer.vocab["<|patch|>"]}), processor


def save_mmproj(seer: Seer, path: Path) -> Path:
    """By the names that the `gguf` package has, and with the changes that llama.cpp's converter makes."""
    config = json.loads((seer.folder / "config.json").read_text())
    vision, kind = config["vision_config"], config["model_type"]
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8), {}
    for name, values in language.hf_weights(seer.folder).items():
        if re.search("visual|vision|multi_modal", name):
            tensors |= _converted(name.removeprefix("model."), values, vision, names)
    sizes = {
        "embedding_length": vision["hidden_size"],
        "block_count": vision.get("depth") or vision["num_hidden_layers"],
        "attention.head_count": vision.get("num_heads") or vision["num_attention_heads"],
        "feed_forward_length": vision["intermediate_size"],
        "projection_dim": config["text_config"]["hidden_size"],
        "patch_size": PATCH,
        "image_mean": [0.0 if kind == "gemma4" else 0.5] * 3,
        "image_std": [1.0 if kind == "gemma4" else 0.5] * 3,
    }
    if kind == "mistral3":
        images = seer.processor.image_processor
        sizes |= {"image_mean": list(images.image_mean), "image_std": list(images.image_std)}
        sizes |= {"spatial_merge_size": config["spatial_merge_size"]}
        tensors["v.token_embd.img_break"] = np.ones(sizes["projection_dim"], np.float32)
    if kind in ("mistral3", "llama4"):
        sizes |= {"attention.layer_norm_epsilon": 1e-5}
    if kind in ("gemma3", "llama4"):
        sizes |= {"projector.scale_factor": 2}
    sizes |= {"image_size": vision["image_size"]} if "image_size" in vision else {"image_min_pixels": 16 * 16}
    keys = {f"clip.vision.{key}": value for key, value in sizes.items()}
    if kind == "gemma4":
        return tiny.write_gguf(path, "clip", tensors, keys | {"clip.vision.projector_type": "gemma4v"})
    if kind == "mistral3":
        keys[f"clip.use_{vision['hidden_act']}"] = True
        if (theta := vision["rope_parameters"]["rope_theta"]) != 10000:
            keys["clip.rope.freq_base"] = theta
    projector = {"gemma3": "gemma3", "mistral3": "pixtral", "llama4": "llama4"}.get(kind, "qwen3vl_merger")
    return tiny.write_gguf(path, "clip", tensors, keys | {"clip.projector_type": projector})


def _converted(name, values, vision, names):
    if match := re.fullmatch(r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", name):
        return {f"v.deepstack.{vision['deepstack_visual_indexes'][int(match[1])]}.{match[2]}": values}
    if match := re.fullmatch(r"visual\.merger\.(\w+)\.(\w+)", name):
        return {f"{ {'norm': 'v.post_ln', 'linear_fc1': 'mm.0', 'linear_fc2': 'mm.2'}[match[1]] }.{match[2]}": values}
    if name == "visual.patch_embed.proj.weight":
        return {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}
    if name.endswith("input_proj.weight"):
        values = values.reshape(len(values), PATCH, PATCH, 3).transpose(0, 3, 1, 2)
    elif name.endswith("soft_emb_norm.weight"):
        values = values + 1
    if vision["model_type"] == "pixtral":
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = values.reshape(vision["num_attention_heads"], 2, -1, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
    elif name == "multi_modal_projector.linear_1.weight":
        return {"mm.model.fc.weight": values}
    elif "image_size" in vision and "vision_model" not in name:
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
    elif "position_embedding_size" in vision:
        name = name.replace("vision_tower.encoder.", "vision_model.model.").replace(".linear.", ".")
    name = re.sub(r"(?<=projection)_weight$|(?<=_table)$|(?<=_vlm)$", ".weight", name)
    endings = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
    found = names.get_name(name, endings) or names.get_name(f"model.{name}", endings)
    assert found, name
    return {found: np.atleast_1d(values)}
