"""The handshake, the channel's frames, and the passing of shared memory."""

import asyncio
import contextlib
import os
import socket
import struct
import tracemalloc
from typing import Any

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from collective.cluster.orchestrator import messages
from collective.transport import channel, handshake, memfd, sharing, sockets
from collective.transport.codec import Message, ProtocolError, decode, encode
from collective.transport.connection import RINGS_FILE_BYTES
from collective.transport.handshake import Purpose, Terms, challenge, introduce
from collective.transport.listener import Endpoint
from tests.meeting import on_uvloop

fuzz = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@contextlib.contextmanager
def pair():
    a, b = socket.socketpair()
    with a, b:
        a.setblocking(False)
        b.setblocking(False)
        yield a, b


async def shake(a, b, tokens=("t", "t"), contexts=(b"c", b"c")):
    async def offered(rank):
        yield b"another"
        yield contexts[1]

    return await asyncio.gather(
        introduce(a, Purpose.CONNECTION, Terms(tokens[0]), contexts[0], rank=7),
        challenge(b, Purpose.CONNECTION, Terms(tokens[1]), offered),
        return_exceptions=True,
    )


class Tap:
    """A socket that records what it sends, and appends `tail` to its second message."""

    def __init__(self, sock, tail=b""):
        self.sock, self.tail, self.sent = sock, tail, []
        self.recv, self.fileno, self.getsockopt = sock.recv, sock.fileno, sock.getsockopt

    def send(self, data, flags):
        self.sent.append(data)
        self.sock.send(data + (self.tail if len(self.sent) == 2 else b""))
        return len(data)


@on_uvloop
async def test_the_token_is_not_sent_and_nothing_past_the_handshake_is_read():
    with pair() as (a, b):
        taps = Tap(a, b"from a"), Tap(b, b"from b")
        ends = await shake(*taps, tokens=("hush-hush",) * 2)
        assert [(end.rank, end.context) for end in ends] == [(7, b"c")] * 2
        assert (a.recv(99), b.recv(99)) == (b"from b", b"from a")
        assert b"hush" not in b"".join(taps[0].sent + taps[1].sent)


@pytest.mark.parametrize(
    "difference",
    [
        {"tokens": ("a", "b")},
        {"tokens": ("a", None)},
        {"tokens": (None, "b")},
        {"contexts": (b"epoch 1", b"epoch 2")},
    ],
)
@on_uvloop
async def test_ends_that_differ_refuse_each_other(difference):
    with pair() as (a, b):
        assert [type(e) for e in await shake(a, b, **difference)] == [handshake.ProofError] * 2


@on_uvloop
async def test_a_recorded_handshake_convinces_neither_end():
    with pair() as (a, b):
        dialler, listener = Tap(a), Tap(b)
        await asyncio.gather(
            introduce(dialler, Purpose.CONNECTION, Terms("t")),
            challenge(listener, Purpose.CONNECTION, Terms("t")),
        )
    for recorded, side in ((dialler, challenge), (listener, introduce)):
        with pair() as (a, b), pytest.raises(handshake.ProofError):
            a.send(b"".join(recorded.sent))
            await side(b, Purpose.CONNECTION, Terms("t"))


@pytest.mark.parametrize(
    ("magic", "side"), [(handshake.HELLO, challenge), (handshake.GREETING, introduce)]
)
@on_uvloop
async def test_another_version_is_named_and_learns_ours(magic, side):
    ours = handshake.PROTOCOL_VERSION
    with pair() as (a, b):
        a.send(magic + struct.pack("!H", 99))
        with pytest.raises(handshake.VersionError, match=f"version 99, .* version {ours}"):
            await side(b, Purpose.CONNECTION, Terms(None))
        assert a.recv(99)[len(magic) :].startswith(struct.pack("!H", ours))


OPENINGS = [b"", b"coll"] + [
    magic + rest
    for magic in (handshake.HELLO, handshake.GREETING)
    for rest in (b"", struct.pack("!HB", handshake.PROTOCOL_VERSION, 2))
]


@fuzz
@given(st.sampled_from(OPENINGS), st.binary(max_size=40), st.integers(0, 100))
def test_no_bytes_pass_for_a_handshake(opening, rest, padding):
    for side in (challenge, introduce):
        with pair() as (a, b), pytest.raises((handshake.HandshakeError, ConnectionError)):
            a.send(opening + rest + bytes(padding))
            a.shutdown(socket.SHUT_WR)
            uvloop.run(side(b, Purpose.CONNECTION, Terms("t")))


