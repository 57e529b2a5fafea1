"""What a fork, and the interpreter's exit, mean for the nodes that are still open."""

import atexit
import os
import sys
import weakref
from typing import Protocol

from collective.work import Work


class Open(Protocol):
    def close(
        self, grace: float | None = None, error: BaseException | None = None
    ) -> Work[None]: ...

    def disown(self) -> None: ...


class Finishing(Protocol):
    def join(self) -> None: ...


_open: set[Open] = set()
# A child keeps its parent's nodes for good: collecting a loop would disturb the parent's poller.
_inherited: list[Open] = []
# These threads and pools can be joined once the nodes have closed.
_finishing: weakref.WeakSet[Finishing] = weakref.WeakSet()

join_at_exit = _finishing.add
enrol = _open.add
release = _open.discard


def _after_fork() -> None:
    _finishing.clear()
    _inherited.extend(_open)
    while _open:
        _open.pop().disown()


def _at_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for closing in [node.close(error=uncaught) for node in list(_open)]:
        closing.wait()
    for threads in list(_finishing):
        threads.join()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
