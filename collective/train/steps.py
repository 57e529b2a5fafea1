"""One Work from a sequence of calls, each of which may depend on the results before it."""

import os
from collections.abc import Generator
from functools import partial
from typing import Any, TypeVar

from collective.client import Client
from collective.errors import ClosedError
from collective.work import Work

T = TypeVar("T")

# A generator that yields a client's Works. Each `yield` gives the result, or raises the error.
Steps = Generator[Work[Any], Any, T]


def reserved(kind: str, *, first: bool = False) -> str:
    """The name of a chain's first call, or of its later ones."""
    return f"collective.train/{kind}" + ("" if first else "/then")


class Chain(Work[T]):
    """Runs `steps`, whether or not anybody waits, and ends with what it returns or raises.

    Up to its first `yield` it runs on the caller's thread, so that call is made in program order
    and after the caller's GPU stream. The rest runs on the thread for done callbacks, and must not
    block on a Work. It begins once the client's earlier chains of this `kind` have ended, so that
    the later calls, too, are made in the same order on every rank.
    """

    __slots__ = ("_kind", "_steps")

    def __init__(self, client: Client, kind: str, steps: Steps[T]) -> None:
        super().__init__()
        self._kind, self._steps = kind, steps
        earlier = [chain for chain, key in _running.copy().items() if key == (client, kind)]
        try:
            first = next(steps)
        except StopIteration as end:
            self._settle(end.value)
        except Exception as error:
            self._settle(error=error)
        else:
            _running[self] = client, kind
            (earlier[-1] if earlier else first)._listen(partial(self._follow, first))

    def __repr__(self) -> str:
        return f"<Work {self._kind}{', done' if self._done else ''}>"

    def _follow(self, work: Work[Any]) -> None:
        work._listen(partial(work._defer, partial(self._resume, work)))

    def _resume(self, work: Work[Any]) -> None:
        try:
            try:
                result = work.wait()
            except Exception as error:
                work = self._steps.throw(error)
            else:
                work = self._steps.send(result)
        except StopIteration as end:
            self._end(end.value, None)
        except BaseException as error:
            self._end(None, error)
        else:
            self._follow(work)

    def _end(self, value: T | None, error: BaseException | None) -> None:
        _running.pop(self, None)
        self._settle(value, error)


_running: dict[Chain[Any], tuple[Client, str]] = {}


def _after_fork() -> None:
    for chain in list(_running):
        chain._listeners.clear()
        chain._end(None, ClosedError(f"{chain._kind}: it belongs to the parent process."))


os.register_at_fork(after_in_child=_after_fork)
