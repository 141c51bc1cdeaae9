"""Write what happens to each block as JSON Lines. checkpoints/records.md has the format."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from colibri_jax.errors import SettingsError
from colibri_jax.machine.disk import drop_cached, process_read_bytes
from colibri_jax.machine.memory import peak_rss_bytes, rss_bytes
from colibri_jax.notation.sizes import KIB, MIB
from colibri_jax.tiers.native.library import Event, EventKind

log = logging.getLogger(__name__)

VERSION = 2
CACHED_BYTES = 4 * MIB  # After this much has been written, the file's pages are dropped from the page cache.
_READ_EVENTS = {EventKind.UNUSED: "unused", EventKind.FILL: "fill"}
_MOVES: dict[int, tuple[str, str]] = {
    EventKind.EVICT: ("evict", "host"),
    EventKind.DEVICE_EVICT: ("evict", "device"),
    EventKind.PROMOTE: ("promote", "device"),
}
_IDLE = '"req":null,"stage":"idle"'


@dataclass
class _Account:
    seconds: dict[str, float] = field(default_factory=lambda: {"prefill": 0.0, "decode": 0.0})
    compile_s: float = 0.0
    kernel_bytes: int = 0


class Tracer:
    """Notes become lines at the end of a pass: between layers, where the weights have emptied the processor's caches,
    that would take several times as long.

    `describe` gives the keys that name a block. `header` opens the trace, and its `store` tells models apart.

    It is for the driving thread. The host pool notes its own events, on whichever thread, and `take_events` fetches
    those before anything is noted here. `weights_bytes` and `compile_s` ask the engine what it holds now, and how long
    it has compiled so far.
    """

    def __init__(self, path: Path, header: Mapping[str, Any], describe: Callable[[int], Mapping[str, Any]]) -> None:
        self.path = path
        self.take_events: Callable[[], Sequence[Event]] = list
        self.weights_bytes: Callable[[], int] = int
        self.compile_s: Callable[[], float] = float
        self._earlier_peak_bytes = peak_rss_bytes()
        self._notes: list[tuple[Any, ...]] = []  # Each is a function that gives lines, and its arguments.
        try:
            is_continued = _require_own(path, header["store"])
            self._fd: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise SettingsError(f"Cannot write the trace {path}: {error.strerror}. Choose another file.") from error
        self._ending = cache(lambda block: f"{_pairs(describe(block))}}}\n")
        self._tag = f"{secrets.token_hex(3)}-" if is_continued else ""  # It keeps each process's request names apart.
        self._requests = self._tokens = self._cached_bytes = 0
        self._request: str | None = None
        self._accounts: dict[str, _Account] = {}
        self._context, self._kernel_bytes = _IDLE, process_read_bytes()
        self._uses: dict[int, int] = {}
        if is_continued:
            log.info("adding to the trace in %s", path)
            if not _ends_with_newline(path):
                self._notes.append((str, "\n"))
        self._start = {"event": "start", "version": VERSION, **header}
        self._add(self._start)
        self._flush()

    def start_again(self, changes: Mapping[str, Any]) -> None:
        """Begin a new run, with these changes to the header. The peak so far is the earlier run's."""
        self.end_requests()
        self._earlier_peak_bytes = peak_rss_bytes()
        self._add({**self._start, **changes})
        self._flush()

    def new_name(self) -> str:
        self._requests += 1
        return f"q-{self._tag}{self._requests}"

    def begin_request(self) -> None:
        """Begin a request that runs alone, and end any others."""
        self.end_requests()
        self.charge(self.new_name(), "prefill")

    def charge(self, request: str, stage: str, batch: Sequence[str] = ()) -> None:
        """What follows counts for this request, though the others of its batch share it."""
        if request != self._request:
            self._turn_to(request)
        self._stage = stage
        self._batch = f',"batch":{json.dumps(batch, separators=(",", ":"))}' if len(batch) > 1 else ""

    def end_request(self, request: str) -> None:
        self._catch_up()
        if request == self._request:
            self._turn_to(None)
            self._context = _IDLE
        account = self._accounts.pop(request, _Account())
        times = {f"{stage}_ms": round(1000 * seconds, 3) for stage, seconds in account.seconds.items()}
        read = None if self._kernel_bytes is None else account.kernel_bytes
        times["compile_ms"] = round(1000 * account.compile_s, 3)
        self._add({"event": "request", "req": request, **times, "kernel_read_bytes": read, **self._memory()})
        self._flush()

    def end_requests(self) -> None:
        for request in list(self._accounts):
            self.end_request(request)
        self._flush()

    def begin_pass(self, token: int, tokens: int) -> None:
        self._catch_up()
        if not self._request:
            self.begin_request()
        self._context = (
            f'"req":"{self._request}"{self._batch},"stage":"{self._stage}","token":{token},"tokens":{tokens}'
        )
        self._tokens, self._uses, self._started = tokens, {}, time.perf_counter()
        self._compiled_s = self.compile_s()

    def end_pass(self) -> None:
        account = self._accounts[str(self._request)]
        account.seconds[self._stage] += time.perf_counter() - self._started
        account.compile_s += self.compile_s() - self._compiled_s
        self._flush()

    def chosen(self, uses: Mapping[int, int]) -> None:
        """How many of the pass's tokens use each of these blocks. All of them use any other."""
        self._catch_up()
        self._uses = {**self._uses, **uses}

    def resident(self, blocks: Sequence[int], tier: str) -> None:
        if blocks:
            self._catch_up()
            self._notes.append((self._resident, self._context, tuple(blocks), tier, self._uses))

    def moved(self, event: str, block: int, tier: str) -> None:
        self._catch_up()
        self._notes.append((self._moved, self._context, event, block, tier))

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Write nothing of a pass that no user asked for."""
        fd, self._fd, requests = self._fd, None, self._requests
        try:
            yield
        finally:
            self.end_requests()
            self._fd, self._requests = fd, requests

    def close(self) -> None:
        self.end_requests()
        self._stop()

    def _memory(self) -> dict[str, int]:
        """A peak from before the model was loaded, such as that of an import, is not this run's."""
        now, peak = rss_bytes(), peak_rss_bytes()
        own_peak = max(peak, now) if peak > self._earlier_peak_bytes else now
        return {"rss_bytes": now, "peak_rss_bytes": own_peak, "weights_bytes": self.weights_bytes()}

    def _turn_to(self, request: str | None) -> None:
        before, self._kernel_bytes = self._kernel_bytes, process_read_bytes()
        if self._request and before is not None and self._kernel_bytes is not None:
            self._accounts[self._request].kernel_bytes += self._kernel_bytes - before
        if request:
            self._accounts.setdefault(request, _Account())
        self._request = request

    def _catch_up(self) -> None:
        if events := self.take_events():
            self._notes.append((self._pool_events, self._context, events, self._uses))

    def _resident(self, context: str, blocks: Sequence[int], tier: str, uses: Mapping[int, int]) -> str:
        head = _resident_head(context, tier)
        if uses:
            return "".join(f"{head}{uses.get(block, self._tokens)},{self._ending(block)}" for block in blocks)
        return f"{head}{self._tokens},".join(["", *map(self._ending, blocks)])

    def _pool_events(self, context: str, events: Sequence[Event], chosen: Mapping[int, int]) -> str:
        lines, hit_head, hit = [], _resident_head(context, "host"), int(EventKind.HIT)
        for kind, block, stated_uses, is_early, nbytes, read_s, wait_s in events:
            uses, ending = stated_uses or chosen.get(block, self._tokens), self._ending(block)
            if kind == hit:
                lines.append(f"{hit_head}{uses},{ending}")
            elif kind == EventKind.DEVICE_HIT:
                lines.append(f"{_resident_head(context, 'device')}{uses},{ending}")
            elif kind in _MOVES:
                event, tier = _MOVES[kind]
                lines.append(self._moved(context, event, block, tier))
            elif kind == EventKind.MISS:
                how = f'"prefetched":{"true" if is_early else "false"},"uses":{uses}'
                lines.append(f'{{{context},"source":"disk","tier":"disk",{_times(read_s, wait_s)},{how},{ending}')
            else:
                event = _READ_EVENTS[EventKind(kind)]
                lines.append(f'{{"event":"{event}",{context},"read_bytes":{nbytes},{_times(read_s, wait_s)},{ending}')
        return "".join(lines)

    def _moved(self, context: str, event: str, block: int, tier: str) -> str:
        return f'{{"event":"{event}",{context},"tier":"{tier}",{self._ending(block)}'

    def _add(self, record: Mapping[str, Any]) -> None:
        self._notes.append((str, f"{{{_pairs(record)}}}\n"))

    def _flush(self) -> None:
        self._catch_up()
        notes, self._notes = self._notes, []
        if self._fd is None:
            return
        data, done = "".join([note[0](*note[1:]) for note in notes]).encode(), 0
        try:
            while done < len(data):
                done += os.write(self._fd, data[done:])
        except OSError as error:
            with suppress(OSError):  # Cut the file back to its last whole line.
                os.ftruncate(self._fd, os.fstat(self._fd).st_size - (done - data.rfind(b"\n", 0, done) - 1))
            log.warning(
                "Cannot write to %s: %s. The trace ends here, and keeps what it has.", self.path, error.strerror
            )
            self._stop()
            return
        self._cached_bytes += done
        if self._cached_bytes >= CACHED_BYTES:
            self._cached_bytes = 0
            with suppress(OSError):  # A pipe has no pages.
                drop_cached(self._fd)

    def _stop(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def _resident_head(context: str, tier: str) -> str:
    return f'{{{context},"source":"resident","tier":"{tier}","read_ms":0,"wait_ms":0,"prefetched":false,"uses":'


def _times(read_s: float, wait_s: float) -> str:
    return f'"read_ms":{1000 * read_s:.3f},"wait_ms":{1000 * wait_s:.3f}'


def _pairs(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"))[1:-1]


def _require_own(path: Path, store: str) -> bool:
    """Whether the file has lines already. It is added to and never replaced, so they must be of this model."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, suppress(ValueError, AttributeError, RecursionError):
        first = json.loads(file.readline(64 * KIB))
        is_readable = first.get("version") in range(1, VERSION + 1)
        if is_readable and (first.get("event"), first.get("store")) == ("start", store):
            return True
    raise SettingsError(f"{path} exists, and is not a trace of this model. Remove it, or choose another file.")


def _ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"
