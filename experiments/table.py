"""The benchmark's results as the performance page's table."""

import sys

from experiments.results import LEAST_SPECULATION_RATIO, OWN, PEER, Result, Results, Target

BEGIN, END = "<!-- results: written by experiments.chart from results.json -->", "<!-- end of results -->"
HEADER = (
    *("row", "colibri_jax", "against", "ratio", "target", "met", "speculation"),
    *("share of bound", "hit rate", "Belady's", "llama.cpp's flags"),
)


def cells(name: str, result: Result) -> list[str]:
    baseline, shortfalls = result.baseline, result.shortfalls
    flags = result.counted(PEER)[0].flags if baseline == PEER else ()
    is_judged = result.target or result.speculation_ratio
    return [
        name,
        f"{number(result.value(OWN))} {result.unit}",
        f"{number(result.value(baseline))} {baseline}" if baseline else "",
        f"{result.ratio:.2f}x" if result.ratio else "",
        _target(result.target) if result.target else "",
        f"no: {', '.join(shortfalls)}" if shortfalls else "yes" if is_judged else "",
        f"{result.speculation_ratio:.3f}x" if result.speculation_ratio else "",
        _percent(result.figure("share_of_bound")),
        _percent(result.figure("decode_hit_rate")),
        _percent(result.figure("belady_hit_rate", result.runs)),
        f"`{' '.join(flags)}`" if flags else "",
    ]


def number(value: float) -> str:
    """Three significant digits, or all that lie before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(results: Results) -> str:
    machine, rows = results.machine, results.rows
    peers = sorted({result.peer_version for result in rows.values() if result.peer_version})
    software = ", ".join([f"Python {machine.python}", f"JAX {machine.jax}", *(f"llama.cpp {peer}" for peer in peers)])
    repeats = " or ".join(map(str, sorted({len(result.counted(OWN)) for result in rows.values()})))
    lines = [HEADER, ["---"] * len(HEADER), *(cells(*each) for each in rows.items())]
    return "\n".join(
        [
            f"{machine.processor}, {machine.threads} threads, {machine.memory_gib} GiB; {software}.",
            f"Measured {_origins(results)}. Each figure is a median of {repeats}.",
            "",
            *(f"| {' | '.join(line)} |" for line in lines),
            "",
            "`speculation` is the speed with it as a multiple of that without, and its target is "
            f"{LEAST_SPECULATION_RATIO}x on every row.",
        ]
    )


def with_table(page: str, results: Results) -> str:
    """The page, with what lies between its marks written anew."""
    before, _, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        sys.exit(f"The page has no place for the table. Put these two lines there:\n{BEGIN}\n{END}")
    return f"{before}{BEGIN}\n{markdown(results)}\n\n{END}{after}"


def _origins(results: Results) -> str:
    """Rows are named if they come from different commits."""
    names_by_commit: dict[str, list[str]] = {}
    for name, result in results.rows.items():
        names_by_commit.setdefault(result.commit, []).append(name)
    return "; ".join(
        f"at commit {commit} on {max(results.rows[name].date for name in names)[:10]}"
        + (f" ({', '.join(names)})" if len(names_by_commit) > 1 else "")
        for commit, names in names_by_commit.items()
    )


def _target(target: Target) -> str:
    parts = [
        f"{target.ratio:g}x" if target.ratio else "",
        f"{target.share_of_bound:.0%} of bound" if target.share_of_bound else "",
        f"{target.seconds:g} s" if target.seconds else "",
    ]
    return (" or " if target.either else " and ").join(filter(None, parts))


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
