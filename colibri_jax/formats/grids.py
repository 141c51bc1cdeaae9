"""Groups of 256 weights in which every four or eight are a point of a grid, with separate signs and odd scales."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from colibri_jax.formats.codebooks import EIGHTHS, SIGN, grid
from colibri_jax.formats.encoding import Encoding, Groups, Weights, bit_planes, read_as

GROUP_WEIGHTS = 256


class _Parts(NamedTuple):
    """An unpacked group. Along its last axis, each array has one entry for each of some equal runs of weights.

    `indices` pick the grid's points, and a run's scale is `factor * (2 * step + 1)`.
    """

    indices: Array
    signs: Array
    steps: Array
    factor: Array


def _dequantize(name: str, split: Callable[[Groups], _Parts], groups: Groups) -> Weights:
    def per_weight(per_run: Array) -> Array:
        return jnp.repeat(per_run, GROUP_WEIGHTS // per_run.shape[-1], axis=-1)

    codebook, parts = grid(name), split(groups)
    codes = _flat(jnp.asarray(codebook.points)[parts.indices]) + per_weight(parts.signs.astype(jnp.uint8)) * SIGN
    return per_weight(parts.factor * (2 * parts.steps.astype(jnp.float32) + 1)) * codebook.values(codes)


def _flat(values: Array) -> Array:
    return values.reshape(*values.shape[:-2], -1)


def _words(data: Groups, size: int) -> Array:
    """Little-endian integers of `size` bytes, as uint32."""
    units = data.reshape(*data.shape[:-1], -1, size)
    return jax.lax.bitcast_convert_type(units, jnp.dtype(f"uint{8 * size}")).astype(jnp.uint32)


def _fields(words: Array, bits: int, shifts: Iterable[int]) -> Array:
    return _flat(jnp.stack([words >> shift & (1 << bits) - 1 for shift in shifts], axis=-1))


def _indices(low: Groups, high: Array) -> Array:
    return low.astype(jnp.uint32) | high.astype(jnp.uint32) << 8


def _even_signs(seven_signs: Array) -> Array:
    """Seven signs are stored, and the eighth makes the count of minuses even."""
    return _fields(seven_signs | (jax.lax.population_count(seven_signs) & 1) << 7, 1, range(8))


def _factor(groups: Groups) -> Array:
    return read_as(groups[..., :2], jnp.float16)


def _iq3_s(groups: Groups) -> _Parts:
    indices = _indices(groups[..., 2:66], bit_planes(groups[..., 66:74], 1, run=1))
    signs, steps = bit_planes(groups[..., 74:106], 1, run=1), bit_planes(groups[..., 106:], 4, run=1)
    return _Parts(indices, signs, steps, _factor(groups))


def _iq3_xxs(groups: Groups) -> _Parts:
    rest = _words(groups[..., 66:], 4)
    return _Parts(groups[..., 2:66], _even_signs(_fields(rest, 7, range(0, 28, 7))), rest >> 28, _factor(groups) / 4)


def _iq2_s(groups: Groups) -> _Parts:
    indices = _indices(groups[..., 2:34], bit_planes(groups[..., 66:74], 2, run=1))
    signs, steps = bit_planes(groups[..., 34:66], 1, run=1), bit_planes(groups[..., 74:], 4, run=1)
    return _Parts(indices, signs, steps, _factor(groups) / 8)


def _iq2_xs(groups: Groups) -> _Parts:
    words = _words(groups[..., 2:66], 2)
    return _Parts(words & 511, _even_signs(words >> 9), bit_planes(groups[..., 66:], 4, run=1), _factor(groups) / 8)


def _iq2_xxs(groups: Groups) -> _Parts:
    words = _words(groups[..., 2:], 4)
    indices, rest = _fields(words[..., ::2], 8, range(0, 32, 8)), words[..., 1::2]
    return _Parts(indices, _even_signs(_fields(rest, 7, range(0, 28, 7))), rest >> 28, _factor(groups) / 8)


def _iq1_s(groups: Groups) -> _Parts:
    rest = _words(groups[..., 34:], 2)
    indices = _indices(groups[..., 2:34], _fields(rest, 3, range(0, 12, 3)))
    return _Parts(indices, rest >> 15, rest >> 12 & 7, _factor(groups) / EIGHTHS)


def _iq1_m(groups: Groups) -> _Parts:
    """The float16 factor lies in the top nibbles of the last four halfwords."""
    high, rest = bit_planes(groups[..., 32:48], 4, run=1), _words(groups[..., 48:], 2)
    factor = _factor(groups[..., 49::4] >> 4 | groups[..., 51::4] & 0xF0)
    return _Parts(_indices(groups[..., :32], high & 7), high >> 3, _fields(rest, 3, range(0, 12, 3)), factor / EIGHTHS)


ENCODINGS = tuple(
    Encoding(name, ggml_type, GROUP_WEIGHTS, fields, partial(_dequantize, name, split), partial(grid, name))
    for name, ggml_type, fields, split in (
        ("iq3_s", 21, ((1, 2), (27, 4)), _iq3_s),
        ("iq3_xxs", 18, ((1, 2), (24, 4)), _iq3_xxs),
        ("iq2_s", 22, ((1, 2), (20, 4)), _iq2_s),
        ("iq2_xs", 17, ((1, 2), (18, 4)), _iq2_xs),
        ("iq2_xxs", 16, ((1, 2), (16, 4)), _iq2_xxs),
        ("iq1_s", 19, ((1, 2), (12, 4)), _iq1_s),
        ("iq1_m", 29, ((14, 4),), _iq1_m),
    )
)
