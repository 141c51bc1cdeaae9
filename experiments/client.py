"""A server in a fresh process, and a plain client for it."""

import contextlib
import http.client
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colibri_jax.machine.confine import confined
from experiments.harness import COLIBRI


@dataclass(frozen=True)
class Client:
    port: int
    pid: int

    def send(self, path: str, body: Any = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data)
        return connection

    def call(self, path: str, body: Any = None) -> tuple[int, Any]:
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            data = response.read()
        return response.status, json.loads(data) if "json" in response.headers["content-type"] else data

    def events(self, path: str, body: dict[str, Any]) -> Iterator[tuple[float, Any]]:
        """Each with the time at which it came."""
        with contextlib.closing(self.send(path, body | {"stream": True})) as connection:
            if (response := connection.getresponse()).status != 200:
                raise RuntimeError(f"The server answered {response.status}: {response.read()!r}")
            yield from ((time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {"))


@contextlib.contextmanager
def serving(*arguments: object, limit_bytes: int | None = None) -> Iterator[Client]:
    """It ends by `kill -9`."""
    with (
        tempfile.NamedTemporaryFile() as log,
        confined(limit_bytes) if limit_bytes else contextlib.nullcontext([]) as prefix,
    ):
        process = subprocess.Popen([*prefix, *COLIBRI, "serve", *map(str, arguments), "--port", "0"], stderr=log)
        try:
            while not (ready := re.search(r"^serving .*:(\d+)[,\n]", text := Path(log.name).read_text(), re.MULTILINE)):
                if process.poll() is not None:
                    raise SystemExit(f"The server ended with status {process.returncode}:\n{text}")
                time.sleep(0.05)
            yield Client(int(ready[1]), process.pid)
        finally:
            process.kill()
            process.wait()
