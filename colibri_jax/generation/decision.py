"""How likely each of a closed list of answers is."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.feeds import Readout
from colibri_jax.errors import PromptError
from colibri_jax.generation.jobs import Counters, Job, Submission
from colibri_jax.generation.likelihood import Likelihood, require_finite
from colibri_jax.generation.prompts import Prompts
from colibri_jax.notation.tables import data_frame
from colibri_jax.text.tokens import shared_length

MAX_CHOICES, MAX_CHARACTERS = 256, 32_768  # The second is for all of them together.
CHOICE_BYTES, CHOICE_TOKEN_BYTES = 320, 56  # What a `Weighing` keeps for each choice, and for each of its tokens.


@dataclass(frozen=True)
class Decision:
    choice: str  # The likeliest.
    probabilities: dict[str, float]  # They add up to 1.
    logprobs: dict[str, float]  # That the answer begins with each choice.
    prompt_tokens: int
    cached_tokens: int
    total_s: float
    disk_read_bytes: int
    hit_rate: float
    prefer_cached: float = 0.0  # As in a `Completion`.
    truncated: bool = False  # Whether a decision model left out a part of the prompt.

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_pandas(self) -> Any:
        """A row for each choice."""
        rows = self.probabilities.items()
        return data_frame(
            [{"choice": each, "probability": share, "logprob": self.logprobs[each]} for each, share in rows]
        )


class Effort(NamedTuple):
    total_s: float
    disk_read_bytes: int
    hit_rate: float


def effort_of(jobs: Sequence[Submission]) -> Effort:
    """What one request's jobs took together, once they have ended."""
    if not jobs:
        return Effort(0.0, 0, 1.0)
    began, ended = min(job.began for job in jobs), max(job.ended for job in jobs)
    asked_at = min(job.asked_at for job in jobs)
    return Effort(ended.at - asked_at, ended.read_bytes - began.read_bytes, ended.hit_rate_since(began))


def check_choices(choices: Any) -> None:
    if not isinstance(choices, list | tuple) or not all(isinstance(choice, str) and choice for choice in choices):
        raise PromptError("The choices must be a list of texts, none of them empty.")
    if not 2 <= len(choices) <= MAX_CHOICES:
        raise PromptError(f"There must be from 2 to {MAX_CHOICES} choices, not {len(choices)}.")
    if (length := sum(map(len, choices))) > MAX_CHARACTERS:
        raise PromptError(f"The choices have {length} characters together; the limit is {MAX_CHARACTERS}.")
    _refuse_repeated(choices, choices)


def tokenize_choices(prompts: Prompts, choices: Any) -> dict[str, list[int]]:
    check_choices(choices)
    ids = [prompts.continuation(choice, plain=True) for choice in choices]
    _refuse_repeated(choices, ids)
    return dict(zip(choices, ids, strict=True))


def _refuse_repeated(choices: Sequence[str], forms: Sequence[object]) -> None:
    """`forms` has what each choice is compared as."""
    if twice := [choice for index, choice in enumerate(choices) if forms[index] in forms[:index]]:
        raise PromptError(f"The choice {twice[0]!r:.80} is there twice.")


class Weighing(Job):
    """The choices form a tree of tokens after the prompt. Each pass goes down one branch, and no token is fed twice."""

    def __init__(self, prompts: Prompts, prompt: Sequence[int], choices: dict[str, list[int]]) -> None:
        prompts.check_length(len(prompt), room=max(map(len, choices.values())))
        super().__init__(prompt)
        self._choices, self.snapshot_length = choices, len(prompt)
        stems = sorted({tuple(ids[:-1]) for ids in choices.values()}, reverse=True)
        # In this order, a stem that begins a longer one comes right after such a one, and needs no pass of its own.
        self._branches = [
            stem
            for stem, before in zip(stems, [None, *stems], strict=False)
            if not before or before[: len(stem)] != stem
        ]
        self._logprobs = {choice: np.zeros(len(ids)) for choice, ids in choices.items()}
        self._take_branch(0)

    @property
    def choice_bytes(self) -> int:
        """The memory that it holds besides its prompt."""
        return sum(CHOICE_BYTES + CHOICE_TOKEN_BYTES * len(ids) for ids in self._choices.values())

    def readout(self, start: int, stop: int) -> Readout:
        """A token's logits are taken once for each token that follows it in some choice."""
        rows = self._depths + len(self.prompt) - 1
        places = np.flatnonzero((start <= rows) & (rows < stop))
        self._scores.reset(places)
        return Readout(rows[places] - start, places, self._scores.take)

    def advance(self, now: Counters) -> int | None:
        require_finite(found := self._scores.logprobs)
        for (depth, _), choices, logprob in zip(self._edges, self._edges.values(), found, strict=True):
            for choice in choices:
                self._logprobs[choice][depth] = logprob
        if not self._branches:
            return None
        kept = shared_length(self.tokens[len(self.prompt) :], self._branches[-1])
        self._take_branch(kept + 1)
        return len(self.prompt) + kept

    def logprobs(self) -> dict[str, float]:
        """Once it has ended, as for the next two."""
        return {choice: float(each.sum()) for choice, each in self._logprobs.items()}

    def probabilities(self) -> dict[str, float]:
        """A choice that begins a longer one does not get the longer one's share too."""
        logprobs = self.logprobs()
        peak = max(logprobs.values())
        shares = {choice: float(np.exp(logprob - peak)) for choice, logprob in logprobs.items()}
        for choice, ids in sorted(self._choices.items(), key=lambda item: -len(item[1])):
            longer = (c for c, other in self._choices.items() if len(other) > len(ids) and other[: len(ids)] == ids)
            shares[choice] = max(shares[choice] - sum(shares[each] for each in longer), 0)
        total = sum(shares.values())
        return {choice: share / total for choice, share in shares.items()}

    def decision(self, prefer_cached: float) -> Decision:
        probabilities = self.probabilities()
        return Decision(
            choice=max(probabilities, key=probabilities.__getitem__),
            probabilities=probabilities,
            logprobs=self.logprobs(),
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            **effort_of([self])._asdict(),
            prefer_cached=prefer_cached,
        )

    def _take_branch(self, first_depth: int) -> None:
        """A choice's token at depth d follows d tokens of the branch. Those before `first_depth` are known."""
        branch = self._branches.pop()
        self.tokens[len(self.prompt) :] = branch
        self._edges: dict[tuple[int, int], list[str]] = {}
        for choice, ids in self._choices.items():
            for depth in range(first_depth, shared_length(ids[:-1], branch) + 1):
                self._edges.setdefault((depth, ids[depth]), []).append(choice)
        self._depths: NDArray[np.intp] = np.array([depth for depth, _ in self._edges], np.intp)
        self._scores = Likelihood([token for _, token in self._edges])
