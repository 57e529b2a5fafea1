"""A node's runs: each is one program, from the staging of its arrays until all have let go."""

from collections.abc import Sequence
from dataclasses import dataclass

from collective.actors.messages import Divert, Raised, Ran, Reduced, Run, Staged
from collective.actors.runtime import Runtime
from collective.devices.base import Delegate, DeviceError
from collective.requests.request import Request
from collective.transport import executor
from collective.transport.executor import ABORTED, DONE, NO_MEMORY, RUNNING, Executor, Ticket
from collective.values.staging import Staging


@dataclass
class _Progress:
    """A run has a ticket from when its first copies are over."""

    run: Run
    stagings: list[Staging]
    ticket: Ticket | None = None
    delegate: Delegate | None = None


class Runs:
    """Every run is answered with one `Ran`. An error here is first told as `Raised`."""

    def __init__(self, runtime: Runtime, executor: Executor) -> None:
        self._runtime, self._mail, self._executor = runtime, runtime.mail, executor
        self._active: dict[tuple[int, int], _Progress] = {}

    def start(self, run: Run) -> None:
        self._active[run.plans.group.id, run.id] = progress = _Progress(run, [])
        for request in run.requests:
            try:
                progress.stagings.append(request.stage(run.signature, run.descriptions))
            except Exception as error:
                return self._fail(run, error, [request])
        self._copy(progress)

    def staged(self, staged: Staged) -> None:
        run = staged.run
        if staged.error is not None:
            return self._fail(run, staged.error, run.requests)
        self._go_on(self._active[run.plans.group.id, run.id])

    def finished(self, finished: executor.Finished) -> None:
        progress = self._active.get(finished[:2])
        if progress is None:
            self._mail.coordinator.put(finished)
        elif progress.ticket is not None:
            self._finish(progress, finished.state)

    def divert(self, divert: Divert) -> None:
        progress = self._active.get(divert[:2])
        if ticket := divert.receipt or (progress and progress.ticket):
            self._executor.divert(ticket, divert.data)

    def diverted(self, diverted: executor.Diverted) -> None:
        """What was to be copied from the staging arrays is no longer there, nor wanted."""
        if progress := self._active.get(diverted[:2]):
            progress.stagings.clear()
        self._mail.coordinator.put(diverted)

    def reduce(self, reduction: executor.Reducible) -> None:
        delegate = self._active[reduction[:2]].delegate
        assert delegate is not None

        def done(error: BaseException | None) -> None:
            self._mail.node.put(Reduced(reduction, error))

        delegate.reduce(reduction.instruction, reduction.step, done)

    def reduced(self, reduced: Reduced) -> None:
        """A failure must abort the call before the executor counts the reduction as done."""
        if reduced.error is not None:
            run = self._active[reduced.reduction[:2]].run
            on_gpus = [request for request in run.requests if request.context.device.name != "cpu"]
            self._blame(run, reduced.error, on_gpus)
            self._executor.abort(run.plans.group.id)
        self._executor.resume(*reduced.reduction)

    def _copy(self, progress: _Progress) -> None:
        """Make the staging copies that come before the program or, once it has run, after it."""
        run = progress.run
        pairs = [each.after if progress.ticket else each.before for each in progress.stagings]
        if not any(pairs):
            return self._go_on(progress)
        copies = list(zip(run.requests, pairs, strict=True))
        self._runtime.copy(copies, lambda error: self._mail.node.put(Staged(run, error)))

    def _go_on(self, progress: _Progress) -> None:
        run = progress.run
        if progress.ticket is not None:
            return self._end(Ran(run, DONE, *progress.ticket.delay()))
        try:
            progress.ticket = self._submit(progress)
        except Exception as error:
            return self._fail(run, error, run.requests)
        if (state := progress.ticket.watch()) != RUNNING:
            self._finish(progress, state)

    def _submit(self, progress: _Progress) -> Ticket:
        run, scratch = progress.run, None
        buffers = [side for staging in progress.stagings for side in staging[:2]]
        program, plan = run.plans.get(run.requests, run.signature, run.nodes)
        weights, divisor = run.requests[0].factors(run.descriptions)
        if program.delegated:
            devices = [request.context.device for request in run.requests]
            events = [request.event for request in run.requests]
            gpu = next(device for device in devices if device.name != "cpu")
            progress.delegate = gpu.make_delegate(
                program, devices, events, buffers, weights, divisor
            )
            scratch = progress.delegate.scratch
        return plan.submit(run.id, buffers, weights, divisor, scratch, run.latest)

    def _finish(self, progress: _Progress, state: int) -> None:
        if progress.delegate is not None:
            progress.delegate.close()
        if state == DONE:
            self._copy(progress)
        elif state == NO_MEMORY:
            self._fail(progress.run, MemoryError("no memory for a segment"), progress.run.requests)
        else:
            self._end(Ran(progress.run, state))

    def _blame(self, run: Run, error: BaseException, requests: Sequence[Request]) -> None:
        if isinstance(error, DeviceError):
            requests = [r for r in requests if r.context.device.name == error.device] or requests
        ranks = [request.context.rank for request in requests]
        self._mail.coordinator.put(Raised(run.plans.group, ranks, error))

    def _fail(self, run: Run, error: BaseException, requests: Sequence[Request]) -> None:
        self._blame(run, error, requests)
        self._end(Ran(run, ABORTED))

    def _end(self, ran: Ran) -> None:
        del self._active[ran.run.plans.group.id, ran.run.id]
        self._mail.coordinator.put(ran)
