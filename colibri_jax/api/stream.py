"""An answer while it is being written."""

from collections.abc import Callable, Generator, Iterator

from colibri_jax.generation.answer import Completion


class Stream(Iterator[str]):
    """An answer's text, piece by piece. `completion` is set once it has ended."""

    def __init__(self, pieces: Generator[str, None, Completion], cancel: Callable[[], None]) -> None:
        self.completion: Completion | None = None
        self._pieces, self._cancel = pieces, cancel

    def cancel(self) -> None:
        """End the answer within one layer. Safe to call from another thread or a signal handler."""
        self._cancel()

    def __next__(self) -> str:
        try:
            return next(filter(None, self._pieces))
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise StopIteration from None
