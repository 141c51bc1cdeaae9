"""How well each of some documents answers a query."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from colibri_jax.errors import PromptError
from colibri_jax.generation.encoders.inputs import AS_GIVEN, Intake, fit
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.generation.prompts import Prompts


class Ranked(NamedTuple):
    document: int  # Its place in the list that was given.
    score: float  # Higher is better.


class Reranking(EncoderJob):
    """`cut_places` are those of the documents whose pairs were truncated. No document keeps over `document_tokens`."""

    def __init__(
        self,
        prompts: Prompts,
        query: Any,
        documents: Sequence[Any],
        truncate: bool,
        intake: Intake = AS_GIVEN,
        document_tokens: int | None = None,
    ) -> None:
        if not isinstance(query, str):
            raise PromptError(f"The query must be a text, not {type(query).__name__}.")
        texts, self.cut_places = [], list[int]()
        for place, document in enumerate(documents):
            name = intake.name_of(place) if intake.name_of else f"Document {place + 1}"
            if not isinstance(document, str):
                raise PromptError(f"{name} must be a text, not {type(document).__name__}.")
            text, is_cut = fit(prompts, [query, document], truncate, f"{name}, with the query,", document_tokens)
            texts.append(intake.kept(text._replace(spans=[(0, len(text.tokens))])))
            self.cut_places += [place] * is_cut
        super().__init__(texts)

    def ranking(self) -> list[Ranked]:
        """Once it has ended: the best first, and the earlier on a tie."""
        scored = (Ranked(place, float(output[0, 0])) for place, output in enumerate(self.outputs))
        return sorted(scored, key=lambda each: -each.score)
