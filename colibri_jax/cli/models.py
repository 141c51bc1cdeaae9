"""`colibri models`: list the stores, or remove one."""

import argparse
import json
import logging

from colibri_jax.cli.flags import add_setting_flags, configuration_of
from colibri_jax.sizes import format_size
from colibri_jax.store.catalog import list_stores, remove_store
from colibri_jax.store.locate import cold_folder

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", metavar="NAME", help="Delete this store. Its source is not touched.")
    parser.add_argument("--json", action="store_true", help="Print the list as JSON.")
    add_setting_flags(parser, only=("cold_dir",))


def main(arguments: argparse.Namespace) -> None:
    cold = cold_folder(configuration_of(arguments).settings.cold_dir)
    if arguments.remove is not None:
        removed = remove_store(cold, arguments.remove)
        log.info("Removed %s (%s).", removed.path, format_size(removed.nbytes))
        return
    stores = list_stores(cold)
    if arguments.json:
        rows = [(str(s.path), s.model, s.source, s.nbytes, s.state) for s in stores]
        print(json.dumps([dict(zip(("path", "model", "source", "size_bytes", "state"), r, strict=True)) for r in rows]))
        return
    width = max((len(store.path.name) for store in stores), default=0)
    for store in stores:
        note = store.source if store.state == "ready" else f"({store.state})"
        print(f"{store.path.name:<{width}}  {format_size(store.nbytes):>9}  {note}")
    log.info("%d stored in %s, %s in all", len(stores), cold, format_size(sum(store.nbytes for store in stores)))
