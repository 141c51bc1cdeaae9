"""Tiny checkpoints whose bytes depend on no library's random numbers, and the answers that are pinned on them."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDED = Path(__file__).parent / "recorded"
CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"

SAMPLES = ("tiny-v1", "tiny-v2", "tiny-v3")
# Dense; plain experts; sinks and windows; latent attention with an indexer; DeltaNet.
FAMILIES = ("llama", "olmoe", "gpt_oss", "deepseek_v32", "qwen3_next")
# Longer than the windows and the indexer's top-k, which are 20.
PROMPT = [(37 * position + 11) % 300 for position in range(24)]
ANSWER_TOKENS = 8
# Every test loads with these, so that the tests share their compiled functions.
SETTINGS = {"device": "cpu", "context": 64, "speculation": False, "heat_profile": False}


def recorded(name: str):
    return json.loads((RECORDED / f"{name}.json").read_text())


def write_checkpoint(folder: Path, family: str) -> Path:
    """A folder of safetensors, with the config and the tensor shapes that transformers gave when it was recorded."""
    layout = recorded("checkpoints")[family]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(layout["config"]))
    tensors = {name: _weights(name, shape) for name, shape in layout["tensors"].items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def _weights(name: str, shape: list[int]) -> np.ndarray:
    """From a hash of the name, in arithmetic that IEEE 754 rounds alike everywhere."""
    integers = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2")
    uniform = integers.reshape(shape) / 2**15
    if len(shape) > 1:
        return (uniform * math.sqrt(3 / shape[-1])).astype(np.float32)
    return (0.3 * uniform + ("norm" in name)).astype(np.float32)


def greedy(model):
    return model.generate(PROMPT, max_tokens=ANSWER_TOKENS, ignore_eos=True)


def answer_of(model) -> dict:
    logits = np.asarray(model.logits(PROMPT))
    completion = greedy(model)
    return {
        "token_ids": list(completion.token_ids),
        "logprobs": [round(float(value), 6) for value in completion.logprobs],
        "some_logits": [round(float(value), 6) for value in logits[::6, ::40].ravel()],
        "logits_sha256": hashlib.sha256(logits.astype("<f4").tobytes()).hexdigest(),
    }
