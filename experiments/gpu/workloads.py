"""What the check runs: a model's shape, and each row's budgets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from colibri_jax.notation.sizes import GIB, MIB
from experiments.shapes import WORDS

ON_DEVICE, IN_RAM, ON_DISK, PROMPT = "device", "ram", "disk", "prompt"
ROWS = ON_DEVICE, IN_RAM, ON_DISK, PROMPT

SKEW = 0.3
# Greedy decoding of random weights soon repeats a few tokens, whose experts any cache would hold. A high temperature
# would mend that too, but sampling from the whole vocabulary takes about as long as a GPU's token does.
PRESENCE_PENALTY = 2
QUESTION_TOKENS = 8  # Before each answer. In so short a step, the host may compute experts.
LONG_STEP_TOKENS = 72  # In so long a step, every expert is uploaded.

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
TINY = QWEN3_30B | {
    "vocab_size": 3072,
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 2,
}


@dataclass(frozen=True)
class Budgets:
    gpu_bytes: int
    host_bytes: int  # For the whole process.
    host_weights_bytes: int | None = None  # A tiny model is lost in the margins of `host_bytes`, so this limits it.


@dataclass(frozen=True)
class Workload:
    name: str
    config: Mapping[str, Any]
    budgets: Mapping[str, Budgets]  # For each row. The CPU by itself gets the host's budget of `IN_RAM`.
    answers: int  # That are timed, after one that compiles and warms the caches.
    answer_tokens: int
    prompt_tokens: int
    probe_bytes: int  # For the rates of the device's memory and of the link.
    probe_width: int  # Of the square matrices that give the rate of its arithmetic.
    is_emulated: bool
    vulkan: str | None = None  # The setting `device`, if the GPU is not to run CUDA.

    def context(self, row: str) -> int:
        return self.prompt_tokens + 64 if row == PROMPT else max(8 * self.answer_tokens, 128)


FULL = Workload(
    name="qwen3-30b-shape",
    config=QWEN3_30B,
    budgets={
        ON_DEVICE: Budgets(19 * GIB, 6 * GIB),
        IN_RAM: Budgets(8 * GIB, 22 * GIB),
        ON_DISK: Budgets(8 * GIB, 6 * GIB),
        PROMPT: Budgets(8 * GIB, 22 * GIB),
    },
    answers=3,
    answer_tokens=64,
    prompt_tokens=4096,
    probe_bytes=GIB,
    probe_width=8192,
    is_emulated=False,
)
REHEARSAL = Workload(
    name="tiny-shape",
    config=TINY,
    budgets={
        ON_DEVICE: Budgets(24 * MIB, 1536 * MIB),
        IN_RAM: Budgets(8 * MIB, 1536 * MIB),
        ON_DISK: Budgets(6 * MIB, 1536 * MIB, 2 * MIB),
        PROMPT: Budgets(8 * MIB, 1536 * MIB),
    },
    answers=1,
    answer_tokens=12,
    prompt_tokens=96,
    probe_bytes=4 * MIB,
    probe_width=128,
    is_emulated=True,
)


def on_vulkan(workload: Workload, device: str) -> Workload:
    """The host holds the whole model, since an integrated device's memory comes out of its budget."""
    host_bytes = workload.budgets[IN_RAM].host_bytes
    budgets = {row: Budgets(workload.budgets[row].gpu_bytes, host_bytes) for row in (ON_DEVICE, IN_RAM, PROMPT)}
    return replace(workload, budgets=budgets, vulkan=device)


def text(tokens: int, seed: int) -> str:
    return "".join(np.random.default_rng(seed).choice(WORDS, tokens))
