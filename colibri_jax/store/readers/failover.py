"""What happens when a block's read fails or its checksum does not match. No other module decides that.

| the store has | after an error or a bad checksum |
| --- | --- |
| mirrors | each mirror is read in turn, `MIRROR_ROUNDS` times over |
| a server | the block is fetched again, once |
| one copy | a piece gets `ATTEMPTS` attempts, and a block with a bad checksum is read once more |

`read_block` has the first two rows only: it reports a fault of the one copy at once.
"""

import logging
import time
from collections.abc import Callable

from colibri_jax.errors import FetchError, StoreError
from colibri_jax.store.extents import Bytes
from colibri_jax.store.readers.registry import Reader
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)

ATTEMPTS = 3
RETRY_PAUSE_S = 0.02
MIRROR_ROUNDS = 2  # More than one, since a fault may pass.


def read_block(store: Store, reader: Reader, index: int, slot: Bytes) -> None:
    """Fill the slot with a verified block on the calling thread, or raise."""
    disk = store.arrays.disks[index]
    if error := _read_once(store, reader, index, slot):
        _read_another_copy(store, reader, index, slot, disk, error)


class Recovery:
    """For a caller that schedules the pieces itself: it runs each through `attempt`, then the block through `finish`.

    Any number of threads may call it. Every read is verified, since a disk can damage a block at any time.
    """

    def __init__(self, store: Store, reader: Reader) -> None:
        self._store, self._reader = store, reader
        self._has_copies = bool(store.mirrors or store.origin)

    def attempt(self, index: int, action: Callable[[], None], failure: OSError | None = None) -> Exception | None:
        """Run one step of a block's read, again if that may help. Returns its error, which `finish` takes.

        `failure` is that of a first attempt, if the caller has made one.
        """
        for attempt in range(2 if failure else 1, ATTEMPTS + 1):
            if failure:
                if self._has_copies:  # Another copy is a better bet than another attempt.
                    return failure
                time.sleep(RETRY_PAUSE_S * (attempt - 1))
            try:
                action()
            except OSError as error:
                failure = error
            except Exception as error:
                return error
            else:
                if failure:
                    log.warning("Reading %s took %d attempts: %s", self._label(index), attempt, failure)
                return None
        assert failure
        return StoreError(
            f"Cannot read {self._label(index)} from {failure.filename}: {failure.strerror} ({ATTEMPTS} attempts). "
            f"Check the disk; if the file is damaged or gone, {self._store.cure(index)}"
        )

    def finish(self, index: int, slot: Bytes, disk: int, error: Exception | None) -> bool:
        """Leave a verified block in the slot, or raise. Returns whether that took reading another copy.

        The pieces were read from `disk`, and `error` is that of one that failed.
        """
        if error is None:
            error = self._verify(index, slot)
        if error is None:
            return False
        if not self._has_copies:
            raise error
        _read_another_copy(self._store, self._reader, index, slot, disk, error)
        return True

    def _verify(self, index: int, slot: Bytes) -> Exception | None:
        """A bad checksum may come from the transfer and not from the disk, so the only copy is read once more."""

        def verify() -> None:
            self._store.verify(index, slot.data)

        def read_again() -> None:
            for piece in self._reader.pieces(index, slot):
                piece.read()
            verify()
            log.warning("%s was damaged in one read and whole in the next. Check the disk.", self._label(index))

        error = self.attempt(index, verify)
        if error is None or self._has_copies:
            return error
        return self.attempt(index, read_again)

    def _label(self, index: int) -> str:
        return self._store.outline.stored_blocks[index].label


def _read_another_copy(
    store: Store, reader: Reader, index: int, slot: Bytes, failed_disk: int, error: Exception
) -> None:
    """Fill the slot although reading from `failed_disk` gave `error`, or raise."""
    if isinstance(error, FetchError) or not isinstance(error, OSError | StoreError):
        raise error
    problem = _problem(store, index, failed_disk, error)
    if store.mirrors:
        problems = {failed_disk: problem}
        for disk in store.mirrors.in_turn(failed_disk) * MIRROR_ROUNDS:
            store.arrays.disks[index] = disk
            if new_error := _read_once(store, reader, index, slot):
                problems.setdefault(disk, _problem(store, index, disk, new_error))
                continue
            if disk == failed_disk:
                log.warning("%s, but the next read was whole. Check the disk.", problem)
            else:
                store.mirrors.blame(failed_disk, problem, disk)
            return
        raise StoreError(f"No mirror has a sound copy. {'. '.join(problems.values())}. To go on, {store.cure(index)}")
    if store.origin:
        log.warning("%s. Fetching it again from %s.", problem, store.origin.name)
        store.fetch(index)
        new_error = _read_once(store, reader, index, slot)
        if new_error is None:
            return
        error = new_error
    raise store.unreadable(index, error) if isinstance(error, OSError) else error


def _read_once(store: Store, reader: Reader, index: int, slot: Bytes) -> OSError | StoreError | None:
    try:
        for piece in reader.pieces(index, slot):
            piece.read()
        store.verify(index, slot[: store.outline.stored_blocks[index].nbytes].data)
    except (OSError, StoreError) as error:
        return error
    return None


def _problem(store: Store, index: int, disk: int, error: Exception) -> str:
    block = store.outline.stored_blocks[index]
    if isinstance(error, OSError):
        return f"Cannot read {block.label} from {error.filename}: {error.strerror}"
    return f"The checksum of {block.label} in {store.arrays.chunk(block, disk)} does not match"
