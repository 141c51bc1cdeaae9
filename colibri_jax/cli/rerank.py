"""`colibri rerank`: texts in the order of how well they answer a query."""

import argparse
import json
from array import array
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from colibri_jax.api.loading import open_model
from colibri_jax.api.model import runtime_of
from colibri_jax.cli.flags import add_model_flags, configuration_of
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.results import Totals, print_object, spool
from colibri_jax.cli.texts import BATCH_BYTES, Item, add_text_flags, computed, opened_texts
from colibri_jax.errors import PromptError, SettingsError
from colibri_jax.generation.encoders.inputs import Intake
from colibri_jax.generation.encoders.reranking import Reranking

MAX_DOCUMENTS = 500_000
DOCUMENT_BYTES = 32  # Its score, where its row lies in the spool, and what sorting takes.


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--query", required=True, metavar="TEXT", help="What the texts are to answer.")
    add_text_flags(parser)
    parser.add_argument("--top-n", "--top_n", type=int, metavar="N", help="Print only the best N.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object. Default: one for each text.")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    configuration, totals = configuration_of(arguments), Totals()
    if arguments.top_n is not None and arguments.top_n < 1:
        raise SettingsError(f"--top-n is {arguments.top_n}; it must be 1 or more.")
    aside_bytes = BATCH_BYTES + MAX_DOCUMENTS * DOCUMENT_BYTES
    with (
        opened_texts(arguments) as items,
        ProgressDisplay() as progress,
        open_model(configuration, progress, whole_process=True, needs="rerank", aside_bytes=aside_bytes) as model,
        spool() as file,
    ):
        runtime = runtime_of(model)

        def job_for(texts: list[str], intake: Intake) -> Reranking:
            return runtime.reranking(arguments.query, texts, arguments.truncate, intake)

        rows = _best_first(computed(runtime, items, job_for, totals), file, arguments.top_n)
        if arguments.json:
            print_object(model.plan.model, "results", rows, totals)
        else:
            for row in rows:
                print(row)
    totals.report()


def _best_first(batches: Iterable[tuple[list[Item], Reranking]], file: IO[str], count: int | None) -> Iterator[str]:
    """The rows wait in `file`, and only their scores in memory."""
    scores, offsets = array("f"), array("q")
    for batch, job in batches:
        if len(scores) + len(batch) > MAX_DOCUMENTS:
            raise PromptError(f"There are over {MAX_DOCUMENTS} texts, the limit. Rank them in parts: scores compare.")
        for place, score in sorted(job.ranking()):
            item = batch[place]
            scores.append(score)
            offsets.append(file.tell())
            about = {"index": item.place, **item.carried, "score": score, "truncated": place in job.cut_places}
            print(json.dumps(about | {"text": item.text}), file=file)
    for place in np.argsort(-np.array(scores), kind="stable")[:count]:
        file.seek(offsets[place])
        yield file.readline().removesuffix("\n")
