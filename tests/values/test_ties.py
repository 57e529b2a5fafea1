"""An array that a value holds twice travels once, and arrives as two."""

import asyncio
import contextlib
import itertools
import os
import socket
import stat
import sys

import numpy as np
import pytest

from collective.calls.envelope import Envelope, open_envelope
from collective.devices.cpu import CPU
from collective.protocol.messages import Offer
from collective.transport.codec import ProtocolError, encode
from collective.transport.executor import Delivered
from collective.transport.frames import OPAQUE, Frame, Header
from collective.values import inline
from collective.values.ties import MIN_TIED_BYTES, first_places, tied
from collective.values.tree import flatten
from tests.calls.kit import exactly, in_core, needs_core
from tests.jobs import cluster, each
from tests.values.kit import MOVES, every_move

SIZE, LONG = 4000, 70_000


def holding(pattern, start=1.0, size=SIZE):
    """Return a list in which equal letters are views of one array, among other leaves."""
    arrays = {letter: np.arange(size, dtype=float) + start * ord(letter) for letter in pattern}
    return [[1.5, np.float64(2)], "text", *(arrays[letter][:] for letter in pattern)]


def assert_separate(arrays):
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_only_the_same_view_of_the_same_memory_is_tied():
    x = np.arange(16.0).reshape(4, 4)
    same = [x, x[:], x.T.T, x.T, x.T]
    others = [x[:2], x[1:], x.reshape(-1), x.view(int), x.view(">f8"), x.copy(), x[:0], x[:0]]
    assert first_places(same + others, CPU) == [0, 0, 0, 3, 3, *range(5, 13)]


@every_move
def test_the_results_are_separate_arrays(pair, move):
    for size in (SIZE, 40_000):
        sent = holding("abab", size=size)
        got = move(pair, sent, None)
        assert exactly(got) == exactly(sent)
        assert_separate(got[2:] + sent[2:4])


@every_move
@pytest.mark.parametrize("pattern", ["abcd", "aabb", "aabc"])
def test_an_out_need_not_tie_as_the_sender_does(pair, move, pattern):
    sent, out = holding("aabb"), holding(pattern, start=0)
    out[0] = [0.0, 0.0]
    assert move(pair, sent, out) is out and exactly(out[1:]) == exactly(sent[1:])
    assert out[0] == sent[0]


@pytest.mark.parametrize(("pattern", "untied"), [("abbc", (0, 3)), ("abac", (1, 3))])
def test_an_out_that_ties_what_differs_spoils_no_other_array(pair, pattern, untied):
    sent = holding("aabb")
    out = MOVES["broadcast"](pair, sent, holding(pattern, start=0))
    assert all(np.array_equal(out[2 + index], sent[2 + index]) for index in untied)


def test_ranks_that_broadcast_in_place_need_not_tie_alike(pair):
    for patterns in [("aab", "aab"), ("aab", "abc"), ("aaa", "abb"), ("abc", "abc")] * 2:
        xs = [holding(pattern, start=1 - rank)[2:] for rank, pattern in enumerate(patterns)]
        each(pair, lambda c, xs=xs: c.broadcast(xs[c.rank], out=xs[c.rank]))
        assert exactly(xs) == exactly([holding(patterns[0])[2:]] * 2)
    xs = [holding("abc"), holding("aaa", start=0)]
    assert exactly(each(pair, lambda c: c.broadcast(xs[c.rank]))) == exactly([xs[0]] * 2)


def test_strided_arrays_are_tied_too(pair):
    x = np.arange(SIZE * 2).reshape(2, -1).T
    assert tied(flatten([x, x], CPU, "x"), CPU).layout.wire_bytes == x.nbytes
    out = [np.zeros(x.shape, ">i8"), np.zeros_like(x)]
    assert all(np.array_equal(got, x) for got in MOVES["broadcast"](pair, [x, x], out))


def test_the_stats_count_the_whole_value(pair):
    sent = [np.zeros(40_000)] * 3
    for move in MOVES["late recv"], MOVES["posted recv"], MOVES["broadcast"]:
        before = [client.stats.bytes for client in pair]
        move(pair, sent, None)
        assert [c.stats.bytes - before[c.rank] for c in pair] == [3 * sent[0].nbytes] * 2


async def test_polling_with_cancelled_receives_gives_separate_arrays(pair):
    sent = holding("aba", size=300_000)
    send = pair[0].send(sent, 1)
    for seconds in itertools.count(0, 1e-4):
        try:
            got = await asyncio.wait_for(pair[1].recv(0), seconds)
            break
        except TimeoutError:
            continue
    await send
    assert exactly(got) == exactly(sent)
    assert_separate(got[2:])


@pytest.fixture(scope="module")
def over_tcp():
    with cluster([1, 1], transport="tcp") as clients:
        yield clients


