"""A link that delays and loses packets, for kernels without netem. It ends with its input.

It makes two TAP devices, prints a line, and passes each one's packets to the other after the delay.
The devices take TCP's super-packets of up to 64 KiB whole, which is what makes it fast. Loss still
strikes single packets of the MTU's size, which are cut out of their super-packet.
"""

import argparse
import errno
import fcntl
import math
import mmap
import os
import random
import select
import struct
import time
from collections import deque
from collections.abc import Iterator, Sequence

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x1, 0x2

# A frame is a virtio_net_hdr of 10 bytes, an Ethernet header of 14, and the packet.
_GSO_TYPE, _GSO_SIZE, _IP = 1, 4, 24
_MAX_FRAME = _IP + (1 << 16)
_FIN, _PSH, _CWR = 0x01, 0x08, 0x80

# A pause of this many seconds lets packets gather, so that each does not cost a wake-up.
_TICK = 200e-6
_MAX_BATCH = 256


def _layout(frame: memoryview) -> tuple[int, int, int]:
    """Return where a super-packet's TCP header and payload begin, and its segments' size."""
    tcp = _IP + (frame[_IP] & 15) * 4
    return tcp, tcp + (frame[tcp + 12] >> 4) * 4, struct.unpack_from("H", frame, _GSO_SIZE)[0]


def count_packets(frame: memoryview) -> int:
    """Return how many packets the frame would be on a wire."""
    if not frame[_GSO_TYPE]:
        return 1
    _, payload, size = _layout(frame)
    return -((payload - len(frame)) // size)


def _sum(words: bytes | bytearray) -> int:
    """Return the one's complement sum of 16-bit words that are not all zero."""
    return int.from_bytes(words) % 0xFFFF or 0xFFFF


def _piece(frame: memoryview, first: int, end: int) -> bytearray:
    """Return a frame of the super-packet's segments from `first` to before `end`."""
    tcp, payload, size = _layout(frame)
    piece = bytearray(frame[:payload]) + frame[payload + first * size : payload + end * size]
    if end - first == 1:
        piece[_GSO_TYPE] = 0
    (identity,) = struct.unpack_from("!H", frame, _IP + 4)
    struct.pack_into("!HH", piece, _IP + 2, len(piece) - _IP, (identity + first) % (1 << 16))
    struct.pack_into("!H", piece, _IP + 10, 0)
    struct.pack_into("!H", piece, _IP + 10, 0xFFFF - _sum(piece[_IP:tcp]))
    (sequence,) = struct.unpack_from("!I", frame, tcp + 4)
    struct.pack_into("!I", piece, tcp + 4, (sequence + first * size) % (1 << 32))
    if first:
        piece[tcp + 13] &= ~_CWR
    if end < count_packets(frame):
        piece[tcp + 13] &= ~(_FIN | _PSH)
    # Where the checksum is offloaded, its field holds the sum of the pseudo-header alone.
    pseudo = piece[_IP + 12 : _IP + 20] + struct.pack("!HH", frame[_IP + 9], len(piece) - tcp)
    struct.pack_into("!H", piece, tcp + 16, _sum(pseudo))
    return piece


def without(frame: memoryview, lost: Sequence[int]) -> Iterator[bytearray]:
    """Yield the frames that are left once these packets, in rising order, are cut out."""
    first = 0
    for end in *lost, count_packets(frame):
        if first < end:
            yield _piece(frame, first, end)
        first = end + 1


class Loss:
    """Loses each packet with the same probability, by drawing the gaps between the lost ones."""

    def __init__(self, rate: float) -> None:
        self._scale = 1 / math.log1p(-rate)
        self._next = self._gap()

    def _gap(self) -> int:
        return int(math.log1p(-random.random()) * self._scale)

    def among(self, count: int) -> list[int]:
        """Return which of the next `count` packets are lost."""
        lost = []
        while self._next < count:
            lost.append(self._next)
            self._next += 1 + self._gap()
        self._next -= count
        return lost


class Direction:
    """The frames on their way from one device to the other, in a ring of `capacity` bytes."""

    def __init__(self, source: int, sink: int, delay: float, capacity: int, loss: float) -> None:
        self._source, self._sink, self._delay = source, sink, delay
        self._loss = Loss(loss) if loss else None
        # A frame begins within the capacity, and may end beyond it.
        flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        self._ring = memoryview(mmap.mmap(-1, capacity + _MAX_FRAME, flags))
        self._capacity = capacity
        self._held: deque[tuple[float, int, int]] = deque()  # Each is (when due, start, end).
        self._tail = 0

    def next_due(self) -> float:
        return self._held[0][0] if self._held else math.inf

    def take(self) -> int:
        """Read the frames that wait, drop those that find the ring full, and return how many."""
        held, due = self._held, time.monotonic() + self._delay
        for count in range(_MAX_BATCH):
            start = self._tail if held else 0
            try:
                if held and start <= held[0][1] < start + _MAX_FRAME:
                    os.read(self._source, _MAX_FRAME)
                    continue
                end = start + os.readv(self._source, [self._ring[start : start + _MAX_FRAME]])
            except BlockingIOError:
                return count
            held.append((due, start, end))
            self._tail = end if end < self._capacity else 0
        return _MAX_BATCH

    def deliver(self) -> None:
        held, now = self._held, time.monotonic()
        for _ in range(_MAX_BATCH):
            if not held or held[0][0] > now:
                return
            _, start, end = held.popleft()
            frame = self._ring[start:end]
            if self._loss and (lost := self._loss.among(count_packets(frame))):
                for piece in without(frame, lost):
                    self._write(piece)
            else:
                self._write(frame)

    def _write(self, frame: memoryview | bytearray) -> None:
        try:
            os.write(self._sink, frame)
        except OSError as error:
            # A device that is down takes nothing.
            if error.errno != errno.EIO:
                raise


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    return tap


def carry(near: int, far: int, delay: float, capacity: int, loss: float) -> None:
    ways = [Direction(*ends, delay, capacity, loss) for ends in ((near, far), (far, near))]
    print("ready", flush=True)
    while True:
        taken = max(way.take() for way in ways)
        for way in ways:
            way.deliver()
        wait = min(way.next_due() for way in ways) - time.monotonic()
        if taken == _MAX_BATCH or wait < -_TICK:
            continue
        # Only a quiet link is woken by a packet.
        watched, wait = ([], _TICK) if taken or wait < _TICK else ([near, far], min(wait, 60))
        if 0 in select.select([0, *watched], [], [], wait)[0] and not os.read(0, 4096):
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("taps", nargs=2, metavar="TAP", help="the names of the devices to make")
    parser.add_argument("--delay", type=float, required=True, help="seconds, each way")
    parser.add_argument("--capacity", type=int, default=1 << 27, help="bytes held each way")
    parser.add_argument("--loss", type=float, default=0, help="the share of packets to lose")
    given = parser.parse_args()
    if given.delay < 0 or given.capacity < _MAX_FRAME or not 0 <= given.loss < 1:
        parser.error(f"it takes a delay from 0, a capacity from {_MAX_FRAME}, and a loss below 1")
    carry(*map(_open_tap, given.taps), given.delay, given.capacity, given.loss)


if __name__ == "__main__":
    main()
