"""The actors' thread and loop, and the threads for what must not run there."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

from collective.actors import process
from collective.actors.serial import Serial

log = logging.getLogger("collective")


class Runtime:
    def __init__(
        self,
        main: Callable[[], Coroutine[Any, Any, None]],
        crashed: Callable[[BaseException], None],
        ended: Callable[[], None],
    ) -> None:
        """The loop lives as long as `main`. `crashed` hears of every exception that escapes."""
        self._crashed = crashed
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.crash(context.get("exception")))
        self._helpers = ThreadPoolExecutor(4, "collective-copy")
        self._callbacks = Serial("collective-callback")
        self._chains = Serial("collective-chain")
        self._tasks: set[asyncio.Task[None]] = set()
        self.thread = threading.Thread(
            target=self._run, args=(main, ended), name="collective", daemon=True
        )

    def post(self, handler: Callable[..., object], *args: Any) -> bool:
        """From any thread: leave a message. Returns False if the runtime has ended."""
        try:
            self.loop.call_soon_threadsafe(handler, *args)
        except RuntimeError:
            return False
        return True

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def offload(self, job: Callable[[], object], then: Callable[[Exception | None], None]) -> None:
        """Run `job` on a helper thread, and afterwards `then`, with its error, on the loop."""

        def attempt() -> None:
            try:
                job()
            except Exception as error:
                self.post(then, error)
            else:
                self.post(then, None)

        try:
            self._helpers.submit(attempt)
        except RuntimeError:  # the pool, or the interpreter, is shutting down
            attempt()

    def defer(self, callback: Callable[[], None]) -> None:
        """From any thread: run a user's callback, where it cannot hold up the actors."""
        self._callbacks.submit(callback)

    def resume(self, steps: Callable[[], None]) -> None:
        """From any thread: run a chain's next steps, where no user's callback can hold them up."""
        self._chains.submit(steps)

    def crash(self, error: BaseException | None) -> None:
        if error is not None:
            log.error("internal error", exc_info=error)
            self._crashed(error)

    def _reap(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self.crash(task.exception())

    def _run(
        self, main: Callable[[], Coroutine[Any, Any, None]], ended: Callable[[], None]
    ) -> None:
        try:
            for serial in self._chains, self._callbacks:
                serial.thread.start()
                process.join_at_exit(serial.thread)
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                runner.run(main())
            self._helpers.shutdown()
        finally:
            ended()
            self._chains.stop()
            self._callbacks.stop()  # not joined: one of them may be waiting for this thread
