"""A model on the Hugging Face Hub: its headers now, its weights on request."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub import errors as hf_errors

from colibri_jax.errors import ModelError, StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.models.drafting.predictors import is_predictor
from colibri_jax.notation.sizes import format_size
from colibri_jax.store.download.gguf_tags import mtp_files, pick_gguf
from colibri_jax.store.download.hub_files import (
    HubFile,
    as_shard,
    brief,
    commit_of,
    lacking,
    list_files,
    patiently,
    snapshots,
    to_cache,
)
from colibri_jax.store.download.hub_names import HubName, parse_hub_name
from colibri_jax.store.download.hub_refs import cached_snapshots, note_revision
from colibri_jax.store.download.hub_snapshot import Snapshot
from colibri_jax.store.files import forget
from colibri_jax.store.importing.shards import Shard
from colibri_jax.store.importing.staging import require_space
from colibri_jax.store.progress import Progress
from colibri_jax.store.sources import from_safetensors as folders
from colibri_jax.store.sources.folder_layouts import (
    CONFIG,
    EMBEDDING_DECODERS,
    LAYA_CONFIG,
    MARKERS,
    SINGLE,
    read_layout,
)
from colibri_jax.store.sources.from_gguf import gguf_source
from colibri_jax.store.sources.from_safetensors import CONFIG_EXTRAS, INDEX, TOKENIZER, TOKENIZERS, WORD_PIECES
from colibri_jax.store.sources.gguf_header import TENSOR_BYTES, GgufFile, parse_gguf, read_gguf
from colibri_jax.store.sources.language_models import read_like
from colibri_jax.store.sources.pipelines import PIPELINE_INDEX
from colibri_jax.store.sources.predictors import NoPredictorError, predictor_source
from colibri_jax.store.sources.source import Allowance, Source, Tensor, by_name, stamp

log = logging.getLogger(__name__)

HEADER_THREADS = 4  # A large model has hundreds of shards.


class IsPipelineError(ModelError):
    """The repository is a folder of diffusers, which `locating/assembled.py` reads."""


@dataclass(frozen=True)
class Remote:
    name: HubName
    source: Source  # Its tensors can be read only while their `shards` are fetched.
    snapshot: Path  # The folder in the Hub's cache, named after the revision.
    weights: Sequence[HubFile]
    shards: Sequence[Shard] = ()  # Empty if the cache has them all, or if the server gives no headers by range.
    is_current: bool = False  # Whether the Hub has just said that the name's revision is this snapshot.

    @property
    def download_bytes(self) -> int:
        return sum(file.nbytes for file in self.weights if not file.cached.is_file())

    @property
    def stamps(self) -> dict[str, str]:
        """What stands for the files when they are not kept."""
        return {file.path: f"{file.nbytes} {file.revision}" for file in self.weights}


def find(location: str, folder: Path) -> Remote:
    """`location` is any spelling of a name on the Hub. Shards would pass through `folder`."""
    if not (name := parse_hub_name(location)):
        raise ModelError(f"{location!r:.200} is no name of a model on Hugging Face, such as owner/model.")
    return _find_gguf(name, folder) if name.tag or name.path else _find_safetensors(name, folder)


def find_cached(name: HubName, folder: Path) -> Remote | None:
    """The model if the local cache has all of it. The Hub is not asked."""
    if name.tag or name.path:
        parts = _cached_gguf(name)
        return _gguf_remote(name, parts, folder) if parts else None
    snapshot = _cached_snapshot(name)
    return _cached_remote(name, snapshot) if snapshot and _has_weights(snapshot) else None


def find_predictor(name: HubName, folder: Path) -> Remote:
    """The MTP layer in the model's own files, or else in the repository's GGUF that goes with them."""
    remote = find(str(name), folder)
    try:
        return replace(remote, source=predictor_source(remote.source))
    except NoPredictorError:
        if remote.source.kind != "gguf":
            raise
        if not (beside := mtp_files(remote.weights[0].path, list_files(name.repo, name.revision, recursive=True))):
            raise
    remote = _find_gguf(HubName(name.repo, name.revision, beside[0]), folder)
    return replace(remote, source=predictor_source(remote.source))


def download(remote: Remote, cold_dir: Path, store_bytes: int, progress: Progress) -> tuple[Source, dict[str, str]]:
    """Complete the snapshot, if there is room for it and for the store that it becomes. Gives its files' stamps too."""
    name, snapshot = remote.source.name, remote.snapshot
    if total := remote.download_bytes:
        _require_space(snapshot, total, cold_dir, store_bytes)
        log.info("Downloading %s of %s into %s.", format_size(total), name, snapshot)
    download_text(remote)
    if total:
        remote.source.read_text()  # A tokenizer that is refused should cost no download of weights.

    def report(before: int, count: int) -> None:
        progress("download", min(before + count, total), total)

    if remote.is_current:
        note_revision(remote.name, snapshot.name)
    done = 0
    for file in remote.weights:
        if file.cached.is_file():
            continue
        forget(to_cache(file.repo, file.path, file.revision, partial(report, done)), sync=True)
        done += file.nbytes
        progress("download", done, total)
    if remote.source.kind == "gguf":
        parts = [file.cached for file in remote.weights]
        source, stamps = replace(gguf_source(parts), name=name), stamp(parts)
    else:
        source, stamps = folders.folder_source(snapshot, name), folders.folder_stamps(snapshot)
    if is_predictor(remote.source.family):
        return predictor_source(source), stamps
    if remote.source.as_decoder:
        source = read_like(source, remote.source.config)
    if source.family.model_type != remote.source.family.model_type:
        raise ModelError(
            f"{name} was planned as a {remote.source.family.model_type} model from the files in {snapshot}. The "
            f"rest of its files, which are there now, make it a {source.family.model_type} model. Run again."
        )
    return source, stamps


