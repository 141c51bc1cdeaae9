"""All that the project takes from private parts of JAX. Only several hosts need it.

`python -m unittest tests.engine.test_jax_internals` checks it against the JAX that is installed.
"""

from functools import partial
from typing import Protocol

from jax._src import distributed, xla_bridge
from jax.extend.backend import register_backend_factory
from jaxlib import _jax


class KeyValueStore(Protocol):
    """The coordinator's, which all hosts share."""

    def key_value_set(self, key: str, value: str, allow_overwrite: bool = False) -> None: ...

    def key_value_dir_get(self, key: str) -> list[tuple[str, str]]: ...


def has_started() -> bool:
    """Whether JAX has made its devices. Hosts can join only before that."""
    return xla_bridge.backends_are_initialized()


def key_value_store() -> KeyValueStore:
    """After `jax.distributed.initialize`."""
    client = distributed.global_state.client
    assert client is not None
    return client


def listen_for_collectives_at(address: str) -> None:
    """After `jax.distributed.initialize`. By itself, JAX would listen on whatever the host's name resolves to."""
    client = distributed.global_state.client
    assert client is not None
    collectives = _jax.make_gloo_tcp_collectives(client, hostname=address)
    register_backend_factory("cpu", partial(xla_bridge.make_cpu_client, collectives), fail_quietly=False)
