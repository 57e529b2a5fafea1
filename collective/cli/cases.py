"""What `collective bench` times: each operation's arrays, its call, and its right answer.

`count` is the number of elements in the largest array of any rank, as in nccl-tests.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from collective.client import Client

Array = Any

# A prime, so that a piece which lands in the wrong place shows. Every dtype holds 0 to 100 exactly.
_PERIOD = 101


class Arrays:
    """Makes one rank's arrays. Their values differ from rank to rank and from place to place."""

    def __init__(self, client: Client, dtype: np.dtype[Any], shared: bool) -> None:
        self._client, self._dtype = client, dtype
        self._own_memory = shared or client.device != "cpu"

    def of(self, rank: int, count: int, start: int = 0) -> Array:
        return self._repeat(_period(rank, start), count)

    def total(self, count: int, start: int = 0) -> Array:
        ranks = range(self._client.world_size)
        return self._repeat(np.sum([_period(rank, start) for rank in ranks], axis=0), count)

    def place(self, values: Array) -> Array:
        """`values`, which the caller gives up, where the client computes."""
        if not self._own_memory:
            return values
        array = self._client.empty(values.shape, values.dtype)
        if isinstance(array, np.ndarray):
            array[...] = values
        elif values.size:
            array.set(values)
        return array

    def unlike(self, expected: Array) -> Array:
        """An `out` in which every element is wrong until it is written."""
        return self.place((expected == 0).astype(expected.dtype))

    def _repeat(self, period: Array, count: int) -> Array:
        return np.tile(period.astype(self._dtype), count // _PERIOD + 1)[:count]


def _period(rank: int, start: int) -> Array:
    return ((np.arange(_PERIOD) + start) * 7 + rank * 13 + 1) % _PERIOD


class Case(NamedTuple):
    call: Callable[[], object]  # blocks
    out: Array = None
    expected: Array = None

    def wrong(self) -> int:
        if self.expected is None:
            return 0
        got = self.out if isinstance(self.out, np.ndarray) else self.out.get()
        return int(np.count_nonzero(got != self.expected))


def _all_reduce(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    x, expected = arrays.place(arrays.of(client.rank, count)), arrays.total(count)
    out = x if in_place else arrays.unlike(expected)
    return Case(lambda: client.all_reduce(x, out=out).wait(), out, expected)


def _reduce(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    x = arrays.place(arrays.of(client.rank, count))
    expected = arrays.total(count) if client.is_main else None
    out = None if expected is None else x if in_place else arrays.unlike(expected)
    return Case(lambda: client.reduce(x, out=out).wait(), out, expected)


def _broadcast(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    x, expected = arrays.place(arrays.of(client.rank, count)), arrays.of(0, count)
    out = x if in_place else arrays.unlike(expected)
    return Case(lambda: client.broadcast(x, out=out).wait(), out, expected)


def _gathering(client: Client, arrays: Arrays, count: int, in_place: bool) -> Array:
    """The input, the `out` and the answer of a gather."""
    size, rank = client.world_size, client.rank
    expected = np.stack([arrays.of(each, count // size) for each in range(size)])
    blank = (expected == 0).astype(expected.dtype)
    if in_place:
        blank[rank] = expected[rank]
    out = arrays.place(blank)
    return out[rank] if in_place else arrays.place(expected[rank].copy()), out, expected


def _all_gather(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    x, out, expected = _gathering(client, arrays, count, in_place)
    return Case(lambda: client.all_gather(x, out=out).wait(), out, expected)


def _gather(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    x, out, expected = _gathering(client, arrays, count, in_place)
    if not client.is_main:
        out = expected = None
    return Case(lambda: client.gather(x, out=out).wait(), out, expected)


def _scatter(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    size = client.world_size
    expected = arrays.of(0, count // size, client.rank * count // size)
    parts = arrays.place(arrays.of(0, count).reshape(size, -1)) if client.is_main else None
    out = parts[0] if in_place and parts is not None else arrays.unlike(expected)
    return Case(lambda: client.scatter(parts, out=out).wait(), out, expected)


def _reduce_scatter(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    part = count // client.world_size
    start = client.rank * part
    x, expected = arrays.place(arrays.of(client.rank, count)), arrays.total(part, start)
    out = x[start : start + part] if in_place else arrays.unlike(expected)
    return Case(lambda: client.reduce_scatter(x, out=out).wait(), out, expected)


def _all_to_all(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    size, part = client.world_size, count // client.world_size
    parts = arrays.place(arrays.of(client.rank, count).reshape(size, part))
    expected = np.stack([arrays.of(each, part, client.rank * part) for each in range(size)])
    out = parts if in_place else arrays.unlike(expected)
    return Case(lambda: client.all_to_all(parts, out=out).wait(), out, expected)


def _send_recv(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    """Around a ring."""
    source, target = (client.rank - 1) % client.world_size, (client.rank + 1) % client.world_size
    x, expected = arrays.place(arrays.of(client.rank, count)), arrays.of(source, count)
    out = arrays.unlike(expected)

    def call() -> None:
        receiving = client.recv(source, out=out)
        client.send(x, target).wait()
        receiving.wait()

    return Case(call, out, expected)


def _barrier(client: Client, arrays: Arrays, count: int, in_place: bool) -> Case:
    return Case(lambda: client.barrier().wait())


@dataclass(frozen=True)
class Operation:
    make: Callable[[Client, Arrays, int, bool], Case]
    # The bus bandwidth is the algorithm's times `laps * (n - 1) / n`, or the same if this is 0.
    laps: int = 0
    divided: bool = False  # `count` must be a multiple of the world size
    reduces: bool = False
    rooted: bool = False
    in_place: bool = True


OPERATIONS = {
    "all_reduce": Operation(_all_reduce, laps=2, reduces=True),
    "reduce": Operation(_reduce, reduces=True, rooted=True),
    "broadcast": Operation(_broadcast, rooted=True),
    "all_gather": Operation(_all_gather, laps=1, divided=True),
    "gather": Operation(_gather, laps=1, divided=True, rooted=True),
    "scatter": Operation(_scatter, laps=1, divided=True, rooted=True),
    "reduce_scatter": Operation(_reduce_scatter, laps=1, divided=True, reduces=True),
    "all_to_all": Operation(_all_to_all, laps=1, divided=True),
    "send_recv": Operation(_send_recv, in_place=False),
    "barrier": Operation(_barrier, in_place=False),
}
