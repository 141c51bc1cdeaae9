"""What each hostile request or model file costs, under a memory limit, and what it costs another client.

python -m experiments.hostile granite.gguf --memory 1G

A model that reads pictures is sent costly ones too.
"""

import argparse
import base64
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import psutil

from colibri_jax.notation.sizes import MIB, parse_size
from colibri_jax.store.locate import locate
from colibri_jax.store.manifest import MANIFEST, write_manifest
from experiments.client import Client, serving
from experiments.harness import print_table, run
from experiments.hostile_inputs import COSTLY_MODELS, COSTLY_PICTURES, COSTLY_SCHEMAS, LOOP, REPEAT, TRAPS

CHAT, CONTEXT = "/v1/chat/completions", 512
LOOK_EVERY_S = 0.01
PLAN_AND_PEAK = """
from colibri_jax.cli.main import main
from colibri_jax.machine.memory import peak_rss_bytes
status = main()
print(peak_rss_bytes())
raise SystemExit(status)
"""


@contextmanager
def with_traps(model: Path) -> Iterator[Path]:
    """The model's store, linked into another folder, with `TRAPS` before its chat template."""
    store = locate(model).open()
    with tempfile.TemporaryDirectory(dir=store.path.parent) as folder:
        copy = shutil.copytree(store.path, Path(folder, "store"), copy_function=os.link)
        (copy / MANIFEST).unlink()
        text = replace(store.manifest.text, chat_template=TRAPS + store.manifest.text.chat_template)
        write_manifest(copy, replace(store.manifest, text=text))
        yield copy


def held_bytes(pid: int) -> int:
    """A process's RSS, and what its children hold besides the code that they share with it."""
    total = 0
    with suppress(psutil.Error):
        total += (process := psutil.Process(pid)).memory_info().rss
        for child in process.children():
            with suppress(psutil.Error):
                memory = child.memory_info()
                # Until a child runs its own program, it shows its parent's memory.
                total += memory.rss - memory.shared if "-c" in child.cmdline() else 0
    return total


@contextmanager
def watching(pid: int, every_s: float = LOOK_EVERY_S) -> Iterator[list[int]]:
    """Samples of `held_bytes`."""
    samples, stopped = [held_bytes(pid)], threading.Event()

    def watch() -> None:
        while not stopped.wait(every_s):
            samples.append(held_bytes(pid))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        stopped.set()
        thread.join()


def chat_body(text: str = "Why is the sky blue?", **options: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "temperature": 0, **options}


def costly_schema(name: str, client: Client) -> list[int]:
    wanted = {"type": "json_schema", "json_schema": {"schema": COSTLY_SCHEMAS[name]}}
    return [client.call(CHAT, chat_body(response_format=wanted))[0]]


def costly_template(word: str, client: Client) -> list[int]:
    return [client.call(CHAT, chat_body(word))[0]]


def costly_picture(data: bytes, client: Client) -> list[int]:
    part = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}
    return [client.call(CHAT, chat_body(messages=[{"role": "user", "content": [part]}]))[0]]


def beside_stalled_uploads(client: Client) -> list[int]:
    """The status of a small request."""
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {4 * MIB}\r\n\r\n".encode()
    with ExitStack() as closing:
        for _ in range(3):
            connection = closing.enter_context(socket.create_connection(("127.0.0.1", client.port)))
            with suppress(OSError):  # It may be refused itself, beside other large uploads.
                connection.sendall(head + b" " * (4 * MIB - 1))
        return [client.call(CHAT, chat_body())[0]]


def largest_responses(client: Client, count: int = 4) -> list[int]:
    """Each scores 13 prompts with 20 alternatives for each token, which is near the limit of 32 MiB."""
    body = {"prompt": [[100 + number] * 450 for number in range(13)], "echo": True, "logprobs": 20, "max_tokens": 0}
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: client.call("/v1/completions", body)[0], range(count)))


REQUESTS: dict[str, tuple[Callable[[Client], list[int]], int]] = {
    "a schema with a chain of 3,200 references": (partial(costly_schema, "references"), 400),
    "a pattern of a billion letters": (partial(costly_schema, "repeats"), 400),
    "a schema with 8,000 optional properties": (partial(costly_schema, "properties"), 400),
    "a template with two loops of 99,999": (partial(costly_template, LOOP), 400),
    "a template with a text of 700 MB": (partial(costly_template, REPEAT), 400),
    "a small request beside three stalled uploads": (beside_stalled_uploads, 200),
    "four of the largest responses at once": (largest_responses, 200),
}


@contextmanager
def bystander(client: Client) -> Iterator[list[float]]:
    """The times of the tokens of a stream that keeps to a schema, until the `with` block or the context ends."""
    times, stopped = list[float](), threading.Event()
    wanted = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "array", "items": {"const": 7}, "minItems": 999}},
    }

    def follow() -> None:
        for at, _ in client.events(CHAT, chat_body(max_tokens=CONTEXT, response_format=wanted)):
            times.append(at)
            if stopped.is_set():
                return

    (thread := threading.Thread(target=follow)).start()
    while len(times) < 2 and thread.is_alive():
        time.sleep(LOOK_EVERY_S)
    try:
        yield times
    finally:
        stopped.set()
        thread.join()


def request_rows(model: Path, memory: int, failures: list[str]) -> Iterator[tuple[object, ...]]:
    flags = "--context", CONTEXT, "--batch-size", 4, "--memory", memory, "--no-speculation"
    with with_traps(model) as store, serving(store, *flags, limit_bytes=memory) as client:
        cases = {"none": (lambda _: time.sleep(2) or [], 0)} | REQUESTS
        if "read_images" in client.call("/v1/models")[1]["data"][0]["abilities"]:
            cases |= {name: (partial(costly_picture, make()), 400) for name, make in COSTLY_PICTURES.items()}
        for name, (send, expected) in {"warming up": (beside_stalled_uploads, 200), **cases}.items():
            with bystander(client) as times, watching(client.pid) as samples:
                started = time.perf_counter()
                statuses, took_s = send(client), time.perf_counter() - started
            if set(statuses) - {expected} or max(samples) > memory:
                failures.append(name)
            pause_s = max(later - earlier for earlier, later in pairwise(times))
            if name in cases:
                yield (
                    name,
                    statuses[0] if statuses else "",
                    f"{took_s:.1f} s",
                    f"{max(samples) >> 20} MiB",
                    f"{pause_s:.2f} s",
                )


def file_rows(memory: int, failures: list[str]) -> Iterator[tuple[object, ...]]:
    for name, write in COSTLY_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model, started = write(Path(folder)), time.perf_counter()
            done = run([sys.executable, "-c", PLAN_AND_PEAK, "plan", model], memory)
        if done.returncode != 1 or not done.stderr.splitlines()[-1].startswith("colibri: "):
            failures.append(name)
        yield name, "refused", f"{time.perf_counter() - started:.1f} s", f"{int(done.stdout) >> 20} MiB", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--memory", type=parse_size, default="1G", help="The budget, and a cgroup's limit.")
    arguments, failures = parser.parse_args(), list[str]()
    header = "input", "outcome", "time", "peak", "longest pause of another stream"
    rows = chain(request_rows(arguments.model, arguments.memory, failures), file_rows(arguments.memory, failures))
    print_table(header, rows)
    sys.exit(f"Not as it should be: {'; '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
