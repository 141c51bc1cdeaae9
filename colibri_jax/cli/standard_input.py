"""Standard input as a prompt, and the warning for input that nothing is going to read."""

import array
import fcntl
import logging
import os
import stat
import sys
import termios

from colibri_jax.errors import PromptError
from colibri_jax.notation.sizes import MIB, format_size

log = logging.getLogger(__name__)

MAX_INPUT_BYTES = 16 * MIB


def read_input() -> str:
    """All of it, without a byte order mark, and with CRLF as LF."""
    if sys.stdin is None:
        raise PromptError("Standard input is closed. Pipe the text in, or give it with --prompt.")
    if sys.stdin.isatty():
        print("Type the text, and then Ctrl-D on a line of its own.", file=sys.stderr)
    try:
        data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise PromptError(f"Standard input cannot be read: {error.strerror}. Pipe the text in.") from error
    if len(data) > MAX_INPUT_BYTES:
        raise PromptError(f"Standard input has more than {format_size(MAX_INPUT_BYTES)}, the limit for a prompt.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise PromptError(
            f"Standard input is not UTF-8 text (byte {error.start}). Save the prompt as UTF-8."
        ) from error


class IgnoredInput:
    """Warns once of input that is there and will not be read. It never reads, and never waits.

    A pipe that is open and empty says nothing, since cron, ssh and `subprocess` leave such pipes. Its writer may only
    be slow, so a command checks again as it goes on.
    """

    def __init__(self, is_read: bool) -> None:
        self._is_settled = is_read

    def check(self) -> None:
        if not self._is_settled and _has_unread_input():
            self._is_settled = True
            log.warning(
                "Standard input has text, which is ignored. Add --stdin to append it to the prompt, or </dev/null to "
                "leave it out without this warning."
            )


def waiting_bytes(descriptor: int) -> int:
    """What a pipe, a socket or a terminal could give at once."""
    count = array.array("i", [0])
    fcntl.ioctl(descriptor, termios.FIONREAD, count)
    return count[0]


def _has_unread_input() -> bool:
    if sys.stdin is None:
        return False
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):  # One that is partly read is another's, such as a `while read` loop's.
            return status.st_size > 0 and os.lseek(descriptor, 0, os.SEEK_CUR) == 0
        return (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)) and waiting_bytes(descriptor) > 0
    except OSError:  # It is no file, or a socket that listens.
        return False
