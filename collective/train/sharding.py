"""Dividing data among the ranks, and keeping them in step when the shares differ."""

import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from collective.client import Client
from collective.extension import reserved
from collective.train.arguments import checking, integer, refusal
from collective.train.nested import Path, map_leaves, subscripts
from collective.work import Work

T = TypeVar("T")

_END: Any = object()


def shard_indices(
    client: Client, total: int, *, seed: int | None = None, epoch: int = 0
) -> NDArray[np.int64]:
    """This rank's share of `range(total)`. Every index goes to exactly one rank.

    With a `seed`, which must be the same on all ranks, each `epoch` has a shuffle of its own.
    """
    with checking("shard_indices", client):
        total, epoch = integer(total, "total", 0), integer(epoch, "epoch")
        key = None if seed is None else _digest("shuffle", integer(seed, "seed"), epoch)
    share = _share(client, total)
    if key is None:
        return np.arange(share.start, share.stop, dtype=np.int64)
    # Unlike a Generator's, this stream is the same in every version of NumPy.
    order = np.random.RandomState(np.frombuffer(key, "<u4")).permutation(total)
    return order[share].astype(np.int64)


def shard_batch(client: Client, batch: Any, axis: int = 0) -> Any:
    """Views of this rank's part of each array in `batch`, cut as `numpy.array_split` cuts.

    The arrays must be equally long on `axis`. Scalars and other leaves are passed on as they are.
    """
    lengths: dict[int, Path] = {}

    def cut(path: Path, leaf: Any) -> Any:
        if not (shape := getattr(leaf, "shape", ())):
            return leaf
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"batch{subscripts(path)}, of shape {tuple(shape)}, has no axis {axis}"
            )
        lengths.setdefault(shape[axis], path)
        if len(lengths) > 1:
            first, second = (f"batch{subscripts(at)} has {n}" for n, at in lengths.items())
            raise ValueError(f"along axis {axis}, {first} but {second}")
        before, share = [slice(None)] * (axis % len(shape)), _share(client, shape[axis])
        return leaf[(*before, share) if before else share]

    with checking("shard_batch", client):
        axis = integer(axis, "axis")
        part = map_leaves(cut, batch)
        if not lengths:
            raise ValueError("the batch holds no array with an axis to cut")
    return part


def rank_seed(client: Client, base: int) -> int:
    """A seed of 63 bits that depends only on the rank and on `base`."""
    with checking("rank_seed", client):
        return int.from_bytes(_digest("rank", client.rank, integer(base, "base"))[:8]) >> 1


def lockstep(client: Client, batches: Iterable[T] | AsyncIterable[T]) -> "Lockstep[T]":
    """For `for` or `async for`: this rank's batches, and then None until every rank has run out.

    Each round is a collective, so ranks that leave the loop early must all do so in the same one.
    """
    if not isinstance(batches, AsyncIterable | Iterable) and not hasattr(batches, "__getitem__"):
        raise refusal("lockstep", client, f"a {type(batches).__name__} is not iterable")
    return Lockstep(client, batches)


class Lockstep(Generic[T]):
    """Like a generator, it can be run through once. A cancelled await loses no batch of its own."""

    def __init__(self, client: Client, batches: Any) -> None:
        self._client, self._batches = client, batches
        self._iterator: Iterator[T] | AsyncIterator[T] | None = None
        self._batch: Any = None
        self._round: Work[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T | None:
        if not (self._round or self._vote(self._next())).wait():
            raise StopIteration
        return self._release()

    async def __anext__(self) -> T | None:
        if not await (self._round or self._vote(await self._anext())):
            raise StopAsyncIteration
        return self._release()

    def _next(self) -> Any:
        if self._iterator is None:
            if isinstance(self._batches, AsyncIterable) and not isinstance(self._batches, Iterable):
                raise refusal("lockstep", self._client, "asynchronous batches need `async for`")
            self._iterator = iter(self._batches)
        return _END if self._batch is _END else next(self._iterator, _END)  # type: ignore[arg-type]

    async def _anext(self) -> Any:
        if self._iterator is None and isinstance(self._batches, AsyncIterable):
            self._iterator = aiter(self._batches)
        if isinstance(self._iterator, AsyncIterator):
            return _END if self._batch is _END else await anext(self._iterator, _END)
        return self._next()

    def _vote(self, batch: Any) -> Work[Any]:
        self._batch, name = batch, reserved("lockstep", first=True)
        self._round = self._client.all_reduce(batch is not _END, "or", name=name)
        return self._round

    def _release(self) -> T | None:
        self._round = None
        if self._batch is _END:
            return None
        batch, self._batch = self._batch, None
        return batch  # type: ignore[no-any-return]


def _share(client: Client, total: int) -> slice:
    size, longer = divmod(total, client.world_size)
    start = client.rank * size + min(client.rank, longer)
    return slice(start, start + size + (client.rank < longer))


def _digest(purpose: str, *numbers: int) -> bytes:
    return hashlib.blake2b(" ".join([purpose, *map(hex, numbers)]).encode()).digest()
