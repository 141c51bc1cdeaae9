"""`colibri models`: list the stores and the recipes, rank the recipes for a machine, or remove a store."""

import argparse
import dataclasses
import json
import logging
import sys
from functools import partial

from colibri_jax.cli.flags import add_fields, add_setting_flags, configuration_of
from colibri_jax.errors import SettingsError, StoreError
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.survey import WhatIf
from colibri_jax.store.catalog import Listed, list_stores, remove_store
from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.recipes import recipes

log = logging.getLogger(__name__)

STORE_SETTINGS = ("cold_dir", "mirror")
PLAN_SETTINGS = (
    *("memory", "reserve", "context", "batch_size", "kv_dtype", "quantize", "keep_download"),
    *("threads", "kernels", "device", "gpu_memory", "gpu_layers", "host_compute", "devices"),
)
WHAT_IFS = tuple(field.name for field in dataclasses.fields(WhatIf) if field.name != "target_tok_s")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", metavar="NAME", help="Delete this store. Its source is not touched.")
    parser.add_argument("--yes", action="store_true", help="Do not ask before deleting a model's only copy.")
    parser.add_argument("--recipes", action="store_true", help="List only the models that have a short name.")
    parser.add_argument("--json", action="store_true", help="Print the list as JSON.")
    parser.add_argument(
        "--rank",
        action="store_true",
        help="Rank the recipes by what this machine runs well. --memory, and any other flag for a plan, implies it.",
    )
    add_setting_flags(parser, only=(*STORE_SETTINGS, *PLAN_SETTINGS))
    add_fields(parser, WhatIf, "what if", only=WHAT_IFS)


def main(arguments: argparse.Namespace) -> None:
    if arguments.rank or any(getattr(arguments, name) is not None for name in (*PLAN_SETTINGS, *WHAT_IFS)):
        if arguments.remove is not None:
            raise SettingsError("--remove deletes a store, and the other flags rank the recipes. Do one at a time.")
        from colibri_jax.cli.ranking import print_ranking

        print_ranking(arguments)
        return
    colds = Disks.of(configuration_of(arguments).settings.cold_dir).folders
    if arguments.remove is not None:
        removed = remove_store(colds, arguments.remove, partial(_confirm, asks=not arguments.yes))
        log.info("Removed %s (%s).", removed.path, format_size(removed.nbytes))
        return
    if arguments.recipes:
        print(json.dumps(list(map(dataclasses.asdict, recipes().values()))) if arguments.json else _recipe_table())
        return
    stores = list_stores(*colds)
    if arguments.json:
        keys = "path", "model", "source", "size_bytes", "state", "in_place", "stripes", "mirrors"
        rows = [(s.path, s.model, s.source, s.nbytes, s.state, s.in_place, s.stripes, s.mirrors) for s in stores]
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in rows], default=str))
        return
    width = max((len(store.path.name) for store in stores), default=0)
    for store in stores:
        print(f"{store.path.name:<{width}}  {format_size(store.nbytes):>9}  {_note(store)}")
    where = ", ".join(map(str, colds))
    log.info("%d stored in %s, %s in all", len(stores), where, format_size(sum(store.nbytes for store in stores)))
    if stores:
        print()
    print(_recipe_table(), flush=True)
    log.info("`colibri models --rank` tells which of these suit this machine, and `--memory 32G` another.")


def _confirm(store: Listed, asks: bool) -> None:
    """Only a terminal is asked. A script gets the warning alone."""
    if not store.is_only_copy:
        return
    log.warning("%s is gone or has changed, so this store may be the only copy of %s.", store.source, store.model)
    if asks and sys.stdin and sys.stdin.isatty():
        print("Delete it all the same? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise StoreError(f"{store.path} was kept.")


def _note(store: Listed) -> str:
    if store.state == "stale":
        return f"{store.source} (in place, but that file has changed or is gone)"
    if store.state in ("incomplete", "stripe"):
        return f"{store.source} (a stripe is missing)" if store.stripes else "(a stripe of a store that is not here)"
    if store.state == "ready" and (others := store.stripes or store.mirrors):
        return f"{store.source} ({'striped over' if store.stripes else 'mirrored in'} {1 + len(others)} folders)"
    if store.state != "ready":
        return f"({store.state})"
    if store.is_only_copy:
        return f"{store.source} (which is gone or has changed, so this may be the only copy)"
    return f"{store.source} (in place)" if store.in_place else store.source


def _recipe_table() -> str:
    rows = [("short name", "use", "family", "encoding", "size", "least memory", "real weights", "source")]
    for each in recipes().values():
        size, least = format_size(each.size_bytes), format_size(each.least_memory_bytes)
        tried = "run" if each.was_run else "not run"
        rows.append((each.name, each.use, each.family, each.encoding, size, least, tried, each.source))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
