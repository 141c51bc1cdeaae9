"""One file on the Hugging Face Hub: a range of it, or all of it, with the client's errors explained."""

import hashlib
import io
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, utils
from huggingface_hub import errors as hf_errors

from colibri_jax.errors import ColibriError, ModelError, StoreError
from colibri_jax.machine.disk import drop_cached
from colibri_jax.notation.sizes import KIB, MIB, format_size
from colibri_jax.store.files import forget, no_read_ahead
from colibri_jax.store.importing.shards import Shard
from colibri_jax.store.sources.source import Tensor

log = logging.getLogger(__name__)

FIRST_RANGE_BYTES, LARGEST_RANGE_BYTES = 64 * KIB, 4 * MIB  # Of a header, whose length is not known beforehand.
DIRTY_BYTES = 16 * MIB  # A download syncs and drops its cached pages each time it has written this much.
ATTEMPTS = 4  # Counted anew whenever an attempt brings some bytes.
RETRY_PAUSE_S = 1.0
RATE_LIMITED, SERVER_FAULTS = 429, (500, 502, 503, 504)
BUSY_RETRIES = 5  # As many as the client makes.
LONGEST_PAUSE_S = 600

Report = Callable[[int], None]
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str
    path: str  # Within the repository.
    nbytes: int
    sha256: str | None

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def cached(self) -> Path:
        """Where the Hub's cache has it, or would."""
        return snapshots(self.repo) / self.revision / self.path

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        headers = utils.build_hf_headers() | {"Accept-Encoding": "identity"}
        if (start, end) != (0, self.nbytes):
            headers["Range"] = f"bytes={start}-{end - 1}"
        url, timeout = hf.hf_hub_url(self.repo, self.path, revision=self.revision), constants.HF_HUB_DOWNLOAD_TIMEOUT
        # The client waits for a busy Hub. A broken connection is left to the caller, which knows where to resume.
        request = utils.http_stream_backoff(
            "GET", url, headers=headers, timeout=timeout, base_wait_time=RETRY_PAUSE_S, retry_on_exceptions=()
        )
        with explained(self.repo), request as response:
            utils.hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # A mirror may ignore the range.
            for chunk in response.iter_bytes():
                yield chunk[max(start - position, 0) : end - position]
                position += len(chunk)
                if position > end:
                    return
            if position < end:
                raise ConnectionError(f"{self.path} ended at byte {position} of {self.nbytes}")

    def read(self, start: int, nbytes: int) -> bytes:
        end = min(start + nbytes, self.nbytes)
        return b"".join(self.chunks(start, end)) if end > start else b""

    def open(self) -> io.BufferedReader:
        """To read from the start. Little more is fetched than is read."""
        return io.BufferedReader(_Ranges(self))


