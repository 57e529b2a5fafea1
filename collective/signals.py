"""What lets a signal handler interrupt the main thread anywhere in this package.

A handler may raise any exception, so an `except` that does not simply raise again, and that the
main thread can reach, begins with `reraise_from_handler`. A handler may also wait for the runtime's
thread, which therefore takes no lock that the main thread can hold.
"""

import functools
import inspect
import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PACKAGE = os.path.dirname(__file__) + os.sep


def reraise_from_handler(error: BaseException) -> None:
    """If a signal handler raised `error`, or the one that we made it of, raise that unchanged."""
    if threading.get_ident() != threading.main_thread().ident:
        return
    cause: BaseException | None = error
    while cause is not None:
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        # An exception that the program is handling is the context of ours, and is over with.
        if cause is not error and not (frames and _is_ours(frames[0])):
            return
        if any(map(_is_handler, frames)):
            context = cause.__context__
            try:
                raise cause
            finally:
                cause.__context__ = context
        cause = cause.__context__


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _is_handler(frame: FrameType) -> bool:
    """A handler may have uninstalled itself, or deleted its arguments, but hardly does both."""
    if _is_ours(frame):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if type(extra) is tuple else ())]
    if frame.f_back is not None and any(each is frame.f_back for each in arguments):
        return True
    code = frame.f_code
    return any(_code_of(signal.getsignal(number)) is code for number in range(1, signal.NSIG))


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
