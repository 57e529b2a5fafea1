"""torch's `Work` and `Future` over our calls."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist

from collective.extension import Pool, error_of, reraise_from_handler, when_done
from collective.torch import turns
from collective.torch.errors import WaitTimeoutError, for_torch
from collective.work import Work

Finish = Callable[[], object]


class TorchWork(dist.Work):
    """What an asynchronous torch call returns. Its tensors are in use until it is complete.

        work = torch.distributed.all_reduce(tensor, async_op=True)
        work.wait()

    No thread is woken unless a future is asked for: whoever first finds the call done runs
    `finish`, which writes what the call could not write in place. It is complete only after
    `earlier`, whose errors are not its own. `on_wait` is called when the first wait begins.

    A signal handler that interrupts `finish` and waits for this work runs it again, so it must be
    harmless to repeat.
    """

    _error: Exception | None = None
    _is_complete = False
    _promise: "_Promise | None" = None
    _unkept: "_Promise | None" = None
    _keeper: int | None = None
    _in_flight: dict[int, "TorchWork"] | None = None

    def __init__(
        self,
        call: Work[Any] | None,
        finish: Finish | None,
        results: list[Any],
        threads: Pool,
        earlier: Sequence["TorchWork"] = (),
        on_wait: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self._on_wait = on_wait
        self._call, self._finish, self._earlier = call, finish, earlier
        self._results, self._threads = results, threads
        self._lock = threading.RLock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the call is complete. An interrupted wait leaves it running.

        Args:
            timeout: It limits this wait alone. None or zero means no limit.

        Raises:
            CollectiveError: The call has failed.
            WaitTimeoutError: `timeout` has passed, and the call goes on.
        """
        seconds = timeout.total_seconds() if timeout else 0
        self.complete(time.monotonic() + seconds if seconds > 0 else None)
        if self._error is not None:
            raise self._error.with_traceback(None)
        return True

    def is_completed(self) -> bool:
        if not self._is_complete:
            if self._call is not None and not self._call.done():
                return False
            if not all(work.is_completed() for work in self._earlier):
                return False
            self.complete()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        self.is_completed()
        return self._error

    def result(self) -> list[Any]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def source_rank(self) -> int:
        self.wait()
        if self._call is None or self._call.source is None:
            raise RuntimeError("only the work of a recv has a source rank")
        return self._call.source

    _source_rank = source_rank

    def get_future(self) -> Any:
        """Return a future of the list of results.

        Callbacks may block. They run on a thread that waits for this work, or else on a new one.
        """
        caller = sys._getframe().f_back
        in_backward = turns.in_backward()
        in_hook = in_backward and _in_hook(caller)
        takes_turn = in_hook or turns.in_turn() or (not in_backward and turns.in_join())
        with self._lock:
            first = self._promise is None
            if self._promise is None:
                turn = turns.Turn(self.complete) if takes_turn else None
                self._promise = self._unkept = _Promise(self, self._results, turn)
            promise = self._promise
        if self.is_completed():
            self._keep_promise()
        elif first and self._call is not None:
            when_done(self._call, self._submit)
        elif first:
            self._submit()
        from_python = caller is not None and "get_future" in caller.f_code.co_names
        if in_backward and (in_hook or not from_python) and not _in_checkpoint(caller):
            # DDP ends backward by waiting for its futures in C++, which is deaf to Ctrl-C and turns
            # any error into a RuntimeError. So wait first: the engine's callbacks run in order. A
            # hook may want to deal with the error itself.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self.complete if in_hook else self.wait)
        if from_python and not in_backward:
            return promise
        # C++ would take a Python future's exception for its value, and crash on it. A chained
        # future fails properly, with our text in a RuntimeError.
        return promise.then(lambda done: done.value())

    def enrol(self, in_flight: dict[int, "TorchWork"]) -> None:
        """Stay in `in_flight` until complete. Works that nobody waits for leave as others come."""
        while in_flight and (oldest := _oldest(in_flight)) is not None:
            # One with a future leaves by itself, and its callbacks must not run in this call.
            if oldest._promise is not None or not oldest.is_completed():
                break
        in_flight[id(self)], self._in_flight = self, in_flight

    def complete(self, deadline: float | None = None) -> None:
        """Block until complete, driving the call on this thread. Its error is not raised."""
        if not self._is_complete:
            if on_wait := self._on_wait:
                self._on_wait = None
                on_wait()
            for work in self._earlier:
                work.complete(deadline)
            error = None
            if (call := self._call) is not None:
                try:
                    call.wait(None if deadline is None else max(0, deadline - time.monotonic()))
                except Exception as raised:
                    reraise_from_handler(raised)
                    if not isinstance(raised, TimeoutError) and raised is not error_of(call):
                        raise
                    if not call.done():
                        raise WaitTimeoutError(*raised.args) from None
                    error = error_of(call)
            with self._lock:
                if not self._is_complete:
                    self._conclude(error)
        if self._unkept is not None:
            self._keep_promise()

    def _conclude(self, error: Any) -> None:
        if error is None and (finish := self._finish) is not None:
            try:
                inference = any(tensor.is_inference() for tensor in self._results)
                with torch.inference_mode(inference), torch.no_grad():
                    finish()
                if gpu := _gpu_of(self._results):
                    torch.cuda.current_stream(gpu).synchronize()
            except Exception as raised:
                reraise_from_handler(raised)
                error = raised
        self._error = error and for_torch(error)
        if self._in_flight is not None:
            self._in_flight.pop(id(self), None)
        self._finish, self._earlier, self._is_complete = None, (), True

    def _keep_promise(self) -> None:
        promise, thread = None, threading.get_ident()
        try:
            with self._lock:
                if self._unkept is not None:
                    promise, self._unkept, self._keeper = self._unkept, None, thread
            if promise is not None:
                promise.keep(self._results, self._error)
        except BaseException:
            # After Ctrl-C, nobody else would keep it.
            if promise is not None and not promise.done():
                promise.keep(self._results, self._error)
            raise

    def _submit(self) -> None:
        self._threads.submit(self.complete)


