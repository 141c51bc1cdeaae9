"""The file that describes a store. checkpoints/README.md documents it."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from colibri_jax.errors import ModelError, StoreError
from colibri_jax.formats.packing import Packing
from colibri_jax.machine.regular_files import read_file
from colibri_jax.models.config import config_json, read_config
from colibri_jax.models.drafting.predictors import PREDICTOR_FAMILIES
from colibri_jax.models.registry import find_family
from colibri_jax.models.stacks.registry import stack_named
from colibri_jax.notation.json_text import parse_json
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.blocks import ALIGNMENT, Block, Part
from colibri_jax.store.disks.spread import Stripes
from colibri_jax.store.files import checksum, write_file
from colibri_jax.store.in_place import Places, slot_bytes
from colibri_jax.store.outline import Outline
from colibri_jax.store.tables import Table

VERSION = 1
IN_PLACE_VERSION = 2  # Only a store with blocks in place has it, so that older releases open all others.
STRIPED_VERSION = 3  # Likewise.
TABLES_VERSION = 4  # Likewise. It may have either of those too.
MANIFEST, TOKENIZER, TRUNK = "manifest.json", "tokenizer.json", "trunk"

# Enough for a model with the most experts.
MOST_MANIFEST_BYTES, MANIFEST_MEMORY_BYTES = 64 * MIB, 384 * MIB

# The first line holds the checksum of all that follows it, in every version.
_FIRST_LINE = '{{"colibri_jax_store": "{}",\n'
_NAME = re.compile(r"\w[\w.]*", re.ASCII)

_Layout = tuple[int, tuple[Part, ...], bool]  # The last fields of a `Block`.


@dataclass(frozen=True)
class Identity:
    """What a store was made from."""

    location: str  # A Hugging Face name, an absolute path, or the URL of the store that this one caches.
    files: Mapping[str, str]  # A stamp for each file's name.
    quantize: str | None


@dataclass(frozen=True)
class TextEntry:
    """A `TextSpec` with its tokenizer, which is large, left in a file beside the manifest."""

    tokenizer_checksum: str
    chat_template: str | None
    special_tokens: Mapping[str, str]
    stop_ids: list[int]
    sampling: Mapping[str, int | float] | None = None


@dataclass(frozen=True)
class Manifest:
    source: Identity
    digest: str
    outline: Outline
    block_checksums: tuple[str, ...]
    trunk_checksums: Mapping[str, str]
    text: TextEntry | None
    places: Places | None = None
    stripes: Stripes | None = None


def digest_of(source: Identity, outline: Outline) -> str:
    """A name for everything that decides the bytes of the blocks."""
    return checksum(json.dumps([VERSION, asdict(source), _block_tables(outline)]).encode())


def is_store(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def damaged(folder: Path, what: str) -> StoreError:
    return StoreError(f"{what}. The store is damaged: {repair_cure(folder)}")


def repair_cure(folder: Path) -> str:
    return f"run `colibri doctor --repair {shlex.quote(str(folder))}`, or delete {folder} and import the model again."


def write_manifest(folder: Path, manifest: Manifest) -> None:
    outline = manifest.outline
    values = {
        "version": _version(manifest),
        "name": outline.name,
        "source": asdict(manifest.source),
        "digest": manifest.digest,
        "family": outline.family.model_type,
        "config": config_json(outline.family, outline.config),
        **_block_tables(outline),
        "block_checksums": manifest.block_checksums,
        "trunk": outline.trunk,
        "trunk_checksums": manifest.trunk_checksums,
        "tokenizer_bytes": outline.tokenizer_bytes,
        **({"has_unigram_tokenizer": True} if outline.has_unigram_tokenizer else {}),
        "text": manifest.text and asdict(manifest.text),
        **({"places": vars(manifest.places)} if manifest.places else {}),
        **({"stripes": vars(manifest.stripes)} if manifest.stripes else {}),
    }
    body = (",\n".join(f'"{key}": {json.dumps(value)}' for key, value in values.items()) + "}\n").encode()
    write_file(folder / MANIFEST, _FIRST_LINE.format(checksum(body)).encode() + body)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        data = read_file(path, MOST_MANIFEST_BYTES)
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}. Check the folder and its permissions.") from error
    if b"colibri_jax_store" not in data.partition(b"\n")[0] and not any(folder.glob("blocks-*")):
        raise ModelError(f"{folder} is not a store, and has no config.json. Pass a model's folder, a GGUF or a store.")
    return parse_manifest(data, str(folder), f"delete {folder} and import or copy the model again.")


def parse_manifest(data: bytes, where: str, cure: str) -> Manifest:
    first_line, newline, body = data.partition(b"\n")
    if first_line + newline != _FIRST_LINE.format(checksum(body)).encode():
        raise StoreError(f"{where}/{MANIFEST} does not match its checksum. The store is damaged: {cure}")
    try:
        values = parse_json(b"{" + body, MANIFEST_MEMORY_BYTES, has_paths=True)
        if values["version"] not in (VERSION, IN_PLACE_VERSION, STRIPED_VERSION, TABLES_VERSION):
            raise StoreError(
                f"{where} is a store of format version {values['version']!r:.20}; this release reads up to "
                f"{TABLES_VERSION}. Upgrade colibri_jax, or import the model again into another folder."
            )
        return _manifest(values, where)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, msgspec.ValidationError) as error:
        raise StoreError(f"{where}/{MANIFEST} is malformed ({error!r:.200}). The store is damaged: {cure}") from error


def _version(manifest: Manifest) -> int:
    if manifest.outline.tables:
        return TABLES_VERSION
    return STRIPED_VERSION if manifest.stripes else IN_PLACE_VERSION if manifest.places else VERSION


def _block_tables(outline: Outline) -> dict[str, list[Any]]:
    layouts: dict[_Layout, int] = {}
    blocks = [
        (b.role, b.layer, b.expert, layouts.setdefault((b.nbytes, b.parts, b.in_place), len(layouts)))
        for b in outline.blocks
    ]
    return {
        "layouts": [
            {"nbytes": nbytes, "parts": list(map(asdict, parts))} | ({"in_place": True} if in_place else {})
            for nbytes, parts, in_place in layouts
        ],
        "blocks": blocks,
        **({"tables": list(map(asdict, outline.tables))} if outline.tables else {}),
    }


def _manifest(values: Mapping[str, Any], where: str) -> Manifest:
    layouts = [_layout(**layout) for layout in values["layouts"]]
    blocks = tuple(
        Block(index, role, layer, expert, *layouts[layout])
        for index, (role, layer, expert, layout) in enumerate(values["blocks"])
    )
    trunk = {path: tuple(shape) for path, shape in values["trunk"].items()}
    for name in (values["digest"], *trunk):
        if not _NAME.fullmatch(name):  # Each becomes a folder's name.
            raise ValueError(f"{name:.80} is not a plain name")
    tables = _tables(values["tables"]) if values["version"] == TABLES_VERSION else ()
    stored_count = len(blocks) + sum(len(table.first_rows) for table in tables)
    if len(values["block_checksums"]) != stored_count or values["trunk_checksums"].keys() != trunk.keys():
        raise ValueError("checksums are missing")
    kind = values["family"]
    family = PREDICTOR_FAMILIES.get(kind) or stack_named(kind) or find_family(kind, "safetensors", where)
    config = read_config(family.config_class, values["config"])
    name = msgspec.convert(values["name"], str)
    is_unigram = msgspec.convert(values.get("has_unigram_tokenizer", False), bool)
    outline = Outline(
        name, family, config, blocks, trunk, values["tokenizer_bytes"], tables=tables, has_unigram_tokenizer=is_unigram
    )
    stored = outline.stored_blocks
    is_striped = values["version"] == STRIPED_VERSION or (tables and "stripes" in values)
    return Manifest(
        source=msgspec.convert(values["source"], Identity),
        digest=values["digest"],
        outline=outline,
        block_checksums=msgspec.convert(values["block_checksums"], tuple[str, ...]),
        trunk_checksums=values["trunk_checksums"],
        text=msgspec.convert(values["text"], TextEntry | None),
        places=_places(stored, **values["places"]) if any(block.in_place for block in stored) else None,
        stripes=_stripes(stored, **values["stripes"]) if is_striped else None,
    )


def _tables(entries: list[Any]) -> tuple[Table, ...]:
    try:
        return msgspec.convert(entries, tuple[Table, ...])
    except ModelError as error:
        raise ValueError(str(error)) from error


def _stripes(blocks: tuple[Block, ...], folders: list[str], disks: list[int]) -> Stripes:
    if not folders or not all(isinstance(folder, str) and "\0" not in folder for folder in folders):
        raise ValueError("a stripe's folder is no path")
    if len(disks) != len(blocks) or not all(type(disk) is int and 0 <= disk <= len(folders) for disk in disks):
        raise ValueError("a block is in a stripe that is not listed")
    return Stripes(folders, disks)


def _places(blocks: tuple[Block, ...], files: list[str], starts: list[list[int]]) -> Places:
    if not files or not all(isinstance(file, str) and "\0" not in file for file in files):
        raise ValueError("a file's name is no path")
    for block, own in zip(blocks, starts, strict=True):
        counts = len(own) == 2 * len(block.parts) * block.in_place
        if not (counts and all(type(n) is int and 0 <= n < 1 << 62 for n in own)):
            raise ValueError(f"the place of {block.label} does not fit it")
        if max(own[::2], default=0) >= len(files):
            raise ValueError(f"{block.label} is in a file that is not listed")
    return Places(files, starts)


def _layout(nbytes: int, parts: list[dict[str, Any]], in_place: bool = False) -> _Layout:
    parsed = tuple(Part(**{**part, "packing": msgspec.convert(part["packing"], Packing)}) for part in parts)
    inside = all(0 <= part.offset < part.offset + part.packing.nbytes <= nbytes for part in parsed)
    if (
        type(nbytes) is not int
        or nbytes % ALIGNMENT
        or not parsed
        or not inside
        or (in_place and nbytes < slot_bytes(parsed))
    ):
        raise ValueError("a block's parts do not fit it")
    return nbytes, parsed, bool(in_place)
