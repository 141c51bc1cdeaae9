"""A denoising step of Qwen-Image beside diffusers', resident and with half of the layers cold.

python -m experiments.painting FOLDER

FOLDER gets a random model of the published widths, with few layers, and its stores: about 10 GB. Each run is a fresh
process, the engines take turns, and the median step counts. The first step is left out: diffusers computes the prompt
in it.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from colibri_jax.kernels.cpu.library import ROUNDING_SET, can_run
from colibri_jax.machine.memory import peak_rss_bytes
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.settings.fields import picture_size

PROMPT = "A hummingbird at a red flower, in the morning light"
STEPS = 4
MOST_OF_PEER, MOST_WHEN_COLD = 0.8, 1.1
HEADROOM_BYTES = 16 * MIB  # Above the plan's own peak, for the budget of the cold runs.
ROWS = {"bf16": [], "bf16-rounded": ["--kernels", ROUNDING_SET], "q8_0": ["--quantize", "q8_0"]}


def write_model(folder: Path, layers: int) -> None:
    """In bfloat16, as published. The autoencoder is whole, and the text encoder has two layers."""
    import diffusers
    import torch
    import transformers

    from tests.pictures import tiny

    torch.manual_seed(0)
    processor = tiny.qwen_processor(tiny.tokenizer_with(folder / "processor", tiny.QWEN_MARKS), patch=16)
    text = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    text |= {"num_hidden_layers": 2, "vocab_size": 512, "rope_parameters": tiny.ROPE | {"mrope_section": [24, 20, 20]}}
    vision = {"depth": 2, "out_hidden_size": 4096, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tiny.qwen_ids(processor.tokenizer))
    makers = {
        "text_encoder": lambda: transformers.Qwen3VLForConditionalGeneration(config),
        "transformer": lambda: diffusers.QwenImage21Transformer2DModel(num_layers=layers),
        "vae": diffusers.AutoencoderKLQwenImage21,
    }
    for name, make in makers.items():
        make().to(torch.bfloat16).save_pretrained(folder / name)
    diffusers.FlowMatchEulerDiscreteScheduler(**tiny.SCHEDULER).save_pretrained(folder / "scheduler")
    tiny.save_processor(processor, folder / "processor")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "QwenImage21Pipeline"}))


def time_diffusers(folder: Path, size: tuple[int, int], dtype: str) -> dict[str, Any]:
    import diffusers
    import torch
    import transformers

    from tests.pictures import tiny

    def loaded(kind: Any, name: str) -> Any:
        return kind.from_pretrained(folder / name, dtype=getattr(torch, dtype))

    pipeline = diffusers.QwenImage21Pipeline(
        diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
        loaded(diffusers.AutoencoderKLQwenImage21, "vae"),
        loaded(transformers.Qwen3VLForConditionalGeneration, "text_encoder"),
        tiny.qwen_processor(transformers.AutoTokenizer.from_pretrained(folder / "processor"), patch=16),
        loaded(diffusers.QwenImage21Transformer2DModel, "transformer"),
    )
    ends: list[float] = []
    asked = {"width": size[0], "height": size[1], "num_inference_steps": STEPS, "output_type": "latent"}
    pipeline(PROMPT, **asked, callback_on_step_end=lambda *_: ends.append(time.perf_counter()) or {})
    return {"steps_s": [later - earlier for earlier, later in pairwise(ends)], "peak_bytes": peak_rss_bytes()}


def time_ours(folder: Path, size: tuple[int, int], *flags: object) -> dict[str, Any]:
    """By the lines in which the command tells of its steps."""
    command = ["run", folder, "--prompt", PROMPT, "--out", folder.with_name("out.png"), *_shared(folder, size), *flags]
    process = subprocess.Popen(_colibri(*command), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.stdout and process.stderr
    lines = [(time.perf_counter(), line) for line in process.stderr]
    if process.wait():
        sys.exit("".join(line for _, line in lines))
    ends, result = [at for at, line in lines if line.startswith("denoise:")], json.load(process.stdout)
    steps_s = [later - earlier for earlier, later in pairwise(ends)]
    return {"steps_s": steps_s, "peak_bytes": result["peak_rss_bytes"], "total_s": result["total_s"]}


def plan_of(folder: Path, size: tuple[int, int], *flags: object) -> dict[str, Any]:
    return json.loads(subprocess.check_output(_colibri("plan", folder, *_shared(folder, size), *flags)))


def _shared(folder: Path, size: tuple[int, int]) -> list[object]:
    return ["--size", "{}x{}".format(*size), "--steps", STEPS + 1, "--cold-dir", folder.with_name("cold"), "--json"]


def _colibri(*words: object) -> list[str]:
    return [sys.executable, "-m", "colibri_jax", *map(str, words)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--size", default="768x512")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peer", choices=["float32", "bfloat16"], help="Time diffusers once, and print JSON.")
    arguments = parser.parse_args()
    folder, size = arguments.folder / f"painter-{arguments.layers}", picture_size(arguments.size)
    if arguments.peer:
        print(json.dumps(time_diffusers(folder, size, arguments.peer)))
        return
    if not (folder / "model_index.json").exists():
        write_model(folder, arguments.layers)

    cases: dict[str, list[object]] = {}
    for weights in arguments.rows:
        flags = ROWS[weights]
        if "--kernels" in flags and not can_run(ROUNDING_SET):
            print(f"{weights} is left out: this CPU lacks AVX512-BF16.", file=sys.stderr)
            continue
        quantizing = flags if "--quantize" in flags else []
        subprocess.run(_colibri("convert", folder, "--cold-dir", folder.with_name("cold"), *quantizing), check=True)
        half = [*flags, "--hot-layers", arguments.layers // 2]
        budget_bytes = plan_of(folder, size, *half)["predicted_peak_bytes"] + HEADROOM_BYTES
        cases |= {f"{weights}, resident": flags, f"{weights}, half cold": [*half, "--memory", budget_bytes]}
    runs = defaultdict(list)
    for _ in range(arguments.repeats):
        for dtype in "float32", "bfloat16":
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer", dtype]
            runs[f"diffusers, {dtype}"].append(json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL)))
        for name, flags in cases.items():
            runs[name].append(time_ours(folder, size, *flags))

    step_s = {name: statistics.median(s for run in own for s in run["steps_s"]) for name, own in runs.items()}
    print("| run | step | of diffusers in float32 | in bfloat16 | of resident | peak | budget | picture | planned |")
    print("| --- " * 9 + "|")
    for name, own in runs.items():
        cells = [f"{step_s[name]:.2f} s", "", "", "", format_size(max(run["peak_bytes"] for run in own)), "", "", ""]
        if name in cases:
            plan, resident = plan_of(folder, size, *cases[name]), name.replace("half cold", "resident")
            against = "diffusers, float32", "diffusers, bfloat16", resident
            cells[1:4] = (f"{step_s[name] / step_s[other]:.2f}" for other in against)
            cells[5] = format_size(plan["budget_bytes"]) if "--memory" in cases[name] else ""
            cells[6:] = f"{statistics.median(run['total_s'] for run in own):.0f} s", f"{plan['image']['seconds']:.0f} s"
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nThe targets are {MOST_OF_PEER} of diffusers, and {MOST_WHEN_COLD} of resident.")


if __name__ == "__main__":
    main()
