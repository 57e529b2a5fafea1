"""The fast path with the C core, which makes a call that is like an earlier one all by itself."""

from collections.abc import Iterable

import numpy as np

from collective import _core
from collective.caches import Cache, footprint
from collective.calls import call as calls
from collective.calls import sites
from collective.calls.call import Collective
from collective.calls.fast_path import FastPath
from collective.calls.plans import PlanCache, plan_bytes
from collective.calls.queue import CallQueue
from collective.calls.receive import Receive
from collective.calls.recipes import Recipe, recipe_of, widened
from collective.calls.relay import MatcherChannel
from collective.devices.cpu import CPU
from collective.devices.tensors import new_tensor
from collective.formats import native_format, numpy_dtype
from collective.ops.all_gather import AllGather
from collective.ops.all_reduce import AllReduce
from collective.ops.all_to_all import AllToAll, Uneven
from collective.ops.broadcast import Broadcast
from collective.ops.gather import Gather
from collective.program import Program
from collective.requests.gathering import Gathering
from collective.requests.point_to_point import Recv, Send
from collective.requests.request import Request, Signature
from collective.signals import reraise_from_handler
from collective.stats import Stats
from collective.transport.executor import Plan
from collective.transport.frames import MAX_EARLY_BYTES
from collective.values import inline, tree
from collective.values.staging import Staging
from collective.work import SIGNAL_CHECK_SECONDS, Work

# A ragged value up to this size rides in the votes, if all ranks' together fit in one.
_NOTE_BYTES = 128 << 10
_NOTE_HEAD_BYTES = 8


class CompiledFastPath(FastPath):
    """Serves one rank, and teaches the core a recipe for each call that comes this way."""

    def __init__(
        self, queue: CallQueue, meeting: _core.Meeting, matcher: _core.Matcher | None
    ) -> None:
        super().__init__(queue.plans)
        group = queue.group
        self._meeting, self._index = meeting, group.local.index(queue.rank)
        self._recipes = Cache[bytes, Recipe]()
        # Each size class that has been seen is here, with whether it may have a recipe.
        self._classes = Cache[bytes, bool]()
        note_bytes = min(_NOTE_BYTES, MAX_EARLY_BYTES // len(group.ranks) - _NOTE_HEAD_BYTES)
        self.submitter = _core.Submitter(
            queue, self._recipes.entries, meeting, matcher, self._index, note_bytes
        )

    def launch(self, call: Collective) -> bool:
        """A call with notes goes to the coordinator the first time, and teaches its recipe."""
        request = call.request
        # The core takes a call for a ragged one only by `True` itself, and not by what is as good.
        if isinstance(request, Gathering) and call.args[-2] is True and call.args[-1] is None:
            key, _ = self.submitter.keys(call.kind, call.args)
            if key and key not in self._recipes.entries:
                plan = self._plans.for_notes(request.call, request.note_terms())
                self._remember(
                    key, Recipe(plan, request.call, receives=request.receives), Program()
                )
        elif isinstance(request, AllReduce) and request.terms["weight"]:
            key, _ = self.submitter.keys(call.kind, call.args)
            if key and key not in self._recipes.entries:
                self._prepare(call, request, request.signature())
        return super().launch(call)

    def _prepare(
        self, call: Collective, request: Request, signature: Signature
    ) -> tuple[Plan, Staging] | None:
        if (prepared := super()._prepare(call, request, signature)) is None:
            return None
        key, size_class = self.submitter.keys(call.kind, call.args)
        if isinstance(signature, Uneven):
            is_new = size_class not in self._recipes.entries
            if size_class and is_new and (recipe := recipe_of(request, call.args, *prepared)):
                program, plan = self._plans.for_local_ranks(request, signature.pattern())
                self._remember(size_class, recipe._replace(plan=plan), program)
        elif (
            key
            and key not in self._recipes.entries
            and (recipe := recipe_of(request, call.args, *prepared))
        ):
            program, _ = self._plans.for_local_ranks(request, signature)
            self._remember(key, recipe, program)
            if size_class and (wider := self._widen(size_class, recipe, request, signature)):
                self._remember(size_class, wider, program)
        return prepared

    def _widen(
        self, key: bytes, recipe: Recipe, request: Request, signature: Signature
    ) -> Recipe | None:
        """A second shape in one size class shows that more are likely to come."""
        hopeful = self._classes.get(key)
        wider = widened(recipe, request, signature, self._plans) if hopeful else None
        self._classes.put(key, hopeful is None or wider is not None, footprint(key))
        return wider

    def _remember(self, key: bytes, recipe: Recipe, program: Program) -> None:
        """The recipe is charged for its plan, which it keeps even if the plans' cache drops it."""
        self._recipes.put(key, recipe, footprint(key, recipe) + plan_bytes(program))

    def _submit(self, call: Collective, plan: Plan, staging: Staging) -> bool:
        return self._meeting.join(call, plan, self._index, [staging.inputs, staging.outputs])


def equip(engine: _core.Engine, plans: PlanCache, queues: Iterable[CallQueue]) -> None:
    """Give a node's ranks in a group their fast paths. A traced call is always made in Python."""
    group = plans.group
    meeting = engine.meeting(len(group.local), len(group.ranks))
    awaited_on: dict[int, int] = {}
    for queue in queues:
        if len(group.local) == 1 and group.peers and not group.setting.gpus:
            queue.relay = MatcherChannel(engine, plans)
        fast_path = CompiledFastPath(queue, meeting, queue.relay.matcher if queue.relay else None)
        queue.fast_path, queue.meeting = fast_path, meeting
        queue.awaited_on = awaited_on
        queue.submitter = None if queue.timeline else fast_path.submitter


_core.configure(
    {
        "Call": calls.Call,
        "wait": Work.wait,
        "SIGNAL_CHECK_SECONDS": SIGNAL_CHECK_SECONDS,
        "Collective": Collective,
        "Receive": Receive,
        "CallQueue": CallQueue,
        "Stats": Stats,
        "Send": Send,
        "Recv": Recv,
        "LAUNCHED": calls.LAUNCHED,
        "ENDED": calls.ENDED,
        "ndarray": np.ndarray,
        "generic": np.generic,
        "empty": np.empty,
        "native_format": native_format,
        "numpy_dtype": numpy_dtype,
        "see_tensor": CPU.see_tensor,
        "new_tensor": new_tensor,
        "to_torch": lambda array: tree.as_kind(array, tree.TENSOR, CPU),
        "pack": inline.pack,
        "unpack": inline.unpack,
        "reraise_from_handler": reraise_from_handler,
        "call_site": sites.call_site,
        "is_library": sites.is_library,
        # These say which of a call's arguments is its weight, or says that it is ragged.
        "weighted": {AllReduce: 2},
        "ragged": {AllGather: 1, Gather: 2},
        # Of the calls whose nested values have recipes, this one sends tied arrays once.
        "Broadcast": Broadcast,
        # This one has a single recipe for parts of all shapes.
        "AllToAll": AllToAll,
    }
)
