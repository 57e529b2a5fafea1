"""The stage of a collective's way in that hands it to the executor on its caller's thread.

It serves a node whose ranks in a group are all on the CPU, when the call needs nothing but the
executor. No other thread then has to wake. Whatever it declines goes on to the coordinator.
"""

from collective.buffers import INLINE_BYTES
from collective.calls.call import LAUNCHED, Collective
from collective.calls.plans import PlanCache
from collective.devices.cpu import CPU
from collective.requests.request import Request, Signature
from collective.signals import reraise_from_handler
from collective.transport.executor import Plan
from collective.values.staging import Staging


class FastPath:
    """This serves a node's only rank. With the C core, `CompiledFastPath` serves any."""

    def __init__(self, plans: PlanCache) -> None:
        self._plans = plans

    def launch(self, call: Collective) -> bool:
        """Launch a checked call, if it can assume its signature and needs no long staging copy."""
        request = call.request
        if request is None or (signature := request.assume()) is None:
            return False
        prepared = self._prepare(call, request, signature)
        return prepared is not None and self._submit(call, *prepared)

    def _prepare(
        self, call: Collective, request: Request, signature: Signature
    ) -> tuple[Plan, Staging] | None:
        try:
            staging = request.stage(signature)
        except MemoryError as error:
            reraise_from_handler(error)
            # The node will meet it too, and the others will then be told.
            return None
        if staging.after or sum(copy.nbytes for copy, _ in staging.before) > INLINE_BYTES:
            return None
        CPU.copy(staging.before, None)
        return self._plans.for_local_ranks(request, signature)[1], staging

    def _submit(self, call: Collective, plan: Plan, staging: Staging) -> bool:
        """The call is LAUNCHED first, since the coordinator may hear of its end at once."""
        call.state, size = LAUNCHED, float(len(self._plans.group.ranks))
        buffers = [staging.inputs, staging.outputs]
        call.ticket = plan.submit(call.id, buffers, (), size, None, call.rank)
        return True
