"""`COLLECTIVE_TRACE=DIR`: a timeline of the calls, in the Chrome JSON that Perfetto opens.

A host's nodes append to one file for each epoch, each event in one write and as it happens. The
format allows the array to stay open, so the file is whole whenever and however a process ends.
"""

import contextlib
import fcntl
import functools
import heapq
import json
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from collective.actors.call import Call
from collective.actors.group import fingerprint
from collective.actors.member import Member
from collective.errors import ConfigError

log = logging.getLogger("collective")


def trace_directory() -> str | None:
    """The directory that the variable asks for, made if need be; or a ConfigError."""
    given = os.environ.get("COLLECTIVE_TRACE", "").strip().strip("\"'")
    if not given:
        return None
    directory = os.path.abspath(os.path.expanduser(given))
    try:
        os.makedirs(directory, exist_ok=True)
        if os.access(directory, os.W_OK | os.X_OK):
            return directory
        reason = "it cannot be written"
    except OSError as error:
        reason = str(error.strerror)
    raise ConfigError(f"COLLECTIVE_TRACE must name a directory; {given!r} will not do: {reason}.")


class _Rows:
    """A rank's rows. Spans on one row would have to nest, so each call in flight gets its own."""

    def __init__(self) -> None:
        self.count = 0
        self.free: list[tuple[int, float]] = []  # a heap of (row, when its last span ended)


class Timeline:
    """One node's end of the file. Any thread may use it. If writing fails, only tracing stops."""

    def __init__(self, directory: str, job: str, epoch: int, key: str) -> None:
        name = f"{job[:64]}-epoch{epoch}-{fingerprint(key) >> 31:08x}-{socket.gethostname()}.json"
        self._path = os.path.join(directory, re.sub(r"[^\w.-]", "_", name, flags=re.ASCII))
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._rows: dict[int, _Rows] = {}
        self._descriptor: int | None = None
        self._closed = self._failed = False

    def follow(self, call: Call, details: Callable[[], dict[str, Any]]) -> None:
        """Open the call's span now, and close it with `details()` when the call ends."""
        if os.getpid() != self._pid:
            return
        member, rank = call.member, call.member.world_rank
        args: dict[str, Any] = {"call": call.label, "at": call.place}
        if member.group is not member.coordinator.world:
            args["group"] = f"{member.group.id >> 31:08x}"
        with self._lock:
            row, since = self._take_row(rank)
            began = max(call.started, since) * 1e6
            self._write(ph="B", pid=rank + 1, tid=row, ts=began, name=call.method, args=args)

        taken = [row]

        def end() -> None:
            with self._lock:
                if taken:
                    now = time.monotonic()
                    self._write(ph="E", pid=rank + 1, tid=row, ts=now * 1e6, args=details())
                    heapq.heappush(self._rows[rank].free, (taken.pop(), now))

        call._listen(end)

    def close(self) -> None:
        """Calls that end later, as `reform` does, are still written."""
        with self._lock:
            self._closed = True
            self._release()

    def _take_row(self, rank: int) -> tuple[int, float]:
        # Viewers keep process 0 for the kernel, and take a thread's number to be the host's.
        if rank not in self._rows:
            self._rows[rank] = _Rows()
            self._write(ph="M", pid=rank + 1, name="process_name", args={"name": f"rank {rank}"})
        rows = self._rows[rank]
        if rows.free:
            return heapq.heappop(rows.free)
        rows.count += 1
        row = (rank + 1) * 100_000 + rows.count
        self._write(ph="M", pid=rank + 1, tid=row, name="thread_name", args={"name": "calls"})
        return row, 0.0

    def _write(self, **event: Any) -> None:
        if self._failed:
            return
        try:
            if self._descriptor is None:
                self._descriptor = _open(self._path)
            os.write(self._descriptor, f",{json.dumps(event)}\n".encode())
        except OSError as error:
            self._failed = True
            log.warning("tracing has stopped: cannot write %s: %s", self._path, error.strerror)
        if self._closed or self._failed:
            self._release()

    def _release(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None


def _open(path: str) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_size == 0:
            first = {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "collective"}}
            os.write(descriptor, f"[{json.dumps(first)}\n".encode())
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _traced(make: Callable[..., Call]) -> Callable[..., Call]:
    @functools.wraps(make)
    def make_and_follow(member: "TracedMember", *args: Any) -> Call:
        call = make(member, *args)
        member.timeline.follow(call, functools.partial(member.details, call))
        return call

    return make_and_follow


class TracedMember(Member):
    """A member whose calls go on a timeline. An ordinary one pays a test in `Call.end`, no more."""

    def __init__(self, timeline: Timeline, *args: Any) -> None:
        super().__init__(*args)
        self.timeline = timeline
        self.before_end = self._keep_counts
        # A thread counts a call and then ends it, with no other call in between.
        self._counted = threading.local()
        self._counts_of: dict[Call, dict[str, Any]] = {}

    collective = _traced(Member.collective)
    point_to_point = _traced(Member.point_to_point)
    errand = _traced(Member.errand)

    def repeatable(
        self, kind: Any, name: object, timeout: object, x: Any, terms: tuple[Any, ...], out: Any
    ) -> Call:
        return self.collective(kind, name, timeout, x, *terms, out)

    def count(self, nbytes: int) -> None:
        super().count(nbytes)
        self._counted.bytes = nbytes

    def count_wait(self, seconds: float, rank: int) -> None:
        super().count_wait(seconds, rank)
        if seconds > 0 and rank != self.rank:
            self._counted.waited_us = round(seconds * 1e6)
            self._counted.waited_for = self.group.ranks[rank]

    def details(self, call: Call) -> dict[str, Any]:
        details = self._counts_of.pop(call, {})
        if call.source is not None:
            details["source"] = self.group.ranks[call.source]
        if call._error is not None:
            details["error"] = f"{type(call._error).__name__}: {call._error}"[:2000]
        return details

    def _keep_counts(self, call: Call) -> None:
        counted = vars(self._counted)
        if not call._done:
            self._counts_of[call] = counted.copy()
        counted.clear()
