"""Hold the planner's predictions against real runs, at four budgets and two contexts for each model.

python -m experiments.planner granite.gguf granite-x8.gguf smol.gguf

Each case is planned as before a download: the store's routing record is deleted, and the rates are measured anew.
One run compiles and fills the context, for the peak and the speed at its end. Then a short prompt is answered
several times, and the run of median speed counts.
Speculation is off: its gain depends on the text, and is not predicted.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from colibri_jax.notation.sizes import MIB
from colibri_jax.store.locate import locate
from colibri_jax.store.records.routing import routing_path
from experiments import harness
from experiments.rows import PROSE

CONTEXTS = 512, 2048
SHARES = 0, 0.25, 0.6, 1.1  # Of the weights, added to the least budget that works.
ANSWER_TOKENS = 64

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
HEADER = "model", "context", "budget, MiB", "verdict", "peak", "predicted", "tok/s", "predicted", "full", "predicted"


@dataclass(frozen=True)
class Result:
    plan: dict
    short: dict
    full: dict

    @property
    def checks(self) -> dict[str, bool | None]:
        plan, peak = self.plan, self.full["peak_rss_bytes"]
        speeds = [(plan["speed"][key], run["decode_tok_s"]) for key, run in self._runs]
        early, late = (abs(predicted / measured - 1) <= 0.25 for predicted, measured in speeds)
        return {
            "peak RSS within the budget": max(peak, self.short["peak_rss_bytes"]) <= plan["budget_bytes"],
            "peak predicted within 5% or 40 MiB": abs(plan["predicted_peak_bytes"] - peak) <= max(peak / 20, 40 * MIB),
            "90% of a tiered budget used": peak >= 0.9 * plan["budget_bytes"] if plan["cold_bytes"] else None,
            "decode speed predicted within 25%": early,
            "the same with the context full": late,
        }

    @property
    def cells(self) -> list[object]:
        plan = self.plan
        sizes = [nbytes // MIB for nbytes in (self.full["peak_rss_bytes"], plan["predicted_peak_bytes"])]
        speeds = [f"{rate:.3g}" for key, run in self._runs for rate in (run["decode_tok_s"], plan["speed"][key])]
        return [plan["model"], plan["context"], plan["budget_bytes"] // MIB, plan["verdict"], *sizes, *speeds]

    @property
    def _runs(self) -> list[tuple[str, dict]]:
        return [("decode_tok_s", self.short), ("full_decode_tok_s", self.full)]


def cases(model: Path, contexts: list[int], repeats: int) -> Iterator[Result]:
    store = locate(model).open().path
    for context in contexts:
        sizes = harness.colibri("plan", model, "--context", context)
        for share in SHARES:
            budget_mib = -int(-(sizes["least_budget_bytes"] + share * sizes["weights_bytes"]) // MIB)
            flags = model, "--context", context, "--memory", f"{budget_mib}M", "--no-speculation"
            run = "run", *flags, "--raw", "--ignore-eos", "--max-tokens", ANSWER_TOKENS, "--prompt"
            routing_path(store).unlink(missing_ok=True)
            full = harness.colibri(*run, harness.text_of(model, context - ANSWER_TOKENS), "--no-compile-cache")
            routing_path(store).unlink(missing_ok=True)
            plan = harness.colibri("plan", *flags, "--remeasure")
            shorts = []
            for _ in range(repeats):
                routing_path(store).unlink(missing_ok=True)
                shorts.append(harness.colibri(*run, PROSE))
            yield Result(plan, sorted(shorts, key=lambda short: short["decode_tok_s"])[repeats // 2], full)


def plan_large(*flags: str) -> tuple[float, int]:
    """The time and the peak RSS of a plan for a shape of 760B weights."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LARGE))
        return harness.time_and_peak("plan", folder, "--quiet", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--save", type=Path, help="Append each case's plan and runs to this file, as JSON Lines.")
    parser.add_argument("--contexts", nargs="+", type=int, default=CONTEXTS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, results = parser.parse_args(), []

    def rows() -> Iterator[list[object]]:
        for result in chain(*(cases(model, arguments.contexts, arguments.repeats) for model in arguments.models)):
            results.append(result)
            if arguments.save:
                with arguments.save.open("a") as file:
                    print(json.dumps(vars(result)), file=file)
            yield result.cells

    harness.print_table(HEADER, rows())
    print()
    for name in results[0].checks if results else ():
        outcomes = [result.checks[name] for result in results if result.checks[name] is not None]
        print(f"{name}: {sum(outcomes)} of {len(outcomes)}")
    for how, flags in (("measuring the rates", ["--remeasure"]), ("with the rates known", [])):
        seconds, peak = plan_large(*flags)
        print(f"a plan for 760B weights, {how}: {seconds:.1f} s, {peak // MIB} MiB")


if __name__ == "__main__":
    main()
