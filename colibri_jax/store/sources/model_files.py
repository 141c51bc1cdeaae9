"""A model's files, read one by one, for sources that are put together from several places."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.store.sources.from_safetensors import INDEX_MEMORY_BYTES, read_safetensors, shard_names
from colibri_jax.store.sources.gguf_header import GgufFile, read_gguf
from colibri_jax.store.sources.source import Allowance, Tensor, stamp
from colibri_jax.text.sources.small_files import read_json


class ModelFiles:
    """Those in a folder on this machine. Each that is read gets a stamp, by its path or else after `label`."""

    def __init__(self, folder: Path, label: str = "") -> None:
        self.folder, self.label = folder, label or str(folder)
        self.stamps: dict[str, str] = {}
        self._allowance = Allowance()

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def ggufs(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*.gguf"))

    def small(self, name: str) -> Path:
        """Where the file lies on this machine."""
        return self._stamped(name)

    def fields(self, name: str) -> Fields:
        return Fields(read_json(self.small(name)), f"{self.label}/{name}")

    def safetensors(self, name: str) -> list[Tensor]:
        return read_safetensors(self._stamped(name), self._allowance)

    def gguf(self, name: str) -> GgufFile:
        return read_gguf(self._stamped(name))

    def shards(self, stem: str, wanted: re.Pattern[str] | None = None) -> list[str]:
        """The safetensors that are named after `stem`, or those of them that hold a `wanted` tensor."""
        single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        if self.has(single) or not self.has(index):
            return [single]
        names, folder = shard_names(path := self.small(index)), "".join(stem.rpartition("/")[:2])
        if wanted:
            places = read_json(path, INDEX_MEMORY_BYTES)["weight_map"]
            names = sorted({shard for tensor, shard in places.items() if wanted.match(tensor)})
        return [folder + name for name in names]

    def _stamped(self, name: str) -> Path:
        if not self.has(name):
            raise ModelError(f"{self.label} lacks {name}. Finish the download.")
        path = self.folder / name
        self.stamps[f"{self.label}/{name}"] = stamp([path])[path.name]
        return path


def are_unchanged(stamps: Mapping[str, str]) -> bool:
    """Of the files that were read on this machine. One that is gone cannot be read again, and so counts as the same."""
    for path in (path for path in map(Path, stamps) if path.is_absolute()):
        with suppress(ModelError):
            if stamp([path])[path.name] != stamps[str(path)]:
                return False
    return True
