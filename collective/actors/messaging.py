"""The coordinator's part in `send` and `recv`, for one group.

The sender makes an offer, and starts its half of the transfer. The receiver starts the other half
when a `recv` matches the offer or there is room to hold it, so nothing moves before it is wanted.
Only a short message from the C core comes whole at once, against credit. `deliveries.py` moves the
bytes.

Where a rank has a matcher in the C core, this gets just what that returns.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from collective.actors.deliveries import Deliveries
from collective.actors.matching import MAX_HELD_BYTES, Matching
from collective.actors.messages import Found, Hold
from collective.actors.runtime import Runtime
from collective.calls.call import LAUNCHED, STARTED, Call
from collective.calls.plans import PlanCache
from collective.calls.queue import CallQueue
from collective.calls.receive import Envelope, Receive, open_envelope
from collective.errors import CollectiveTimeoutError, name_all
from collective.protocol.departures import Departures
from collective.protocol.fault import Cause, Fault
from collective.protocol.group import fingerprint
from collective.protocol.messages import Left, Offer
from collective.requests.point_to_point import Recv, Send
from collective.requests.request import Request, check_out
from collective.transport.codec import ProtocolError, encode
from collective.transport.executor import Delivered, Receipt
from collective.transport.frames import OPAQUE, Frame, Header

# Holding a message costs fresh memory and a second copy. A large one first waits about that long
# for its `recv`, which is often on its way.
_PATIENT_BYTES = 1 << 20
_PATIENCE_PER_BYTE = 1e-9


class Messaging:
    """Decides which `recv` gets which message, and which messages are held until there is one."""

    def __init__(
        self,
        runtime: Runtime,
        plans: PlanCache,
        queues: Mapping[int, CallQueue],
        departures: Departures,
        deliveries: Deliveries,
    ) -> None:
        self._mail, self._deliveries = runtime.mail, deliveries
        self._plans, self._group = plans, plans.group
        self._queues, self._departures = queues, departures
        self._matching: defaultdict[int, Matching] = defaultdict(Matching)
        self._ids = itertools.count(fingerprint("send", self._group.node))
        # These are the latest envelope's serial, and how many things the core has returned.
        self._serial = self._returned = 0

    def send(self, call: Call, request: Send) -> None:
        group, target, value = self._group, request.target, request.value
        if self._needs_departed(call, [target]):
            return
        id = next(self._ids)
        offer = Offer(group.id, id, call.rank, target, request.tag, value.layout, value.tree_spec)
        self._deliveries.sending[call] = offer
        if target in self._queues:
            self._serial += 1
            self._present(Envelope(offer, self._serial, call))
        else:
            payload = encode(offer)
            header = Header(Frame.ENVELOPE, OPAQUE, call.rank, target, len(payload), group.id, id)
            self._plans.post_frame(target, header, payload)
            self._deliveries.transfer(Envelope(offer, 0, call), None)
        call.queue.offering.discard(call)

    def delivered(self, delivered: Delivered) -> None:
        self._serial = max(self._serial, delivered.serial)
        source = min(delivered.header.tag, len(self._group.ranks) - 1)
        try:
            envelope = open_envelope(delivered)
            offer, local = envelope.offer, self._queues
            if offer.source != source or source in local or offer.target not in local:
                raise ProtocolError("a message between ranks that cannot exchange it")
        except ProtocolError as error:
            fault = Fault.raised((self._group.ranks[source],), error)
            self._mail.coordinator.put(Found(self._group.id, fault))
        else:
            self._present(envelope)

    def count_returned(self) -> None:
        """One more thing that the core has returned has been dealt with."""
        self._returned += 1
        self.open_matcher()

    def open_matcher(self) -> None:
        """Let the core do the matching, if there is nothing to match here."""
        for rank, queue in self._queues.items():
            matching = self._matching[rank]
            if queue.relay and queue.fast_path and not (matching.unexpected or matching.posted):
                queue.relay.matcher.open(self._returned)

    def close_matcher(self) -> None:
        for queue in self._queues.values():
            if queue.relay:
                queue.relay.matcher.close()

    def receive(self, receive: Receive, request: Recv) -> None:
        matching, key = self._matching[receive.rank], (request.tag, request.source)
        while envelope := matching.envelope_for(key):
            if not _fits(envelope, receive):
                return
            matching.release(envelope)
            if self._match(envelope, receive):
                return self._admit(receive.rank)
        matching.post(receive, key)
        if self._departures.why:
            self._needs_departed(receive, _senders(receive, request.source))

    def cancelled(self, receive: Receive) -> None:
        """Withdraw a posted request. If it has a message, offer that to the other requests."""
        if receive.state is LAUNCHED:
            self._deliveries.adopt(receive)
        if receive.queue.fault is not None:
            return
        if self._matching[receive.rank].withdraw(receive):
            receive.end(error=receive.withdrawn_error())
        elif envelope := receive.envelope:
            value = envelope.value if receive.done() else None
            spare = replace(envelope, sender=None, value=value, receive=None, spare_of=receive)
            receive.spare = spare
            self._present(spare)

    def reclaimed(self, receive: Receive) -> None:
        if receive.spare is not None:
            self._matching[receive.rank].release(receive.spare)
        receive.spare = None

    def expire(self, call: Call) -> None:
        """A matched `recv` is left to finish, since the sender's deadline bounds it."""
        is_sending = call in self._deliveries.sending or _is_in_core(call, Send)
        if is_sending and (target := call.peer) is not None:
            ranks = (self._group.ranks[target],)
            fault = Fault(Cause.UNRECEIVED, ranks, call.place, seconds=call.timeout)
            self._mail.coordinator.put(Found(self._group.id, fault))
        elif _is_in_core(call, Recv):
            self.close_matcher()
        elif isinstance(call, Receive) and (key := self._matching[call.rank].withdraw(call)):
            senders = _senders(call, key[1])
            who = f"{name_all(senders)} had sent" if senders else "there was"
            what = "nothing" if key[0] is None else f"nothing with tag {key[0]!r}"
            text = f"recv: {who} {what} after {call.timeout:g} s."
            call.end(error=CollectiveTimeoutError(f"{text} The group goes on.", senders))

    def close(self, queue: CallQueue) -> tuple[int, ...]:
        """A local rank is leaving. Return the transfers that it will still see through."""
        for receive in self._matching.pop(queue.rank, Matching()).posted:
            receive.end(error=queue.closed_error(receive.label))
        own = [id for id, offer in self._deliveries.receiving.items() if offer.target == queue.rank]
        receipts = [call.receipt for call in queue.calls() if isinstance(call, Receive)]
        return (*own, *(each.transfer() for each in receipts if each and each.envelope()))

    def departed(self, left: Left) -> None:
        self.close_matcher()
        for call in [call for queue in self._queues.values() for call in queue.calls()]:
            receipt = cast(Receipt | None, call.ticket)
            is_needed = receipt and _is_in_core(call, Send) and call.peer == left.rank
            if receipt and is_needed and receipt.transfer() not in left.receiving:
                self._needs_departed(call, [left.rank])
        for call, offer in self._deliveries.sending.items():
            if offer.target == left.rank and offer.id not in left.receiving:
                self._needs_departed(call, [left.rank])
        for matching in self._matching.values():
            for receive, (_, source) in matching.posted.items():
                self._needs_departed(receive, _senders(receive, source))

    def clear(self) -> None:
        """The group is broken."""
        self.close_matcher()
        self._matching.clear()
        self._deliveries.sending.clear()

    def hold(self, envelope: Envelope) -> None:
        self._matching[envelope.offer.target].make_room(envelope)
        self._admit(envelope.offer.target)

    def _refund(self, envelope: Envelope) -> None:
        offer, owed, envelope.owed = envelope.offer, envelope.owed, 0
        if owed:
            header = Header(Frame.REFUND, 0, offer.target, owed, 0, offer.group)
            self._plans.post_frame(offer.source, header)

    def _present(self, envelope: Envelope) -> None:
        """Give an envelope to the oldest request that it fits, or else keep it."""
        if envelope.offer.target in self._departures.why:
            return
        matching = self._matching[envelope.offer.target]
        while receive := matching.receive_for(envelope):
            if _fits(envelope, receive):
                if self._match(envelope, receive):
                    matching.withdraw(receive)
                return
            matching.withdraw(receive)
        matching.keep(envelope)
        if envelope.weight < _PATIENT_BYTES:
            return self.hold(envelope)
        seconds = min(envelope.weight, MAX_HELD_BYTES) * _PATIENCE_PER_BYTE
        self._mail.coordinator.put_later(seconds, Hold(envelope))

    def _admit(self, rank: int) -> None:
        for envelope in self._matching[rank].admit():
            self._refund(envelope)
            if not envelope.coming:
                into = Recv(self._queues[rank].context, None, 0, None)
                self._deliveries.transfer(envelope, into)

    def _match(self, envelope: Envelope, receive: Receive) -> bool:
        """Return False if the envelope is a spare, and its first request has the message."""
        assert isinstance(receive.request, Recv)
        if (earlier := envelope.spare_of) is not None:
            if not earlier.surrender():
                return False
            if earlier.envelope is not None and _only_waits(earlier):
                # The new request takes its place, so that polling builds up no line of them.
                envelope = earlier.envelope
                earlier.end(error=earlier.withdrawn_error())
        envelope.receive, envelope.spare_of = receive, None
        receive.envelope, receive.state = envelope, STARTED
        self._refund(envelope)
        if not envelope.coming:
            self._deliveries.transfer(envelope, receive.request)
        elif envelope.value is not None:
            self._deliveries.arrived(envelope, envelope.value)
        return True

    def _needs_departed(self, call: Call, ranks: Sequence[int]) -> bool:
        if fault := self._departures.check(call, ranks):
            self._mail.coordinator.put(Found(self._group.id, fault))
        return fault is not None


def _is_in_core(call: Call, kind: type[Request]) -> bool:
    return call.kind is kind and call.state is LAUNCHED


def _fits(envelope: Envelope, receive: Receive) -> bool:
    """If the request's `out` does not fit the message, the request fails."""
    try:
        if receive.request and (out := receive.request.out()):
            check_out(out, envelope.offer.layout)
    except ValueError as error:
        complaint = f"{error}. Rank {envelope.offer.source}'s message can still be received"
        receive.end(error=receive.usage_error(complaint))
    return not receive.done()


def _only_waits(receive: Receive) -> bool:
    """Return whether a matched request is not done, and nothing has begun to fill its arrays."""
    request = receive.request
    return isinstance(request, Recv) and not (request.offered or request.results)


def _senders(receive: Receive, source: int | None) -> list[int]:
    others = range(receive.queue.context.size)
    return [rank for rank in others if rank != receive.rank] if source is None else [source]
