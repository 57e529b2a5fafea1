"""Short calls and messages between two ranks, as users of collective and of mpi4py write them.

Each function here builds one row's two contenders. Where one of them is given a buffer for its
result, so is the other.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

import collective
from benchmarks.operations import values
from benchmarks.timing import Contender, awaiting, checked_sum, repeating, summing

Pair = tuple[Contender, Contender]  # Ours is first.

_WORLD, _IN_PLACE = MPI.COMM_WORLD, MPI.IN_PLACE
_CHECKED_CASES = 16
_SIZES = 2048


def _same(got: Any, right: Any) -> bool:
    if type(got) is not type(right):
        return False
    if isinstance(right, dict):
        return _same(list(got.items()), list(right.items()))
    if isinstance(right, list | tuple):
        return len(got) == len(right) and all(map(_same, got, right))
    return np.array_equal(got, right)


def _cycling(call: Callable[[Any], Any], cases: Sequence[tuple[Any, Any]]) -> Contender:
    """A contender that goes round these (argument, right result) pairs."""
    arguments = itertools.cycle([argument for argument, _ in cases])

    def repeat(times: int) -> None:
        for argument in itertools.islice(arguments, times):
            call(argument)

    def check() -> bool:
        # A rank that has seen a wrong result still makes every call, since its peer does.
        verdicts = [_same(call(argument), right) for argument, right in cases[:_CHECKED_CASES]]
        return all(verdicts)

    return Contender(repeat, check)


def _against_mpi(client: collective.Client, x: np.ndarray, repeat: Callable[[int], None]) -> Pair:
    """Our sum of `x` in place, against MPI's."""
    mpi = summing(lambda: _WORLD.Allreduce(_IN_PLACE, x), [x], client)
    return checked_sum(repeat, [(client, x)]), mpi


def repeated(client: collective.Client) -> Pair:
    x = np.zeros(2, np.float32)
    return _against_mpi(client, x, repeating(lambda: client.all_reduce(x, out=x).wait()))


def name(client: collective.Client) -> Pair:
    x = np.zeros(2, np.float32)
    return _against_mpi(client, x, repeating(lambda: client.all_reduce(x, out=x, name="x").wait()))


def timeout(client: collective.Client) -> Pair:
    x = np.zeros(2, np.float32)
    return _against_mpi(
        client, x, repeating(lambda: client.all_reduce(x, out=x, timeout=60).wait())
    )


def awaited(client: collective.Client) -> Pair:
    x = np.zeros(2, np.float32)
    return _against_mpi(client, x, awaiting(lambda: client.all_reduce(x, out=x)))


def tensor(client: collective.Client) -> Pair:
    import torch

    x = torch.zeros(2)
    return (
        summing(lambda: client.all_reduce(x, out=x).wait(), [x.numpy()], client),
        summing(lambda: _WORLD.Allreduce(_IN_PLACE, x), [x.numpy()], client),
    )


def scalar(client: collective.Client) -> Pair:
    cases = [(i + client.rank / 2, 2 * i + 0.5) for i in range(16)]
    return (
        _cycling(lambda x: client.all_reduce(x).wait(), cases),
        _cycling(lambda x: _WORLD.allreduce(x), cases),
    )


def barrier(client: collective.Client) -> Pair:
    def contender(call: Callable[[], object]) -> Contender:
        def check() -> bool:
            time.sleep(0.02 * client.rank)
            entered = time.monotonic()
            call()
            left = time.monotonic()
            return left >= max(_WORLD.allgather(entered))

        return Contender(repeating(call), check)

    return contender(lambda: client.barrier().wait()), contender(lambda: _WORLD.Barrier())


