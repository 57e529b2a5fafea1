"""The hub: the actor behind a node's or a guest's topics and queues, whatever the epoch."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from collective.channels.calls import ChannelCall
from collective.channels.copies import Job
from collective.channels.getter import Getter
from collective.channels.messages import Feed, Pull
from collective.channels.putter import Putter
from collective.channels.replica import Replica
from collective.channels.station import Station, Venue
from collective.cluster.orchestrator.channel_messages import CallBack, Getters
from collective.config import Config
from collective.devices.base import DeviceError
from collective.errors import ClosedError, CollectiveError, CollectiveTimeoutError, ConfigError
from collective.limits import limit_met
from collective.transport.pipe import Pipe
from collective.transport.waiting import Deadline, Tasks, patience

log = logging.getLogger("collective.channels")

T = TypeVar("T")

MAX_CALLS = 65_536
# The putters get this long to hear a closing getter's last account.
_GOODBYE_SECONDS = 0.5
_CLOSING_STEP = 0.01


class Start(NamedTuple):
    call: ChannelCall[Any]
    run: Callable[[Deadline], Awaitable[Any]]


class Withdraw(NamedTuple):
    call: ChannelCall[Any]


ToHub = Start | Withdraw | Putter | Getter


class Threads(Protocol):
    """What the hub needs of the runtime."""

    def mailbox(self, handle: Callable[[Any], None]) -> Callable[[Any], bool]: ...

    def run_helper(self, job: Job) -> None: ...

    def run_callback(self, callback: Callable[[], None]) -> None: ...


class Hub:
    """It attaches to the job when it is first used. A guest's has the guest's `name`.

    Any thread may use the methods up to `disown`. The rest belong to the runtime's loop.
    """

    def __init__(
        self,
        threads: Threads,
        config: Config,
        venue: Venue,
        now: Callable[[], float],
        name: str | None = None,
    ) -> None:
        self.timeout, self.run_callback = config.timeout, threads.run_callback
        self.station = Station(config, Tasks(failed=self.crashed), threads.run_helper, now)
        self._venue, self._name, self._post = venue, name, threads.mailbox(self._handle)
        self._replicas: dict[str, Replica] = {}
        self._putters: dict[str, Putter] = {}
        self._getters: dict[str, Getter] = {}
        # A call is here from its submission to its end, with its task once it has one.
        self._calls: dict[ChannelCall[Any], asyncio.Task[None] | None] = {}
        self._verdicts: dict[ChannelCall[Any], CollectiveError] = {}
        self._attaching: Callable[[], Awaitable[None]] | None = None
        self._failure: CollectiveError | None = None
        self._closed: str | None = None
        self._closing_by: float | None = None

    def putter(self, name: str) -> Putter:
        return self._putters.get(name) or self._putters.setdefault(
            name, Putter(self.station, name, self.post)
        )

    def getter(self, name: str) -> Getter:
        return self._getters.get(name) or self._getters.setdefault(
            name, Getter(self.station, name, self.post)
        )

    def admits(self, call: ChannelCall[Any], timeout: object) -> bool:
        """Return whether the call may go on. If not, it has ended."""
        if self._closed or self._failure or call.seat.is_closed:
            call._complete(error=self._ending(call))
        elif timeout is not None or len(self._calls) >= MAX_CALLS:
            try:
                call.take_timeout(timeout)
                if len(self._calls) >= MAX_CALLS:
                    raise ValueError(f"{MAX_CALLS:,} calls are in flight, which is the limit")
            except (TypeError, ValueError) as error:
                call.refuse(error)
        return not call._done

    def submit(
        self, call: ChannelCall[T], run: Callable[[Deadline], Awaitable[T]]
    ) -> ChannelCall[T]:
        """Have `run` awaited on the runtime's loop, in the order of submitting."""
        start = Start(call, run)
        try:
            self._calls[call] = None
            if call.line is not None:
                call.line[call] = None
            self._post(start)
        except BaseException:
            # Ctrl-C must not leave a call that nobody runs. The hub ignores a second `Start`.
            self._post(start)
            raise
        if self._closed and self._calls.get(call, True) is None:
            # No task will be made for it, and the loop may have ended without seeing it.
            call._complete(error=self._ending(call))
        return call

    def post(self, message: ToHub) -> None:
        self._post(message)

    def confirm(self, call: ChannelCall[None], putter: Putter) -> None:
        """End a `put` that has added its item. It fails if the hub has closed and left that."""
        call._complete(error=self._ending(call) if self._closed and putter.depth else None)

    def withdraw(self, call: ChannelCall[Any]) -> None:
        self._post(Withdraw(call))

    def abandon(self) -> None:
        """The runtime has ended."""
        self._closed = self._closed or "it has closed"
        for call in list(self._calls):
            call._complete(error=self._ending(call))
        self._calls.clear()

    def disown(self) -> None:
        """End everything in a forked child, where the calls in flight are the parent's."""
        self._closed = "it belongs to the process that this one was forked from"
        self._post = lambda _: False
        for call in self._calls:
            call._listeners.clear()
        self.abandon()

    # Calls are run.

    def replica(self, name: str) -> Replica:
        if name not in self._replicas:
            self._replicas[name] = Replica(self.station, name)
        return self._replicas[name]

    async def attach(self) -> None:
        """Return once it has attached. Cancelling ends only this wait."""
        wait = self._begin_attaching()
        await wait()

    def _begin_attaching(self) -> Callable[[], Awaitable[None]]:
        if self._attaching is None:
            self._attaching = self.station.background(self._attach())
        return self._attaching

    def _handle(self, message: ToHub) -> None:
        if not self._closed:
            self._begin_attaching()
        match message:
            case Start(call, run) if self._calls.get(call, True) is None:
                if call.done() or self._closed or self._failure or self._is_moot(call):
                    return self._reap(call)
                task = self._calls[call] = self.station.tasks.spawn(self._run(call, run))
                task.add_done_callback(lambda _: self._reap(call))
            case Withdraw(call):
                self._cancel(call, call.withdrawn_error())
            case Putter() | Getter():
                message.stir.clear()
                if not self._closed:
                    message.review()
        return None

    async def _run(self, call: ChannelCall[T], run: Callable[[Deadline], Awaitable[T]]) -> None:
        try:
            call.end(await run(Deadline(call.timeout, self.station.now)))
        except CollectiveError as error:
            call.end(error=call.error(type(error), error))
        except TimeoutError:
            why = call.why_late() if self.station.is_attached else "no orchestrator had answered"
            text = f"after {call.timeout:g} s, {why}"
            call.end(error=call.error(CollectiveTimeoutError, text))
        except (MemoryError, DeviceError) as error:
            call.end(error=call.error(CollectiveError, limit_met(error) or error))

    def _reap(self, call: ChannelCall[Any]) -> None:
        verdict = self._verdicts.pop(call, None)
        if not call.done():
            call.end(error=verdict or self._ending(call))
        self._calls.pop(call, None)

    def _cancel(self, call: ChannelCall[Any], verdict: CollectiveError) -> None:
        """A call that is copying ends only once nothing touches its arrays."""
        if task := self._calls.get(call):
            self._verdicts.setdefault(call, verdict)
            task.cancel()

    def _is_moot(self, call: ChannelCall[Any]) -> bool:
        return call.waits and call.seat.is_closed

    def _ending(self, call: ChannelCall[Any]) -> CollectiveError:
        if self._failure and not (self._closed or call.seat.is_closed):
            return call.error(type(self._failure), self._failure)
        return call.error(ClosedError, self._closed or "it has closed")

    # The job is joined, and heard from.

    async def _attach(self) -> None:
        try:
            await self.station.attach(self._venue, self._name, self, self._report, self._serve)
        except CollectiveError as error:
            if self._name is None and isinstance(error, ConfigError):
                # A node lives on, and a limit of its host may pass. Its next call tries again.
                self._attaching = None
                for call in list(self._calls):
                    self._cancel(call, call.error(ConfigError, error))
            else:
                self.ended(error)
            raise
        self.forgotten()

    def heard(self, news: Getters | CallBack) -> None:
        if isinstance(news, CallBack):
            self.station.peers.call_back(news)
        elif news.queue in self._putters:
            self._putters[news.queue].hear_of(news.contacts)

    def forgotten(self) -> None:
        for replica in self._replicas.values():
            replica.announce(anew=True)
        for getter in self._getters.copy().values():
            getter.announce()
        for putter in self._putters.copy().values():
            putter.announce()

    def ended(self, error: CollectiveError) -> None:
        self._failure = self._failure or error
        for call in list(self._calls):
            self._cancel(call, self._ending(call))
        for getter in self._getters.copy().values():
            getter.close()

    def crashed(self, error: BaseException) -> None:
        """Nobody may be left waiting."""
        if not (limit := limit_met(error)):
            log.error("internal error", exc_info=error)
        self.ended(CollectiveError(limit or f"an internal error: {error!r}"))

    async def _serve(self, pipe: Pipe, request: Pull | Feed) -> None:
        if isinstance(request, Pull) and request.topic in self._replicas:
            return await self._replicas[request.topic].serve(pipe, request)
        if isinstance(request, Feed) and request.queue in self._getters:
            return await self._getters[request.queue].serve(pipe, request)
        raise ConnectionAbortedError("it asked for a topic or a queue that is not used here")

    def _report(self, question: bytes) -> Mapping[str, Any]:
        putters, getters = self._putters.copy(), self._getters.copy()
        return {
            "topics": {name: replica.report() for name, replica in self._replicas.items()},
            "put": {name: (each.depth, each.nbytes) for name, each in putters.items()},
            "gets": {name: len(each.waiting) for name, each in getters.items()},
        }

    # The hub closes.

    def review_seats(self) -> None:
        """Some seat has closed, so what its calls wait for will never be used."""
        for call in list(self._calls):
            if self._is_moot(call):
                self._cancel(call, self._ending(call))

    def limit_closing(self, seconds: float | None) -> None:
        """Give the other calls, and the items that are not taken yet, at most this much longer.

        The default of `peer_timeout` does not override a deadline that is already running.
        """
        if seconds is None and self._closing_by is None:
            seconds = self.station.config.peer_timeout
        if seconds is not None:
            due = self.station.now() + seconds
            self._closing_by = due if self._closing_by is None else min(due, self._closing_by)

    async def close(self) -> None:
        """Every seat has closed."""
        getters = self._getters.copy().values()
        self.review_seats()
        for getter in getters:
            getter.close()
        try:
            while self._is_busy() and self.station.now() < (self._closing_by or 0.0):
                # A signal handler that closes may have interrupted a `put` before its stir.
                for putter in self._putters.copy().values():
                    self._handle(putter)
                await asyncio.sleep(_CLOSING_STEP)
            self._closed = self._closed or "it has closed"
            with contextlib.suppress(TimeoutError):
                async with patience(_GOODBYE_SECONDS):
                    for getter in getters:
                        await getter.closed()
        finally:
            self._closed = self._closed or "it has closed"
            await self.station.close()
            for replica in self._replicas.values():
                replica.close()
            for name, putter in self._putters.copy().items():
                if putter.depth:
                    log.warning("queue %r: closing dropped its items: %s.", name, putter.why_late())

    def _is_busy(self) -> bool:
        config = self.station.config
        if any(putter.depth for putter in self._putters.copy().values()):
            # Nobody can come to take a lone node's items.
            return not self._failure and (config.address is not None or config.num_nodes > 1)
        # A call with no task is still being made, perhaps below the handler that closes.
        return any(self._calls.copy().values())
