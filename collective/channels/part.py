"""One part of a version, as a process holds it. Its bytes never change once they have arrived."""

import bisect
from collections.abc import Callable

import numpy as np
import xxhash

from collective.buffers import Bytes
from collective.channels.history import Changes, History
from collective.channels.manifest import Manifest
from collective.channels.memory import Location, Room
from collective.channels.messages import Chunk
from collective.cluster.orchestrator.channel_messages import Stamp
from collective.transport.pipe import Payload
from collective.transport.waiting import Notifier

try:
    from collective._core import apply_changes, find_changes, gather_changes, merge_changes
except ImportError:
    from collective.channels.numpy_changes import (
        apply_changes,
        find_changes,
        gather_changes,
        merge_changes,
    )

# A relay passes on whole chunks, so each hop adds the time of one. With this many, a chain of
# eight takes a ninth longer than one subscriber.
_CHUNKS = 64
_LEAST_CHUNK, _MOST_CHUNK = 64 << 10, 4 << 20


def checksum(data: Payload, seed: int = 0) -> int:
    hasher = xxhash.xxh3_64(seed=seed % (1 << 64))
    # Unlike the function that does it all at once, this gives up the GIL in every release.
    hasher.update(data)
    return hasher.intdigest()


class Part:
    """It is known by its stamp first, then gets a manifest and memory, and then fills in order.

    Attributes:
        encoded: Its manifest as it travels.
        arrived: The number of chunks that are there, and checked.
        uncompared: For so many of the last chunks, its history is still being worked out.
        is_abandoned: The rest will never come.
    """

    manifest: Manifest

    def __init__(self, stamp: Stamp, history: History) -> None:
        self.stamp, self.history = stamp, history
        self.encoded = b""
        self.data: Bytes = np.empty(0, np.uint8)
        self.location: Location | None = None
        self.arrived = self.chunks = self.uncompared = self._chunk_bytes = 0
        self.is_abandoned = False
        self._checksums: dict[int, int] = {}
        self._notifier = Notifier()

    @property
    def is_whole(self) -> bool:
        return bool(self.encoded) and self.arrived == self.chunks

    def describe(self, manifest: Manifest, encoded: bytes, room: Room) -> None:
        self.manifest, self.encoded = manifest, encoded
        self.data, self.location = room.data, room.location
        wanted = 1 << (manifest.nbytes // _CHUNKS).bit_length() >> 1
        self._chunk_bytes = min(max(wanted, _LEAST_CHUNK), _MOST_CHUNK)
        self.chunks = -(-manifest.nbytes // self._chunk_bytes)

    def chunk(self, index: int) -> Bytes:
        return self.data[index * self._chunk_bytes : (index + 1) * self._chunk_bytes]

    def changed(self) -> None:
        """Wake whoever waits in `until`."""
        self._notifier.notify()

    async def until(self, condition: Callable[[], object]) -> None:
        await self._notifier.until(lambda: condition() or self.is_abandoned)

    def compare(self, old: "Part", found: list[Changes | None], count: int) -> None:
        """Add so many more chunks' changes from the part before. Any thread may call this."""
        pieces = self.manifest.pieces
        for index in range(len(found), len(found) + count):
            before, chunk = old.chunk(index), self.chunk(index)
            # Any width is correct. That of the dtype in the chunk's middle takes the fewest bytes.
            middle = index * self._chunk_bytes + chunk.size // 2
            piece = pieces[bisect.bisect_right(pieces, middle, key=lambda each: each.start) - 1]
            size = self.manifest.dtype(piece).itemsize
            width = min(size & -size, 8)
            is_alike = old._chunk_bytes == self._chunk_bytes and before.size == chunk.size
            gaps = find_changes(before, chunk, width) if is_alike else None
            found.append(None if gaps is None else Changes(width, gaps))
            if gaps is not None:
                # The chunk is in the cache now, and sending its changes will not bring it there.
                self._checksums[index] = self._checksum(index)

    def encode(self, index: int, base: int | None) -> tuple[Chunk, list[Payload]]:
        """Return a chunk for somebody who has the serial `base`, in whichever form is shorter."""
        chunk = self.chunk(index)
        if index not in self._checksums:
            self._checksums[index] = self._checksum(index)
        if base is not None and (steps := self.history.changes(base, index)):
            width, gaps = steps[0]
            if len(steps) > 1:
                gaps = merge_changes(tuple(each.gaps for each in steps), chunk.size // width)
            if len(gaps) + len(values := gather_changes(chunk, gaps, width)) < chunk.size:
                return Chunk(self._checksums[index], width, len(gaps)), [gaps, values]
        return Chunk(self._checksums[index]), [chunk]

    def decode(self, message: Chunk, payload: Bytes, base: "Part | None") -> Changes | None:
        """Complete the next chunk, or raise ValueError. A whole one was read into its place."""
        index, changes = self.arrived, None
        if message.width is not None:
            if base is None:
                raise ValueError("it sent changes to nothing")
            changes = Changes(message.width, payload[: message.gaps].tobytes())
            values = payload[message.gaps :]
            apply_changes(self.chunk(index), base.chunk(index), changes.gaps, values, changes.width)
        if self._checksum(index) != message.checksum:
            raise ValueError("a chunk did not match its checksum")
        self._checksums[index] = message.checksum
        self.arrived += 1
        return changes

    def _checksum(self, index: int) -> int:
        """The seed makes a chunk of another place or another version fail, whatever its bytes."""
        return checksum(self.chunk(index), self.stamp.lineage + (self.stamp.serial << 32) + index)
