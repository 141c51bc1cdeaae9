"""The model on the CPU, and on the GPU within each row's budgets.

A row compares its logits before it is timed, and its timed answers too. Its peaks cover all that it did.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np

from colibri_jax.api.loading import open_model
from colibri_jax.api.model import Model
from colibri_jax.generation.answer import Completion
from colibri_jax.machine.cuda import Cuda
from colibri_jax.machine.memory import available_memory, peak_rss_bytes
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.settings.configuration import configure
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import silent
from colibri_jax.tiers.native.library import Event, EventKind
from experiments.gpu.operations import Arrays, difference
from experiments.gpu.steps import Check, Figures
from experiments.gpu.vulkan import VulkanMemory
from experiments.gpu.workloads import (
    IN_RAM,
    LONG_STEP_TOKENS,
    ON_DEVICE,
    ON_DISK,
    PRESENCE_PENALTY,
    PROMPT,
    QUESTION_TOKENS,
    Workload,
    text,
)

# `gpu_memory` leaves out the driver's own: loaded code, the kernels' stacks, and XLA's libraries. Not measured.
DRIVER_BYTES = 512 * MIB
COMPARED_POSITIONS = 0, 1, -2, -1
TIERS_USED = {ON_DEVICE: "device", IN_RAM: "host", ON_DISK: "disk", PROMPT: "host"}  # The farthest, for each row.


@dataclass(frozen=True)
class Reference:
    """What the CPU gave."""

    name: str
    arrays: Arrays


def run_on_cpu(workload: Workload, store: Path, has_prompt: bool) -> Iterator[Figures | Reference]:
    budget_bytes = workload.budgets[IN_RAM].host_bytes
    memory = budget_bytes if budget_bytes <= available_memory().nbytes else None  # Any budget gives the same bits.
    with _load(store, device="cpu", memory=memory, context=workload.context(PROMPT)) as model:
        yield Reference("logits", _logits(model))
        answers = [_answer(model, workload, seed) for seed in range(workload.answers + 1)]
        yield Reference("answers", _bits(answers))
        yield {"threads": model.plan.threads, "load_s": answers[0].load_s, "tok_s": _decode_tok_s(answers[1:])}
        yield {"hottest_quarter_share": _hottest_quarter_share(model, workload)}
        if has_prompt:
            prompt = _prompt(model, workload, seed=1)
            yield Reference("prompt", _bits([prompt]))
            yield {"prompt_tok_s": prompt.prefill_tok_s}


def run_row(workload: Workload, store: Path, row: str, references: dict[str, Arrays]) -> Iterator[Figures | Check]:
    def compared(name: str, found: Arrays) -> Check:
        if name not in references:
            return Check(f"bits of the {name}", False, "the CPU gave nothing to compare them with")
        problem = difference(references[name], found)
        return Check(f"bits of the {name}", not problem, problem)

    budgets, watch = workload.budgets[row], DeviceWatch(VulkanMemory(workload) if workload.vulkan else Cuda(0))
    limits = {"gpu_memory": budgets.gpu_bytes, "memory": budgets.host_bytes}
    limits |= {"hot_layer_limit": budgets.host_weights_bytes, "context": workload.context(row)}
    with _load(store, **{"device": workload.vulkan} if workload.vulkan else {"kernels": "cuda"}, **limits) as model:
        yield compared("logits", _logits(model))
        watch.look()
        warming = _prompt(model, workload, seed=0) if row == PROMPT else _answer(model, workload, seed=0)
        before = model.counters()
        if row == PROMPT:
            timed = [_prompt(model, workload, seed=1)]
        else:
            timed = [_answer(model, workload, seed + 1) for seed in range(workload.answers)]
        moved = {name: model.counters()[name] - before[name] for name in ("promoted_bytes", "missed_bytes")}
        watch.look()
        yield compared("prompt", _bits(timed)) if row == PROMPT else compared("answers", _bits([warming, *timed]))
        yield _prompt_figures(model, timed[0], moved["promoted_bytes"]) if row == PROMPT else _decode_figures(timed)
        held: Counter[str] = Counter()
        for block in model.blocks().records:
            held[block["tier"]] += block["bytes"]
        yield {"load_s": warming.load_s} | {f"{tier}_bytes": held[tier] for tier in ("device", "host", "disk")}
        if workload.vulkan:
            yield from _vulkan_checks(model, row, held["device"], budgets.gpu_bytes)
            yield _within("host's peak RSS", peak_rss_bytes(), budgets.host_bytes)
            return
        uses_host = moved["promoted_bytes"] or held["device"] < held.total()
        farthest = "disk" if moved["missed_bytes"] else "host" if uses_host else "device"
        holds_enough = held["device"] > 0 and (row == ON_DEVICE or held["host"] > 0)
        yield Check("tiers", farthest == TIERS_USED[row] and holds_enough, f"the farthest in use is the {farthest}")
        if workload.is_emulated:
            yield _within("device's live arrays", _emulated_device_bytes(model), budgets.gpu_bytes)
        else:
            yield from watch.checks(model._engine.device, budgets.gpu_bytes)
        yield _within("host's peak RSS", peak_rss_bytes(), budgets.host_bytes)
        if row in (IN_RAM, ON_DISK):
            yield _fates_of_picks(model, workload)


class DeviceWatch:
    """What this process takes of the device from now on. JAX's pool never shrinks, so a few looks find its peak."""

    def __init__(self, driver: Cuda | VulkanMemory) -> None:
        self._driver = driver
        self._first_free_bytes = self._least_free_bytes = driver.memory()[0]

    def look(self) -> None:
        self._least_free_bytes = min(self._least_free_bytes, self._driver.memory()[0])

    @property
    def taken_bytes(self) -> int:
        return self._first_free_bytes - self._least_free_bytes

    def checks(self, device: jax.Device, budget_bytes: int) -> Iterator[Check]:
        self.look()
        yield _within("device's peak by JAX", device.memory_stats()["peak_bytes_in_use"], budget_bytes)
        yield _within("device's peak by the driver", self.taken_bytes, budget_bytes + DRIVER_BYTES)


