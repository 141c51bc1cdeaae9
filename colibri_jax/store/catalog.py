"""The stores in a cold folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from colibri_jax.errors import ColibriError, StoreError
from colibri_jax.settings import expand, suggestion
from colibri_jax.store.manifest import read_manifest
from colibri_jax.store.routing import routing_path
from colibri_jax.store.staging import writing

_DRAFTS = (".partial", ".replaced")


@dataclass(frozen=True)
class Listed:
    path: Path
    model: str  # Empty if the manifest cannot tell.
    source: str
    nbytes: int
    state: str  # "ready", "unfinished" or "damaged"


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
    found = found or [s for s in stores if name and (name == s.model or s.source in (name, str(place)))]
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
    model = source = ""
    if folder.suffix in _DRAFTS and folder.with_suffix(".lock").exists():
        state = "unfinished"
    else:
        try:
            manifest = read_manifest(folder)
            model, source, state = manifest.outline.name, manifest.source.location, "ready"
        except ColibriError:
            if not any(folder.glob("blocks-*/*/zarr.json")):
                return None
            state = "unfinished" if folder.suffix in _DRAFTS else "damaged"
    return Listed(folder, model, source, sum(p.stat().st_size for p in folder.rglob("*") if p.is_file()), state)
