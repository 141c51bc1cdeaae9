"""The stores in the cold folders."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from colibri_jax.errors import ColibriError, ModelError, StoreError
from colibri_jax.notation.urls import public_name
from colibri_jax.settings.fields import expand, suggestion
from colibri_jax.store.disks.cold_folders import STRIPE, own_stripes
from colibri_jax.store.download.hub_names import parse_hub_name
from colibri_jax.store.importing.staging import writing
from colibri_jax.store.locating.places import IN_PLACE
from colibri_jax.store.manifest import Identity, is_store
from colibri_jax.store.recipes import recipes
from colibri_jax.store.records.routing import routing_path
from colibri_jax.store.sources.source import has_stamp
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)

_UNFINISHED_SUFFIXES = (".partial", ".replaced")


@dataclass(frozen=True)
class Listed:
    path: Path
    model: str  # Empty if the manifest cannot tell.
    source: str
    nbytes: int
    # "ready"; "unfinished"; "damaged"; "stale" if its GGUF has changed or is gone; "incomplete" if a stripe is
    # missing; or "stripe" for a stripe whose store is in none of the cold folders.
    state: str
    in_place: bool
    stripes: tuple[Path, ...] = ()
    mirrors: tuple[Path, ...] = ()  # The folders of the same name on the other disks.
    is_only_copy: bool = False  # Whether a local file that it was imported from is gone or has changed.


def list_stores(*colds: Path) -> list[Listed]:
    """Each store once, with the bytes of all its stripes and mirrors."""
    found, failures = [], []
    for cold in colds:
        try:
            found += _list_folder(cold)
        except StoreError as error:
            failures.append(error)
    if len(failures) == len(colds):
        raise failures[0]
    for failure in failures:
        log.warning("%s", failure)
    claimed_stripes = {path for listed in found for path in listed.stripes}
    stores: dict[str, Listed] = {}
    # Folders of one name are mirrors, and a ready one stands for them all.
    for listed in sorted(found, key=lambda listed: (listed.path.name, listed.state != "ready")):
        if listed.path in claimed_stripes:
            continue
        first = stores.setdefault(listed.path.name, listed)
        if first is not listed:
            stores[listed.path.name] = replace(
                first,
                nbytes=first.nbytes + listed.nbytes,
                stripes=first.stripes + listed.stripes,
                mirrors=(*first.mirrors, listed.path),
            )
    return list(stores.values())


def _list_folder(cold: Path) -> list[Listed]:
    """Folders that are no stores are left out, so that they can never be removed."""
    try:
        folders = sorted(path for path in cold.iterdir() if path.is_dir() and not path.is_symlink())
        return [listed for folder in folders if (listed := _describe(folder))]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StoreError(f"Cannot list {error.filename}: {error.strerror}. Check --cold-dir.") from error


def remove_store(colds: Sequence[Path], name: str, confirm: Callable[[Listed], None] = lambda _: None) -> Listed:
    """`name` is a store's folder, or its model or source if only one store has that. `confirm` may raise to keep it."""
    name = public_name(name)
    stores = list_stores(*colds)
    place = expand(name).resolve() if name else None
    found = [store for store in stores if name == store.path.name or place in (store.path, *store.mirrors)]
    if name and not found:
        found = [store for store in stores if name == store.model or store.source in (name, str(place))]
        recipe = recipes().get(name.lower())
        if key := _hub_key(recipe.source if recipe else name):
            found += [store for store in stores if store not in found and _hub_key(store.source) == key]
    if not found:
        cure = suggestion(name, (s.path.name for s in stores)) or " `colibri models` lists them."
        raise StoreError(f"{' with '.join(map(str, colds))} has no store called {name}.{cure}")
    if len(found) > 1:
        raise StoreError(f"{name} has {len(found)} stores. Name one: {', '.join(s.path.name for s in found)}.")
    confirm(found[0])
    for path in (found[0].path, *found[0].mirrors):
        _remove(path)
    for path in found[0].stripes:
        shutil.rmtree(path, ignore_errors=True)
    return found[0]


def _hub_key(text: str) -> str | None:
    try:
        name = parse_hub_name(text)
    except ModelError:
        return None
    return name.key if name else None


def _remove(path: Path) -> None:
    if match := STRIPE.fullmatch(path.name):
        with writing(path.with_name(match[1])):
            shutil.rmtree(path)
        return
    with writing(path.with_suffix("") if path.suffix in _UNFINISHED_SUFFIXES else path):
        # Renamed first, so that an interrupted removal leaves no half of a store under its name.
        if path.suffix not in _UNFINISHED_SUFFIXES:
            replaced = path.with_name(f"{path.name}.replaced")
            shutil.rmtree(replaced, ignore_errors=True)
            routing_path(path).unlink(missing_ok=True)
            path = path.rename(replaced)
        shutil.rmtree(path)


def _describe(folder: Path) -> Listed | None:
    model, source, in_place, is_only_copy = "", "", False, False
    stripes: tuple[Path, ...] = ()
    if STRIPE.fullmatch(folder.name) and any(folder.glob("blocks-*")):
        state = "stripe"
    elif folder.suffix in _UNFINISHED_SUFFIXES and folder.with_suffix(".lock").exists():
        state = "unfinished"
    else:
        try:
            store = Store(folder)
            model, source, in_place = store.outline.name, store.manifest.source.location, bool(store.original)
            is_only_copy = not in_place and _has_lost_files(store.manifest.source)
            stripes = tuple(own_stripes(store))
            state = "incomplete" if _fails(store.require_stripes) else "ready"
            if store.original and _fails(store.original.require):
                state = "stale"
        except ColibriError:
            has_arrays = any(folder.glob("blocks-*/*/zarr.json"))
            if not (has_arrays or (f"-{IN_PLACE}-" in folder.name and is_store(folder))):
                return None
            state = "unfinished" if folder.suffix in _UNFINISHED_SUFFIXES else "damaged"
    nbytes = sum(path.lstat().st_size for root in (folder, *stripes) for path in root.rglob("*") if path.is_file())
    return Listed(folder, model, source, nbytes, state, in_place, stripes, is_only_copy=is_only_copy)


def _has_lost_files(source: Identity) -> bool:
    """A hub or a server is not asked, so its files count as there."""
    if by_path := {Path(name): old for name, old in source.files.items() if Path(name).is_absolute()}:
        return not all(map(_is_there, by_path, by_path.values()))
    if not (location := Path(source.location)).is_absolute():
        return False
    folder = location if os.path.isdir(location) else location.parent  # noqa: PTH112  # It never raises.
    is_there = os.path.exists(location)  # noqa: PTH110
    return not (is_there and all(_is_there(folder / name, old) for name, old in source.files.items()))


def _is_there(path: Path, stamp: str) -> bool:
    try:
        return has_stamp(path, stamp)
    except (ModelError, OSError, ValueError):
        return False


def _fails(check: Callable[[], None]) -> bool:
    try:
        check()
    except StoreError:
        return True
    return False
