"""Work and its results between hosts. Every message is a sum over all hosts, where all but the sender add zeros."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from colibri_jax.engine.distributed.hosts import SILENCE_S, Hosts
from colibri_jax.engine.distributed.peers import Done, Work
from colibri_jax.models.family import ModelConfig
from colibri_jax.notation.sizes import KIB
from colibri_jax.plan.footprint import bucket

IDLE_S = 5.0  # A collective that waits for long is taken to have failed, so the lead sends one this often.
HEADER_WORDS, TRAFFIC_WORDS = 4, 3

Words = NDArray[np.int32]


class Order(IntEnum):
    WAIT = 0
    WORK = 1
    STOP = 2


class Exchange:
    """The first message of a layer has a header and one token. A longer step's tokens follow in a second."""

    def __init__(self, hosts: Hosts, config: ModelConfig) -> None:
        self._hosts, self._config = hosts, config
        self._token_words = config.expert_width + 2 * config.top_k
        firsts = {device.process_index: device for device in reversed(jax.devices("cpu"))}
        mesh, by_host = Mesh(np.array([firsts[host] for host in sorted(firsts)]), "hosts"), PartitionSpec("hosts")
        self._device, self._sharding = firsts[hosts.index], NamedSharding(mesh, by_host)
        total = jax.shard_map(lambda own: jax.lax.psum(own, "hosts"), mesh=mesh, in_specs=by_host, out_specs=by_host)
        self._total = jax.jit(total)
        timeout = threading.Timer(SILENCE_S, hosts.lose, ["the first collective did not end; check the firewall"])
        timeout.start()
        with _without_standard_output():  # The hosts connect in their first collective, and Gloo says so there.
            self._sum(self._blank())
        timeout.cancel()

    def order(self, order: Order, work: Work | None = None) -> None:
        first = self._blank()
        first[0] = order
        if work:
            next_picks = work.picks if work.next_picks is None else work.next_picks
            tokens = np.concatenate([work.x.view(np.int32), work.picks, next_picks], axis=1)
            first[1:] = np.concatenate([[work.layer, work.tokens, work.next_picks is not None], tokens[0]])
        self._sum(first)
        if work and work.tokens > 1:
            self._sum(tokens.ravel())

    def next_work(self) -> Work | None:
        """None once the lead has stopped."""
        nothing, (width, top_k) = self._blank(), self._shape
        while (first := self._sum(nothing))[0] == Order.WAIT:
            pass
        if first[0] == Order.STOP:
            return None
        _, layer, count, has_next_picks = first[:HEADER_WORDS].tolist()
        words = first[HEADER_WORDS:] if count == 1 else self._sum(np.zeros(bucket(count) * self._token_words, np.int32))
        x, picks, next_picks = map(np.array, np.split(words.reshape(bucket(count), -1), [width, width + top_k], axis=1))
        return Work(layer, count, x.view(np.float32), picks, next_picks if has_next_picks else None)

    def results(self, work: Work, own: Done | None) -> Done:
        width, top_k = self._shape
        words = np.zeros(len(work.x) * top_k * width + TRAFFIC_WORDS, np.int32)
        if own:
            words[:-TRAFFIC_WORDS], words[-TRAFFIC_WORDS:] = own.bits.ravel(), own.traffic // KIB
        bits, traffic = np.split(self._sum(words), [-TRAFFIC_WORDS])
        return Done(bits.reshape(-1, top_k, width), traffic.astype(np.int64) * KIB)

    @property
    def _shape(self) -> tuple[int, int]:
        return self._config.expert_width, self._config.top_k

    def _blank(self) -> Words:
        return np.zeros(HEADER_WORDS + self._token_words, np.int32)

    def _sum(self, words: Words) -> Words:
        shards = [jax.device_put(words, self._device)]
        whole = jax.make_array_from_single_device_arrays((self._hosts.count * len(words),), self._sharding, shards)
        try:
            return np.asarray(self._total(whole).addressable_data(0))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._hosts.lose(str(error).partition("\n")[0].rpartition("] ")[2])


class OtherHosts:
    """A `Peer` for host 0. One thread does all the talking, so an interrupt never leaves an exchange half done."""

    def __init__(self, hosts: Hosts, config: ModelConfig) -> None:
        self._hosts, self._exchange = hosts, Exchange(hosts, config)
        self._orders: queue.SimpleQueue[tuple[Work, Future[Done]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._talk, name="colibri-hosts", daemon=True)
        self._thread.start()

    def __call__(self, work: Work) -> Future[Done]:
        self._orders.put((work, future := Future[Done]()))
        return future

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()
        self._hosts.close()

    def _talk(self) -> None:
        while True:
            try:
                asked = self._orders.get(timeout=IDLE_S)
            except queue.Empty:
                self._exchange.order(Order.WAIT)
                continue
            if asked is None:
                return self._exchange.order(Order.STOP)
            self._exchange.order(Order.WORK, asked[0])
            asked[1].set_result(self._exchange.results(asked[0], None))


def follow(hosts: Hosts, config: ModelConfig, compute: Callable[[Work], Done]) -> None:
    """For any other host: do as host 0 says until it stops."""
    exchange = Exchange(hosts, config)
    while work := exchange.next_work():
        exchange.results(work, compute(work))


@contextmanager
def _without_standard_output() -> Iterator[None]:
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
