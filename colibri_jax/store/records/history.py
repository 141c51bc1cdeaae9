"""The messages of a named chat. checkpoints/records.md has the format."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import msgspec

from colibri_jax.errors import RecordError, SettingsError
from colibri_jax.machine.disk import user_state_dir
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.settings.fields import expand
from colibri_jax.store.files import forget, open_private
from colibri_jax.store.records.prefix_cache import claim

log = logging.getLogger(__name__)

VERSION = 1
FILE = "chat.json"
MAX_BYTES = 32 * MIB  # Some eight million tokens.


class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str
    reasoning_content: NotRequired[str]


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
            if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
                raise RecordError(f"{path} is a session of version {version}. Upgrade colibri_jax to resume it.")
            return msgspec.json.decode(text, type=_History).messages
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            aside = path.replace(folder / f"{FILE}.damaged-{time.time_ns()}")
            log.warning("%s is damaged (%s). The chat starts anew, and that file is now %s.", path, error, aside.name)
            return []
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RecordError(f"Cannot read the session {path}: {error.strerror}. It is left as it is.") from error


def write_history(folder: Path, messages: list[Message]) -> None:
    data = msgspec.json.format(msgspec.json.encode(_History(VERSION, messages))) + b"\n"
    if len(data) > MAX_BYTES:  # It could not be resumed.
        raise RecordError(
            f"Cannot save the session in {folder}: it is larger than {format_size(MAX_BYTES)}. What it had is kept. "
            "Shorten it with /compact, or start another."
        )
    part_file = folder / f"{FILE}.part"
    try:
        with open_private(part_file) as file:
            file.write(data)
        forget(part_file, sync=True)
        part_file.replace(folder / FILE)
    except OSError as error:
        raise RecordError(f"Cannot save the session in {folder}: {error.strerror}. What it had is kept.") from error
