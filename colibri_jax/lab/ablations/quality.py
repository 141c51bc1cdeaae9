"""How well a variant predicts a text, and how far its predictions are from the baseline's."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.model import Model, runtime_of
from colibri_jax.errors import PromptError
from colibri_jax.lab.ablations.run_folder import Figures
from colibri_jax.lab.prose import prose_tokens

PROSE_TOKENS = 512
MOST_TOKENS = 4096  # Their logits are held whole.


def measure_quality(model: Model, text: str, baseline: Path, is_baseline: bool) -> Figures:
    """On as much of `text` as fits, or on prose if it is empty. KL needs a baseline with the same tokens."""
    tokens = runtime_of(model).prompts.document(text) if text else prose_tokens(model, PROSE_TOKENS)
    if len(tokens := tokens[: min(MOST_TOKENS, model.plan.context)]) < 2:
        raise PromptError("quality_text needs two tokens or more.")
    logits = np.asarray(model.logits(tokens))
    if is_baseline:
        np.savez(baseline, tokens=tokens, logits=logits)
    surprise = -np.mean([_logprobs(row)[token] for row, token in zip(logits, tokens[1:], strict=False)])
    figures: Figures = {"quality_tokens": len(tokens), "perplexity": float(np.exp(surprise))}
    if baseline.is_file():
        with np.load(baseline) as saved:
            their_tokens, theirs = saved["tokens"].tolist(), saved["logits"]
        count = min(len(tokens), len(their_tokens))
        if their_tokens[:count] == tokens[:count] and theirs.shape[1] == logits.shape[1]:
            pairs = zip(map(_logprobs, theirs), map(_logprobs, logits), strict=False)
            figures["kl"] = float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))
            figures["same_top_share"] = float((theirs[:count].argmax(1) == logits[:count].argmax(1)).mean())
    return figures


def _logprobs(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
