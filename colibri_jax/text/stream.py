"""Generated tokens to text that is safe to show at once."""

import codecs
from collections.abc import Collection, Sequence

from colibri_jax.errors import SettingsError
from colibri_jax.text import harmony
from colibri_jax.text.tokenizer import Tokenizer


class TextStream:
    """One answer. Its pieces add up to the decoded tokens, cut before the first stop string to be completed."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        prompt_ids: Sequence[int] = (),
        spelled: Collection[int] = (),
    ) -> None:
        """Of the special tokens, only the `spelled` ones appear. Without any, Harmony's channels become plain text."""
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise SettingsError(f"Each stop string must be text of at least one character; got {stop!r}.")
        self.stopped_by: str | None = None
        self._channels = None
        if tokenizer.has_channels and not spelled and tokenizer.spell(prompt_ids[-16:]).endswith(harmony.ANSWER):
            self._channels = harmony.PlainChannels()
            spelled = frozenset(tokenizer.specials_in("".join(harmony.MARKS)).values())
        self._tokenizer, self._spelled = tokenizer, spelled
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")  # keeps an unfinished character
        self._held = ""  # may yet turn out to be the start of a stop string
        # After a prompt that ends in text a leading space is real; after a special token it is SentencePiece's own.
        self._first = len(prompt_ids) == 0 or not tokenizer.is_text(prompt_ids[-1])

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token_id: int) -> str:
        """The text that this token makes certain, which may be none."""
        data = self._tokenizer.token_bytes(token_id, first=self._first)
        if token_id in self._spelled:
            data = self._tokenizer.special_spelling(token_id).encode()
        self._first = self._first and not self._tokenizer.is_text(token_id)
        return self._release(data, final=False)

    def flush(self) -> str:
        """What is still held back when the answer ends."""
        return self._release(b"", final=True)

    def _release(self, data: bytes, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._utf8.decode(data, final)
        if self._channels:
            text = self._channels.push(text, final)
        text = self._held + text
        # The match that ends first wins, so the result does not depend on where tokens begin and end.
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.stopped_by = text[start:end]
            return text[:start]
        certain = len(text) if final else self._possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _possible_stop(self, text: str) -> int:
        """Where the longest tail of `text` that begins a stop string starts."""
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
