"""From what a user calls a model to its store."""

import difflib
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from colibri_jax.errors import ColibriError, ModelError, SettingsError
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.notation.urls import is_url
from colibri_jax.settings.fields import ColdDir, expand, suggestion
from colibri_jax.settings.mixes import canonical_mix
from colibri_jax.settings.schema import KEPT_DOWNLOAD_BYTES, Settings
from colibri_jax.store.disks.arranging import arrange, is_arranged, mirror_paths, with_mirrors
from colibri_jax.store.disks.cold_folders import Disks, needed_bytes, remove_old_stripes
from colibri_jax.store.disks.spread import Spread
from colibri_jax.store.download.origin import Origin
from colibri_jax.store.download.remote import FETCH_BYTES, cache_bytes, fetch_all, fetch_manifest, start_cache
from colibri_jax.store.files import checksum
from colibri_jax.store.importing.building import copy_bytes, copy_into, import_bytes, import_into
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.importing.shards import Shards
from colibri_jax.store.importing.staging import DOWNLOAD, build_once, partial_path, require_spaces
from colibri_jax.store.in_place import leave_in_place
from colibri_jax.store.manifest import MANIFEST, Identity, Manifest, is_store
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.recipes import recipes
from colibri_jax.store.sources.from_gguf import gguf_files, gguf_name, gguf_source
from colibri_jax.store.sources.from_safetensors import (
    CONFIG,
    config_source,
    declared_encoding,
    folder_files,
    folder_source,
)
from colibri_jax.store.sources.source import Source, stamp
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)

DOWNLOAD_BYTES = 32 * MIB  # The Hub client's buffers.
IN_PLACE = "in-place"  # In the name of a store whose blocks stay in their GGUF.

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)(:\w[\w./-]*)?", re.ASCII)


@dataclass(frozen=True)
class Located:
    """A model that was found. Nothing has been written, and no weight read."""

    outline: Outline
    path: Path  # Where the store is, or will be.
    import_bytes: int  # The most memory that `open` adds to the process; 0 when the store is ready.
    _open: Callable[[Progress], Store] = field(repr=False)
    original: Path | None = None  # The GGUF that it runs in place.
    store: Store | None = None  # If it exists. Unlike `open`'s, it may lack a stripe.
    disks: Disks = Disks(())  # The cold folders that it is to use.
    fetch_bytes: int = 0  # The memory that fetching blocks takes while the model runs.

    def spread(self) -> Spread:
        """For a store that is yet to be striped, this may measure the disks."""
        if self.store and not self.disks.mirror:
            return self.store.spread
        if self.store:
            return self.store.spread if self.store.stripes else Spread(tuple(mirror_paths(self.store, self.disks)))
        return Spread((self.original,)) if self.original else self.disks.spread(self.path, self.outline)

    def needed_bytes(self) -> dict[Path, int]:
        """The space that a new store takes in each cold folder."""
        return needed_bytes(self.disks.spread(self.path, self.outline), self.outline)

    @property
    def weights_path(self) -> Path:
        """On the disk that gets the reads."""
        return self.original or self.path

    def open(self, progress: Progress | None = None) -> Store:
        """The store, after any download, import or copy that it takes."""
        return self._open(progress or silent)


def locate_with(
    model: str | os.PathLike[str], settings: Settings, *, to_plan: bool = False, whole: bool = False
) -> Located:
    return locate(
        model,
        settings.cold_dir,
        settings.quantize,
        to_plan=to_plan,
        in_place=settings.in_place,
        keep_download=settings.keep_download,
        mirror=settings.mirror,
        whole=whole,
    )


def locate(
    model: str | os.PathLike[str],
    cold_dir: ColdDir | None = None,
    quantize: str | None = None,
    *,
    to_plan: bool = False,
    in_place: bool = False,
    keep_download: int = KEPT_DOWNLOAD_BYTES,
    mirror: bool = False,
    whole: bool = False,
) -> Located:
    """Find a Hugging Face name, a recipe, a folder of safetensors, a GGUF, a store or a store's URL.

    `to_plan` needs no weights. With `whole`, opening also fetches every block, and lays a store that exists out anew.
    """
    quantize = None if quantize is None else canonical_mix(quantize)
    if not os.fspath(model):
        raise ModelError("The model's name is empty. Pass a Hugging Face name, a GGUF file, a folder or a store.")
    cold = Disks.of(cold_dir, mirror)
    if is_url(model):
        return _locate_url(Origin(str(model)), cold, quantize, in_place, whole)
    return _on_disks(_find(model, cold, bool(cold_dir), quantize, to_plan, in_place, keep_download), cold, whole)


