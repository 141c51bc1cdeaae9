"""How long work reports to whoever shows it."""

from collections.abc import Callable

# Called with (stage, bytes done, bytes in all). The stages include "download", "import", "checksum" and "upload".
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