def download_text(remote: Remote) -> None:
    """The small files beside safetensors. They always go to the cache."""
    repo, snapshot = remote.name.repo, remote.snapshot
    if remote.source.kind == "gguf":
        return
    try:
        files = Snapshot(repo, snapshot)
    except ModelError as error:
        text_folder = snapshot / read_layout(snapshot).text_folder
        if not (_has_weights(snapshot) and any((text_folder / file).is_file() for file in (*TOKENIZERS, WORD_PIECES))):
            raise
        reason = brief(error.__cause__ or error)
        log.warning("Cannot ask Hugging Face about %s (%s); importing the files in %s.", repo, reason, snapshot)
        return
    files.fetch(*folders.small_files(read_layout(snapshot, files.fetch), files.has))


def _find_safetensors(name: HubName, folder: Path) -> Remote:
    """The revision in the local cache if its backbone's weights are all there, else the newest one."""
    if isinstance(hf.try_to_load_from_cache(name.repo, PIPELINE_INDEX, revision=name.revision), str):
        raise IsPipelineError(f"{name} is an image model.")
    snapshot = _cached_snapshot(name)
    if snapshot and not _may_lack_side_files(snapshot):
        return _cached_remote(name, snapshot)
    try:
        files = Snapshot(name.repo, snapshot or _newest_snapshot(name))
    except ModelError:
        if not snapshot:
            raise
        return _cached_remote(name, snapshot)  # An import says that the Hub could not be asked.
    layout = read_layout(files.folder, files.fetch)
    files.fetch(*CONFIG_EXTRAS)
    if layout.is_encoder:  # Its kind of tokenizer may decide most of its memory.
        files.fetch(layout.text_folder + TOKENIZER)
    if snapshot and _has_weights(snapshot):
        return _cached_remote(name, snapshot)
    return _from_headers(name, files, folder)


