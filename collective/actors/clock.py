"""The clock of all deadlines, which stands still while the process is stopped."""

import asyncio
import bisect
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

from collective.protocol.deadlines import TICK_SECONDS

# Readings that are this far apart may have a pause between them.
_GAP_SECONDS = 0.25
# The executor has counted a pause this long after its end.
_NOTICE_SECONDS = 0.1
_MAX_PAUSES = 1024
_MAX_SLEEP_SECONDS = 3600.0


class Clock:
    """Tells the *running time*: that of `monotonic`, less the pauses of the whole process.

    It belongs to the runtime's thread, which reads it at every tick. A long gap between two
    readings is a pause if the executor could not run either, and otherwise another thread has held
    the GIL. Until the executor has had time to say, the gap counts as a pause, so that no deadline
    passes too early.

    Attributes:
        paused: It gives the executor's count of the seconds for which it could not run.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.paused: Callable[[], float] = lambda: 0.0
        self._monotonic = monotonic
        self._read_at, self._counted = monotonic(), 0.0
        # Each pause has its end, the running time throughout it, and the seconds lost by its end.
        self._pauses = [(-math.inf, -math.inf, 0.0)]
        self._is_in_doubt = False

    def attach(self, paused: Callable[[], float]) -> None:
        """Begin to follow an executor, which could not confirm any earlier gap."""
        self.paused, self._read_at = paused, self._monotonic()

    def now(self) -> float:
        """Return the running time, which never goes back."""
        # The count is read first, so that it holds no pause which `now` does not show.
        paused, now, pauses = self.paused(), self._monotonic(), self._pauses
        if self._is_in_doubt and now - pauses[-1][0] >= _NOTICE_SECONDS:
            self._is_in_doubt = False
            if self._counted == paused:
                pauses.pop()
            else:
                # What the executor has counted beyond that gap belongs to the next one.
                self._counted = min(paused, self._counted + pauses[-1][2] - pauses[-2][2])
        if now - self._read_at > _GAP_SECONDS:
            lost = pauses[-1][2]
            pauses.append((now, self._read_at - lost, lost + now - self._read_at))
            del pauses[:-_MAX_PAUSES]
            self._is_in_doubt = True
        elif not self._is_in_doubt:
            self._counted = paused
        self._read_at = now
        return now - pauses[-1][2]

    def at(self, moment: float) -> float:
        """Return the running time at a moment of `monotonic`'s, such as a call's `started`.

        Read `now` first: a pause that no reading has followed is not known yet.
        """
        pauses = self._pauses
        if moment >= pauses[-1][0]:
            return moment - pauses[-1][2]
        after = max(1, bisect.bisect_right(pauses, (moment, math.inf)))
        return min(moment - pauses[after - 1][2], pauses[after][1])

    def since(self, moment: float) -> float:
        """Return for how many seconds the process has run since a moment of `monotonic`'s."""
        return self.now() - self.at(moment)

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, in running time. `seconds` may be infinite."""
        loop, began = asyncio.get_running_loop(), self._monotonic()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (left := seconds - self.since(began)) <= 0:
                limit.reschedule(loop.time())
            else:
                longest = TICK_SECONDS if self._is_in_doubt else _MAX_SLEEP_SECONDS
                timer = loop.call_later(min(left, longest), look)

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(min(seconds, _MAX_SLEEP_SECONDS), look)
            try:
                yield
            finally:
                timer.cancel()
