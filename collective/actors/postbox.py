"""Matches sends with receives.

The sender offers a letter, and starts its half of the transfer. The receiver starts the other half
when a `recv` matches the letter or there is room to hold it, so nothing moves before it is wanted.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from collective.actors.call import Call
from collective.actors.faults import Fault
from collective.actors.group import ID_MASK, Group, fingerprint
from collective.actors.letters import Letter, Receipt
from collective.actors.member import Member
from collective.actors.runs import Run
from collective.errors import CollectiveTimeoutError, name_all
from collective.ops.point_to_point import Recv, Send, Tag
from collective.ops.request import Request, check_out
from collective.ops.values import Dress, Layout, allocate
from collective.transport.executor import DONE

if TYPE_CHECKING:
    from collective.actors.coordinator import CoordinatorActor

MAX_HELD_BYTES = 64 << 20


@dataclass(eq=False)
class _Box:
    """One member's mail."""

    letters: defaultdict[Tag, list[Letter]] = field(default_factory=lambda: defaultdict(list))
    receipts: defaultdict[Tag, list[Receipt]] = field(default_factory=lambda: defaultdict(list))
    unstarted: dict[Letter, None] = field(default_factory=dict)
    moving: set[Letter] = field(default_factory=set)
    held: int = 0
    sending: dict[int, Call] = field(default_factory=dict)  # by transfer id


