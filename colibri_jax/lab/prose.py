"""English text of any length, without a download: Python's own language reference."""

from itertools import cycle, islice
from pydoc_data.topics import topics

CHAPTERS = "execmodel", "objects", "types", "compound", "specialnames"


def prose(words: int, skip: int = 0) -> str:
    """It starts over after some 25,000 words."""
    every = (word for name in cycle(CHAPTERS) for word in topics[name].split() if any(map(str.isalnum, word)))
    return " ".join(islice(every, skip, skip + words))
