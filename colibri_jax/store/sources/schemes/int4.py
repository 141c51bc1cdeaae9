"""compressed-tensors' int4: `weight_packed`, with eight values in an int32, and `weight_scale`.

A value is stored with 8 added, as in Q4_0, so only the scales' type and the order of the values change.

The scales become float16: a bfloat16 from 2^-17 up is kept exactly, and a smaller one moves by 3e-8 at most.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.header import MAX_COUNT, Fields
from colibri_jax.models.weights import Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.scheme import CURE, expect, gguf_groups, nibbles, partner, require_variant
from colibri_jax.store.sources.source import FLOATS, Tensor, read_floats, read_rows

GROUP_WEIGHTS = 32


class PackedInt4:
    def __init__(self, fields: Fields) -> None:
        section = fields.section("config_groups")
        groups = [section.section(name) for name in section.values]
        if len(sizes := set(map(_group_size, groups))) != 1:
            raise ModelError(f"{section.where} has {len(sizes)} sizes of group, and exactly one is supported. {CURE}")
        self._group_size = sizes.pop()
        self._exempt, self._targets = Modules(fields, "ignore"), [Modules(group, "targets") for group in groups]

    def join(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        for packed in tensors.values():
            if (name := packed.name.removesuffix("_packed")) != packed.name:
                expect(packed, ("I32",))
                # Matching checks this against the config, which makes `weight_shape` redundant.
                shape = (*packed.shape[:-1], 8 * packed.shape[-1])
                if shape[-1] % GROUP_WEIGHTS:
                    raise ModelError(
                        f"The int4 tensor {name:.120} in {packed.path} has rows of {shape[-1]}; q4_0 needs a multiple "
                        f"of {GROUP_WEIGHTS}. {CURE}"
                    )
                scales = partner(tensors, packed, f"{name}_scale")
                expect(scales, FLOATS, (*shape[:-1], -(-shape[-1] // self._group_size)))
                groups = _Groups((packed, scales), self._group_size)
                yield Tensor(name, "q4_0", shape, packed.path, 0, groups), (packed.name, scales.name, f"{name}_shape")

    def assume(self, weight: Weight, module: str) -> str | None:
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        is_target = any(kind in targets or module in targets for targets in self._targets)
        return "q4_0" if is_target and module not in self._exempt and weight.shape[-1] % GROUP_WEIGHTS == 0 else None


@dataclass(frozen=True)
class _Groups:
    pieces: tuple[Tensor, Tensor]
    group_size: int

    def rows(self, first: int, count: int) -> Bytes:
        scales, values = self._read(first, count)
        return gguf_groups(scales.view(np.uint8), values)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        scales, values = self._read(first, count)
        return ((values.astype(np.float32) - 8) * scales).reshape(count, -1)

    def _read(self, first: int, count: int) -> tuple[NDArray[np.float16], Bytes]:
        packed, scales = self.pieces
        values, exact = nibbles(read_rows(packed, first, count)), read_floats(scales, first, count)
        largest = np.abs(exact).max()
        if not largest <= np.finfo(np.float16).max:  # Written so that a NaN is refused too.
            raise ModelError(
                f"The tensor {scales.name:.120} in {scales.path} has the scale {largest:g}, which q4_0's float16 "
                f"cannot hold. {CURE}"
            )
        scale_columns = np.arange(values.shape[1]) * GROUP_WEIGHTS // self.group_size
        return exact.astype(np.float16).take(scale_columns, axis=1).reshape(count, -1, 1), values


def _group_size(group: Fields) -> int:
    """How many weights share a scale. One scale for a whole row is a group longer than any."""
    require_variant(group, "format", "pack-quantized", None)
    weights = group.section("weights")
    require_variant(weights, "num_bits", 4)
    require_variant(weights, "type", "int", None)
    require_variant(weights, "symmetric", True, None)
    require_variant(weights, "strategy", "group", "channel")
    require_variant(weights, "actorder", None, False, "weight", "static")  # The others scatter a group over its row.
    size = MAX_COUNT if weights.get("strategy") == "channel" else weights.count("group_size")
    if size % GROUP_WEIGHTS:
        raise ModelError(f"{weights.where}: group_size is {size}; q4_0 needs a multiple of {GROUP_WEIGHTS}. {CURE}")
    return size
