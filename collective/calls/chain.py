"""One Work from a sequence of calls, each of which may depend on the results before it."""

import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from collective.calls.queue import CallQueue
from collective.latch import Latch
from collective.signals import reraise_from_handler
from collective.work import Work

T = TypeVar("T")

# The generator yields a client's Works, and each `yield` gives the result or raises the error.
Steps = Generator[Work[Any], Any, T]


def reserved(kind: str, *, first: bool = False) -> str:
    """Return the name of a chain's first call, or of its later ones."""
    return f"collective/{kind}" + ("" if first else "/then")


class Chain(Work[T]):
    """Runs `steps`, whether or not anybody waits, and ends with what it returns or raises.

    Up to its first `yield` it runs on the caller's thread, so that call is made in program order
    and after the caller's GPU stream. The rest runs on the node's thread for chains, and must not
    block on a Work. It begins once the client's earlier chains of this `kind` have ended, so that
    the later calls, too, are made in the same order on every rank. To `close` and `reform` it is
    one call in flight.
    """

    __slots__ = ("_awaited", "_kind", "_queue", "_steps")

    def __init__(self, queue: CallQueue, kind: str, steps: Steps[T]) -> None:
        super().__init__()
        self._queue = queue
        self._kind, self._steps = kind, steps
        self._awaited: Work[Any] | None = None
        earlier = [chain for chain, its in queue.chains.copy().items() if its == kind]
        first = self._advance(partial(next, steps))
        # After a close there may be no thread left to resume it.
        while first is not None and queue.left and first.done():
            first = self._advance(partial(self._feed, first))
        if first is not None:
            queue.chains[self], self._awaited = kind, first
            (earlier[-1] if earlier else first)._listen(partial(self._follow, first))

    def __repr__(self) -> str:
        return f"<Work {self._kind}{', done' if self._done else ''}>"

    def _follow(self, work: Work[Any]) -> None:
        work._listen(partial(self._queue.outlets.run_chain, partial(self._resume, work)))

    def _resume(self, work: Work[Any]) -> None:
        if work is not self._awaited:
            return None
        self._awaited, self._queue.resuming = None, threading.get_ident()
        try:
            following = self._advance(partial(self._feed, work))
        except BaseException as error:
            # An `on_main` function may raise SystemExit.
            return self._end(None, error)
        finally:
            self._queue.resuming = None
        if following is not None:
            self._awaited = following
            self._follow(following)

    def _feed(self, work: Work[Any]) -> Work[Any]:
        try:
            result = work.wait()
        except Exception as error:
            reraise_from_handler(error)
            return self._steps.throw(error)
        return self._steps.send(result)

    def _advance(self, step: Callable[[], Work[Any]]) -> Work[Any] | None:
        """Return what it waits for next, unless it has ended."""
        try:
            return step()
        except StopIteration as end:
            reraise_from_handler(end)
            self._end(end.value, None)
        except Exception as error:
            reraise_from_handler(error)
            self._end(None, error)
        return None

    def _end(self, value: T | None, error: BaseException | None) -> None:
        self._queue.chains.pop(self, None)
        self._complete(value, error)

    def _nudge(self) -> None:
        """The oldest chain of a kind waits for nothing but its own call."""
        chains = self._queue.chains.copy().items()
        oldest = next((chain for chain, kind in chains if kind == self._kind), None)
        if isinstance(oldest, Chain) and (work := oldest._awaited) is not None:
            work._nudge()
            if work.done():
                self._queue.outlets.run_chain(partial(oldest._resume, work))

    def _latch(self) -> Latch:
        return self._queue.latch()

    def _defer(self, callback: Callable[[], None]) -> None:
        self._queue.outlets.run_callback(callback)
