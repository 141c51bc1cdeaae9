"""Several hosts on `jax.distributed`: joining, agreeing on the store, and ending the run when one is lost."""

import atexit
import ctypes
import ipaddress
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import jax

from colibri_jax._version import VERSION
from colibri_jax.engine.distributed import jax_internals
from colibri_jax.errors import ColibriError, MachineError, SettingsError, StoreError
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.models.config import config_json
from colibri_jax.plan.devices import may_use_gpu
from colibri_jax.settings.schema import Settings
from colibri_jax.store.files import checksum
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)

JOIN_S = 300.0
BEAT_S, SILENCE_S = 0.25, 15.0
JAX_SILENCE_S = 28  # JAX then aborts the process, with a message that names no cause.
_FOLDER = "colibri/"
_ABORTED = "JAX has ended this host, as it does when host 0 is lost. See that one's log, and start all hosts again."


class Hosts:
    """Each host keeps a note of its state with the coordinator. Its heartbeat renews that, and reads the others'.

    JAX cannot go on without one of its processes, so a host that is lost ends every other process.

    The loading thread replaces `_note` whole. The heartbeat's thread alone writes `_notes` and `_heard_at`.
    """

    def __init__(self, settings: Settings) -> None:
        if not settings.coordinator:
            raise SettingsError("num_hosts needs a coordinator: the address of host 0 and a port, like 10.0.0.1:7001.")
        if jax_internals.has_started():
            raise MachineError("Hosts must join before JAX starts. Load the model first, in a new process.")
        self.index, self.count = settings.host_index, settings.num_hosts
        self._note: dict[str, Any] = {"beat": 0}
        self._notes: dict[int, dict[str, Any]] = {}
        self._is_closing = False
        self._ending = threading.Lock()
        self._join(settings.coordinator)
        self._heard_at = dict.fromkeys(set(range(self.count)) - {self.index}, time.monotonic())
        self._beating = threading.Thread(target=self._beat, name="colibri-beat", daemon=True)
        self._beating.start()
        threading.Thread(target=self._watch_for_silence, name="colibri-listen", daemon=True).start()

    def require_alike(self, settings: Settings) -> None:
        self._require_same("the same releases of colibri_jax and JAX", [VERSION, jax.__version__])
        self._require_same("the same num_hosts and devices", [self.count, settings.devices])
        self._require_same("the same device, which --device sets", "gpu" if may_use_gpu(settings) else "cpu")
        self._require_same("kernels that round alike", choose_backend(settings.kernels).arithmetic)

    def require_same_store(self, store: Store) -> None:
        """By what it holds, wherever and whenever it was imported."""
        manifest = store.manifest
        contents = [
            config_json(store.outline.family, store.outline.config),
            manifest.block_checksums,
            manifest.trunk_checksums,
        ]
        found = self.gather("store", [checksum(json.dumps(contents, sort_keys=True).encode()), store.outline.name])
        if others := [(host, name) for host, (digest, name) in enumerate(found) if digest != found[0][0]]:
            raise StoreError(
                f"Host {others[0][0]} holds another store ({others[0][1]:.80}) than host 0 ({found[0][1]:.80}). "
                "Give every host the same model, with the same quantize and in_place."
            )

    def gather(self, key: str, value: Any) -> list[Any]:
        """Every host's value, once each has given one."""
        self._note = self._note | {key: value}
        while not all(key in self._notes.get(host, ()) for host in range(self.count)):
            time.sleep(BEAT_S / 5)
        return [self._notes[host][key] for host in range(self.count)]

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """The other hosts learn of an error in here, and end with it."""
        try:
            yield
        except BaseException as error:
            reason = str(error) if isinstance(error, ColibriError) else type(error).__name__
            self._note = self._note | {"failure": reason}
            self._is_closing = True  # Only now, or `_beat` could stop before it has told the others.
            atexit.register(_exit)
            time.sleep((4 if self.index else 8) * BEAT_S)  # Host 0 goes last, since JAX aborts all who outlive it.
            raise

    def lose(self, cause: str) -> NoReturn:
        """After a collective failed. The notes may soon tell more."""
        time.sleep(2 * BEAT_S)
        self._end(f"Lost contact with another host ({cause:.200}). See its log, and start all hosts again.")

    def close(self) -> None:
        self._is_closing = True
        self._beating.join()
        jax.distributed.shutdown()
        ctypes.CDLL(None).signal(signal.SIGABRT, None)

    def _require_same(self, what: str, value: Any) -> None:
        found = self.gather(what, value)
        if others := [host for host, each in enumerate(found) if each != found[0]]:
            raise SettingsError(f"Hosts need {what}. Host 0 has {found[0]}, and host {others[0]} {found[others[0]]}.")

    def _join(self, coordinator: str) -> None:
        log.info("Waiting for all %d hosts to join at %s.", self.count, coordinator)
        own_address = _own_address(coordinator, self.index)
        os.environ.setdefault("no_grpc_proxy", coordinator.rpartition(":")[0].strip("[]"))
        jax.config.update("jax_check_proxy_envs", False)
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
        # From JAX 0.12, a collective never ends unless its program is the same on all hosts, down to its source lines.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        initialize = partial(
            jax.distributed.initialize,
            *(coordinator, self.count, self.index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
            initialization_timeout=int(2 * JOIN_S),
            heartbeat_timeout_seconds=JAX_SILENCE_S,
            shutdown_timeout_seconds=int(SILENCE_S),
        )
        atexit.register(_exit)  # Until they have joined. JAX's own handler would wait for them.
        joining = threading.Thread(target=initialize, name="colibri-join", daemon=True)
        joining.start()
        joining.join(JOIN_S)
        if joining.is_alive():
            raise MachineError(
                f"Not all {self.count} hosts joined at {coordinator} within {JOIN_S:.0f} s. Start each with that "
                "coordinator and a host_index of its own."
            )
        atexit.unregister(_exit)
        # JAX aborts the moment that the coordinator's port closes, in a thread where Python's handlers never run.
        self._on_abort = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: self._end(_ABORTED))
        ctypes.CDLL(None).signal(signal.SIGABRT, self._on_abort)
        self._client = jax_internals.key_value_store()
        jax_internals.listen_for_collectives_at(own_address)

    def _beat(self) -> None:
        beat = 0
        while not self._is_closing or "failure" in self._note:
            try:
                beat += 1
                text = json.dumps(self._note | {"beat": beat})
                self._client.key_value_set(f"{_FOLDER}{self.index}", text, allow_overwrite=True)
                found = self._client.key_value_dir_get(_FOLDER)
            except jax.errors.JaxRuntimeError:
                self._end("Lost contact with host 0. See its log, and start all hosts again.")
            for host, note in ((int(key.rpartition("/")[2]), json.loads(text)) for key, text in found):
                if host != self.index and note != self._notes.get(host):
                    self._heard_at[host] = time.monotonic()
                self._notes[host] = note
                if "failure" in note and not (self._is_closing or "failure" in self._note):
                    self._end(f"Host {host} failed: {note['failure']:.1000}")
            time.sleep(BEAT_S)

    def _watch_for_silence(self) -> None:
        """On a thread of its own, because a coordinator that has frozen holds the heartbeat's up."""
        while not self._is_closing:
            host = min(self._heard_at, key=self._heard_at.__getitem__)
            if time.monotonic() - self._heard_at[host] > SILENCE_S:
                self._end(f"Host {host} has been silent for {SILENCE_S:.0f} s. Check it, and start all hosts again.")
            time.sleep(BEAT_S)

    def _end(self, message: str) -> NoReturn:
        self._ending.acquire()  # Never released, so that only the first thread to get here reports.
        log.error("%s", self._note.get("failure", message))  # Its own failure is the cause of what followed.
        _exit()


def _exit() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _own_address(coordinator: str, index: int) -> str:
    """That of this host on the link to the coordinator. Host 0 must be able to listen there."""
    name, _, port = coordinator.rpartition(":")
    deadline = time.monotonic() + JOIN_S
    try:
        family, _, _, _, address = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise SettingsError(f"coordinator must be one address of host 0, and {name} is all of them.")
        while True:
            try:
                with socket.socket(family) as own:
                    own.settimeout(SILENCE_S)
                    own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    (own.connect if index else own.bind)(address)
                    return str(own.getsockname()[0])
            except (ConnectionRefusedError, TimeoutError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(BEAT_S)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        cure = "Start host 0, and check the address" if index else "Give an address of this host, and a free port"
        raise MachineError(f"Cannot {'reach' if index else 'listen on'} {coordinator}: {cause}. {cure}.") from error
