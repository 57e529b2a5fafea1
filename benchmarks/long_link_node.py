"""One of the two hosts of a long link: `long_link_node.py FOLDER ROUNDS BYTES CONTENDER...`.

The hosts are on one machine, so they share a clock. Both begin a transfer at an agreed instant, and
it lasts until the later one is done. Every result is checked.
"""

import contextlib
import json
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import collective
from benchmarks.gloo import gloo_sum, started_gloo
from benchmarks.shaped import FIRST_HOST

# These are the options of each of our jobs, which all run in the same two processes.
SETTINGS: dict[str, dict[str, Any]] = {
    "auto": {"streams": "auto", "encrypt": False},
    "one": {"streams": 1, "encrypt": False},
    "encrypted": {"streams": "auto", "encrypt": True},
}
STREAMS = 8
SLOW_SECONDS = 5

_PLAIN_PORT, _JOB_PORT = 29399, 29400
# An instant that is this far ahead has not passed when the other host learns of it.
_NOTICE = 0.2


class Transfer(NamedTuple):
    prepare: Callable[[], object]
    call: Callable[[], object]
    check: Callable[[], bool]


class Pair:
    """Joins the hosts by plain sockets, whose waiters sleep and so take no core from a transfer."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.rank, self._stack = int(os.environ["COLLECTIVE_NODE_RANK"]), stack
        if self.rank == 0:
            self._listener = stack.enter_context(socket.create_server((FIRST_HOST, _PLAIN_PORT)))
        self._control = self.connection()
        self._control.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connection(self) -> socket.socket:
        if self.rank == 0:
            return self._stack.enter_context(self._listener.accept()[0])
        for _ in range(300):
            with contextlib.suppress(ConnectionRefusedError):
                dialled = socket.create_connection((FIRST_HOST, _PLAIN_PORT))
                return self._stack.enter_context(dialled)
            time.sleep(0.1)
        raise SystemExit("the other host does not listen")

    def larger(self, number: float) -> float:
        self._control.sendall(struct.pack("d", number))
        if len(answer := self._control.recv(8, socket.MSG_WAITALL)) < 8:
            raise SystemExit("the other host has gone")
        return max(number, *struct.unpack("d", answer))

    def seconds(self, name: str, transfer: Transfer) -> float:
        transfer.prepare()
        start = self.larger(time.monotonic()) + _NOTICE
        time.sleep(max(0, start - time.monotonic()))
        transfer.call()
        end = self.larger(time.monotonic())
        if self.larger(not transfer.check()):
            raise SystemExit(f"{name} gave a wrong result")
        return end - start


def _random_bytes(count: int) -> np.ndarray:
    """Both hosts get the same."""
    return np.random.default_rng(0).integers(0, 256, count, np.uint8)


def _plain(pair: Pair, count: int, each: int, both_ways: bool) -> Transfer:
    """So many connections carry `each` bytes each, from host 0 and perhaps to it as well."""
    sockets, pool = [pair.connection() for _ in range(count)], ThreadPoolExecutor(2 * count)
    sends, receives = both_ways or pair.rank == 0, both_ways or pair.rank == 1
    given = _random_bytes(count * each).reshape(count, each)
    got = np.empty_like(given) if receives else given[:0]

    def call() -> None:
        moves = [
            pool.submit(sock.recv_into, row, each, socket.MSG_WAITALL)
            for sock, row in zip(sockets, got, strict=receives)
        ]
        if sends:
            moves += map(pool.submit, (sock.sendall for sock in sockets), given)
        for move in moves:
            move.result()

    return Transfer(lambda: got.fill(0), call, lambda: all(map(np.array_equal, got, given)))


def _sum(pair: Pair, x: np.ndarray, call: Callable[[], object]) -> Transfer:
    pattern = np.arange(8191, dtype=np.float32)
    return Transfer(
        lambda: np.copyto(x, np.resize(pattern + pair.rank, x.size)),
        call,
        lambda: np.array_equal(x, np.resize(2 * pattern + 1, x.size)),
    )


def _version(client: collective.Client, nbytes: int) -> Transfer:
    """Node 0 publishes a value whose every byte is new, and node 1 is already waiting for it."""
    topic, value, got = client.topic("weights"), _random_bytes(nbytes), np.empty(nbytes, np.uint8)
    gets: list[Any] = []

    def prepare() -> None:
        np.add(value, 1, out=value)
        if not client.is_main:
            gets[:] = [topic.get(after=gets[0].wait().version if gets else 0, out=got)]

    return Transfer(
        prepare,
        lambda: (topic.publish(value) if client.is_main else gets[0]).wait(),
        lambda: client.is_main or np.array_equal(got, value),
    )


@contextlib.contextmanager
def _transfer(pair: Pair, name: str, nbytes: int, folder: str, port: int) -> Iterator[Transfer]:
    kind, _, setting = name.partition("_")
    x = np.empty(nbytes // 4, np.float32)
    if setting == "tcp":
        count = 4 * STREAMS if kind == "link" else STREAMS
        yield _plain(pair, count, nbytes // STREAMS, both_ways=kind == "sum")
    elif setting == "gloo":
        with started_gloo(folder, pair.rank, 2):
            yield _sum(pair, x, gloo_sum(x))
    else:
        with collective.connect(address=f"{FIRST_HOST}:{port}", **SETTINGS[setting]) as job:
            client = job.client
            if kind == "sum":
                yield _sum(pair, x, lambda: client.all_reduce(x, out=x).wait())
            else:
                yield _version(client, nbytes)


def main(folder: str, rounds: int, nbytes: int, names: list[str]) -> None:
    """Host 0 prints each contender's seconds, round by round, after a transfer to warm it up."""
    with contextlib.ExitStack() as stack:
        pair = Pair(stack)
        transfers = {
            name: stack.enter_context(_transfer(pair, name, nbytes, folder, port))
            for port, name in enumerate(names, _JOB_PORT)
        }
        for name, transfer in transfers.items():
            pair.seconds(name, transfer)
        samples: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(rounds):
            for name, seconds in samples.items():
                if sum(seconds) <= SLOW_SECONDS * max(1, len(seconds)):
                    seconds.append(pair.seconds(name, transfers[name]))
        if pair.rank == 0:
            print(json.dumps(samples), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
