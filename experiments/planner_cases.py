"""Real runs, kept with all that the planner knew of them, so that they can be planned again with other constants.

Each is planned as before a download: with no routing record, and with rates that were measured just before.
Speculation is off where speed counts: its gain depends on the text, and is not predicted.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from colibri_jax.notation.sizes import MIB
from colibri_jax.plan import Plan
from colibri_jax.plan.fit import Fit
from colibri_jax.plan.footprint import server_bytes
from colibri_jax.plan.machine import Machine, Rates, probe_machine
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.planner import plan_for
from colibri_jax.plan.speed import EARLY_TOKENS
from colibri_jax.settings.schema import Serving, Settings
from colibri_jax.store.locate import locate
from colibri_jax.store.store import Store
from experiments import harness, routing, serving
from experiments.client import serving as server

LATE_TOKENS = 32  # Of the answer that fills the context.


@dataclass(frozen=True)
class Design:
    """A budget is the least that works, plus a share of the weights. Each comes with a context."""

    runs: tuple[tuple[float, int], ...]
    servers: tuple[tuple[float, int], ...]
    prompts: tuple[str, ...]


SEEN = Design(((0.1, 512), (0.4, 512), (0.75, 512), (1.3, 2048)), ((1.5, 256),), serving.PROMPTS[:3])
UNSEEN = Design(((0.03, 640), (0.25, 768), (0.6, 640), (1.6, 1024)), ((0.7, 320),), routing.PROMPTS[:3])


@dataclass(frozen=True)
class Case:
    model: str
    command: str
    settings: dict[str, Any]
    process_bytes: int
    threads: int
    peak_bytes: int = 0
    rates: Rates | None = None
    speeds: tuple[float, ...] = ()  # In tokens a second: a first answer, the end of the context, and a prompt.

    @property
    def flags(self) -> list[str]:
        return [f"--{name}={str(value).lower()}" for name, value in self.settings.items()]

    def plan(self, fit: Fit) -> Plan:
        outline, settings = _store(self.model).outline, Settings.parse(self.settings)
        machine = Machine(1 << 60, "", self.process_bytes, self.threads, rates=self.rates, fit=fit)
        if self.command == "serve":
            machine = replace(machine, server_bytes=server_bytes(outline, settings, Serving()))
        return plan_for(outline, machine, settings)


def measure_cases(model: str, design: Design) -> Iterator[Case]:
    for share, context in design.runs:
        yield _with_runs(_budgeted(model, "run", share, context=context, speculation=False), design.prompts)
    for share, context in design.servers:
        yield _with_requests(_budgeted(model, "serve", share, context=context, batch_size=len(design.prompts)))


@functools.cache
def _store(model: str) -> Store:
    return locate(model).open()


def _budgeted(model: str, command: str, share: float, **settings: Any) -> Case:
    _store(model)  # Imports it.
    case = Case(model, command, {**settings, "heat_profile": False}, 0, probe_machine(False).threads)
    ample = harness.colibri("plan", model, *case.flags, "--memory=1T", *(["--serve"] if command == "serve" else []))
    budget_mib = 1 + int(ample["least_budget_bytes"] + share * ample["weights_bytes"]) // MIB
    process_bytes = ample["runtime_bytes"] - case.plan(Fit()).runtime_bytes
    return replace(case, settings={**case.settings, "memory": f"{budget_mib}M"}, process_bytes=process_bytes)


def _with_runs(case: Case, prompts: tuple[str, ...]) -> Case:
    """One run compiles and fills the context. The median of the short answers counts."""

    def run(prompt: str, tokens: int, *flags: str) -> dict[str, Any]:
        options = "--raw", "--ignore-eos", "--max-tokens", tokens, "--prompt", prompt
        return harness.colibri("run", case.model, *case.flags, *options, *flags)

    store, settings = _store(case.model), Settings.parse(case.settings)
    full = run(harness.text_of(case.model, settings.context - LATE_TOKENS - 1), LATE_TOKENS, "--no-compile-cache")
    harness.colibri("plan", case.model, *case.flags, "--remeasure")
    rates = RateBook().known(store.spread, store.outline.encodings, probe_machine(False), settings)
    first_tok_s = median(run(prompt, EARLY_TOKENS)["decode_tok_s"] for prompt in prompts)
    speeds = first_tok_s, full["decode_tok_s"], full["prefill_tok_s"]
    return replace(case, peak_bytes=full["peak_rss_bytes"], rates=rates, speeds=speeds)


def _with_requests(case: Case) -> Case:
    """As many at once as the batch takes, each with a prompt of its own that nearly fills the context."""
    settings = Settings.parse(case.settings)
    text = harness.text_of(case.model, settings.context - 2 * LATE_TOKENS)
    with server(case.model, *case.flags, "--no-compile-cache") as client, ThreadPoolExecutor() as pool:
        prompts = [f"{number}. {text}" for number in range(settings.batch_size)]
        list(pool.map(lambda prompt: serving.token_times(client, prompt, LATE_TOKENS), prompts))
        return replace(case, peak_bytes=client.call("/status")[1]["peak_rss_bytes"])
