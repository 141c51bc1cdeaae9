"""`colibri report`: an ablation's results."""

import argparse
import json
import logging

from colibri_jax.lab.ablations.report import Report, read_report

log = logging.getLogger(__name__)

OUTPUT_CHANGED, NOTHING_MEASURED = 3, 4
SAVED = "Wrote report.html, report.csv and trials.csv in %s."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run folder.")
    parser.add_argument("--out", metavar="FOLDER", help="Where the page and the CSV files go. Default: the run folder.")
    add_output_flags(parser)


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--quiet", action="store_true", help="Log warnings only.")


def main(arguments: argparse.Namespace) -> int:
    report = read_report(arguments.run)
    status = show(report, arguments)
    report.save(arguments.out)
    log.info(SAVED, arguments.out or report.path)
    return status


def show(report: Report, arguments: argparse.Namespace) -> int:
    print(json.dumps(report.to_json()) if arguments.json else report)
    if report.output_changed:
        log.warning("OUTPUT CHANGED between variants that must give the same answer.")
        return OUTPUT_CHANGED
    return 0 if any(trial["status"] == "ok" for trial in report.trials) else NOTHING_MEASURED
