"""Work: the handle on a call in flight, for asyncio and for plain threads alike."""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from collective.errors import UsageError, brief
from collective.latch import Latch, SleepingLatch
from collective.signals import reraise_from_handler

T = TypeVar("T")

log = logging.getLogger("collective")

# Blocking waits wake this often, so that Ctrl-C reaches them whichever thread got it.
SIGNAL_CHECK_SECONDS = 0.1
# Ranks that are tasks of one loop get this many of its turns to make their calls.
_TURNS_FOR_TASKS = 4


class Work(Coroutine[Any, Any, T]):
    """A call that has been made, and goes on whether or not anybody waits for it.

        work = client.all_reduce(gradient)
        batch = load_next_batch()
        total = await work

    Await it on any loop, any number of times, or block in `wait()`. Its input and `out` belong to
    the runtime until `done()`. Cancelling an await ends only that await; it withdraws nothing but
    an unmatched `recv`.

    Attributes:
        source: The rank that sent the message of a finished `recv`.
        tag: The tag that it was sent with.
    """

    __slots__ = ("__weakref__", "_done", "_error", "_listeners", "_value")

    source: int | None = None
    tag: int | str | None = None

    def __init__(self) -> None:
        self._done = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._listeners: list[Callable[[], object]] = []

    def done(self) -> bool:
        """Return whether the call has ended, well or not. From then on nothing touches its arrays.

        while not work.done():
            serve_one_request()
        """
        return self._done

    def wait(self, timeout: float | None = None) -> T:
        """Block until the call has ended, and return its result.

            total = client.all_reduce(x).wait()

        Args:
            timeout: The seconds that this wait may take. The call has its own deadline.

        Raises:
            CollectiveError: The call has failed.
            TimeoutError: This wait's time is up. The call goes on, as it does after Ctrl-C.
            UsageError: `timeout` is no number of seconds.
        """
        deadline = math.inf if timeout is None else _deadline(timeout)
        if not self._done:
            self._block(deadline)
        return self._outcome()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(work)` once it is done.

            work.add_done_callback(lambda work: print(work.wait()))

        Args:
            callback: Added on an asyncio loop, it runs on that loop. Otherwise it runs here if the
                work is done already, and else on a thread that runs the callbacks one after
                another. What it raises is logged.
        """
        due = [callback]

        def call() -> None:
            try:
                if due:
                    due.pop()(self)
            except Exception as error:
                reraise_from_handler(error)
                log.exception("a done callback of %r raised", self)

        if loop := asyncio._get_running_loop():
            self._listen(lambda: _call_on(loop, call))
        elif self.done():
            call()
        else:
            self._listen(lambda: self._defer(call))

    def __await__(self) -> Generator[Any, None, T]:
        try:
            if self._waits_for_tasks():
                for _ in range(_TURNS_FOR_TASKS):
                    yield
                    if not self._waits_for_tasks():
                        self._hurry()
                        break
            elif not self._done and self._hurry() and self._owes_turn():
                yield
            while not self._done:
                yield from self._future()
        except asyncio.CancelledError:
            self._cancelled()
            raise
        return self._outcome()

    # `asyncio.create_task` uses these three methods. They keep no state, so tasks can share a Work.

    def send(self, value: None, /) -> Any:
        if self._done or self._hurry():
            raise StopIteration(self._outcome())
        future = self._future()
        future._asyncio_future_blocking = True
        return future

    def throw(self, error: Any, value: Any = None, traceback: Any = None, /) -> NoReturn:
        error = value or (error() if isinstance(error, type) else error)
        if isinstance(error, asyncio.CancelledError):
            self._cancelled()
        raise error

    def close(self) -> None:
        pass

    def _complete(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self._done:
            self._value, self._error, self._done = value, error, True
        if self._listeners:
            self._notify()

    def _listen(self, listener: Callable[[], object]) -> None:
        """`listener` runs on whichever thread sees the work done, and must neither block nor raise.

        If Ctrl-C strikes that thread, it may run again.
        """
        self._listeners.append(listener)
        if self._done:
            self._notify()

    def _unlisten(self, listener: Callable[[], object]) -> bool:
        """Return whether it was listening. Of two threads that ask, only one hears so."""
        try:
            self._listeners.remove(listener)
        except ValueError as error:
            reraise_from_handler(error)
            return False
        return True

    def _notify(self) -> None:
        listeners = self._listeners.copy()
        try:
            for listener in listeners:
                if self._unlisten(listener):
                    listener()
        except BaseException:
            for listener in listeners:
                listener()
            raise

    def _block(self, deadline: float) -> None:
        latch = self._latch()
        self._listen(release := latch.open)
        try:
            while not self._done:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"{self!r} is not done yet; the call goes on")
                latch.wait(min(left, SIGNAL_CHECK_SECONDS))
                if not self._done:
                    self._nudge()
        finally:
            self._unlisten(release)

    def _future(self) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            _call_on(loop, lambda: None if future.done() else future.set_result(None))

        future.add_done_callback(lambda _: self._unlisten(wake))
        self._listen(wake)
        return future

    def _outcome(self) -> T:
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self._value  # type: ignore[no-any-return]

    def _hurry(self) -> bool:
        """Try, for a moment, to finish on this thread, and return whether the work is done."""
        return False

    def _nudge(self) -> None:
        """A wait drags on. It may be a signal handler's, above a frame that would end the work."""

    def _waits_for_tasks(self) -> bool:
        """Return whether it lacks a rank that is likely to be another task of this loop."""
        return False

    def _owes_turn(self) -> bool:
        """Return whether to let the loop run, so that quick calls do not starve its other tasks."""
        return True

    def _latch(self) -> Latch:
        return SleepingLatch()

    def _cancelled(self) -> None:
        """An await of it was cancelled."""

    def _defer(self, callback: Callable[[], None]) -> None:
        callback()


def seconds_of(timeout: Any, least: float = 0.0) -> float:
    """Return a time-out as a float, or raise ValueError."""
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if isinstance(seconds, int) and abs(seconds) > sys.float_info.max:
        raise ValueError("timeout is too large for a float; math.inf stands for no limit")
    if not isinstance(seconds, int | float | np.integer | np.floating) or not seconds >= least:
        raise ValueError(f"timeout must be a number of seconds, not {brief(timeout)}")
    return float(seconds)


def _deadline(timeout: object) -> float:
    """What is left of a caller's own deadline may be less than nothing."""
    try:
        return time.monotonic() + seconds_of(timeout, -math.inf)
    except ValueError as error:
        reraise_from_handler(error)
        raise UsageError(f"wait: {error}. The call goes on.") from None


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """If the loop has closed, nobody is waiting."""
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError as error:
        reraise_from_handler(error)
