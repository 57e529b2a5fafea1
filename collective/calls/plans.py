"""A group's plans, made once for each signature."""

from collections.abc import Sequence

from collective.planning.lowering import lower
from collective.program import Program
from collective.protocol.group import Group, fingerprint
from collective.requests.request import Request, Signature
from collective.transport.executor import Ballot, Executor, Plan

_MAX_PLANS = 512


class PlanCache:
    """Any thread may use it. `slots` gives the executor's slot for each node of the epoch.

    `shares_memory` says whether any of this node's connections does.
    """

    def __init__(
        self, group: Group, executor: Executor, slots: Sequence[int], shares_memory: bool
    ) -> None:
        self.group, self.shares_memory = group, shares_memory
        self.latch = executor.latch
        self._executor, self._slots = executor, slots
        self._plans: dict[tuple[str, Signature], tuple[Program, Plan]] = {}
        # Submitting this plan votes against a call.
        self.veto = executor.plan(Program(), Ballot(group.id, group.nodes, None), slots)

    def for_subgroup(self, group: Group) -> "PlanCache":
        return PlanCache(group, self._executor, self._slots, self.shares_memory)

    def has(self, request: Request, signature: Signature) -> bool:
        return (request.call, signature) in self._plans

    def get(
        self, requests: Sequence[Request], signature: Signature, nodes: tuple[int, ...] = ()
    ) -> tuple[Program, Plan]:
        """Return this node's part of a call among `nodes`, which by default are all.

        Request `i` owns the buffers `2i` and `2i + 1`.
        """
        key, group = (requests[0].call, signature), self.group
        if (planned := self._plans.get(key)) is None:
            ranks = list(enumerate(request.context.rank for request in requests))
            # A rank that sends to itself has two requests: the first gives, and the last gets.
            inputs = {rank: 2 * index for index, rank in reversed(ranks)}
            outputs = {rank: 2 * index + 1 for index, rank in ranks}
            delegated = any(request.context.device.name != "cpu" for request in requests)
            flows = requests[0].flows(signature, group.setting)
            program = lower(flows, group.setting, group.node, inputs, outputs, delegated)
            ballot = Ballot(group.id, nodes or group.nodes, fingerprint(*key))
            planned = program, self._executor.plan(program, ballot, self._slots)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = planned
        return planned
