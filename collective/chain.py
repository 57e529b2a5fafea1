"""One Work from a sequence of calls, each of which may depend on the results before it."""

import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from collective.client import Client
from collective.latch import Latch
from collective.work import Work

T = TypeVar("T")

# A generator that yields a client's Works. Each `yield` gives the result, or raises the error.
Steps = Generator[Work[Any], Any, T]


def reserved(kind: str, *, first: bool = False) -> str:
    """The name of a chain's first call, or of its later ones."""
    return f"collective/{kind}" + ("" if first else "/then")


class Chain(Work[T]):
    """Runs `steps`, whether or not anybody waits, and ends with what it returns or raises.

    Up to its first `yield` it runs on the caller's thread, so that call is made in program order
    and after the caller's GPU stream. The rest runs on the node's thread for chains, and must not
    block on a Work. It begins once the client's earlier chains of this `kind` have ended, so that
    the later calls, too, are made in the same order on every rank. To `close` and `reform` it is
    one call in flight.
    """

    __slots__ = ("_awaited", "_kind", "_member", "_steps")

    def __init__(self, client: Client, kind: str, steps: Steps[T]) -> None:
        super().__init__()
        self._member = member = client._member
        self._kind, self._steps = kind, steps
        self._awaited: Work[Any] | None = None
        earlier = [chain for chain, its in member.chains.copy().items() if its == kind]
        first = self._advance(partial(next, steps))
        while first is not None and member.left and first.done():  # there may be no thread left
            first = self._advance(partial(self._feed, first))
        if first is not None:
            member.chains[self], self._awaited = kind, first
            (earlier[-1] if earlier else first)._listen(partial(self._follow, first))

    def __repr__(self) -> str:
        return f"<Work {self._kind}{', done' if self._done else ''}>"

    def _follow(self, work: Work[Any]) -> None:
        work._listen(partial(self._member.runtime.resume, partial(self._resume, work)))

    def _resume(self, work: Work[Any]) -> None:
        if work is not self._awaited:
            return None
        self._awaited, self._member.resuming = None, threading.get_ident()
        try:
            following = self._advance(partial(self._feed, work))
        except BaseException as error:  # such as an `on_main` function's SystemExit
            return self._end(None, error)
        finally:
            self._member.resuming = None
        if following is not None:
            self._awaited = following
            self._follow(following)

    def _feed(self, work: Work[Any]) -> Work[Any]:
        try:
            result = work.wait()
        except Exception as error:
            return self._steps.throw(error)
        return self._steps.send(result)

    def _advance(self, step: Callable[[], Work[Any]]) -> Work[Any] | None:
        """What it waits for next, unless it has ended."""
        try:
            return step()
        except StopIteration as end:
            self._end(end.value, None)
        except Exception as error:
            self._end(None, error)
        return None

    def _end(self, value: T | None, error: BaseException | None) -> None:
        self._member.chains.pop(self, None)
        self._complete(value, error)

    def _latch(self) -> Latch:
        return self._member.latch()

    def _defer(self, callback: Callable[[], None]) -> None:
        self._member.runtime.defer(callback)
