"""Tiny random Kimi K2.5, GLM-5.3-Flash, unified Gemma 4, MiniMax M3 and Inklings, each with its vision tower."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests import tiny as language
from tests.pictures import seers, tiny
from tests.pictures.seers import LONG, PATCH, Seer
from tests.pictures.without_torchvision import image_processor
from tests.specimens import gemma, glm, inkling, minimax

VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": PATCH}
KIMI_PATCHES = 600  # Fewer than the wide picture has, and more than one chunk.
# A message for each part, as the published template writes them.
INKLING_TEMPLATE = (
    "{% for m in messages %}{% set header = '<|message_' ~ m.role.replace('assistant', 'model') ~ '|>' %}"
    "{% for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}{{ header }}"
    "{% if part.type == 'text' %}<|content_text|>{{ part.text }}{% else %}<|content_image|><|unused_200054|>{% endif %}"
    "<|end_message|>{% endfor %}{% endfor %}{% if add_generation_prompt %}<|message_model|>{% endif %}"
)


def save(folder: Path, kind: str) -> Seer:
    model, processor = BUILDERS[kind](folder, kind)
    tiny.save_processor(processor, folder)
    return Seer(folder, model, processor)


def _processor(name, picture="", **parts):
    import transformers

    template = tiny.PARTS_TEMPLATE.replace("PICTURE", picture) if picture else INKLING_TEMPLATE
    return tiny.with_any_parts(getattr(transformers, name))(**parts, chat_template=template)


def _kimi(folder, kind):
    marks = ["<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>"]
    tokenizer = tiny.tokenizer_with(folder, marks)
    images = image_processor(kind, "Kimi_K25ImageProcessor", patch_size=PATCH, max_patches=KIMI_PATCHES)
    picture = "{}image{}{}{}\n".format(*marks).replace("\n", "{{ '\\n' }}")
    text = language.SHAPE | language.FAMILY_SHAPES["deepseek_v3"] | LONG | {"model_type": "deepseek_v3"}
    vision = VISION | {"num_attention_heads": 2, "pos_emb_height": 9, "pos_emb_width": 9}
    values = {"text_config": text, "vision_config": vision, "image_token_id": tokenizer.vocab[marks[2]]}
    values |= {"projection_hidden_size": 32, "projection_layer_norm_eps": 0.01, "tie_word_embeddings": False}
    model = seers._saved(folder, kind, values)
    published = {_as_kimi_is_published(name): each for name, each in language.hf_weights(folder).items()}
    save_file(published, folder / "model.safetensors")
    return model, _processor("Kimi_K25Processor", picture, image_processor=images, tokenizer=tokenizer)


def _as_kimi_is_published(name):
    """transformers saves some tensors under names that the publisher's files do not have."""
    name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
    return name.replace("encoder.patch_embed.", "patch_embed.").removeprefix("model.")


def _glm(folder, kind):
    import transformers

    marks = ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]
    tokenizer = tiny.tokenizer_with(folder, [*marks, "<|begin_of_video|>", "<|end_of_video|>", "<|video|>"])
    images = transformers.Glm5NextImageProcessorPil(patch_size=PATCH, min_image_tokens=40, max_image_tokens=160)
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": PATCH}
    vision |= {"out_hidden_size": 64, "projection_intermediate_size": 80, "swiglu_limit": 0.9, "rms_norm_eps": 1e-3}
    values = {"text_config": language.SHAPE | LONG | glm.SPECIMENS[1].shapes[1], "vision_config": vision}
    model = seers._saved(folder, kind, values | {"image_token_id": tokenizer.vocab["<|image|>"]})
    return model, _processor("Glm5NextProcessor", "".join(marks), image_processor=images, tokenizer=tokenizer)


def _unified(folder, kind):
    def with_masks_of_generation(model, arguments, inputs):
        """A plain forward pass lets a picture see ahead in the global layers too. Gemma 4's own code does not."""
        rows = model.get_input_embeddings()(inputs["input_ids"])
        masks = model.create_masks_for_generate(model.config, rows, None, None, None, inputs["mm_token_type_ids"])
        return arguments, inputs | {"attention_mask": masks}

    tokenizer, ids = seers._gemma_tokenizer(folder, "<|image>", "<image|>", "<|image|>")
    images = image_processor(kind, "Gemma4UnifiedImageProcessor", patch_size=PATCH, max_soft_tokens=70)
    text = language.SHAPE | LONG | {"num_hidden_layers": 3, "layer_types": [gemma.SLIDING, gemma.FULL, gemma.FULL]}
    text |= {"sliding_window": 70, "head_dim": 8, "global_head_dim": 24, "pad_token_id": tokenizer.vocab["<pad>"]}
    vision = {"patch_size": PATCH, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70}
    model = seers._saved(folder, kind, {"text_config": text, "vision_config": vision, **ids}, gemma.with_random_scalars)
    model.register_forward_pre_hook(with_masks_of_generation, with_kwargs=True)
    parts = {"feature_extractor": None, "image_processor": images, "tokenizer": tokenizer, "video_processor": None}
    return model, _processor("Gemma4UnifiedProcessor", "<|image|>", **parts)


