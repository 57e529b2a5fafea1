"""A group's plans, made once for each signature."""

from collections.abc import Sequence

from collective.caches import Cache, footprint, make_room_for
from collective.planning.lowering import lower
from collective.program import Program
from collective.protocol.group import Group, fingerprint
from collective.requests.point_to_point import Delivery
from collective.requests.request import Request, Signature, with_shape
from collective.transport.executor import Ballot, Executor, Plan
from collective.transport.frames import Header
from collective.values.tree import ARRAY, Layout, alone

_PLAN_BYTES, _INSTRUCTION_BYTES, _PLACE_BYTES = 512, 224, 56


class PlanCache:
    """Any thread may use it. `slots` gives the executor's slot for each node of the epoch.

    `shares_memory` says whether any of this node's connections does.
    """

    def __init__(
        self, group: Group, executor: Executor, slots: Sequence[int], shares_memory: bool
    ) -> None:
        self.group, self.shares_memory = group, shares_memory
        self.latch, self.engine = executor.latch, executor.engine
        self._executor, self._slots = executor, slots
        self._plans = Cache[tuple[str, Signature], tuple[Program, Plan]]()
        make_room_for(len(slots))
        # Submitting this plan votes against a call.
        self.veto = executor.plan(Program(), Ballot(group.id, group.nodes, None), slots)

    def for_subgroup(self, group: Group) -> "PlanCache":
        return PlanCache(group, self._executor, self._slots, self.shares_memory)

    def slot_of(self, rank: int) -> int:
        return self._slots[self.group.node_of[rank]]

    def post_frame(self, rank: int, header: Header, payload: bytes = b"") -> None:
        """Send a frame to the rank's node. Only the runtime's loop may do so."""
        self._executor.post_frame(self.slot_of(rank), header, payload)

    def get(
        self, requests: Sequence[Request], signature: Signature, nodes: tuple[int, ...] = ()
    ) -> tuple[Program, Plan]:
        """Return this node's part of a call among `nodes`, which by default are all.

        Request `i` owns the buffers `2i` and `2i + 1`.
        """
        ranks = [request.context.rank for request in requests]
        return self._get(requests[0], signature, ranks, nodes or self.group.nodes)

    def for_local_ranks(self, request: Request, signature: Signature) -> tuple[Program, Plan]:
        """Return what `get` would for a collective, given only one rank's request."""
        return self._get(request, signature, self.group.local, self.group.nodes)

    def for_notes(self, *terms: object) -> Plan:
        """Return the plan of a call whose data all rides in its votes."""
        ballot = Ballot(self.group.id, self.group.nodes, fingerprint("notes", *terms))
        return self._executor.plan(Program(), ballot, self._slots)

    def transfer_shape(self) -> tuple[int, int]:
        """Return the segment and the window of a long message to another node."""
        group = self.group
        source, target = group.local[0], group.node_of.index(group.peers[0])
        flows = Delivery.flows((source, target, 1 << 40), group.setting)
        program = lower(flows, group.setting, group.node, {source: 0}, {source: 1})
        return program.instructions[0].segment, program.window

    def _get(
        self, request: Request, signature: Signature, ranks: Sequence[int], nodes: tuple[int, ...]
    ) -> tuple[Program, Plan]:
        key, group = (request.call, signature), self.group
        if (planned := self._plans.get(key)) is None:
            # A rank that sends to itself has two requests: the first gives, and the last gets.
            inputs = {rank: 2 * ranks.index(rank) for rank in ranks}
            outputs = {rank: 2 * index + 1 for index, rank in enumerate(ranks)}
            delegated = any(group.devices[rank] != "cpu" for rank in ranks)
            flows = request.flows(signature, group.setting)
            program = lower(flows, group.setting, group.node, inputs, outputs, delegated)
            shared, balance = request.claim(signature)
            ballot = Ballot(group.id, nodes, _digest(request, shared), balance)
            planned = program, self._executor.plan(program, ballot, self._slots)
            self._plans.put(key, planned, footprint(key) + 2 * plan_bytes(program))
        return planned


def plan_bytes(program: Program) -> int:
    """Return about how much memory the program's plan holds. The program holds as much again."""
    places = sum([len(each.sources) + len(each.targets) for each in program.instructions])
    return _PLAN_BYTES + len(program.instructions) * _INSTRUCTION_BYTES + places * _PLACE_BYTES


def reshaped(signature: Signature, shape: tuple[int, ...]) -> Signature:
    """Return the signature that a call on one array would have if that had this shape."""
    return tuple(alone((p.arrays[0][0], shape)) if _is_lone(p) else p for p in signature)


def shapeless_digest(request: Request, signature: Signature) -> int:
    return fingerprint(request.call, reshaped(signature, ()))


def _is_lone(part: object) -> bool:
    return isinstance(part, Layout) and part.structure == ARRAY


def _digest(request: Request, signature: Signature) -> int:
    """The C core works out the same for a message, and for an array of a new shape."""
    if isinstance(request, Delivery):
        return int(signature[-1])
    digest = shapeless_digest(request, signature)
    for layout in filter(_is_lone, signature):
        digest = with_shape(digest, layout.arrays[0][1])
    return digest
