"""How well a variant predicts a text, and how far its predictions are from the baseline's."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.model import Model, runtime_of
from colibri_jax.errors import PromptError
from colibri_jax.lab.ablations.masks import masked
from colibri_jax.lab.ablations.run_folder import Figures
from colibri_jax.lab.prose import prose_tokens

PROSE_TOKENS = 512
MOST_TOKENS = 4096  # Their logits are held whole.


def measure_quality(model: Model, text: str, baseline: Path, is_baseline: bool, mask: str | None = None) -> Figures:
    """On as much of `text` as fits, or on prose if it is empty. KL needs a baseline with the same tokens.

    The baseline's logits are always those of the model without a mask.
    """
    tokens = runtime_of(model).prompts.document(text) if text else prose_tokens(model, PROSE_TOKENS)
    if len(tokens := tokens[: min(MOST_TOKENS, model.plan.context)]) < 2:
        raise PromptError("quality_text needs two tokens or more.")
    with masked(model, mask):
        logits = np.asarray(model.logits(tokens))
    if is_baseline:
        np.savez(baseline, tokens=tokens, logits=np.asarray(model.logits(tokens)) if mask else logits)
    figures: Figures = {"quality_tokens": len(tokens), "perplexity": _perplexity(logits, tokens)}
    if baseline.is_file():
        with np.load(baseline) as saved:
            their_tokens, theirs = saved["tokens"].tolist(), saved["logits"]
        count = min(len(tokens), len(their_tokens))
        if their_tokens[:count] == tokens[:count] and theirs.shape[1] == logits.shape[1]:
            pairs = zip(map(_logprobs, theirs), map(_logprobs, logits), strict=False)
            figures["baseline_perplexity"] = _perplexity(theirs, tokens) if count == len(tokens) else None
            figures["kl"] = float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))
            figures["same_top_share"] = float((theirs[:count].argmax(1) == logits[:count].argmax(1)).mean())
    return figures


def _perplexity(logits: NDArray[Any], tokens: list[int]) -> float:
    return float(np.exp(-np.mean([_logprobs(row)[token] for row, token in zip(logits, tokens[1:], strict=False)])))


def _logprobs(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
