"""The programs of the trainers and the guests. Each of a process's roles is a task of its own."""

import asyncio
import itertools
import weakref
from typing import NamedTuple

import numpy as np

import collective
from collective import CollectiveError, UsageError
from tests.simulation.guests import values
from tests.simulation.guests.history import CANCELLED, Call, Got, Publication, Take
from tests.simulation.program import done

PUBLISHER, SUBSCRIBER, PUTTER, GETTER = "publisher", "subscriber", "putter", "getter"


class Step(NamedTuple):
    """All trainers publish the value with this `mark`, if there is one, and then make a call."""

    serial: int
    kind: str
    mark: int | None


class Member:
    """A trainer or a guest. It `is_in` the job from when it has entered until it leaves.

    `version` is the newest that it has got, and `puts` the number of items that it has put.
    """

    def __init__(self, job, roles):
        self.roles, self.name, self.is_in = roles, None, False
        self.version, self.puts, self.was_getter = -1, 0, GETTER in roles
        self._job, self._history, self._random = job, job.history, job.random
        self._is_leaving = False

    @property
    def pid(self):
        return self.process.pid

    @property
    def is_running(self):
        return not (self.process.dead or self.process.paused or self._is_leaving)

    def ask_holders(self):
        """Return the record of a call that the process makes soon."""
        call = self._begin("holders", None)
        self.process.create_task(self._ask_holders(call))
        return call

    async def _ask_holders(self, call):
        await self._end(call, self._topic.holders())

    def _take_roles(self, handles):
        self.is_in, self._topic = True, handles.topic("policy")
        self._queue = handles.queue("rollouts", max_bytes=self._random.choice([1000, 8000]))
        follow = self._random.choice([self._iterate, self._get_versions])
        programs = {PUBLISHER: self._publish, SUBSCRIBER: follow, PUTTER: self._put}
        programs[GETTER] = self._get_items
        self._job.changed()
        return [asyncio.create_task(programs[role]()) for role in self.roles]

    async def _close(self, scope, tasks, timeout=None):
        """Calls are still in flight, and their tasks end when they fail."""
        self._is_leaving, self.is_in = True, False
        self._history.closing[self.pid] = self._job.scheduler.now
        seconds = self._job.peer_timeout if timeout is None else timeout
        await self._call("close", scope.close(timeout=timeout), seconds, self.puts)
        await asyncio.gather(*tasks)

    # Calls are made and recorded.

    def _begin(self, verb, timeout, about=None):
        call = Call(self.pid, verb, self._job.scheduler.now, timeout, about)
        self._history.calls.append(call)
        return call

    async def _end(self, call, awaitable, patience=None):
        """Return the call's value, if it has one. Its await is cancelled after `patience`."""
        value = None
        try:
            async with asyncio.timeout(patience):
                value = await awaitable
        except CollectiveError as error:
            # Its traceback would keep the call alive, and with that a version or an item.
            call.error = error.with_traceback(None)
        except TimeoutError:
            call.error = CANCELLED
        call.ended = self._job.scheduler.now
        call.value = value if call.verb in ("publish", "holders") else None
        outcome = call.error if isinstance(call.error, str) else type(call.error).__name__
        self._history.counts[f"{call.verb}: {outcome if call.error else 'done'}"] += 1
        self._job.scheduler.note(self.process, f"{call} gives {call.error or call.value!r}")
        self._job.changed()
        return value

    async def _call(self, verb, awaitable, timeout=None, about=None, patience=None):
        call = self._begin(verb, timeout, about)
        return call, await self._end(call, awaitable, patience)

    def _sometimes_soon(self):
        """Return None, or a time that ends at about any point of a transfer."""
        if self._random.random() < 0.75:
            return None
        return self._random.choice([0, self._job.jitter(), self._job.beat * self._random.random()])

    async def _goes_on(self):
        await self._job.pace()
        return not self._is_leaving

    # Versions are published.

    async def _publish(self):
        while await self._goes_on():
            if self._job.is_publishing:
                mark = self._job.model.advance()
                await self._publish_part(mark, value := self._job.model.copy(mark), value)

    async def _publish_part(self, mark, value, arrays, parts=1):
        version = mark if self._job.gives_versions else None
        work = self._topic.publish(value, version)
        await self._call("publish", work, None, Publication(mark, version, parts))
        arrays["weights"][:] = -1

    # Versions are followed.

    def _note_update(self, update, after):
        mark = self._job.model.identify(update.value)
        got = Got(self._job.scheduler.now, self.pid, after, update.version, mark)
        self._history.updates.append(got)
        self._job.scheduler.note(self.process, f"has version {update.version}, with mark {mark}")
        self.version = max(self.version, update.version)
        return mark

    def _expect_untouched(self, value, mark, what):
        if self._job.model.identify(value) != mark:
            self._history.touched.append(f"pid {self.pid}: {what}, with mark {mark}, has changed")

    async def _iterate(self):
        timeout = self._sometimes_soon()
        updates, kept = self._topic.updates(timeout=timeout), []
        while await self._goes_on():
            for each in kept:
                self._expect_untouched(*each, "a value from updates()")
            del kept[:-1]
            patience = self._sometimes_soon()
            _, update = await self._call("next", anext(updates), timeout, patience=patience)
            if update is not None:
                kept.append((update.value, self._note_update(update, self.version)))

    async def _get_versions(self):
        out = mark = None
        while await self._goes_on():
            after = self.version if self._random.random() < 0.9 else -1
            timeout, patience = self._sometimes_soon(), self._sometimes_soon()
            work = self._topic.get(after=after, out=out, timeout=timeout)
            about = None if out is None else "with out"
            call, update = await self._call("get", work, timeout, about, patience)
            if call.error is CANCELLED:
                call, update = await self._call("withdrawal", work, 0)
            if update is not None:
                out, mark = update.value, self._note_update(update, after)
            elif out is not None:
                self._expect_untouched(out, mark, "the out of a get that failed")
            if out is not None and (
                isinstance(call.error, UsageError) or self._random.random() < 0.3
            ):
                # No other process may notice what this one does to its own arrays.
                out["weights"][:], out = -2, None

    # Items are put and got.

    async def _put(self):
        serials = itertools.count()
        while await self._goes_on() and self._job.is_putting:
            for serial in itertools.islice(serials, self._random.randint(1, 3)):
                value, timeout = values.item(self.pid, serial), self._sometimes_soon()
                work = self._queue.put(value, timeout=timeout)
                call, _ = await self._call("put", work, timeout, serial)
                self.puts += call.succeeded
                value["data"][:] = 255
            if self._random.random() < 0.15:
                timeout, patience = self._sometimes_soon(), self._sometimes_soon()
                work = self._queue.flush(timeout=timeout)
                await self._call("flush", work, timeout, self.puts, patience)
        while not self._is_leaving:
            call, _ = await self._call("last flush", self._queue.flush(), None, self.puts)
            if call.succeeded or not await self._goes_on():
                return

    async def _get_items(self):
        while await self._goes_on():
            if self._random.random() < 0.1:
                await self._drop_unread()
            # A getter that keeps up in the end is what lets the putters finish.
            for _ in range(self._random.randint(1, 4 if self._job.is_putting else 40)):
                if await self._get_some():
                    continue
                if GETTER not in self.roles:
                    return
                break

    async def _get_some(self):
        """Several gets at once neither time out nor are cancelled, which would reorder them."""
        if self._random.random() < 0.2:
            works = [self._queue.get() for _ in range(3)]
            return all([await self._take(work) for work in works])
        timeout = self._sometimes_soon()
        return await self._take(self._queue.get(timeout=timeout), timeout, self._sometimes_soon())

    async def _take(self, work, timeout=None, patience=None):
        call, value = await self._call("take", work, timeout, patience=patience)
        if call.succeeded:
            self._history.takes.append(Take(call.ended, self.pid, values.identify_item(value)))
            self._job.scheduler.note(self.process, f"has item {self._history.takes[-1].item}")
        return call.succeeded

    async def _drop_unread(self):
        await done(work := self._queue.get())
        if work._claim._error is None:
            self._history.counts["take: dropped unread"] += 1
            alive, work = weakref.ref(work), None
            while alive() and await self._goes_on():
                pass


