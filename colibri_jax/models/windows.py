"""Which pages a window covers, and how many the arrays with a window need. The planner and the cache share this."""

from collections.abc import Iterable

from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.state import SNAPSHOTS, State

ROLLBACK_TOKENS = PAGE_TOKENS  # A sequence keeps so many before its window, which is more than a pass has drafts.
LASTING_SNAPSHOTS = SNAPSHOTS - 1  # The one before draft tokens lies within those.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def longest_window(states: Iterable[State]) -> int:
    """0 if no array has a window. Those that have one share a page table, so they all keep this much."""
    return max((state.window for state in states if any(kind.is_windowed for kind in state.paged)), default=0)


def window_span(length: int, window: int) -> range:
    """Which of a sequence's pages it needs to go on from `length` tokens."""
    return range(max(length + 1 - window, 0) // PAGE_TOKENS, pages_for(length)) if window else range(0)


def kept_pages(window: int) -> int:
    """The most that a sequence keeps between steps: its latest window, and the one at each lasting snapshot."""
    span = pages_for(window - 1) + 1  # A window may begin anywhere in a page.
    return (1 + LASTING_SNAPSHOTS) * span + pages_for(ROLLBACK_TOKENS)


def pool_pages(window: int, context: int, sequences: int, chunk_tokens: int) -> int:
    """For what the sequences keep, and for one step, in which each may leave a new page partly empty."""
    step_pages = pages_for(chunk_tokens) + sequences - 1
    return min(sequences * kept_pages(window) + step_pages, sequences * pages_for(context)) if window else 0
