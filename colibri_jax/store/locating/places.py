"""The folder that a model's store has among the cold folders."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from colibri_jax.store.disks.cold_folders import Disks, remove_old_stripes
from colibri_jax.store.download.hub_names import HubName
from colibri_jax.store.files import checksum
from colibri_jax.store.importing.staging import build_once
from colibri_jax.store.manifest import Manifest, is_store
from colibri_jax.store.store import Store

IN_PLACE = "in-place"  # In the name of a store whose blocks stay in their GGUF.


def place_of(cold: Disks, name: str, location: str, quantize: str | None) -> Path:
    """A folder that people can recognise, and that two models of one name do not share."""
    readable = re.sub(r"[^\w.-]+", "--", name, flags=re.ASCII).lstrip(".-")[:80] or "model"
    return cold.home("-".join(filter(None, (readable, quantize, location_tag(location)))))


def place_of_hub_name(cold: Disks, name: HubName, quantize: str | None) -> Path:
    return place_of(cold, name.key, name.key, quantize)


def place_of_predictor(cold: Disks, name: str, location: str, quantize: str | None) -> Path:
    """Of the MTP layer of the model at `location`."""
    return place_of(cold, f"mtp-{name}", f"mtp:{location}", quantize)


def place_of_language_model(cold: Disks, name: str, location: str, quantize: str | None) -> Path:
    """Of the embedder at `location`, read as a language model."""
    return place_of(cold, f"lm-{name}", f"lm:{location}", quantize)


def location_tag(location: str) -> str:
    return checksum(os.fsencode(location))[:8]


def existing_store(place: Path, is_current: Callable[[Manifest], bool] = lambda _: True) -> Store | None:
    store = Store(place) if is_store(place) else None
    return store if store and is_current(store.manifest) else None


def build_anew(place: Path, current: Callable[[], Store | None], build: Callable[[Path], None]) -> Store:
    """As `build_once`, and an outdated store's stripes go with it."""
    old = existing_store(place)
    new = build_once(place, current, build)
    if old:
        remove_old_stripes(old, new)
    return new
