"""Which of a vocabulary's added tokens frame a conversation, and which end a turn."""

import re
from collections.abc import Collection
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"
CHATML_END = "<|im_end|>"
# Harmony, gpt-oss's format. An answer is several messages, each a header and a body.
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


class Thought(NamedTuple):
    """The marks around a model's reasoning."""

    opening: str
    closing: str

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)


THINK_TAGS, MISTRAL_THOUGHT = Thought(THINK, END_THINK), Thought("[THINK]", "[/THINK]")

_FRAME = re.compile(r"<\|.+\|>|<｜.+｜>")
_HARMONY_ENDS = frozenset({"<|return|>", "<|call|>"})
_GLM_ENDS = frozenset({"<|user|>", "<|observation|>"})  # The model ends its turn by opening the next one.
_USUAL_ENDS = frozenset(
    {CHATML_END, "<|eot_id|>", "<|eom_id|>", END, "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
    | {"<｜end▁of▁sentence｜>", "[EOS]", "[EOT]"}
)


def is_frame(spelling: str) -> bool:
    """Whether a token looks like a role mark. DeepSeek's are not marked special, so a message could forge a turn."""
    return bool(_FRAME.fullmatch(spelling))


def ends_of_turn(named: Collection[str], added: Collection[str], add_usual: bool) -> set[str]:
    """The stop tokens: those `named` in a model's files, corrected by what its `added` tokens show of its format.

    With `add_usual`, the stop tokens of well-known chat formats count too, if the vocabulary has them.
    """
    ends, present = set(named), set(added)
    if add_usual:
        ends |= _USUAL_ENDS & present
    if present >= _GLM_ENDS:
        ends |= _GLM_ENDS
    if present >= _HARMONY_ENDS:
        ends = (ends | _HARMONY_ENDS) - {END}
    return ends