def _find(
    model: str | os.PathLike[str],
    cold: Disks,
    copies: bool,
    quantize: str | None,
    to_plan: bool,
    in_place: bool,
    keep_download: int,
) -> Located:
    path = expand(model).absolute()
    if cold.mirror and Path(os.path.realpath(path.parent)) in cold.folders and is_store(home := cold.home(path.name)):
        path = home  # One mirror stands for all, even if it is gone.
    try:
        if isinstance(model, str) and model.lower() in recipes() and not path.exists():
            _require_gguf(model, in_place)
            return _locate_on_hub(recipes()[model.lower()].source, cold, quantize, keep_download)
        if in_place and path.is_file() and path.name != CONFIG:
            return _locate_gguf(path.parent.resolve() / path.name, cold, quantize, in_place=True)
        if path.exists():
            _require_gguf(path, in_place and not (is_store(path) and Store(path).original))
        if is_store(path) and not (path / CONFIG).exists():
            return _locate_store(Store(path.resolve()), cold if copies else None, quantize)
        if path.is_dir():
            return _locate_folder(path.resolve(), cold, quantize, to_plan)
        if path.name == CONFIG and path.is_file():
            return _locate_folder(path.parent.resolve(), cold, quantize, to_plan)
        if path.is_file():
            return _locate_gguf(path.parent.resolve() / path.name, cold, quantize)
        name = model if isinstance(model, str) and _HUB_NAME.fullmatch(model) else None
        if name and (is_store(_place_of_name(cold, name, quantize)) or not path.parent.is_dir()):
            _require_gguf(name, in_place)
            return _locate_on_hub(name, cold, quantize, keep_download)
        raise _not_found(os.fspath(model), path, cold)
    except OSError as error:
        raise ModelError(f"Cannot examine {error.filename or path}: {error.strerror}. Check the path.") from error


def cold_folder(cold_dir: ColdDir | None) -> Path:
    """For what goes into one folder only."""
    return Disks.of(cold_dir).writable


def _on_disks(found: Located, disks: Disks, whole: bool) -> Located:
    """A new store is laid out as `disks` ask. One that exists runs as it lies: a lost mirror must not delay a start."""
    if len(disks.folders) > 1 and (found.original or (found.store and found.store.is_cache)):
        log.warning("%s stays where it lies: it is neither striped nor mirrored.", found.weights_path)
        disks = Disks((found.path.parent,))
    if not found.store:
        disks.require_no_orphans(found.path)
    is_done = bool(found.store and is_arranged(found.store, disks))

    def refuse(error: ColibriError) -> None:
        if whole:
            raise error
        log.warning("Going on without one mirror. %s", error)

    def open_store(progress: Progress) -> Store:
        if disks.mirror and whole and not found.store:
            require_spaces(located.needed_bytes())
        store = found.open(progress)
        store.require_stripes()
        if not is_done and (whole or not found.store):
            store = arrange(store, disks, progress, refuse)
        elif not is_done:
            places = mirror_paths(store, disks) + store.stripes
            log.warning(
                "%s lies in %s, and is not %s as cold_dir asks. `colibri convert` with these settings mends that.",
                store.outline.name,
                ", ".join(str(path.parent) for path in places),
                "mirrored" if disks.mirror else "striped",
            )
        return with_mirrors(store, disks)

    copies = not is_done and (whole if found.store else disks.mirror)
    most_bytes = max(found.import_bytes, copy_bytes(found.outline) if copies else 0)
    return (located := replace(found, _open=open_store, disks=disks, import_bytes=most_bytes))


