"""`colibri bench`: measure a model on this machine."""

import argparse
import json
from dataclasses import asdict

from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.lab.bench import Report, Workload, bench
from colibri_jax.notation.sizes import format_size
from colibri_jax.settings.fields import parse_fields


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_fields(parser, Workload, "requests")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    configuration = configuration_of(arguments)
    workload = Workload(**parse_fields(Workload, given(arguments, Workload)))
    with ProgressDisplay() as progress:
        report = bench(configuration, workload, progress)
    print(json.dumps(asdict(report)) if arguments.json else _as_text(report))


def _as_text(report: Report) -> str:
    rate = report.disk_bytes_s if report.bound == "disk" and report.disk_bytes_s else report.memory_bytes_s
    decode_note = f"{report.generated_tokens} tokens"
    if report.guessed_tokens:
        decode_note += f"; {report.accepted_tokens} of {report.guessed_tokens} drafts right"
    if report.prefer_cached:
        decode_note += f"; prefer_cached = {report.prefer_cached:g}"
    rows = [
        ("load", f"{report.load_s:.2f} s", ""),
        ("first token", f"{report.first_ttft_s:.2f} s", "first request"),
        ("", f"{report.second_ttft_s:.2f} s", "second request, as is all below"),
        ("prefill", f"{report.prefill_tok_s:.1f} tok/s", f"{report.prompt_tokens} tokens"),
        ("decode", f"{report.decode_tok_s:.2f} tok/s", decode_note),
        ("of the bound", f"{report.share_of_bound:.0%}", f"{report.bound}, {format_size(rate)}/s"),
        ("read", format_size(report.disk_read_bytes), f"hit rate {report.hit_rate:.0%}"),
        ("peak memory", format_size(report.peak_rss_bytes), f"of {format_size(report.budget_bytes)}"),
    ]
    lines = (f"  {name:<12}  {value:>13}  {note}".rstrip() for name, value, note in rows)
    return "\n".join([f"{report.model} on {report.backend}, {report.threads} threads", *lines])
