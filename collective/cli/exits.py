"""How a command ends when something is wrong: with one message, and no traceback."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from collective.errors import CollectiveError, ConfigError, printable


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with 2 for bad settings, as for bad arguments, and with 1 for any other failure."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Otherwise the interpreter's last flush would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(128 + signal.SIGPIPE)
    except (CollectiveError, OSError, MemoryError) as error:
        lines = (str(error) or type(error).__name__).split("\n")
        print("collective:", "\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
