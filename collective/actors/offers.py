"""Offers one group's sends to other nodes, and bounds what their envelopes cost the receivers."""

import sys
from collections import deque
from dataclasses import dataclass, field

from collective.actors.deliveries import Deliveries
from collective.calls.call import Call
from collective.calls.envelope import ENVELOPE_BYTES, Envelope
from collective.calls.plans import PlanCache
from collective.protocol.messages import Offer, Seek
from collective.transport.codec import encode
from collective.transport.frames import OPAQUE, Frame, Header

# A rank's window at another is its share of the first, and at least the second.
_ALL_WINDOWS_BYTES = 16 << 20
_MIN_WINDOW_BYTES = 1 << 20


@dataclass
class _Window:
    """One rank's unfinished sends to another. Those that are `offered` have taken `room`."""

    room: int
    backlog: deque[tuple[Call, Offer, bytes]] = field(default_factory=deque)
    offered: dict[Call, tuple[Offer, int]] = field(default_factory=dict)


class Offers:
    """Sends are offered in order, while the unfinished ones fit. One alone always does.

    The window gives way to a `recv` that wants a send beyond it, which would else wait for ever.
    """

    def __init__(self, plans: PlanCache, deliveries: Deliveries) -> None:
        self._plans, self._deliveries = plans, deliveries
        self._room = max(_ALL_WINDOWS_BYTES // len(plans.group.ranks), _MIN_WINDOW_BYTES)
        self._windows: dict[tuple[int, int], _Window] = {}

    def add(self, send: Call, offer: Offer) -> None:
        window = self._windows.setdefault((offer.source, offer.target), _Window(self._room))
        window.backlog.append((send, offer, encode(offer)))
        self._advance(window)

    def finished(self, send: Call, offer: Offer) -> None:
        if window := self._windows.get((offer.source, offer.target)):
            window.room += window.offered.pop(send, (offer, 0))[1]
            self._advance(window)

    def seek(self, seek: Seek) -> None:
        window = self._windows.get((seek.source, seek.target))
        if window and window.backlog:
            tags = set(seek.tags).difference(offer.tag for offer, _ in window.offered.values())
            places = (n for n, (_, offer, _) in enumerate(window.backlog, 1) if offer.tag in tags)
            self._advance(window, at_least=max(places, default=0))

    def clear(self) -> None:
        self._windows.clear()

    def _advance(self, window: _Window, at_least: int = 0) -> None:
        for number in range(len(window.backlog)):
            send, offer, payload = window.backlog[0]
            cost = ENVELOPE_BYTES + len(payload) + sys.getsizeof(offer.tag)
            if cost > window.room and window.offered and number >= at_least:
                return
            window.backlog.popleft()
            window.offered[send] = offer, cost
            window.room -= cost
            ends = offer.source, offer.target
            header = Header(Frame.ENVELOPE, OPAQUE, *ends, len(payload), offer.group, offer.id)
            self._plans.post_frame(offer.target, header, payload)
            self._deliveries.transfer(Envelope(offer, 0, send), None)
            send.queue.offering.discard(send)
