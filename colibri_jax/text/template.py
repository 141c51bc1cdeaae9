"""A model's own chat template. It is a stranger's program, so it runs in a worker process, within limits."""

from collections.abc import Mapping, Sequence
from typing import Any

from colibri_jax.errors import ModelError, PromptError
from colibri_jax.machine.worker import OverrunError, Worker
from colibri_jax.machine.worker_child import Limits
from colibri_jax.notation.sizes import MIB

# Some templates look at all later messages for each one, so a long conversation gets more time.
RENDER_S, RENDER_S_PER_MESSAGE, MOST_RENDER_S = 2.0, 0.002, 8.0
RENDER_BYTES, RENDER_BYTES_PER_TOKEN = 16 * MIB, 256  # The second is for each token of the context.
LONGEST_CONTEXT = 1 << 20  # Stands in for a context that is not given.
LONGEST_TRIAL = 1 << 16  # In characters.

_CURE = "Write the prompt out in full and pass --raw (raw=True)."


class TemplateError(ModelError):
    """The fault may be the template's or that of what it was given."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} {_CURE}")
        self.fault = fault


def render_bytes(context: int) -> int:
    """The most memory that rendering a prompt of up to `context` tokens may take."""
    return RENDER_BYTES + RENDER_BYTES_PER_TOKEN * context


class ChatTemplate:
    """Any thread may use it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens
        self._trials: dict[str, str] = {}
        self._worker = Worker("colibri_jax.text.template_worker:Renderer", source)
        self._variables: frozenset[str] | None = None
        self._has_parsing_overrun = False  # Since the last prompt that was rendered.

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        extra: Mapping[str, Any] | None = None,
        context: int = LONGEST_CONTEXT,
    ) -> str:
        """The prompt for `messages`, ending where the assistant's answer begins."""
        try:
            return self._render(messages, extra or {}, context)
        except (ModelError, OverrunError) as error:
            raise TemplateError(f"The model's chat template {error}.") from None

    def trial(self, messages: Sequence[Mapping[str, Any]], extra: Mapping[str, Any]) -> str:
        """As `render`, for a few fixed conversations that show its ways. Empty if it fails on them. It is kept."""
        if (key := repr((messages, extra))) not in self._trials:
            try:
                self._trials[key] = self._render(messages, extra, context=0)[:LONGEST_TRIAL]
            except OverrunError as error:
                raise TemplateError(f"The model's chat template {error}.") from None
            except (ModelError, PromptError):
                self._trials[key] = ""
        return self._trials[key]

    @property
    def variables(self) -> frozenset[str]:
        """The names that it reads. One that cannot be parsed reads none, and says why when it is rendered.

        An overrun may be the machine's fault, so parsing is tried again, but only once a render has shown it to work.
        """
        if self._variables is None and not self._has_parsing_overrun:
            try:
                self._variables = self._worker.call(Limits(RENDER_S, RENDER_BYTES), "variables")
            except OverrunError:
                self._has_parsing_overrun = True
        return self._variables or frozenset()

    def close(self) -> None:
        """End the worker. It starts again if it is needed."""
        self._worker.close()

    def _render(self, messages: Sequence[Mapping[str, Any]], extra: Mapping[str, Any], context: int) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables = {**self._special_tokens, **defaults, **extra, "messages": messages}
        limits = Limits(min(RENDER_S + RENDER_S_PER_MESSAGE * len(messages), MOST_RENDER_S), render_bytes(context))
        text = self._worker.call(limits, "render", variables)
        self._has_parsing_overrun = False
        return text
