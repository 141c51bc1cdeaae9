"""`colibri embed`: a vector for each text."""

import argparse
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from colibri_jax.api.loading import open_model
from colibri_jax.api.model import runtime_of
from colibri_jax.cli.flags import add_model_flags, configuration_of
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.results import Totals, print_object, write_array
from colibri_jax.cli.texts import BATCH_BYTES, Item, add_text_flags, computed, opened_texts
from colibri_jax.errors import SettingsError
from colibri_jax.generation.encoders.embedding import Embedding, EmbeddingOptions
from colibri_jax.settings.fields import expand, folder


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_text_flags(parser)
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt-name", "--prompt_name", metavar="NAME", help="One of the model's, such as query.")
    prompts.add_argument("--prompt", metavar="TEXT", help="A text to put before each.")
    parser.add_argument("--dimensions", type=int, metavar="N", help="Keep only the first N values of each vector.")
    parser.add_argument(
        "--normalize", action=argparse.BooleanOptionalAction, help="To unit length. Default: as the model does."
    )
    outputs = parser.add_mutually_exclusive_group()
    outputs.add_argument("--json", action="store_true", help="Print one JSON object. Default: one for each text.")
    outputs.add_argument("--out", metavar="FILE.npy", help="Write a NumPy array, with a row for each text.")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    configuration, totals = configuration_of(arguments), Totals()
    out = None if arguments.out is None else _array_path(arguments.out)
    options = EmbeddingOptions(**{name: getattr(arguments, name) for name in EmbeddingOptions.__dataclass_fields__})
    with (
        opened_texts(arguments) as items,
        ProgressDisplay() as progress,
        open_model(configuration, progress, whole_process=True, needs="embed", aside_bytes=BATCH_BYTES) as model,
    ):
        runtime = runtime_of(model)
        batches = computed(runtime, items, lambda texts, intake: runtime.embedding(texts, options, intake), totals)
        if out:
            write_array(out, (job.vectors() for _, job in batches))
        elif arguments.json:
            print_object(model.plan.model, "data", _rows(batches), totals)
        else:
            for row in _rows(batches):
                print(row, flush=True)
    totals.report()


def _rows(batches: Iterable[tuple[list[Item], Embedding]]) -> Iterator[str]:
    for batch, job in batches:
        for place, item in enumerate(batch):
            about = {"index": item.place, **item.carried, "truncated": place in job.cut_places}
            yield json.dumps(about | {"embedding": job.vector(place).tolist()})


def _array_path(name: str) -> Path:
    """The suffix is required, so that a slip cannot overwrite the texts."""
    path = Path(os.path.realpath(expand(folder(name))))
    if not name.endswith(".npy"):
        raise SettingsError(f"--out writes a NumPy array, and {name} does not end in .npy. For JSON, use `> FILE`.")
    if path.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
        raise SettingsError(f"Cannot write {name}: it must be a file in a folder that exists and may be written to.")
    return path
