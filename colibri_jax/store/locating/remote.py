"""Models elsewhere: a store at a URL, or a name on the Hugging Face Hub."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from colibri_jax.notation.sizes import format_size
from colibri_jax.store.disks.cold_folders import Disks, needed_bytes
from colibri_jax.store.download.hub_names import HubName
from colibri_jax.store.download.origin import Origin
from colibri_jax.store.download.remote import FETCH_BYTES, cache_bytes, fetch_all, fetch_manifest, start_cache
from colibri_jax.store.importing.building import import_bytes, import_into
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.importing.shards import Shards
from colibri_jax.store.importing.staging import DOWNLOAD, build_once, partial_path, require_spaces
from colibri_jax.store.locating.assembled import locate_pipeline
from colibri_jax.store.locating.located import DOWNLOAD_BYTES, Located, already_stored
from colibri_jax.store.locating.places import (
    existing_store,
    place_of,
    place_of_hub_name,
    place_of_language_model,
    place_of_predictor,
)
from colibri_jax.store.locating.refusals import refuse_in_place, require_encodings
from colibri_jax.store.manifest import Identity, is_store
from colibri_jax.store.progress import Progress
from colibri_jax.store.sources.language_models import language_model_of
from colibri_jax.store.store import Store

if TYPE_CHECKING:
    from colibri_jax.store.download.hub import Remote

log = logging.getLogger(__name__)


def locate_url(origin: Origin, cold: Disks, quantize: str | None, in_place: bool, whole: bool) -> Located:
    """A URL stands for the store that was first found there: with a cache, the server is asked only for blocks."""
    refuse_in_place(origin.name, in_place)
    place = place_of(cold, origin.name.partition("://")[2], origin.name, None)
    if cold.mirror:
        log.warning("The cache of %s is not mirrored: a block that is lost is fetched again.", origin.name)
        cold = Disks((place.parent,))
    cached = existing_store(place)
    manifest = cached.manifest if cached else fetch_manifest(origin)
    require_encodings(origin.name, manifest, quantize)
    if cached:
        cached.origin = origin

    def build(folder: Path) -> None:
        start_cache(folder, origin, manifest, cold.stripes(place, manifest.outline))

    def open_store(progress: Progress) -> Store:
        store = cached or build_once(place, lambda: existing_store(place), build)
        store.origin = origin
        store.require_stripes()
        if whole:
            fetch_all(store, progress)
        return store

    fetch_bytes = 0 if cached and not cached.unfetched() else FETCH_BYTES
    if not cached:
        peak_bytes = cache_bytes(manifest.outline)
    elif whole:
        peak_bytes = fetch_bytes
    else:
        peak_bytes = 0
    return Located(manifest.outline, place, peak_bytes, open_store, store=cached, disks=cold, fetch_bytes=fetch_bytes)


def locate_on_hub(name: HubName, cold: Disks, quantize: str | None, keep_download: int) -> Located:
    """A name stands for the revision that was imported: the Hub is not asked again."""
    if is_store(place := place_of_hub_name(cold, name, quantize)):
        return already_stored(Store(place))
    from colibri_jax.store.download import hub  # Imports huggingface_hub.

    try:
        remote = hub.find(str(name), partial_path(place) / DOWNLOAD)
    except hub.IsPipelineError:
        return locate_pipeline(name, None, cold, quantize, keep_download)
    return to_import(remote, place, cold, quantize, keep_download)


def locate_language_model_on_hub(name: HubName, cold: Disks, quantize: str | None, keep_download: int) -> Located:
    """An embedder, read as a language model."""
    if is_store(place := place_of_language_model(cold, name.key, name.key, quantize)):
        return already_stored(Store(place))
    from colibri_jax.store.download import hub

    remote = hub.find(str(name), partial_path(place) / DOWNLOAD)
    return to_import(replace(remote, source=language_model_of(remote.source)), place, cold, quantize, keep_download)


def locate_predictor_on_hub(name: HubName, cold: Disks, quantize: str | None) -> Located:
    """It has one place in any encoding, so that the Hub is not asked again. Only files that hold it are fetched."""
    if is_store(place := place_of_predictor(cold, name.key, name.key, None)):
        return already_stored(Store(place))
    from colibri_jax.store.download import hub

    return to_import(hub.find_predictor(name, partial_path(place) / DOWNLOAD), place, cold, quantize, keep_download=0)


def to_import(remote: "Remote", place: Path, cold: Disks, quantize: str | None, keep_download: int) -> Located:
    from colibri_jax.store.download import hub

    location, expected = str(remote.name), plan_conversion(remote.source, quantize)

    def build(folder: Path, progress: Progress) -> None:
        if remote.download_bytes > keep_download:
            if remote.shards:
                hub.download_text(remote)
                identity = Identity(location, remote.stamps, quantize)
                shards, stripes = Shards(remote.shards, progress), cold.stripes(place, expected.outline)
                import_into(folder, remote.source, expected, identity, progress, shards, stripes)
                return
            log.warning("Without its headers, all %s must be downloaded first.", format_size(remote.download_bytes))
        needs = needed_bytes(cold.spread(place, expected.outline), expected.outline)
        if cold.is_striped:
            require_spaces(needs)
        source, stamps = hub.download(remote, place.parent, needs[place.parent], progress)
        conversion, identity = plan_conversion(source, quantize), Identity(location, stamps, quantize)
        import_into(folder, source, conversion, identity, progress, stripes=cold.stripes(place, conversion.outline))

    def open_store(progress: Progress) -> Store:
        return build_once(place, lambda: existing_store(place), lambda folder: build(folder, progress))

    return Located(expected.outline, place, import_bytes(expected) + DOWNLOAD_BYTES, open_store)
