"""The stores in the cold folders."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from colibri_jax.errors import ColibriError, StoreError
from colibri_jax.notation.urls import public_name
from colibri_jax.settings.fields import expand, suggestion
from colibri_jax.store.disks.cold_folders import STRIPE, own_stripes
from colibri_jax.store.importing.staging import writing
from colibri_jax.store.locating.places import IN_PLACE
from colibri_jax.store.manifest import is_store
from colibri_jax.store.recipes import recipes
from colibri_jax.store.records.routing import routing_path
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)

_DRAFTS = (".partial", ".replaced")


@dataclass(frozen=True)
class Listed:
    path: Path
    model: str  # Empty if the manifest cannot tell.
    source: str
    nbytes: int
    # "ready", "unfinished", "damaged", "stale" if its GGUF has changed or is gone, "incomplete" if a stripe is,
    # or "stripe" for one whose store is not in sight.
    state: str
    in_place: bool
    stripes: tuple[Path, ...] = ()
    mirrors: tuple[Path, ...] = ()  # The folders of the same name on the other disks.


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
    owned = {path for listed in found for path in listed.stripes}
    stores: dict[str, Listed] = {}
    for new in sorted(found, key=lambda listed: (listed.path.name, listed.state != "ready")):
        if new.path not in owned and (first := stores.setdefault(new.path.name, new)) is not new:
            stripes, mirrors = first.stripes + new.stripes, (*first.mirrors, new.path)
            stores[new.path.name] = replace(first, nbytes=first.nbytes + new.nbytes, stripes=stripes, mirrors=mirrors)
    return list(stores.values())


def _list_folder(cold: Path) -> list[Listed]:
    """Other folders are left out, so that they can never be removed."""
    try:
        folders = sorted(path for path in cold.iterdir() if path.is_dir() and not path.is_symlink())
        return [listed for folder in folders if (listed := _describe(folder))]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StoreError(f"Cannot list {error.filename}: {error.strerror}. Check --cold-dir.") from error


def remove_store(colds: Sequence[Path], name: str) -> Listed:
    """`name` is a store's folder, or its model or source if only one store has that."""
    name = public_name(name)
    stores, place = list_stores(*colds), expand(name).resolve() if name else None
    found = [s for s in stores if name == s.path.name or place in (s.path, *s.mirrors)]
    sources = name, str(place), *([recipes()[name].source] if name in recipes() else ())
    found = found or [s for s in stores if name and (name == s.model or s.source in sources)]
    if not found:
        cure = suggestion(name, (s.path.name for s in stores)) or " `colibri models` lists them."
        raise StoreError(f"{' with '.join(map(str, colds))} has no store called {name}.{cure}")
    if len(found) > 1:
        raise StoreError(f"{name} has {len(found)} stores. Name one: {', '.join(s.path.name for s in found)}.")
    for path in (found[0].path, *found[0].mirrors):
        _remove(path)
    for path in found[0].stripes:
        shutil.rmtree(path, ignore_errors=True)
    return found[0]


def _remove(path: Path) -> None:
    if match := STRIPE.fullmatch(path.name):
        with writing(path.with_name(match[1])):
            return shutil.rmtree(path)
    with writing(path.with_suffix("") if path.suffix in _DRAFTS else path):
        # Renamed first, so that an interrupted removal leaves no half of a store under its name.
        if path.suffix not in _DRAFTS:
            shutil.rmtree(draft := path.with_name(f"{path.name}.replaced"), ignore_errors=True)
            routing_path(path).unlink(missing_ok=True)
            path = path.rename(draft)
        return shutil.rmtree(path)


def _describe(folder: Path) -> Listed | None:
    model, source, in_place = "", "", False
    stripes: tuple[Path, ...] = ()
    if STRIPE.fullmatch(folder.name) and any(folder.glob("blocks-*")):
        state = "stripe"
    elif folder.suffix in _DRAFTS and folder.with_suffix(".lock").exists():
        state = "unfinished"
    else:
        try:
            store = Store(folder)
            model, source, in_place = store.outline.name, store.manifest.source.location, bool(store.original)
            stripes = tuple(own_stripes(store))
            state = "incomplete" if _fails(store.require_stripes) else "ready"
            if store.original and _fails(store.original.require):
                state = "stale"
        except ColibriError:
            if not any(folder.glob("blocks-*/*/zarr.json")) and not (
                f"-{IN_PLACE}-" in folder.name and is_store(folder)
            ):
                return None
            state = "unfinished" if folder.suffix in _DRAFTS else "damaged"
    nbytes = sum(path.lstat().st_size for root in (folder, *stripes) for path in root.rglob("*") if path.is_file())
    return Listed(folder, model, source, nbytes, state, in_place, stripes)


def _fails(check: Callable[[], None]) -> bool:
    try:
        check()
    except StoreError:
        return True
    return False