def metrics(client: collective.Client) -> Pair:
    def numbered(scale: int, offset: float) -> dict[str, float]:
        return {f"metric{i}": scale * i + offset for i in range(8)}

    def packed(x: dict[str, float]) -> dict[str, float]:
        buffer = np.array(list(x.values()))
        _WORLD.Allreduce(_IN_PLACE, buffer)
        return dict(zip(x, buffer.tolist()))  # noqa: B905

    cases = [(numbered(i, client.rank / 2), numbered(2 * i, 0.5)) for i in range(16)]
    return _cycling(lambda x: client.all_reduce(x).wait(), cases), _cycling(packed, cases)


def weighted(client: collective.Client) -> Pair:
    x, out, buffer = values(client.rank, 2), np.empty(2, np.float32), np.empty(3, np.float32)
    products = buffer[:2]

    def ours(weight: int) -> np.ndarray:
        return client.all_reduce(x, "mean", weight=weight, out=out).wait()

    def packed(weight: int) -> np.ndarray:
        np.multiply(x, weight, products)
        buffer[2] = weight
        _WORLD.Allreduce(_IN_PLACE, buffer)
        return np.divide(products, buffer[2], out)

    # The weights sum to a power of two, so every mean is exact.
    cases = [((32 - i, i)[client.rank], values(0, 2) + i / 32) for i in range(1, 17)]
    return _cycling(ours, cases), _cycling(packed, cases)


def new_size(client: collective.Client) -> Pair:
    x, y = values(client.rank, 2 * _SIZES), np.empty(_SIZES, np.float32)
    sums = values(0, x.size) + values(1, x.size)

    def ours(arrays: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        given, out = arrays
        client.all_reduce(given, out=out).wait()
        return out

    def mpi(arrays: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        given, out = arrays
        _WORLD.Allreduce(given, out)
        return out

    # In this order, even a short round meets small and large sizes alike.
    counts = [i * 1265 % _SIZES + 1 for i in range(_SIZES)]
    cases = [((x[n : 2 * n], y[:n]), sums[n : 2 * n]) for n in counts]
    return _cycling(ours, cases), _cycling(mpi, cases)


def ragged(client: collective.Client) -> Pair:
    gathered = [[values(0, n), values(1, 17 - n)] for n in range(1, 17)]
    cases = [(each[client.rank], each) for each in gathered]
    return (
        _cycling(lambda x: client.all_gather(x, ragged=True).wait(), cases),
        _cycling(lambda x: _WORLD.allgather(x), cases),
    )


def reply(client: collective.Client, nbytes: int) -> Pair:
    """Rank 0 sends an array, and rank 1 sends it back."""
    x, y = values(0, nbytes // 4), np.empty(nbytes // 4, np.float32)

    def ours() -> None:
        if first:
            client.send(x, 1).wait()
            client.recv(1, out=y).wait()
        else:
            client.recv(0, out=y).wait()
            client.send(y, 0).wait()

    def mpi() -> None:
        if first:
            _WORLD.Send(x, 1)
            _WORLD.Recv(y, 1)
        else:
            _WORLD.Recv(y, 0)
            _WORLD.Send(y, 0)

    def contender(call: Callable[[], None]) -> Contender:
        def check() -> bool:
            y[:] = -1
            call()
            return np.array_equal(y, x)

        return Contender(repeating(call), check)

    first = client.is_main
    return contender(ours), contender(mpi)


def reply_nested(client: collective.Client) -> Pair:
    def ours(x: Any) -> Any:
        if first:
            client.send(x, 1).wait()
            return client.recv(1).wait()
        client.send(got := client.recv(0).wait(), 0).wait()
        return got

    def pickled(x: Any) -> Any:
        if first:
            _WORLD.send(x, 1)
            return _WORLD.recv(source=1)
        _WORLD.send(got := _WORLD.recv(source=0), 0)
        return got

    first = client.is_main
    messages = [
        {"step": i, "stats": {"loss": i / 4, "phase": "train"}, "scores": values(i, 8)}
        for i in range(16)
    ]
    cases = [(message, message) for message in messages]
    return _cycling(ours, cases), _cycling(pickled, cases)
