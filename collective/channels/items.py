"""A queue's item as bytes: packed if it is short, and else a manifest with its flat bytes."""

import struct
from typing import Any

import numpy as np

from collective.buffers import Bytes
from collective.channels.assembly import Assembly
from collective.channels.copies import Pair, jobs_for
from collective.channels.manifest import aligned, read_manifest
from collective.channels.outbox import LARGE
from collective.channels.snapshot import Snapshot
from collective.devices.base import Device
from collective.devices.cpu import CPU
from collective.transport.codec import ProtocolError, encode
from collective.values import inline

# A long item begins with a byte that no packed value does, and with the length of its manifest.
_HEADER = struct.Struct("<BI")
_LONG = 0
# An item counts for at least this many bytes, or half of what it takes, which bounds real memory.
_LEAST_COST = 128


def pack_short(value: object, device: Device) -> tuple[bytes, int] | None:
    """Return a short value's bytes and its cost against `max_bytes`, if it can be packed at once.

    It cannot while the caller's streams are busy, since they may be filling its pinned memory.
    Raises ValueError.
    """
    if device is not CPU and (event := device.record_event()) and not event.reached():
        return None
    if (packed := inline.pack(value, LARGE)) is None:
        return None
    return packed, max(inline.counted_bytes(packed), len(packed) // 2, _LEAST_COST)


class LongItem:
    """A value that is yet to be copied. Raises ValueError."""

    def __init__(self, value: object, device: Device) -> None:
        self.snapshot = Snapshot(value, device)
        manifest = self.snapshot.manifest
        encoded = encode(manifest)
        self._head = _HEADER.pack(_LONG, len(encoded)) + encoded
        counted = len(manifest.plain) + sum(manifest.end(p) - p.start for p in manifest.pieces)
        self.cost = max(counted, (len(encoded) + manifest.nbytes) // 2, _LEAST_COST)

    def allocate(self) -> tuple[Bytes, list[Pair]]:
        """Return the item's bytes, and the copies that complete them."""
        start = aligned(len(self._head))
        data = np.empty(start + self.snapshot.manifest.nbytes, np.uint8)
        data[:start] = np.frombuffer(self._head.ljust(start, b"\0"), np.uint8)
        return data, self.snapshot.pairs(data[start:])


def unpack(data: Bytes, device: Device) -> Any:
    """Return the item's value on this device, or raise ValueError. It may take `data` over."""
    view = data.data
    if len(view) < _HEADER.size:
        raise ValueError("the item is cut short")
    if view[0] != _LONG:
        value = inline.unpack(view)
        return value if device is CPU else unpack(_lengthen(value), device)
    end = _HEADER.size + _HEADER.unpack_from(view)[1]
    try:
        manifest = read_manifest(bytes(view[_HEADER.size : end]))
    except ProtocolError as error:
        raise ValueError(f"the item has {error}") from None
    if len(view) != aligned(end) + manifest.nbytes:
        raise ValueError("the item is cut short")
    assembly = Assembly([(manifest, data[aligned(end) :])], device, tied=False, takes_over=True)
    _copy(assembly.pairs, device)
    return assembly.result()


def _lengthen(value: object) -> Bytes:
    """A short item unpacks on the host, and a long one on any device."""
    data, pairs = LongItem(value, CPU).allocate()
    _copy(pairs, CPU)
    return data


def _copy(pairs: list[Pair], device: Device) -> None:
    for job in jobs_for(pairs, device, None, 1):
        job()
