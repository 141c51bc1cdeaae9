"""A model on the Hugging Face Hub: its headers now, its weights on request."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors

from colibri_jax.errors import ColibriError, ModelError, StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.sizes import format_size
from colibri_jax.store import from_safetensors as folders
from colibri_jax.store.files import forget
from colibri_jax.store.from_safetensors import CONFIG, INDEX, SINGLE, SMALL_FILES, TOKENIZER
from colibri_jax.store.progress import Progress
from colibri_jax.store.source import Source, Tensor, by_name
from colibri_jax.store.staging import require_space

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remote:
    source: Source  # Good for planning only: its tensors may not be on this machine.
    snapshot: Path  # The folder in the Hub's cache, named after the revision.


def find(name: str) -> Remote:
    """The revision in the local cache if its weights are all there, else the newest one."""
    cached = hf.try_to_load_from_cache(name, CONFIG)
    if isinstance(cached, str) and _has_weights(snapshot := Path(cached).parent):
        return Remote(folders.folder_source(snapshot, name), snapshot)
    with _explained(name):
        snapshot = _fetch(name, CONFIG, None).parent
        family, config = folders.read_config(snapshot / CONFIG)
        sizes = _wanted_files(name, snapshot)
    try:
        tensors = by_name(tensor for shard in _shards(sizes) for tensor in _header(name, snapshot, shard))
    except Exception as error:  # Not every mirror serves ranges, and the client's errors share no base.
        encoding = folders.declared_encoding(snapshot / CONFIG)
        log.warning("Cannot read the headers of %s (%s); planning with its config's %s.", name, _brief(error), encoding)
        tensors = folders.assumed_tensors(family, config, encoding, snapshot)
    tokenizer_bytes = sizes.get(TOKENIZER, 0)
    source = Source(name, "safetensors", family, config, tensors, tokenizer_bytes, lambda: folders.read_text(snapshot))
    return Remote(source, snapshot)


def download(remote: Remote, cold_dir: Path, store_bytes: int, progress: Progress) -> Path:
    """Complete the snapshot, if there is room for it and for the store that it becomes."""
    name, snapshot = remote.source.name, remote.snapshot
    try:
        with _explained(name):
            sizes = _wanted_files(name, snapshot)
    except ModelError as error:
        if not (_has_weights(snapshot) and (snapshot / TOKENIZER).is_file()):
            raise
        reason = _brief(error.__cause__ or error)
        log.warning("Cannot ask Hugging Face about %s (%s); importing the files in %s.", name, reason, snapshot)
        return snapshot
    missing = {file: nbytes for file, nbytes in sizes.items() if not (snapshot / file).is_file()}
    if not missing:
        return snapshot
    done, total = 0, sum(missing.values())
    _require_space(snapshot, total, cold_dir, store_bytes)
    log.info("Downloading %s of %s into %s.", format_size(total), name, snapshot)

    def report(before: int, count: int) -> None:
        progress("download", min(before + count, total), total)

    for file, nbytes in missing.items():
        if file in _shards(missing)[:1]:
            remote.source.read_text()  # A tokenizer that is refused should cost no download of weights.
        with _explained(name):
            _fetch(name, file, snapshot.name, partial(report, done))
        forget(snapshot / file, sync=True)
        done += nbytes
        progress("download", done, total)
    return snapshot


def _has_weights(snapshot: Path) -> bool:
    if (snapshot / SINGLE).is_file():
        return True
    index = snapshot / INDEX
    return index.is_file() and all((snapshot / shard).is_file() for shard in folders.shard_names(index))


def _wanted_files(name: str, snapshot: Path) -> dict[str, int]:
    """The size of each file that an import reads. Repositories often hold the weights in other forms as well."""
    entries = hf.HfApi().list_repo_tree(name, revision=snapshot.name)
    listed = {entry.path: getattr(entry, "size", 0) for entry in entries}
    if SINGLE in listed:
        shards = [SINGLE]
    elif INDEX in listed:
        shards = folders.shard_names(_fetch(name, INDEX, snapshot.name))
    else:
        raise _not_safetensors(name, SINGLE)
    return {file: listed[file] for file in SMALL_FILES if file in listed} | {s: listed.get(s, 0) for s in shards}


def _shards(sizes: Mapping[str, int]) -> list[str]:
    return [file for file in sizes if file not in SMALL_FILES]


def _header(name: str, snapshot: Path, shard: str) -> list[Tensor]:
    header = hf.HfApi().parse_safetensors_file_metadata(name, shard, revision=snapshot.name)
    return [
        Tensor(tensor, folders.encoding_of(entry.dtype), tuple(entry.shape), snapshot / shard, 0)
        for tensor, entry in header.tensors.items()
    ]


def _require_space(snapshot: Path, download_bytes: int, cold_dir: Path, store_bytes: int) -> None:
    disk = describe_disk(snapshot)
    shared_bytes = store_bytes if describe_disk(cold_dir).mount_point == disk.mount_point else 0
    if disk.free_bytes < download_bytes + shared_bytes:
        store = f" and the store, on the same disk, {format_size(shared_bytes)}" if shared_bytes else ""
        raise StoreError(
            f"The Hugging Face cache {hf.constants.HF_HUB_CACHE} has {format_size(disk.free_bytes)} free; the download "
            f"needs {format_size(download_bytes)}{store}. Free space, or set HF_HOME to a folder on another disk."
        )
    require_space(cold_dir, store_bytes)


def _fetch(name: str, file: str, revision: str | None, report: Callable[[int], None] = lambda count: None) -> Path:
    class Bar(hf.utils.tqdm):
        """Reports instead of drawing."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})
            self.done_bytes = kwargs.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.done_bytes += int(n or 0)
            report(self.done_bytes)

    # The client's other transport, Xet, sizes its buffers by itself, so no budget could allow for them.
    was_disabled, hf.constants.HF_HUB_DISABLE_XET = hf.constants.HF_HUB_DISABLE_XET, True
    try:
        return Path(hf.hf_hub_download(name, file, revision=revision, tqdm_class=Bar))
    finally:
        hf.constants.HF_HUB_DISABLE_XET = was_disabled


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ColibriError:
        raise
    except hf_errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then set HF_TOKEN or run "
            "`hf auth login`."
        ) from error
    except (hf_errors.RepositoryNotFoundError, hf_errors.HFValidationError) as error:
        raise ModelError(
            f"{name} is neither a file or folder here nor a model on Hugging Face. Check the spelling; for a private "
            "model, set HF_TOKEN."
        ) from error
    except Exception as error:  # Which HTTP library's errors these are depends on the client's release.
        if isinstance(error, hf_errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            raise _not_safetensors(name, f"{CONFIG} or a shard") from error
        if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
            raise StoreError(
                f"Cannot write to the Hugging Face cache {hf.constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free space, or set HF_HOME to a folder that you can write to."
            ) from error
        raise ModelError(
            f"{name} is not on this machine, and Hugging Face did not supply it ({_brief(error.__cause__ or error)}). "
            "Check the name, the connection and that HF_HUB_OFFLINE is not set, or pass a local path."
        ) from error


def _not_safetensors(name: str, lacking: str) -> ModelError:
    return ModelError(
        f"{name} on Hugging Face lacks {lacking}. If it holds GGUF files, download one and pass its path."
    )


def _brief(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:160]
