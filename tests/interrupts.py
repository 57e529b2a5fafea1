"""Simulated signals, which run a handler at chosen steps of this thread's code."""

import itertools
import sys

import collective


class Preempted(
    collective.CollectiveTimeoutError,
    ValueError,
    TypeError,
    KeyError,
    IndexError,
    OverflowError,
    RecursionError,
    BufferError,
    MemoryError,
):
    """A handler's exception, which nearly any `except` would catch."""


def interrupted(point, handler, job, *, anywhere=False):
    """Run `job`, with `handler` running at its `point`-th step, or for None at every step.

    A step is the start of one of our functions, or the return of a C function into one. With
    `anywhere`, other code counts too. Returns the job's result, and a list of the handler's.
    """
    steps, results = itertools.count(), []

    # As a signal's handler, it is given the frame that it interrupts.
    def profile(frame, event, _):
        counts = anywhere or frame.f_globals.get("__name__", "").startswith("collective.")
        if counts and event in ("call", "c_return") and point in (None, next(steps)):
            results.append(handler())

    sys.setprofile(profile)
    try:
        return job(), results
    finally:
        sys.setprofile(None)


def raising_at(point, job):
    """Return whether `job` reached its `point`-th step. What is raised there must come out."""
    raised = []

    def handler():
        frame = sys._getframe(2)
        # Python itself drops what is raised while a generator is being finalized.
        if not (frame.f_code.co_flags & 0x20 and frame.f_lasti > 6):
            raised.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise error

    error = Preempted("preempted")
    try:
        _, reached = interrupted(point, handler, job)
    except Exception as caught:
        assert caught is error, f"{raised}: {caught!r}"
        return True
    assert not raised, f"it was swallowed at {raised}"
    return bool(reached)
