"""Executors on connections that the tests make, and small programs for them, written by hand."""

import asyncio
import mmap
import os
import socket
import time
from collections import defaultdict
from itertools import combinations

import numpy as np
import pytest

from collective.formats import Format
from collective.program import TEMPORARY, Instruction, Kind, Place, Program
from collective.transport import executor, memfd, tls
from collective.transport.bundle import Bundle
from collective.transport.connection import RINGS_FILE_BYTES, Connection
from collective.transport.executor import DONE, RUNNING, SELF, Ballot
from collective.transport.frames import HEADER_BYTES, Frame, Header
from collective.transport.python_executor.executor import PythonExecutor
from tests import variant
from tests.formats import FORMATS

try:
    from collective.transport.compiled import CompiledExecutor
except ImportError:
    CompiledExecutor = None

# These are the C core over TCP and over shared memory, the Python executor, and the two in turn.
FLAVOURS = ["tcp", "shm", "python", "mixed"]
GROUP, DIGEST = 7, 0x1234_5678_9ABC
ARENA_BYTES = 32 << 20
PATIENCE = 30
F32 = Format.FLOAT32
BARRIER = Program()


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.001)


async def ended(*tickets):
    """Return their states. Nobody drives, so the executors must progress on their own."""
    for ticket in tickets:
        await until(lambda ticket=ticket: ticket.state() != RUNNING)
    return [ticket.state() for ticket in tickets]


async def round_trip(a, b):
    """Once this returns, each has acted on what it was told, and on the other's votes."""
    for sender, receiver in ((a, b), (b, a)):
        heard = len(receiver.messages)
        sender.executor.post(receiver.rank, b"ping")
        await until(lambda receiver=receiver, heard=heard: len(receiver.messages) > heard)


class Endpoint:
    """An executor, and a listener that writes down what it hears."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        self.connections, self.arena, self.arena_file, self.executor = {}, None, None, None
        self.outcomes, self.messages, self.losses, self.reductions = {}, [], {}, []
        self.slots = [SELF if node == rank else node for node in range(size)]
        self.envelopes, self.caught_up, self.diverted = [], [], []
        self.wanted, self._used, self.allocator = [], 0, None

    def hear(self, event):
        methods = {
            executor.Finished: self.finished,
            executor.Arrived: self.message,
            executor.Disconnected: self.lost,
            executor.Reducible: self.reduce,
            executor.Wanted: self.wanted.append,
            executor.Delivered: lambda serial, header, payload: self.envelopes.append(payload),
            executor.CaughtUp: lambda group: self.caught_up.append((group, len(self.envelopes))),
            executor.Diverted: lambda *call: self.diverted.append(call),
        }
        methods[type(event)](*event)

    def finished(self, group, call, state):
        assert (group, call) not in self.outcomes
        self.outcomes[group, call] = state

    def message(self, peer, data):
        self.messages.append((peer, data))

    def lost(self, peer, error):
        assert peer not in self.losses
        self.losses[peer] = error

    def reduce(self, group, call, instruction, step):
        self.reductions.append((group, call, instruction, step))

    def plan(self, program, digest=DIGEST, group=GROUP, nodes=None):
        nodes = tuple(nodes or range(self.size))
        return self.executor.plan(program, Ballot(group, nodes, digest), self.slots)

    def start(self, program, call, *buffers, latest=None, **agreement):
        buffers = [b if isinstance(b, list) else [b] for b in buffers] or [[], []]
        latest = self.rank if latest is None else latest
        return self.plan(program, **agreement).submit(call, buffers, (), 1.0, None, latest)

    def open_arena(self):
        if CompiledExecutor is None:
            self.arena = bytearray(ARENA_BYTES)
        else:
            from collective._core import Arena

            self.allocator = Arena(self.arena_file, ARENA_BYTES, False)
            self.arena = self.allocator.allocate(ARENA_BYTES)

    def shared(self, values):
        """Return a copy in this node's arena."""
        array = np.frombuffer(self.arena, values.dtype, values.size, self._used)
        self._used += values.nbytes
        array[:] = values
        return array