def bytes_received():
    """Return the kernel's count for this process's TCP sockets, `tcpi_bytes_received`."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += int.from_bytes(info[128:], sys.byteorder)
    return total


def copies_sent(job, nbytes):
    """Return how many times `nbytes` crossed this process's connections during the job."""
    before = bytes_received()
    job()
    return round((bytes_received() - before) / nbytes)


# A short broadcast into nothing is left out, since its root sends before it hears the receiver.
@pytest.mark.parametrize(
    ("name", "size"),
    [(name, LONG) for name in MOVES] + [(name, SIZE) for name in MOVES if name != "broadcast"],
)
def test_the_bytes_travel_once(over_tcp, name, size):
    move = MOVES[name]
    for pattern in ["abc", "abc", "aaa", "aba", "aaa", "abc"]:
        sent = holding(pattern, size=size)[2:]
        travelled = copies_sent(lambda sent=sent: move(over_tcp, sent, None), 8 * size)
        assert travelled == len(set(pattern))


@needs_core
def test_a_repeat_notices_that_its_arrays_are_now_tied(over_tcp):
    def broadcast(pattern):
        xs = [holding(pattern, size=LONG)[2:], holding("abc", start=0, size=LONG)[2:]]
        got = each(over_tcp, lambda c: c.broadcast(xs[c.rank]))
        assert exactly(got) == exactly([xs[0]] * 2)

    broadcast("abc")
    for pattern in ["aab", "aab", "aba"]:
        assert copies_sent(lambda pattern=pattern: broadcast(pattern), 8 * LONG) == 2
        with in_core():
            assert copies_sent(lambda: broadcast("abc"), 8 * LONG) == 3


@needs_core
def test_a_short_message_with_ties_stays_in_the_core():
    sent = holding("aba")
    with cluster([1, 1]) as clients, in_core():
        assert exactly(MOVES["posted recv"](clients, sent, None)) == exactly(sent)


def test_the_tied_weights_of_a_state_dict_travel_once(over_tcp):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Embedding(2500, 64), torch.nn.Linear(64, 2500, bias=False))
    model[1].weight = model[0].weight
    state, got = model.state_dict(), []
    assert copies_sent(lambda: got.append(MOVES["broadcast"](over_tcp, state, None)), 640_000) == 1
    assert exactly(got[0]) == exactly(dict(state))
    assert got[0]["0.weight"].data_ptr() != got[0]["1.weight"].data_ptr()


def test_packing_keeps_the_place_and_the_kind_of_each_repeat():
    torch = pytest.importorskip("torch")
    x, y = np.arange(MIN_TIED_BYTES, dtype="u1"), np.ones((32, 32))
    value = {"small": x[:5], "t": (y, x, (y.T, torch.from_numpy(x))), "y": [y.T, y], "x": x}
    packed = inline.pack(value, 1 << 16)
    assert len(packed) < x.nbytes + 2 * y.nbytes + 500
    assert exactly(inline.unpack(packed)) == exactly(value)
    with pytest.raises(ValueError, match="repeats an array that it does not hold"):
        inline.unpack(packed[:-1] + b"\x07")


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("others", [0, 100])
def test_a_held_message_counts_for_the_memory_that_it_takes(on_cpu, others):
    x = np.zeros(LONG)
    value = tied(flatten([x, x, x, np.empty(others * LONG)], CPU, "x"), CPU)
    envelope = Envelope(Offer(0, 0, 0, 1, 0, value.layout, value.tree_spec), 1)
    envelope.pack(on_cpu=on_cpu)
    weight = envelope.weight
    held = value.layout.wire_bytes if envelope.flat else value.layout.nbytes
    assert envelope.flat == (on_cpu and not others) and 0.85 * held < weight < 1.1 * held
    # Its room is given back by its weight, which must therefore stay as it was.
    envelope.unpack()
    assert envelope.weight == weight


@pytest.mark.parametrize(
    "ties", [[(1, 1)], [(0, 1)], [(4, 0)], [(3, 0)], [(1, 0), (2, 1)], [(1, 0), (1, 0)]], ids=str
)
def test_a_peers_impossible_ties_are_refused_on_arrival(ties):
    value = flatten([np.zeros(2), np.zeros(2), np.zeros(2), np.zeros(3)], CPU, "x")

    def opened(ties):
        payload = encode(Offer(0, 0, 0, 1, 0, value.layout._replace(ties=ties), value.tree_spec))
        header = Header(Frame.ENVELOPE, OPAQUE, 0, 1, len(payload), 0, 0)
        return open_envelope(Delivered(1, header, payload))

    assert opened([(1, 0), (2, 0)]).offer.layout.wire_bytes == 40
    with pytest.raises(ProtocolError, match="ties arrays"):
        opened(ties)
