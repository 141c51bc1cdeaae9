"""The cold folders: where among them a store lies, or will lie."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from colibri_jax.errors import ColibriError, SettingsError, StoreError
from colibri_jax.machine.disk import user_cache_dir
from colibri_jax.settings.fields import ColdDir, expand
from colibri_jax.store.disks.disk_rates import known_rates
from colibri_jax.store.disks.spread import Spread, Stripes, bytes_by_disk, deal
from colibri_jax.store.files import checksum
from colibri_jax.store.importing.block_writer import store_bytes
from colibri_jax.store.importing.staging import partial_path
from colibri_jax.store.manifest import read_manifest
from colibri_jax.store.outline import Outline
from colibri_jax.store.store import Store

STRIPE = re.compile(r"(.+)\.stripe-[0-9a-f]{8}")  # A stripe's folder. The group is the name of its store's.


@dataclass(frozen=True)
class Disks:
    """The `cold_dir` and `mirror` settings. Several folders mean stripes, unless `mirror` is set."""

    folders: tuple[Path, ...]
    mirror: bool = False

    @classmethod
    def of(cls, cold_dir: ColdDir | None, mirror: bool = False) -> "Disks":
        given = cold_dir if isinstance(cold_dir, tuple) else (cold_dir or user_cache_dir(),)
        folders = tuple(Path(os.path.realpath(expand(folder))) for folder in given)
        if twice := [folder for folder in folders if folders.count(folder) > 1]:
            raise SettingsError(f"cold_dir names {twice[0]} twice. Give one folder on each disk.")
        if mirror and len(folders) < 2:
            raise SettingsError("mirror needs two cold folders or more, and there is one. Pass --cold-dir for each.")
        return cls(folders, mirror)

    @property
    def is_striped(self) -> bool:
        return len(self.folders) > 1 and not self.mirror

    @property
    def writable(self) -> Path:
        """The first folder that can be written to, or else the first."""
        return next(filter(_can_write, self.folders), self.folders[0])

    def home(self, name: str) -> Path:
        """The store of this name that has a sound manifest, or else where a new one goes."""
        places = [folder / name for folder in self.folders]
        if len(places) == 1:
            return places[0]
        if found := next(filter(_opens, places), None):
            return found
        return (self.writable if self.mirror else self.folders[0]) / name

    def stripe_folders(self, home: Path) -> list[Path]:
        """Where the store at `home` has its stripes. A tag keeps them apart from its stripes over other disks."""
        others = [folder for folder in self.folders if folder != home.parent] if self.is_striped else []
        tag = checksum(b"\0".join(map(os.fsencode, (home, *sorted(others)))))[:8]
        return [folder / f"{home.name}.stripe-{tag}" for folder in others]

    def stripes(self, home: Path, outline: Outline) -> Stripes | None:
        """Which disk gets each block of a new store, if it is striped. This may measure the disks."""
        if not (folders := self.stripe_folders(home)) or outline.in_place_bytes:
            return None
        return Stripes(list(map(str, folders)), deal(outline.stored_blocks, known_rates([home, *folders])))

    def spread(self, home: Path, outline: Outline) -> Spread:
        """Where the reads of a new store will go."""
        if stripes := self.stripes(home, outline):
            paths = home, *map(Path, stripes.folders)
            return Spread(paths, bytes_by_disk(outline.stored_blocks, stripes.disks, len(paths)))
        return Spread(tuple(folder / home.name for folder in self.folders) if self.mirror else (home,))

    def require_no_orphans(self, home: Path) -> None:
        """Refuse to import beside stripes whose store is missing: most often, its disk is only not mounted."""
        if os.path.lexists(home):
            return
        for folder in self.folders:
            place = folder / home.name
            found = [path for path in self.stripe_folders(place) if os.path.lexists(path)]
            if found and not os.path.lexists(partial_path(place)):
                raise StoreError(
                    f"{found[0]} is a stripe of {place}, which is missing. Mount its disk, or start anew with "
                    f"`colibri models --remove {found[0].name}` and the same --cold-dir."
                )


def needed_bytes(spread: Spread, outline: Outline) -> dict[Path, int]:
    """The space that a new store takes in each cold folder."""
    whole = store_bytes(outline)
    if spread.nbytes is None:
        return {path.parent: whole for path in spread.paths}
    stripe_bytes = spread.nbytes[1:]
    needs = whole - sum(stripe_bytes), *stripe_bytes  # The store's own folder has all that the stripes have not.
    return {path.parent: nbytes for path, nbytes in zip(spread.paths, needs, strict=True)}


def own_stripes(store: Store) -> Sequence[Path]:
    """The stripes that are safe to remove with the store: those named after it. A manifest could name any folder."""
    return [path for path in store.stripes if (match := STRIPE.fullmatch(path.name)) and match[1] == store.path.name]


def remove_old_stripes(old: Store, new: Store) -> None:
    for path in set(own_stripes(old)) - set(new.stripes):
        shutil.rmtree(path, ignore_errors=True)


def _opens(place: Path) -> bool:
    try:
        return bool(read_manifest(place))
    except (ColibriError, OSError):
        return False


def _can_write(folder: Path) -> bool:
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    return os.access(f"{nearest}/", os.W_OK)
