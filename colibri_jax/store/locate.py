"""From what a user calls a model to its store."""

import difflib
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.machine.disk import user_cache_dir
from colibri_jax.mixes import canonical_mix
from colibri_jax.settings import KEPT_DOWNLOAD_BYTES, Settings, expand, suggestion
from colibri_jax.sizes import MIB, format_size
from colibri_jax.store.block_writer import store_bytes
from colibri_jax.store.building import copy_bytes, copy_into, import_bytes, import_into
from colibri_jax.store.conversion import plan_conversion
from colibri_jax.store.files import checksum
from colibri_jax.store.from_gguf import gguf_files, gguf_name, gguf_source
from colibri_jax.store.from_safetensors import CONFIG, config_source, declared_encoding, folder_files, folder_source
from colibri_jax.store.in_place import leave_in_place
from colibri_jax.store.manifest import MANIFEST, Identity, Manifest, is_store
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.recipes import recipes
from colibri_jax.store.shards import Shards
from colibri_jax.store.source import Source, stamp
from colibri_jax.store.staging import DOWNLOAD, build_once, partial_path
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

    @property
    def weights_path(self) -> Path:
        """On the disk that gets the reads."""
        return self.original or self.path

    def open(self, progress: Progress | None = None) -> Store:
        """The store, after any download, import or copy that it takes."""
        return self._open(progress or silent)


def locate_with(model: str | os.PathLike[str], settings: Settings, *, to_plan: bool = False) -> Located:
    return locate(
        model,
        settings.cold_dir,
        settings.quantize,
        to_plan=to_plan,
        in_place=settings.in_place,
        keep_download=settings.keep_download,
    )


def locate(
    model: str | os.PathLike[str],
    cold_dir: Path | None = None,
    quantize: str | None = None,
    *,
    to_plan: bool = False,
    in_place: bool = False,
    keep_download: int = KEPT_DOWNLOAD_BYTES,
) -> Located:
    """Find a Hugging Face name, a recipe, a folder of safetensors, a GGUF or a store. `to_plan` needs no weights."""
    quantize = None if quantize is None else canonical_mix(quantize)
    if not os.fspath(model):
        raise ModelError("The model's name is empty. Pass a Hugging Face name, a GGUF file, a folder or a store.")
    cold = cold_folder(cold_dir)
    path = expand(model).absolute()
    try:
        if isinstance(model, str) and model.lower() in recipes() and not path.exists():
            _require_gguf(model, in_place)
            return _locate_on_hub(recipes()[model.lower()].source, cold, quantize, keep_download)
        if in_place and path.is_file() and path.name != CONFIG:
            return _locate_gguf(path.parent.resolve() / path.name, cold, quantize, in_place=True)
        if path.exists():
            _require_gguf(path, in_place and not (is_store(path) and Store(path).original))
        if is_store(path) and not (path / CONFIG).exists():
            return _locate_store(Store(path.resolve()), cold if cold_dir else None, quantize)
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


def cold_folder(cold_dir: Path | None) -> Path:
    return Path(os.path.realpath(expand(cold_dir or user_cache_dir())))


def _require_gguf(other: object, in_place: bool) -> None:
    if in_place:
        raise SettingsError(
            f"in_place takes a GGUF file on this machine, and {other} is none. Pass one, or leave out --in-place."
        )


def _locate_store(store: Store, cold: Path | None, quantize: str | None) -> Located:
    if quantize not in (None, store.manifest.source.quantize):
        raise SettingsError(
            f"{store.path} is a store, whose encodings are fixed. Leave out --quantize, or pass the original model."
        )
    if store.original:  # A copy elsewhere would read the same file.
        store.original.require()
    if cold is None or store.path.is_relative_to(cold) or store.original:
        return _ready(store)
    place = _place(cold, store.outline.name, str(store.path), store.manifest.source.quantize)

    def current() -> Store | None:
        return _existing(place, lambda manifest: manifest.digest == store.manifest.digest)

    def copy(progress: Progress) -> Store:
        return build_once(place, current, lambda folder: copy_into(folder, store, progress))

    return _ready(found) if (found := current()) else Located(store.outline, place, copy_bytes(store.outline), copy)


