"""An authenticated connection between two nodes, as it is handed to an executor."""

import mmap
from dataclasses import dataclass

from collective.transport.bundle import Socket

# A shared-memory connection's file holds the counters, a ring for each direction, and the trays.
RING_BYTES = 1 << 20
RINGS_FILE_BYTES = (1 << 16) + 2 * RING_BYTES + 8 * (256 << 10)
# Each ring is mapped twice, and the peer's arena takes a page.
RINGS_MAPPED_BYTES = RINGS_FILE_BYTES + 2 * RING_BYTES + mmap.PAGESIZE


@dataclass
class Connection:
    """Nothing has been read from `socket` beyond the handshake, and it does not block.

    Over TCP the socket, which may be a bundle, carries the frames. Over shared memory the rings do,
    and the socket, a Unix one, only wakes a sleeping peer and tells of its death.

    Attributes:
        rings: A zeroed memfd of RINGS_FILE_BYTES that both nodes hold, or None over TCP.
        arena: The memfd that holds the peer's `empty` arrays, if there are rings and it has one.
        room: Address space that is kept for the rings until the executor maps them.
    """

    socket: Socket
    rings: int | None = None
    arena: int | None = None
    room: mmap.mmap | None = None

    def free_room(self) -> None:
        if self.room is not None:
            self.room.close()
