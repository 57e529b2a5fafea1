"""The program of every simulated node: a loop around `reform()`, over seeded steps."""

import asyncio
from dataclasses import dataclass

import numpy as np

import collective
from collective import CollectiveError, CollectiveTimeoutError, MismatchError, PeerLostError
from collective.calls.call import Control
from tests.simulation.history import ALIKE, Part, Who, says_keys_are_gone

FINISHED = "finished"
# These are the steps that are drawn by chance, with their weights. Incidents ask for the others.
STEPS = {
    "all_reduce": 6, "barrier": 3, "broadcast": 2, "ragged": 1, "all_to_all": 1, "named": 1,
    "mismatch": 2, "split": 2, "sub-group": 3, "messages": 2, "store": 2,
}  # fmt: skip


@dataclass
class Step:
    """All ranks take the same steps. `serial` counts them over the whole job.

    They first `think` for so many seconds. `choice` is a random number for the step's own use.
    The `victims` do what the step's kind says, while the others make an all-reduce.
    """

    serial: int
    kind: str
    choice: int
    think: float
    victims: frozenset[Who] = frozenset()
    timeout: float | None = None


class _Reform(Exception):
    """The step ends the epoch, though nothing has failed."""


class _Leave(Exception):
    """The rank's program returns, or with an `error` its whole node's raises."""

    def __init__(self, how, error=None):
        self.how, self.error = how, error


async def run_node(job, process, config):
    """Do what `collective.run` does, with a task in place of each rank's thread."""
    coordinator = collective.Coordinator(config)
    ranks = [Rank(job, process, device, coordinator) for device in range(config.devices)]
    try:
        await done(coordinator._system.entered)
        clients = coordinator.clients
    except CollectiveError as error:
        job.history.ends |= {rank.who: error for rank in ranks}
    else:
        await asyncio.gather(*map(Rank.run, ranks, clients))
    await done(coordinator.close())


async def done(work):
    """A plain `await` would spin on the real clock for a moment."""
    if not work.done():
        work.add_done_callback(lambda _: future.set_result(None))
        await (future := asyncio.get_running_loop().create_future())


