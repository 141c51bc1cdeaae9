"""The stores in a cold folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from colibri_jax.errors import ColibriError, StoreError
from colibri_jax.settings import expand, suggestion
from colibri_jax.store.locate import IN_PLACE
from colibri_jax.store.manifest import is_store
from colibri_jax.store.recipes import recipes
from colibri_jax.store.routing import routing_path
from colibri_jax.store.staging import writing
from colibri_jax.store.store import Store

_DRAFTS = (".partial", ".replaced")


@dataclass(frozen=True)
class Listed:
    path: Path
    model: str  # Empty if the manifest cannot tell.
    source: str
    nbytes: int
    state: str  # "ready", "unfinished", "damaged", or "stale" if its GGUF has changed or is gone.
    in_place: bool


def list_stores(cold: Path) -> list[Listed]:
    """Other folders are left out, so that they can never be removed."""
    try:
        folders = sorted(path for path in cold.iterdir() if path.is_dir() and not path.is_symlink())
        return [listed for folder in folders if (listed := _describe(folder))]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StoreError(f"Cannot list {error.filename}: {error.strerror}. Check --cold-dir.") from error


def remove_store(cold: Path, name: str) -> Listed:
    """`name` is a store's folder, or its model or source if only one store has that."""
    stores, place = list_stores(cold), expand(name).resolve() if name else None
    found = [s for s in stores if name == s.path.name or place == s.path]
    sources = name, str(place), *([recipes()[name].source] if name in recipes() else ())
    found = found or [s for s in stores if name and (name == s.model or s.source in sources)]
    if not found:
        cure = suggestion(name, (s.path.name for s in stores)) or " `colibri models` lists them."
        raise StoreError(f"{cold} has no store called {name}.{cure}")
    if len(found) > 1:
        raise StoreError(f"{name} has {len(found)} stores. Name one: {', '.join(s.path.name for s in found)}.")
    path = found[0].path
    with writing(path.with_suffix("") if path.suffix in _DRAFTS else path):
        # Renamed first, so that an interrupted removal leaves no half of a store under its name.
        if path.suffix not in _DRAFTS:
            shutil.rmtree(draft := path.with_name(f"{path.name}.replaced"), ignore_errors=True)
            routing_path(path).unlink(missing_ok=True)
            path = path.rename(draft)
        shutil.rmtree(path)
    return found[0]


def _describe(folder: Path) -> Listed | None:
    model, source, in_place = "", "", False
    if folder.suffix in _DRAFTS and folder.with_suffix(".lock").exists():
        state = "unfinished"
    else:
        try:
            store = Store(folder)
            model, source, in_place = store.outline.name, store.manifest.source.location, bool(store.original)
            state = "stale" if _is_stale(store) else "ready"
        except ColibriError:
            if not any(folder.glob("blocks-*/*/zarr.json")) and not (
                f"-{IN_PLACE}-" in folder.name and is_store(folder)
            ):
                return None
            state = "unfinished" if folder.suffix in _DRAFTS else "damaged"
    nbytes = sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())
    return Listed(folder, model, source, nbytes, state, in_place)


def _is_stale(store: Store) -> bool:
    try:
        if store.original:
            store.original.require()
    except StoreError:
        return True
    return False