def _vulkan_checks(model: Model, row: str, held_bytes: int, budget_bytes: int) -> Iterator[Check]:
    plan, tier = model.plan.vulkan, model._engine.tiers.vulkan_tier
    assert plan and tier
    holds_enough = held_bytes >= plan.kept_bytes / 2 > 0 and (plan.kept_experts == plan.experts) == (row == ON_DEVICE)
    detail = f"the device has {format_size(held_bytes)}, with room for {plan.kept_experts} of {plan.experts} experts"
    yield Check("tiers", holds_enough, detail)
    yield _within("device's allocations", tier.queue.allocated_bytes() if tier.queue else 0, budget_bytes)


def _emulated_device_bytes(model: Model) -> int:
    """Neither JAX's CPU nor the emulated driver counts its memory, so this is every array but the host's slabs."""
    of_host = {slab.address for slab in model._engine.tiers.host.slabs.values()}
    buffers = {array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}
    return sum(nbytes for address, nbytes in buffers.items() if address not in of_host)


def _within(name: str, nbytes: int, budget_bytes: int) -> Check:
    """A peak of nothing was not measured."""
    return Check(name, 0 < nbytes <= budget_bytes, f"{format_size(nbytes)} of {format_size(budget_bytes)}")


def _load(store: Path, **settings: Any) -> Model:
    """As a command does, so that the host's budget is for the whole process. No token is drafted or reused."""
    plain = {"speculation": False, "prefix_reuse": False, "heat_profile": False, "preload": True, "kv_dtype": "f16"}
    return open_model(configure({"model": store, **plain, **settings}, "the check"), silent, whole_process=True)


def _logits(model: Model) -> Arrays:
    """Of a short step and of a long one."""
    prompts = (model.tokenize(text(tokens, seed=99), raw=True) for tokens in (QUESTION_TOKENS, LONG_STEP_TOKENS))
    logits = [np.array(model.logits(prompt, COMPARED_POSITIONS)) for prompt in prompts]
    if not np.isfinite(logits).all():
        raise ValueError("Some logits are not finite.")
    return logits