class Postbox:
    def __init__(self, coordinator: "CoordinatorActor") -> None:
        self._coordinator = coordinator
        self._boxes: defaultdict[Member, _Box] = defaultdict(_Box)
        self._ids = itertools.count(fingerprint("send", coordinator.node.rank))
        coordinator.handle("offer", self._on_offer)

    def send(self, call: Call) -> None:
        member, group, request = call.member, call.member.group, call.request
        if isinstance(request, Send) and request.target in group.departed:
            self._coordinator.breaks.needed(group, [request.target], call)
        if group.fault is not None or not isinstance(request, Send):
            return group.fail(call)
        id = next(self._ids) & ID_MASK
        self._boxes[member].sending[id] = call
        offer = (
            request.target,
            member.rank,
            request.tag,
            id,
            request.value.layout,
            request.value.dress,
        )
        if request.target in group.members:
            return self._on_offer(group, *offer, call)
        self._coordinator.node.post([group.node_of[request.target]], "offer", group.id, *offer)
        self._transfer(group, Letter(*offer, call), [request])

    def receive(self, receipt: Receipt) -> None:
        group, box = receipt.member.group, self._boxes[receipt.member]
        if group.fault is not None:
            return group.fail(receipt)
        for letter in box.letters.get(receipt.tag, [])[:]:
            if letter.was_claimed():
                _remove(box.letters, letter.tag, letter)
            elif receipt.wanted in (None, letter.source):
                if self._match(box, letter, receipt):
                    _remove(box.letters, letter.tag, letter)
                    self._admit(receipt.member, box)
                return
        box.receipts[receipt.tag].append(receipt)
        self._check_senders(group, receipt)

    def abandon(self, receipt: Receipt) -> None:
        """An await of it was cancelled. Its letter, if any, is offered to the next `recv`."""
        box, letter = self._boxes.get(receipt.member), receipt.letter
        if box is None or self._withdraw(box, receipt):
            receipt.end(error=receipt.withdrawn_error())
        elif letter is not None and letter.receipt is receipt and not letter.returned:
            letter.returned = True
            box.letters[letter.tag].insert(0, letter)

    def expire(self, call: Call) -> None:
        """A matched `recv` is left to finish: the sender's deadline bounds it."""
        group, request = call.member.group, call.request
        if isinstance(request, Send):
            reason = f"had not received a send at {call.place} after {call.timeout:g} s"
            self._coordinator.breaks.declare(Fault((group.ranks[request.target],), reason, True))
        elif isinstance(call, Receipt) and self._withdraw(self._boxes[call.member], call):
            ranks = _senders(call)
            who = f"{name_all(ranks)} had sent" if ranks else "there was"
            text = f"recv: {who} nothing with tag {call.tag!r} after {call.timeout:g} s."
            call.end(error=CollectiveTimeoutError(f"{text} The group goes on.", ranks))

    def close(self, member: Member) -> list[int]:
        """The member is leaving. Returns the transfers that it will still see through."""
        box = self._boxes.get(member, _Box())
        for receipt in itertools.chain(*box.receipts.values()):
            receipt.end(error=member.closed_error(receipt))
        box.receipts.clear()
        box.letters.clear()
        box.unstarted.clear()
        return [letter.id for letter in box.moving]

    def departed(self, group: Group, rank: int, expecting: Collection[int]) -> None:
        for member in group.members.values():
            box = self._boxes.get(member, _Box())
            for id, call in list(box.sending.items()):
                if getattr(call.request, "target", None) == rank and id not in expecting:
                    self._coordinator.breaks.needed(group, [rank], call)
            for receipt in list(itertools.chain(*box.receipts.values())):
                self._check_senders(group, receipt)

    def clear(self, group: Group) -> None:
        for member in group.members.values():
            self._boxes.pop(member, None)

    def _on_offer(
        self,
        group: Group,
        target: int,
        source: int,
        tag: Tag,
        id: int,
        layout: Any,
        dress: Any,
        send: Call | None = None,
    ) -> None:
        if group.fault is not None or target in group.departed:
            return
        member = group.members[target]
        box = self._boxes[member]
        letter = Letter(target, source, tag, id, Layout(*layout), Dress(*dress), send)
        for receipt in box.receipts.get(tag, [])[:]:
            if receipt.wanted in (None, source):
                _remove(box.receipts, tag, receipt)
                if self._match(box, letter, receipt):
                    return
        box.letters[tag].append(letter)
        box.unstarted[letter] = None
        self._admit(member, box, [letter])

    def _admit(self, member: Member, box: _Box, letters: Sequence[Letter] | None = None) -> None:
        for letter in list(box.unstarted) if letters is None else letters:
            if letter in box.unstarted and box.held + letter.weight <= MAX_HELD_BYTES:
                box.held += letter.weight
                letter.counted = True
                self._start(member.group, box, letter, Recv(member.seat, None, letter.tag, None))

    def _match(self, box: _Box, letter: Letter, receipt: Receipt) -> bool:
        """If its `out` does not fit, fails the `recv`, keeps the letter and returns False."""
        request, member = receipt.request, receipt.member
        assert isinstance(request, Recv)
        try:
            if out := request.out():
                check_out(out, letter.layout)
        except ValueError as error:
            complaint = f"{error}. Rank {letter.source}'s message can still be received"
            receipt.end(error=member.usage_error(receipt, complaint))
            return False
        if letter.counted:
            box.held -= letter.weight
        earlier = letter.give_to(receipt)
        receipt.busy = True
        if letter.request is None:
            self._start(member.group, box, letter, request)
        elif letter.arrived and not (earlier and not earlier.done()):
            self._hand_over(letter, receipt)
        return True

    def _start(self, group: Group, box: _Box, letter: Letter, request: Recv) -> None:
        box.unstarted.pop(letter, None)
        box.moving.add(letter)
        letter.request, request.offered = request, (letter.layout, letter.dress)
        sent = [letter.send.request] if letter.send and letter.send.request else []
        self._transfer(group, letter, [*sent, request])

    def _transfer(self, group: Group, letter: Letter, requests: Sequence[Request]) -> None:
        if letter.send:
            letter.send.busy = True
        nodes = tuple(sorted({group.node_of[letter.source], group.node_of[letter.target]}))
        run = Run(
            self._coordinator.runs, group, letter.id, requests, partial(self._ended, group, letter)
        )
        run.start((letter.source, letter.target, letter.layout.nbytes), nodes=nodes)

    def _ended(self, group: Group, letter: Letter, state: int) -> None:
        if state != DONE and group.fault is None:
            self._coordinator.breaks.blame(
                group, list(group.members), RuntimeError("a send was aborted")
            )
        if (send := letter.send) is not None:
            letter.send = None
            self._boxes.get(send.member, _Box()).sending.pop(letter.id, None)
            if state == DONE:
                send.member.count(letter.layout.nbytes)
                send.end()
            else:
                group.fail(send)
        if letter.request is not None:
            self._boxes.get(group.members[letter.target], _Box()).moving.discard(letter)
            letter.arrived = state == DONE
            if letter.arrived:
                letter.value = letter.request.results[0]
            if receipts := letter.unfinished():
                self._hand_over(letter, receipts[0]) if letter.arrived else self._fail(letter)

    def _hand_over(self, letter: Letter, receipt: Receipt) -> None:
        """Finish the oldest unfinished `recv` that has had the letter."""
        assert receipt.request is not None and letter.value is not None
        request, value = receipt.request, letter.value
        pairs = []
        if request is not letter.request:
            request.results = [value]
            if out := request.out():
                request.results = [allocate(letter.layout, letter.dress, request.seat.device, out)]
                request.results[0].blob = value.blob
                pairs = list(zip(out.arrays, value.arrays, strict=True))
        self._coordinator.runs.copy([(request, pairs)], partial(self._copied, letter, receipt))

    def _copied(self, letter: Letter, receipt: Receipt, error: Exception | None) -> None:
        if error is not None:
            self._coordinator.breaks.blame(receipt.member.group, [letter.target], error)
            return self._fail(letter)
        if pairs := receipt.rescue():
            assert receipt.request is not None
            return self._coordinator.runs.copy(
                [(receipt.request, pairs)], partial(self._copied, letter, receipt)
            )
        receipt.deliver(letter)
        if later := letter.unfinished():
            self._hand_over(letter, later[0])

    def _fail(self, letter: Letter) -> None:
        for receipt in letter.unfinished():
            receipt.member.group.fail(receipt)

    def _withdraw(self, box: _Box, receipt: Receipt) -> bool:
        if waiting := receipt in box.receipts.get(receipt.tag, ()):
            _remove(box.receipts, receipt.tag, receipt)
        return waiting

    def _check_senders(self, group: Group, receipt: Receipt) -> None:
        senders = _senders(receipt)
        if senders and all(rank in group.departed for rank in senders):
            self._coordinator.breaks.needed(group, senders, receipt)


def _senders(receipt: Receipt) -> list[int]:
    rank, size = receipt.member.seat[:2]
    return [r for r in range(size) if r != rank] if receipt.wanted is None else [receipt.wanted]


def _remove(queues: dict[Tag, list[Any]], tag: Tag, item: Any) -> None:
    """Tags may be used once each, so an empty queue must go."""
    if item in queues.get(tag, ()):
        queues[tag].remove(item)
        if not queues[tag]:
            del queues[tag]
