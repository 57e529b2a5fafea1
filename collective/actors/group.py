"""A group of ranks, as one node knows it, with the plans of its calls."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

from collective.actors.call import Call
from collective.actors.faults import Fault
from collective.planning.lowering import lower
from collective.planning.tuning import Setting
from collective.program import Program
from collective.requests.request import Description, Request, Signature
from collective.transport.executor import Agreement, Executor, Plan

if TYPE_CHECKING:
    from collective.actors.member import Member

ID_MASK = (1 << 63) - 1
_MAX_PLANS = 512


def fingerprint(*parts: Any) -> int:
    """An even 63-bit number that is the same for the same plain data on every node."""
    packed = msgpack.packb(parts, unicode_errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest()) & ID_MASK & ~1


class Planned(NamedTuple):
    program: Program
    plan: Plan


@dataclass(eq=False, slots=True)
class Slot:
    """One collective, while this node gathers its clients' calls and the others' descriptions."""

    calls: dict[int, Call] = field(default_factory=dict)
    descriptions: dict[int, Description] = field(default_factory=dict)
    described: bool = False


class Group:
    def __init__(
        self,
        id: int,
        ranks: Sequence[int],
        setting: Setting,
        node: int,
        executor: Executor,
        slots: Sequence[int],
    ) -> None:
        self.id = id
        self.ranks = tuple(ranks)  # by rank: the world rank
        self.setting = setting
        self.node = node
        self.node_of = setting.topology.node_of
        self.nodes = tuple(sorted(set(self.node_of)))
        self.peers = tuple(each for each in self.nodes if each != node)
        self.members: dict[int, Member] = {}  # this node's, by rank
        self.slots: dict[int, Slot] = {}
        self.fault: Fault | None = None
        # The ranks that will make no more calls: why, and how often each used each name.
        self.departed: dict[int, tuple[str, dict[str | None, int]]] = {}
        self._executor, self._peer_slots = executor, slots
        self._plans: dict[tuple[str, Signature], Planned] = {}
        self.mismatch = executor.plan(Program(), Agreement(id, self.nodes, None), slots)

    def slot(self, call: int) -> Slot:
        return self.slots.get(call) or self.slots.setdefault(call, Slot())

    def has_plan(self, request: Request, signature: Signature) -> bool:
        return (request.call, signature) in self._plans

    def plan(
        self,
        requests: Sequence[Request],
        signature: Signature,
        nodes: tuple[int, ...] | None = None,
    ) -> Planned:
        """From any thread. Request `i` owns buffers `2i` and `2i + 1`."""
        key = requests[0].call, signature
        if (planned := self._plans.get(key)) is None:
            places = list(enumerate(request.context.rank for request in requests))
            # A rank that sends to itself has two requests: the first gives, and the last gets.
            inputs = {rank: 2 * index for index, rank in reversed(places)}
            outputs = {rank: 2 * index + 1 for index, rank in places}
            delegated = any(request.context.device.name != "cpu" for request in requests)
            flows = requests[0].flows(signature, self.setting)
            program = lower(flows, self.setting, self.node, inputs, outputs, delegated)
            agreement = Agreement(self.id, nodes or self.nodes, fingerprint(*key))
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._executor.plan(program, agreement, self._peer_slots)
            self._plans[key] = planned = Planned(program, plan)
        return planned

    def fail(self, call: Call) -> None:
        assert self.fault is not None
        if call.member.left and self.fault.ranks == (call.member.world_rank,) and self.fault.only:
            call.end(error=call.member.closed_error(call))  # it did not wait for its own call
        else:
            call.end(error=self.fault.error(call.label, self.ranks))
