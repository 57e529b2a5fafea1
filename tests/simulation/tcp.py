"""A model of Linux's TCP between hosts, behind the part of `socket.socket` that the product uses.

A connection delivers its segments in order, each after a seeded delay. A segment that is lost, by
chance or on a cut link, holds up those behind it until it is sent again: after 0.2 s, and then
after twice as long each time. So a connection stays silent for a while after its link is back. A
stopped process's kernel goes on accepting and acknowledging. Unless the network sets limits, a
connection's buffers take any amount, and all that waits in them travels at once.
"""

import errno
import itertools
import math
import os
import socket
import struct
from collections import Counter, deque

_FIRST_RTO, _FIRST_SYN_RTO, _LONGEST_RTO_MS, _SYN_RETRIES = 0.2, 1.0, 120_000, 6
_LOOPBACK_SECONDS = 20e-6
# These stand among a connection's segments for the flags of the same names.
_FIN, _RST = "FIN", "RST"
_ESTABLISHED, _CLOSE = 1, 7
_RTO_MAX_MS = socket.IPPROTO_TCP, 44
_LINGER = socket.SOL_SOCKET, socket.SO_LINGER


def _error(number):
    return OSError(number, os.strerror(number))


class Network:
    """The links between hosts. A packet takes about `latency` seconds, and a share `loss` is lost.

    Only the kernels from Linux 6.15 on `can_cap_back_off`. A connection moves about `window` bytes
    at a time, and holds up to `buffer` bytes that its other end has not read.
    """

    def __init__(self, scheduler, latency, loss, can_cap_back_off, window=None, buffer=math.inf):
        self.scheduler, self.latency, self.loss = scheduler, latency, loss
        self.can_cap_back_off, self.window, self.buffer = can_cap_back_off, window, buffer
        self.listeners = {}
        self.counts = Counter()
        self._cuts = Counter()

    def cut(self, side, others):
        """Drop all packets between the hosts of `side` and the `others`, until `mend`."""
        self._cuts += _links(side, others)

    def mend(self, side, others):
        self._cuts -= _links(side, others)

    def is_cut(self, a, b):
        return (a, b) in self._cuts

    def delay(self, a, b):
        """Most packets take about the same time, and a few take up to twenty times as long."""
        usual = _LOOPBACK_SECONDS if a == b else self.latency
        return usual / (0.05 + self.scheduler.random.random())

    def drops(self, a, b):
        if self._cuts and (a, b) in self._cuts:
            return True
        return a != b and self.loss and self.scheduler.random.random() < self.loss


def _links(side, others):
    return Counter(link for a in side for b in others if a != b for link in ((a, b), (b, a)))