class Guest(Member):
    def __init__(self, job, roles):
        super().__init__(job, roles)
        self._told, self._grace = asyncio.Event(), None

    def leave(self, timeout=None):
        self._is_leaving, self._grace = True, timeout
        self._told.set()

    async def run(self, options):
        guest = collective.attach(**options, environ=False)
        self.name = guest.name
        call, _ = await self._call("attach", guest)
        if call.succeeded:
            tasks = self._take_roles(guest)
            await self._told.wait()
            await self._close(guest, tasks, self._grace)


class Trainer(Member):
    """A node with one rank. Those of one `run` take the same steps."""

    async def run(self, config, run):
        coordinator, tasks = collective.Coordinator(config), []
        call, _ = await self._call("connect", _outcome(coordinator._system.entered))
        if call.succeeded:
            (client,) = coordinator.clients
            tasks = self._take_roles(client)
            while client is not None and await self._run_epoch(client, run):
                about = (run, client.epoch), client.world_size
                _, client = await self._call("reform", _outcome(client.reform()), None, about)
        await self._close(coordinator, tasks)

    async def _run_epoch(self, client, run):
        """Return whether to reform. Each epoch has a mesh of its own, whose turns begin at 0."""
        job, size, turns = self._job, client.world_size, itertools.count()
        self.name = f"rank {client.rank}"
        for index in itertools.count():
            await job.pace()
            step = job.step((run, client.epoch, index))
            if step.mark and job.is_sharded:
                value = values.Sharded(job.model, step.mark, client.rank, size, next(turns))
                await self._publish_part(step.mark, value, value.local, size)
            elif step.mark and client.rank == 0:
                await self._publish_part(step.mark, value := job.model.copy(step.mark), value)
            if step.kind == "reform":
                return True
            work = client.all_reduce(np.full(2, step.serial))
            call, total = await self._call("all_reduce", _outcome(work), None, (step.serial, size))
            if not call.succeeded:
                return True
            assert total.tolist() == [step.serial * size] * 2
            if step.kind == "finish":
                return False


async def _outcome(work):
    await done(work)
    return work.wait()
