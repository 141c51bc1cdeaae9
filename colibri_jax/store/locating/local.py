"""Models on this machine: a store, a folder of safetensors or a GGUF."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.models.drafting.predictors import is_predictor
from colibri_jax.store.consistency import require_consistent
from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.download.gguf_tags import model_files, mtp_files
from colibri_jax.store.importing.building import copy_bytes, copy_into, import_bytes, import_into
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.importing.staging import build_once
from colibri_jax.store.in_place import leave_in_place
from colibri_jax.store.locating.located import Located, already_stored
from colibri_jax.store.locating.places import (
    IN_PLACE,
    build_anew,
    existing_store,
    place_of,
    place_of_language_model,
    place_of_predictor,
)
from colibri_jax.store.locating.refusals import require_encodings
from colibri_jax.store.manifest import MANIFEST, Identity, is_store
from colibri_jax.store.progress import Progress
from colibri_jax.store.sources.folder_layouts import CONFIG, is_model_folder
from colibri_jax.store.sources.from_gguf import gguf_files, gguf_name, gguf_source
from colibri_jax.store.sources.from_safetensors import (
    assumed_tensors,
    config_source,
    declared_encoding,
    folder_source,
    folder_stamps,
)
from colibri_jax.store.sources.language_models import language_model_of
from colibri_jax.store.sources.predictors import NoPredictorError, predictor_source, with_predictor_family
from colibri_jax.store.sources.source import Source, stamp
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)


def locate_store(store: Store, cold: Disks | None, quantize: str | None) -> Located:
    require_consistent(store.outline, str(store.path), "Import the model again.")
    require_encodings(store.path, store.manifest, quantize)
    if store.original:  # A copy elsewhere would read the same file.
        store.original.require()
    if cold is None or any(map(store.path.is_relative_to, cold.folders)) or store.original:
        return already_stored(store)
    place = place_of(cold, store.outline.name, str(store.path), store.manifest.source.quantize)

    def current() -> Store | None:
        return existing_store(place, lambda manifest: manifest.digest == store.manifest.digest)

    def copy(progress: Progress) -> Store:
        store.require_stripes()
        stripes = cold.stripes(place, store.outline)
        return build_once(place, current, lambda folder: copy_into(folder, store, progress, stripes))

    if copied := current():
        return already_stored(copied)
    return Located(store.outline, place, copy_bytes(store.outline), copy)


def locate_folder(folder: Path, cold: Disks, quantize: str | None, to_plan: bool) -> Located:
    if not is_model_folder(folder):
        cure = "Pass a folder of safetensors, a GGUF or a store."
        if ggufs := model_files(path.name for path in folder.glob("*.gguf")):
            cure = f"Pass a file in it, such as {folder / ggufs[0]}."
        raise ModelError(f"{folder} holds neither a model's {CONFIG} nor a store's {MANIFEST}. {cure}")

    def read_source() -> Source:
        if not to_plan or any(folder.glob("*.safetensors")):
            return folder_source(folder, folder.name)
        log.warning("%s has no weights; planning with its config's %s.", folder, declared_encoding(folder))
        return config_source(folder)

    place = place_of(cold, folder.name, str(folder), quantize)
    return _locate_files(cold, place, lambda: Identity(str(folder), folder_stamps(folder), quantize), read_source)


def locate_gguf(path: Path, cold: Disks, quantize: str | None, in_place: bool = False) -> Located:
    if in_place and quantize:
        raise SettingsError("in_place runs a GGUF as it is, and quantize would change it. Keep one of them.")
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} holds weights only. Pass its folder, which also has {CONFIG} and the tokenizer.")
    parts = gguf_files(path)
    return _locate_files(
        cold,
        place_of(cold, gguf_name(path).removesuffix(".gguf"), str(parts[0]), IN_PLACE if in_place else quantize),
        lambda: Identity(str(parts[0]), stamp(parts), quantize),
        lambda: gguf_source(parts),
        parts[0] if in_place else None,
    )


def locate_local_language_model(path: Path, cold: Disks, quantize: str | None, in_place: bool) -> Located:
    """The embedder in a folder of safetensors or in a GGUF, read as a language model."""
    if path.is_dir():
        folder = path.resolve()
        return _locate_files(
            cold,
            place_of_language_model(cold, folder.name, str(folder), quantize),
            lambda: Identity(str(folder), folder_stamps(folder), quantize),
            lambda: language_model_of(folder_source(folder, folder.name)),
        )
    parts, name = gguf_files(path.parent.resolve() / path.name), gguf_name(path).removesuffix(".gguf")
    return _locate_files(
        cold,
        place_of_language_model(cold, name, str(parts[0]), IN_PLACE if in_place else quantize),
        lambda: Identity(str(parts[0]), stamp(parts), quantize),
        lambda: language_model_of(gguf_source(parts)),
        parts[0] if in_place else None,
    )


def locate_local_predictor(path: Path, cold: Disks, quantize: str | None, to_plan: bool) -> Located:
    """In a folder of safetensors, in a GGUF, or else in a file beside that GGUF."""
    if path.is_dir():
        return _predictor_in_folder(path.resolve(), cold, quantize, to_plan)
    folder = path.parent.resolve()
    parts = gguf_files(folder / path.name)
    try:
        return _locate_files(
            cold,
            place_of_predictor(cold, gguf_name(path).removesuffix(".gguf"), str(parts[0]), quantize),
            lambda: Identity(str(parts[0]), stamp(parts), quantize),
            lambda: predictor_source(gguf_source(parts)),
        )
    except NoPredictorError:
        if not (beside := mtp_files(parts[0].name, [file.name for file in folder.glob("*.gguf")])):
            raise
    located = locate_gguf(folder / beside[0], cold, quantize)
    if not is_predictor(located.outline.family):
        raise ModelError(f"{path} has no MTP layer, and {beside[0]} is a whole model. Run that, or leave out --draft.")
    return located


def _predictor_in_folder(folder: Path, cold: Disks, quantize: str | None, to_plan: bool) -> Located:
    def read_source() -> Source:
        if not to_plan or any(folder.glob("*.safetensors")):
            return predictor_source(folder_source(folder, folder.name))
        source, encoding = with_predictor_family(config_source(folder)), declared_encoding(folder)
        return replace(source, tensors=assumed_tensors(source.family, source.config, encoding, folder))

    place = place_of_predictor(cold, folder.name, str(folder), quantize)
    return _locate_files(cold, place, lambda: Identity(str(folder), folder_stamps(folder), quantize), read_source)


def _locate_files(
    cold: Disks,
    place: Path,
    identify: Callable[[], Identity],
    read_source: Callable[[], Source],
    original: Path | None = None,
) -> Located:
    identity = identify()

    def current() -> Store | None:
        return existing_store(place, lambda manifest: manifest.source == identity)

    if store := current():
        return already_stored(store)
    source = read_source()
    conversion = plan_conversion(source, identity.quantize)
    if original:
        conversion = leave_in_place(conversion)

    def build(folder: Path, progress: Progress) -> None:
        if is_store(place):
            log.warning("%s has changed since it was imported; importing it again.", identity.location)
        import_into(folder, source, conversion, identity, progress, stripes=cold.stripes(place, conversion.outline))
        if identify() != identity:
            raise ModelError(f"{identity.location} changed during the import. Run again once it is complete.")

    def open_store(progress: Progress) -> Store:
        return build_anew(place, current, lambda folder: build(folder, progress))

    return Located(conversion.outline, place, import_bytes(conversion), open_store, original)