class Cluster:
    def __init__(self, flavour):
        if CompiledExecutor is None and flavour != "python":
            pytest.skip("the C core is not built")
        self.flavour = flavour
        self.nodes, self._sockets, self._descriptors = [], [], []

    def __call__(self, size, *, bare=(), heartbeat=60.0, arenas=False, workers=0, epoch=0):
        """Make nodes with a connection between every two. Those in `bare` get no executor.

        Each node has a peer in the slot that is the peer's rank.
        """
        nodes = [Endpoint(rank, size) for rank in range(size)]
        self.nodes += nodes
        for node in nodes:
            if arenas:
                node.arena_file = self._memfd(0)
                node.open_arena()
            if node.rank in bare:
                continue
            if self.flavour == "python" or (self.flavour == "mixed" and node.rank % 2):
                node.executor = PythonExecutor(node.hear)
            else:
                node.executor = CompiledExecutor(node.hear, node.allocator)
            node.executor.begin_epoch(epoch, heartbeat, workers, False)
        for a, b in combinations(nodes, 2):
            self.join(a, b.rank, b, a.rank)
        return nodes

    def join(self, a, slot_at_a, b, slot_at_b):
        """Connect two nodes, with `a` as the lower end."""
        shared = self.flavour == "shm"
        rings = self._memfd(RINGS_FILE_BYTES) if shared else None
        ends = socket.socketpair() if shared else _tcp_ends(self.flavour)
        self._sockets += ends
        for node, slot, other, end in ((a, slot_at_a, b, ends[0]), (b, slot_at_b, a, ends[1])):
            if shared:
                end.setblocking(False)
            node.connections[slot] = Connection(end, rings, other.arena_file if shared else None)
            node.losses.pop(slot, None)
            if node.executor:
                node.executor.connect(slot, node.connections[slot], node is a)

    def _memfd(self, size):
        self._descriptors.append(memfd.create("test"))
        os.ftruncate(self._descriptors[-1], size)
        return self._descriptors[-1]

    def close(self):
        for node in self.nodes:
            if node.executor:
                node.executor.stop()
        while self._sockets:
            self._sockets.pop().close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def loopback_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        near = socket.create_connection(server.getsockname())
        far, _ = server.accept()
    for end in (near, far):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setblocking(False)
    return near, far


def _tcp_ends(flavour):
    """The two ends of a connection, with the encryption and the streams of pytest's options."""
    encrypt = variant.CHOSEN.get("encrypt")
    count = variant.lanes("python" if flavour == "mixed" else flavour)
    if count == 1 and not encrypt:
        return loopback_pair()
    first, *others = (_lane(encrypt) for _ in range(count))
    for lane in others:
        for bundle, end in zip(first, lane, strict=True):
            bundle.join(end)
    return first


def _lane(encrypt):
    ends = [Bundle(sock) for sock in loopback_pair()]
    if encrypt:
        renewal = tls.RENEWAL_RECORDS, tls.RENEWAL_SECONDS
        for end in ends:
            end.core.encrypt(tls.require().cipher, bytes(32), end is ends[0], *renewal)
        while [end for end in ends if not end.core.shake_hands()]:
            pass
    return ends


def shut_down_writing(connection):
    """Do that behind the back of the executor that has the connection."""
    end = connection.socket
    for sock in end.sockets if isinstance(end, Bundle) else [end]:
        sock.shutdown(socket.SHUT_WR)


