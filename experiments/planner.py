"""Fit the planner's constants to real runs, and hold its predictions against runs that the fit did not see.

python -m experiments.planner measure seen.jsonl granite.gguf granite-x8.gguf smol.gguf
python -m experiments.planner fit seen.jsonl       # prints the values for colibri_jax/plan/fit.py
python -m experiments.planner measure unseen.jsonl --unseen granite.gguf granite-x8.gguf smol.gguf OTHER_MODEL...
python -m experiments.planner check unseen.jsonl
python -m experiments.planner large                # what a plan for 760B weights costs
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import msgspec
import numpy as np
from scipy.optimize import least_squares

from colibri_jax.notation.sizes import MIB
from colibri_jax.plan.fit import Fit
from experiments import harness
from experiments.planner_cases import SEEN, UNSEEN, Case, measure_cases

# The fit starts from these. A step away from one weighs a little as an error, which holds what the cases leave open.
PRIOR = Fit(
    **dict.fromkeys(("product_efficiency", "attention_efficiency", "prompt_efficiency", "disk_efficiency"), 0.9),
    **dict.fromkeys(("request_s", "layer_s", "read_s"), 100e-6),
    **dict.fromkeys(("unwarmed_share", "unused_program_share", "unused_scratch_share", "unused_server_share"), 0.5),
    read_slowdown=2,
    overlap=4,
    unused_runtime_mib=20,
)
PRIOR_WEIGHT = 0.05
MOST_SPEED_ERROR, MOST_MEMORY_ERROR = 0.15, 0.03
HEADER = "model", "command", "budget, MiB", "peak", "usual", "tok/s", "predicted", "full", "predicted"

# The size of GLM-5, in a family that runs here.
LARGE = {
    "model_type": "granitemoe",
    "dtype": "bfloat16",
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 2048,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 202_752,
}


def speed_ratios(case: Case, fit: Fit) -> list[float]:
    """Predicted over measured: a first answer, decoding with the context full, and a prompt. A server has none."""
    if not case.speeds:
        return []
    speed = case.plan(fit).speed
    predicted = speed.decode_tok_s, speed.full_decode_tok_s, speed.prefill_tok_s
    return [ours / real for ours, real in zip(predicted, case.speeds, strict=True)]


def memory_ratios(case: Case, fit: Fit) -> list[float]:
    return [case.plan(fit).usual_peak_bytes / case.peak_bytes]


def refit(
    fit: Fit, names: Sequence[str], cases: Sequence[Case], ratios: Callable[[Case, Fit], list[float]], weight: float
) -> Fit:
    """Least squares of the logarithms, over a factor on each of these constants."""

    def scaled(log_factors: np.ndarray) -> Fit:
        values = (getattr(fit, name) * factor for name, factor in zip(names, np.exp(log_factors), strict=True))
        return replace(fit, **dict(zip(names, values, strict=True)))

    def errors(log_factors: np.ndarray) -> np.ndarray:
        found = np.log([ratio for case in cases for ratio in ratios(case, scaled(log_factors))])
        return np.concatenate([weight * found, PRIOR_WEIGHT * log_factors])

    most = [-np.log(getattr(fit, name)) if name.endswith("_share") else np.inf for name in names]
    # The step of the differences is wide, since a plan rounds to whole bytes.
    options = {"bounds": (-np.inf, most), "diff_step": 0.01, "loss": "soft_l1", "f_scale": 0.1}
    return scaled(least_squares(errors, np.full(len(names), -0.01), **options).x)


def fitted(cases: Sequence[Case]) -> Fit:
    of_memory = [name for name in asdict(Fit()) if name.startswith("unused_")]
    of_speed = [name for name in asdict(Fit()) if name not in of_memory]
    fit = refit(PRIOR, of_speed, cases, speed_ratios, weight=1)
    return refit(fit, of_memory, cases, memory_ratios, weight=MOST_SPEED_ERROR / MOST_MEMORY_ERROR)


def cells(case: Case, fit: Fit) -> list[object]:
    plan = case.plan(fit)
    sizes = [nbytes // MIB for nbytes in (plan.budget_bytes, case.peak_bytes, plan.usual_peak_bytes)]
    pairs = zip(case.speeds[:2], speed_ratios(case, fit), strict=False)
    speeds = [f"{rate:.3g}" for real, ratio in pairs for rate in (real, real * ratio)]
    return [plan.model, case.command, *sizes, *(speeds or [""] * 4)]


def outcomes(case: Case, fit: Fit) -> Iterator[tuple[str, bool]]:
    yield "peak RSS within the budget", case.peak_bytes <= case.plan(fit).budget_bytes
    (memory,) = memory_ratios(case, fit)
    yield f"usual peak of `{case.command}` within {MOST_MEMORY_ERROR:.0%}", abs(memory - 1) <= MOST_MEMORY_ERROR
    for name, ratio in zip(("a first answer", "a full context", "a prompt"), speed_ratios(case, fit), strict=False):
        yield f"speed of {name} within {MOST_SPEED_ERROR:.0%}", abs(ratio - 1) <= MOST_SPEED_ERROR


def check(cases: Sequence[Case], fit: Fit) -> None:
    harness.print_table(HEADER, (cells(case, fit) for case in cases))
    found: dict[str, list[bool]] = {}
    for name, holds in (outcome for case in cases for outcome in outcomes(case, fit)):
        found.setdefault(name, []).append(holds)
    print()
    harness.print_table(("check", "result"), ((name, f"{sum(each)} of {len(each)}") for name, each in found.items()))


def plan_large(*flags: str) -> tuple[float, int]:
    """The time and the peak RSS of a plan for a shape of 760B weights."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LARGE))
        return harness.time_and_peak("plan", folder, "--quiet", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    measuring, *_ = parsers = [actions.add_parser(name) for name in ("measure", "fit", "check")]
    for each in parsers:
        each.add_argument("cases", type=Path, help="A file of JSON Lines, which `measure` adds to.")
    measuring.add_argument("models", nargs="+")
    measuring.add_argument("--unseen", action="store_true", help="Take other budgets, contexts and prompts.")
    actions.add_parser("large")
    given = parser.parse_args()
    if given.action == "large":
        for how, flags in (("measuring the rates", ["--remeasure"]), ("with the rates known", [])):
            seconds, peak = plan_large(*flags)
            print(f"a plan for 760B weights, {how}: {seconds:.1f} s, {peak // MIB} MiB")
    elif given.action == "measure":
        for model in given.models:
            for case in measure_cases(model, UNSEEN if given.unseen else SEEN):
                with given.cases.open("ab") as file:
                    file.write(msgspec.json.encode(case) + b"\n")
                print(*cells(case, Fit()), flush=True)
    else:
        cases = msgspec.json.Decoder(Case).decode_lines(given.cases.read_bytes())
        fit = fitted(cases) if given.action == "fit" else Fit()
        check(cases, fit)
        print("", *(f"{name}: float = {value:.3g}" for name, value in asdict(fit).items()), sep="\n")


if __name__ == "__main__":
    main()
