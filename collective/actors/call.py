"""A call: the Work that its maker holds, with what the actors need to know of it."""

import functools
import os
import sys
import time
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from collective.latch import Latch, SleepingLatch
from collective.requests.request import Description, Request
from collective.transport.executor import DONE, RUNNING, Ticket
from collective.work import BREATH_SECONDS, Work

if TYPE_CHECKING:
    from collective.actors.member import Member

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = f"-packages{os.sep}torch{os.sep}"
_DECORATORS = tuple(f"{os.sep}{name}.py" for name in ("typing_extensions", "warnings"))
# An awaited call this small is worth a moment of its caller's loop: that saves three wake-ups.
_HURRY_BYTES = 1 << 20
_HURRY_SECONDS = 200e-6
_HURRY_SECONDS_PER_BYTE = 0.8e-9  # so a millisecond at the most

Site = tuple[CodeType, int]


@functools.lru_cache(maxsize=4096)
def _is_library(filename: str) -> bool:
    return filename.startswith(_PACKAGE) or _TORCH in filename or filename.endswith(_DECORATORS)


def call_site(depth: int) -> Site:
    """Where the user made the call. `depth` frames above the caller are known to be ours."""
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:  # no Python code called it
        frame = sys._getframe(1)
    while _is_library((code := frame.f_code).co_filename) and frame.f_back:
        frame = frame.f_back
    return code, frame.f_lasti


class Call(Work[Any]):
    """It is in its member's `pending` from when it is made until `end`.

    With a `ticket` it was handed straight to the executor, and whoever first sees it DONE ends it.
    Otherwise only the actors do.
    """

    __slots__ = (
        "busy",
        "id",
        "member",
        "method",
        "name",
        "recipe",
        "refused",
        "request",
        "sequence",
        "site",
        "started",
        "ticket",
        "timeout",
    )  # fmt: skip

    def __init__(self, member: "Member", method: str, site: Site) -> None:
        self._done = False
        self._value = self._error = None
        self._listeners = []
        self.member = member
        self.method = method
        self.site = site
        self.started = time.monotonic()
        self.timeout = member.timeout
        self.id = 0
        self.name: str | None = None
        self.sequence: int | None = None  # of a collective: how often its name was used before
        self.request: Request | None = None
        self.recipe: tuple[Any, ...] = ()  # a repeated call's arguments, in place of a request
        self.ticket: Ticket | None = None
        self.busy = False  # a run is using its arrays, and will end it
        self.refused: str | None = None  # it has failed here, but keeps its place in the order

    @property
    def errand(self) -> bool:
        """Whether the orchestrator answers it, rather than the group."""
        return self.sequence is None and self.method not in ("send", "recv")

    @property
    def label(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"{self.method}{name}" + ("" if self.sequence is None else f" #{self.sequence + 1}")

    @property
    def place(self) -> str:
        """`file:line`."""
        code, offset = self.site
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        return f"{os.path.basename(code.co_filename)}:{next(lines, None) or code.co_firstlineno}"

    def __repr__(self) -> str:
        return f"<Work {self.label} on rank {self.member.rank}{', done' if self._done else ''}>"

    def describe(self) -> Description:
        if self.recipe:
            kind, x, terms, out = self.recipe
            self.request, self.recipe = kind(self.member.context, x, *terms, out), ()
        if self.request is None:
            return Description(self.method, site=self.place, error=self.refused)
        return self.request.describe(self.place)

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        if self.member.before_end:
            self.member.before_end(self)
        self.member.pending.pop(self.id, None)
        self.request = self.ticket = None
        self.recipe = ()
        self._complete(value, error)

    def done(self) -> bool:
        ticket = self.ticket
        if ticket is not None and ticket.state() == DONE:
            self.member.complete(self, ticket)
        return self._done

    def wait(self, timeout: float | None = None) -> Any:
        ticket = self.ticket
        if ticket is not None and timeout is None:
            while (state := ticket.wait(BREATH_SECONDS)) == RUNNING:
                pass
            if state == DONE and self.member.complete(self, ticket):
                return self._value
        return super().wait(timeout)

    def _block(self, deadline: float) -> None:
        while (ticket := self.ticket) and ticket.state() == RUNNING:
            left = deadline - time.monotonic()
            if ticket.wait(max(0, min(left, BREATH_SECONDS))) == RUNNING and left <= 0:
                break
        if not self.done():
            super()._block(deadline)

    def _listen(self, listener: Callable[[], object]) -> None:
        super()._listen(listener)
        ticket = self.ticket
        if ticket is not None and ticket.watch() == DONE:
            self.member.complete(self, ticket)

    def _hurry(self) -> bool:
        ticket, sized = self.ticket, self.request or next(iter(self.recipe[1:]), None)
        if ticket is not None and sized is not None and sized.nbytes <= _HURRY_BYTES:
            ticket.wait(_HURRY_SECONDS + sized.nbytes * _HURRY_SECONDS_PER_BYTE)
        return self.done()

    def _latch(self) -> Latch:
        return SleepingLatch() if self.errand else self.member.latch()

    def _defer(self, callback: Callable[[], None]) -> None:
        self.member.runtime.defer(callback)
