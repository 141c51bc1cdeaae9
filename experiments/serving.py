"""The server: what batching gains, how soon a follow-up starts, and what other requests cost a stream.

python -m experiments.serving --moe granite.gguf --wide granite-x8.gguf --dense smol.gguf
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from colibri_jax.store.files import forget_tree
from experiments.client import Client, serving
from experiments.harness import evict, print_table, text_of
from experiments.rows import PROSE, ROWS, Row

PROMPTS = (
    PROSE,
    "def merge_sorted(left, right):\n    # Merge two sorted lists into one",
    "Pour faire une bonne soupe à l'oignon, il faut d'abord",
    "The patient presented with fever and a persistent cough, and the doctor",
)
TOKENS = ROWS["four-streams"].tokens
CONVERSATION_TOKENS = 4000


def token_times(client: Client, prompt: str, tokens: int = TOKENS) -> list[float]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return [at for at, chunk in client.events("/v1/completions", body) if chunk["choices"][0]["logprobs"]]


def total_rates(client: Client, streams: int) -> tuple[float, float]:
    """All prompts, so many at a time. Tokens a second from each wave's first token on, and from its request on."""
    decoding_s, started = 0.0, time.perf_counter()
    for first in range(0, len(PROMPTS), streams):
        with ThreadPoolExecutor(streams) as pool:
            times = list(pool.map(lambda prompt: token_times(client, prompt), PROMPTS[first : first + streams]))
        decoding_s += max(map(max, times)) - min(map(min, times))
    return len(PROMPTS) * (TOKENS - 1) / decoding_s, len(PROMPTS) * TOKENS / (time.perf_counter() - started)


def fresh_total_rates(model: Path, row: Row, streams: int) -> tuple[float, float]:
    """The one stream has a server that is planned for one, and so more memory for weights."""
    evict(model)
    flags = "--context", row.context, "--batch-size", streams, "--no-speculation"
    with serving(model, *flags, limit_bytes=row.limit_bytes) as client:
        return total_rates(client, streams)


def batching(models: dict[str, Path], repeats: int) -> Iterator[Sequence[object]]:
    for name in "dense-cold", "moe-half":
        row, rates = ROWS[name], {1: [], 4: []}
        for streams in [1, 4] * repeats:
            rates[streams].append(fresh_total_rates(models[row.model], row, streams))
        (one, one_whole), (four, four_whole) = (map(median, zip(*each, strict=True)) for each in rates.values())
        yield name, f"{one:.2f}", f"{four:.2f}", f"{four / one:.2f}x", f"{four_whole / one_whole:.2f}x"


def follow_ups(models: dict[str, Path], repeats: int) -> Iterator[Sequence[object]]:
    model, times = models["moe"], []
    text = text_of(model, CONVERSATION_TOKENS)

    def turn(client: Client, messages: list[dict[str, str]], question: str) -> float:
        messages.append({"role": "user", "content": question})
        started = time.perf_counter()
        events = list(client.events("/v1/chat/completions", {"messages": messages, "max_tokens": 24, "temperature": 0}))
        answer = "".join(chunk["choices"][0]["delta"].get("content", "") for _, chunk in events)
        messages.append({"role": "assistant", "content": answer})
        return events[0][0] - started

    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=model.parent) as folder:
            flags, messages = (model, "--context", CONVERSATION_TOKENS + 512, "--sessions", folder), []
            with serving(*flags) as client:
                own = [
                    turn(client, messages, f"{text}\n\nWhat is this about?"),
                    turn(client, messages, "Who is it for?"),
                ]
            forget_tree(Path(folder))
            with serving(*flags) as client:
                times.append([*own, turn(client, messages, "Name one thing that it explains.")])
    first, *later = map(median, zip(*times, strict=True))
    yield "first turn", f"{first:.2f} s", ""
    for name, seconds in zip(("follow-up", "follow-up after kill -9"), later, strict=True):
        yield name, f"{seconds:.2f} s", f"{first / seconds:.0f}x"


def disturbance(models: dict[str, Path], repeats: int) -> Iterator[Sequence[object]]:
    """A second client sends its next request as soon as it has an answer, from this same machine."""
    text = text_of(models["moe"], CONVERSATION_TOKENS)
    loads: dict[str, Callable[[Client], object]] = {
        "tokenizing 4,000 tokens": lambda client: client.call("/tokenize", {"prompt": text}),
        "/metrics and /status": lambda client: (client.call("/metrics"), client.call("/status")),
    }

    def token_s(client: Client, tokens: int, load: Callable[[Client], object] | None) -> float:
        done = threading.Event()

        def disturb() -> None:
            while load and not done.is_set():
                load(client)

        (thread := threading.Thread(target=disturb)).start()
        times = token_times(client, PROSE, tokens)
        done.set()
        thread.join()
        return (times[-1] - times[0]) / (tokens - 1)

    for name, tokens in ("moe-resident", 256), ("moe-half", 32):
        row = ROWS[name]
        with serving(models[row.model], "--context", 512, "--no-speculation", limit_bytes=row.limit_bytes) as client:
            token_s(client, tokens, None)
            shares = {kind: [] for kind in loads}
            for _, (kind, load) in product(range(repeats), loads.items()):
                before, during, after = (token_s(client, tokens, each) for each in (None, load, None))
                shares[kind].append(1 - (before + after) / 2 / during)
        for kind, lost in shares.items():
            yield name, kind, f"{median(lost):.0%}"


PARTS = {
    "batching": (batching, ("row", "one stream, tok/s", "four, tok/s", "ratio", "with the prompts' time")),
    "follow-up": (follow_ups, ("request", "to the first token", "sooner by")),
    "disturbance": (disturbance, ("row", "the other client", "the stream loses")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "moe", "wide", "dense":
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for measure, header in map(PARTS.get, arguments.parts):
        print_table(header, measure(vars(arguments), arguments.repeats))
        print()


if __name__ == "__main__":
    main()
