"""A run: one program, from the staging of its arrays to the executor's last word on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from collective.actors.group import Group
from collective.actors.runtime import Runtime
from collective.devices.base import Delegate, DeviceError
from collective.requests.request import Description, Request, Signature
from collective.transport.executor import ABORTED, DONE, NO_MEMORY, RUNNING, Executor, Ticket
from collective.values.staging import Staging

# Copies of up to this size are quicker than the trip to a helper thread.
_INLINE_BYTES = 64 << 10


class Runs:
    """A node's runs. `failed` hears of an error that some local ranks met, and breaks the group."""

    def __init__(
        self,
        runtime: Runtime,
        executor: Executor,
        failed: Callable[[Group, Sequence[int], BaseException], None],
    ) -> None:
        self.runtime, self.executor, self.failed = runtime, executor, failed
        self.running: dict[tuple[int, int], Run] = {}
        self._mismatches: dict[tuple[int, int], Ticket] = {}

    def mismatch(self, group: Group, id: int) -> None:
        """Vote against a call, which makes every node describe it."""
        self._mismatches[group.id, id] = group.mismatch.submit(id, [[], []], (), 1.0, None, 0)

    def finished(self, group: int, id: int, state: int) -> bool:
        """Returns whether the call was one of these."""
        if run := self.running.pop((group, id), None):
            run.finish(state)
        return run is not None or self._mismatches.pop((group, id), None) is not None

    def copy(
        self,
        copies: Sequence[tuple[Request, Sequence[tuple[Any, Any]]]],
        then: Callable[[Exception | None], None],
    ) -> None:
        """Make each request's (target, source) copies on its device, without stalling the loop."""
        jobs = [(request, pairs) for request, pairs in copies if pairs]

        def copy_all() -> None:
            for request, pairs in jobs:
                request.context.device.copy(pairs, request.event)

        nbytes = sum(target.nbytes + 256 for _, pairs in jobs for target, _ in pairs)
        if nbytes > _INLINE_BYTES or any(
            request.context.device.name != "cpu" for request, _ in jobs
        ):
            return self.runtime.offload(copy_all, then)
        copy_all()
        then(None)


class Run:
    """`ended` gets DONE, MISMATCHED or ABORTED, once nothing touches the requests' arrays.

    ABORTED means that the group has been broken.
    """

    def __init__(
        self,
        runs: Runs,
        group: Group,
        id: int,
        requests: Sequence[Request],
        ended: Callable[[int], None],
    ) -> None:
        self._runs, self._group, self._id = runs, group, id
        self._requests, self._ended = requests, ended
        self._stagings: list[Staging] = []
        self._delegate: Delegate | None = None
        self.ticket: Ticket | None = None

    def start(
        self,
        signature: Signature,
        descriptions: Sequence[Description] = (),
        *,
        nodes: tuple[int, ...] | None = None,
        latest: int = 0,
    ) -> None:
        """`nodes` take part, if not all of the group's; `latest` is the last local rank to call."""
        for request in self._requests:
            try:
                self._stagings.append(request.stage(signature, descriptions))
            except Exception as error:
                return self._fail(error, [request])
        submit = partial(self._submit, signature, descriptions, nodes, latest)
        self._runs.copy([(r, s.before) for r, s in self._staged()], submit)

    def reduce(self, instruction: int, step: int) -> None:
        assert self._delegate is not None
        self._delegate.reduce(
            instruction,
            step,
            partial(self._runs.runtime.post, self._reduced, instruction, step),  # type: ignore[arg-type]
        )

    def finish(self, state: int) -> None:
        if self._delegate is not None:
            self._delegate.close()
        if state == NO_MEMORY:
            self._fail(MemoryError("no memory for a segment"), self._requests)
        elif state == DONE:
            self._runs.copy([(r, s.after) for r, s in self._staged()], self._copied_out)
        else:
            self._end(state)

    def _staged(self) -> list[tuple[Request, Staging]]:
        return list(zip(self._requests, self._stagings, strict=True))

    def _submit(
        self,
        signature: Signature,
        descriptions: Sequence[Description],
        nodes: tuple[int, ...] | None,
        latest: int,
        error: Exception | None,
    ) -> None:
        requests = self._requests
        if error is not None:
            return self._fail(error, requests)
        buffers = [side for staging in self._stagings for side in staging[:2]]
        try:
            program, plan = self._group.plan(requests, signature, nodes)
            weights, divisor = requests[0].factors(descriptions)
            scratch = None
            if program.delegated:
                devices, events = [r.context.device for r in requests], [r.event for r in requests]
                gpu = next(device for device in devices if device.name != "cpu")
                self._delegate = gpu.make_delegate(
                    program, devices, events, buffers, weights, divisor
                )
                scratch = self._delegate.scratch
            self.ticket = plan.submit(self._id, buffers, weights, divisor, scratch, latest)
        except Exception as failure:
            return self._fail(failure, requests)
        if (state := self.ticket.watch()) in (RUNNING, DONE) or not self._group.fault:
            self._runs.running[self._group.id, self._id] = self
        if state == DONE:  # the executor tells of every other end, unless it has stopped
            self._runs.finished(self._group.id, self._id, DONE)
        elif state != RUNNING and self._group.fault:
            self.finish(ABORTED)

    def _reduced(self, instruction: int, step: int, error: BaseException | None) -> None:
        if (
            error is not None
        ):  # the abort must reach the executor before the instruction counts as done
            self._blame(error, [r for r in self._requests if r.context.device.name != "cpu"])
        self._runs.executor.resume(self._group.id, self._id, instruction, step)

    def _copied_out(self, error: Exception | None) -> None:
        if error is None:
            self._end(DONE)
        else:
            self._fail(error, self._requests)

    def _blame(self, error: BaseException, requests: Sequence[Request]) -> None:
        if isinstance(error, DeviceError):
            requests = [r for r in requests if r.context.device.name == error.device] or requests
        self._runs.failed(self._group, [request.context.rank for request in requests], error)

    def _fail(self, error: BaseException, requests: Sequence[Request]) -> None:
        self._blame(error, requests)
        self._end(ABORTED)

    def _end(self, state: int) -> None:
        ended = self._ended
        del self._ended  # it refers to this run, and the arrays should not wait for a collection
        ended(state)
