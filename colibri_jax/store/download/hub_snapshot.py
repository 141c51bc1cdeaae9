"""One revision of a repository on the Hub, and its folder in the Hub's cache."""

from functools import cached_property
from pathlib import Path

from colibri_jax.store.download.hub_files import HubFile, list_files, to_cache
from colibri_jax.store.files import forget


class Snapshot:
    """Making one asks the Hub for the files at the top. Subfolders, which can be vast, are listed only on demand."""

    def __init__(self, repo: str, folder: Path) -> None:
        self.repo, self.folder = repo, folder
        self._top = list_files(repo, folder.name)

    def __getitem__(self, file: str) -> HubFile:
        return self._listing(file)[file]

    def has(self, file: str) -> bool:
        return file in self._listing(file)

    def fetch(self, *files: str) -> None:
        """Bring those that the repository has into the folder."""
        for file in files:
            if not (self.folder / file).is_file() and self.has(file):
                forget(to_cache(self.repo, file, self.folder.name), sync=True)

    def _listing(self, file: str) -> dict[str, HubFile]:
        return self._all if "/" in file else self._top

    @cached_property
    def _all(self) -> dict[str, HubFile]:
        return list_files(self.repo, self.folder.name, recursive=True)