class _Promise(torch.futures.Future[Any]):
    """A future whose `wait` hears Ctrl-C, and raises our error as it is."""

    def __init__(self, work: TorchWork, results: list[Any], turn: turns.Turn | None) -> None:
        gpu = _gpu_of(results)
        super().__init__(devices=[gpu] if gpu else None)
        self._work: TorchWork | None = work
        self._turn = turn

    def wait(self) -> Any:
        if (work := self._work) is not None:
            work.complete()
            if not self.done() and work._keeper == threading.get_ident():
                # This is a signal handler, which has interrupted `keep`.
                return work.result()
        return super().wait()

    def keep(self, results: list[Any], error: Exception | None) -> None:
        with self._turn.running() if self._turn else contextlib.nullcontext():
            if error is None:
                self.set_result(results)
            else:
                self.set_exception(error)
        # A cycle would keep the tensors until the next collection.
        self._work = None


def _within_backward(code: CodeType) -> bool:
    return code.co_name != "_engine_run_backward"


def _in_hook(frame: FrameType | None) -> bool:
    """torch requires a DDP hook to call its argument `bucket`."""
    inner = itertools.takewhile(_within_backward, turns.callers(frame))
    return any("bucket" in code.co_varnames for code in inner)


def _in_checkpoint(frame: FrameType | None) -> bool:
    """Return whether this is a checkpoint's own backward, which ends before DDP's does."""
    outer = itertools.dropwhile(_within_backward, turns.callers(frame))
    return any(code.co_qualname.startswith("BackwardCFunction.") for code in outer)


def _oldest(in_flight: dict[int, TorchWork]) -> TorchWork | None:
    try:
        return next(iter(in_flight.values()), None)
    except RuntimeError as error:
        reraise_from_handler(error)
        # Another thread has changed the dict meanwhile.
        return None


def _gpu_of(tensors: list[Any]) -> Any:
    """Return the GPU whose streams torch must order around these tensors, if any."""
    on_gpu = tensors and getattr(tensors[0], "is_cuda", False) and torch._C._has_cuda
    return tensors[0].device if on_gpu else None