@pytest.fixture(params=FLAVOURS)
async def cluster(request):
    """Make clusters, and fail the test if anything raises on the loop."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    made = Cluster(request.param)
    yield made
    made.close()
    assert not errors


def only(*flavours):
    return pytest.mark.parametrize("cluster", flavours, indirect=True)


class FakePeer:
    """Plays a bare node's end of a connection, byte by byte. Its reads and writes never block."""

    def __init__(self, node, peer):
        connection = node.connections[peer]
        self.socket, self.ended = connection.socket, False
        self.rings = (
            None if connection.rings is None else _Rings(connection.rings, node.rank < peer)
        )

    async def send(self, *parts):
        data = memoryview(b"".join(p.pack() if isinstance(p, Header) else bytes(p) for p in parts))

        def sent():
            nonlocal data
            try:
                data = data[self._write(data) :]
            except BlockingIOError:
                pass
            except ConnectionError:
                return True
            return not data

        await until(sent)

    async def read(self, size):
        data = bytearray()

        def whole():
            while len(data) < size and (more := self._read(size - len(data))):
                data.extend(more)
            assert len(data) == size or not self.ended
            return len(data) == size

        await until(whole)
        return bytes(data)

    async def header(self):
        while True:
            header = Header(*np.frombuffer(await self.read(HEADER_BYTES), _HEADER)[0].item())
            if header.kind != Frame.HEARTBEAT:
                return header

    async def frame(self):
        header = await self.header()
        return header, await self.read(header.length)

    def _write(self, data):
        if not self.rings:
            return self.socket.send(data)
        size = self.rings.write(data)
        self.socket.send(b"\0")
        return size

    def _read(self, size):
        try:
            if not self.rings:
                data = self.socket.recv(size)
                self.ended = not data
            elif data := self.rings.read(size):
                self.socket.send(b"\0")
        except (BlockingIOError, BrokenPipeError):
            return data if self.rings else b""
        return data


_HEADER = np.dtype("<u2,<u2,<u4,<u4,<u4,<u8,<u8,<u8")


class _Rings:
    """The layout of `core/stream.h`."""

    SIZE, COUNTERS = 1 << 20, 5 * 128 + 8 * 1024

    def __init__(self, file, lower):
        memory = np.frombuffer(mmap.mmap(file, RINGS_FILE_BYTES), np.uint8)
        sides = [
            (
                memory[side * self.COUNTERS :][: self.COUNTERS].view(np.uint64),
                memory[(1 << 16) + side * self.SIZE :][: self.SIZE],
            )
            for side in (0, 1)
        ]
        self.outward, self.inward = sides[lower], sides[not lower]
        # These are the serials of each side's valid zero-copy descriptors.
        self.own_serials, self.their_serials = self.outward[0][80:], self.inward[0][80:]
        # These are the cookie, its address, and whether the reader has found it there.
        self.own_cookie, self.their_cookie = self.outward[0][64:67], self.inward[0][64:67]

    def write(self, data):
        counters, ring = self.outward
        written, read = int(counters[0]), int(counters[16])
        at = written % self.SIZE
        size = min(len(data), self.SIZE - (written - read), self.SIZE - at)
        ring[at : at + size] = np.frombuffer(data[:size], np.uint8)
        counters[0] = written + size
        return size

    def read(self, size):
        counters, ring = self.inward
        written, read = int(counters[0]), int(counters[16])
        data = ring[read % self.SIZE :][: min(size, written - read)].tobytes()
        counters[16] = read + len(data)
        return data


def vote(call, *, group=GROUP, digest=DIGEST, flags=0, latest=0):
    return Header(Frame.VOTE, flags, 0, latest, 0, group, call, digest)


def message(data):
    return Header(Frame.MESSAGE, length=len(data)), data


def segment(call, length, *, flags, tag=0, step=0, group=GROUP, digest=DIGEST):
    return Header(Frame.DATA, flags, tag, step, length, group, call, digest)


def values(seed, count, dtype=np.float32):
    return np.random.default_rng(seed).uniform(-100, 100, count).astype(dtype)


def total(arrays):
    """Return the sum in rank order, in float32, rounded once."""
    result = arrays[0].astype(np.float32)
    for array in arrays[1:]:
        result = result + array.astype(np.float32)
    return result.astype(arrays[0].dtype)


async def all_reduce(nodes, make, count, call=0, dtype=np.float32, group=GROUP, **shape):
    """Run a program in place on every node, and check the bits."""
    arrays = [values((call, node.rank), count, dtype) for node in nodes]
    expected = total(arrays)
    tickets = [
        node.start(
            make(node.rank, len(nodes), count, dtype=dtype, **shape), call, x, x, group=group
        )
        for node, x in zip(nodes, arrays, strict=True)
    ]
    assert await ended(*tickets) == [DONE] * len(nodes)
    for x in arrays:
        assert x.tobytes() == expected.tobytes()