def _from_headers(name: HubName, files: Snapshot, folder: Path) -> Remote:
    snapshot, layout = files.folder, read_layout(files.folder)
    family, config = folders.read_config(snapshot)
    small_files = folders.small_files(layout, files.has)
    if config.needs_tokenizer:
        files.fetch(*small_files)
        config = folders.completed(config, snapshot)
    prefixes = dict.fromkeys(_backbone_files(files), "") | layout.further_weights(files.has, name)
    weights, shards = [files[file] for file in prefixes], []
    paths = [folder / snapshot.name / file.replace("/", "--") for file in prefixes]
    try:
        headers = _headers(weights, paths)
        tensors = by_name(chain.from_iterable(map(folders.prefixed, headers, prefixes.values())))
        shards = [
            as_shard(file, path, header, folders.read_safetensors)
            for file, path, header in zip(weights, paths, headers, strict=True)
        ]
    except Exception as error:  # Not every mirror serves ranges, and the client's errors share no base.
        encoding = folders.declared_encoding(snapshot)
        log.warning("Cannot read the headers of %s (%s); planning with its config's %s.", name, brief(error), encoding)
        tensors = folders.assumed_tensors(family, config, encoding, snapshot)
    else:
        tensors = folders.join_quantized(tensors, snapshot)
    tokenizer_bytes = folders.tokenizer_bytes({file: files[file].nbytes for file in small_files}, layout, config)
    read_text, is_unigram = partial(folders.read_text, snapshot), folders.has_unigram_tokenizer(snapshot, layout)
    source = Source(str(name), "safetensors", family, config, tensors, tokenizer_bytes, read_text, is_unigram)
    return Remote(name, folders.with_decoder(source, snapshot), snapshot, weights, shards)


def _newest_snapshot(name: HubName) -> Path:
    try:
        return to_cache(name.repo, CONFIG, name.revision).parent
    except ModelError as error:
        is_absent = isinstance(error.__cause__, hf_errors.RemoteEntryNotFoundError)
        listed = list_files(name.repo, name.revision) if is_absent else {}
        if PIPELINE_INDEX in listed:
            raise IsPipelineError(f"{name} is an image model.") from None
        if LAYA_CONFIG not in listed:
            raise
    return to_cache(name.repo, LAYA_CONFIG, name.revision).parent


def _cached_snapshot(name: HubName) -> Path | None:
    """If it has the backbone's weights."""
    for marker in MARKERS:
        cached = hf.try_to_load_from_cache(name.repo, marker, revision=name.revision)
        if isinstance(cached, str) and _has_backbone(Path(cached).parent):
            return Path(cached).parent
    return None


def _cached_remote(name: HubName, snapshot: Path) -> Remote:
    return Remote(name, folders.folder_source(snapshot, str(name)), snapshot, ())


def _may_lack_side_files(snapshot: Path) -> bool:
    """transformers caches an encoder without them. It saves a decoder that has no head without the prefix `model.`."""
    try:
        layout = read_layout(snapshot)
    except ModelError:
        return True
    if layout.is_encoder or layout.family not in EMBEDDING_DECODERS:
        return layout.is_encoder
    tensors = folders.read_safetensors(folders.find_shards(snapshot)[0])
    return not any(tensor.name.startswith(("model.", "lm_head.")) for tensor in tensors)


def _has_weights(snapshot: Path) -> bool:
    return _has_backbone(snapshot) and all((snapshot / file).is_file() for file in read_layout(snapshot).needed_weights)


def _has_backbone(snapshot: Path) -> bool:
    if (snapshot / SINGLE).is_file():
        return True
    index = snapshot / INDEX
    return index.is_file() and all((snapshot / shard).is_file() for shard in folders.shard_names(index))


def _backbone_files(files: Snapshot) -> list[str]:
    """Repositories often hold the weights in other forms as well."""
    shards = [SINGLE]
    if files.has(INDEX) and not files.has(SINGLE):
        files.fetch(INDEX)
        shards = folders.shard_names(files.folder / INDEX)
    if missing := [shard for shard in shards if not files.has(shard)]:
        raise lacking(files.repo, missing[0])
    return shards