class Socket:
    """A non-blocking TCP socket of `process`, which is a `Loop` with a `host`."""

    family = socket.AF_INET

    def __init__(self, network, process):
        self._network, self._scheduler, self.process = network, network.scheduler, process
        self._descriptor = next(self._scheduler.serials)
        process.files[self._descriptor] = self
        self._host, self._name, self._peer_name = process.host, (process.host, 0), None
        self.peer = self._backlog = None
        self._options = {}
        self._connecting = self._closed = self._write_shut = self._at_end = self._broken = False
        self._error, self._is_blocked = 0, False
        self._received = bytearray()
        # These segments have yet to reach the peer, and the first has been lost this many times.
        self._unacknowledged, self._losses = deque(), 0
        self._last_heard = self._first_lost = self._scheduler.now
        self._probes = 0

    def __hash__(self):
        return self._descriptor

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    @property
    def is_established(self):
        return self.peer is not None and not (self._closed or self._broken or self._at_end)

    def is_readable(self):
        return bool(self._received or self._at_end or self._backlog)

    def is_writable(self):
        return not self._connecting and self._room() > 0

    def _room(self):
        if self._network.buffer == math.inf or self.peer is None or self._broken:
            return math.inf
        unread = 0 if self.peer._closed else len(self.peer._received)
        return self._network.buffer - unread - sum(map(len, self._unacknowledged))

    def fileno(self):
        return -1 if self._closed else self._descriptor

    def setblocking(self, blocking):
        assert not blocking

    def getsockname(self):
        return self._name

    def getpeername(self):
        if self._peer_name is None or self._broken:
            raise _error(errno.ENOTCONN)
        return self._peer_name

    def setsockopt(self, level, option, value):
        if (level, option) == _RTO_MAX_MS and not self._network.can_cap_back_off:
            raise _error(errno.ENOPROTOOPT)
        self._options[level, option] = value
        if (level, option) == (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE):
            self._scheduler.after(value, self._keep_alive)

    def getsockopt(self, level, option, size=0):
        if (level, option) == (socket.IPPROTO_TCP, socket.TCP_INFO):
            return self._tcp_info().ljust(size, b"\0")[:size]
        assert (level, option) == (socket.SOL_SOCKET, socket.SO_ERROR)
        error, self._error = self._error, 0
        return error

    def _tcp_info(self):
        """Return `struct tcp_info` as far as `tcpi_unacked`."""
        state, losses = _CLOSE if self._broken else _ESTABLISHED, self._losses
        rto = round(1e6 * self._rto(losses - 1 if losses else 0))
        # The first loss is noticed only when its timer runs out.
        resent = max(losses - 1, 0)
        fields = state, 0, resent, self._probes, resent, rto, len(self._unacknowledged)
        return struct.pack("=5B3xI12xI", *fields)

    # Connections are made.

    def bind(self, address):
        host, port = address
        if host not in (self._host, "0.0.0.0"):
            raise _error(errno.EADDRNOTAVAIL)
        if (self._host, port) in self._network.listeners:
            raise _error(errno.EADDRINUSE)
        self._name = self._host, port or self._free_port()

    def _free_port(self):
        return 32768 + next(self.process.ports)

    def listen(self, backlog):
        self._backlog, self._network.listeners[self._name] = deque(), self

    def accept(self):
        if not self._backlog:
            raise BlockingIOError
        sock = self._backlog.popleft()
        return sock, sock._peer_name

    def connect_ex(self, address):
        self._name, self._connecting = (self._host, self._free_port()), True
        self._send_syn(tuple(address), 0)
        return errno.EINPROGRESS

    def _send_syn(self, address, tries):
        if self._closed:
            return
        network, link = self._network, (self._host, address[0])
        if tries > _SYN_RETRIES:
            self._fail(errno.ETIMEDOUT)
        elif network.drops(*link):
            self._scheduler.after(_FIRST_SYN_RTO * 2**tries, self._send_syn, address, tries + 1)
        else:
            self._scheduler.after(network.delay(*link) + network.delay(*link), self._open, address)

    def _open(self, address):
        if self._closed:
            return
        if (listener := self._network.listeners.get(address)) is None:
            return self._fail(errno.ECONNREFUSED)
        self.peer = far = Socket(self._network, listener.process)
        far.peer, far._name, far._peer_name = self, address, self._name
        self._peer_name, self._connecting = address, False
        listener._backlog.append(far)
        listener._stir()
        self._stir()

    # Data flows.

    def send(self, data, flags=0):
        if self._broken or self._write_shut:
            error, self._error = self._error, 0
            raise _error(error or errno.EPIPE)
        if (room := self._room()) <= 0:
            self._is_blocked = True
            self._network.counts["full buffer"] += 1
            raise BlockingIOError
        data = bytes(data)[: min(len(data), room)]
        self._is_blocked, size = len(data) == room, self._network.window or len(data) or 1
        for start in range(0, len(data) or 1, size):
            self._transmit(data[start : start + size])
        return len(data)

    def sendmsg(self, parts, ancillary=(), flags=0):
        return self.send(b"".join(parts))

    def recv(self, limit, flags=0):
        if self._received:
            data = bytes(self._received[:limit])
            del self._received[:limit]
            if self.peer._is_blocked:
                self.peer._stir()
            return data
        if self._error:
            error, self._error = self._error, 0
            raise _error(error)
        if self._at_end:
            return b""
        raise BlockingIOError

    def recvmsg_into(self, parts):
        data, start = self.recv(sum(map(len, parts))), 0
        for part in parts:
            piece = data[start : start + len(part)]
            part[: len(piece)] = piece
            start += len(piece)
        return len(data), [], 0, None

    def _transmit(self, segment):
        self._unacknowledged.append(segment)
        if len(self._unacknowledged) == 1:
            self._launch()

    def _launch(self):
        if self._unacknowledged:
            delay = self._network.delay(self._host, self.peer._host)
            count = len(self._unacknowledged)
            if window := self._network.window:
                sizes = itertools.accumulate(map(len, self._unacknowledged))
                count = sum(size <= window for size in sizes)
            self._scheduler.after(delay, self._arrive, count)

    def _arrive(self, count):
        """The first `count` segments, which travel together, reach the other host or are lost."""
        segments, peer = self._unacknowledged, self.peer
        if not segments:
            return
        if self._network.drops(self._host, peer._host):
            return self._retransmit_later()
        if self._losses > 1:
            self._network.counts["back-off"] += 1
        self._losses, self._last_heard = 0, self._scheduler.now
        arrived = [segments.popleft() for _ in range(count)]
        self._launch()
        peer._take(arrived)
        if self._is_blocked:
            self._stir()

    def _retransmit_later(self):
        now = self._scheduler.now
        if not self._losses:
            self._first_lost = now
        limit = self._options.get((socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT))
        if limit and now - self._first_lost >= limit / 1000:
            return self._fail(errno.ETIMEDOUT)
        self._network.counts["lost segment"] += 1
        self._scheduler.after(self._rto(self._losses), self._launch)
        self._losses += 1

    def _rto(self, losses):
        return min(_FIRST_RTO * 2**losses, self._options.get(_RTO_MAX_MS, _LONGEST_RTO_MS) / 1000)

    def _take(self, segments):
        if self._closed or self._broken:
            if any(type(segment) is bytes for segment in segments):
                self._reset_peer()
            return
        self._last_heard, self._probes = self._scheduler.now, 0
        for segment in segments:
            if segment is _RST:
                return self._fail(errno.ECONNRESET)
            if segment is _FIN:
                self._at_end = True
            else:
                self._received += segment
        self._stir()

    def _keep_alive(self):
        if not self.is_established:
            return
        idle, interval, count = (
            self._options[socket.IPPROTO_TCP, option]
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
        )
        now = self._scheduler.now
        if self._unacknowledged or now < self._last_heard + idle:
            wait = idle if self._unacknowledged else self._last_heard + idle - now
        elif self._probes >= count:
            return self._fail(errno.ETIMEDOUT)
        elif self._network.drops(self._host, self.peer._host):
            self._probes, wait = self._probes + 1, interval
        elif self.peer._closed or self.peer._broken:
            return self._fail(errno.ECONNRESET)
        else:
            self._probes, self._last_heard, wait = 0, now, idle
        self._scheduler.after(wait + 1e-6, self._keep_alive)

    # Connections end.

    def shutdown(self, how):
        if self._broken or self.peer is None:
            raise _error(errno.ENOTCONN)
        if not self._write_shut:
            self._write_shut = True
            self._transmit(_FIN)
        self._at_end |= how != socket.SHUT_WR

    def close(self):
        """With unread data or no lingering, it resets the connection and sends nothing again."""
        if self._closed:
            return
        self._closed = True
        del self.process.files[self._descriptor]
        if self.peer is not None and self.peer._is_blocked:
            self.peer._stir()
        if self._backlog is not None:
            del self._network.listeners[self._name]
            while self._backlog:
                self._backlog.popleft().abort()
        elif self.peer is None or self._broken:
            return
        elif not self._received and _LINGER not in self._options:
            self.shutdown(socket.SHUT_WR)
        elif self._losses:
            self._unacknowledged.clear()
            self._reset_peer()
        else:
            self._transmit(_RST)

    def abort(self):
        self._fail(errno.ECONNRESET)
        self._reset_peer()
        self.close()

    def reset(self, both_ends):
        """Something on the path resets this end. The other learns of it now, or when it sends."""
        self._fail(errno.ECONNRESET)
        if both_ends:
            self._reset_peer()

    def _reset_peer(self):
        """A reset is sent once, and may be lost."""
        network, link = self._network, (self._host, self.peer._host)
        if not network.drops(*link):
            self._scheduler.after(network.delay(*link), self.peer._fail, errno.ECONNRESET)

    def _fail(self, number):
        if not self._broken:
            self._broken = self._at_end = True
            self._error, self._connecting, self._losses = number, False, 0
            self._unacknowledged.clear()
            self._stir()

    def _stir(self):
        if not self._closed:
            self.process.stir(self._descriptor)
