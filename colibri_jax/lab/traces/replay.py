"""Run a trace's routing through cache policies, and through Belady's optimum."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import RecordError, SettingsError
from colibri_jax.lab import plots
from colibri_jax.lab.traces.trace_file import ROLES, TraceFile
from colibri_jax.notation import tables
from colibri_jax.notation.sizes import MIB
from colibri_jax.notation.tables import Section, Table, spell
from colibri_jax.settings.fields import size_or_share
from colibri_jax.settings.schema import Plugin, Settings
from colibri_jax.tiers.policies import POLICIES, Policy, Vector, make_policy

USUAL_SIZES = ("5%", "15%", "25%", "33%", "44%", "60%", "75%", "90%")
_MOST_WORTH = np.finfo(np.float64).max


class Visit(NamedTuple):
    """One pass at one stage."""

    stage: slice
    blocks: NDArray[np.intp]
    shares: Vector  # Of the pass's tokens, for each of `blocks`.
    tokens: int
    now: float
    is_counted: bool


@dataclass(frozen=True)
class Recording:
    visits: list[Visit]
    sizes: NDArray[np.int64]  # Of every block that could be cached. All are 1 if the trace gives no bytes.


class Belady(Policy):
    """Evicts the block whose next use is furthest off. That is optimal for blocks of one size, and near it for others.

    A use that is not counted brings its block in for nothing, so there is no point in keeping a block for one.
    """

    def __init__(self, recording: Recording) -> None:
        super().__init__(len(recording.sizes))
        following, worths = np.full(len(recording.sizes), -np.inf), []
        for index, visit in reversed(list(enumerate(recording.visits))):
            worths.append((visit.blocks, following[visit.blocks]))
            following[visit.blocks] = -index if visit.is_counted else -np.inf
        self._worths = reversed(worths)

    def record(self, stage: slice, shares: Vector, tokens: float, now: float) -> None:
        blocks, worth = next(self._worths)
        self.worth[blocks] = worth


@dataclass(frozen=True, repr=False)
class Replay(Table):
    """A row for each size, with each policy's hit rate. In a notebook it shows their plot too."""

    policies: Sequence[str] = ()

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save hit rate against memory, as SVG, PNG or PDF."""
        plots.save(self._figure(), path)

    def sections(self, *only: str) -> Iterator[Section]:
        sizes = [key for key in ("cached_share", "cache_bytes") if self[0][key] is not None]
        rows = [[*(spell(key, row[key]) for key in sizes), *(f"{row[p]:.1%}" for p in self.policies)] for row in self]
        header = [*map(tables.heading, sizes), *self.policies]
        yield Section(self.title, ">" * len(header), [header, *rows], has_header=True)

    def _repr_html_(self) -> str:
        return plots.as_svg(self._figure()) + super()._repr_html_()

    def _figure(self) -> Any:
        is_sized = self[0]["cache_bytes"] is not None
        x = [row["cache_bytes"] / MIB if is_sized else 100 * row["cached_share"] for row in self]
        lines = {name: (x, [100 * row[name] for row in self]) for name in self.policies}
        return plots.lines(lines, "cache, MiB" if is_sized else "blocks cached, %", "hit rate, %")


def replay(trace: TraceFile, policies: Iterable[Plugin], sizes: Sequence[int | str]) -> Replay:
    recording, is_sized = recording_of(trace), bool((trace.uses["bytes"] > 0).all())
    total = int(recording.sizes.sum())
    given = [size_or_share(size) for size in ([sizes] if isinstance(sizes, str | int) else sizes) or USUAL_SIZES]
    if not is_sized and not all(isinstance(size, Fraction) for size in given):
        raise SettingsError(f"{trace.path} does not give its blocks' bytes. Give sizes as percentages, such as 25%.")
    capacities = sorted({int(size * total) if isinstance(size, Fraction) else size for size in given})
    made: dict[str, Policy] = {}
    for choice in (*POLICIES, *([policies] if isinstance(policies, str | type) else policies)):
        policy = make_policy(Settings.parse({"policy": choice}).policy, len(recording.sizes))
        name = type(policy).__name__ if choice not in POLICIES else str(choice)
        while name in (*made, "Belady") and choice not in POLICIES:
            name += "'"
        made[name] = policy
    made["Belady"] = Belady(recording)
    rates = {name: hit_rates(recording, policy, capacities) for name, policy in made.items()}
    rows = [
        {"cached_share": min(size / total, 1), "cache_bytes": size if is_sized else None}
        | {name: own[index] for name, own in rates.items()}
        for index, size in enumerate(capacities)
    ]
    what = "experts" if (trace.uses["expert"] >= 0).any() else "layers"
    stage = "decoding" if trace.uses["decode"].any() else "prefill"
    return Replay(f"Hit rate of the {what} in {stage}", rows, list(made))


def recording_of(trace: TraceFile) -> Recording:
    """The uses of experts, which are evicted before any other block; or of layers, if there are no experts."""
    is_routed = (trace.uses["expert"] >= 0).any()
    uses = trace.uses[trace.uses["expert"] >= 0 if is_routed else trace.uses["role"] == ROLES.index("dense")]
    if not len(uses):
        raise RecordError(f"{trace.path} records no use of a layer, so there is nothing to replay.")
    layer = uses["layer"].astype(np.int64)
    keys = layer << 21 | (uses["expert"] if is_routed else uses["block"].clip(0))
    expert_count = (trace.start.experts or 0) if is_routed else 0
    never_used = (np.unique(layer)[:, None] << 21 | np.arange(expert_count)).ravel()
    every = np.union1d(keys, never_used)
    blocks, owners = np.searchsorted(every, keys), every >> 21
    sizes = np.ones(len(every), np.int64)
    if (trace.uses["bytes"] > 0).all():
        layers, first = np.unique(layer, return_index=True)
        sizes = uses["bytes"][first][np.searchsorted(layers, owners)]
        sizes[blocks] = uses["bytes"]

    # Lines that name neither a token nor a block cannot be told from the next pass's, so each is a visit.
    is_new_pass = (np.diff(uses["req"]) != 0) | (np.diff(uses["token"]) != 0) | (np.diff(layer) < 0)
    is_new_pass |= (np.diff(keys) == 0) | (uses["decode"][1:] != uses["decode"][:-1])
    starts = np.flatnonzero(np.concatenate([[True], is_new_pass | (np.diff(layer) != 0)]))
    now = np.concatenate([[0], np.cumsum(is_new_pass)]) + (layer + 1) / (layer.max() + 3)
    stages = {own: slice(*np.searchsorted(owners, [own, own + 1]).tolist()) for own in np.unique(layer).tolist()}
    shares, counted = uses["uses"] / uses["tokens"], uses["decode"] == uses["decode"].any()
    firsts = zip(*(column[starts].tolist() for column in (layer, uses["tokens"], now, counted)), strict=True)
    spans = map(slice, starts.tolist(), [*starts[1:].tolist(), None])
    visits = [
        Visit(stages[at], blocks[span], shares[span], *rest) for span, (at, *rest) in zip(spans, firsts, strict=True)
    ]
    return Recording(visits, sizes)


def hit_rates(recording: Recording, policy: Policy, capacities: Sequence[int]) -> list[float]:
    """The hit rate by bytes at each capacity. A policy is not told what is cached, so one run serves them all.

    A block passes through the read ring, and stays only if it is worth more than what it would displace.
    """
    sizes, size_of, used = recording.sizes, recording.sizes.tolist(), 0
    hits, free = np.zeros(len(capacities)), list(capacities)
    # For each capacity, a cached block's worth, and infinity for the others. Only what has changed is written.
    ranks, known = np.full((len(capacities), len(sizes)), np.inf), np.full(len(sizes), np.nan)
    for stage, blocks, own_shares, tokens, now, is_counted in recording.visits:
        shares = np.zeros(stage.stop - stage.start)
        shares[blocks - stage.start] = own_shares
        policy.record(stage, shares, tokens, now)
        changed, blocks = np.flatnonzero(policy.worth != known), np.unique(blocks)
        known[changed] = policy.worth[changed]
        ranks[:, changed] = np.where(ranks[:, changed] < np.inf, np.fmin(known[changed], _MOST_WORTH), np.inf)
        found, wanted = (ranks[:, blocks] < np.inf) @ sizes[blocks], int(sizes[blocks].sum())
        if is_counted:
            hits += found
            used += wanted
        ranks[:, blocks] = np.fmin(known[blocks], _MOST_WORTH)
        for index, (own, nbytes) in enumerate(zip(ranks, found.tolist(), strict=True)):
            free[index] -= wanted - nbytes
            while free[index] < 0:
                victim = own.argmin()
                own[victim] = np.inf
                free[index] += size_of[victim]
    return (hits / used).tolist()
