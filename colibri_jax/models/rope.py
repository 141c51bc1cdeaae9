"""Rotary position embeddings. Every scaling comes down to a frequency for each pair and one gain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader, require

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float = 1.0
    # Whether neighbouring values of a head are pairs, or else its two halves.
    interleaved: bool = False
    # LongRoPE's second set, for a context longer than `short_context`.
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0

    @property
    def width(self) -> int:
        """How many of a head's values turn."""
        return 2 * len(self.frequencies)


class LaggingRope(NamedTuple):
    rope: Rope
    lag: int = 0  # It turns a token as if that stood so many positions earlier.

    def rotation(self, positions: NDArray[np.int32], context: int) -> NDArray[np.float32]:
        return rotation(self.rope, positions - np.int32(self.lag), context)


def rotation(rope: Rope, positions: NDArray[np.int32], context: int) -> NDArray[np.float32]:
    """The cosines and sines of each position, as `[tokens, 2, pairs]`.

    LongRoPE's set is chosen by the context and not by the sequence's length, so that a token's logits do
    not depend on what follows it in its chunk. Beside pictures, a token may have a position for each pair.
    """
    frequencies = rope.long_frequencies if rope.long_frequencies and context > rope.short_context else rope.frequencies
    by_pair = positions[:, None] if positions.ndim == 1 else positions
    angles = (by_pair.astype(np.float32) * np.array(frequencies, np.float32)).astype(np.float64)
    return (np.stack([np.cos(angles), np.sin(angles)], axis=1) * rope.gain).astype(np.float32)


def axial_rotation(axes: Sequence[tuple[NDArray[np.int32], int]], theta: float) -> NDArray[np.float32]:
    """For each axis, the positions along it and how many of a head's values they turn."""
    parts = [rotation(Rope(_frozen(_base_frequencies(theta, width))), positions, 0) for positions, width in axes]
    return np.concatenate(parts, axis=2)


def rope_parameters(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rope_from_hf(config: Fields, head_width: int, max_context: int) -> Rope:
    fields = rope_parameters(config)
    share = fields.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    head_width = int(head_width * min(share, 1))
    theta = fields.number("rope_theta", config.number("rope_theta", 10000.0))
    base = _base_frequencies(theta, head_width)
    key = "original_max_position_embeddings"
    trained = config.count(key, fields.count(key, max_context))
    match kind := fields.get("rope_type", fields.get("type", "default")):
        case "default" | "dynamic":  # Dynamic scaling starts past `max_context`, which is never reached.
            return Rope(_frozen(base))
        case "linear":
            return Rope(_frozen(base / fields.number("factor")))
        case "llama3":
            low, high = fields.number("low_freq_factor"), fields.number("high_freq_factor")
            kept = (trained * base / (2 * math.pi) - low) / max(high - low, 1e-9)
            return Rope(_frozen(_blend(base, kept, fields.number("factor"))))
        case "yarn":
            factor = fields.number("factor", max_context / trained)
            gain = _yarn_gain(factor)
            if fields.get("mscale") and fields.get("mscale_all_dim"):
                gain = _yarn_gain(factor, fields.number("mscale")) / _yarn_gain(factor, fields.number("mscale_all_dim"))
            turns = fields.number("beta_fast", 32), fields.number("beta_slow", 1)
            kept = _yarn_kept(len(base), theta, trained, turns, fields.get("truncate", True))
            return Rope(_frozen(_blend(base, kept, factor)), fields.number("attention_factor", gain))
        case "longrope":
            stretch = max(fields.number("factor", max_context / trained), 1)
            gain = fields.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(max(trained, 2))))
            short, long = (_frozen(base / fields.numbers(key, len(base))) for key in ("short_factor", "long_factor"))
            return Rope(short, gain, long_frequencies=long, short_context=trained)
    raise ModelError(
        f"{fields.where}: rope scaling {kind!r} is not supported; linear, dynamic, llama3, yarn and longrope are."
    )


def rope_from_gguf(header: GgufHeader, head_width: int, max_context: int) -> Rope:
    """The family knows whether it is interleaved."""
    fields = header.fields
    head_width = fields.count("rope.dimension_count", head_width, most=head_width)
    require(fields, "rope.scaling.type", ("none", "linear", "yarn", "longrope"))
    theta = fields.number("rope.freq_base", 10000.0)
    frequencies = _base_frequencies(theta, head_width)
    kind = fields.get("rope.scaling.type", "linear")
    factor = fields.number("rope.scaling.factor", fields.get("rope.scale_linear") or 1.0)
    trained = fields.count("rope.scaling.original_context_length", max_context)
    gain = fields.number("rope.scaling.attn_factor", 1.0)
    if kind == "linear":
        frequencies = frequencies / factor
    elif kind == "yarn":
        turns = fields.number("rope.scaling.yarn_beta_fast", 32), fields.number("rope.scaling.yarn_beta_slow", 1)
        frequencies = _blend(
            frequencies,
            _yarn_kept(len(frequencies), theta, trained, turns, fields.get("rope.scaling.yarn_truncate", True)),
            factor,
        )
        # A config's `attention_factor`. Below 1 it is an `attn_factor`, which transformers and llama.cpp both ignore.
        stated_gain = fields.number("rope.scaling.yarn_attn_factor", _yarn_gain(factor))
        gain *= stated_gain if stated_gain >= 1 else _yarn_gain(factor)

    def divided_by(tensor: str) -> tuple[float, ...]:
        divisors = Fields({tensor: header.read_vector(tensor)}, fields.where).numbers(tensor, len(frequencies))
        return _frozen(frequencies / divisors)

    if "rope_factors_long.weight" in header.shapes:
        return Rope(
            divided_by("rope_factors_short.weight"), gain, False, divided_by("rope_factors_long.weight"), trained
        )
    if "rope_freqs.weight" in header.shapes:
        return Rope(divided_by("rope_freqs.weight"), gain)
    return Rope(_frozen(frequencies), gain)


def _base_frequencies(theta: float, head_width: int) -> Vector:
    return theta ** -(np.arange(0, head_width, 2, dtype=np.float64) / head_width)


def _blend(base: Vector, kept: Vector, factor: float) -> Vector:
    """Each frequency as it is where `kept` reaches 1, slowed by `factor` where it falls to 0, and mixed between."""
    kept = np.clip(kept, 0, 1)
    return base * (kept + (1 - kept) / factor)


def _yarn_kept(pairs: int, theta: float, trained: int, turns: tuple[float, float], truncate: bool) -> Vector:
    """A ramp between the pairs that make `turns` full turns over the trained context."""
    low, high = (pairs * math.log(trained / (count * 2 * math.pi)) / math.log(max(theta, 2)) for count in turns)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return 1 - (np.arange(pairs) - low) / (high - low or 1e-3)


def _yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _frozen(values: Vector) -> tuple[float, ...]:
    return tuple(values.tolist())
