"""Lay a store out as the cold folders ask: a copy in each, or stripes over them."""

from collections.abc import Callable
from pathlib import Path

from colibri_jax.errors import ColibriError
from colibri_jax.store.disks.cold_folders import Disks, remove_old_stripes
from colibri_jax.store.disks.disk_rates import known_rates
from colibri_jax.store.importing.building import copy_into
from colibri_jax.store.importing.staging import build_once
from colibri_jax.store.progress import Progress
from colibri_jax.store.store import Store


def is_arranged(store: Store, disks: Disks) -> bool:
    """Whether the store lies as `disks` ask. With one cold folder any layout will do: a store knows its stripes."""
    if disks.mirror:
        return not store.stripes and len(mirror_paths(store, disks)) == len(disks.folders)
    return not disks.is_striped or {path.parent for path in (store.path, *store.stripes)} == set(disks.folders)


def mirror_paths(store: Store, disks: Disks) -> list[Path]:
    """The store's own folder, and those of its copies."""
    if not disks.mirror or store.stripes:
        return [store.path]
    others = (folder / store.path.name for folder in disks.folders)
    return [store.path, *(path for path in others if path != store.path and whole_copy(store, path))]


def whole_copy(store: Store, path: Path) -> Store | None:
    try:
        copy = Store(path)
    except (ColibriError, OSError):
        return None
    ours, theirs = store.manifest, copy.manifest
    is_same = ours.digest == theirs.digest and ours.block_checksums == theirs.block_checksums
    return copy if is_same and not copy.stripes else None


def with_mirrors(store: Store, disks: Disks) -> Store:
    if len(paths := mirror_paths(store, disks)) > 1:
        store.use_mirrors(paths, known_rates(paths))
    return store


def arrange(store: Store, disks: Disks, progress: Progress, on_failure: Callable[[ColibriError], None]) -> Store:
    """`on_failure` hears of each mirror that could not be made."""
    if not disks.mirror:
        return store if is_arranged(store, disks) else _restripe(store, disks, progress)
    if store.stripes:  # A mirror is whole, so the stripes are gathered into one folder first.
        store = _restripe(store, disks, progress)
    for folder in disks.folders:
        try:
            _mirror(with_mirrors(store, disks), folder / store.path.name, progress)
        except ColibriError as error:
            on_failure(error)
    return store


def _mirror(store: Store, place: Path, progress: Progress) -> None:
    if not whole_copy(store, place):  # Without the lock, which a read-only disk would refuse.
        build_once(place, lambda: whole_copy(store, place), lambda folder: copy_into(folder, store, progress))


def _restripe(old: Store, disks: Disks, progress: Progress) -> Store:
    def current() -> Store | None:
        store = Store(old.path)
        return store if store.stripes == disks.stripe_folders(old.path) else None

    stripes = disks.stripes(old.path, old.outline)
    new = build_once(old.path, current, lambda folder: copy_into(folder, old, progress, stripes))
    remove_old_stripes(old, new)
    return new
