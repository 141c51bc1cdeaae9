"""Turn a model's reasoning on, off, up or down, by whichever variables its template has for that."""

import re
from typing import Any

from colibri_jax.text.marks import Thought
from colibri_jax.text.template import ChatTemplate

ON, OFF = "on", "off"
EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"  # From least to most.
EFFORT_VARIABLES = "reasoning_effort", "thinking_effort"

_SWITCHES = "enable_thinking", "thinking"
_MODE, _MODE_VALUES = "thinking_mode", (("disabled", "enabled"), ("chat", "thinking"))  # Off, then on.
_EFFORTS_FOR_OFF = "none", "no_think"
_USUAL_EFFORTS = "low", "medium", "high"  # gpt-oss was trained on these. Its template prints whatever it is given.


def thinking_variables(template: ChatTemplate, thinking: str) -> dict[str, Any]:
    """Empty if the template has no say in it."""
    is_on, read = thinking != OFF, template.variables
    quoted = set(re.findall(r"""["'](\w+)(?=["'])""", template.source))
    variables: dict[str, Any] = {name: is_on for name in _SWITCHES if name in read}
    if _MODE in read:
        values = next((pair for pair in _MODE_VALUES if quoted & set(pair)), _MODE_VALUES[0])
        variables[_MODE] = values[is_on]
    if effort := _effort(thinking, quoted):
        variables |= {name: effort for name in EFFORT_VARIABLES if name in read}
    return variables


def _effort(thinking: str, quoted: set[str]) -> str | None:
    """The nearest value that the template knows. Of two, the lower."""
    known = [effort for effort in EFFORTS if effort in quoted]
    if len(known) < 2:
        known = [effort for effort in EFFORTS if effort in (*known, *_USUAL_EFFORTS)]
    off = next((value for value in _EFFORTS_FOR_OFF if value in quoted), None)
    if thinking == OFF:
        return off or known[0]
    if thinking == ON and not off:  # The template's own default reasons.
        return None
    wanted = EFFORTS.index("high" if thinking == ON else thinking)
    return min(known, key=lambda effort: abs(EFFORTS.index(effort) - wanted))


def close_thought(prompt: str, thought: Thought) -> str:
    """End the reasoning that the prompt has just opened, if it has, in the layout that the model would use."""
    if not thought.is_opened_by(prompt):
        return prompt
    return prompt + (f"\n{thought.closing}\n\n" if prompt.endswith("\n") else thought.closing)
