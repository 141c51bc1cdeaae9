"""What the planner needs to know of a machine."""

from dataclasses import dataclass

from colibri_jax.machine.cpu import thread_count
from colibri_jax.machine.memory import anonymous_rss_bytes, available_memory, rss_bytes


@dataclass(frozen=True)
class Machine:
    available_bytes: int
    origin: str  # Of `available_bytes`, for people.
    process_bytes: int  # What the process holds already and the budget must cover.
    threads: int


def probe_machine(outside_bytes: int = 0) -> Machine:
    """This machine, now. The budget covers this process, less `outside_bytes` that were in use before the model."""
    available, held = available_memory(), max(rss_bytes() - outside_bytes, 0)
    return Machine(available.nbytes + min(anonymous_rss_bytes(), held), available.origin, held, thread_count())