def _locate_url(origin: Origin, cold: Disks, quantize: str | None, in_place: bool, whole: bool) -> Located:
    """A URL stands for the store that was first found there: with a cache, the server is asked only for blocks."""
    _require_gguf(origin.name, in_place)
    place = _place(cold, origin.name.partition("://")[2], origin.name, None)
    if cold.mirror:
        log.warning("The cache of %s is not mirrored: a block that is lost is fetched again.", origin.name)
        cold = Disks((place.parent,))
    cached = _existing(place, lambda _: True)
    manifest = cached.manifest if cached else fetch_manifest(origin)
    _require_encodings(origin.name, manifest, quantize)
    if cached:
        cached.origin = origin

    def build(folder: Path) -> None:
        start_cache(folder, origin, manifest, cold.stripes(place, manifest.outline))

    def open_store(progress: Progress) -> Store:
        store = cached or build_once(place, lambda: _existing(place, lambda _: True), build)
        store.origin = origin
        store.require_stripes()
        if whole:
            fetch_all(store, progress)
        return store

    fetch_bytes = 0 if cached and not cached.unfetched() else FETCH_BYTES
    most_bytes = fetch_bytes * whole if cached else cache_bytes(manifest.outline)
    return Located(manifest.outline, place, most_bytes, open_store, None, cached, cold, fetch_bytes)


def _require_encodings(name: object, manifest: Manifest, quantize: str | None) -> None:
    if quantize not in (None, manifest.source.quantize):
        raise SettingsError(
            f"{name} is a store, whose encodings are fixed. Leave out --quantize, or pass the original model."
        )


def _require_gguf(other: object, in_place: bool) -> None:
    if in_place:
        raise SettingsError(
            f"in_place takes a GGUF file on this machine, and {other} is none. Pass one, or leave out --in-place."
        )


def _locate_store(store: Store, cold: Disks | None, quantize: str | None) -> Located:
    _require_encodings(store.path, store.manifest, quantize)
    if store.original:  # A copy elsewhere would read the same file.
        store.original.require()
    if cold is None or any(map(store.path.is_relative_to, cold.folders)) or store.original:
        return _ready(store)
    place = _place(cold, store.outline.name, str(store.path), store.manifest.source.quantize)

    def current() -> Store | None:
        return _existing(place, lambda manifest: manifest.digest == store.manifest.digest)

    def copy(progress: Progress) -> Store:
        store.require_stripes()
        stripes = cold.stripes(place, store.outline)
        return build_once(place, current, lambda folder: copy_into(folder, store, progress, stripes))

    return _ready(found) if (found := current()) else Located(store.outline, place, copy_bytes(store.outline), copy)


def _locate_folder(folder: Path, cold: Disks, quantize: str | None, to_plan: bool) -> Located:
    if not (folder / CONFIG).is_file():
        gguf = min(folder.glob("*.gguf"), default=None)
        cure = f"Pass a file in it, such as {gguf}." if gguf else "Pass a folder of safetensors, a GGUF or a store."
        raise ModelError(f"{folder} holds neither a model's {CONFIG} nor a store's {MANIFEST}. {cure}")

    def read_source() -> Source:
        if not to_plan or any(folder.glob("*.safetensors")):
            return folder_source(folder, folder.name)
        log.warning("%s has no weights; planning with its config's %s.", folder, declared_encoding(folder / CONFIG))
        return config_source(folder)

    place = _place(cold, folder.name, str(folder), quantize)
    return _locate_files(cold, place, lambda: Identity(str(folder), stamp(folder_files(folder)), quantize), read_source)


def _locate_gguf(path: Path, cold: Disks, quantize: str | None, in_place: bool = False) -> Located:
    if in_place and quantize:
        raise SettingsError("in_place runs a GGUF as it is, and quantize would change it. Keep one of them.")
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} holds weights only. Pass its folder, which also has {CONFIG} and the tokenizer.")
    parts = gguf_files(path)
    return _locate_files(
        cold,
        _place(cold, gguf_name(path).removesuffix(".gguf"), str(parts[0]), IN_PLACE if in_place else quantize),
        lambda: Identity(str(parts[0]), stamp(parts), quantize),
        lambda: gguf_source(parts),
        parts[0] if in_place else None,
    )