class _Writer:
    def __init__(self, segment, format):
        self.instructions, self.segment, self.format = [], segment, format
        self._tags = defaultdict(int)

    def at(self, buffer, element=0):
        return Place(buffer, self.format.nbytes(element), self.format)

    def add(self, kind, count, sources=(), targets=(), after=(), peer=-1, **fields):
        """Return the new instruction's index. As a source, an index stands for its temporary."""
        index, tag = len(self.instructions), -1
        after = (*after, *(source for source in sources if isinstance(source, int)))
        sources = tuple(self._temporary(s) if isinstance(s, int) else s for s in sources)
        if kind != Kind.SEND:
            targets = tuple(targets) or (self._temporary(index),)
        if kind != Kind.REDUCE:
            tag = self._tags[kind, peer]
            self._tags[kind, peer] += 1
        fields |= {"peer": peer, "tag": tag, "accumulator": F32}
        self.instructions.append(
            Instruction(kind, count, self.segment, sources, targets, after, **fields)
        )
        return index

    def _temporary(self, writer):
        return Place(TEMPORARY, writer, self.format)


def exchange(rank, size, count, *, segment=None, window=4, early=True, dtype=np.float32):
    """Every node sends buffer 0 to every other, and sums in rank order into buffer 1."""
    w = _Writer(segment or max(count, 1), FORMATS[np.dtype(dtype)])
    others = [peer for peer in range(size) if peer != rank]
    sends = [w.add(Kind.SEND, count, [w.at(0)], peer=peer, gated=not early) for peer in others]
    sources = [
        w.at(0) if peer == rank else w.add(Kind.RECV, count, peer=peer, gated=not early)
        for peer in range(size)
    ]
    w.add(Kind.REDUCE, count, sources, [w.at(1)], after=sends)
    return Program(tuple(w.instructions), window)


def chunked(rank, size, count, *, segment, window=4, dtype=np.float32):
    """Each node sums its own chunk in rank order, then shares it. It may run in place."""
    w = _Writer(segment, FORMATS[np.dtype(dtype)])
    starts = [count * node // size for node in range(size + 1)]
    lengths = np.diff(starts).tolist()
    others = [peer for peer in range(size) if peer != rank]
    for peer in others:
        w.add(Kind.SEND, lengths[peer], [w.at(0, starts[peer])], peer=peer)
    sources = [
        w.at(0, starts[rank]) if peer == rank else w.add(Kind.RECV, lengths[rank], peer=peer)
        for peer in range(size)
    ]
    reduce = w.add(Kind.REDUCE, lengths[rank], sources, [w.at(1, starts[rank])])
    for peer in others:
        w.add(Kind.SEND, lengths[rank], [w.at(1, starts[rank])], after=[reduce], peer=peer)
        w.add(Kind.RECV, lengths[peer], targets=[w.at(1, starts[peer])], peer=peer)
    return Program(tuple(w.instructions), window)


def sending(peer, count, *, segment=None, window=4, gated=True):
    """Send float32 from buffer 0."""
    w = _Writer(segment or count, F32)
    w.add(Kind.SEND, count, [w.at(0)], peer=peer, gated=gated)
    return Program(tuple(w.instructions), window)


def moving(peer, nbytes):
    """Send plain bytes, which go by a zero-copy descriptor whenever they can."""
    source = Place(0, 0, Format.UINT8)
    return Program((Instruction(Kind.SEND, nbytes, nbytes, sources=(source,), peer=peer, tag=0),))


def receiving(peer, count, *, segment=None, window=4):
    """Receive float32 into buffer 1."""
    w = _Writer(segment or count, F32)
    w.add(Kind.RECV, count, targets=[w.at(1)], peer=peer)
    return Program(tuple(w.instructions), window)


def delegated_exchange(rank, count, *, segment, window):
    """`exchange` for two nodes whose buffers only the device can touch."""
    w = _Writer(segment, F32)
    staged = w.add(Kind.REDUCE, count, [w.at(0)])
    w.add(Kind.SEND, count, [staged], peer=1 - rank)
    received = w.add(Kind.RECV, count, peer=1 - rank)
    w.add(Kind.REDUCE, count, [staged, received], [w.at(1)])
    return Program(tuple(w.instructions), window, delegated=True)
