"""How fast a model runs here, and how near that is to what the disk and the memory allow."""

from dataclasses import dataclass, replace

from colibri_jax.api.loading import open_model
from colibri_jax.api.model import runtime_of
from colibri_jax.errors import SettingsError, StoreError
from colibri_jax.generation.answer import Completion
from colibri_jax.gpu import starting
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.lab.prose import prose_tokens
from colibri_jax.machine.memory import rss_bytes
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.measure import disk_probes, probes
from colibri_jax.plan.measure.card_probes import CardProbe
from colibri_jax.settings.configuration import Configuration
from colibri_jax.settings.fields import setting, whole
from colibri_jax.store.progress import Progress
from colibri_jax.store.store import Store

USUAL_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int | None = setting(None, whole(1, 1 << 26), "Of each prompt. Default: 512, or as many as fit.")
    max_tokens: int = setting(64, whole(2, 1 << 26), "Of each answer. Default: 64.")


@dataclass(frozen=True)
class Bound:
    """The decoding speed that disk and memory bandwidth allow, and which of the two sets it."""

    disk_bytes_s: float | None  # Not measured if nothing was read.
    memory_bytes_s: float  # With the CUDA kernels, the GPU's.
    bound: str
    bound_tok_s: float


@dataclass(frozen=True)
class Report:
    """A figure that is not given for both requests is the second request's."""

    model: str
    backend: str
    threads: int
    prompt_tokens: int
    generated_tokens: int
    load_s: float
    first_ttft_s: float
    second_ttft_s: float
    prefill_tok_s: float
    decode_tok_s: float
    guessed_tokens: int
    accepted_tokens: int
    peak_rss_bytes: int
    budget_bytes: int
    disk_read_bytes: int
    hit_rate: float
    disk_bytes_s: float | None
    memory_bytes_s: float
    bound: str
    bound_tok_s: float
    share_of_bound: float
    prefer_cached: float = 0.0


def bench(configuration: Configuration, workload: Workload, progress: Progress) -> Report:
    """Two requests with different prompts. The second reuses no prefix."""
    settings = replace(configuration.settings, prefix_reuse=False)
    with open_model(replace(configuration, settings=settings), progress, whole_process=True, needs="generate") as model:
        plan, store = model.plan, runtime_of(model).store
        length = workload.prompt_tokens or max(min(USUAL_PROMPT_TOKENS, plan.context - workload.max_tokens), 1)
        if length + workload.max_tokens > plan.context:
            raise SettingsError(
                f"A prompt of {length} tokens and an answer of {workload.max_tokens} do not fit a context of "
                f"{plan.context}. Raise --context, or lower --prompt-tokens or --max-tokens."
            )
        tokens = prose_tokens(model, 2 * length)
        first, second = (
            model.generate(prompt, max_tokens=workload.max_tokens, ignore_eos=True)
            for prompt in (tokens[:length], tokens[length:])
        )
    backend, card = layout_of(plan).backend, None
    if backend.runs_on_card:  # The model has left the GPU, and the probe takes its place.
        card = CardProbe(
            backend, starting.jax_gpus()[0], (plan.gpu_bytes or plan.device_bytes) // 2, settings.compile_cache
        )
    bound = measure_bound(second, store, plan.threads, (plan.budget_bytes - rss_bytes()) // 2, card)
    assert first.ttft_s and second.ttft_s and second.prefill_tok_s and second.decode_tok_s
    return Report(
        model=plan.model,
        backend=second.backend,
        threads=plan.threads,
        prompt_tokens=length,
        generated_tokens=len(second.token_ids),
        load_s=first.load_s,
        first_ttft_s=first.ttft_s,
        second_ttft_s=second.ttft_s,
        prefill_tok_s=second.prefill_tok_s,
        decode_tok_s=second.decode_tok_s,
        guessed_tokens=second.guessed_tokens,
        accepted_tokens=second.accepted_tokens,
        peak_rss_bytes=second.peak_rss_bytes,
        budget_bytes=plan.budget_bytes,
        disk_read_bytes=second.disk_read_bytes,
        hit_rate=second.hit_rate,
        share_of_bound=second.decode_tok_s / bound.bound_tok_s,
        prefer_cached=second.prefer_cached,
        **vars(bound),
    )


def measure_bound(
    completion: Completion, store: Store, threads: int, most_bytes: int, card: CardProbe | None = None
) -> Bound:
    """From the bytes that decoding used and missed, and from rates measured now, in at most `most_bytes`."""
    tokens = len(completion.token_ids) - 1
    disk = _disk_bytes_s(store, most_bytes) if completion.decode_missed_bytes else None
    if card:
        memory, memory_name = card.memory_bytes_s(), "GPU memory bandwidth"
    else:
        probe = probes.KernelProbe(choose_backend(None, threads), most_bytes)
        memory, memory_name = probe.memory_bytes_s(threads), "memory bandwidth"
    seconds, bound = max(
        (completion.decode_missed_bytes / disk if disk else 0, "disk"),
        (completion.decode_used_bytes / memory, memory_name),
    )
    return Bound(disk, memory, bound, tokens / seconds)


def _disk_bytes_s(store: Store, most_bytes: int) -> float:
    """At the best queue depth."""
    try:
        return max(disk_probes.rates_by_depth(store, round_s=0.15, most_bytes=most_bytes).values())
    except OSError as error:
        raise StoreError(f"Cannot read {error.filename}: {error.strerror}. Run colibri doctor --deep.") from error
