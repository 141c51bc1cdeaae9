"""A back end: all that the planner and the engine may know of where, and how, the arithmetic runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from colibri_jax.formats.packing import Packing
from colibri_jax.kernels.cuda.modules import Module
from colibri_jax.kernels.ops import Ops

_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What one token asks of the kernels, besides its products with the weights. A family states it."""

    width: int  # The values that pass from layer to layer, at most.
    has_experts: bool = False
    picked_hidden: int = 0  # The hidden values of all the experts that it picks in a layer.
    layer_floats: int  # The most values that one layer holds at a time.
    fixed_floats: int = 0  # It holds these besides, however few the tokens of its step are.
    held_floats: int = 0  # What a stack keeps of a whole picture between its calls.
    widest_input: int  # The most values that go into any one product.
    by_head_input: int = 0  # The same for a product by heads.
    heads: int = 0  # The attention scores for each earlier token,
    attention_products: int = 0  # the multiply-adds that one layer spends on each earlier token,
    key_width: int = 0  # and the values in a token's keys.
    attended_limit: int = 0  # With an indexer, `attention_products` go to at most so many earlier tokens,
    index_products: int = 0  # and these to all of them, as a mean over the layers that attend.
    attends_within: bool = False  # Whether it calls `Ops.attend_within`, on texts as long as the context,
    relative_buckets: int = 0  # with a `Relative` of so many buckets,
    held_keys: int = 0  # or on so many keys that a stack holds.


class Backend(ABC):
    """`ops` does the arithmetic. The rest tells the planner and the engine what that costs and what it promises.

    Each subclass is a frozen dataclass that is cheap to make, since the planner makes many: only `ops`, `name` and
    `describe` touch the machine. The plan carries the one that the engine uses, and no other package asks its kind.
    """

    # Back ends with the same `arithmetic` give the same bits, so they may share a model.
    arithmetic: ClassVar[str]
    # Whether a token's bits are the same in a step of any size. Prefix reuse and speculation rest on that, and without
    # it the planner keeps to one chunk size at every budget.
    is_batch_invariant: ClassVar[bool]
    # Whether a pass is worth compiling as one call, and may lease blocks within it. That takes kernels which read no
    # weight and change no state when a step has no real tokens.
    fuses_layers: ClassVar[bool]
    # Whether `ops.zeros` costs memory only where it has been written.
    commits_lazily: ClassVar[bool]
    # Whether a product reads its weights as they are packed. Otherwise it widens them all first.
    reads_packed_weights: ClassVar[bool]
    # Whether it runs on an NVIDIA GPU, by `modules`. Its steps take none of the host's memory.
    runs_on_card: ClassVar[bool] = False
    # What it rounds more coarsely than the others do, for speed. Empty if it is exact.
    coarse_rounding: ClassVar[str] = ""

    @property
    def trades_accuracy(self) -> bool:
        return bool(self.coarse_rounding)

    @property
    @abstractmethod
    def ops(self) -> Ops:
        """Raises a `MachineError` if this machine cannot run them."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The value of the `kernels` setting that asks for it."""

    @abstractmethod
    def runtime_bytes(self, workload: Workload, encodings: Collection[str], context: int) -> int:
        """What running adds to the process for good, such as the kernels' own buffers."""

    @abstractmethod
    def step_bytes(self, workload: Workload, call_weights: int, tokens: int, context: int, sequences: int) -> int:
        """What a step of `tokens` tokens needs besides its activations. `call_weights` is the most in one call."""

    @property
    def on_host(self) -> "Backend":
        """The one that gives the same bits on the CPU."""
        return self

    def modules(self, packings: Collection[Packing], pages: Collection[jax.ShapeDtypeStruct]) -> list[Module]:
        """What a card must have loaded, for matrices that are packed so and for such pages of keys."""
        return []

    def describe(self, platform: str = "cpu") -> str:
        """The name that results have for it. Raises a `MachineError` if this machine cannot run it."""
        _ = self.ops
        return f"{platform}-{self.name}"

    def device_slab(self, slots: int, block_bytes: int, device: jax.Device) -> jax.Array:
        """Room for blocks in a device's own memory."""
        with jax.default_device(device):  # Or it would be made on the first device, and then moved.
            return jnp.zeros((slots, block_bytes), np.uint8, device=device)

    def source_files(self) -> list[Path]:
        """The files whose change makes its compiled functions stale."""
        return [*_PACKAGE.glob("kernels/*.py"), *_PACKAGE.glob("formats/*.py")]
