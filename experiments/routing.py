"""Replay a model's real routing through each cache policy, and through Belady's optimum.

python -m experiments.routing granite.gguf
"""

import argparse
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import numpy as np

import colibri_jax
from colibri_jax.tiers.policies import POLICIES, Lru, Policy, Vector
from experiments import harness

PROMPTS = (
    "Write a story about a lighthouse keeper who finds a map.",
    "Write a Python class for a priority queue, with comments.",
    "请介绍一下中国古代的四大发明。",
    "Solve step by step: a train goes 240 km at 80 km/h and returns at 60 km/h. What is its mean speed?",
)


class Visit(NamedTuple):
    """What the engine told its policy about one stage."""

    stage: slice
    shares: Vector
    tokens: int
    now: float

    @property
    def blocks(self) -> list[int]:
        return (np.flatnonzero(self.shares) + self.stage.start).tolist()


class Recording(NamedTuple):
    visits: list[Visit]  # Of the stages that every token does not use whole, or of all cold ones in a dense model.
    block_bytes: list[int]


def record(model: str, prompts: Sequence[str], tokens: int, raw: bool = False) -> Recording:
    visits: list[Visit] = []

    class Recorder(Lru):
        def record(self, *visit: object) -> None:
            visits.append(Visit(*visit))
            super().record(*visit)

    settings = {"hot_layers": 0, "cache_size": "1G", "context": 1024, "speculation": False, "heat_profile": False}
    with mock.patch.dict(POLICIES, lru=Recorder), colibri_jax.load(model, policy="lru", **settings) as loaded:
        for prompt in prompts:
            loaded.generate(prompt, raw=raw, max_tokens=tokens, ignore_eos=True)
        blocks = loaded._engine.store.outline.blocks
    routed = [visit for visit in visits if blocks[visit.stage.start].role == "expert"]
    return Recording(routed or visits, [block.nbytes for block in blocks])


class Belady:
    """Gives up the block whose next use is last. That is optimal for blocks of one size, and near it for these."""

    def __init__(self, recording: Recording) -> None:
        self.worth = np.zeros(len(recording.block_bytes))
        self._uses: list[list[int]] = [[] for _ in recording.block_bytes]
        for index, visit in enumerate(recording.visits):
            for block in visit.blocks:
                self._uses[block].append(index)

    def record(self, *visit: object) -> None:
        for block in Visit(*visit).blocks:
            heapq.heappop(uses := self._uses[block])
            self.worth[block] = -uses[0] if uses else -np.inf


def missed_share(recording: Recording, policy: Policy, capacity_bytes: float) -> float:
    """Of the bytes that decoding used. Prompts pass through the cache too, and are not counted."""
    sizes, cached = np.array(recording.block_bytes), np.zeros(len(recording.block_bytes), bool)
    used = missed = held = 0
    for visit in recording.visits:
        policy.record(*visit)
        misses = [block for block in visit.blocks if not cached[block]]
        for block in misses:
            held += sizes[block]
            while held > capacity_bytes:
                victim = np.where(cached, policy.worth, np.inf).argmin()
                cached[victim], held = False, held - sizes[victim]
            cached[block] = True
        if visit.tokens == 1:
            used, missed = used + sizes[visit.blocks].sum(), missed + sizes[misses].sum()
    return missed / used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=96, help="To decode for each prompt.")
    arguments = parser.parse_args()
    recording = record(arguments.model, PROMPTS, arguments.tokens)
    stages = {visit.stage.start: visit.stage for visit in recording.visits}
    total_bytes = sum(sum(recording.block_bytes[stage]) for stage in stages.values())
    policies: dict[str, Callable[[int], Policy]] = {**POLICIES, "Belady": lambda _: Belady(recording)}

    def row(share: float) -> list[str]:
        made = (make(len(recording.block_bytes)) for make in policies.values())
        return [f"{share:.0%}", *(f"{1 - missed_share(recording, policy, share * total_bytes):.1%}" for policy in made)]

    harness.print_table(["share cached", *policies], map(row, (0.05, 0.15, 0.25, 0.33, 0.44, 0.6, 0.75)))


if __name__ == "__main__":
    main()
