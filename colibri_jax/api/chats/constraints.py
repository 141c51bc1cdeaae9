"""What rules tokens out of a loaded model's answers: grammars, and budgets for reasoning."""

from functools import partial
from typing import TYPE_CHECKING

from colibri_jax.api.notices import Notices
from colibri_jax.errors import PromptError, RequestError
from colibri_jax.generation.grammars.lark import Form
from colibri_jax.generation.grammars.thought_budget import ThoughtBudget
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.sampling import Constraint, Sampling
from colibri_jax.text.arguments import Schema
from colibri_jax.text.dialects import HERMES

if TYPE_CHECKING:
    from colibri_jax.generation.grammars.grammar import Grammars, Matcher


class Constraints:
    """Once it is prepared, any thread may use it. A model that is given no grammar never pays for them."""

    def __init__(self, prompts: Prompts, notices: Notices) -> None:
        self._prompts, self._notices = prompts, notices
        self._grammars: Grammars | None = None

    @property
    def are_possible(self) -> bool:
        """A grammar ends an answer with the model's end token."""
        return bool(self._prompts.tokenizer and self._prompts.tokenizer.stop_ids)

    def can_hold(self, options: Sampling) -> bool:
        return self.are_possible and not options.ignore_eos

    def prepare(self) -> None:
        if self.are_possible and not self._grammars:
            from colibri_jax.generation.grammars.grammar import Grammars

            note = partial(_note_loosening, self._notices)
            self._grammars = Grammars(self._prompts.text_tokenizer, self._prompts.vocabulary, note)

    def close(self) -> None:
        """End the workers, and so what they are doing."""
        if self._grammars:
            self._grammars.close()

    def matchers(self, form: Form | None, count: int) -> "list[Matcher | None]":
        if form:
            self.prepare()
        first = self._grammars.matcher(form) if form and self._grammars else None
        return [first, *(first and first.copy() for _ in range(count - 1))]

    def for_text(self, schema: Schema | None, options: Sampling, count: int) -> "list[Matcher | None]":
        """The matchers of answers that continue a text, and so have no reasoning and no calls."""
        if schema is not None and not self.can_hold(options):
            raise RequestError("A schema is enforced up to the model's end token, so it needs one, and no ignore_eos.")
        return self.matchers(None if schema is None else Form(schema, {}, (), HERMES, may_talk=False), count)

    def budgeted(self, budget: int | None, is_thinking: bool, matcher: "Matcher | None") -> Constraint | None:
        if budget is None:
            return matcher
        opening, end = self._prompts.text_tokenizer.thought_ids
        if end is None:
            self._notices.ignore("the budget for thinking", "this model has no token that ends its reasoning")
            return matcher
        return ThoughtBudget(budget, (opening, end), is_thinking, matcher, self._prompts.vocabulary)


def _note_loosening(notices: Notices, wanted: Form, used: Form, fault: PromptError) -> None:
    cause = f"the grammar failed with {str(fault)!r:.200}"
    for name, schema in wanted.tools.items():
        if used.tools[name] != schema:
            notices.ignore(
                f"{'a part' if len(used.tools[name]) > 1 else 'all'} of the schema of the tool {name}", cause
            )
    if not used.any_order:
        notices.warn("With these tools, a call must have its arguments in the order of its schema.")