plain = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=4) | st.binary(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=5).map(tuple) | st.dictionaries(st.text(max_size=4), inner)
    ),
    max_leaves=6,
)


@fuzz
@given(st.lists(st.tuples(plain, st.binary()), max_size=3), st.integers(1, 9))
def test_frames_survive_any_cutting(frames, size):
    stream = b"".join(channel.frame(*frame) + frame[1] for frame in frames)
    parser = channel.Parser(Any)
    pieces = [stream[i : i + size] for i in range(0, len(stream), size)]
    assert [frame for piece in pieces for frame in parser.feed(piece)] == frames


@fuzz
@given(st.binary(max_size=40), st.booleans())
def test_any_bytes_are_frames_or_a_protocol_error(data, framed):
    stream = struct.pack("!II", len(data), 0) + data if framed else data
    with contextlib.suppress(ProtocolError):
        frames = channel.Parser(messages.ToOrchestrator).feed(stream)
        assert all(isinstance(message, Message) for message, _ in frames)


@fuzz
@given(plain)
def test_records_of_the_wrong_shape_are_protocol_errors(value):
    for kind in (messages.Profile, messages.Ask, messages.Roster, messages.Member):
        for data in (value, (kind.__name__, value)):
            with pytest.raises(ProtocolError):
                decode(encode(data), kind)


OPTIONS = dict.fromkeys(messages.AGREED_OPTIONS, "auto")
PROFILE = messages.Profile("job", 2, 1, False, OPTIONS, "host", "name", 1, True)
ASK = messages.Ask(0, ("cpu",), 1, 2.0, Endpoint("host", (sockets.Address("::1", 1),), None))


@pytest.mark.parametrize(
    ("message", "field", "value"),
    [
        (PROFILE, "num_nodes", 0),
        (PROFILE, "num_nodes", 4097),
        (PROFILE, "node_rank", -1),
        (PROFILE, "node_rank", 2),
        (PROFILE, "options", {"transport": "auto"}),
        (PROFILE, "options", OPTIONS | {"transport": 1}),
        (ASK, "devices", ["cpu"] * 1025),
        (ASK, "devices", ["cpu\n"]),
        (ASK, "patience", 0.0),
        (ASK, "patience", float("nan")),
        (ASK, "endpoint", ["host", [["name", 1]], None]),
        (ASK, "endpoint", ["host", [["::1", 0]], None]),
        (ASK, "endpoint", ["host", [["::1", 1]] * 65, None]),
        (ASK, "endpoint", ["host", [], "another-service"]),
    ],
)
def test_a_field_beyond_its_limits_is_a_protocol_error(message, field, value):
    assert decode(encode(message), messages.ToOrchestrator) == message
    fields = {name: getattr(message, name) for name in message.__struct_fields__} | {field: value}
    with pytest.raises(ProtocolError):
        decode(encode([type(message).__name__, *fields.values()]), messages.ToOrchestrator)


def test_a_length_is_checked_and_allocates_nothing():
    for lengths in ((1 << 31, 0), (1, 1 << 31)):
        with pytest.raises(ProtocolError, match="limit"):
            list(channel.Parser(Any).feed(struct.pack("!II", *lengths)))
    tracemalloc.start()
    try:
        assert not list(channel.Parser(Any).feed(struct.pack("!II", 1 << 24, 1 << 26)))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@on_uvloop
async def test_rings_that_could_shrink_are_refused():
    rings = memfd.create("unsealed")
    os.ftruncate(rings, RINGS_FILE_BYTES)
    with pair() as (a, b), pytest.raises(OSError, match="sealed"):
        socket.send_fds(a, [b"\1"], [rings])
        os.close(rings)
        await sharing.accept(b, None)


@pytest.mark.parametrize("questions", [0, 3])
@on_uvloop
async def test_a_channel_delivers_last_words_and_then_the_reset_behind_them(questions):
    with sockets.listen(sockets.Address("127.0.0.1", 0)) as listener:
        ours = channel.SocketChannel(await sockets.dial(sockets.local_address(listener)))
        await sockets.readable(listener)
        with listener.accept()[0] as theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            theirs.send(channel.frame(messages.Waitlisted("run")))
    heard, lost = [], asyncio.Event()
    ours.start(messages.ToNode, lambda message, _: heard.append(message), lambda _: lost.set())
    for _ in range(questions):
        ours.send(messages.Ping())
    await lost.wait()
    assert heard == [messages.Waitlisted("run")]