def _headers(files: Sequence[HubFile], paths: Sequence[Path]) -> list[list[Tensor]]:
    allowance, headers = Allowance(), []
    with ThreadPoolExecutor(HEADER_THREADS) as pool:
        for path, header in zip(paths, pool.map(_header, files, paths), strict=True):
            allowance.charge(sum(TENSOR_BYTES + len(tensor.name) + len(tensor.encoding) for tensor in header), path)
            headers.append(header)
    return headers


def _header(file: HubFile, path: Path) -> list[Tensor]:
    request = partial(hf.HfApi().parse_safetensors_file_metadata, file.repo, file.path, revision=file.revision)
    entries = patiently(request).tensors
    # The format has the last tensor end with the file.
    start = file.nbytes - max((entry.data_offsets[1] for entry in entries.values()), default=0)
    return [
        Tensor(tensor, folders.encoding_of(entry.dtype), tuple(entry.shape), path, start + entry.data_offsets[0])
        for tensor, entry in entries.items()
    ]


def _find_gguf(name: HubName, folder: Path) -> Remote:
    """The revision as the Hub has it, or without the Hub, as the local cache has it whole."""
    repo = name.repo
    try:
        listed = list_files(repo, name.revision, recursive=True)
    except ModelError as error:
        if not (cached := _cached_gguf(name)):
            raise
        reason = brief(error.__cause__ or error)
        log.warning("Cannot ask Hugging Face about %s (%s); using %s.", repo, reason, cached[0].cached)
        return _gguf_remote(name, cached, folder)
    parts = pick_gguf(name, listed)
    commit = commit_of(listed[parts[0]])
    remote = _gguf_remote(name, [replace(listed[part], revision=commit) for part in parts], folder)
    return replace(remote, is_current=True)


def _cached_gguf(name: HubName) -> list[HubFile] | None:
    for snapshot in cached_snapshots(name):
        with suppress(ModelError):
            files = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf") if path.is_file()}
            parts = pick_gguf(name, files)
            return [HubFile(name.repo, snapshot.name, part, (snapshot / part).stat().st_size, None) for part in parts]
    return None


def _gguf_remote(name: HubName, parts: Sequence[HubFile], folder: Path) -> Remote:
    snapshot = snapshots(name.repo) / parts[0].revision
    if all(part.cached.is_file() for part in parts):
        return Remote(name, replace(gguf_source([part.cached for part in parts]), name=str(name)), snapshot, parts)
    files = {folder / snapshot.name / part.name: part for part in parts}
    listed: dict[Path, Sequence[Tensor]] = {}  # All tensors of each file, of which a source may keep some.

    def read_header(path: Path) -> GgufFile:
        with files[path].open() as stream:
            header = parse_gguf(stream, path, files[path].nbytes, f"{files[path].path} of {files[path].repo}")
        listed[path] = header.tensors
        return header

    def read_tensor(tensor: Tensor) -> bytes:
        return files[tensor.path].read(tensor.offset, tensor.rows * tensor.row_bytes)

    source = replace(gguf_source(list(files), read_header, read_tensor, str(name)), name=str(name))
    shards = [as_shard(part, path, listed[path], lambda file: read_gguf(file).tensors) for path, part in files.items()]
    return Remote(name, source, snapshot, parts, shards)


def _require_space(snapshot: Path, download_bytes: int, cold_dir: Path, store_bytes: int) -> None:
    disk = describe_disk(snapshot)
    shared_bytes = store_bytes if describe_disk(cold_dir).mount_point == disk.mount_point else 0
    if disk.free_bytes < download_bytes + shared_bytes:
        store = f" and the store, on the same disk, {format_size(shared_bytes)}" if shared_bytes else ""
        raise StoreError(
            f"The Hugging Face cache {constants.HF_HUB_CACHE} has {format_size(disk.free_bytes)} free; the download "
            f"needs {format_size(download_bytes)}{store}. Free space, set HF_HOME to a folder on another disk, or "
            "pass --keep-download 0 to import shard by shard."
        )
    require_space(cold_dir, store_bytes)
