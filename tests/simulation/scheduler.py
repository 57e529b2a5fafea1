"""The virtual clock, and event loops that take turns on one thread as that clock says."""

import asyncio
import contextlib
import heapq
import itertools
import random
import warnings

# A loop that always has more to do gives way after this many iterations, for a moment.
_ITERATIONS, _GIVE_WAY_SECONDS = 6, 100e-6
# A timer fires up to this much too late.
_TIMER_SLACK = 300e-6
# No job needs this many events, so it ends one that is busy for ever.
_MAX_EVENTS = 2_000_000
# The clock begins here, since the product takes 0 for long ago.
ORIGIN = 1000.0


class Scheduler:
    """Runs events in the order of their times. `running` is the loop whose turn it is."""

    def __init__(self, seed, tracing=False):
        self.random = random.Random(seed)
        self.now = ORIGIN
        self.running = None
        self.serials = itertools.count()
        self.loops = []
        self.trace = [] if tracing else None
        # These are the exceptions that escaped a callback or a task.
        self.crashes = []
        self._events = []
        self._stopped = False

    def at(self, when, event, *arguments):
        heapq.heappush(self._events, (when, next(self.serials), event, arguments))

    def after(self, seconds, event, *arguments):
        self.at(self.now + seconds, event, *arguments)

    def note(self, who, text):
        if self.trace is not None:
            self.trace.append(f"{self.now - ORIGIN:10.6f} {who}: {text}")

    def run(self, seconds):
        """Run until `stop`, or for this many virtual seconds."""
        events, end = self._events, self.now + seconds
        try:
            for _ in range(_MAX_EVENTS):
                if not events or self._stopped or events[0][0] > end:
                    break
                self.now, _, event, arguments = heapq.heappop(events)
                event(*arguments)
        finally:
            asyncio._set_running_loop(None)

    def stop(self):
        self._stopped = True

    def close(self):
        """Unwind every task now. The collector would do so in the middle of some later seed."""
        self.trace, self.crashes = None, []
        with warnings.catch_warnings():
            # A killed process has not begun all that it meant to.
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")
            for loop in self.loops:
                self.running = loop
                loop.unwind()
        self._events.clear()


class _Handle:
    __slots__ = ("arguments", "callback")

    def __init__(self, callback, arguments):
        self.callback, self.arguments = callback, arguments

    def cancel(self):
        self.callback = None


class _Task(asyncio.Task):
    """Its hash is a serial number and not an address, so a set of tasks has a repeatable order."""

    def __init__(self, coroutine, loop):
        self._serial = next(loop.scheduler.serials)
        super().__init__(coroutine, loop=loop)

    def __hash__(self):
        return self._serial


class Loop(asyncio.AbstractEventLoop):
    """One process's loop. Its code takes no virtual time, and runs only while it is not `paused`.

    `files` has the process's open sockets by descriptor. They are polled as by a level-triggered
    `epoll`, after the timers that are due, which is libuv's order.
    """

    def __init__(self, scheduler, name):
        self.scheduler, self.name = scheduler, name
        self.paused = self.dead = False
        self.files, self.tasks = {}, {}
        self._ready, self._readers, self._writers = [], {}, {}
        # These descriptors may be ready, and the others are not.
        self._stirred = {}
        self._turn_due = False
        self._exception_handler = None
        scheduler.loops.append(self)

    def __repr__(self):
        return self.name

    def resume(self):
        self.paused = False
        self._turn_soon()

    def unwind(self):
        """A task that is unwound may start another, and its callbacks may hold a coroutine."""
        self.dead = True
        while self.tasks:
            del self.tasks[task := next(iter(self.tasks))]
            task._log_destroy_pending = False
            with contextlib.suppress(Exception):
                task.get_coro().close()
            for callback, _ in task._callbacks or ():
                task.remove_done_callback(callback)
        self._ready.clear()

    def stir(self, descriptor):
        """The kernel has something new for this socket."""
        self._stirred[descriptor] = None
        if self._turn_due or self.scheduler.running is not None:
            self._turn_soon()
        else:
            self._turn()

    def _turn_soon(self):
        if not self._turn_due:
            self._turn_due, scheduler = True, self.scheduler
            scheduler.after(scheduler.random.random() * _GIVE_WAY_SECONDS, self._turn)

    def _expire(self, handle):
        if handle.callback is not None:
            self._ready.append(handle)
            if not self._turn_due:
                self._turn()

    def _turn(self):
        self._turn_due = not (self.paused or self.dead)
        if not self._turn_due:
            return
        self.scheduler.running = self
        asyncio._set_running_loop(self)
        for _ in range(_ITERATIONS):
            if self._stirred:
                self._poll()
            if not self._ready or self.dead:
                break
            ready, self._ready = self._ready, []
            for handle in ready:
                if (callback := handle.callback) is not None and not self.dead:
                    try:
                        callback(*handle.arguments)
                    except Exception as error:
                        self.call_exception_handler({"exception": error})
        self.scheduler.running, self._turn_due = None, False
        if self._ready or self._stirred:
            self._turn_soon()

    def _poll(self):
        stirred, self._stirred = self._stirred, {}
        for descriptor in stirred:
            if (sock := self.files.get(descriptor)) is None:
                continue
            if descriptor in self._readers and sock.is_readable():
                self._ready.append(self._readers[descriptor])
                self._stirred[descriptor] = None
            if descriptor in self._writers and sock.is_writable():
                self._ready.append(self._writers[descriptor])
                self._stirred[descriptor] = None

    # The rest is the part of asyncio's interface that the product uses.

    def time(self):
        return self.scheduler.now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(handle := _Handle(callback, arguments))
        if not self._turn_due:
            self._turn_soon()
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        handle, scheduler = _Handle(callback, arguments), self.scheduler
        late = scheduler.random.random() * _TIMER_SLACK
        scheduler.at(scheduler.now + max(delay, 0) + late, self._expire, handle)
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(when - self.scheduler.now, callback, *arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        self.tasks[task := _Task(coroutine, self)] = None
        return task

    def add_reader(self, descriptor, callback, *arguments):
        self._watch(self._readers, descriptor, _Handle(callback, arguments))

    def add_writer(self, descriptor, callback, *arguments):
        self._watch(self._writers, descriptor, _Handle(callback, arguments))

    def remove_reader(self, descriptor):
        self._watch(self._readers, descriptor, None)

    def remove_writer(self, descriptor):
        self._watch(self._writers, descriptor, None)

    def _watch(self, watchers, descriptor, handle):
        if earlier := watchers.pop(descriptor, None):
            earlier.cancel()
        if handle is not None:
            watchers[descriptor], self._stirred[descriptor] = handle, None
            self._turn_soon()

    async def sock_recv(self, sock, limit):
        descriptor = sock.fileno()
        while not sock.is_readable():
            readable = self.create_future()
            self.add_reader(descriptor, _wake, readable)
            try:
                await readable
            finally:
                self.remove_reader(descriptor)
        return sock.recv(limit)

    def set_exception_handler(self, handler):
        self._exception_handler = handler

    def call_exception_handler(self, context):
        if self.dead:
            return
        if self._exception_handler is not None:
            self._exception_handler(self, context)
        else:
            self.scheduler.crashes.append(context.get("exception") or RuntimeError(context))
            self.scheduler.stop()

    def get_debug(self):
        return False

    def is_closed(self):
        return self.dead


def _wake(future):
    if not future.done():
        future.set_result(None)
