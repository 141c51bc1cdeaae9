"""The messages of a named chat. checkpoints/records.md has the format."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from colibri_jax.errors import RecordError, SettingsError
from colibri_jax.machine.disk import user_state_dir
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.pictures.picture import PictureError, from_file
from colibri_jax.settings.fields import expand
from colibri_jax.store.files import forget, open_private
from colibri_jax.store.records.prefix_cache import claim

log = logging.getLogger(__name__)

VERSION, PICTURES_VERSION = 1, 2  # Only a chat with pictures has the second, so that older releases open all others.
PICTURES = "pictures"  # A folder of their files, each named after its digest.
FILE = "chat.json"
MAX_BYTES = 32 * MIB  # Some eight million tokens.
_DIGEST = re.compile("[0-9a-f]{32}")


class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str
    reasoning_content: NotRequired[str]
    images: NotRequired[list[Any]]  # Pictures, or in the file, their digests.


class _Versioned(msgspec.Struct):
    version: int


class _History(_Versioned):
    messages: list[Message]


def session_folder(sessions: Path | None, name: str) -> Path:
    if not re.fullmatch(r"\w[\w .-]{0,59}", name):
        raise SettingsError(
            f"{name!r:.80} cannot name a session. Use up to 60 letters, digits, spaces, dots and dashes."
        )
    return (expand(sessions).absolute() if sessions else user_state_dir() / "sessions") / name


@contextmanager
def claim_session(folder: Path) -> Iterator[None]:
    """Lock the session's folder, so that two chats do not write over each other."""
    lock = claim(folder, ".chat.lock")
    try:
        yield
    finally:
        lock.release()


def read_history(folder: Path) -> list[Message]:
    """The saved messages. A damaged file is renamed, and the chat starts empty. One too large stays as it is."""
    path = folder / FILE
    try:
        try:
            text = read_file(path, MAX_BYTES).decode("utf-8-sig")
            if (version := msgspec.json.decode(text, type=_Versioned).version) > PICTURES_VERSION:
                raise RecordError(f"{path} is a session of version {version}. Upgrade colibri_jax to resume it.")
            return [_with_pictures(folder, each) for each in msgspec.json.decode(text, type=_History).messages]
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            aside = path.replace(folder / f"{FILE}.damaged-{time.time_ns()}")
            log.warning("%s is damaged (%s). The chat starts anew, and that file is now %s.", path, error, aside.name)
            return []
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RecordError(f"Cannot read the session {path}: {error.strerror}. It is left as it is.") from error


def write_history(folder: Path, messages: list[Message]) -> None:
    pictures = {picture.digest: picture for message in messages for picture in message.get("images", ())}
    history = _History(PICTURES_VERSION if pictures else VERSION, list(map(_with_digests, messages)))
    data = msgspec.json.format(msgspec.json.encode(history)) + b"\n"
    if len(data) > MAX_BYTES:  # It could not be resumed.
        raise RecordError(
            f"Cannot save the session in {folder}: it is larger than {format_size(MAX_BYTES)}. What it had is kept. "
            "Shorten it with /compact, or start another."
        )
    try:
        for digest, picture in pictures.items():
            if not (folder / PICTURES / digest).exists():
                (folder / PICTURES).mkdir(mode=0o700, exist_ok=True)
                _write(folder / PICTURES / digest, picture.content)
        _write(folder / FILE, data)
        for path in (folder / PICTURES).glob("*"):
            if path.name not in pictures and _DIGEST.fullmatch(path.name):
                path.unlink()
    except OSError as error:
        raise RecordError(f"Cannot save the session in {folder}: {error.strerror}. What it had is kept.") from error


def _write(path: Path, data: bytes) -> None:
    part_file = path.with_name(f"{path.name}.part")
    with open_private(part_file) as file:
        file.write(data)
    forget(part_file, sync=True)
    part_file.replace(path)


def _with_digests(message: Message) -> Message:
    return {**message, "images": [each.digest for each in message["images"]]} if "images" in message else message


def _with_pictures(folder: Path, message: Message) -> Message:
    """One that is missing or damaged is left out, and the words stay."""
    pictures = []
    for digest in message.pop("images", ()):
        if not _DIGEST.fullmatch(str(digest)):
            raise ValueError(f"{digest!r:.40} names no picture")
        try:
            pictures.append(from_file(folder / PICTURES / digest))
        except PictureError as error:
            log.warning("The chat goes on without one of its pictures. %s", error)
    return {**message, "images": pictures} if pictures else message
