"""Read a trace into columns. Its lines need only `req`, `layer`, `source`, `read_ms` and `stage`."""

import logging
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import RecordError
from colibri_jax.notation.sizes import KIB
from colibri_jax.tiers.trace import VERSION

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 64 * KIB
MAX_BAD_START = 100  # A file that opens with this many bad lines is no trace.
BATCH_LINES = 1 << 15
ROLES = ("dense", "expert", "embedding", "output")
STAGES = ("prefill", "decode")

_Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 20)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, lt=1 << 50)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]

# What a line leaves out is -1.
USE = np.dtype(
    [
        *((name, np.int32) for name in ("req", "layer", "expert", "block", "token", "tokens", "uses")),
        ("bytes", np.int64),
        ("read_ms", np.float64),
        ("wait_ms", np.float64),
        ("role", np.int8),
        *((name, np.bool_) for name in ("decode", "disk", "prefetched")),
    ]
)


class Planned(msgspec.Struct):
    weights_bytes: _Bytes = 0
    runtime_bytes: _Bytes = 0
    draft_bytes: _Bytes = 0
    kv_bytes: _Bytes = 0
    gpu_budget_bytes: _Bytes = 0
    shares: _Count = 1


class Line(msgspec.Struct, gc=False):
    """A trace that went through a data frame has null for each key that a line lacked, and 7.0 for 7."""

    event: str | None = None
    req: str | int | None = None
    layer: Annotated[int, msgspec.Meta(ge=-1, le=4096)] | None = None
    source: Literal["disk", "resident"] | None = None
    stage: Literal["prefill", "decode", "idle"] | None = None
    read_ms: _Time | None = None
    wait_ms: _Time | None = None
    role: Literal["dense", "expert", "embedding", "output"] | None = None
    expert: Annotated[int, msgspec.Meta(ge=0, lt=4096)] | None = None
    block: _Index | None = None
    bytes: _Bytes | None = None
    token: _Count | None = None
    tokens: _Count | None = None
    uses: _Count | None = None
    prefetched: bool | float | None = None
    # Of events.
    read_bytes: _Bytes | None = None
    prefill_ms: _Time | None = None
    decode_ms: _Time | None = None
    compile_ms: _Time | None = None
    kernel_read_bytes: _Bytes | None = None
    rss_bytes: _Bytes | None = None
    peak_rss_bytes: _Bytes | None = None
    weights_bytes: _Bytes | None = None
    budget_bytes: _Bytes | None = None
    reader: str | None = None
    one_call: bool | float | None = None
    is_encoder: bool | float | None = None
    plan: Planned | None = None
    version: int | None = None
    prefer_cached: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    model: str | None = None
    experts: Annotated[int, msgspec.Meta(ge=0, le=4096)] | None = None


@dataclass
class Request:
    name: str
    start: Line  # Of the run that made it.
    ending: Line | None = None  # With its times and the kernel's count. A request that was cut off has none.
    unused_bytes: int = 0
    filled_bytes: int = 0
    event_read_ms: float = 0.0
    event_wait_ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))


@dataclass
class TraceFile:
    path: Path
    uses: NDArray[Any] = field(default_factory=lambda: np.empty(0, USE))
    requests: list[Request] = field(default_factory=list)
    start: Line = field(default_factory=Line)
    events: dict[str, int] = field(default_factory=dict)
    skipped_lines: int = 0


def read_trace_file(path: Path) -> TraceFile:
    """A bad line, such as a last one that was cut off, is skipped with a warning."""
    reader = _Reader(TraceFile(path))
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            reader.read(file)
    except OSError as error:
        raise RecordError(f"Cannot read the trace {path}: {error.strerror}.") from error
    trace = reader.trace
    if not len(trace.uses):
        cause = f" {reader.first_fault} A trace is UTF-8 text with one JSON object on each line."
        raise RecordError(f"{path} records no use of a block.{cause if trace.skipped_lines else ''}")
    if trace.skipped_lines:
        more = f", as are {trace.skipped_lines - 1} more" if trace.skipped_lines > 1 else ""
        log.warning("%s: %s It is skipped%s; the rest is analysed.", path, reader.first_fault, more)
    return trace


class _Reader:
    def __init__(self, trace: TraceFile) -> None:
        self.trace, self.first_fault = trace, ""
        self._numbers: dict[str | int, int] = {}

    def read(self, file: TextIO) -> None:
        decode, batches, rows = msgspec.json.Decoder(Line, strict=False).decode, [], []
        for number, text in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
            try:
                if (line := decode(text)).event is None:
                    rows.append(self._use(line))
                else:
                    self._event(line)
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                self._skip(number, text, error)
                if self.trace.skipped_lines >= MAX_BAD_START and not self.trace.requests:
                    break
            if len(rows) == BATCH_LINES:
                batches.append(np.array(rows, USE))
                rows = []
        self.trace.uses = np.concatenate([*batches, np.array(rows, USE)])

    def _use(self, line: Line) -> tuple[Any, ...]:
        if line.req is None or line.layer is None or line.source is None or line.stage not in STAGES:
            raise ValueError("a use needs req, layer, source, and a stage of prefill or decode")
        read_ms = line.read_ms or 0
        return (
            self._request(line.req),
            line.layer,
            -1 if line.expert is None else line.expert,
            -1 if line.block is None else line.block,
            -1 if line.token is None else line.token,
            line.tokens or 1,
            line.uses or 1,
            -1 if line.bytes is None else line.bytes,
            read_ms,
            read_ms if line.wait_ms is None else line.wait_ms,
            ROLES.index(line.role) if line.role else line.expert is not None,
            line.stage == "decode",
            line.source == "disk",
            bool(line.prefetched),
        )

    def _event(self, line: Line) -> None:
        trace, name = self.trace, str(line.event)
        trace.events[name] = trace.events.get(name, 0) + 1
        if name == "start":
            if (line.version or 0) > VERSION:
                raise RecordError(f"{trace.path} is a trace of version {line.version}. Upgrade colibri_jax to read it.")
            trace.start = line
        elif line.req is not None and name in ("request", "unused", "fill"):
            request = trace.requests[self._request(line.req)]
            if name == "request":
                request.ending = line
            elif name == "unused":
                request.unused_bytes += line.read_bytes or 0
            else:
                request.filled_bytes += line.read_bytes or 0
            if line.stage in STAGES:
                request.event_read_ms += line.read_ms or 0
                request.event_wait_ms[line.stage] += line.wait_ms or 0

    def _request(self, name: str | int) -> int:
        if (number := self._numbers.get(name)) is None:
            number = self._numbers[name] = len(self._numbers)
            self.trace.requests.append(Request(str(name), self.trace.start))
        return number

    def _skip(self, number: int, text: str, error: Exception) -> None:
        if len(text) == MAX_LINE_CHARACTERS:
            raise RecordError(f"{self.trace.path}, line {number} has over {len(text)} characters. It is not a trace.")
        if text.strip():
            is_cut = not text.endswith("\n") and not text.rstrip().endswith("}") and text.startswith("{")
            fault = "was cut off" if is_cut else f"is not valid ({error!s:.200})"
            self.first_fault = self.first_fault or f"Line {number} {fault}."
            self.trace.skipped_lines += 1
