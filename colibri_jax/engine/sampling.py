"""From logits to the next token."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.settings import number, parse_fields, setting, switch, whole

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


def _stops(value: Any) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise SettingsError(f"Give at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters.")
    return stops


@dataclass(frozen=True)
class Sampling:
    """The options of one request. Penalties apply first, then temperature, top-k, top-p and min-p."""

    max_tokens: int | None = setting(None, whole(1, 1 << 62), "The longest answer. Default: to the context's end.")
    temperature: float = setting(0.0, number(0, 100), "0 always takes the likeliest token.")
    top_k: int = setting(0, whole(0, 1 << 62), "Sample among this many tokens; 0 for all.")
    top_p: float = setting(1.0, number(0, 1), "Sample among the likeliest tokens that hold this much probability.")
    min_p: float = setting(0.0, number(0, 1), "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float = setting(1.0, number(0.01, 100), "Divides the logit of a token in prompt or answer.")
    presence_penalty: float = setting(0.0, number(-100, 100), "Taken from the logit of a token in the answer.")
    frequency_penalty: float = setting(0.0, number(-100, 100), "The same, for each time it is there.")
    seed: int | None = setting(None, whole(0, (1 << 64) - 1), "The same seed gives the same answer.")
    stop: tuple[str, ...] = setting((), _stops, "End the answer before this text. May be given several times.")
    ignore_eos: bool = setting(False, switch, "Go on past the model's end-of-sequence token.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        return cls(**parse_fields(cls, values))


class Sampler:
    """Picks one answer's tokens."""

    def __init__(self, options: Sampling, prompt: Sequence[int]) -> None:
        self._options = options
        self._random = np.random.default_rng(options.seed)
        self._seen = set(prompt)
        self._generated: Counter[int] = Counter()

    def pick(self, logits: NDArray[np.float32]) -> tuple[int, float]:
        """A token, and its log-probability under the model, before penalties and temperature."""
        peak = logits.max()
        if not math.isfinite(peak):
            raise ModelError("The model's logits are not finite numbers. Its weights are damaged or badly quantized.")
        scores = self._penalised(logits)
        token = self._draw(scores) if self._options.temperature else int(scores.argmax())
        self._seen.add(token)
        self._generated[token] += 1
        return token, float(logits[token] - peak) - math.log(np.exp(logits - peak).sum())

    def _penalised(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        options = self._options
        if options.repetition_penalty == 1 and not options.presence_penalty and not options.frequency_penalty:
            return logits
        scores, seen = logits.copy(), list(self._seen)
        scores[seen] *= np.where(scores[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
        counts = np.array(list(self._generated.values()))
        scores[list(self._generated)] -= options.presence_penalty + options.frequency_penalty * counts
        return scores

    def _draw(self, scores: NDArray[np.float32]) -> int:
        options = self._options
        tokens = _largest(scores, options.top_k or len(scores))
        kept = scores[tokens].astype(np.float64)
        weights = np.exp((kept - kept.max()) / max(options.temperature, 1e-30))
        if options.top_p < 1:
            nucleus = _nucleus(weights, options.top_p)
            tokens, weights = tokens[nucleus], weights[nucleus]
        totals = np.cumsum(np.where(weights >= options.min_p, weights, 0))
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])


def _largest(values: NDArray[Any], count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, ascending, without a full sort."""
    return np.arange(len(values)) if count >= len(values) else np.sort(np.argpartition(values, -count)[-count:])


def _nucleus(weights: NDArray[np.float64], share: float) -> NDArray[np.intp]:
    """The fewest indices that hold `share` of the weight. Usually that is few, so only the largest are sorted."""
    wanted, count = share * weights.sum(), 256
    while True:
        best = _largest(weights, count)
        best = best[np.argsort(-weights[best], kind="stable")]
        enough = int(np.searchsorted(np.cumsum(weights[best]), wanted)) + 1
        if enough <= len(best) or count >= len(weights):
            return best[:enough]
        count *= 16
