"""The benchmark's results as data. A file holds single runs only; every median and ratio is derived from them here."""

import sys
from pathlib import Path
from statistics import median

import msgspec

VERSION = 1
LEAST_SPECULATION_RATIO = 0.98  # The target of every row that is measured with speculation and without.

# What a run was of. A row's ratio is that of `OWN` to the first of `BASELINES` that it has.
OWN, PLAIN = "colibri_jax", "no speculation"
BASELINES = PEER, RESIDENT, ONE_STREAM = "llama.cpp", "resident", "one stream"


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    ratio: float | None = None  # At least.
    share_of_bound: float | None = None  # At least.
    either: bool = False  # Whether one of those two is enough.
    seconds: float | None = None  # At most.


class Run(msgspec.Struct, frozen=True, omit_defaults=True):
    arm: str
    value: float  # In its row's unit.
    flags: tuple[str, ...] = ()
    figures: dict[str, float | str | None] = {}
    left_out: str = ""  # Why it does not count, if it does not.


class Machine(msgspec.Struct, frozen=True):
    processor: str
    threads: int
    memory_gib: int
    python: str
    jax: str


class Result(msgspec.Struct, frozen=True):
    """One row."""

    commit: str
    date: str  # When it began, in ISO 8601.
    took_s: float
    model: str
    model_bytes: int
    limit_bytes: int | None
    tokens: int
    unit: str
    peer_version: str | None
    target: Target | None
    runs: list[Run]  # In the order in which they ran.

    def counted(self, arm: str) -> list[Run]:
        return [run for run in self.runs if run.arm == arm and not run.left_out]

    def value(self, arm: str) -> float:
        return median(run.value for run in self.counted(arm))

    def figure(self, name: str, runs: list[Run] | None = None) -> float | None:
        """The median of the runs that have it. By default, of those without speculation."""
        values = [run.figures.get(name) for run in (self.counted(PLAIN) if runs is None else runs)]
        numbers = [value for value in values if isinstance(value, int | float)]
        return median(numbers) if numbers else None

    @property
    def baseline(self) -> str | None:
        return next((arm for arm in BASELINES if self.counted(arm)), None)

    @property
    def ratio(self) -> float | None:
        return self.value(OWN) / self.value(self.baseline) if self.baseline else None

    @property
    def speculation_ratio(self) -> float | None:
        return self.value(OWN) / self.value(PLAIN) if self.counted(PLAIN) else None

    @property
    def shortfalls(self) -> list[str]:
        """The targets that it misses."""
        target, missed = self.target or Target(), []
        if target.ratio and (self.ratio or 0) < target.ratio:
            missed.append("ratio")
        if target.share_of_bound and (self.figure("share_of_bound") or 0) < target.share_of_bound:
            missed.append("bound")
        if target.either and len(missed) < 2:
            missed = []
        if target.seconds and self.value(OWN) > target.seconds:
            missed.append("time")
        if (self.speculation_ratio or 1) < LEAST_SPECULATION_RATIO:
            missed.append("speculation")
        return missed


class Results(msgspec.Struct, frozen=True):
    version: int
    machine: Machine
    rows: dict[str, Result]


class _Versioned(msgspec.Struct):
    version: int


def read_results(path: Path) -> Results:
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            sys.exit(f"{path} has results of version {version}, and this reads {VERSION}. Measure into another file.")
        return msgspec.json.decode(data, type=Results)
    except (OSError, msgspec.DecodeError) as error:
        sys.exit(f"Cannot read results from {path}: {error}. experiments.benchmark writes them, with --out.")


def write_results(path: Path, results: Results) -> None:
    """Whole or not at all."""
    part_file = path.with_name(f"{path.name}.part")
    part_file.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")
    part_file.replace(path)
