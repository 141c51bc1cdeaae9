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
GEMMA_THOUGHT, MINIMAX_THOUGHT = Thought("<|channel>thought", "<channel|>"), Thought("<mm:think>", "</mm:think>")
INKLING_THOUGHT = Thought("<|content_thinking|>", "<|end_message|>")
# Kimi K3 wraps an answer's text too, and ends the answer by closing its message.
KIMI_THOUGHT = Thought("<|open|>think<|sep|>", "<|close|>think<|sep|>")
KIMI_RESPONSE, KIMI_RESPONSE_END = "<|open|>response<|sep|>", "<|close|>response<|sep|>"
KIMI_MESSAGE_END = "<|close|>message<|sep|>"

# By a text that a template contains. The first one found counts.
_THOUGHTS = {
    "<|open|>": KIMI_THOUGHT,
    INKLING_THOUGHT.opening: INKLING_THOUGHT,
    **{thought.closing: thought for thought in (GEMMA_THOUGHT, MINIMAX_THOUGHT, MISTRAL_THOUGHT, THINK_TAGS)},
}
# What the models that reason between these marks write into an answer without meaning anything by it.
UNSHOWN_MARKS = {
    KIMI_THOUGHT: (KIMI_RESPONSE, KIMI_RESPONSE_END, KIMI_MESSAGE_END),
    GEMMA_THOUGHT: ("\n".join(GEMMA_THOUGHT),),
}

_FRAME = re.compile(r"<\|.+\|>|<｜.+｜>|<\|\w+>|<\w+\|>|<start_of_turn>|\]<\]\w+\[>\[")
_GEMMA_ENDS = frozenset({"<turn|>", "<|tool_response>"})  # After its calls, Gemma 4 opens the first result.
_HARMONY_ENDS = frozenset({"<|return|>", "<|call|>"})
_GLM_ENDS = frozenset({"<|user|>", "<|observation|>"})  # The model ends its turn by opening the next one.
_USUAL_ENDS = frozenset(
    {CHATML_END, "<|eot_id|>", "<|eom_id|>", END, "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
    | {"<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "<|eot|>", "<|eom|>", "[e~[", "<end_of_sentence>", "<|end_of_msg|>"}
    | {"<eos>", "<|content_model_end_sampling|>"}
)


def signed_thought(template: str) -> Thought | None:
    return next((thought for signature, thought in _THOUGHTS.items() if signature in template), None)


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
    for together in _GLM_ENDS, _GEMMA_ENDS:
        if present >= together:
            ends |= together
    if present >= _HARMONY_ENDS:
        ends = (ends | _HARMONY_ENDS) - {END}
    return ends
