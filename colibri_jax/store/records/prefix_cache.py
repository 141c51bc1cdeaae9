"""The prefix cache: pages of KV cache and recurrent states on disk, found by the tokens that lead to them.

checkpoints/records.md has the format.
"""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import filelock
import msgspec
import numpy as np
import xxhash

from colibri_jax.errors import RecordError
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.machine.regular_files import read_file, require_regular
from colibri_jax.notation.sizes import format_size
from colibri_jax.store.files import forget, no_read_ahead, open_private
from colibri_jax.text.tokens import shared_length

log = logging.getLogger(__name__)

VERSION = 2
HEADER_BYTES, CHECKSUM_BYTES = 4096, 16
MOST_FILES = 16_384
_CONVERSATION_STATES = 4  # At the ends of its system prompt, its last question, its prompt and its answer.
_NAME = re.compile(r"[0-9a-f]{32}\.kv(\.part)?")
_TEMPORARY = ".conversations-"


Kind = Literal["page", "page without windows", "state"]


class _Versioned(msgspec.Struct):
    version: int


class Header(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    subject: str = ""  # Stands for the model, and the settings that its keys and values depend on.
    parent: str = ""  # The key of the page before, or for a first page, the subject.
    tokens: tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)], ...] = ()
    kind: Kind = "page"  # The others came with version 2. A state is the one after the last of `tokens`.

    @classmethod
    def of(cls, kind: Kind, subject: str, parent: str, tokens: Sequence[int]) -> Self:
        """In the earliest version that has this kind."""
        return cls(1 if kind == "page" else VERSION, subject, parent, tuple(tokens), kind)

    @property
    def key(self) -> str:
        """A client chooses the tokens, so the hash must resist collisions."""
        tokens = np.array(self.tokens, "<i4").tobytes()
        person = b"state" if self.kind == "state" else b""
        return hashlib.blake2b(self.parent.encode() + tokens, digest_size=16, person=person).hexdigest()


class Found(NamedTuple):
    key: str
    shared: int  # How many of the page's tokens, from its first on, match the wanted ones.
    is_whole: bool  # Otherwise it lacks the arrays that have a window.


@dataclass
class _File:
    header: Header
    used_at: float


