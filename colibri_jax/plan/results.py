"""The parts of a plan that predict and advise."""

from dataclasses import dataclass

Range = tuple[float, float]


@dataclass(frozen=True)
class Speed:
    """All of it is predicted. `decode_tok_s` is for a first answer, and `full_...` for a full context."""

    decode_tok_s: float
    decode_range_tok_s: Range
    full_decode_tok_s: float
    prompt_tokens: int  # The prompt that the next two are for.
    prefill_tok_s: float
    ttft_s: float
    bound: str  # Such as "disk", "memory bandwidth" or "compute". docs/planning.md lists them.
    prefill_bound: str
    disk_bytes_per_token: int
    hit_rate: float  # Of all the weight bytes that a token uses.
    expert_hit_range: Range | None  # Of the cold experts, if there are any.
    hit_rate_origin: str
    disk_bytes_s: float
    memory_bytes_s: float
    # The rest is for the CUDA kernels. An origin is "measured", "stated", "derived" or "assumed".
    gpu_hit_rate: float | None = None  # Of all the weight bytes that a token uses, those that the GPU has already.
    uploaded_bytes_per_token: int | None = None
    host_computed_bytes_per_token: int | None = None
    gpu_bytes_s: float | None = None
    gpu_rate_origin: str | None = None
    link_bytes_s: float | None = None
    link_rate_origin: str | None = None
    gpu_tflops: float | None = None
    gpu_tflops_origin: str | None = None


@dataclass(frozen=True)
class Rung:
    """The plan at another context."""

    context: int
    kv_bytes: int
    displaced_bytes: int | None  # The weights that this context pushes from memory to disk.
    full_decode_tok_s: float | None  # Both are None if it does not fit.
    verdict: str


@dataclass(frozen=True)
class Remedy:
    name: str
    how: str
    full_decode_tok_s: float
    gain: float | None  # Over the plan's own speed; None if the plan does not run at all.


@dataclass(frozen=True)
class Target:
    tok_s: float
    memory_bytes: int | None  # The least budget that reaches it, if any does.
    best_tok_s: float  # With all the memory that the settings can use.


@dataclass(frozen=True)
class Advice:
    kv_bytes_per_1000_tokens: int
    longest_context: int  # Zero if none fits.
    ladder: tuple[Rung, ...]
    remedies: tuple[Remedy, ...]
    target: Target | None


@dataclass(frozen=True)
class Companion:
    """An encoder that a server holds beside its main model."""

    model: str
    nbytes: int  # All that it takes of the budget.
    least_bytes: int  # What it would take if it streamed.
    is_resident: bool


@dataclass(frozen=True)
class VulkanPlan:
    """The experts on a Vulkan device."""

    device: str
    memory: str  # Its "own", "shared" with the host, or the host's slots themselves: "imported".
    budget_bytes: int
    least_budget_bytes: int  # To keep one expert.
    nbytes: int  # Its slots and scratch.
    kept_bytes: int
    kept_experts: int
    experts: int  # All that the model has.
    cpu_decode_tok_s: float | None = None  # Predicted for the same settings without the device.


@dataclass(frozen=True)
class VisionPlan:
    """For a language model that is shown one photo of 12 megapixels."""

    tokens: int
    weights_bytes: int  # The tower's. They stream.
    lasting_bytes: int  # Set aside from the first picture on.
    borrowed_bytes: int  # From the weights' room, while the picture is read.
    least_budget_bytes: int
    seconds: float | None  # Predicted for the tower alone.


@dataclass(frozen=True)
class StackPlan:
    """The turn of one of an image model's stacks."""

    name: str
    weights_bytes: int
    peak_bytes: int
    seconds: float | None


@dataclass(frozen=True)
class ImagePlan:
    """For one picture. The times are predicted, and absent if the machine's rates are not known."""

    width: int
    height: int
    steps: int
    seconds: float | None
    stacks: tuple[StackPlan, ...]
