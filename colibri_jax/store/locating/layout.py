"""Add the stripes or mirrors that the cold folders ask for to a model that was found."""

import logging
from dataclasses import replace

from colibri_jax.errors import ColibriError
from colibri_jax.store.disks.arranging import arrange, is_arranged, mirror_paths, with_mirrors
from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.importing.building import copy_bytes
from colibri_jax.store.importing.staging import require_spaces
from colibri_jax.store.locating.located import Located
from colibri_jax.store.progress import Progress
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)


def on_disks(found: Located, disks: Disks, whole: bool) -> Located:
    """A new store is laid out as `disks` ask. One that exists runs as it lies: a lost mirror must not delay a start."""
    if len(disks.folders) > 1 and (found.original or (found.store and found.store.caches_url)):
        log.warning("%s stays where it lies: it is neither striped nor mirrored.", found.weights_path)
        disks = Disks((found.path.parent,))
    if not found.store:
        disks.require_no_orphans(found.path)
    is_laid_out = bool(found.store and is_arranged(found.store, disks))
    may_rearrange = whole or not found.store

    def refuse(error: ColibriError) -> None:
        if whole:
            raise error
        log.warning("Going on without one mirror. %s", error)

    def open_store(progress: Progress) -> Store:
        if disks.mirror and whole and not found.store:
            require_spaces(located.needed_bytes())
        store = found.open(progress)
        store.require_stripes()
        if not is_laid_out and may_rearrange:
            store = arrange(store, disks, progress, refuse)
        elif not is_laid_out:
            places = mirror_paths(store, disks) + store.stripes
            log.warning(
                "%s lies in %s, and is not %s as cold_dir asks. `colibri convert` with these settings mends that.",
                store.outline.name,
                ", ".join(str(path.parent) for path in places),
                "mirrored" if disks.mirror else "striped",
            )
        return with_mirrors(store, disks)

    will_copy = not is_laid_out and (whole if found.store else disks.mirror)
    peak_bytes = max(found.import_bytes, copy_bytes(found.outline) if will_copy else 0)
    located = replace(found, _open=open_store, disks=disks, import_bytes=peak_bytes)
    return located
