"""What lets a signal handler interrupt the main thread anywhere in this package.

A handler may raise any exception, so an `except` that does not simply raise again, and that the
main thread can reach, begins with `reraise_from_handler`. A handler may also wait for the runtime's
thread, which therefore takes no lock that the main thread can hold.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PACKAGE = os.path.dirname(__file__) + os.sep
# A thread that has not begun after this long is taken to be held up by a signal handler.
_START_SECONDS = 0.5


def reraise_from_handler(error: BaseException) -> None:
    """If a signal handler raised `error`, or the one that we made it of, raise that unchanged."""
    if not _on_main_thread():
        return
    cause: BaseException | None = error
    while cause is not None:
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        # An exception that the program is handling is the context of ours, and is over with.
        if cause is not error and not (frames and _is_ours(frames[0])):
            return
        if any(map(is_handler, frames)):
            context = cause.__context__
            try:
                raise cause
            finally:
                cause.__context__ = context
        cause = cause.__context__


def start_thread(job: Callable[[], object], name: str, *, daemon: bool = True) -> None:
    """Run `job` on a new thread, or raise RuntimeError if the host has none.

    A `Thread` starts under locks that all of its kind share, which a handler may have interrupted
    the main thread in. A bare thread therefore stands by, and takes the job over if need be.
    """
    due, begun = [job], threading.Lock()
    begun.acquire()

    def run() -> None:
        try:
            taken = due.pop()
        except IndexError:
            return
        begun.release()
        taken()

    def start() -> None:
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=run, name=name, daemon=daemon).start()

    def stand_by() -> None:
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(start, ())
            begun.acquire(timeout=_START_SECONDS)
        run()

    _thread.start_new_thread(stand_by, ())


def unless_main(lock: _thread.LockType) -> contextlib.AbstractContextManager[object]:
    """For a lock that only saves repeating some work: the main thread goes without it."""
    return contextlib.nullcontext() if _on_main_thread() else lock


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def is_handler(frame: FrameType) -> bool:
    """Return whether the frame is a signal handler's.

    A handler may have uninstalled itself, or deleted its arguments, but hardly does both.
    """
    if _is_ours(frame):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if type(extra) is tuple else ())]
    if frame.f_back is not None and any(each is frame.f_back for each in arguments):
        return True
    return frame.f_code in _handlers()


def has_handler_since(outer: FrameType | None) -> bool:
    """Return whether the caller runs in a signal handler that began after the frame `outer` did.

    Looking at a frame keeps its variables alive, so those further out are left alone.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    inner = itertools.takewhile(lambda frame: frame is not outer, frames)
    return _on_main_thread() and any(map(is_handler, inner))


def _handlers() -> list[object]:
    """`signal.getsignal` takes a microsecond or two for each, to look for a member of an enum."""
    installed = map(_signal.getsignal, range(1, _signal.NSIG))
    return [_code_of(handler) for handler in installed if callable(handler)]


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


class cached_property(Generic[T]):
    """As `functools.cached_property`, without the lock that it holds before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
