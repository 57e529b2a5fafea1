"""The host's limits, in words that say which one was met and how to raise it."""

import contextlib
import errno
import mmap
import os
import resource

_BALLAST_BYTES = 4 << 20
# Guests may not take the last so many of a process's descriptors, which its collectives may need.
_RESERVED_DESCRIPTORS = 64


class Ballast:
    """Memory that is never touched. A node that has run out drops it, and so can still say why."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def take(self) -> None:
        with contextlib.suppress(OSError):
            self._memory = self._memory or mmap.mmap(-1, _BALLAST_BYTES, mmap.MAP_PRIVATE)

    def drop(self) -> None:
        self._memory = None


def need_descriptors(count: int) -> None:
    """Raise the system's `OSError` unless this process can open so many more files."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def few_descriptors(reserve: float = _RESERVED_DESCRIPTORS) -> str | None:
    """Return a clause that names the limit, if this process has only a `reserve` of files left.

    The reserve is half of the limit at most.
    """
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        # The kernel gives out the lowest number that is free.
        os.close(lowest := os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return limit_met(error)
    if most == resource.RLIM_INFINITY or lowest < most - min(reserve, most // 2):
        return None
    return f"its process is near its limit of {most} open files (raise `ulimit -n`)"


def limit_met(error: BaseException) -> str | None:
    """Return a clause that names the limit behind `error`, or None if no limit is."""
    # Other libraries' subclasses, such as CuPy's, are about other memory than the host's.
    if isinstance(error, MemoryError) and type(error).__module__.startswith(("builtins", "numpy")):
        return _memory_limit()
    if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
        return thread_limit()
    match getattr(error, "errno", None):
        case errno.EMFILE:
            most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            return f"its process is at its limit of {most} open files (raise `ulimit -n`)"
        case errno.ENFILE:
            return "its host is at its limit of open files (raise `sysctl fs.file-max`)"
        case errno.ENOMEM:
            return _memory_limit()
        case errno.EFBIG if size := _size_of(resource.RLIMIT_FSIZE):
            return (
                f"its process may make no file, or shared memory, over {size} (raise `ulimit -f`)"
            )
    return None


def limit_note(error: BaseException, node: int | None) -> str:
    """Return what to add to the text of an error in this process, if a limit is behind it."""
    limit = limit_met(error)
    return f"; {this_node(node)} has met a limit: {limit}" if limit else ""


def this_node(node: int | None) -> str:
    name = "this node" if node is None else f"node {node}"
    return f"{name} (pid {os.getpid()} on {os.uname().nodename})"


def thread_limit() -> str:
    """Return a clause for a thread that would not start. The error does not say which limit."""
    if _size_of(resource.RLIMIT_AS) or _size_of(resource.RLIMIT_DATA) or commits_strictly():
        return f"it can start no thread: {_memory_limit()}, or at its limit of threads"
    return "it can start no thread (raise `ulimit -u`, or its cgroup's `pids.max`)"


def commits_strictly() -> bool:
    """Return whether the host does not overcommit. Shared pages must then be taken before use."""
    try:
        with open("/proc/sys/vm/overcommit_memory", "rb") as setting:
            return setting.read(1) == b"2"
    except OSError:
        return False


def _memory_limit() -> str:
    if size := _size_of(resource.RLIMIT_AS):
        return f"its process is near its limit of {size} of address space (raise `ulimit -v`)"
    if size := _size_of(resource.RLIMIT_DATA):
        return f"its process is near its limit of {size} of data (raise `ulimit -d`)"
    if commits_strictly():
        return "its host is near its commit limit (raise `sysctl vm.overcommit_ratio`)"
    return "its host has too little memory, or its process too many mappings (`vm.max_map_count`)"


def _size_of(limit: int) -> str | None:
    most, _ = resource.getrlimit(limit)
    if most == resource.RLIM_INFINITY:
        return None
    return f"{most >> 20:,} MiB" if most >> 24 else f"{most >> 10:,} KiB"
