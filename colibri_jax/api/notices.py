"""Warnings that would otherwise be repeated for every request."""

import logging

log = logging.getLogger(__name__)

MOST_NOTICES = 256  # Clients choose the names in them, so there could be any number.
LONGEST_NAME = 120


class Notices:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given and len(self._given) < MOST_NOTICES:
            self._given.add(message)
            log.warning("%s", message)

    def ignore(self, what: str, why: str = "") -> None:
        """`what` may hold a client's text."""
        shown = what[:LONGEST_NAME].encode("unicode_escape").decode()
        self.warn(f"Ignoring {shown}: {why}." if why else f"Ignoring {shown}.")
