"""A member: one rank of one group, where its callers' threads meet the actors.

A collective takes its place in the order here. Where this is the node's only rank of the group and
the call needs nothing but the executor, it goes straight there, and no other thread need wake.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray

from collective.actors.call import Call, call_site
from collective.actors.group import ID_MASK, Group, fingerprint
from collective.devices.base import Device
from collective.errors import ClosedError, CollectiveError, UsageError
from collective.latch import Latch, SleepingLatch
from collective.requests.request import RankContext, Request
from collective.stats import Stats
from collective.transport.executor import Plan, Ticket
from collective.values.tree import NATIVE
from collective.work import Work

if TYPE_CHECKING:
    from collective.actors.coordinator import CoordinatorActor

MAX_IN_FLIGHT = 65_536
CLOSED = "closed"
_MAX_SHORTCUTS = 1024
# A larger group's plan takes too long to make on the caller's thread.
_MAX_RANKS_TO_PLAN = 32
# Shorter waits are the noise of scheduling, not a straggler's doing.
_LEAST_WAIT = 200e-6


class Shortcut(NamedTuple):
    """All that it takes to repeat a collective from one NumPy array to another."""

    plan: Plan
    shape: tuple[int, ...] | None  # of the result, if this rank gets one
    dtype: np.dtype[Any]
    in_place: bool  # whether the two may be the same memory


class Member:
    def __init__(
        self, coordinator: "CoordinatorActor", group: Group, rank: int, device: Device
    ) -> None:
        self.coordinator = coordinator
        self.runtime = coordinator.runtime
        self.group = group
        self.rank = rank
        self.world_rank = group.ranks[rank]
        self.context = RankContext(rank, len(group.ranks), device, group.setting.reproducible)
        self.timeout = coordinator.config.timeout
        self.stats = Stats()
        self.before_end: Callable[[Call], None] | None = None  # set while calls are traced
        self._shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self._divisor = float(self.context.size)
        self._other_ids = itertools.count(-1, -1)
        # The lock orders a call's entry into `pending` against changes to the flags below it.
        # A signal's handler may close the client while its own thread holds it.
        self.lock = threading.RLock()
        self.pending: dict[int, Call] = {}
        self.counts: dict[str | None, int] = {None: 0}
        self.direct = device.name == "cpu" and group.node_of.count(group.node) == 1
        self.left: str | None = None  # why it makes no more calls in its group
        self.closed = False  # nor any others
        # Its chains, with their kinds. Their calls are let in until the group is told that it left.
        self.chains: dict[Work[Any], str] = {}
        self.announced = False
        self.resuming: int | None = None  # the thread that is running one's next steps

    def repeatable(
        self,
        kind: type[Request],
        name: object,
        timeout: object,
        x: Any,
        terms: tuple[Any, ...],
        out: Any,
    ) -> Call:
        """The collective `kind(x, *terms, out)`. On NumPy arrays like earlier ones, whose checks
        and plan still hold, it costs a few microseconds."""
        plain = name is None and timeout is None and type(x) is ndarray and self.direct
        if plain and (out is None or out is x or type(out) is ndarray):
            out_key = out is x or (out is not None and (out.dtype, out.shape))
            key = (
                kind,
                terms,
                terms and (type(terms[0]), type(terms[-1])),
                x.dtype,
                x.shape,
                out_key,
            )
            try:
                plan, shape, dtype, in_place = self._shortcuts[key]
            except (KeyError, TypeError):
                call = self.collective(kind, None, None, x, *terms, out)
                self._remember(key, call)
                return call
            target = out if out is not None else np.empty(shape or (), dtype)
            call = Call(self, kind.call, call_site(2))
            with self.lock:
                if (
                    self.direct
                    and len(self.pending) < MAX_IN_FLIGHT
                    and (in_place or not np.may_share_memory(x, target))
                ):
                    call.sequence = sequence = self.counts[None]
                    call.id = id = 2 * sequence
                    try:
                        ticket = plan.submit_pair(id, x, target, self._divisor, self.rank)
                    except BaseException as error:
                        self.give_up(error)
                        raise
                    if ticket is not None:
                        call.ticket, call._value = ticket, None if shape is None else target
                        call.recipe = kind, x, terms, out
                        self.counts[None] = sequence + 1
                        self.pending[id] = call
                        return call
        return self.collective(kind, name, timeout, x, *terms, out)

    def collective(self, kind: type[Request], name: object, timeout: object, *args: Any) -> Call:
        call = Call(self, kind.call, call_site(2))
        if self._refuse(call):
            return call
        try:
            if name is not None and not (isinstance(name, str) and len(name) <= 1024):
                raise ValueError(
                    f"name must be a string of up to 1,024 characters, not {name!r:.60}"
                )
            call.name = name
            self._prepare(call, timeout, kind, args)
        except Exception as error:  # whatever it is, the call must keep its place
            call.refused = _complaint(error)
        submit = self._straight(call.request) if call.request and self.direct else None
        base = 0 if call.name is None else fingerprint(call.name)
        with self.lock:
            if self._refuse(call):
                return call
            call.sequence = self.counts.get(call.name, 0)
            call.id = (base + 2 * call.sequence) & ID_MASK
            try:
                if submit and self.direct:
                    call.ticket = submit(call.id)
                self.counts[call.name] = call.sequence + 1
                self.pending[call.id] = call
                if call.refused is not None:
                    call._complete(error=self.usage_error(call, call.refused))
                if call.ticket is None:
                    self.runtime.post(self.coordinator.register, call)
            except BaseException as error:
                self.give_up(error)
                raise
        return call

    def point_to_point(
        self,
        call: Call,
        handler: Callable[[Any], None],
        timeout: object,
        kind: type[Request],
        *args: Any,
    ) -> Call:
        """A call that takes no place in the order. `handler` gets it, on the loop."""
        if not self._refuse(call):
            try:
                self._prepare(call, timeout, kind, args)
            except Exception as error:
                call._complete(error=self.usage_error(call, _complaint(error)))
            else:
                self._enter(call, self._refuse, handler)
        return call

    def errand(
        self, method: str, timeout: object, make: Callable[[], Callable[[Call], None]]
    ) -> Call:
        """A call that a broken group does not stop. `make` checks it, and returns its handler."""
        call = Call(self, method, call_site(2))
        if not self._refuse_if_closed(call):
            try:
                self._admit(call, timeout)
                handler = make()
            except (TypeError, ValueError) as error:
                call._complete(error=self.usage_error(call, str(error)))
            else:
                self._enter(call, self._refuse_if_closed, handler)
        return call

    def complete(self, call: Call, ticket: Ticket) -> bool:
        """End a straight call that is DONE, unless another thread is already doing so."""
        request, recipe = call.request, call.recipe
        try:
            if self.pending.pop(call.id, None) is None:
                return False
            self.count(request.nbytes if request else recipe[1].nbytes)
            if time.monotonic() - call.started > _LEAST_WAIT:
                self.count_wait(*ticket.delay())
            call.end(request.result() if request else call._value)
        except BaseException:  # Ctrl-C: once it is out of `pending`, nobody else would end it
            if request or recipe:
                call.end(request.result() if request else call._value)
            raise
        return True

    def latch(self) -> Latch:
        """Several local ranks would only take turns at the executor's work, and wake each other."""
        return self.coordinator.node.executor.latch() if self.direct else SleepingLatch()

    def count(self, nbytes: int) -> None:
        self.stats.calls += 1
        self.stats.bytes += nbytes

    def count_wait(self, seconds: float, rank: int) -> None:
        if seconds > _LEAST_WAIT and rank != self.rank:
            self.stats.waited_for[rank] = self.stats.waited_for.get(rank, 0) + seconds

    def calls(self) -> list[Call]:
        """The pending calls, oldest first, less the straight ones that turn out to be done."""
        with self.lock:
            calls = list(self.pending.values())
        return [call for call in calls if call.ticket is None or not call.done()]

    def leave(self, why: str, *, close: bool, chains: bool = False) -> None:
        """From now on, refuse the group's calls; if `close` all others, and if `chains` theirs."""
        with self.lock:
            self.direct = False
            self.announced |= chains
            self.left = why if close and not self.closed else self.left or why
            self.closed |= close

    def disown(self) -> None:
        """In a forked child, where the calls in flight are the parent's."""
        self.lock = threading.RLock()
        self.direct, self.closed = False, True
        self.left = "belongs to the process that this one was forked from"
        for call in list(self.pending.values()):
            call._listeners.clear()
            call.end(error=self.closed_error(call))
        while self.chains:
            chain, kind = self.chains.popitem()
            chain._listeners.clear()
            chain._complete(error=ClosedError(f"{kind}: it belongs to the parent process."))

    def give_up(self, error: BaseException) -> None:
        """The order is lost, as when Ctrl-C leaves a call half made and its id taken."""
        self.direct = False
        self.runtime.post(self.coordinator.breaks.blame, self.group, [self.rank], error)

    def _remember(self, key: tuple[Any, ...], call: Call) -> None:
        request = call.request
        if call.ticket is None or request is None or request.value is None:
            return
        signature, results = request.assume(), request.results
        if signature is None or any(result.tree_spec.kinds != (NATIVE,) for result in results):
            return
        if len(self._shortcuts) >= _MAX_SHORTCUTS:
            self._shortcuts.clear()
        result = (results or [request.value])[0].arrays[0]
        plan, shape = self.group.plan([request], signature).plan, result.shape if results else None
        with contextlib.suppress(TypeError):  # a term that counts only by its truth
            self._shortcuts[key] = Shortcut(plan, shape, result.dtype, request.shift() == 0)

    def _admit(self, call: Call, timeout: Any) -> None:
        if timeout is not None:
            call.timeout = seconds_of(timeout)
        if len(self.pending) >= MAX_IN_FLIGHT and self._oldest_still_runs():
            raise ValueError(f"{MAX_IN_FLIGHT:,} calls are in flight, which is the limit")

    def _oldest_still_runs(self) -> bool:
        """A straight call that nobody has waited for may have ended, and so make room."""
        with self.lock:
            oldest = list(itertools.islice(self.pending.values(), 1))
        return not (oldest and oldest[0].ticket and oldest[0].done())

    def _prepare(
        self, call: Call, timeout: object, kind: type[Request], args: tuple[Any, ...]
    ) -> None:
        self._admit(call, timeout)
        request = kind(self.context, *args)
        request.event = self.context.device.record_event()
        call.request = request

    def _straight(self, request: Request) -> Callable[[int], Ticket] | None:
        """How to hand the request to the executor, if that is all that it needs."""
        signature = request.assume()
        if signature is None:
            return None
        if self.context.size > _MAX_RANKS_TO_PLAN and not self.group.has_plan(request, signature):
            return None
        try:
            staging = request.stage(signature)
        except MemoryError:  # the coordinator will meet it too, and tell the others
            return None
        if staging.before or staging.after:
            return None
        plan = self.group.plan([request], signature).plan
        buffers = [staging.inputs, staging.outputs]
        return lambda id: plan.submit(id, buffers, (), self._divisor, None, self.rank)

    def _enter(
        self, call: Call, refuse: Callable[[Call], bool], handler: Callable[[Any], None]
    ) -> None:
        with self.lock:
            if not refuse(call):
                call.id = next(self._other_ids)
                self.pending[call.id] = call
                self.runtime.post(handler, call)

    def _refuse(self, call: Call) -> bool:
        if self.left is not None and not self._goes_on():
            call._complete(error=self.closed_error(call))
        elif (fault := self.group.fault) is not None:
            call._complete(error=fault.error(call.label, self.group.ranks))
        return call._done

    def _goes_on(self) -> bool:
        return self.resuming == threading.get_ident() and not self.announced

    def _refuse_if_closed(self, call: Call) -> bool:
        if self.closed:
            call._complete(error=self.closed_error(call))
        return self.closed

    def closed_error(self, call: Call) -> CollectiveError:
        return ClosedError(
            f"{call.label}: the client of rank {self.rank} {self.left}.", [self.rank]
        )

    def usage_error(self, call: Call, complaint: str) -> CollectiveError:
        return UsageError(f"{call.label} on rank {self.rank}: {complaint}.", [self.rank])


def seconds_of(timeout: Any) -> float:
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if not isinstance(seconds, int | float | np.integer | np.floating) or not seconds >= 0:
        raise ValueError(f"timeout must be a number of seconds, not {timeout!r:.60}")
    return float(seconds)


def _complaint(error: Exception) -> str:
    text = str(error)[:2000].rstrip(".")
    return text if isinstance(error, ValueError) else f"{type(error).__name__}: {text}"
