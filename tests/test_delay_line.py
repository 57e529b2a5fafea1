"""The benchmarks' link that delays and loses packets."""

import contextlib
import random
import socket
import struct
import subprocess
import sys

import pytest

from benchmarks import delay_line, shaped
from benchmarks.delay_line import Direction, Loss, count_packets, without

SEGMENT, HEADERS = 100, 64
PAYLOAD = random.Random(0).randbytes(450)
FIRST_SEQUENCE = (1 << 32) - 150
ACK, FIN_PSH, CWR = 0x10, 0x09, 0x80

ECHO = """
import random, socket, sys, time
data = random.Random(0).randbytes(1 << 20)
if sys.argv[1] == "0":
    listener = socket.create_server(("192.0.2.1", 5000))
    print(flush=True)
    peer = listener.accept()[0]
    peer.sendall(peer.recv(1))
    peer.sendall(data)
    peer.recv(1)
else:
    peer = socket.create_connection(("192.0.2.1", 5000))
    started = time.monotonic()
    peer.sendall(b"x")
    assert peer.recv(1) == b"x" and time.monotonic() - started >= 0.004
    assert peer.recv(len(data), socket.MSG_WAITALL) == data
"""


def folded(data):
    total = sum(word for (word,) in struct.iter_unpack("!H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total


def super_packet():
    virtio = struct.pack("BBHHHH", 1, 1, 54, SEGMENT, 34, 16)
    addresses = bytes([192, 0, 2, 1, 192, 0, 2, 2])
    ip = struct.pack("!BBHHHBBH", 0x45, 0, 40 + len(PAYLOAD), 7, 0x4000, 64, 6, 1) + addresses
    tcp = struct.pack("!HHIIBBHHH", 1, 2, FIRST_SEQUENCE, 0, 0x50, ACK | FIN_PSH | CWR, 9, 1, 0)
    return memoryview(virtio + bytes(12) + b"\x08\x00" + ip + tcp + PAYLOAD)


@pytest.mark.parametrize(
    ("lost", "left"),
    [
        ([2], [(0, 200), (300, 450)]),
        ([0], [(100, 450)]),
        ([4], [(0, 400)]),
        ([1, 2, 3], [(0, 100), (400, 450)]),
        ([0, 1, 2, 3, 4], []),
    ],
)
def test_a_lost_segment_is_cut_out_of_its_super_packet(lost, left):
    assert count_packets(super_packet()) == 5
    for piece, (start, end) in zip(without(super_packet(), lost), left, strict=True):
        ip, (sequence, flags, checksum) = piece[24:44], struct.unpack_from("!I5xB2xH", piece, 48)
        assert piece[HEADERS:] == PAYLOAD[start:end]
        assert piece[1] == (end - start > SEGMENT)
        assert (int.from_bytes(ip[2:4]), folded(ip)) == (40 + end - start, 0xFFFF)
        assert sequence == (FIRST_SEQUENCE + start) % (1 << 32)
        assert flags == ACK | CWR * (start == 0) | FIN_PSH * (end == len(PAYLOAD))
        assert checksum == folded(ip[12:] + struct.pack("!HH", 6, 20 + end - start))


@pytest.mark.parametrize("count", [1, 45])
def test_the_share_of_lost_packets_does_not_depend_on_their_grouping(monkeypatch, count):
    monkeypatch.setattr(delay_line, "random", random.Random(0))
    loss = Loss(0.02)
    assert sum(len(loss.among(count)) for _ in range(90_000 // count)) == pytest.approx(1800, 0.1)


def test_frames_wait_their_time_and_a_full_ring_drops_the_newest(monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(delay_line, "time", clock := Clock())
    outer, inner = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with outer, inner:
        way, arrived = Direction(inner.fileno(), inner.fileno(), 8, 200_000, 0), []
        for clock.now in range(60):
            way.deliver()
            with contextlib.suppress(BlockingIOError):
                frame = outer.recv(1 << 17)
                assert frame == bytes([clock.now - 8]) * 50_000
                arrived.append(frame[0])
            outer.send(bytes([clock.now]) * 50_000)
            way.take()
    assert arrived[:5] == [0, 1, 2, 3, 9] and 15 < len(arrived) < 30


@pytest.mark.skipif(not shaped.can_delay(), reason="needs root, iproute2 and /dev/net/tun")
def test_tcp_crosses_a_lossy_link_late_and_whole():
    with shaped._hosts(2, 1e8, round_trip=0.004, loss=0.01) as hosts:
        server, client = (
            ["ip", "netns", "exec", host, sys.executable, "-c", ECHO, str(rank)]
            for rank, host in enumerate(hosts)
        )
        with subprocess.Popen(server, stdout=subprocess.PIPE) as sender:
            try:
                sender.stdout.readline()
                subprocess.run(client, check=True, timeout=60)
            finally:
                sender.kill()
