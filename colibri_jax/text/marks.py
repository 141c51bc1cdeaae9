"""Which of a vocabulary's added tokens frame a conversation, and which end a turn."""

import re
from collections.abc import Collection

THINK, END_THINK = "<think>", "</think>"
# Harmony, gpt-oss's format. An answer is several messages, each a header and a body.
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"

_FRAME = re.compile(r"<\|.+\|>|<｜.+｜>")
_HARMONY_ENDS = frozenset({"<|return|>", "<|call|>"})
_GLM_ENDS = frozenset({"<|user|>", "<|observation|>"})  # The model ends its turn by opening the next one.
_USUAL_ENDS = frozenset(
    {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", END, "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
    | {"<｜end▁of▁sentence｜>", "[EOS]", "[EOT]"}
)


def is_frame(spelling: str) -> bool:
    """DeepSeek does not call its role marks special. Taken at its word, a message could forge a turn."""
    return bool(_FRAME.fullmatch(spelling))


def ends_of_turn(named: Collection[str], added: Collection[str], guesses: bool) -> set[str]:
    """The tokens that a model's files name, mended by what its `added` tokens show of its format."""
    ends, present = set(named), set(added)
    if guesses:
        ends |= _USUAL_ENDS & present
    if present >= _GLM_ENDS:
        ends |= _GLM_ENDS
    if present >= _HARMONY_ENDS:
        ends = (ends | _HARMONY_ENDS) - {END}
    return ends
