"""A node reports each event as a line of JSON, with the machine's monotonic time."""

import json
import logging
import os
import time
import traceback

# A pipe keeps a write whole only up to 4 KiB.
_LONGEST_TEXT = 3000


def tell(event, client=None, text="", **more):
    place = {"rank": client.rank, "epoch": client.epoch} if client else {}
    words = {"text": str(text)[-_LONGEST_TEXT:]} if text else {}
    line = json.dumps({"event": event, "time": time.monotonic(), **place, **more, **words})
    os.write(1, f"{line}\n".encode())


def tell_wrong(client=None):
    """Report the exception that is being handled, which ends the run."""
    tell("wrong", client, traceback.format_exc())


class Log(logging.Handler):
    """An exception that escapes an actor, a task or a callback is logged as an error."""

    def createLock(self):
        self.lock = None

    def handle(self, record):
        tell("wrong" if record.levelno >= logging.ERROR else "log", text=self.format(record))
