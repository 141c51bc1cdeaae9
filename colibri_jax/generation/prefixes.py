"""The start of a prompt, as another sequence or the prefix cache holds it."""

from collections.abc import Sequence

from colibri_jax.engine.cache import CachedSequence
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.pages import Page
from colibri_jax.store.records.prefix_cache import PrefixCache
from colibri_jax.text.tokens import shared_length


class InMemory:
    """It has the first `shared` of the tokens, and a sequence can go on from the first `length`."""

    def __init__(self, engine: Engine, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        self._engine, self.sequence = engine, sequence
        self.shared = shared_length(sequence.tokens, tokens)
        self.length = engine.cache.resumable_length(sequence, self.shared)

    def page(self, index: int) -> Page:
        return self._engine.pages.read(self.sequence, index)

    def give_state(self, target: CachedSequence) -> bool:
        self._engine.cache.copy_recurrent(self.sequence, self.length, target)
        return True


class OnDisk:
    """As `InMemory`. A file that turns out to be damaged gives None or False, and is not found again."""

    def __init__(self, engine: Engine, prefix_cache: PrefixCache, tokens: Sequence[int]) -> None:
        self._engine, self._prefix_cache = engine, prefix_cache
        self._pages = prefix_cache.find(tokens)
        self._states = prefix_cache.find_states(tokens, self._pages)
        self.shared = sum(page.shared for page in self._pages)
        whole_pages = {index for index, page in enumerate(self._pages) if page.is_whole}
        self.length = engine.cache.resumable_from(self.shared, whole_pages, self._states)

    def page(self, index: int) -> Page | None:
        data = self._prefix_cache.read(self._pages[index].key)
        return None if data is None else self._engine.pages.decode(data, self._pages[index].is_whole)

    def give_state(self, target: CachedSequence) -> bool:
        if (data := self._prefix_cache.read(self._states[self.length])) is None:
            return False
        self._engine.pages.fill_state(target, data)
        return True
