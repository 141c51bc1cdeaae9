"""Which snapshot in the Hub's cache holds a revision, for when the Hub cannot be asked."""

from contextlib import suppress
from pathlib import Path

from colibri_jax.store.download.hub_files import snapshots
from colibri_jax.store.download.hub_names import MAIN, HubName


def note_revision(name: HubName, commit: str) -> None:
    """The client keeps such a note only of a revision that it resolved itself, and GGUFs are fetched by commit."""
    ref = _refs(name.repo) / name.revision
    with suppress(OSError):  # The cache may be read-only.
        if not ref.is_file() or ref.read_text() != commit:
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)


def cached_snapshots(name: HubName) -> list[Path]:
    """The newest first. Where no revision but the main one was ever fetched, every snapshot is of that."""
    refs = _refs(name.repo)
    commits = {str(ref.relative_to(refs)): ref.read_text() for ref in refs.rglob("*") if ref.is_file()}
    found = sorted(snapshots(name.repo).glob("*"), key=lambda path: -path.stat().st_mtime)
    if name.revision == MAIN and commits.keys() <= {MAIN}:
        return found
    return [snapshot for snapshot in found if snapshot.name == commits.get(name.revision, name.revision)]


def _refs(repo: str) -> Path:
    return snapshots(repo).with_name("refs")
