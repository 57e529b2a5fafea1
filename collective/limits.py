"""The host's limits, in words that say which one was met and how to raise it."""

import errno
import resource


def limit_met(error: BaseException) -> str | None:
    """Return a clause that names the limit behind `error`, or None if no limit is."""
    match getattr(error, "errno", None):
        case errno.EMFILE:
            most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            return f"its process is at its limit of {most} open files (raise `ulimit -n`)"
        case errno.ENFILE:
            return "its host is at its limit of open files (raise `sysctl fs.file-max`)"
    return None