class Rank:
    def __init__(self, job, process, device, coordinator):
        self._job, self._history, self._scheduler = job, job.history, job.scheduler
        self.who, self._coordinator = Who(process.pid, device), coordinator

    async def run(self, client):
        try:
            while True:
                await self._run_epoch(client)
                client = await self._reform(client)
        except _Leave as leave:
            self._history.ends[self.who] = leave.how
            self._note(f"leaves: {leave.how}")
            if leave.error is None:
                await done(client.close())
            else:
                self._coordinator._leave(leave.error)
        self._job.changed()

    async def _run_epoch(self, client):
        # A step may leave a sub-group for later ones: its client, and its ranks in the world.
        self._client, self._sub, index, error = client, None, 0, None
        self._world = tuple(range(client.world_size))
        self._history.ranks[client.epoch][client.rank] = self.who
        try:
            while True:
                self._step = step = self._job.step(client.epoch, index)
                await asyncio.sleep(step.think + self._job.jitter())
                is_spared = step.victims and self.who not in step.victims
                await getattr(self, "_all_reduce" if is_spared else _method(step.kind))()
                index += 1
        except (PeerLostError, CollectiveTimeoutError) as caught:
            error = caught
        except collective.ClosedError:
            raise _Leave("closed with its node") from None
        except _Reform:
            pass
        finally:
            self._history.left[client.epoch, self.who] = self._scheduler.now, error

    async def _reform(self, client):
        self._job.reforming()
        work = client.reform()
        await done(self._alone("reform", work, ALIKE))
        if work._error:
            raise _Leave(work._error)
        return work.wait()

    # Calls are made and recorded.

    def _begin(self, label, work, expected, members):
        now, client = self._scheduler.now, self._client
        place, times = (self.who, client.epoch, client.rank, members), (now, now + work.timeout)
        part = Part(*place, label, expected, *times, is_request=isinstance(work, Control))
        self._note(f"calls {label} as rank {client.rank} of epoch {client.epoch}")

        def end():
            part.ended = self._scheduler.now
            part.outcome = work._error or _plain(work._value)
            self._history.counts[f"outcome: {_name(work._error)}"] += 1
            self._note(f"{label} gives {part.outcome!r}")

        work._listen(end)
        return part

    def _call(self, label, work, expected, members=None):
        """Record a call that the `members`, by default all ranks, make together."""
        members, label = members or self._world, f"{label} (step {self._step.serial})"
        part = self._begin(label, work, expected, members)
        self._history.calls[label, members].append(part)
        return work

    def _alone(self, label, work, expected):
        """Record a call that is this rank's alone."""
        label = f"{label} (step {self._step.serial})"
        self._history.alone.append(self._begin(label, work, expected, self._world))
        return work

    async def _wait(self, *works, whole=True):
        """Wait for all, and raise the first error that means that a group is broken."""
        for work in works:
            await done(work)
        for work in works:
            if work._error and not isinstance(work._error, MismatchError | collective.UsageError):
                raise work._error
        if whole and not isinstance(works[0]._error, collective.UsageError):
            self._job.succeeded(self._step)
        return works[0]._value

    def _note(self, text):
        self._scheduler.note(self.who, text)

    def _value(self, rank):
        """No two steps and no two ranks have the same."""
        return 1000 * self._step.serial + rank

    def _pick(self, count, salt=1):
        return self._step.choice // salt % count

    def _sum(self, label, client, members, **options):
        x = np.full(3, self._value(self._client.rank))
        total = [sum(map(self._value, members))] * 3
        work = client.all_reduce(x, timeout=self._step.timeout, **options)
        return self._call(label, work, total, members)

    # The steps follow.

    async def _all_reduce(self):
        await self._wait(self._sum("all_reduce", self._client, self._world))

    async def _barrier(self):
        await self._wait(self._call("barrier", self._client.barrier(), None))

    async def _broadcast(self):
        """The other ranks do not know the shape, so all describe the call."""
        root = self._pick(len(self._world))
        x = np.full(2, self._value(root))
        work = self._client.broadcast(x if self._client.rank == root else None, root=root)
        await self._wait(self._call("broadcast", work, x.tolist()))

    async def _ragged(self):
        rows = [[self._value(rank)] * (1 + rank % 2) for rank in self._world]
        work = self._client.all_gather(np.array(rows[self._client.rank]), ragged=True)
        await self._wait(self._call("ragged all_gather", work, rows))

    async def _all_to_all(self):
        """Among six nodes or more, it needs connections that the epoch did not begin with."""
        rank, world = self._client.rank, self._world
        work = self._client.all_to_all(np.array([[self._value(rank), to] for to in world]))
        await self._wait(self._call("all_to_all", work, [[self._value(r), rank] for r in world]))

    async def _named(self):
        names = ["a", "b"] if self._pick(2, 1 << self._client.rank % 16) else ["b", "a"]
        works = [self._sum(f"all_reduce {n}", self._client, self._world, name=n) for n in names]
        await self._wait(*works)

    async def _mismatch(self):
        await self._wait(self._differ(self._client, self._world))

    def _differ(self, client, members):
        """One rank has another shape, another method, or an invalid argument."""
        how, expected = self._pick(3, 1000), MismatchError
        if len(members) == 1:
            return self._sum("all_reduce", client, members)
        if client.rank != self._pick(len(members)):
            work = client.all_reduce(np.ones(3, int))
        elif how == 0:
            work = client.all_reduce(np.ones(4, int))
        elif how == 1:
            work = client.barrier()
        else:
            work, expected = client.all_reduce(np.ones(3, int), "no op"), collective.UsageError
        return self._call("mismatched call", work, expected, members)

    async def _split(self):
        rank, colors = self._client.rank, [self._pick(2, 1 << r % 16) for r in self._world]
        members = tuple(other for other in self._world if colors[other] == colors[rank])
        work = self._client.split(colors[rank])
        place = members.index(rank), len(members)
        self._sub = await self._wait(self._call("split", work, place)), members
        await self._sub_group()

    async def _sub_group(self):
        if self._sub is None:
            return await self._split()
        is_mismatched = self._pick(4, 1 << 20) == 0
        work = self._differ(*self._sub) if is_mismatched else self._sum("all_reduce", *self._sub)
        await self._wait(work, whole=False)

    async def _messages(self):
        client, size, tag = self._client, len(self._world), self._step.serial
        shift = 1 + self._pick(size)
        source, target = (client.rank - shift) % size, (client.rank + shift) % size
        send = client.send(np.full(2, self._value(client.rank)), target, tag=tag)
        recv = client.recv(source, tag=tag)
        for label, work, value in ("send", send, None), ("recv", recv, [self._value(source)] * 2):
            self._alone(label, work, value)
        await self._wait(send, recv, whole=False)

    async def _store(self):
        """Each request takes effect once, whatever becomes of the connection that it was on."""
        store, key = self._client.store, f"{self._step.serial} {self._client.rank}"
        for total in 1, 2:
            await done(work := self._alone("store.add", store.add(key, 1), total))
            if not says_keys_are_gone(work._error):
                await self._wait(work, whole=False)

    async def _joiners(self):
        if await self._wait(self._call("joiners", self._client.joiners(), ALIKE), whole=False):
            raise _Reform
        await self._barrier()

    async def _next_epoch(self):
        raise _Reform

    async def _be_absent(self):
        """The rank is late by far more than the time-out, and may come too late for the reform."""
        await asyncio.sleep(self._step.timeout + 1 + self._pick(100) / 70)
        await self._all_reduce()

    async def _close(self):
        raise _Leave("closed")

    async def _raise(self):
        raise _Leave("raised", OSError("disk full"))

    async def _finish(self):
        await self._all_reduce()
        raise _Leave(FINISHED)


def _method(kind):
    return "_" + kind.replace("-", "_").replace(" ", "_")


def _name(error):
    return "a value" if error is None else type(error).__name__


def _plain(value):
    if isinstance(value, collective.Client):
        return value.rank, value.world_size
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
