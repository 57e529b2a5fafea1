"""The stage of a collective's way in that hands it to the executor on its caller's thread.

It serves a node's only rank in a group, on the CPU, when the call needs nothing but the executor.
No other thread then has to wake. Whatever it declines goes on to the coordinator.
"""

import contextlib
from typing import Any

import numpy as np
from numpy import ndarray

from collective.calls.call import LAUNCHED, NEW, Collective
from collective.calls.plans import PlanCache
from collective.transport.executor import Plan
from collective.values.tree import NATIVE

_MAX_REPEATS = 1024
# A larger group's plan takes too long to make on the caller's thread.
_MAX_RANKS_TO_PLAN = 32


# Repeating a collective from one NumPy array to another takes its plan, the result's shape (or None
# where this rank gets none) and dtype, and whether the two arrays may be the same memory.
_Repeat = tuple[Plan, tuple[int, ...] | None, np.dtype[Any], bool]


class FastPath:
    """Each method returns whether it has launched the call.

    The call is LAUNCHED before it is submitted, since the coordinator may hear of its end at once.
    """

    def __init__(self, plans: PlanCache) -> None:
        self._plans = plans
        self._divisor = float(len(plans.group.ranks))
        self._repeats: dict[object, _Repeat] = {}

    def repeat(self, call: Collective) -> bool:
        """Launch a call on NumPy arrays like an earlier one's, whose checks and plan still hold."""
        args = call.args
        try:
            plan, shape, dtype, in_place = self._repeats[_likeness(call.kind, args)]
        except (KeyError, TypeError):
            return False
        x, out = args[0], args[-1]
        target = out if out is not None else np.empty(shape or (), dtype)
        if not in_place and np.may_share_memory(x, target):
            return False
        call.state, call._value = LAUNCHED, None if shape is None else target
        call.ticket = ticket = plan.submit_pair(call.id, x, target, self._divisor, call.rank)
        if ticket is None:
            call.state = NEW
        return ticket is not None

    def launch(self, call: Collective) -> bool:
        """Launch a checked call, if it can assume its signature and needs no staging copies."""
        request, likeness = call.request, _likeness(call.kind, call.args)
        if request is None or (signature := request.assume()) is None:
            return False
        if request.context.size > _MAX_RANKS_TO_PLAN and not self._plans.has(request, signature):
            return False
        try:
            staging = request.stage(signature)
        except MemoryError:
            # The node will meet it too, and the others will then be told.
            return False
        if staging.before or staging.after:
            return False
        _, plan = self._plans.get([request], signature)
        results = request.results
        if likeness and request.value and all(r.tree_spec.kinds == (NATIVE,) for r in results):
            if len(self._repeats) >= _MAX_REPEATS:
                self._repeats.clear()
            result = (results or [request.value])[0].arrays[0]
            shape = result.shape if results else None
            # A term that counts only by its truth may be unhashable.
            with contextlib.suppress(TypeError):
                self._repeats[likeness] = plan, shape, result.dtype, request.shift() == 0
        call.state, buffers = LAUNCHED, [staging.inputs, staging.outputs]
        call.ticket = plan.submit(call.id, buffers, (), self._divisor, None, call.rank)
        return True


def _likeness(kind: type, args: tuple[Any, ...]) -> object:
    """Return what two calls with the arguments `(x, *terms, out)` share if their checks are alike.

    `True` and `1.0` equal the rank 1 but are refused as one, so a term's type counts too. It is
    enough to look at the first and the last, because no call has a number between them.
    """
    if not args or type(x := args[0]) is not ndarray:
        return None
    out = args[-1]
    if out is x or out is None:
        into: object = out is x
    elif type(out) is ndarray:
        into = out.dtype, out.shape
    else:
        return None
    return kind, x.dtype, x.shape, into, args[1:-1], type(args[1]), type(args[-2])
