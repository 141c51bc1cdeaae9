"""Sampling options by llama.cpp's names, which are Ollama's too."""

from colibri_jax.serve.bodies import Parameters
from colibri_jax.text.tools import Json

_RANDOM_SEEDS = -1, 0xFFFF_FFFF
_SAME_NAMES = "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop"


class SamplingOptions(Parameters, kw_only=True):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = 64  # 0 turns the penalty off, and -1 takes in the whole context.
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None

    @property
    def values(self) -> Json:
        values = {name: getattr(self, name) for name in _SAME_NAMES}
        values["seed"] = None if self.seed in _RANDOM_SEEDS else self.seed
        if self.repeat_penalty and self.repeat_last_n:
            values |= {"repetition_penalty": self.repeat_penalty, "repetition_window": max(self.repeat_last_n, 0)}
        return values