class _Ranges(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self._file, self._position, self._unread = file, 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            nbytes = min(max(self._position, FIRST_RANGE_BYTES), LARGEST_RANGE_BYTES)
            self._unread = memoryview(self._file.read(self._position, nbytes))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        self._position += count
        return count


def snapshots(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")


def list_files(repo: str, revision: str, *, recursive: bool = False) -> dict[str, HubFile]:
    with explained(repo, revision):
        entries = list(hf.HfApi().list_repo_tree(repo, revision=revision, recursive=recursive))
    return {
        entry.path: HubFile(repo, revision, entry.path, entry.size, entry.lfs.sha256 if entry.lfs else None)
        for entry in entries
        if isinstance(entry, hf.RepoFile) and not entry.path.startswith("/") and ".." not in entry.path.split("/")
    }


def commit_of(file: HubFile) -> str:
    """The one that its revision, which may be a branch or a tag, stands for now."""
    with explained(file.repo, file.revision):
        url = hf.hf_hub_url(file.repo, file.path, revision=file.revision)
        commit = hf.get_hf_file_metadata(url, retry_on_errors=True).commit_hash or ""
    if not commit.isalnum():
        raise ModelError(f"Hugging Face named no revision of {file.repo}. Check HF_ENDPOINT, or pass a local path.")
    return commit


def to_cache(repo: str, file: str, revision: str | None, report: Report = lambda count: None) -> Path:
    class Bar(utils.tqdm):
        """Reports instead of drawing."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})
            self.done_bytes = kwargs.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.done_bytes += int(n or 0)
            report(self.done_bytes)

    # The client's other transport, Xet, sizes its buffers by itself, so no budget could allow for them.
    was_disabled, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        with explained(repo, revision):
            request = partial(hf.hf_hub_download, repo, file, revision=revision, tqdm_class=Bar)
            return Path(str(patiently(request, SERVER_FAULTS)))  # The client waits out a rate limit here.
    finally:
        constants.HF_HUB_DISABLE_XET = was_disabled


def patiently(request: Callable[[], Answer], statuses: Collection[int] = (RATE_LIMITED, *SERVER_FAULTS)) -> Answer:
    """Repeat a call that the client does not repeat itself while the Hub is busy."""
    for retry in range(BUSY_RETRIES):
        try:
            return request()
        except hf_errors.HfHubHTTPError as error:
            if (status := error.response.status_code) not in statuses:
                raise
            pause_s = min(_asked_pause_s(error) or RETRY_PAUSE_S * 2**retry, LONGEST_PAUSE_S)
        log.warning("Hugging Face is busy (HTTP %d). Trying again in %g s.", status, pause_s)
        time.sleep(pause_s)
    return request()


def _asked_pause_s(error: hf_errors.HfHubHTTPError) -> int | None:
    headers = error.response.headers
    if (limit := utils.parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else None


def _is_busy(error: BaseException | None) -> bool:
    return isinstance(error, hf_errors.HfHubHTTPError) and error.response.status_code in (RATE_LIMITED, *SERVER_FAULTS)


def as_shard(file: HubFile, path: Path, tensors: Iterable[Tensor], read: Callable[[Path], Iterable[Tensor]]) -> Shard:
    """`tensors` come from the header on the Hub. `read` must find the same ones in the downloaded file."""
    offsets = {tensor.name: tensor.offset for tensor in tensors}

    def fetch(report: Report) -> None:
        if not path.is_file():
            path.unlink(missing_ok=True)
            if file.cached.is_file():
                path.symlink_to(file.cached.resolve())
            else:
                _download(file, path, report)
        try:
            if {tensor.name: tensor.offset for tensor in read(path)} != offsets:
                raise ModelError(f"{file.path} of {file.repo} does not match the header that was read. Run again.")
        except ModelError:
            path.unlink()
            raise

    return Shard(path, file.nbytes, file.cached.is_file(), fetch)


def _download(file: HubFile, path: Path, report: Report) -> None:
    """A download that resumes. The client's own starts anew after a kill, and refuses a file of more than 50 GB."""
    part_file, failures = path.with_name(f"{path.name}.part"), 0
    part_file.touch()
    while (before := part_file.stat().st_size) < file.nbytes:
        try:
            _append(file, part_file, before, report)
        except ModelError as error:
            failures = 1 if part_file.stat().st_size > before else failures + 1
            if isinstance(error.__cause__, hf_errors.RepositoryNotFoundError):  # Gated, too.
                raise
            if _is_busy(error.__cause__):  # The client has used up its retries.
                raise
            stopped = f"{file.path} of {file.repo} stopped at {format_size(part_file.stat().st_size)}"
            reason = brief(error.__cause__ or error)
            if failures == ATTEMPTS:
                raise ModelError(
                    f"The download of {stopped} ({reason}). Check the connection and run again, which resumes."
                ) from error
            log.warning("The download of %s (%s); going on from there.", stopped, reason)
            time.sleep(RETRY_PAUSE_S * failures)
    forget(part_file, sync=True)
    if part_file.stat().st_size != file.nbytes or (file.sha256 and _sha256(part_file) != file.sha256):
        part_file.unlink()
        raise ModelError(f"{file.path} of {file.repo} arrived damaged, and was deleted. Run again, which resumes.")
    part_file.replace(path)


def _append(file: HubFile, part_file: Path, start: int, report: Report) -> None:
    synced = start
    with part_file.open("ab") as output:
        for chunk in file.chunks(start, file.nbytes):
            output.write(chunk)
            if (done := output.tell()) - synced >= DIRTY_BYTES:
                output.flush()
                forget(part_file, sync=True)
                synced = done
            report(done)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        no_read_ahead(file.fileno())
        while data := os.read(file.fileno(), LARGEST_RANGE_BYTES):
            digest.update(data)
            drop_cached(file.fileno())
    return digest.hexdigest()


@contextmanager
def explained(repo: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except ColibriError:
        raise
    except hf_errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN or run "
            "`hf auth login`."
        ) from error
    except hf_errors.RevisionNotFoundError as error:
        raise ModelError(
            f"{repo} has no such revision{f' as {revision}' if revision else ''}. Name a branch, a tag or a commit, "
            "and write a slash in it as %2F."
        ) from error
    except (hf_errors.RepositoryNotFoundError, hf_errors.HFValidationError) as error:
        raise ModelError(
            f"{repo} is neither a file or folder here nor a model on Hugging Face. Check the spelling; for a private "
            "model, set HF_TOKEN."
        ) from error
    except Exception as error:  # Which HTTP library's errors these are depends on the client's release.
        if _is_busy(error) or _is_busy(error.__cause__):
            raise ModelError(
                f"Hugging Face stayed too busy to supply {repo} ({brief(error.__cause__ or error)}). Run again later; "
                "what was fetched is kept. With HF_TOKEN set, its rate limits are higher."
            ) from error
        if isinstance(error, hf_errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            raise lacking(repo, "config.json or a shard") from error
        if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
            raise StoreError(
                f"Cannot write to the Hugging Face cache {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free space, or set HF_HOME to a folder that you can write to."
            ) from error
        raise ModelError(
            f"{repo} is not on this machine, and Hugging Face did not supply it ({brief(error.__cause__ or error)}). "
            "Check the name, the connection and that HF_HUB_OFFLINE is not set, or pass a local path."
        ) from error


def lacking(repo: str, what: str) -> ModelError:
    return ModelError(f"{repo} on Hugging Face lacks {what}. If it holds GGUF files, name one, as in {repo}:Q4_K_M.")


def brief(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:160]
