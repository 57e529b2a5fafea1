"""`COLLECTIVE_TRACE=DIR`: a timeline of the calls, in the Chrome JSON that Perfetto opens.

A host's nodes append to one file for each epoch, each event in one write and as it happens. The
format allows the array to stay open, so the file is whole whenever and however a process ends.
"""

import heapq
import itertools
import json
import logging
import os
import re
import socket
import time
from collections import defaultdict
from typing import Any

from collective.calls.call import Call
from collective.errors import ConfigError
from collective.protocol.group import Group
from collective.signals import reraise_from_handler

log = logging.getLogger("collective")

_HEADER = b'[{"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "collective"}}\n'


def trace_directory() -> str | None:
    """Return the directory that the variable asks for, made if need be, or raise ConfigError."""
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


class Timeline:
    """One node's end of the file. Any thread may use it. If writing fails, only tracing stops.

    Spans on one row would have to nest, so each call in flight gets a row of its own.
    """

    def __init__(self, directory: str, job: str, world: Group) -> None:
        name = f"{job[:64]}-epoch{world.epoch}-{_short(world)}-{socket.gethostname()}.json"
        self._path = os.path.join(directory, re.sub(r"[^\w.-]", "_", name, flags=re.ASCII))
        self._pid = os.getpid()
        self._rows = itertools.count(1)
        # Each rank has a heap of its free rows, with the time at which each one's last span ended.
        self._free: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
        self._begun = self._failed = False

    def follow(self, call: Call) -> None:
        """Open the call's span now, and close it when the call ends."""
        if os.getpid() != self._pid:
            return
        group = call.queue.group
        # Viewers keep process 0 for the kernel.
        pid = group.ranks[call.rank] + 1
        args = {"call": call.label, "at": call.place}
        if not group.is_world:
            args["group"] = _short(group)
        row, since = self._take_row(pid)
        began = max(call.started, since) * 1e6
        self._write(ph="B", pid=pid, tid=row, ts=began, name=call.method, args=args)
        # A listener may run again after Ctrl-C, and only its first run finds the row here.
        taken = iter([row])

        def end() -> None:
            for row in taken:
                now = time.monotonic()
                self._write(ph="E", pid=pid, tid=row, ts=now * 1e6, args=_details(call))
                heapq.heappush(self._free[pid], (row, now))

        call._listen(end)

    def _take_row(self, pid: int) -> tuple[int, float]:
        if pid not in self._free:
            self._write(ph="M", pid=pid, name="process_name", args={"name": f"rank {pid - 1}"})
        try:
            return heapq.heappop(self._free[pid])
        except IndexError as error:
            reraise_from_handler(error)
            # Viewers take a thread's number to be unique on the host.
            row = pid * 100_000 + next(self._rows)
        self._write(ph="M", pid=pid, tid=row, name="thread_name", args={"name": "calls"})
        return row, 0.0

    def _write(self, **event: Any) -> None:
        """Every node first writes the same header to the same place, so none needs a lock."""
        if self._failed:
            return
        try:
            if not self._begun:
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.write(_HEADER)
                self._begun = True
            with open(self._path, "ab", buffering=0) as file:
                file.write(f",{json.dumps(event)}\n".encode())
        except OSError as error:
            reraise_from_handler(error)
            self._failed = True
            log.warning("tracing has stopped: cannot write %s: %s", self._path, error.strerror)


def _short(group: Group) -> str:
    return f"{group.id >> 1 & 0xFFFFFFFF:08x}"


def _details(call: Call) -> dict[str, Any]:
    ranks = call.queue.group.ranks
    details: dict[str, Any] = {} if call.nbytes is None else {"bytes": call.nbytes}
    if call.waited is not None:
        details |= {"waited_us": round(call.waited[0] * 1e6), "waited_for": ranks[call.waited[1]]}
    if call.source is not None:
        details["source"] = ranks[call.source]
    if call._error is not None:
        details["error"] = f"{type(call._error).__name__}: {call._error}"[:2000]
    return details
