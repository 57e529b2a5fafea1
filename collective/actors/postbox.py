"""Matches sends with receives.

The sender offers a letter, and starts its half of the transfer. The receiver starts the other half
when a `recv` matches the letter or there is room to hold it, so nothing moves before it is wanted.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from collective.actors.call import Call
from collective.actors.faults import Fault
from collective.actors.group import ID_MASK, Group, fingerprint
from collective.actors.letters import Letter, Receipt
from collective.actors.mailbox import MAX_HELD_BYTES, Mailbox
from collective.actors.member import Member
from collective.actors.runs import Run
from collective.errors import CollectiveTimeoutError, name_all
from collective.requests.point_to_point import Recv, Send, Tag
from collective.requests.request import check_out
from collective.transport.executor import DONE
from collective.values.tree import Layout, TreeSpec, Value, allocate

if TYPE_CHECKING:
    from collective.actors.coordinator import CoordinatorActor

# Holding a letter costs fresh memory and a second copy. A large one first waits about that long for
# its `recv`, which is often on its way.
_PATIENT_BYTES = 1 << 20
_PATIENCE_PER_BYTE = 1e-9


class Postbox:
    def __init__(self, coordinator: "CoordinatorActor") -> None:
        self._coordinator = coordinator
        self._boxes: defaultdict[Member, Mailbox] = defaultdict(Mailbox)
        self._ids = itertools.count(fingerprint("send", coordinator.node.rank))
        coordinator.handle("offer", self._on_offer)

    def send(self, call: Call) -> None:
        member, group, request = call.member, call.member.group, call.request
        if isinstance(request, Send) and request.target in group.departed:
            self._coordinator.breaks.needed(group, [request.target], call)
        if group.fault is not None or not isinstance(request, Send):
            return group.fail(call)
        id, value = next(self._ids) & ID_MASK, request.value
        self._boxes[member].sending[id] = call
        offer = request.target, member.rank, request.tag, id, value.layout, value.tree_spec
        if request.target in group.members:
            return self._post(group, Letter(*offer, call))
        self._coordinator.node.post([group.node_of[request.target]], "offer", group.id, *offer)
        self._transfer(group, Letter(*offer, call), None)

    def receive(self, receipt: Receipt) -> None:
        group, request = receipt.member.group, receipt.request
        if group.fault is not None or not isinstance(request, Recv):
            return group.fail(receipt)
        receipt.wanted = request.tag, request.source
        box = self._boxes[receipt.member]
        while letter := box.letter_for(receipt):
            if not self._fits(letter, receipt):
                return
            box.release(letter)
            if letter.spare_of is None or letter.spare_of.surrender():
                self._match(group, letter, receipt)
                return self._admit(receipt.member, box)
        box.wait(receipt)
        self._check_senders(group, receipt)

    def abandon(self, receipt: Receipt) -> None:
        """An await of it was cancelled. Its message, if it has one, is offered to other `recv`s."""
        box, letter = self._boxes.get(receipt.member), receipt.letter
        if box and box.withdraw(receipt):
            receipt.end(error=receipt.withdrawn_error())
        elif box and letter:
            value = letter.value if receipt.done() else None
            receipt.spare = replace(letter, send=None, value=value, receipt=None, spare_of=receipt)
            self._post(receipt.member.group, receipt.spare)

    def reclaim(self, receipt: Receipt) -> None:
        """It was awaited again after all."""
        if (box := self._boxes.get(receipt.member)) and receipt.spare:
            box.release(receipt.spare)
        receipt.spare = None

    def expire(self, call: Call) -> None:
        """A matched `recv` is left to finish: the sender's deadline bounds it."""
        group, request = call.member.group, call.request
        if isinstance(request, Send):
            reason = f"had not received a send at {call.place} after {call.timeout:g} s"
            self._coordinator.breaks.declare(Fault((group.ranks[request.target],), reason, True))
        elif isinstance(call, Receipt) and self._boxes[call.member].withdraw(call):
            ranks = _senders(call)
            who = f"{name_all(ranks)} had sent" if ranks else "there was"
            text = f"recv: {who} nothing with tag {call.wanted[0]!r} after {call.timeout:g} s."
            call.end(error=CollectiveTimeoutError(f"{text} The group goes on.", ranks))

    def close(self, member: Member) -> list[int]:
        """The member is leaving. Returns the transfers that it will still see through."""
        box = self._boxes.get(member) or Mailbox()
        for receipt in box.waiting():
            receipt.end(error=member.closed_error(receipt))
        box.clear()
        return list(box.moving)

    def departed(self, group: Group, rank: int, expecting: Collection[int]) -> None:
        for box in filter(None, map(self._boxes.get, group.members.values())):
            for id, call in list(box.sending.items()):
                if getattr(call.request, "target", None) == rank and id not in expecting:
                    self._coordinator.breaks.needed(group, [rank], call)
            for receipt in box.waiting():
                self._check_senders(group, receipt)

    def clear(self, group: Group) -> None:
        for member in group.members.values():
            self._boxes.pop(member, None)

    def _on_offer(
        self, group: Group, target: int, source: int, tag: Tag, id: int, layout: Any, tree_spec: Any
    ) -> None:
        self._post(group, Letter(target, source, tag, id, Layout(*layout), TreeSpec(*tree_spec)))

    def _post(self, group: Group, letter: Letter) -> None:
        if group.fault is not None or letter.target in group.departed:
            return
        member = group.members[letter.target]
        box = self._boxes[member]
        while receipt := box.receipt_for(letter):
            if self._fits(letter, receipt):
                if letter.spare_of is None or letter.spare_of.surrender():
                    box.withdraw(receipt)
                    self._match(group, letter, receipt)
                return
            box.withdraw(receipt)
        box.keep(letter)
        if letter.weight < _PATIENT_BYTES:
            return self._hold(member, box, letter)
        seconds = min(letter.weight, MAX_HELD_BYTES) * _PATIENCE_PER_BYTE
        self._coordinator.runtime.loop.call_later(seconds, self._hold, member, box, letter)

    def _hold(self, member: Member, box: Mailbox, letter: Letter) -> None:
        box.make_room(letter)
        self._admit(member, box)

    def _admit(self, member: Member, box: Mailbox) -> None:
        for letter in box.admit():
            if member.group.fault is None:
                self._transfer(member.group, letter, Recv(member.context, None, letter.tag, None))

    def _fits(self, letter: Letter, receipt: Receipt) -> bool:
        """If its `out` does not, the `recv` fails."""
        try:
            if receipt.request and (out := receipt.request.out()):
                check_out(out, letter.layout)
        except ValueError as error:
            complaint = f"{error}. Rank {letter.source}'s message can still be received"
            receipt.end(error=receipt.member.usage_error(receipt, complaint))
        return not receipt.done()

    def _match(self, group: Group, letter: Letter, receipt: Receipt) -> None:
        assert isinstance(receipt.request, Recv)
        letter.receipt, letter.spare_of = receipt, None
        receipt.letter, receipt.busy = letter, True
        if not letter.coming:
            self._transfer(group, letter, receipt.request)
        elif letter.value is not None:
            self._arrived(letter, letter.value)

    def _transfer(self, group: Group, letter: Letter, into: Recv | None) -> None:
        """Run this node's half of the transfer, or both halves."""
        requests = [letter.send.request] if letter.send and letter.send.request else []
        if letter.send:
            letter.send.busy = True
        if into is not None:
            letter.coming, into.offered = True, (letter.layout, letter.tree_spec)
            self._boxes[group.members[letter.target]].moving.add(letter.id)
            requests.append(into)
        nodes = tuple(sorted({group.node_of[letter.source], group.node_of[letter.target]}))
        ended = partial(self._ended, group, letter, into)
        run = Run(self._coordinator.runs, group, letter.id, requests, ended)
        run.start((letter.source, letter.target, letter.layout.nbytes), nodes=nodes)

    def _ended(self, group: Group, letter: Letter, into: Recv | None, state: int) -> None:
        if state != DONE and group.fault is None:
            error = RuntimeError("a send was aborted")
            self._coordinator.breaks.blame(group, list(group.members), error)
        send, letter.send = letter.send, None
        if send is not None:
            if box := self._boxes.get(send.member):
                del box.sending[letter.id]
            if state == DONE:
                send.member.count(letter.layout.nbytes)
                send.end()
            else:
                group.fail(send)
        if into is not None:
            if box := self._boxes.get(group.members[letter.target]):
                box.moving.discard(letter.id)
            if state == DONE:
                self._arrived(letter, into.results[0])
            else:
                _fail(letter)

    def _arrived(self, letter: Letter, value: Value) -> None:
        letter.value = value
        if letter.receipt is None:
            return
        request, pairs = letter.receipt.request, []
        assert request is not None
        if not request.results:  # the transfer filled other arrays than this `recv`'s
            request.results = [value]
            if out := request.out():
                request.results = [
                    allocate(letter.layout, letter.tree_spec, request.context.device, out)
                ]
                request.results[0].blob = value.blob
                pairs = list(zip(out.arrays, value.arrays, strict=True))
        self._coordinator.runs.copy([(request, pairs)], partial(self._copied, letter))

    def _copied(self, letter: Letter, error: Exception | None) -> None:
        receipt = letter.receipt
        assert receipt is not None and receipt.request is not None and letter.value is not None
        if error is not None:
            self._coordinator.breaks.blame(receipt.member.group, [letter.target], error)
            return _fail(letter)
        if pairs := receipt.fill():
            copied = partial(self._copied, letter)
            return self._coordinator.runs.copy([(receipt.request, pairs)], copied)
        letter.receipt, receipt.source = None, letter.source
        receipt.member.count(letter.layout.nbytes)
        receipt.end(receipt.request.result())
        if receipt.spare is not None:
            self._arrived(receipt.spare, letter.value)

    def _check_senders(self, group: Group, receipt: Receipt) -> None:
        senders = _senders(receipt) if group.departed else []
        if senders and all(rank in group.departed for rank in senders):
            self._coordinator.breaks.needed(group, senders, receipt)


def _fail(letter: Letter | None) -> None:
    while letter is not None and (receipt := letter.receipt) is not None:
        receipt.member.group.fail(receipt)
        letter.receipt, letter = None, receipt.spare


def _senders(receipt: Receipt) -> list[int]:
    (rank, size), source = receipt.member.context[:2], receipt.wanted[1]
    return [r for r in range(size) if r != rank] if source is None else [source]