class PrefixCache:
    """A tree of pages, each the child of the page before it. The victim is the least recently used leaf.

    A recurrent state is a leaf beside the page that has its last token, so it outlasts that page's growing.

    A file lock gives the folder to one process. There is no lock between threads: the thread that runs the scheduler
    owns the cache, and others may only read `nbytes`.
    """

    def __init__(
        self,
        folder: Path,
        subject: str,
        page_bytes: int,
        limit_bytes: int,
        window_bytes: int = 0,
        state_bytes: int = 0,
        is_persistent: bool = True,
    ) -> None:
        """`window_bytes` is the part of `page_bytes` that a page may lack."""
        self.folder, self.is_persistent, self._subject = folder, is_persistent, subject
        self._file_bytes: dict[Kind, int] = {
            "page": HEADER_BYTES + page_bytes + CHECKSUM_BYTES,
            "page without windows": HEADER_BYTES + page_bytes - window_bytes + CHECKSUM_BYTES,
            "state": HEADER_BYTES + state_bytes + CHECKSUM_BYTES if state_bytes else 0,
        }
        self.nbytes, self._limit_bytes = 0, limit_bytes
        self._files: dict[str, _File] = {}
        self._children: dict[str, set[str]] = {}
        self._is_failing = False
        self.takes_pages = True  # Otherwise `put` does nothing.
        self._lock = claim(folder)
        try:
            self._scan_folder()
        except (OSError, RecordError) as error:
            self._lock.release()
            raise _unusable(folder, error) if isinstance(error, OSError) else error from None
        if limit_bytes < (least_bytes := self._file_bytes["page"] + self._file_bytes["state"]):
            log.warning(
                "No conversation is kept on disk: sessions_size is less than the shortest takes, %s.",
                format_size(least_bytes),
            )

    @classmethod
    def temporary(
        cls, parent: Path, subject: str, page_bytes: int, limit_bytes: int, window_bytes: int = 0, state_bytes: int = 0
    ) -> Self | None:
        """A cache in a new folder, which `close` removes. Folders that killed processes left are removed now."""
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for old in parent.glob(f"{_TEMPORARY}*/.lock"):
                with suppress(OSError, RecordError), ExitStack() as held:
                    held.callback(claim(old.parent).release)
                    shutil.rmtree(old.parent)
            folder = Path(tempfile.mkdtemp(prefix=_TEMPORARY, dir=parent))
            return cls(folder, subject, page_bytes, limit_bytes, window_bytes, state_bytes, is_persistent=False)
        except (OSError, RecordError) as error:
            log.warning("Idle conversations are not kept, for want of a folder (%s). Pass --sessions DIR.", error)
            return None

    def limit_pages(self, count: int) -> None:
        """To the room that one conversation of so many pages takes."""
        nbytes = count * self._file_bytes["page"] + _CONVERSATION_STATES * self._file_bytes["state"]
        self._limit_bytes = min(self._limit_bytes, nbytes)

    def find(self, tokens: Sequence[int]) -> list[Found]:
        """The pages that hold the longest prefix of these tokens. The last may match only in part."""
        found, parent = [], self._subject
        for start in range(0, len(tokens), PAGE_TOKENS):
            best = self._best_child(parent, tuple(tokens[start : start + PAGE_TOKENS]))
            if not best:
                break
            found.append(best)
            self._files[best.key].used_at = time.time()
            parent = best.key
            if best.shared < PAGE_TOKENS:
                break
        return found

    def find_states(self, tokens: Sequence[int], pages: Sequence[Found]) -> dict[int, str]:
        """By length, the keys of the states after a prefix of these tokens. `pages` is what `find` gave for them."""
        states, parent = {}, self._subject
        for index, page in enumerate(pages):
            start = index * PAGE_TOKENS
            shared = tuple(tokens[start : start + page.shared])
            for key in self._children[parent]:
                header = self._files[key].header
                if header.kind == "state" and header.tokens == shared[: len(header.tokens)]:
                    states[start + len(header.tokens)] = key
            parent = page.key
        return states

    def read(self, key: str) -> memoryview | None:
        """A file's arrays. None if it is damaged: it is then discarded, with those that follow it."""
        path, file_bytes = self._path(key), self._file_bytes[self._files[key].header.kind]
        try:
            data = memoryview(read_file(path, file_bytes))
            checksum = xxhash.xxh3_128(key.encode())
            body = data[:-CHECKSUM_BYTES]
            checksum.update(body)
            if len(data) == file_bytes and checksum.digest() == data[-CHECKSUM_BYTES:]:
                os.utime(path)
                self._files[key].used_at = time.time()
                return body[HEADER_BYTES:]
            cause = "its checksum does not match"
        except OSError as error:
            cause = str(error.strerror)
        log.warning("%s is damaged (%s), and is discarded. Its tokens are computed again.", path, cause)
        self._discard(key)
        return None

    def put(
        self,
        tokens: Sequence[int],
        contents: Callable[[int], Iterable[memoryview]],
        pause: Callable[[], bool] = lambda: False,
        is_whole: Callable[[int], bool] = lambda index: True,
    ) -> bool:
        """Write the pages of a sequence that are not here yet, or not whole. `contents` gives one by its index.

        False if it stopped because `pause` said so after a page.
        """
        if not self.takes_pages:
            return True
        parent, needed_bytes = self._subject, self._file_bytes["state"]  # Pages are of no use without one.
        for index, start in enumerate(range(0, len(tokens), PAGE_TOKENS)):
            kind: Kind = "page" if is_whole(index) else "page without windows"
            header = Header.of(kind, self._subject, parent, tokens[start : start + PAGE_TOKENS])
            nearest = self._best_child(parent, header.tokens)
            if nearest and nearest.shared == len(header.tokens) and (nearest.is_whole or kind != "page"):
                self._files[nearest.key].used_at = time.time()
                parent, needed_bytes = nearest.key, needed_bytes + self._size(nearest.key)
                continue
            if (needed_bytes := needed_bytes + self._file_bytes[kind]) > self._limit_bytes:
                break
            if nearest and nearest.shared == len(self._files[nearest.key].header.tokens) < len(header.tokens):
                self._discard(nearest.key)  # The same page, when it was less full.
            if not self._store(header, contents(index), spared={parent, header.key}):
                break
            parent = header.key
            if pause():
                return False
        return True

    def put_states(
        self, tokens: Sequence[int], lengths: Iterable[int], contents: Callable[[int], Iterable[memoryview]]
    ) -> None:
        """After `put`: write the states at those of the lengths that its pages reach, the latest first."""
        pages = self.find(tokens)
        parents = [self._subject, *(page.key for page in pages)]
        stored_length, spared = sum(page.shared for page in pages), set(parents[1:])
        for length in sorted((each for each in lengths if 0 < each <= stored_length), reverse=True):
            index = (length - 1) // PAGE_TOKENS
            header = Header.of("state", self._subject, parents[index], tokens[index * PAGE_TOKENS : length])
            if header.key in self._files:
                self._files[header.key].used_at = time.time()
            else:
                can_fit = sum(map(self._size, spared)) + self._file_bytes["state"] <= self._limit_bytes
                if not (self.takes_pages and can_fit and self._store(header, contents(length), spared)):
                    break
            spared.add(header.key)

    def clear(self) -> None:
        for key in list(self._files):
            self._discard(key)

    def close(self) -> None:
        if not self.is_persistent:
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.release()

    def _scan_folder(self) -> None:
        """Index the pages in the folder. Delete those that are stale or damaged, lack a parent, or do not fit."""
        stale = damaged = 0
        for path in [path for path in self.folder.iterdir() if _NAME.fullmatch(path.name)]:
            header = _read_header(path)
            if header and header.version > VERSION:
                raise RecordError(f"{path} is a session of version {header.version}. Upgrade colibri_jax to use it.")
            if header and header.subject == self._subject and path == self._path(header.key):
                self._add(header, path.stat().st_mtime)
                continue
            if path.suffix == ".kv":  # A .part file is an interrupted write, and deserves no warning.
                if header is not None and header.subject != self._subject:
                    stale += 1
                else:
                    damaged += 1
            path.unlink()
        for count, fault in (stale, "stale, from another model or other settings"), (damaged, "damaged"):
            if count:
                log.warning("Session files in %s are %s. %d are discarded.", self.folder, fault, count)
        for key, page in list(self._files.items()):
            if page.header.parent != self._subject and page.header.parent not in self._files:
                self._discard(key)
        self._make_room(0, 0, spared=())

    def _best_child(self, parent: str, tokens: tuple[int, ...]) -> Found | None:
        """The child of `parent` that has the longest prefix in common with `tokens`."""
        children = self._children.get(parent, ())
        exact_key = Header(VERSION, parent=parent, tokens=tokens).key
        if exact_key in children:
            return Found(exact_key, len(tokens), self._files[exact_key].header.kind == "page")
        headers = {key: self._files[key].header for key in children}
        pages = [
            Found(key, shared_length(header.tokens, tokens), header.kind == "page")
            for key, header in headers.items()
            if header.kind != "state"
        ]
        best = max(pages, key=lambda page: (page.shared, page.is_whole), default=None)
        return best if best and best.shared else None

    def _store(self, header: Header, parts: Iterable[memoryview], spared: Container[str]) -> bool:
        if not (self._make_room(1, self._file_bytes[header.kind], spared) and self._write(header, parts)):
            return False
        self._add(header, time.time())
        return True

    def _make_room(self, files: int, nbytes: int, spared: Container[str]) -> bool:
        """Evict leaves that are not `spared` until so much more fits. False if that cannot be done."""
        while len(self._files) + files > MOST_FILES or self.nbytes + nbytes > self._limit_bytes:
            leaves = (key for key in self._files if key not in self._children and key not in spared)
            victim = min(leaves, key=lambda key: self._files[key].used_at, default=None)
            if victim is None:
                return False
            self._discard(victim)
        return True

    def _write(self, header: Header, parts: Iterable[memoryview]) -> bool:
        path, checksum = self._path(header.key), xxhash.xxh3_128(header.key.encode())
        part_file = path.with_suffix(".kv.part")
        try:
            with open_private(part_file) as file:
                for part in chain([memoryview(msgspec.json.encode(header).ljust(HEADER_BYTES))], parts):
                    checksum.update(part)
                    file.write(part)
                file.write(checksum.digest())
            forget(part_file, sync=True)
            part_file.replace(path)
        except OSError as error:
            if not self._is_failing:
                log.warning(
                    "Cannot write in %s: %s. Until that ends, no more is kept there.", self.folder, error.strerror
                )
            with suppress(OSError):
                part_file.unlink()
            self._is_failing = True
            return False
        self._is_failing = False
        return True

    def _add(self, header: Header, used_at: float) -> None:
        replaced_bytes = self._size(header.key) if header.key in self._files else 0
        self._files[header.key] = _File(header, used_at)
        self.nbytes += self._size(header.key) - replaced_bytes
        self._children.setdefault(header.parent, set()).add(header.key)

    def _discard(self, first: str) -> None:
        """Remove a page and all its descendants."""
        pending = [first] if first in self._files else []
        while pending:
            key = pending.pop()
            pending.extend(self._children.get(key, ()))
            self.nbytes -= self._size(key)
            parent = self._files.pop(key).header.parent
            siblings = self._children[parent]
            siblings.remove(key)
            if not siblings:
                del self._children[parent]
            with suppress(OSError):
                self._path(key).unlink()

    def _size(self, key: str) -> int:
        return self._file_bytes[self._files[key].header.kind]

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.kv"


def claim(folder: Path, name: str = ".lock") -> filelock.BaseFileLock:
    """Make a folder that is private to the user, and lock it until `release`."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return filelock.FileLock(folder / name, mode=0o600, thread_local=False).acquire(timeout=0).lock
    except filelock.Timeout:
        raise RecordError(f"Another process is using the sessions in {folder}. End it, or choose others.") from None
    except OSError as error:
        raise _unusable(folder, error) from error


def _unusable(folder: Path, error: OSError) -> RecordError:
    return RecordError(f"Cannot keep sessions in {folder}: {error.strerror}. Choose another folder.")


def _read_header(path: Path) -> Header | None:
    try:
        require_regular(path)
        with path.open("rb", buffering=0) as file:
            no_read_ahead(file.fileno())
            data = file.read(HEADER_BYTES)
        version = msgspec.json.decode(data, type=_Versioned).version  # A later one may have other kinds.
        return Header(version) if version > VERSION else msgspec.json.decode(data, type=Header)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
