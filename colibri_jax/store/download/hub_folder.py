"""A repository's files as `ModelFiles`. Small ones are fetched, and of the others only the headers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from colibri_jax.errors import ModelError
from colibri_jax.store.download.hub_files import (
    HubFile,
    as_shard,
    commit_of,
    lacking,
    list_files,
    snapshots,
    to_cache,
)
from colibri_jax.store.download.hub_names import HubName
from colibri_jax.store.download.hub_refs import cached_snapshots, note_revision
from colibri_jax.store.files import forget
from colibri_jax.store.importing.shards import Shard
from colibri_jax.store.sources.from_safetensors import parse_safetensors, read_safetensors
from colibri_jax.store.sources.gguf_header import GgufFile, parse_gguf, read_gguf
from colibri_jax.store.sources.model_files import ModelFiles
from colibri_jax.store.sources.source import Tensor


class HubFolder(ModelFiles):
    """The tensors of a file that is not in the Hub's cache expect it in `passing`, while its shard is fetched."""

    def __init__(self, name: HubName, listed: Mapping[str, HubFile], commit: str, passing: Path) -> None:
        super().__init__(snapshots(name.repo) / commit, name.repo)
        self._name, self._passing = name, passing
        self._files = {path: replace(file, revision=commit) for path, file in listed.items()}
        self.to_fetch: dict[HubFile, Shard] = {}

    def has(self, name: str) -> bool:
        return name in self._files

    def ggufs(self) -> list[str]:
        return sorted(name for name in self._files if name.endswith(".gguf"))

    def small(self, name: str) -> Path:
        if not (file := self._file(name)).cached.is_file():
            self.keep(file)
        return file.cached

    def keep(self, file: HubFile, report: Callable[[int], None] = lambda count: None) -> None:
        """Download it into the Hub's cache."""
        forget(to_cache(file.repo, file.path, file.revision, report), sync=True)
        note_revision(self._name, file.revision)

    def safetensors(self, name: str) -> list[Tensor]:
        if (file := self._file(name)).cached.is_file():
            return read_safetensors(file.cached, self._allowance)
        with file.open() as stream:
            tensors = parse_safetensors(stream, self._path(file), file.nbytes, self._allowance)
        self._expect(file, tensors, read_safetensors)
        return tensors

    def gguf(self, name: str) -> GgufFile:
        if (file := self._file(name)).cached.is_file():
            return read_gguf(file.cached)
        with file.open() as stream:
            header = parse_gguf(stream, self._path(file), file.nbytes, f"{file.path} of {file.repo}")
        self._expect(file, header.tensors, lambda path: read_gguf(path).tensors)
        return header

    def _expect(self, file: HubFile, tensors: Iterable[Tensor], read: Callable[[Path], Iterable[Tensor]]) -> None:
        self.to_fetch[file] = as_shard(file, self._path(file), tensors, read)

    def _path(self, file: HubFile) -> Path:
        return self._passing / f"{file.revision[:12]}--{file.path.replace('/', '--')}"

    def _file(self, name: str) -> HubFile:
        if not (file := self._files.get(name)):
            raise ModelError(f"{self.label} on Hugging Face lacks {name}.")
        self.stamps[f"{self.label}/{name}"] = f"{file.nbytes} {file.revision}"
        return file


def open_folder(name: HubName, passing: Path) -> ModelFiles:
    """The revision as the Hub has it, or without the Hub, as the local cache has it."""
    try:
        if not (listed := list_files(name.repo, name.revision, recursive=True)):
            raise lacking(name.repo, "any file")
        return HubFolder(name, listed, commit_of(next(iter(listed.values()))), passing)
    except ModelError:
        if not (cached := cached_snapshots(name)):
            raise
    return _CachedFolder(cached[0], name.repo)


class _CachedFolder(ModelFiles):
    def ggufs(self) -> list[str]:
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob("*.gguf"))
