"""The ways in which people name a model on the Hugging Face Hub, brought to one form.

huggingface_hub parses its own URIs, but knows no tags, and a model that is stored already must open without it.
"""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from colibri_jax.errors import ModelError
from colibri_jax.notation.urls import HUB_HOSTS, hub_page_path, hub_uri_path, public_name
from colibri_jax.store.sources.folder_layouts import MARKERS, SINGLE
from colibri_jax.store.sources.from_gguf import part_names
from colibri_jax.store.sources.from_safetensors import INDEX

MAIN = "main"
LONGEST_NAME = 1024

_REVISION = r"refs/pr/\d+|refs/convert/[\w.-]+|[^/:@]+"  # Any other slash in a revision is written %2F.
_NAME = re.compile(
    rf"""(?P<repo>\w[\w.-]*/\w[\w.-]*)
    (?:@(?P<revision>{_REVISION}))?
    (?:/(?P<path>[^:@]+))?
    (?::(?P<tag>\w[\w./-]*))?
    (?:@(?P<last_revision>[^:@]+))?""",
    re.ASCII | re.VERBOSE,
)
_FILE_PAGE = re.compile(r"^([^/@:]+/[^/@:]+)/(?:resolve|blob|raw|tree)/")
_OTHER_KINDS = ("datasets", "spaces", "buckets", "collections")
_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")
_WEIGHTS_ENDINGS = (".gguf", ".safetensors")


@dataclass(frozen=True)
class HubName:
    """With neither a path nor a tag, it stands for the repository's safetensors."""

    repo: str
    revision: str = MAIN
    path: str = ""  # A GGUF file, which is the first part of a split one, or a folder of GGUFs.
    tag: str = ""

    @property
    def is_file(self) -> bool:
        return self.path.endswith(".gguf")

    @property
    def looks_local(self) -> bool:
        """Whether it would be taken for a path, if it had neither a host nor a revision."""
        return bool(self.path and not self.is_file) or self.repo.endswith(_WEIGHTS_ENDINGS)

    @property
    def key(self) -> str:
        """Names with the same key share a store. Folders are named after it, so it must never change."""
        return str(replace(self, tag=self.tag.upper()))

    def __str__(self) -> str:
        """The shortest spelling that parses to this name."""
        revision = f"@{quote(self.revision, safe='')}" if self.revision != MAIN or self.looks_local else ""
        path = f"/{quote(self.path)}" if self.path else ""
        tag = f":{self.tag}" if self.tag else ""
        return self.repo + revision + path + tag


def names_the_hub(text: str) -> bool:
    """Whether it starts with the Hub's host or scheme."""
    return _after_host(text) is not None


def parse_hub_name(text: str) -> HubName | None:
    """None for what can only be a path or a store's URL. A text that names the Hub, but no model on it, is an error."""
    address = _after_host(text)
    if address is None:
        name = _parse(text)
        if name and name.looks_local and "@" not in text:
            return None
        return name and _normalized(name)
    shown = public_name(text)[:200]
    if (kind := address.partition("/")[0]) in _OTHER_KINDS:
        raise ModelError(f"{shown} is among Hugging Face's {kind}. Name a model, or download the file and pass that.")
    if name := _parse(address):
        return _normalized(name)
    raise ModelError(
        f"{shown} names no model on Hugging Face. Write hf.co/owner/repo, hf.co/owner/repo:TAG or "
        "hf.co/owner/repo/file.gguf, with any @revision after the repository."
    )


def _after_host(text: str) -> str | None:
    """An address in the form of a plain name."""
    if (path := hub_uri_path(text)) is not None:
        return path.removeprefix("models/").rstrip("/")
    if (path := hub_page_path(text)) is not None:
        return _FILE_PAGE.sub(r"\1@", path).rstrip("/")
    return None


def _parse(text: str) -> HubName | None:
    if len(text) > LONGEST_NAME or not (match := _NAME.fullmatch(text)):
        return None
    repo, tag = match["repo"], match["tag"] or ""
    if (match["revision"] and match["last_revision"]) or repo.partition("/")[0].lower() in HUB_HOSTS:
        return None
    revision, path = unquote(match["revision"] or match["last_revision"] or MAIN), unquote(match["path"] or "")
    if not _stays_inside(revision) or (path and not _stays_inside(path)):
        return None
    name = HubName(repo, revision, path, tag)
    return None if name.is_file and tag else name


def _normalized(name: HubName) -> HubName:
    """Any file of a model stands for all of it."""
    if name.is_file:
        file = PurePosixPath(name.path)
        return replace(name, path=str(file.with_name(part_names(file.name)[0])))
    return replace(name, path="") if name.path in (*MARKERS, INDEX, SINGLE) or _SHARD.fullmatch(name.path) else name


def _stays_inside(path: str) -> bool:
    """Revisions and files both become paths in the Hub's cache."""
    return path.isprintable() and not {"", ".", ".."} & set(path.split("/"))
