"""Dividing data among the ranks, and keeping them in step when the shares differ."""

import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from collective.client import Client
from collective.extension import reserved, split
from collective.train.arguments import checking, integer, refusal
from collective.train.elastic import Elastic, current, progress_of
from collective.train.follower import Follower
from collective.train.nested import Path, map_leaves, subscripts
from collective.work import Work

T = TypeVar("T")

_END: Any = object()


def shard_indices(
    client: Client | Elastic, total: int, *, seed: int | None = None, epoch: int = 0
) -> NDArray[np.int64]:
    """Return this rank's share of `range(total)`. Every index goes to exactly one rank.

        for index in train.shard_indices(client, len(dataset), seed=0, epoch=epoch):
            ...

    Args:
        client: It gives the rank and the number of shares. The low ranks get the remainder.
        total: The number of samples.
        seed: It shuffles the indices, and must be the same on all ranks.
        epoch: With a seed, each epoch has a shuffle of its own.

    Raises:
        UsageError: An argument is not an integer, or `total` is negative.
    """
    client = current(client)
    with checking("shard_indices", client):
        total, epoch = integer(total, "total", 0), integer(epoch, "epoch", any_size=True)
        key = (
            None
            if seed is None
            else _digest("shuffle", integer(seed, "seed", any_size=True), epoch)
        )
    share = _share(client, total)
    if key is None:
        return np.arange(share.start, share.stop, dtype=np.int64)
    # Unlike a Generator's, this stream is the same in every version of NumPy.
    order = np.random.RandomState(np.frombuffer(key, "<u4")).permutation(total)
    return order[share].astype(np.int64)


def shard_batch(client: Client | Elastic, batch: T, axis: int = 0) -> T:
    """Return this rank's part of a batch, cut as `numpy.array_split` cuts.

        mine = train.shard_batch(client, {"label": labels, "text": ["a", "b", "c", "d"]})

    Arrays become views. A column is cut with them: that is a list, or a tuple of strings, which has
    one item for each row and holds no array. All else is passed on whole, so write a constant as a
    tuple of numbers, such as `(0.485, 0.456, 0.406)`.

    Args:
        client: It gives the rank and the number of parts.
        batch: An array, or dicts, lists and tuples that hold at least one.
        axis: The axis of the arrays that counts the rows.

    Raises:
        UsageError: There is no array, or the arrays lack `axis` or differ in length on it.
    """
    client = current(client)
    lengths: dict[int, Path] = {}
    around_arrays: set[Path] = set()

    def measure(path: Path, leaf: Any) -> None:
        if not (shape := getattr(leaf, "shape", ())):
            return
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"batch{subscripts(path)}, of shape {tuple(shape)}, has no axis {axis}"
            )
        around_arrays.update(path[:depth] for depth in range(len(path)))
        lengths.setdefault(shape[axis], path)
        if len(lengths) > 1:
            first, second = (f"batch{subscripts(at)} has {n}" for n, at in lengths.items())
            raise ValueError(f"along axis {axis}, {first} but {second}")

    def is_column(path: Path, value: Any) -> bool:
        if not isinstance(value, list) or len(value) != rows or path in around_arrays:
            return _is_text_column(value, rows)
        # torch's loader turns a field of several strings into a list of columns.
        return not all(_is_text_column(item, rows) for item in value)

    def cut(path: Path, leaf: Any) -> Any:
        if shape := getattr(leaf, "shape", ()):
            before = [slice(None)] * (axis % len(shape))
            return leaf[(*before, share) if before else share]
        return leaf[share] if isinstance(leaf, list | tuple) else leaf

    with checking("shard_batch", client):
        axis = integer(axis, "axis")
        map_leaves(measure, batch)
        if not lengths:
            raise ValueError("the batch holds no array with an axis to cut")
        (rows,) = lengths
        share = _share(client, rows)
        return cast(T, map_leaves(cut, batch, is_column))


def _is_text_column(value: Any, rows: int) -> bool:
    fits = type(value) is tuple and len(value) == rows
    return fits and all(isinstance(item, str | bytes) for item in value)


def rank_seed(client: Client | Elastic, base: int) -> int:
    """Return a seed of 63 bits that depends only on the rank and on `base`.

        rng = np.random.default_rng(train.rank_seed(client, 1234))

    Args:
        client: It gives the rank.
        base: The job's seed.

    Raises:
        UsageError: `base` is not an integer.
    """
    client = current(client)
    with checking("rank_seed", client):
        return (
            int.from_bytes(_digest("rank", client.rank, integer(base, "base", any_size=True))[:8])
            >> 1
        )


