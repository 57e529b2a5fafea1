"""Moves the bytes of one group's messages, once `messaging.py` has found them a place."""

from collections.abc import Mapping

from collective.actors.messages import Copied, Raised, Ran, Run
from collective.actors.runtime import Runtime
from collective.calls.call import STARTED, WAITING, Call
from collective.calls.plans import PlanCache
from collective.calls.queue import CallQueue
from collective.calls.receive import Envelope, Receive
from collective.devices.base import Array, Device
from collective.protocol.messages import Offer
from collective.requests.point_to_point import Recv
from collective.requests.request import Request
from collective.transport.codec import ProtocolError
from collective.transport.executor import DONE, NO_MEMORY, RUNNING, Receipt
from collective.values.staging import paired
from collective.values.tree import Value, allocate, flatten


class Deliveries:
    """Runs transfers and copies, and ends the calls that they serve.

    A call that cannot go on is left WAITING, and the break of its group then fails it.

    Attributes:
        sending: The sends that the coordinator has offered, and that have not ended.
        receiving: The transfers to local ranks that run, by their ids.
    """

    def __init__(self, runtime: Runtime, plans: PlanCache, queues: Mapping[int, CallQueue]) -> None:
        self._runtime, self._mail = runtime, runtime.mail
        self._plans, self._group, self._queues = plans, plans.group, queues
        self.sending: dict[Call, Offer] = {}
        self.receiving: dict[int, Offer] = {}
        # The core runs the transfers of these receives, which were cancelled after it matched them.
        self._adopted: dict[Receive, Envelope] = {}

    def transfer(self, envelope: Envelope, into: Recv | None) -> None:
        """Have this node's half of the transfer run, or both halves."""
        offer, sender, node_of = envelope.offer, envelope.sender, self._group.node_of
        requests = [sender.request] if sender and sender.request else []
        if sender is not None:
            sender.state = STARTED
        if into is not None:
            envelope.coming, into.offered = True, (offer.layout, offer.tree_spec)
            self.receiving[offer.id] = offer
            requests.append(into)
        signature = offer.source, offer.target, offer.layout.nbytes
        nodes = tuple(sorted({node_of[offer.source], node_of[offer.target]}))
        run = Run(self._plans, offer.id, requests, signature, nodes=nodes, envelope=envelope)
        self._mail.node.put(run)

    def ran(self, ran: Ran, envelope: Envelope) -> None:
        if (sender := envelope.sender) is not None:
            envelope.sender = None
            if ran.state == DONE:
                self.sending.pop(sender, None)
                sender.end(nbytes=envelope.offer.layout.nbytes)
            else:
                self._let_go(sender)
        if self.receiving.pop(envelope.offer.id, None) is None:
            return
        if ran.state == DONE:
            self.arrived(envelope, ran.run.requests[-1].results[0])
        else:
            self._give_up(envelope)

    def adopt(self, receive: Receive) -> None:
        """Take over a receive that the core has matched and will not end.

        If its `out` has since been made unusable, or its message is malformed, there can be no
        spare. The core then gets it back.
        """
        receive.check()
        try:
            envelope = receive.read_receipt()
        except ProtocolError:
            envelope = None
        if envelope is None or not isinstance(receive.request, Recv):
            return receive.resume()
        receive.request.offered = envelope.offer.layout, envelope.offer.tree_spec
        envelope.receive, receive.envelope, receive.state = receive, envelope, STARTED
        self._adopted[receive], self.receiving[envelope.offer.id] = envelope, envelope.offer
        return self.landed(receive)

    def landed(self, receive: Call) -> None:
        """Go on with an adopted receive, if the core has ended its transfer."""
        if not isinstance(receive, Receive) or receive not in self._adopted:
            return None
        receipt, request = receive.receipt, receive.request
        assert receipt is not None and request is not None
        if (state := receipt.watch()) == RUNNING:
            return None
        envelope, receive.receipt = self._adopted.pop(receive), None
        del self.receiving[envelope.offer.id]
        if state != DONE:
            error = MemoryError("no memory for a message") if state == NO_MEMORY else None
            return self._give_up(envelope, error)
        try:
            request.results = [_received(receipt, request, envelope.offer)]
        except Exception as error:
            return self._give_up(envelope, error)
        return self.arrived(envelope, request.results[0])

    def arrived(self, envelope: Envelope, value: Value, filled: Value | None = None) -> None:
        """If the transfer has filled other arrays than the request's `out`, copy them there.

        A cancelled request has just `filled` its own `out`. Where that is this one's too, copying
        again could outlast every poll.
        """
        envelope.value, offer = value, envelope.offer
        if envelope.receive is None or (request := envelope.receive.request) is None:
            return
        out = None if request.results else request.out()
        if out is None:
            request.results = request.results or [value]
            return self.copied(envelope, None)
        request.results = [allocate(offer.layout, offer.tree_spec, request.context.device, out)]
        request.results[0].blob = value.blob
        pairs = paired(out.arrays, value.arrays)
        device = request.context.device
        is_filled = filled is not None and _places(filled, device) == _places(out, device)
        self._copy(envelope, request, [] if is_filled else pairs)

    def copied(self, envelope: Envelope, error: Exception | None) -> None:
        receive, offer = envelope.receive, envelope.offer
        assert receive is not None and receive.request is not None and envelope.value is not None
        if error is not None:
            return self._give_up(envelope, error)
        if pairs := receive.fill():
            return self._copy(envelope, receive.request, pairs)
        envelope.receive, filled = None, receive.request.results[0]
        receive.source, receive.tag = offer.source, offer.tag
        receive.succeed(receive.request, offer.layout.nbytes)
        if receive.spare is not None:
            self.arrived(receive.spare, envelope.value, filled)

    def _copy(self, envelope: Envelope, request: Request, pairs: list[tuple[Array, Array]]) -> None:
        put = self._mail.coordinator.put
        self._runtime.copy([(request, pairs)], lambda error: put(Copied(envelope, error)))

    def _give_up(self, envelope: Envelope, error: Exception | None = None) -> None:
        """The message will not come, either to its request or to its spare's."""
        if error is not None:
            self._mail.coordinator.put(Raised(self._group, [envelope.offer.target], error))
        claim: Envelope | None = envelope
        while claim is not None and (receive := claim.receive) is not None:
            claim.receive, claim = None, receive.spare
            self._let_go(receive)

    def _let_go(self, call: Call) -> None:
        call.state = WAITING
        if self._queues[call.rank].fault is not None:
            call.fail()


def _received(receipt: Receipt, request: Request, offer: Offer) -> Value:
    """Return what the core has received, as a transfer of the coordinator's would have left it."""
    device = request.context.device
    if out := request.out():
        return allocate(offer.layout, offer.tree_spec, device, out)
    value = flatten(receipt.result(), device, "the message", carries=True)
    value.given = None
    return value


def _places(value: Value, device: Device) -> list[object]:
    return [(device.address(array), array.strides, array.dtype) for array in value.arrays]