def _locate_folder(folder: Path, cold: Path, quantize: str | None, to_plan: bool) -> Located:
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
    return _locate_files(place, lambda: Identity(str(folder), stamp(folder_files(folder)), quantize), read_source)


def _locate_gguf(path: Path, cold: Path, quantize: str | None, in_place: bool = False) -> Located:
    if in_place and quantize:
        raise SettingsError("in_place runs a GGUF as it is, and quantize would change it. Keep one of them.")
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} holds weights only. Pass its folder, which also has {CONFIG} and the tokenizer.")
    parts = gguf_files(path)
    return _locate_files(
        _place(cold, gguf_name(path).removesuffix(".gguf"), str(parts[0]), IN_PLACE if in_place else quantize),
        lambda: Identity(str(parts[0]), stamp(parts), quantize),
        lambda: gguf_source(parts),
        parts[0] if in_place else None,
    )


def _locate_files(
    place: Path, identify: Callable[[], Identity], read_source: Callable[[], Source], original: Path | None = None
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
        import_into(folder, source, conversion, identity, progress)
        if identify() != identity:
            raise ModelError(f"{identity.location} changed during the import. Run again once it is complete.")

    def open_store(progress: Progress) -> Store:
        return build_once(place, current, lambda folder: build(folder, progress))

    return Located(conversion.outline, place, import_bytes(conversion), open_store, original)


def _locate_on_hub(name: str, cold: Path, quantize: str | None, keep_download: int) -> Located:
    """A name stands for the revision that was imported: the Hub is not asked again."""
    if is_store(place := _place_of_name(cold, name, quantize)):
        return _ready(Store(place))
    from colibri_jax.store import hub  # Imports huggingface_hub.

    remote = hub.find(name, partial_path(place) / DOWNLOAD)
    expected = plan_conversion(remote.source, quantize)

    def build(folder: Path, progress: Progress) -> None:
        if remote.download_bytes > keep_download:
            if remote.shards:
                hub.download_text(remote)
                identity = Identity(name, remote.stamps, quantize)
                return import_into(folder, remote.source, expected, identity, progress, Shards(remote.shards, progress))
            log.warning("Without its headers, all %s must be downloaded first.", format_size(remote.download_bytes))
        source, stamps = hub.download(remote, place.parent, store_bytes(expected.outline), progress)
        return import_into(
            folder, source, plan_conversion(source, quantize), Identity(name, stamps, quantize), progress
        )

    def open_store(progress: Progress) -> Store:
        return build_once(place, lambda: _existing(place, lambda _: True), lambda folder: build(folder, progress))

    return Located(expected.outline, place, import_bytes(expected) + DOWNLOAD_BYTES, open_store)


def _place_of_name(cold: Path, name: str, quantize: str | None) -> Path:
    repo, colon, tag = name.partition(":")
    return _place(cold, spelled := repo + colon + tag.upper(), spelled, quantize)


def _place(cold: Path, name: str, location: str, quantize: str | None) -> Path:
    """A folder that people can recognise, and that two models of one name do not share."""
    readable = re.sub(r"[^\w.-]+", "--", name, flags=re.ASCII).lstrip(".-")[:80] or "model"
    return cold / "-".join(filter(None, (readable, quantize, _tag(location))))


def _tag(location: str) -> str:
    return checksum(os.fsencode(location))[:8]


def _existing(place: Path, is_current: Callable[[Manifest], bool]) -> Store | None:
    store = Store(place) if is_store(place) else None
    return store if store and is_current(store.manifest) else None


def _ready(store: Store) -> Located:
    return Located(store.outline, store.path, 0, lambda progress: store, store.weights_path if store.original else None)


def _not_found(model: str, path: Path, cold: Path) -> ModelError:
    if path.exists():
        return ModelError(f"{path} is neither a regular file nor a folder. Pass a GGUF file, a folder or a store.")
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    tag = _tag(os.path.realpath(path))
    if store := min(set(cold.glob(f"*-{tag}")) - set(cold.glob(f"*-{IN_PLACE}-{tag}")), default=None):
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
