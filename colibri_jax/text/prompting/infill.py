"""Prompts that ask a model for the text between a prefix and a suffix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from colibri_jax.errors import PromptError
from colibri_jax.text.tokenizer import Tokenizer


class SourceFile(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class _Layout:
    """The spellings of the tokens that come before each part."""

    prefix: str
    suffix: str
    middle: str | None  # Without it, the suffix comes first, and the answer goes on from the prefix.
    repository: str | None = None
    file: str | None = None
    other_ends: tuple[str, ...] = ()


_LAYOUTS = (
    _Layout("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>", ("<|fim_pad|>",)),
    _Layout("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>", ("<fim_pad>", "<filename>")),
    _Layout("<fim-prefix>", "<fim-suffix>", "<fim-middle>", other_ends=("<fim-pad>",)),
    _Layout("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    _Layout("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    _Layout("▁<PRE>", "▁<SUF>", "▁<MID>", other_ends=("▁<EOT>",)),
    _Layout("[PREFIX]", "[SUFFIX]", None),
)
_END_OF_DOCUMENT = "<|endoftext|>"  # A chat model's own end token may be that of a turn alone.
_FRAME_TOKENS = 16  # More than the marks and line ends around a file take.
_MOST_CHARACTERS_PER_TOKEN = 32  # On average over a file. A longer one is not worth counting.


def can_infill(tokenizer: Tokenizer) -> bool:
    return _layout_of(tokenizer) is not None


def _layout_of(tokenizer: Tokenizer) -> _Layout | None:
    for layout in _LAYOUTS:
        if all(tokenizer.token_id(mark) is not None for mark in (layout.prefix, layout.suffix, layout.middle) if mark):
            return layout
    return None


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if (layout := _layout_of(tokenizer)) is None:
            raise PromptError(
                "This model cannot fill in the middle: its vocabulary has no tokens for that, such as <|fim_prefix|>. "
                "Leave out the suffix, or use a code model."
            )
        self._tokenizer, self._layout = tokenizer, layout

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens that begin something else, and so end the middle."""
        layout = self._layout
        marks = layout.prefix, layout.suffix, layout.middle, layout.repository, layout.file, *layout.other_ends
        return frozenset(token for mark in (*marks, _END_OF_DOCUMENT) for token in self._mark(mark))

    def prompt(self, prefix: str, suffix: str, others: Sequence[SourceFile] = ()) -> list[int]:
        layout = self._layout
        before, after = (
            self._mark(layout.prefix) + self._text(prefix),
            self._mark(layout.suffix) + self._tokenizer.encode_unspaced(self._tokenizer.as_text(suffix)),
        )
        own = before + after + self._mark(layout.middle) if layout.middle else after + before
        return self._tokenizer.with_bos(self._context(others) + own)

    def latest_fitting(
        self, others: Sequence[SourceFile], room: int, count: Callable[[str], int]
    ) -> Sequence[SourceFile]:
        """As many of the last files as have `room` tokens. `count` may be a little off."""
        room -= _FRAME_TOKENS
        for index in reversed(range(len(others))):
            name, text = others[index]
            is_hopeless = len(name) + len(text) > _MOST_CHARACTERS_PER_TOKEN * room
            if is_hopeless or (room := room - _FRAME_TOKENS - count(self._tokenizer.as_text(name + text))) < 0:
                return others[index + 1 :]
        return others

    def _context(self, others: Sequence[SourceFile]) -> list[int]:
        separator = self._mark(self._layout.file)
        if not (others and separator):
            return self._text("".join(f"{other.text}\n\n" for other in others))
        tokens = self._mark(self._layout.repository) + self._text("project\n")
        for other in *others, SourceFile("file", ""):
            tokens += separator + self._text(f"{other.name}\n{other.text}")
        return tokens

    def _mark(self, spelling: str | None) -> list[int]:
        token = self._tokenizer.token_id(spelling) if spelling else None
        return [] if token is None else [token]

    def _text(self, text: str) -> list[int]:
        return self._tokenizer.encode_within(self._tokenizer.as_text(text))
