"""The time and the memory of a vision tower as large as Qwen3-VL 8B's, with random weights.

python -m experiments.seeing FOLDER

A photo of 12 megapixels becomes about 1,000 tokens, for a language model of three narrow layers. Our run is a fresh
process with the least budget that its refusals name, and counts the whole prompt. transformers runs the tower alone.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from PIL import Image

from colibri_jax.notation.sizes import format_size
from tests.pictures import tiny

TOKENS, TOKEN_PIXELS = 1024, 32 * 32


def write_model(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer_with(folder, tiny.QWEN_MARKS)
    text = {"hidden_size": 4096, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"num_hidden_layers": 3, "vocab_size": 512, "rope_parameters": tiny.ROPE | {"mrope_section": [24, 20, 20]}}
    vision = {"out_hidden_size": 4096}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tiny.qwen_ids(tokenizer))
    transformers.Qwen3VLForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    tiny.save_processor(tiny.qwen_processor(tokenizer, 16, most_pixels=TOKENS * TOKEN_PIXELS), folder)


def time_transformers(folder: Path, photo: Path, dtype: torch.dtype) -> float:
    model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(Image.open(photo), return_tensors="pt")
    started = time.perf_counter()
    with torch.no_grad():
        model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    return time.perf_counter() - started


def run_in_least_memory(folder: Path, photo: Path) -> None:
    command = [sys.executable, "-m", "colibri_jax", "run", folder, "--prompt", "Why?", "--image", photo, "--json"]
    command += ["--max-tokens", "1", "--cold-dir", folder.with_name("cold"), "--memory"]
    memory = "100M"
    while (done := subprocess.run([*command, memory], capture_output=True, text=True, check=False)).returncode:
        named = re.findall(r"--memory (\d+M)", done.stderr)
        if not named or named[-1] == memory:
            sys.exit(done.stderr)
        memory = named[-1]
    result = json.loads(done.stdout)
    peak = format_size(result["peak_rss_bytes"])
    print(f"colibri_jax: {result['prompt_tokens']} tokens in {result['ttft_s']:.1f} s; peak {peak} of {memory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    folder, photo = root / "seer", root / "photo.jpg"
    if not photo.exists():
        write_model(folder)
        tiny.picture(4000, 3000).save(photo)
    for _ in ("with the import", "without"):
        run_in_least_memory(folder, photo)
    for dtype in torch.float32, torch.bfloat16:
        print(f"transformers, {dtype}: {time_transformers(folder, photo, dtype):.1f} s")


if __name__ == "__main__":
    main()
