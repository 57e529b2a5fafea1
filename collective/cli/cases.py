"""What `collective bench` times: each operation's arrays, its call, and its right answer.

`count` is the number of elements in the largest array of any rank, as in nccl-tests.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from collective.client import Client
from collective.extension import Array

# With a prime period, a piece that lands in the wrong place shows. Every dtype holds 0 to 100.
_PERIOD = 101


class Operation(NamedTuple):
    """How an operation is swept and reported.

    Attributes:
        phases: The bus bandwidth is the algorithm's times `phases * (n - 1) / n`, or the same as
            the algorithm's if this is 0.
        divided: `count` must be a multiple of the world size.
    """

    phases: int = 0
    divided: bool = False
    reduces: bool = False
    rooted: bool = False
    in_place: bool = True


OPERATIONS = {
    "all_reduce": Operation(phases=2, reduces=True),
    "reduce": Operation(reduces=True, rooted=True),
    "broadcast": Operation(rooted=True),
    "all_gather": Operation(phases=1, divided=True),
    "gather": Operation(phases=1, divided=True, rooted=True),
    "scatter": Operation(phases=1, divided=True, rooted=True),
    "reduce_scatter": Operation(phases=1, divided=True, reduces=True),
    "all_to_all": Operation(phases=1, divided=True),
    "send_recv": Operation(in_place=False),
    "barrier": Operation(in_place=False),
}


class Inputs:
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
        """Put `values`, which the caller gives up, where the client computes."""
        if not self._own_memory:
            return values
        array = self._client.empty(values.shape, values.dtype)
        if isinstance(array, np.ndarray):
            array[...] = values
        elif values.size:
            array.set(values)
        return array

    def _repeat(self, period: Array, count: int) -> Array:
        return np.tile(period.astype(self._dtype), count // _PERIOD + 1)[:count]


def _period(rank: int, start: int) -> Array:
    return ((np.arange(_PERIOD) + start) * 7 + rank * 13 + 1) % _PERIOD


def on_host(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()


class Case(NamedTuple):
    """`call` blocks until the operation is done, and `out` should then equal `expected`."""

    call: Callable[[], object]
    out: Array = None
    expected: Array = None

    def wrong(self) -> int:
        return 0 if self.out is None else int(np.count_nonzero(on_host(self.out) != self.expected))


def make_case(client: Client, op: str, inputs: Inputs, count: int, in_place: bool) -> Case:
    """Place the arrays. In place, the smaller of the input and `out` is a part of the larger."""
    if op == "barrier":
        return Case(lambda: client.barrier().wait())
    given, expected = _given_and_expected(client, op, inputs, count)
    x, out = None if given is None else inputs.place(given), None
    if in_place and x is not None and expected is not None and expected.ndim <= x.ndim:
        out = x if expected.shape == x.shape else x.reshape(client.world_size, -1)[client.rank]
    elif expected is not None:
        # Every element of `out` is wrong until it is written.
        blank = (expected == 0).astype(expected.dtype)
        if gathers_in_place := in_place and x is not None:
            blank[client.rank] = given
        out = inputs.place(blank)
        x = out[client.rank] if gathers_in_place else x
    if op == "send_recv":
        return Case(lambda: _pass_around(client, x, out), out, expected)
    method = getattr(client, op)
    return Case(lambda: method(x, out=out).wait(), out, expected)


def _given_and_expected(client: Client, op: str, inputs: Inputs, count: int) -> tuple[Array, Array]:
    """Return this rank's input and its right result on the host. Either may be None."""
    size, rank, is_root = client.world_size, client.rank, client.is_main
    own, part = inputs.of(rank, count), count // size
    match op:
        case "all_reduce" | "reduce":
            return own, inputs.total(count) if is_root or op == "all_reduce" else None
        case "broadcast":
            return own, inputs.of(0, count)
        case "all_gather" | "gather":
            stack = np.stack([inputs.of(each, part) for each in range(size)])
            return stack[rank].copy(), stack if is_root or op == "all_gather" else None
        case "scatter":
            return own.reshape(size, part) if is_root else None, inputs.of(0, part, rank * part)
        case "reduce_scatter":
            return own, inputs.total(part, rank * part)
        case "all_to_all":
            received = [inputs.of(each, part, rank * part) for each in range(size)]
            return own.reshape(size, part), np.stack(received)
    return own, inputs.of((rank - 1) % size, count)


def _pass_around(client: Client, x: Array, out: Array) -> None:
    """Send to the next rank of a ring, and receive from the previous one."""
    receiving = client.recv((client.rank - 1) % client.world_size, out=out)
    client.send(x, (client.rank + 1) % client.world_size).wait()
    receiving.wait()
