"""The process: HTTP on a thread of its own, and the engine on the main one."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import uvicorn

from colibri_jax.api.loading import open_model
from colibri_jax.errors import MachineError, SettingsError
from colibri_jax.notation.urls import public_name
from colibri_jax.serve.app import App
from colibri_jax.serve.connection import Connection
from colibri_jax.serve.guards import Guards, is_loopback
from colibri_jax.serve.service import Service
from colibri_jax.settings.configuration import Configuration
from colibri_jax.settings.schema import Serving
from colibri_jax.store.progress import Progress

log = logging.getLogger(__name__)

SWITCH_INTERVAL_S = 0.0002  # The engine takes the GIL back after every kernel, and by default would wait 5 ms for it.
ERROR_FLUSH_S = 2.0  # For the errors of requests that were cut off to reach their clients.


def serve(configuration: Configuration, defaults: Mapping[str, Any], progress: Progress) -> None:
    """Until SIGTERM or Ctrl-C. The port is open from the start, so that /health can tell of the loading."""
    service, listener = Service(configuration.serving), _listen(configuration.serving)
    address, port = listener.getsockname()[:2]
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    app = App(service, Guards(configuration.serving, address))
    http = uvicorn.Server(
        uvicorn.Config(
            app,
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,
        )
    )
    thread = threading.Thread(target=http.run, args=([listener],), name="colibri-http", daemon=True)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    thread.start()
    log.info("listening on %s", url)

    def report(stage: str, done: int, total: int) -> None:
        service.progress = {"stage": stage, "done": done, "total": total} if done < total else {}
        progress(stage, done, total)

    deadline = float("inf")

    def must_stop() -> bool:
        return time.monotonic() >= deadline

    def drain(*_: object) -> None:
        """The first signal gives requests `drain_s` to finish. A second one stops them at once."""
        nonlocal deadline
        grace_s = 0.0 if service.status == "draining" else configuration.serving.drain_s
        deadline = time.monotonic() + grace_s
        service.status, http.should_exit = "draining", True

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # While loading, there is nothing to wait for.
    with _ending(http, thread), open_model(configuration, report, whole_process=True, serves=True) as model:
        service.open(model, public_name(os.fspath(configuration.model)), defaults)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, drain)
        for runtime in service.runtimes:
            runtime.scheduler.must_stop = must_stop
            runtime.fill_cache()
        names = " and ".join(builder.name for builder in service.builders)
        at_once = "" if model.config.is_encoder else f", up to {model.plan.batch_size} at once"
        log.info("serving %s at %s%s", names, url, at_once)
        while thread.is_alive() and not must_stop():
            service.work(wait_s=0.1)
        _cut_off(service, thread)


@contextmanager
def _ending(http: uvicorn.Server, thread: threading.Thread) -> Iterator[None]:
    """On an error too: an event loop that is still starting or running can crash the interpreter's exit."""
    try:
        yield
    except BaseException:
        http.should_exit = True
        thread.join(ERROR_FLUSH_S)
        raise


def _cut_off(service: Service, http: threading.Thread) -> None:
    """Again and again, since each response that ends lets others start, which were waiting for its memory."""
    deadline = time.monotonic() + ERROR_FLUSH_S
    while True:
        service.cut_off()
        http.join(0.02)
        if not http.is_alive() or time.monotonic() > deadline:
            return


def _listen(serving: Serving) -> socket.socket:
    try:
        found = socket.getaddrinfo(serving.host.strip("[]"), serving.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (is_loopback(str(address[0])) or serving.api_key or serving.allow_no_key):
            raise SettingsError(
                f"Other machines can reach {serving.host}, so the server needs a key. Set COLIBRI_API_KEY or "
                "--api-key, or pass --allow-no-key to let anyone in."
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MachineError(
            f"Cannot listen on {serving.host}:{serving.port}: {cause}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it. A token must not wait.
    return listener
