"""Read a block whole and verified, from another copy if its own fails: a mirror, or the server that it came from."""

import logging

from colibri_jax.errors import FetchError, StoreError
from colibri_jax.store.extents import Bytes
from colibri_jax.store.readers.registry import Reader
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)

ROUNDS = 2  # Over all mirrors, since a fault may pass.


def read_block(store: Store, reader: Reader, index: int, slot: Bytes) -> None:
    disk = store.arrays.disks[index]
    if error := _try(store, reader, index, slot):
        fall_over(store, reader, index, slot, disk, error)


def fall_over(store: Store, reader: Reader, index: int, slot: Bytes, failed: int, error: Exception) -> None:
    """Fill the slot although reading from the disk `failed` gave `error`, or raise."""
    if isinstance(error, FetchError) or not isinstance(error, OSError | StoreError):
        raise error
    if store.mirrors:
        problems = {failed: _problem(store, index, failed, error)}
        for disk in store.mirrors.in_turn(failed) * ROUNDS:
            store.arrays.disks[index] = disk
            if (again := _try(store, reader, index, slot)) is None:
                if disk == failed:
                    return log.warning("%s, but the next read was whole. Check the disk.", problems[failed])
                return store.mirrors.blame(failed, problems[failed], disk)
            problems.setdefault(disk, _problem(store, index, disk, again))
        raise StoreError(f"No mirror has a sound copy. {'. '.join(problems.values())}. To go on, {store.cure(index)}")
    if store.origin:
        log.warning("%s. Fetching it again from %s.", _problem(store, index, failed, error), store.origin.name)
        store.fetch(index)
        if (again := _try(store, reader, index, slot)) is None:
            return None
        error = again
    raise store.unreadable(index, error) if isinstance(error, OSError) else error


def _try(store: Store, reader: Reader, index: int, slot: Bytes) -> OSError | StoreError | None:
    try:
        for piece in reader.pieces(index, slot):
            piece.read()
        store.verify(index, slot[: store.outline.blocks[index].nbytes].data)
    except (OSError, StoreError) as error:
        return error
    return None


def _problem(store: Store, index: int, disk: int, error: Exception) -> str:
    block = store.outline.blocks[index]
    if isinstance(error, OSError):
        return f"Cannot read {block.label} from {error.filename}: {error.strerror}"
    return f"The checksum of {block.label} in {store.arrays.chunk(block, disk)} does not match"
