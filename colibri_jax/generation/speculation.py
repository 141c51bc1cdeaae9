"""Decide how many guessed tokens a pass should take along.

Every token is still picked from the model's own logits, and a guess counts only if it is the token that was picked.
So guesses change the time of an answer and nothing else, at any temperature.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from colibri_jax.generation.drafters import DRAFT_CHANCES, LOOKUP_CHANCES, DraftModel, Guess, look_up

LEAST_GAIN = 1.05
REMEMBERED_GUESSES = 32  # For each level.
PRIOR_GUESSES = 3  # What a drafter's stated chances weigh.
PLAIN_EVERY = 24  # Passes. One without guesses is what the others are measured against.
FIRST_PLAIN = 8  # Passes for which the planner's estimate of a guess's cost is taken on trust.
DRIFT = 1 / 512  # Towards hope, for each pass without guesses, so that a loss is not believed forever.


class Odds:
    """How often a drafter's guesses of each level have been right."""

    def __init__(self, chances: Sequence[float]) -> None:
        self.chances = list(chances)
        self.usual = self.hope = sum(chances) / len(chances)  # Of a guess whose level is not known yet.
        self._counts = [PRIOR_GUESSES] * len(chances)

    def score(self, guess: Guess, is_right: bool) -> None:
        self._counts[guess.level] = count = min(self._counts[guess.level] + 1, REMEMBERED_GUESSES)
        self.chances[guess.level] += (is_right - self.chances[guess.level]) / count
        self.usual += (is_right - self.usual) / REMEMBERED_GUESSES


class Timing:
    """A running mean that passes over its first value, which includes compiling, and distrusts a sudden leap."""

    def __init__(self, value: float = 0.0) -> None:
        self.value, self._count = value, 0

    def add(self, value: float) -> None:
        self._count += 1
        if self._count > 1:
            value = min(value, 2 * self.value + 0.1 * value) if self.value else value
            self.value += (value - self.value) / (min(self._count, 6) if self.value else 1)


class Bet(NamedTuple):
    gain: float  # Expected tokens for each unit of time. A pass without guesses has one for one.
    guessed: int


def best_bet(chances: Sequence[float], token_cost: float, draft_cost: float = 0.0) -> Bet:
    """A guess counts only if all before it were right. Taking any costs about one token more than their number."""
    best, expected, reach = Bet(LEAST_GAIN, 0), 1.0, 1.0
    for count, chance in enumerate(chances, 1):
        reach *= chance
        expected += reach
        best = max(best, Bet(expected / (1 + (count + 1) * token_cost + count * draft_cost), count))
    return best


class Speculator:
    """Costs are in passes without guesses. `token_cost` is a first estimate of what each further token adds."""

    def __init__(self, token_cost: float, draft: DraftModel | None = None) -> None:
        self.draft, self._hoped_cost = draft, token_cost
        self._plain_s, self._draft_s, self._token_cost = Timing(), Timing(), Timing(token_cost)
        self._doubt = 0.0  # The share of the measured cost's excess over the hoped one that is not believed.
        self._lookup_odds, self._draft_odds = Odds(LOOKUP_CHANCES), Odds(DRAFT_CHANCES)
        self._open: list[tuple[Odds, list[Guess]]] = []
        self._guessed = self._since_plain = 0

    def propose(self, tokens: Sequence[int], most: int, report: Callable[[float], None]) -> list[int]:
        """Up to `most` tokens to follow `tokens`. `report` may raise to cancel."""
        most *= self._since_plain < (PLAIN_EVERY if self._plain_s.value else FIRST_PLAIN)
        guesses = look_up(tokens, most + 1)  # Those that stay behind are scored all the same, which costs nothing.
        self._open = [(self._lookup_odds, guesses)]
        bet = self._bet(self._lookup_odds, guesses[:most])
        draft_cost = self._draft_s.value / self._plain_s.value if self._plain_s.value else 0
        hoped = best_bet([self._draft_odds.usual] * most, self._cost, draft_cost)
        if most and self.draft and self._plain_s.value and hoped.gain > bet.gain:
            self.draft.catch_up(tokens, report)
            drafted = self._ask(self.draft, tokens, most, hoped.gain * (self._cost + draft_cost))
            self._open.append((self._draft_odds, drafted))
            if (other := self._bet(self._draft_odds, drafted)).gain > bet.gain:
                guesses, bet = drafted, other
        self._guessed = bet.guessed
        return [guess.token for guess in guesses[: bet.guessed]]

    def learn(self, picked: Sequence[int], pass_s: float) -> None:
        """From the pass that took the last proposal."""
        for odds, guesses in self._open:
            for guess, token in zip(guesses, picked, strict=False):
                odds.score(guess, guess.token == token)
                if guess.token != token:
                    break
        self._since_plain += 1
        if not self._guessed:
            self._plain_s.add(pass_s)
            if self._plain_s.value:
                self._since_plain = 0
            self._doubt += DRIFT * (1 - self._doubt)
            self._draft_odds.usual += DRIFT * max(self._draft_odds.hope - self._draft_odds.usual, 0)
        elif self._plain_s.value:
            cost = max(pass_s / self._plain_s.value - 1, 0.01) / (self._guessed + 1)
            self._doubt *= cost <= self._cost
            self._token_cost.add(cost)

    @property
    def _cost(self) -> float:
        return self._token_cost.value - self._doubt * max(self._token_cost.value - self._hoped_cost, 0)

    def _bet(self, odds: Odds, guesses: Sequence[Guess]) -> Bet:
        return best_bet([odds.chances[guess.level] for guess in guesses], self._cost)

    def _ask(self, draft: DraftModel, tokens: Sequence[int], most: int, price: float) -> list[Guess]:
        """Guesses for as long as the next one is expected to add more tokens than `price`."""
        guesses, reach, started = [], 1.0, time.perf_counter()
        for guess in draft.guesses(tokens):
            guesses.append(guess)
            reach *= self._draft_odds.chances[guess.level]
            if len(guesses) == most or reach * self._draft_odds.usual < price:
                break
        if guesses:
            self._draft_s.add((time.perf_counter() - started) / len(guesses))
        return guesses
