"""What the planner needs to know of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax

from colibri_jax.errors import MachineError
from colibri_jax.gpu.starting import Gpu
from colibri_jax.gpu.vulkan import VulkanGpu
from colibri_jax.machine.address_space import MappingLimit, mapping_limits
from colibri_jax.machine.cpu import thread_count
from colibri_jax.machine.disk import Disk
from colibri_jax.machine.memory import anonymous_rss_bytes, available_memory, rss_bytes
from colibri_jax.notation.sizes import MIB, round_up
from colibri_jax.plan.card_rates import CardRates
from colibri_jax.plan.fit import Fit
from colibri_jax.plan.results import Companion
from colibri_jax.store.outline import Outline

PLENTY_BYTES = 1 << 60  # Free memory, for a plan that asks what a model needs and not what fits.
PROCESS_STEP_BYTES = 8 * MIB  # A process's size is rounded up to this, so that its jitter seldom reaches the plan.
PROCESS_JITTER_BYTES = 2 * MIB  # Between runs and between commands. A budget that one names must do for the next.


@dataclass(frozen=True)
class VulkanRates:
    """Of experts, by encoding as in `Rates`."""

    decode_bytes_s: Mapping[str, float]
    prompt_products_s: Mapping[str, float]
    latency_s: float  # Of a submission that has next to nothing to do.


@dataclass(frozen=True)
class Rates:
    disk_bytes_s: float
    # By encoding: the weight bytes that one token gets through in a second, and a prompt's multiply-adds.
    decode_bytes_s: Mapping[str, float]
    prompt_products_s: Mapping[str, float]
    python_steps_s: float
    upload_bytes_s: float | None = None  # To a GPU that runs plain JAX. The kernels' rates above are then that GPU's.
    card: CardRates | None = None  # Of a GPU that runs the CUDA kernels. Those above are then the CPU's.
    vulkan: VulkanRates | None = None

    @property
    def memory_bytes_s(self) -> float:
        """Nothing but memory holds the fastest encoding back."""
        return max(self.decode_bytes_s.values())


class Link(NamedTuple):
    """Between hosts. The defaults are those of gigabit Ethernet."""

    latency_s: float = 200e-6
    bytes_s: float = 117e6


@dataclass(frozen=True)
class Machine:
    available_bytes: int
    origin: str  # Of `available_bytes`, for people.
    process_bytes: int  # What the process holds already and the budget must cover.
    threads: int
    disk: Disk | None = None  # Under the store.
    rates: Rates | None = None  # Without them, a plan predicts no speed.
    gpu: Gpu | None = None
    link: Link = Link()
    draft: Outline | None = None  # A second model, which the process is to hold whole, or an MTP layer.
    companions: tuple[Companion, ...] = ()  # They are loaded after any import, so `process_bytes` lacks them.
    rounding_bytes: int = 0  # The part of `process_bytes` that is not held, and that a tight budget may take back.
    server_bytes: int = 0  # The part of it that a server sets aside for requests.
    mapping_limits: tuple[MappingLimit, ...] = ()
    fit: Fit = field(default_factory=Fit)
    vulkan: VulkanGpu | None = None  # For experts. `gpu` is then None.

    def setting_aside(self, server_bytes: int, fetch_bytes: int) -> "Machine":
        """With room for a server's requests, and for blocks on their way from a remote store."""
        return replace(self, process_bytes=self.process_bytes + server_bytes + fetch_bytes, server_bytes=server_bytes)


def probe_machine(whole_process: bool, outside_bytes: int = 0) -> Machine:
    """This machine, now. The budget covers this whole process, or else what it has gained since `outside_bytes`."""
    try:
        jax.devices("cpu")  # Its threads are part of the process.
    except (RuntimeError, AssertionError) as error:
        raise MachineError("JAX cannot start its CPU back end. Unset JAX_PLATFORMS, or add cpu to it.") from error
    available, held = available_memory(), rss_bytes()
    if whole_process:
        own, process = anonymous_rss_bytes(), round_up(held + PROCESS_JITTER_BYTES, PROCESS_STEP_BYTES)
    else:
        own = process = held = max(held - outside_bytes, 0) if outside_bytes else 0
    machine = Machine(available.nbytes + own, available.origin, process, thread_count(), rounding_bytes=process - held)
    return replace(machine, mapping_limits=tuple(mapping_limits()))
