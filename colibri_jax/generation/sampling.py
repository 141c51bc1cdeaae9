"""From logits to the next token."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import SettingsError
from colibri_jax.generation.likelihood import largest, likeliest, require_finite
from colibri_jax.pictures.tokens import of_text
from colibri_jax.settings.fields import choice, number, parse_fields, setting, switch, whole
from colibri_jax.text.prompting.thinking import EFFORTS, OFF, ON

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_BIASES = 4096

_THINKING_SYNONYMS = {"true": ON, "false": OFF, "none": OFF}


def _stops(value: Any) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise SettingsError(f"Give at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters.")
    return stops


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASES:
        raise SettingsError(f"Give a mapping of at most {MAX_BIASES} token ids to numbers.")
    return {whole(0, 1 << 31)(token): number(-100, 100)(bias) for token, bias in value.items()}


def _thinking(value: Any) -> str:
    word: str = choice(ON, OFF, *EFFORTS, *_THINKING_SYNONYMS)(value)
    return _THINKING_SYNONYMS.get(word, word)


class Constraint(Protocol):
    """Rules tokens out, for one answer."""

    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""

    def accept(self, token: int) -> None: ...

    def is_ready(self, wait_s: float) -> bool:
        """Whether `allowed` would return at once. It may wait so long for that."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Sampling:
    """The options of one request. Penalties and biases apply first, then temperature, top-k, top-p and min-p."""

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
    logit_bias: Mapping[int, float] | None = setting(None, _biases, "")
    repetition_window: int = setting(0, whole(0, 1 << 62), "Penalise repeats of so many last tokens only; 0 for all.")
    thinking: str | None = setting(None, _thinking, "on, off, or an effort such as low or high. Default: the model's.")
    model_sampling: bool = setting(False, switch, "Take the model's own sampling options where none is given.")

    @classmethod
    def parse(
        cls,
        values: Mapping[str, Any],
        recommended: Mapping[str, Any] | None = None,
        fallbacks: Mapping[str, Any] | None = None,
    ) -> Self:
        """`values` come first, then with `model_sampling` the model's `recommended` ones, and then `fallbacks`."""
        given = parse_fields(cls, values)
        models = parse_fields(cls, recommended or {}) if given.get("model_sampling") else {}
        return cls(**{**(fallbacks or {}), **models, **given})


class Sampler:
    """Picks one answer's tokens."""

    def __init__(self, options: Sampling, prompt: Sequence[int], constraint: Constraint | None = None) -> None:
        self._options, self._constraint = options, constraint
        self._random = np.random.default_rng(options.seed)
        self._prompt = prompt
        self._generated: Counter[int] = Counter()
        self._window = deque(
            prompt[len(prompt) - min(options.repetition_window, len(prompt)) :], options.repetition_window
        )

    def pick(self, logits: NDArray[np.float32]) -> tuple[int, float]:
        """A token, and its log-probability under the model, before penalties and temperature."""
        require_finite(peak := logits.max())
        scores = self._penalised(logits)
        if self._constraint:
            scores = np.where(self._constraint.allowed(), scores, -np.inf)
        token = self._draw(scores) if self._options.temperature else int(scores.argmax())
        if self._constraint:
            self._constraint.accept(token)
        self._generated[token] += 1
        self._window.append(token)
        return token, float(logits[token] - peak) - math.log(np.exp(logits - peak).sum())

    @cached_property
    def _prompt_tokens(self) -> set[int]:
        """It is made late, since a queue holds many prompts."""
        return set(self._prompt)

    def _penalised(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        options, biases = self._options, self._options.logit_bias or {}
        if options.repetition_penalty == 1 and not (options.presence_penalty or options.frequency_penalty or biases):
            return logits
        scores = logits.copy()
        if options.repetition_penalty != 1:
            seen = of_text(
                set(self._window) if options.repetition_window else self._prompt_tokens.union(self._generated)
            )
            scores[seen] *= np.where(scores[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
        counts = np.array(list(self._generated.values()))
        scores[list(self._generated)] -= options.presence_penalty + options.frequency_penalty * counts
        scores[list(biases)] += list(biases.values())
        return scores

    def _draw(self, scores: NDArray[np.float32]) -> int:
        options = self._options
        tokens = largest(scores, options.top_k or len(scores))
        # In place, since a new array of a large vocabulary's size costs more than the arithmetic on it.
        weights = (scores[tokens] if options.top_k else scores).astype(np.float64)
        weights -= weights.max()
        weights /= max(options.temperature, 1e-30)
        np.exp(weights, out=weights)
        if options.top_p < 1:
            nucleus = _nucleus(weights, options.top_p)
            tokens, weights = tokens[nucleus], weights[nucleus]
        if options.min_p:
            weights[weights < options.min_p] = 0
        totals = np.cumsum(weights, out=weights)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])


def _nucleus(weights: NDArray[np.float64], share: float) -> NDArray[np.intp]:
    """The fewest indices that hold `share` of the weight. Usually that is few, so only the largest are sorted."""
    wanted, count = share * weights.sum(), 256
    while True:
        best = likeliest(weights, count)
        enough = int(np.searchsorted(np.cumsum(weights[best]), wanted)) + 1
        if enough <= len(best) or count >= len(weights):
            return best[:enough]
        count *= 16
