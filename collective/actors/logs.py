"""Keeps the runtime's thread out of the locks of `logging`.

A signal handler may interrupt the main thread while that writes a record, and then wait for a call.
And a stream that nobody reads blocks whoever writes to it. Neither may hold up the actors.
"""

import logging
import threading
from functools import partial

from collective.actors.serial import Serial
from collective.latch import SleepingLatch

# Waiting this long for a record keeps it ahead of the effects that it explains.
_WAIT_SECONDS = 0.2
# While writing is stuck, records beyond this many are dropped.
_MAX_BACKLOG = 1000

_here = threading.local()


class LogWriter(Serial):
    """A thread that writes another thread's records."""

    def __init__(self) -> None:
        super().__init__("collective-log")
        self._given = self._written = 0
        for name, logger in logging.root.manager.loggerDict.copy().items():
            if name.partition(".")[0] == "collective" and isinstance(logger, logging.Logger):
                _equip(logger)

    def serve_this_thread(self) -> None:
        _here.writer = self

    def stop(self) -> None:
        """The thread that it has served writes its own records from now on."""
        _here.writer = None
        super().stop()

    def write(self, record: logging.LogRecord) -> None:
        if (backlog := self._given - self._written) < _MAX_BACKLOG:
            self._given += 1
            self.submit(partial(self._write, record, written := SleepingLatch()))
            written.wait(0 if backlog else _WAIT_SECONDS)

    def _write(self, record: logging.LogRecord, written: SleepingLatch) -> None:
        try:
            logging.getLogger(record.name).handle(record)
        finally:
            self._written += 1
            written.open()


def _equip(logger: logging.Logger) -> None:
    if _divert not in logger.filters:
        logger.filters.insert(0, _divert)
        # The method takes the module's lock, to fill a cache.
        vars(logger)["isEnabledFor"] = partial(_is_enabled, logger)


def _divert(record: logging.LogRecord) -> bool:
    if (writer := getattr(_here, "writer", None)) is None:
        return True
    writer.write(record)
    return False


def _is_enabled(logger: logging.Logger, level: int) -> bool:
    is_on = not logger.disabled and level > logger.manager.disable
    return is_on and level >= logger.getEffectiveLevel()
