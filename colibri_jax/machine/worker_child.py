"""What runs in a `Worker`'s process. It imports little, since its memory counts toward the budget."""

import enum
import os
import pkgutil
import resource
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

OUT_OF_MEMORY = 3  # An exit status.
STACK_BYTES = 8 << 20


class Limits(NamedTuple):
    """Of one call. Processor time, unlike the clock's, does not depend on how busy the machine is."""

    processor_s: float
    memory_bytes: int  # Beyond what the process held when it had started. Only Linux enforces it.


class Reply(enum.Enum):
    RETURNED = enum.auto()
    RAISED = enum.auto()
    ASKED = enum.auto()


def serve(connection: Connection) -> None:
    """Until the parent closes the connection, or ends."""

    def ask(question: Any) -> Any:
        connection.send((Reply.ASKED, question))
        return connection.recv()

    service = _start(connection, ask)
    started_bytes = _data_bytes()
    while True:
        _set_limit(resource.RLIMIT_DATA, None)  # The request itself is of a size that the parent has held.
        limits, method, arguments = connection.recv()
        if started_bytes:
            _set_limit(resource.RLIMIT_DATA, started_bytes + limits.memory_bytes)
        signal.setitimer(signal.ITIMER_PROF, limits.processor_s)  # Its signal ends the process, even in native code.
        connection.send(_outcome(getattr(service, method), arguments))
        signal.setitimer(signal.ITIMER_PROF, 0)
        del arguments


def _start(connection: Connection, ask: Any) -> Any:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all processes, while requests may finish.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _set_limit(resource.RLIMIT_CORE, 0)
    _set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    path, arguments = connection.recv()
    service = pkgutil.resolve_name(path)(ask, *arguments)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # From now on, the parent has the words for a crash.
    connection.send((Reply.RETURNED, None))
    return service


def _outcome(method: Any, arguments: tuple[Any, ...]) -> tuple[Reply, Any]:
    try:
        return Reply.RETURNED, method(*arguments)
    except MemoryError:
        raise
    except Exception as error:
        return Reply.RAISED, error


def _set_limit(kind: int, value: int | None) -> None:
    """Set the soft limit to `value`, or to the hard limit if that is lower or `value` is None."""
    hard = resource.getrlimit(kind)[1]
    if value is None or (hard != resource.RLIM_INFINITY and value > hard):
        value = hard
    resource.setrlimit(kind, (value, hard))


def _data_bytes() -> int | None:
    """What `RLIMIT_DATA` is compared with. The module of `proc_bytes` would bring psutil into each worker."""
    if sys.platform != "linux":
        return None
    return 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmData:")[2].split()[0])


def main() -> None:
    try:
        serve(Connection(int(sys.argv[1])))
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except (EOFError, ConnectionError):
        pass
