"""Several hosts on this machine, each with too little memory for the model, beside one such host alone.

python -m experiments.hosts granite-x8.gguf

Each process gets a cgroup with a part of what the model needs whole, and a part of the cores. They talk over loopback.
"""

import argparse
import socket
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from colibri_jax.machine.cpu import thread_count
from colibri_jax.notation.sizes import format_size
from experiments import harness
from experiments.rows import PROSE

HEADER = "hosts", "limit for each", "tok/s", "missed while decoding", "read for the request", "same bits"
REQUEST = "--raw", "--prompt", PROSE, "--context", 512, "--max-tokens", 64, "--ignore-eos", "--no-speculation"


def answer(model: Path, hosts: int, limit_bytes: int | None) -> dict[str, Any]:
    harness.evict(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        together = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-hosts", hosts
    command = "run", model, *REQUEST, "--threads", max(thread_count() // hosts, 1), *together * (hosts > 1)
    with ThreadPoolExecutor(hosts) as pool:
        others = [
            pool.submit(harness.run, [*harness.COLIBRI, *command, "--host-index", index], limit_bytes)
            for index in range(1, hosts)
        ]
        found = harness.colibri(*command, limit_bytes=limit_bytes)
    if failed := [other.result().stderr for other in others if other.result().returncode]:
        sys.exit(failed[0])
    return found


def rows(model: Path, counts: Sequence[int], share: float) -> Iterator[Sequence[object]]:
    whole = answer(model, 1, None)
    limit = int(share * whole["peak_rss_bytes"])
    for hosts, own_limit, found in (1, None, whole), *((each, limit, answer(model, each, limit)) for each in counts):
        sizes = (format_size(found[key]) for key in ("decode_missed_bytes", "disk_read_bytes"))
        is_same = "yes" if found["logprobs"] == whole["logprobs"] else "NO"
        yield hosts, format_size(own_limit) if own_limit else "none", f"{found['decode_tok_s']:.3g}", *sizes, is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="An MoE model that fits this machine's memory.")
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--share", type=float, default=0.6, help="Of the peak memory of the model whole.")
    given = parser.parse_args()
    harness.print_table(HEADER, rows(given.model, given.hosts, given.share))


if __name__ == "__main__":
    main()
