"""Brings a state from the ranks that hold it to those that are behind.

The first holder's state is the one that counts. Its large arrays are cut into pieces, which several
holders send at once. They compare checksums meanwhile, and the first sends again what differs. The
ranks that are behind form a pipeline, so the holders send the state once, however many there are.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from collective.annotations import Timeout
from collective.client import Client
from collective.errors import UsageError, printable
from collective.extension import (
    CODES,
    Array,
    Device,
    arrays_for,
    device_named,
    flatten,
    is_tensor,
    reraise_from_handler,
    reserved,
)
from collective.train.arguments import refusal
from collective.train.driving import Routine
from collective.train.nested import Path, map_leaves
from collective.work import Work

# A piece costs about a millisecond, so there are only as many as keep the pipeline full.
_PIECES_PER_PAIR = 8
_LEAST_PIECE_BYTES = 8 << 20
_LARGE_BYTES = 64 << 10
_NAME = reserved("state")

# A piece is slices of flat arrays.
Piece = list[Array]


def checksum(device: Device, value: object, name: str) -> int:
    """Return 63 bits of a value's hash, or raise ValueError if it cannot travel."""
    flat = flatten(value, device, name, carries=True)
    return _hash(device, [*flat.arrays, *flat.blob], flat.layout)


def transfer(
    client: Client, sources: Sequence[int], behind: Sequence[int], state: Any, timeout: Timeout
) -> Routine[Any]:
    """Every rank runs this. The `sources` pass their `state`, and those `behind` get one."""
    device, rank, first = device_named(client.device), client.rank, sources[0]
    count, route = _PIECES_PER_PAIR * len(sources) * len(behind), _Route(client, behind, timeout)
    pieces: list[Piece] = []
    head = layout = None
    if rank in sources:
        outline, shapes, flats = _take_apart(device, state)
        head, pieces = (outline, shapes), _cut(flats, count)
        layout = _hash(device, [], (shapes, [flat.dtype.name for flat in flats]))
    layouts = yield client.all_gather(layout, ragged=True, name=_NAME, timeout=timeout)
    alike = [source for source in sources if layouts[source] == layouts[first]]
    head = yield from route.pass_head(first, head)
    if rank in behind:
        state, flats = _put_together(device, *head)
        pieces = _cut(flats, count)
    senders = dict(zip(range(len(pieces)), itertools.cycle(alike)))
    moving = route.start(pieces, senders)
    checked = [i for i, sender in senders.items() if sender != first and rank in (first, sender)]
    own = {index: _hash(device, pieces[index]) for index in checked}
    yield from route.finish(moving)
    checksums = yield client.all_gather(own, ragged=True, name=_NAME, timeout=timeout)
    wanted = sorted(checksums[first].items())
    wrong = {i: first for i, its in wanted if checksums[alike[i % len(alike)]][i] != its}
    yield from route.finish(route.start(pieces, wrong))
    return state


class _Route:
    """One rank's part in the pipeline, which leads from the sources through those `behind`."""

    def __init__(self, client: Client, behind: Sequence[int], timeout: Timeout) -> None:
        self._client, self._timeout = client, timeout
        self._is_behind = client.rank in behind
        place = behind.index(client.rank) if self._is_behind else -1
        self._before = behind[place - 1] if place > 0 else None
        self._after = behind[place + 1 : place + 2]

    def pass_head(self, source: int, head: Any) -> Routine[Any]:
        """If it cannot travel, those that are behind fail, since the job can do without them."""
        if self._is_behind:
            head = yield self._receive(source, None)
        elif self._client.rank != source:
            return None
        try:
            yield from _all(self._send(head))
        except UsageError as error:
            reraise_from_handler(error)
            yield from _all(self._send(str(error).rstrip(".")))
        if isinstance(head, str):
            complaint = f"the job's state cannot travel: {printable(head)}"
            raise refusal("Elastic", self._client, complaint)
        return head

    def start(self, pieces: Sequence[Piece], senders: Mapping[int, int]) -> list[Work[Any]]:
        """`senders` has the source of each piece that is to move, by index."""
        if self._is_behind:
            return [self._receive(sender, pieces[index]) for index, sender in senders.items()]
        own = (pieces[index] for index, sender in senders.items() if sender == self._client.rank)
        return [work for piece in own for work in self._send(piece)]

    def finish(self, started: Sequence[Work[Any]]) -> Routine[None]:
        passed_on: list[Work[None]] = []
        for work in started:
            piece = yield work
            passed_on += self._send(piece) if self._is_behind else ()
        yield from _all(passed_on)

    def _send(self, message: object) -> list[Work[None]]:
        return [
            self._client.send(message, to, tag=_NAME, timeout=self._timeout) for to in self._after
        ]

    def _receive(self, source: int, out: Piece | None) -> Work[Any]:
        sender = source if self._before is None else self._before
        return self._client.recv(sender, tag=_NAME, out=out, timeout=self._timeout)


def _all(works: Iterable[Work[Any]]) -> Routine[None]:
    for work in works:  # noqa: UP028 (A list's iterator cannot be sent to.)
        yield work


def _take_apart(device: Device, state: Any) -> tuple[Any, dict[int, Any], list[Array]]:
    """Return the state with each large array emptied, and by leaf their shapes and elements."""
    shapes: dict[int, Any] = {}
    flats, leaves = [], itertools.count()

    def take(_: Path, leaf: Any) -> Any:
        index = next(leaves)
        if (array := _if_large(device, leaf)) is None:
            return leaf
        shapes[index] = tuple(array.shape)
        flats.append(arrays_for(device, [array]).ready(array).reshape(-1))
        return leaf.new_empty(0) if is_tensor(leaf) else flats[-1][:0]

    return map_leaves(take, state), shapes, flats


def _if_large(device: Device, leaf: Any) -> Array | None:
    """What cannot be seen as an array stays in the outline, and `send` says why."""
    try:
        array = device.view(leaf) if hasattr(leaf, "shape") else None
    except (TypeError, ValueError) as error:
        reraise_from_handler(error)
        return None
    is_large = array is not None and array.nbytes >= _LARGE_BYTES and array.dtype.name in CODES
    return array if is_large else None


def _put_together(device: Device, outline: Any, shapes: dict[int, Any]) -> tuple[Any, list[Array]]:
    """Return the state with new large arrays, and their elements, which have yet to be filled."""
    flats, leaves = [], itertools.count()

    def allocate(_: Path, leaf: Any) -> Any:
        if (shape := shapes.get(next(leaves))) is None:
            return leaf
        array = leaf.new_empty(shape) if is_tensor(leaf) else device.empty(shape, leaf.dtype)
        flats.append(device.view(array).reshape(-1))
        return array

    return map_leaves(allocate, outline), flats


def _cut(flats: Sequence[Array], count: int) -> list[Piece]:
    pieces: list[Piece] = []
    room, piece_bytes = 0, max(_LEAST_PIECE_BYTES, sum(flat.nbytes for flat in flats) // count)
    for flat in flats:
        while flat.size:
            if room < flat.itemsize:
                pieces.append([])
                room = piece_bytes
            part, flat = flat[: room // flat.itemsize], flat[room // flat.itemsize :]
            pieces[-1].append(part)
            room -= part.nbytes
    return pieces


def _hash(device: Device, arrays: Iterable[Array], described: object = None) -> int:
    hasher = xxhash.xxh3_64(repr(described).encode())
    for array in arrays:
        dense = np.ascontiguousarray(arrays_for(device, [array]).on_host(array))
        if dense.nbytes:
            hasher.update(dense.reshape(-1).view(np.uint8).data)
    return hasher.intdigest() >> 1
