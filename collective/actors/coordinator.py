"""The coordinator: collects its clients' calls, checks them, and has them run."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from collective.actors.breaks import Breaks
from collective.actors.call import Call
from collective.actors.departures import Departures
from collective.actors.faults import Fault
from collective.actors.group import Group, Slot, fingerprint
from collective.actors.member import Member
from collective.actors.node import Node
from collective.actors.postbox import Postbox
from collective.actors.runs import Run, Runs
from collective.actors.runtime import Runtime
from collective.actors.trace import Timeline, TracedMember
from collective.actors.watchdog import Watchdog
from collective.cluster.rendezvous import Formation
from collective.config import Config
from collective.devices.base import Device
from collective.ops.split import Split
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.requests.mismatch import Mismatch, resolve
from collective.requests.request import Description, Signature
from collective.transport.arena import Arena
from collective.transport.codec import decode, encode
from collective.transport.executor import DONE, MISMATCHED, NO_MEMORY, group_id

# How long the peers get to read this node's last bytes.
_LINGER_SECONDS = 5.0


class CoordinatorActor:
    """One epoch's. `client_of` makes what a user gets for a member."""

    def __init__(
        self,
        runtime: Runtime,
        config: Config,
        formation: Formation,
        devices: Sequence[Device],
        arena: Arena | None,
        client_of: Callable[[Member], Any],
        suspect: Callable[[int, bool], None],
        trace: str | None,
    ) -> None:
        self.runtime, self.config, self.epoch = runtime, config, formation.epoch
        self.groups: dict[int, Group] = {}
        self.node = Node(runtime, formation, config.peer_timeout, arena, self)
        self.breaks = Breaks(self, suspect)
        self.departures = Departures(self)
        self.runs = Runs(runtime, self.node.executor, self.breaks.blame)
        self.postbox = Postbox(self)
        self.watchdog = Watchdog(self)
        self.handle("describe", self._on_descriptions)
        self._client_of = client_of
        self._timeline = Timeline(trace, config.job, self.epoch, formation.key) if trace else None
        # Another node may finish a split first, and write to a group that is yet to be made here.
        self._splits: set[tuple[Group, int]] = set()
        self._held: list[Callable[[], None]] = []

        hosts = [member.host for member in formation.members]
        seats = [(n, name) for n, member in enumerate(formation.members) for name in member.devices]
        self._on_gpu = [name != "cpu" for _, name in seats]
        self._topology = Topology(
            tuple(n for n, _ in seats), tuple(hosts.index(hosts[n]) for n, _ in seats)
        )
        self._shared = config.transport != "tcp" and all(m.compiled for m in formation.members)
        ranks = range(len(seats))
        local = [rank for rank in ranks if seats[rank][0] == self.node.rank]
        self._devices = dict(zip(local, devices, strict=True))
        self.world = self._form(fingerprint(formation.key), ranks)

    def handle(self, kind: str, handler: Callable[..., None]) -> None:
        """Take messages of this kind, which name a group: as `handler(group, *fields)`."""

        def deliver(peer: int, group: int, *fields: Any) -> None:
            if group in self.groups:
                handler(self.groups[group], *fields)
            else:
                self.hold(lambda: deliver(peer, group, *fields))

        self.node.handlers[kind] = deliver

    def hold(self, deliver: Callable[[], None]) -> None:
        """Keep news of an unknown group for as long as a split may yet make it."""
        if self._splits:
            self._held.append(deliver)

    def release_held(self) -> None:
        self._splits = {(g, id) for g, id in self._splits if id in g.slots and g.fault is None}
        held, self._held = self._held, []
        for deliver in held:
            deliver()

    def members(self) -> list[Member]:
        """From any thread."""
        groups = list(self.groups.values())
        return [member for group in groups for member in list(group.members.values())]

    def family(self, member: Member) -> list[Member]:
        """From any thread: a world client's sub-group clients, and then the member itself."""
        others = self.members() if member.group is self.world else []
        kin = [m for m in others if m.world_rank == member.world_rank and m is not member]
        return [*kin, member]

    def register(self, call: Call) -> None:
        """A client has made a collective call."""
        group = call.member.group
        self.departures.check(group, [call])
        if group.fault is not None:
            return group.fail(call)
        slot = group.slot(call.id)
        slot.calls[call.member.rank] = call
        if len(slot.calls) < len(group.members):
            return
        assumed = {c.request and (c.method, c.request.assume()) for c in slot.calls.values()}
        if len(assumed) == 1 and (only := assumed.pop()) and only[1] is not None:
            return self._run(group, call.id, call.id, only[1])
        if group.peers:
            self.runs.mismatch(group, call.id)
        self._describe(group, call.id)

    def finished(self, group_id: int, id: int, state: int) -> None:
        if self.runs.finished(group_id, id, state) or not (group := self.groups.get(group_id)):
            return
        for member in group.members.values():
            with member.lock:
                call = member.pending.get(id)
            if call is None or (ticket := call.ticket) is None:
                continue
            if state == DONE:
                member.complete(call, ticket)
                continue
            if state == NO_MEMORY:
                self.breaks.blame(group, [member.rank], MemoryError("no memory for a segment"))
            call.ticket = None
            group.slot(id).calls[member.rank] = call
            self._describe(group, id)

    def reduce(self, group: int, call: int, instruction: int, step: int) -> None:
        self.runs.running[group, call].reduce(instruction, step)

    def lose(self, nodes: Sequence[int], reason: str) -> None:
        self.breaks.lose(nodes, reason)

    def drop(self, group: Group) -> None:
        """Forget a sub-group, all of whose members here have left."""
        if group is not self.world and group.id in self.groups:
            del self.groups[group.id]
            # A letter may still be on its way here, and if that is aborted nobody is to blame.
            group.fault = group.fault or Fault((), "the group has closed", only=group.id)
            self.postbox.clear(group)
            for id in group.slots:
                self.node.executor.forget(group.id, id)

    async def close(self) -> None:
        """End the epoch. Cancelling cuts short only the wait for the peers."""
        self.watchdog.stop()
        self.node.post(range(len(self.node.members)), "bye")
        self.breaks.break_all("the epoch has ended")
        if self._timeline:
            self._timeline.close()
        for node in self.breaks.suspects:
            self.node.excuse(node)
        await self.node.close(_LINGER_SECONDS)

    def _describe(self, group: Group, id: int) -> None:
        """The ranks did not all assume one signature, so each tells all the others of its call."""
        slot = group.slots[id]
        if group.fault is not None:
            return self._fail(group, id)
        own = [(rank, call.describe()) for rank, call in slot.calls.items()]
        if any(description.call == Split.call for _, description in own):
            self._splits.add((group, id))
        self.node.post(group.peers, "describe", group.id, id, encode(dict(own)))
        slot.descriptions.update(own)
        slot.described = True
        self._complete(group, id, slot)

    def _on_descriptions(self, group: Group, id: int, described: bytes) -> None:
        if group.fault is None or id in group.slots:
            slot = group.slot(id)
            slot.descriptions.update(decode(described, dict[int, Description]))
            self._complete(group, id, slot)

    def _complete(self, group: Group, id: int, slot: Slot) -> None:
        if not slot.described or len(slot.descriptions) < len(group.ranks):
            return
        self.node.executor.forget(group.id, id)
        calls = list(slot.calls.values())
        descriptions = [slot.descriptions[rank] for rank in range(len(group.ranks))]
        kind = next((type(call.request) for call in calls if call.request), None)
        try:
            signature = resolve(kind, descriptions)
        except Mismatch as disagreement:
            del group.slots[id]
            for call in calls:
                call.end(error=disagreement.error(call.label, descriptions))
        else:
            if group.fault is not None:
                self._fail(group, id)
            elif kind is Split:
                self._split(group, id, signature)
            else:
                self._run(group, id, id + 1, signature, descriptions)
        if (group, id) in self._splits:
            self.release_held()

    def _run(
        self,
        group: Group,
        id: int,
        run_id: int,
        signature: Signature,
        descriptions: Sequence[Description] = (),
    ) -> None:
        slot = group.slots.pop(id)
        calls = [slot.calls[rank] for rank in sorted(slot.calls)]
        requests = [call.request for call in calls if call.request]
        last = max(calls, key=lambda call: call.started)

        def ended(state: int) -> None:
            for call in calls:
                call.busy = False
            if state != DONE:
                # Others' descriptions may have come before the run began, or since.
                group.slot(id).descriptions.update(slot.descriptions)
                group.slots[id].calls = slot.calls
                mismatched = state == MISMATCHED and not descriptions
                return self._describe(group, id) if mismatched else self._fail(group, id)
            assert run.ticket is not None
            waited, latest = run.ticket.delay()
            if descriptions:  # they came in the order in which their ranks arrived
                waited, latest = described_at - last.started, next(reversed(slot.descriptions))
            for call, request in zip(calls, requests, strict=True):
                call.member.count(request.nbytes)
                call.member.count_wait(last.started - call.started + waited, latest)
                call.end(request.result())

        for call in calls:
            call.busy = True
        described_at = time.monotonic()
        run = Run(self.runs, group, run_id, requests, ended)
        run.start(signature, descriptions, latest=last.member.rank)

    def _fail(self, group: Group, id: int) -> None:
        if group.fault is None:
            self.breaks.blame(group, list(group.members), RuntimeError("its call was aborted"))
        for call in group.slots.pop(id, Slot()).calls.values():
            group.fail(call)

    def _split(self, group: Group, id: int, colors: Signature) -> None:
        calls = group.slots.pop(id).calls
        made: dict[int, Member] = {}
        for color, ranks in colors:
            if not calls.keys().isdisjoint(ranks):
                new = self._form(fingerprint(group.id, id, color), [group.ranks[r] for r in ranks])
                made |= {ranks[rank]: member for rank, member in new.members.items()}
        self.release_held()  # first: it tells how many calls the ranks that left had made
        for new in {member.group for member in made.values()}:
            self.departures.catch_up(new)
        for rank, call in calls.items():
            call.end(self._client_of(made[rank]) if rank in made else None)

    def _form(self, id: int, ranks: Sequence[int]) -> Group:
        config = self.config
        setting = Setting(
            self._topology.subset(ranks),
            config.local_strategy,
            config.global_strategy,
            config.reproducible,
            self._shared,
            any(self._on_gpu[rank] for rank in ranks),
        )
        id, node = group_id(self.epoch, id), self.node
        group = self.groups[id] = Group(id, ranks, setting, node.rank, node.executor, node.slots)
        make = partial(TracedMember, self._timeline) if self._timeline else Member
        for rank, world_rank in enumerate(ranks):
            if world_rank in self._devices:
                group.members[rank] = make(self, group, rank, self._devices[world_rank])
        self.breaks.catch_up(group)
        return group
