"""What a prompt still lacks before the model can answer, in the formats whose templates stop short of that."""

from collections.abc import Mapping

from colibri_jax.text import inkling
from colibri_jax.text.marks import KIMI_RESPONSE, KIMI_THOUGHT

# By the prompt's ending. Gemma 4's template closes the turn if a call came with words, and Inkling-2's opens none.
_TURN_OPENINGS = {"<turn|>\n": "<|turn>model\n", inkling.END: inkling.MODEL}
_TEXT_OPENINGS = {
    KIMI_THOUGHT.closing: KIMI_RESPONSE,
    inkling.END: inkling.MODEL + inkling.TEXT,
    inkling.MODEL: inkling.TEXT,
}


def with_turn_opened(prompt: str) -> str:
    return _extended(prompt, _TURN_OPENINGS)


def with_text_opened(prompt: str) -> str:
    """For a prompt that is past the reasoning, and is to be followed by the first words of the answer."""
    return _extended(prompt, _TEXT_OPENINGS)


def _extended(prompt: str, openings: Mapping[str, str]) -> str:
    return prompt + next((opening for ending, opening in openings.items() if prompt.endswith(ending)), "")
