"""The jobs that decide among choices or answer typed questions, for the library and the server alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from colibri_jax.api.runtime import Runtime
from colibri_jax.errors import PromptError
from colibri_jax.generation.decision import Decision, Weighing, check_choices, effort_of, tokenize_choices
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.generation.jobs import Job, Submission
from colibri_jax.generation.prompts import is_chat
from colibri_jax.generation.questions.answers import Answers, answer_to
from colibri_jax.generation.questions.question import Content, Question, parse_questions, parse_state
from colibri_jax.generation.questions.scored import score
from colibri_jax.generation.questions.sheets import Distribution, layout_named
from colibri_jax.models.encoders.family import EncoderConfig

LEAST_PROBABILITY = float(np.finfo(np.float64).tiny)  # For a logarithm, since JSON has no infinity.


@dataclass(frozen=True)
class Inquiry:
    """Questions about one state. Whoever has the scheduler runs the `jobs`, and then asks for the `answers`."""

    runtime: Runtime
    questions: Sequence[Question]
    jobs: Sequence[Submission]
    distributions: Callable[[], Sequence[Distribution]]
    input_tokens: int
    is_cut: bool

    def answers(self) -> Answers:
        pairs = zip(self.questions, self.distributions(), strict=True)
        cached_tokens = sum(job.cached_tokens for job in self.jobs if isinstance(job, Job))
        return Answers(
            {question.id: answer_to(question, distribution) for question, distribution in pairs},
            {"input_tokens": self.input_tokens, "cached_tokens": cached_tokens, "output_tokens": 0},
            self.is_cut,
            **effort_of(self.jobs)._asdict(),
            prefer_cached=self.runtime.scheduler.engine.settings.prefer_cached,
        )


class Choosing(NamedTuple):
    """Likewise for choices."""

    jobs: Sequence[Submission]
    decision: Callable[[], Decision]


def inquire(
    runtime: Runtime,
    state: Content,
    questions: Sequence[Question],
    truncate: bool,
    check_wanted: Callable[[], None] = lambda: None,
) -> Inquiry:
    """`check_wanted` may raise, to stop the tokenizing of a language model's prompts."""
    runtime.require("decide")
    if isinstance(config := runtime.store.outline.config, EncoderConfig):
        sheet = layout_named(config.decider)(runtime.prompts, config, state, questions, truncate)
        job = EncoderJob(sheet.texts)
        return Inquiry(
            runtime, questions, [job], lambda: sheet.probabilities(job.outputs), job.token_count, sheet.is_cut
        )
    return _by_scoring(runtime, state, questions, truncate, check_wanted)


def choose(
    runtime: Runtime, prompt: Any, choices: Any, truncate: bool, tokenize: Callable[[int], Sequence[int]]
) -> Choosing:
    """A decision model reads `prompt`. A language model reads what `tokenize` gives, which leaves so much room."""
    runtime.require("decide")
    if runtime.store.outline.config.is_encoder:
        return _as_question(runtime, prompt, choices, truncate)
    if truncate:
        raise PromptError("A language model's prompt cannot be cut, since it ends in the question. Ask `questions`.")
    ids = tokenize_choices(runtime.prompts, choices)
    weighing = Weighing(runtime.prompts, tokenize(max(map(len, ids.values()))), ids)
    return Choosing([weighing], lambda: runtime.decision(weighing))


def _by_scoring(
    runtime: Runtime, state: Content, questions: Sequence[Question], truncate: bool, check_wanted: Callable[[], None]
) -> Inquiry:
    """A question with a single label needs no job."""
    asked = [question for question in questions if len(question.labels) > 1]
    scored, is_cut = score(runtime.prompts, state, asked, truncate, check_wanted)
    by_id = {question.id: each for question, each in zip(asked, scored, strict=True)}

    def distributions() -> list[Distribution]:
        return [by_id[each.id].distribution() if each.id in by_id else np.ones(1) for each in questions]

    jobs = [each.weighing for each in scored]
    return Inquiry(runtime, questions, jobs, distributions, sum(len(job.prompt) for job in jobs), is_cut)


def _as_question(runtime: Runtime, prompt: Any, choices: Any, truncate: bool) -> Choosing:
    """The prompt is the state, and messages are a state in JSON."""
    check_choices(choices)
    if not (isinstance(prompt, str) or is_chat(prompt)):
        raise PromptError("A decision model lays out its own tokens, so the prompt must be a text or messages.")
    if isinstance(prompt, str) and not prompt.strip():
        raise PromptError("The prompt is empty. Give the model some text.")
    questions = parse_questions({"choice": {"type": "choice", "criteria": choices}})
    inquiry = inquire(runtime, parse_state(prompt), questions, truncate)

    def decision() -> Decision:
        found = inquiry.answers()
        (answer,) = found.answers.values()
        shares = answer["probabilities"]
        return Decision(
            choice=answer["choice"],
            probabilities=shares,
            logprobs={choice: float(np.log(max(share, LEAST_PROBABILITY))) for choice, share in shares.items()},
            prompt_tokens=inquiry.input_tokens,
            cached_tokens=0,
            **effort_of(inquiry.jobs)._asdict(),
            truncated=found.truncated,
        )

    return Choosing(inquiry.jobs, decision)