def _answer(model: Model, workload: Workload, seed: int) -> Completion:
    options = {"max_tokens": workload.answer_tokens, "temperature": 0, "presence_penalty": PRESENCE_PENALTY}
    return model.generate(text(QUESTION_TOKENS, seed), raw=True, ignore_eos=True, **options)


def _prompt(model: Model, workload: Workload, seed: int) -> Completion:
    return model.generate(text(workload.prompt_tokens, seed), raw=True, max_tokens=1, temperature=0)


def _bits(answers: Sequence[Completion]) -> Arrays:
    """A log-probability depends on every logit."""
    return [np.array([each.logprobs for each in answers]), np.array([each.token_ids for each in answers])]


def _decode_tok_s(answers: Sequence[Completion]) -> float:
    return median(each.decode_tok_s or 0 for each in answers)


def _decode_figures(answers: Sequence[Completion]) -> Figures:
    tokens = sum(len(each.token_ids) - 1 for each in answers)
    return {
        "tok_s": _decode_tok_s(answers),
        "distinct_tokens": len({token for each in answers for token in each.token_ids}),
        "token_used_bytes": sum(each.decode_used_bytes for each in answers) / tokens,
        "token_missed_bytes": sum(each.decode_missed_bytes for each in answers) / tokens,
    }


def _prompt_figures(model: Model, prompt: Completion, uploaded_bytes: int) -> Figures:
    outline, plan, tokens = model._engine.outline, model.plan, prompt.prompt_tokens
    config: Any = outline.config
    weights: Counter[str] = Counter()
    for block in outline.blocks:
        weights[block.role] += block.weights
    return {
        "tok_s": prompt.prefill_tok_s,
        "tokens": tokens,
        "chunk_tokens": plan.chunk_tokens,
        "uploaded_bytes": uploaded_bytes,
        # What the budget cannot hold has to cross the link once, unless no token picks it.
        "least_uploaded_bytes": min(uploaded_bytes, max(plan.weights_bytes - plan.gpu_budget_bytes, 0)),
        "weight_products": tokens * (weights["dense"] + weights["expert"] * config.top_k // config.experts),
        # Each token meets the keys and the values of those up to itself.
        "attention_products": tokens * (tokens + 1) * config.layers * config.heads * config.head_width,
    }


def _hottest_quarter_share(model: Model, workload: Workload) -> float:
    """Of one text's picks, those of the quarter of each layer's experts that another text picked most."""
    experts, tokens = workload.config["num_experts"], min(workload.prompt_tokens, 128)
    first, second = (model.routing(model.tokenize(text(tokens, seed), raw=True)).experts for seed in (2, 3))
    shares = []
    for ranking, picks in zip(np.asarray(first), np.asarray(second), strict=True):
        hottest = np.bincount(ranking.ravel(), minlength=experts).argsort()[-experts // 4 :]
        shares.append(np.isin(picks, hottest).mean())
    return float(np.mean(shares))


def _fates_of_picks(model: Model, workload: Workload) -> Figures:
    """From the events of one more answer, which is not timed."""
    pool = model._engine.tiers.host
    pool.set_accounts(True, True)
    _answer(model, workload, seed=workload.answers + 1)
    return count_fates(pool.take_events(), model._engine.outline)


def count_fates(events: Sequence[Event], outline: Outline) -> Figures:
    """How often the device lacked an expert, and what became of it.

    One that the host computes while it migrates counts as uploaded. One that was uploaded ahead of its use is no miss.
    """
    picks = misses = uploads = 0
    layer, missed = None, set()
    for kind, index, *_ in events:
        if (block := outline.blocks[index]).role != "expert":
            continue
        if kind in (EventKind.DEVICE_HIT, EventKind.HIT, EventKind.MISS):
            if block.layer != layer:
                layer, missed = block.layer, set()
            picks += 1
            if kind != EventKind.DEVICE_HIT:
                misses += 1
                missed.add(index)
        elif kind == EventKind.PROMOTE and index in missed:
            uploads += 1
    return {
        "picks": picks,
        "device_misses": misses,
        "misses_uploaded_share": uploads / misses if misses else None,
        "misses_on_host_share": 1 - uploads / misses if misses else None,
    }
