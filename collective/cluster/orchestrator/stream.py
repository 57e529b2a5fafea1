"""One end of a session's messages, which arrive once and in order however its connections end.

Both ends count the messages. The sender keeps each until it is acknowledged, and on a new
connection sends again those that the other end has not received. `Ping` and `Ack` are not counted.
"""

import itertools
import math
from collections import OrderedDict, deque
from typing import NamedTuple

from collective.cluster.orchestrator.messages import Ack, Ping
from collective.transport.channel import Channel, frame
from collective.transport.codec import Message, ProtocolError

# A sender asks for an acknowledgement whenever it has sent this many more bytes.
_ACK_BYTES = 1 << 16
# Keeping a message costs about this many bytes beyond its own.
_OVERHEAD = 200


class _Frame(NamedTuple):
    head: bytes
    attachment: bytes

    @property
    def cost(self) -> int:
        return len(self.head) + len(self.attachment) + _OVERHEAD


class Stream:
    """It sends on `channel`, when it has one, while under `window` bytes are unacknowledged."""

    def __init__(self, window: float = math.inf) -> None:
        self.channel: Channel | None = None
        self.received = 0
        self._window = window
        self._handles = itertools.count()
        self._unsent: OrderedDict[int, _Frame] = OrderedDict()
        self._unacknowledged: deque[_Frame] = deque()
        self._acknowledged = self._bytes_out = self._bytes_since_ping = 0

    def send(self, message: Message, attachment: bytes = b"") -> int:
        """Queue a message, and return its handle. Too large a one is a ProtocolError."""
        handle = next(self._handles)
        self._unsent[handle] = _Frame(frame(message, attachment), attachment)
        self._flush()
        return handle

    def retract(self, handle: int) -> bool:
        """Drop a message if no connection has had it yet, and return whether that was so."""
        return self._unsent.pop(handle, None) is not None

    def ping(self) -> None:
        if self.channel is not None:
            self._bytes_since_ping = 0
            self.channel.send(Ping())

    def receive(self, message: Message) -> bool:
        """Note a message from `channel`, and return whether it is for the stream's owner."""
        if isinstance(message, Ack):
            self._acknowledge(message.received)
            self._flush()
        elif not isinstance(message, Ping):
            self.received += 1
            return True
        elif self.channel is not None:
            self.channel.send(Ack(self.received))
        return False

    def attach(self, channel: Channel, received: int) -> None:
        """Go on over `channel`, whose other end has `received` so many messages."""
        self._acknowledge(received)
        self.channel = channel
        for each in self._unacknowledged:
            channel.write(*each)
        if self._unacknowledged:
            self.ping()
        self._flush()

    def detach(self) -> Channel | None:
        """Stop using the channel, and return it to the caller."""
        channel, self.channel = self.channel, None
        return channel

    def close(self) -> None:
        if channel := self.detach():
            channel.close()
        self._unsent.clear()
        self._unacknowledged.clear()

    def _acknowledge(self, received: int) -> None:
        if not 0 <= received - self._acknowledged <= len(self._unacknowledged):
            raise ProtocolError("an acknowledgement that fits nothing that was sent")
        for _ in range(received - self._acknowledged):
            self._bytes_out -= self._unacknowledged.popleft().cost
        self._acknowledged = received

    def _flush(self) -> None:
        while self._unsent and self.channel is not None and self._bytes_out < self._window:
            _, each = self._unsent.popitem(last=False)
            self._unacknowledged.append(each)
            self._bytes_out += each.cost
            self._bytes_since_ping += each.cost
            self.channel.write(*each)
            if self._bytes_since_ping >= _ACK_BYTES:
                self.ping()
