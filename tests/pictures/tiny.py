"""Tiny random image models and vision models, with diffusers and transformers as their oracles."""

import io
import json
from pathlib import Path

import gguf
import numpy as np
from PIL import Image

from tests import tiny

QWEN_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CHANNELS = 8
ROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN_VISION = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
QWEN_VISION |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25}
SCHEDULER = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
# ChatML for messages whose content is a text or a list of parts.
PARTS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}PICTURE{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(width, height, seed=0, mode="RGB"):
    """Smooth, with some noise."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 216, (4, 5, 4), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = np.minimum(np.asarray(coarse), 215) + random.integers(0, 40, (height, width, 4), np.uint8)
    return Image.fromarray(pixels if mode == "RGBA" else pixels[..., :3]).convert(mode)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tokenizer_with(folder: Path, marks, **named):
    """The tiny tokenizer and these special tokens."""
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    tiny.save_tokenizer(folder, tiny.SHAPE["vocab_size"] - 16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named or None)
    tokenizer.add_tokens(list(marks), special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def with_any_parts(processor_class):
    """So that it can do without its video processor, which would need torchvision."""
    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: object})


def qwen_processor(tokenizer, patch, least_pixels=32 * 32, most_pixels=1 << 24):
    import transformers

    size = {"shortest_edge": least_pixels, "longest_edge": most_pixels}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=patch, size=size, image_mean=0.5, image_std=0.5)
    template = PARTS_TEMPLATE.replace("PICTURE", "<|vision_start|><|image_pad|><|vision_end|>")
    return with_any_parts(transformers.Qwen3VLProcessor)(images, tokenizer, None, template)


def save_processor(processor, folder: Path):
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)


def qwen_ids(tokenizer):
    names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    return dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_MARKS), strict=True))


def randomized(module, seed):
    import torch

    random = np.random.default_rng(seed)
    for name, parameter in module.named_parameters():
        noise = random.standard_normal(tuple(parameter.shape), np.float32)
        is_matrix = parameter.ndim > 1 and "gamma" not in name
        is_gain = ("norm" in name or "gamma" in name) and "text_norm" not in name
        parameter.data = torch.from_numpy(noise * noise[0].size ** -0.5 if is_matrix else 0.2 * noise + is_gain)
    return module.eval()


def save_pipeline(folder: Path, sample_sigmas=None, scheduler=SCHEDULER, **denoiser):
    """Gives diffusers' pipeline."""
    import diffusers

    processor = qwen_processor(tokenizer_with(folder / "processor", QWEN_MARKS), patch=16)
    values = {"text_config": tiny.SHAPE | {"head_dim": 16, "rope_parameters": ROPE}, **qwen_ids(processor.tokenizer)}
    text_encoder = tiny.save_multimodal(folder / "text_encoder", "qwen3_vl", values | {"vision_config": QWEN_VISION})
    random = np.random.default_rng(1)
    vae = diffusers.AutoencoderKLQwenImage21(
        base_dim=4,
        decoder_base_dim=6,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2, 4, 4],
        num_res_blocks=1,
        latents_mean=random.normal(size=CHANNELS).tolist(),
        latents_std=random.uniform(0.5, 2, CHANNELS).tolist(),
    )
    shape = {"num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 32, "axes_dims_rope": [8, 12, 12]}
    transformer = diffusers.QwenImage21Transformer2DModel(
        in_channels=CHANNELS, out_channels=CHANNELS, context_in_dim=tiny.SHAPE["hidden_size"], **shape | denoiser
    )
    parts = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**scheduler),
        "vae": randomized(vae, 2),
        "transformer": randomized(transformer, 3),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name, max_shard_size="300KB")
    save_processor(processor, folder / "processor")
    pipeline = diffusers.QwenImage21Pipeline(
        text_encoder=text_encoder, processor=processor, sample_sigmas=sample_sigmas, **parts
    )
    pipeline.save_config(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def noise_for(size, seed=0):
    return np.random.default_rng(seed).standard_normal((1, size[0] * size[1] // 256, CHANNELS), np.float32)


def painted_by(pipeline, prompt, size, steps, latents, **options):
    """The latents after each step, and the picture."""
    import torch

    def keep(pipeline, step, timestep, tensors):
        found.append(tensors["latents"].numpy().copy())
        return {}

    found, asked = [], {"width": size[0], "height": size[1], "num_inference_steps": steps}
    result = pipeline(prompt, **asked, latents=torch.from_numpy(latents), callback_on_step_end=keep, **options)
    return np.stack(found), result.images[0]


def write_gguf(path: Path, architecture, tensors, keys=None, encoding=lambda name, values: "f32"):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys or {}).items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add.get(type(value), writer.add_array)(key, value)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[encoding(name, values).upper()]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edit_json(path: Path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
