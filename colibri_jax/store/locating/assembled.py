"""Stores whose source is put together from files here and on the Hub: image models and vision towers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from colibri_jax.errors import ModelError
from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.download.gguf_tags import mmproj_file, pick_gguf
from colibri_jax.store.download.hub_names import HubName, parse_hub_name
from colibri_jax.store.importing.building import import_bytes, import_into
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.importing.shards import Shards
from colibri_jax.store.importing.staging import DOWNLOAD, partial_path
from colibri_jax.store.locating.located import DOWNLOAD_BYTES, Located, already_stored
from colibri_jax.store.locating.places import build_anew, existing_store, place_of
from colibri_jax.store.manifest import Identity, digest_of, is_store
from colibri_jax.store.progress import Progress
from colibri_jax.store.sources.from_gguf import part_names
from colibri_jax.store.sources.model_files import ModelFiles, are_unchanged
from colibri_jax.store.sources.pipelines import pipeline_source
from colibri_jax.store.sources.source import Source
from colibri_jax.store.sources.towers import NoTowerError, tower_in_folder, tower_in_gguf, tower_in_mmproj
from colibri_jax.store.store import Store

if TYPE_CHECKING:
    from colibri_jax.store.download.hub_folder import HubFolder

log = logging.getLogger(__name__)

Where = Path | HubName  # A path is absolute.
_WITH_DENOISER = " --denoiser "  # Parts the two places in the location of a store that has both.


class _Gguf(NamedTuple):
    files: ModelFiles
    parts: Sequence[str]


@dataclass
class Gathering:
    """Reads sources, and notes what that took. Shards from the Hub would lie in a folder within `passing`."""

    passing: Path
    opened: list[ModelFiles] = field(default_factory=list)
    on_hub: list["HubFolder"] = field(default_factory=list)

    def pipeline(self, location: str) -> Source:
        model, *denoiser = map(_where, location.split(_WITH_DENOISER, 1))
        return pipeline_source(_name(model), self._folder(model), self._gguf(denoiser[0]) if denoiser else None)

    def tower(self, location: str) -> Source:
        """`location` is that of a language model, or of an mmproj file."""
        where = _where(location)
        is_gguf = bool(where.path or where.tag) if isinstance(where, HubName) else not where.is_dir()
        if isinstance(where, Path) and not where.exists():
            raise NoTowerError(
                f"Its tower was to come from {where}, which is gone. Put it back, or give --vision another."
            )
        if not is_gguf:
            return tower_in_folder(_name(where), self._folder(where))
        files, (model, *_) = self._gguf(where)
        if file := mmproj_file(model, files.ggufs()):
            return tower_in_mmproj(Path(file).name, files, file)
        if isinstance(where, Path) and files.has(model):  # From the Hub, the whole model would be fetched again.
            return tower_in_gguf(model, files, model)
        raise NoTowerError(f"No mmproj file beside {files.label}/{model} goes with it.")

    @property
    def stamps(self) -> dict[str, str]:
        return {name: stamp for files in self.opened for name, stamp in files.stamps.items()}

    def shards(self, progress: Progress, keep_download: int = 0) -> Shards | None:
        """A download of at most `keep_download` bytes goes to the Hub's cache, here and now."""
        files = [(folder, file) for folder in self.on_hub for file in folder.to_fetch]
        total, done = sum(file.nbytes for _, file in files), 0

        def report(count: int) -> None:
            progress("download", min(done + count, total), total)

        for folder, file in files if total <= keep_download else ():
            folder.keep(file, report)
            done += file.nbytes
        shards = [replace(folder.to_fetch[file], is_cached=file.cached.is_file()) for folder, file in files]
        return Shards(shards, progress) if shards else None

    def _folder(self, where: Where) -> ModelFiles:
        if isinstance(where, Path):
            files = ModelFiles(where)
        else:
            from colibri_jax.store.download.hub_folder import HubFolder, open_folder  # Imports huggingface_hub.

            if isinstance(files := open_folder(where, self.passing / "files"), HubFolder):
                self.on_hub.append(files)
        self.opened.append(files)
        return files

    def _gguf(self, where: Where) -> _Gguf:
        if isinstance(where, Path):
            if where.is_dir():
                raise ModelError(f"{where} is a folder. Name a GGUF file.")
            return _Gguf(self._folder(where.parent), part_names(where.name))
        return _Gguf(files := self._folder(where), pick_gguf(where, files.ggufs()))


def locate_pipeline(
    model: Where, denoiser: Where | None, cold: Disks, quantize: str | None, keep_download: int
) -> Located:
    location = _WITH_DENOISER.join(map(str, filter(None, (model, denoiser))))
    key = model.key if isinstance(model, HubName) and not denoiser else location
    place = place_of(cold, _name(model), key, quantize)
    return _locate(Gathering.pipeline, location, place, cold, quantize, keep_download)


def locate_tower(source: Where, cold: Disks) -> Located:
    """It is small beside its model, and stays in the encoding that it has."""
    place = place_of(cold, f"vision-{_name(source)}", f"vision:{source}", None)
    return _locate(Gathering.tower, str(source), place, cold, None, keep_download=0)


def _locate(
    read: Callable[[Gathering, str], Source],
    location: str,
    place: Path,
    cold: Disks,
    quantize: str | None,
    keep_download: int,
) -> Located:
    """A name on the Hub stands for the revision that was imported."""

    def current() -> Store | None:
        return existing_store(place, lambda manifest: are_unchanged(manifest.source.files))

    if store := current():
        return replace(already_stored(store), digest=store.manifest.digest)
    source = read(gathering := Gathering(partial_path(place) / DOWNLOAD), location)
    conversion, identity = plan_conversion(source, quantize), Identity(location, gathering.stamps, quantize)

    def build(folder: Path, progress: Progress) -> None:
        if is_store(place):
            log.warning("%s has changed since it was imported; importing it again.", location)
        shards, stripes = gathering.shards(progress, keep_download), cold.stripes(place, conversion.outline)
        import_into(folder, source, conversion, identity, progress, shards, stripes)
        if not are_unchanged(identity.files):
            raise ModelError(f"{location} changed during the import. Run again once it is complete.")

    def open_store(progress: Progress) -> Store:
        return build_anew(place, current, lambda folder: build(folder, progress))

    peak_bytes = import_bytes(conversion) + (DOWNLOAD_BYTES if gathering.on_hub else 0)
    return Located(conversion.outline, place, peak_bytes, open_store, digest=digest_of(identity, conversion.outline))


def _where(location: str) -> Where:
    if Path(location).is_absolute():
        return Path(location)
    if not (name := parse_hub_name(location)):
        raise NoTowerError(f"{location:.200} is neither a path nor a name on Hugging Face.")
    return name


def _name(where: Where) -> str:
    return where.name if isinstance(where, Path) else str(where)
