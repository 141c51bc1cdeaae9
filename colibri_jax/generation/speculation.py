"""Decide how many draft tokens a pass should check.

Every token is still picked from the model's own logits, and a draft counts only if it is the token that was picked.
So drafts change the time of an answer and nothing else, at any temperature.

Costs are counted in plain passes, which are passes without drafts.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from colibri_jax.generation.drafters import DRAFT_CHANCES, LOOKUP_CHANCES, Drafter, DraftToken, look_up

LEAST_GAIN = 1.05
REMEMBERED_DRAFTS = 32  # For each level.
PRIOR_DRAFTS = 3  # A drafter's stated chances weigh as much as this many checked drafts.
PLAIN_EVERY = 24  # At least one in this many passes is plain, to measure the others against.
FIRST_PLAIN = 8  # For this many passes, the first estimate of a draft's cost is taken on trust.
DRIFT = 1 / 512  # Each plain pass moves the estimates this far towards the first ones, so that drafting is tried again.


class AcceptanceRates:
    """How often a drafter's tokens have been right."""

    def __init__(self, chances: Sequence[float]) -> None:
        self.by_level = list(chances)
        self.prior = sum(chances) / len(chances)
        self.overall = self.prior  # For a draft whose level is not known yet.
        self._counts = [PRIOR_DRAFTS] * len(chances)

    def record(self, draft: DraftToken, is_right: bool) -> None:
        outcome, level = float(is_right), draft.level
        self._counts[level] = min(self._counts[level] + 1, REMEMBERED_DRAFTS)
        self.by_level[level] += (outcome - self.by_level[level]) / self._counts[level]
        self.overall += (outcome - self.overall) / REMEMBERED_DRAFTS


class Timing:
    """A running mean that passes over its first value, which includes compiling, and damps a sudden leap."""

    REMEMBERED = 6

    def __init__(self, value: float = 0.0) -> None:
        self.value, self._count = value, 0

    def add(self, value: float) -> None:
        self._count += 1
        if self._count == 1:
            return
        if not self.value:
            self.value = value
            return
        damped = min(value, 2 * self.value + 0.1 * value)
        self.value += (damped - self.value) / min(self._count, self.REMEMBERED)


class Choice(NamedTuple):
    gain: float  # Expected tokens for each unit of time. A plain pass has one for one.
    draft_count: int


def best_choice(chances: Sequence[float], token_cost: float, drafting_cost: float = 0.0) -> Choice:
    """A draft counts only if all before it were right. Checking any costs about one token more than their number."""
    best, expected_tokens, chance_of_all = Choice(LEAST_GAIN, 0), 1.0, 1.0
    for count, chance in enumerate(chances, 1):
        chance_of_all *= chance
        expected_tokens += chance_of_all
        cost = 1 + (count + 1) * token_cost + count * drafting_cost
        best = max(best, Choice(expected_tokens / cost, count))
    return best


class Speculator:
    """`token_cost` is a first estimate of what each further token adds to a pass."""

    def __init__(self, token_cost: float, draft_model: Drafter | None = None) -> None:
        self.draft_model, self._prior_token_cost = draft_model, token_cost
        self._plain_s, self._drafting_s, self._measured_token_cost = Timing(), Timing(), Timing(token_cost)
        self._discount = 0.0  # The share of the measured cost's excess over the first estimate that is not believed.
        self._lookup_rates = AcceptanceRates(LOOKUP_CHANCES)
        self._model_rates = AcceptanceRates(draft_model.chances if draft_model else DRAFT_CHANCES)
        self._unchecked: list[tuple[AcceptanceRates, list[DraftToken]]] = []  # Each drafter's latest tokens.
        self._proposed_count = self._passes_since_plain = 0

    def propose(self, tokens: Sequence[int], most: int, report: Callable[[float], None]) -> list[int]:
        """Up to `most` tokens to follow `tokens`. `report` may raise to cancel."""
        plain_s = self._plain_s.value
        if self._passes_since_plain >= (PLAIN_EVERY if plain_s else FIRST_PLAIN):
            most = 0
        drafts = look_up(tokens, most + 1)  # Those that are not proposed still teach the rates, at no cost.
        self._unchecked = [(self._lookup_rates, drafts)]
        choice = self._choose(self._lookup_rates, drafts[:most])
        if most and self.draft_model and plain_s:
            drafting_cost = self._drafting_s.value / plain_s
            expected = best_choice([self._model_rates.overall] * most, self._token_cost, drafting_cost)
            if expected.gain > choice.gain:
                self.draft_model.catch_up(tokens, report)
                least_worth = expected.gain * (self._token_cost + drafting_cost)
                model_drafts = self._ask(self.draft_model, tokens, most, least_worth)
                self._unchecked.append((self._model_rates, model_drafts))
                model_choice = self._choose(self._model_rates, model_drafts)
                if model_choice.gain > choice.gain:
                    drafts, choice = model_drafts, model_choice
        self._proposed_count = choice.draft_count
        return [draft.token for draft in drafts[: choice.draft_count]]

    def learn(self, picked: Sequence[int], pass_s: float) -> None:
        """From the pass that checked the last proposal."""
        for rates, drafts in self._unchecked:
            for draft, token in zip(drafts, picked, strict=False):
                rates.record(draft, draft.token == token)
                if draft.token != token:
                    break
        self._passes_since_plain += 1
        if not self._proposed_count:
            self._plain_s.add(pass_s)
            if self._plain_s.value:
                self._passes_since_plain = 0
            self._discount += DRIFT * (1 - self._discount)
            self._model_rates.overall += DRIFT * max(self._model_rates.prior - self._model_rates.overall, 0)
        elif self._plain_s.value:
            cost = max(pass_s / self._plain_s.value - 1, 0.01) / (self._proposed_count + 1)
            if cost > self._token_cost:
                self._discount = 0.0
            self._measured_token_cost.add(cost)

    @property
    def _token_cost(self) -> float:
        measured = self._measured_token_cost.value
        return measured - self._discount * max(measured - self._prior_token_cost, 0)

    def _choose(self, rates: AcceptanceRates, drafts: Sequence[DraftToken]) -> Choice:
        return best_choice([rates.by_level[draft.level] for draft in drafts], self._token_cost)

    def _ask(self, model: Drafter, tokens: Sequence[int], most: int, least_worth: float) -> list[DraftToken]:
        """Draft for as long as the next token is expected to add more than `least_worth` tokens to the answer."""
        drafts, chance_of_all, started = [], 1.0, time.perf_counter()
        for draft in model.drafts(tokens):
            drafts.append(draft)
            chance_of_all *= self._model_rates.by_level[draft.level]
            if len(drafts) == most or chance_of_all * self._model_rates.overall < least_worth:
                break
        if drafts:
            self._drafting_s.add((time.perf_counter() - started) / len(drafts))
        return drafts
