"""The calls that a rank makes in one epoch, and their right values, which are exact in float32.

A value depends on the epoch, the step and the rank, so that none can pass for another.
"""

from functools import partial

import numpy as np

import collective
from tests.chaos.events import tell

SIZES = [1, 1000, 40_000, 1, 1000, 3, 200_000]
RAMP = np.arange(max(SIZES) + 2000, dtype=np.float32)
RAMP.flags.writeable = False
_STEPS_BETWEEN_SPLITS = 5


def same(got, wanted):
    if isinstance(wanted, dict):
        is_alike = isinstance(got, dict) and list(got) == list(wanted)
        return is_alike and same(list(got.values()), list(wanted.values()))
    if isinstance(wanted, list):
        return isinstance(got, list) and len(got) == len(wanted) and all(map(same, got, wanted))
    if isinstance(wanted, np.ndarray):
        return getattr(got, "dtype", None) == wanted.dtype and np.array_equal(got, wanted)
    return type(got) is type(wanted) and got == wanted


def expect(got, wanted):
    if not same(got, wanted):
        words = f"wrong value: {got!r:.600} for {wanted!r:.600}".split()
        raise AssertionError(" ".join(words))


class Epoch:
    """`shared` is an array from `client.empty()`.

    Attributes:
        team: A sub-group that lasts for the epoch, of the world ranks `members`.
        pending: The calls that nobody has waited for yet, each with its right value.
    """

    def __init__(self, client, waiter, shared):
        self.client, self.waiter, self.shared = client, waiter, shared
        self.team, self.members, self.team_calls = None, [], 0
        self.first_step, self.pending = None, {}

    def value(self, step, rank, count=None):
        count = count or SIZES[step % len(SIZES)]
        return RAMP[(step + 37 * self.client.epoch) % 1000 + 3 * rank :][:count]

    def start(self, work, wanted):
        self.pending[work] = wanted
        return work

    async def check(self, *works):
        for work in works:
            expect(await self.waiter.result(work), self.pending[work])
            del self.pending[work]

    async def begin(self, step):
        """Teams are the ranks of one parity, or else runs of three, in falling order."""
        client, self.first_step = self.client, step

        def color(rank):
            return rank % 2 if client.epoch % 2 else rank // 3

        ranks = reversed(range(client.world_size))
        self.members = [rank for rank in ranks if color(rank) == color(client.rank)]
        self.team = await self.waiter.result(client.split(color(client.rank), -client.rank))
        expect(self.team.rank, self.members.index(client.rank))

    async def take_step(self, step):
        """Calls of several kinds are in flight at once.

        Those of the whole job are waited for first: any rank that has failed ends that wait.
        """
        collectives, sends = self.start_collectives(step), self.start_sends(step)
        in_team = self.start_in_team()
        try:
            await self.check(*collectives)
        finally:
            if collectives[0].done():
                # A peer that still read it would get a wrong result.
                self.shared[: SIZES[step % len(SIZES)]] = np.nan
        await self.receive(step)
        await self.check(*sends)
        await self.check_in(self.members, in_team)
        if step % _STEPS_BETWEEN_SPLITS == 0:
            await self.use_passing_group(step)

    def start_collectives(self, step):
        client, rank, size = self.client, self.client.rank, self.client.world_size
        own, root = self.value(step, rank), step % size
        total = size * self.value(step, 0) + 3 * sum(range(size))
        shared = self.shared[: len(own)]
        shared[:] = own
        calls = [
            (client.all_reduce(shared, out=shared), total),
            (client.all_reduce(own, "max", name="aside"), self.value(step, size - 1)),
        ]
        rows = np.stack([self.value(step, r, size) for r in range(size)])
        match step % 4:
            case 0:
                work = client.broadcast(own if rank == root else None, root=root)
                calls.append((work, self.value(step, root)))
            case 1:
                calls.append((client.all_gather(rows[rank]), rows))
            case 2:
                calls.append((client.all_to_all(rows[rank]), rows[:, rank]))
            case 3:
                calls.append((client.reduce_scatter(own), np.array_split(total, size)[rank]))
        return [self.start(work, wanted) for work, wanted in calls]

    # Messages of one tag follow one another, so a loss, a repeat or a swap gives a wrong value.

    def hop(self, step):
        """The distance changes with each step, so that dials meet the faults."""
        return 1 + step % max(self.client.world_size - 1, 1)

    def messages(self, step, source):
        nested = {"step": step, "rows": [self.value(step, source, 5)], "from": f"rank {source}"}
        return [self.value(step, source), self.value(step + 1, source, 3), nested]

    def start_sends(self, step):
        """The last of these is not asked for until the next step."""
        client, rank = self.client, self.client.rank
        send = partial(client.send, dst=(rank + self.hop(step)) % client.world_size)
        works = [send(message, tag=7) for message in self.messages(step, rank)]
        works.append(send(self.value(step + 2, rank), tag="early"))
        return [self.start(work, None) for work in works]

    async def receive(self, step):
        client = self.client
        source = (client.rank - self.hop(step)) % client.world_size
        wanted = self.messages(step, source)
        requests = [partial(client.recv, source, tag=7)] * len(wanted)
        if step % 2:
            requests[0] = partial(requests[0], out=np.empty_like(wanted[0]))
        if step > self.first_step:
            source = (client.rank - self.hop(step - 1)) % client.world_size
            wanted.append(self.value(step + 1, source))
            requests.append(partial(client.recv, source, tag="early"))
        expect(await self.waiter.receive(requests), wanted)

    # Sub-groups.

    async def check_in(self, members, work):
        """If a sub-group of these world ranks has broken, raise the world's error."""
        try:
            await self.check(work)
        except collective.PeerLostError as error:
            self.tell_failure(members, error)
            await self.waiter.result(self.client.barrier(name="after the fault"))
            raise AssertionError("a sub-group broke, and the world did not") from error

    def tell_failure(self, members, error):
        ranks = sorted(members[rank] for rank in error.ranks)
        tell("sub-group failed", self.client, error, members=members, ranks=ranks)

    def start_in_team(self):
        number, self.team_calls = self.team_calls, self.team_calls + 1
        rows = np.stack([self.value(number, rank, 100) for rank in self.members])
        return self.start(self.team.all_gather(rows[self.team.rank]), rows)

    async def use_passing_group(self, step):
        """The barrier keeps a rank from waiting for one whose `split` has failed."""
        client, rank = self.client, self.client.rank
        group = await self.waiter.result(client.split(rank % 3))
        members = list(range(rank % 3, client.world_size, 3))
        in_group = self.start(group.all_reduce(step + rank), step * len(members) + sum(members))
        await self.check(self.start(client.barrier(), None))
        await self.check_in(members, in_group)
        await self.waiter.result(group.close())

    async def go_on_in_team(self):
        """The world has broken. Its members may have failed a step apart, and catch up first."""
        if self.team is None:
            return
        try:
            furthest = self.team.all_reduce(self.team_calls, "max", name="after the fault")
            calls = await self.waiter.result(furthest) + 1 - self.team_calls
            await self.check(*[self.start_in_team() for _ in range(calls)])
            tell("sub-group went on", self.client)
        except collective.PeerLostError as error:
            self.tell_failure(self.members, error)

    async def end(self):
        """The client has reformed. Each call that was left has failed, or has the right value."""
        for work in list(self.pending):
            try:
                await self.check(work)
            except (collective.PeerLostError, collective.ClosedError):
                del self.pending[work]
