"""Brings a state from the ranks that hold it to those that are behind.

The first holder's state is the one that counts. Its large arrays are cut into pieces, which several
holders send at once, each only where its checksum shows the same bytes. The ranks that are behind
form a pipeline, so the holders send the state once, however many there are.
"""

import itertools
from collections.abc import Iterable, Sequence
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

# More would add little to a receiver's link, and each has to call `save`.
MAX_SOURCES = 8

# A piece costs about a millisecond, so there are only as many as keep the pipeline full.
_PIECES_PER_PAIR = 8
_LEAST_PIECE_BYTES = 8 << 20
_LARGE_BYTES = 64 << 10
_NAME = reserved("state")

# A piece is slices of flat arrays. A claim is a state's layout, and a checksum or None by piece.
Piece = list[Array]
Claim = tuple[int, list[int | None]]


def checksum(device: Device, value: object, name: str) -> int:
    """Return 63 bits of a value's hash, or raise ValueError if it cannot travel."""
    flat = flatten(value, device, name, carries=True)
    return _hash(device, [*flat.arrays, *flat.blob], flat.layout)


def transfer(
    client: Client, sources: Sequence[int], behind: Sequence[int], state: Any, timeout: Timeout
) -> Routine[Any]:
    """Every rank runs this. The `sources` pass their `state`, and those `behind` get one."""
    device, rank, claim = device_named(client.device), client.rank, None
    count = _PIECES_PER_PAIR * len(sources) * len(behind)
    if rank in sources:
        outline, shapes, flats = _take_apart(device, state)
        pieces = _cut(flats, count)
        claim = _claim(device, pieces, shapes, sources.index(rank), len(sources))
    claims = yield client.all_gather(claim, ragged=True, name=_NAME, timeout=timeout)
    senders = _senders(sources, [claims[source] for source in sources])
    sends: list[Work[None]] = []

    def send(message: object, receivers: Sequence[int]) -> None:
        sends.extend(client.send(message, to, tag=_NAME, timeout=timeout) for to in receivers)

    if rank in behind:
        place = behind.index(rank)
        first, following = behind[place - 1] if place else sources[0], behind[place + 1 : place + 2]
        head = yield client.recv(first, tag=_NAME, timeout=timeout)
        send(head, following)
        if isinstance(head, str):
            yield from _all(sends)
            raise refusal("Elastic", client, f"the job's state cannot travel: {printable(head)}")
        state, flats = _put_together(device, *head)
        pieces = _cut(flats, count)
        receives = [
            client.recv(first if place else sender, tag=_NAME, out=piece, timeout=timeout)
            for sender, piece in zip(senders, pieces, strict=True)
        ]
        for receive in receives:
            send((yield receive), following)
    elif rank in sources:
        if rank == sources[0]:
            try:
                yield client.send((outline, shapes), behind[0], tag=_NAME, timeout=timeout)
            except UsageError as error:
                reraise_from_handler(error)
                # The job can go on without those that are behind, but not without its holders.
                send(str(error).rstrip("."), behind[:1])
        for index, sender in enumerate(senders):
            if sender == rank:
                send(pieces[index], behind[:1])
    yield from _all(sends)
    return state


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


def _claim(device: Device, pieces: Sequence[Piece], shapes: object, own: int, count: int) -> Claim:
    """The sources take the pieces in turn. The first checks the others', and they their own."""
    layout = _hash(device, [], (shapes, [[part.dtype.name for part in each] for each in pieces]))
    return layout, [
        _hash(device, piece) if index % count and own in (0, index % count) else None
        for index, piece in enumerate(pieces)
    ]


def _senders(sources: Sequence[int], claims: Sequence[Claim]) -> list[int]:
    (layout, checksums), senders = claims[0], []
    for index, wanted in enumerate(checksums):
        its_layout, its_checksums = claims[turn := index % len(sources)]
        senders.append(
            sources[turn if its_layout == layout and its_checksums[index] == wanted else 0]
        )
    return senders


def _hash(device: Device, arrays: Iterable[Array], described: object = None) -> int:
    hasher = xxhash.xxh3_64(repr(described).encode())
    for array in arrays:
        dense = np.ascontiguousarray(arrays_for(device, [array]).on_host(array))
        if dense.nbytes:
            hasher.update(dense.reshape(-1).view(np.uint8).data)
    return hasher.intdigest() >> 1
