"""The planner's constants that no probe measures. `python -m experiments.planner fit` finds them from real runs."""

from dataclasses import dataclass

PYTHON_STEPS_S = 12.5e6  # The processor's times below are for this pace, and scale with it.


@dataclass(frozen=True)
class Fit:
    """The defaults were fitted on the machine and the models that docs/performance.md names."""

    # Factors on the probes' rates. Attention's is the memory's or that of a product of f16 weights, whichever binds.
    product_efficiency: float = 1.04
    attention_efficiency: float = 1.14
    prompt_efficiency: float = 1.0
    disk_efficiency: float = 0.936
    request_s: float = 96e-6  # What each block adds to the disk's time, on any processor.

    layer_s: float = 148e-6  # What a layer takes besides its products: small kernels, and starting and joining threads.
    read_s: float = 158e-6  # The processor's time for one cold block, whatever its size.
    read_slowdown: float = 4.32  # A byte from disk delays the kernels as long as reading so many from memory would.
    unwarmed_share: float = 0.492  # Of the experts' cache, which a first answer has yet to fill.

    overlap: float = 10.4  # Computing and reading add up as a norm of this order. At 1 they would not overlap at all.

    # The margins that the budget holds for the worst case, and a usual run leaves alone.
    unused_runtime_mib: float = 4.73
    unused_program_share: float = 0.549
    unused_scratch_share: float = 0.648
    unused_server_share: float = 1.0
