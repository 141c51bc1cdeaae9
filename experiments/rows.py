"""What the benchmark runs."""

from dataclasses import dataclass, replace
from typing import Literal

from colibri_jax.notation.sizes import MIB
from experiments.results import Target

PROSE = "The history of the bicycle begins in the early nineteenth century, when"
EDITING = (
    "Original:\nThe harbour comittee met on Tuesday to discuss the new ferry timetable. Several residents said that "
    "the first boat leaves to late for people who work on the mainland, and that the last one returns before the "
    "evening train arrives. The operator promissed to study both complaints and to report back in the spring. A vote "
    "on the price of season tickets was put off until the next meeting.\n\nThe same, with its spelling corrected:\n"
)

Flags = tuple[str, ...]

# What llama.cpp may choose from. Repacking copies the weights, so it is killed if they do not fit.
MAPPED = (("--no-repack",),)
RESIDENT = tuple((*repack, "-fa", flash) for repack in ((), ("--no-repack",)) for flash in ("on", "off"))

ALL_STREAMED = "--hot-layers", "0", "--cache-size", "2G", "--preload"
DEEP_LAYERS, DEEP_EXPERTS = 61, 64


@dataclass(frozen=True)
class Row:
    model: str
    limit_bytes: int | None = None
    tokens: int = 32  # Of the answer. With one, the row measures the prompt.
    prompt: str | int = PROSE  # A text, or so many tokens of one.
    context: int = 512
    peer_flags: tuple[Flags, ...] = MAPPED
    with_draft: bool = False
    temperature: float = 0
    kind: Literal["peer", "all-hits", "streams", "start"] = "peer"  # A key of `measuring.MEASURES`.
    target: Target | None = None


_HALF = Row("wide", 3072 * MIB, target=Target(ratio=7, share_of_bound=0.85))
_SHAPE_RESIDENT = Row("qwen4", tokens=128, peer_flags=RESIDENT, temperature=5, target=Target(ratio=1.25))
_SHAPE_HALF = Row("qwen4", 3352 * MIB, 128, temperature=5, target=Target(ratio=5))

ROWS = {
    "all-hits": Row("moe", tokens=256, kind="all-hits", target=Target(ratio=0.95)),
    "all-hits-deep": Row("deep", tokens=432, kind="all-hits", target=Target(ratio=0.85)),
    "moe-most": Row("wide", 5120 * MIB, target=Target(ratio=3)),
    "moe-half": _HALF,
    "moe-quarter": replace(_HALF, limit_bytes=1536 * MIB),
    "dense-cold": Row("dense", 1500 * MIB, target=Target(ratio=6)),
    "dense-cold-draft": Row("dense", 1500 * MIB, with_draft=True),
    "dense-cold-editing": Row("dense", 1500 * MIB, 48, EDITING),
    "moe-resident": Row("moe", tokens=128, peer_flags=RESIDENT, target=Target(ratio=1.5)),
    "wide-resident": Row("wide", tokens=128, peer_flags=RESIDENT, target=Target(ratio=1.5)),
    "dense-resident": Row(
        "dense", tokens=128, peer_flags=RESIDENT, target=Target(ratio=1.35, share_of_bound=0.9, either=True)
    ),
    "depth-8192": Row("moe", None, 128, 8192, 8448, RESIDENT[:2]),
    "prompt": Row("moe", None, 1, 512, 1024, RESIDENT, target=Target(ratio=2)),
    "prompt-cold": Row("wide", 3072 * MIB, 1, 2048, 2304, (*MAPPED, ("--no-repack", "-ub", "2048"))),
    "beyond-ram": Row("huge"),
    # Greedy decoding of random weights soon repeats one token, whose experts any cache would hold.
    "qwen3-30b-shape": Row("shaped", 6144 * MIB, temperature=5),
    "qwen3.8-resident": _SHAPE_RESIDENT,
    "qwen3.8-half": _SHAPE_HALF,
    "deepseek-v4-resident": replace(_SHAPE_RESIDENT, model="deepseek_v4"),
    "deepseek-v4-half": replace(_SHAPE_HALF, model="deepseek_v4", limit_bytes=6883 * MIB),
    "four-streams": replace(_HALF, tokens=48, kind="streams", target=Target(ratio=1.5)),
    "warm-start": Row("moe", tokens=8, kind="start", target=Target(seconds=3)),
}