def _locate_files(
    cold: Disks,
    place: Path,
    identify: Callable[[], Identity],
    read_source: Callable[[], Source],
    original: Path | None = None,
) -> Located:
    identity = identify()

    def current() -> Store | None:
        return _existing(place, lambda manifest: manifest.source == identity)

    if store := current():
        return _ready(store)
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
        old = _existing(place, lambda _: True)
        new = build_once(place, current, lambda folder: build(folder, progress))
        if old:
            remove_old_stripes(old, new)
        return new

    return Located(conversion.outline, place, import_bytes(conversion), open_store, original)


def _locate_on_hub(name: str, cold: Disks, quantize: str | None, keep_download: int) -> Located:
    """A name stands for the revision that was imported: the Hub is not asked again."""
    if is_store(place := _place_of_name(cold, name, quantize)):
        return _ready(Store(place))
    from colibri_jax.store.download import hub  # Imports huggingface_hub.

    remote = hub.find(name, partial_path(place) / DOWNLOAD)
    expected = plan_conversion(remote.source, quantize)

    def build(folder: Path, progress: Progress) -> None:
        if remote.download_bytes > keep_download:
            if remote.shards:
                hub.download_text(remote)
                identity, stripes = Identity(name, remote.stamps, quantize), cold.stripes(place, expected.outline)
                shards = Shards(remote.shards, progress)
                return import_into(folder, remote.source, expected, identity, progress, shards, stripes)
            log.warning("Without its headers, all %s must be downloaded first.", format_size(remote.download_bytes))
        needs = needed_bytes(cold.spread(place, expected.outline), expected.outline)
        if cold.is_striped:
            require_spaces(needs)
        source, stamps = hub.download(remote, place.parent, needs[place.parent], progress)
        conversion, identity = plan_conversion(source, quantize), Identity(name, stamps, quantize)
        return import_into(
            folder, source, conversion, identity, progress, None, cold.stripes(place, conversion.outline)
        )

    def open_store(progress: Progress) -> Store:
        return build_once(place, lambda: _existing(place, lambda _: True), lambda folder: build(folder, progress))

    return Located(expected.outline, place, import_bytes(expected) + DOWNLOAD_BYTES, open_store)


def _place_of_name(cold: Disks, name: str, quantize: str | None) -> Path:
    repo, colon, tag = name.partition(":")
    return _place(cold, spelled := repo + colon + tag.upper(), spelled, quantize)


def _place(cold: Disks, name: str, location: str, quantize: str | None) -> Path:
    """A folder that people can recognise, and that two models of one name do not share."""
    readable = re.sub(r"[^\w.-]+", "--", name, flags=re.ASCII).lstrip(".-")[:80] or "model"
    return cold.home("-".join(filter(None, (readable, quantize, _tag(location)))))


def _tag(location: str) -> str:
    return checksum(os.fsencode(location))[:8]


def _existing(place: Path, is_current: Callable[[Manifest], bool]) -> Store | None:
    store = Store(place) if is_store(place) else None
    return store if store and is_current(store.manifest) else None


def _ready(store: Store) -> Located:
    original = store.weights_path if store.original else None
    return Located(store.outline, store.path, 0, lambda progress: store, original, store)


def _not_found(model: str, path: Path, cold: Disks) -> ModelError:
    if path.exists():
        return ModelError(f"{path} is neither a regular file nor a folder. Pass a GGUF file, a folder or a store.")
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    tag = _tag(os.path.realpath(path))
    stores = (store for folder in cold.folders for store in folder.glob(f"*-{tag}"))
    if store := min((store for store in stores if not store.name.endswith(f"-{IN_PLACE}-{tag}")), default=None):
        cure = f"The store that was made from it is still there: pass {store}."
    elif close := difflib.get_close_matches(path.name, names, n=1):
        cure = f"Did you mean {path.with_name(close[0])}?"
    elif recipe := suggestion(model.lower(), recipes()):
        cure = f"{recipe.strip()} `colibri models` lists the short names."
    else:
        cure = "Pass a GGUF file, a folder of safetensors, a store, or a Hugging Face name such as owner/model."
    if _HUB_NAME.fullmatch(model) and path.parent.is_dir():
        cure += f" To take it as a Hugging Face name, run from a folder that has no {path.parent.name}/ in it."
    return ModelError(f"There is no file or folder {path}. {cure}")