def _minimax(folder, kind):
    tokenizer = tiny.tokenizer_with(folder, [f"]<]{each}[>[" for each in ("image", "start of image", "end of image")])
    size = {"shortest_edge": 40 * 8 * 8, "longest_edge": 160 * 8 * 8}
    images = image_processor(kind, "MiniMaxM3VLImageProcessor", patch_size=PATCH, size=size)
    text = language.SHAPE | LONG | minimax.EXPERTS | {"head_dim": 16, "rotary_dim": 16, "shared_intermediate_size": 48}
    values = {"text_config": text, "vision_config": VISION | {"num_attention_heads": 2}, "projector_hidden_size": 40}
    model = seers._saved(folder, kind, values | {"image_token_index": tokenizer.vocab["]<]image[>["]})
    return model, _processor("MiniMaxM3VLProcessor", "]<]image[>[", image_processor=images, tokenizer=tokenizer)


def _inkling_tokenizer(folder):
    marks = "message_user", "message_model", "message_tool", "content_text", "content_image", "end_message"
    return tiny.tokenizer_with(folder, [f"<|{mark}|>" for mark in (*marks, "unused_200054")])


def _inkling(folder, kind):
    tokenizer = _inkling_tokenizer(folder)
    settings = {"size": {"height": 12, "width": 12}, "rescale_image_frac": 2.0}
    images = image_processor(kind, "InklingImageProcessor", rescale_image_max_upscaled_long_edge=396, **settings)
    values = {"text_config": language.SHAPE | LONG | inkling.SPECIMENS[0].shapes[0], "audio_config": {"n_mel_bins": 2}}
    values |= {"vision_config": {"patch_size": 12, "num_hidden_layers": 3}}
    model = seers._saved(folder, "inkling_mm_model", values | {"image_token_id": tokenizer.vocab["<|unused_200054|>"]})
    return model, _processor("InklingProcessor", image_processor=images, tokenizer=tokenizer)


def _inkling2(folder, kind):
    tokenizer, specimen = _inkling_tokenizer(folder), inkling.SPECIMENS[1 + kind.endswith("loop")]
    images = image_processor("inkling2", "Inkling2ImageProcessor", size={"height": 2 * PATCH, "width": 2 * PATCH})
    vision = VISION | {"num_attention_heads": 2, "posemb_grid_size": 9, "projection_hidden_dim": 40}
    values = {"text_config": language.SHAPE | LONG | specimen.shapes[0], "vision_config": vision}
    values["vision_config"]["text_hidden_size"] = language.SHAPE["hidden_size"]
    model = seers._saved(folder, kind, values | {"image_token_id": tokenizer.vocab["<|unused_200054|>"]})
    return model, _processor("Inkling2Processor", image_processor=images, tokenizer=tokenizer)


BUILDERS = {
    "kimi_k25": _kimi,
    "glm5_next": _glm,
    "gemma4_unified": _unified,
    "minimax_m3_vl": _minimax,
    "inkling": _inkling,
    "inkling2": _inkling2,
    "inkling2_loop": _inkling2,
}
KINDS = tuple(kind for kind in BUILDERS if kind != "inkling2_loop")  # It has Inkling 2's tower, and is slow to compile.


def save_kimi_mmproj(seer: Seer, path: Path) -> Path:
    """By the names that the `gguf` package has. llama.cpp's converter sorts the pairs of queries and keys by axis."""
    vision = json.loads((seer.folder / "config.json").read_text())["vision_config"]
    width, heads = vision["hidden_size"], vision["num_attention_heads"]
    by_axis = np.argsort(np.arange(width // heads) // 2 % 2, kind="stable")
    turning = (np.arange(2 * heads)[:, None] * len(by_axis) + by_axis).ravel()
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8), {}
    for name, values in language.hf_weights(seer.folder).items():
        name = name.replace("projector.proj.0", "projector.proj.linear_1")
        if name.startswith(("vision_tower", "mm_projector")):
            found = names.get_name(name.replace("projector.proj.2", "projector.proj.linear_2"), (".weight", ".bias"))
            tensors[found] = values[[*turning, *range(2 * width, 3 * width)]] if "wqkv" in name else values
    sizes = {"embedding_length": width, "block_count": vision["num_hidden_layers"], "attention.head_count": heads}
    sizes |= {"feed_forward_length": vision["intermediate_size"], "projection_dim": language.SHAPE["hidden_size"]}
    sizes |= {"patch_size": PATCH, "image_max_pixels": KIMI_PATCHES * PATCH**2, "attention.layer_norm_epsilon": 0.01}
    keys = {f"clip.vision.{key}": value for key, value in sizes.items()}
    return tiny.write_gguf(path, "clip", tensors, keys | {"clip.projector_type": gguf.VisionProjectorType.KIMIK25})
