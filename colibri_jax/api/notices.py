"""Warnings that would otherwise be repeated for every request."""

import logging

log = logging.getLogger(__name__)

MOST_IGNORED = 1024  # Clients choose the names in them, so there could be any number.
LONGEST_NAME = 120


class Notices:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._ignored: set[str] = set()

    def warn(self, message: str) -> None:
        """For a fixed text."""
        if message not in self._given:
            self._given.add(message)
            log.warning("%s", message)

    def ignore(self, what: str, why: str = "") -> None:
        """`what` may hold a client's text."""
        shown = what[:LONGEST_NAME].encode("unicode_escape").decode()
        if shown not in self._ignored and len(self._ignored) < MOST_IGNORED:
            self._ignored.add(shown)
            log.warning("Ignoring %s%s.", shown, why and f": {why}")