def lockstep(client: Client | Elastic, batches: Iterable[T] | AsyncIterable[T]) -> "Lockstep[T]":
    """Iterate over this rank's batches, and then None until every rank has run out.

        async for batch in train.lockstep(client, loader):
            step = reducer.step(weight=0 if batch is None else len(batch))

    It serves `for` and `async for`. Each round is a collective, so ranks that leave the loop early
    must all do so in the same one. Cancelling the await of a round loses no batch: the next await
    resumes that round.

    Args:
        client: Every rank of its group runs the loop. With an `Elastic`, take the batches within
            blocks; one that is repeated gets the same batches again.
        batches: An iterable, or for `async for` also an asynchronous one.

    Raises:
        UsageError: `batches` is not iterable, or is asynchronous in a plain `for`.
        CollectiveError: A round has failed, as any collective may.
    """
    if not isinstance(batches, AsyncIterable | Iterable) and not hasattr(batches, "__getitem__"):
        raise refusal("lockstep", current(client), f"a {type(batches).__name__} is not iterable")
    return Lockstep(client, batches)


class _Taken(Follower):
    """The batches that have come from an iterator, and may yet be needed.

    Attributes:
        in_block: The current block of an elastic loop has had these.
        waiting: These are handed out next.
        round: This is the vote before the first of them.
    """

    def __init__(self) -> None:
        self.in_block: list[Any] = []
        self.waiting: list[Any] = []
        self.round: Work[Any] | None = None

    def begin(self) -> None:
        self.in_block = []

    def regroup(self, client: Client) -> None:
        self.round = None

    def roll_back(self) -> None:
        self.in_block, self.waiting = [], self.in_block + self.waiting


class Lockstep(Iterator[T | None], AsyncIterator[T | None]):
    """The iterator of `lockstep`. Like a generator, it can be run through once."""

    def __init__(self, client: Client | Elastic, batches: Any) -> None:
        self._client, self._batches = client, batches
        self._iterator: Iterator[T] | AsyncIterator[T] | None = None
        self._has_run_out = False
        self._taken, self._progress = _Taken(), progress_of(client)
        if self._progress is not None:
            self._progress.follow(self._taken)

    def __next__(self) -> T | None:
        if not self._taken.waiting:
            self._take(self._next())
        if not self._vote().wait():
            raise StopIteration
        return self._release()

    async def __anext__(self) -> T | None:
        if not self._taken.waiting:
            self._take(await self._anext())
        if not await self._vote():
            raise StopAsyncIteration
        return self._release()

    def _next(self) -> Any:
        if self._iterator is None:
            if isinstance(self._batches, AsyncIterable) and not isinstance(self._batches, Iterable):
                complaint = "asynchronous batches need `async for`"
                raise refusal("lockstep", current(self._client), complaint)
            self._iterator = iter(self._batches)
        return _END if self._has_run_out else next(self._iterator, _END)  # type: ignore[arg-type]

    async def _anext(self) -> Any:
        if self._iterator is None and isinstance(self._batches, AsyncIterable):
            self._iterator = aiter(self._batches)
        if isinstance(self._iterator, AsyncIterator):
            return _END if self._has_run_out else await anext(self._iterator, _END)
        return self._next()

    def _take(self, batch: Any) -> None:
        self._has_run_out = batch is _END
        self._taken.waiting.append(batch)

    def _vote(self) -> Work[Any]:
        """The batch stays first in line until its round has passed."""
        taken, name = self._taken, reserved("lockstep", first=True)
        if taken.round is None:
            has_one = taken.waiting[0] is not _END
            taken.round = current(self._client).all_reduce(has_one, "or", name=name)
        return taken.round

    def _release(self) -> T | None:
        taken = self._taken
        taken.round, batch = None, taken.waiting.pop(0)
        if self._progress is not None and self._progress.is_in_block:
            taken.in_block.append(batch)
        return None if batch is _END else cast(T, batch)


def _share(client: Client, total: int) -> slice:
    return slice(*split(total, client.world_size)[client.rank])


def _digest(purpose: str, *numbers: int) -> bytes:
    return hashlib.blake2b(" ".join([purpose, *map(hex, numbers)]).encode()).digest()
