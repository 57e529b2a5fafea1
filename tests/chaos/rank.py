"""One rank's elastic loop: it takes steps until the group breaks or a node joins, and reforms."""

import time

import collective
from collective.train import sync_state
from tests.chaos.events import tell, tell_wrong
from tests.chaos.steps import RAMP, SIZES, Epoch, expect

_STEPS_BETWEEN_LOOKS = 2
_PAUSE_SECONDS = 0.003


class Tally:
    """A counter in the store, to which each addition must be applied exactly once."""

    def __init__(self, key):
        self._key, self._count, self._work = key, None, None

    def start(self, store):
        if self._count is None:
            self._work = store.set(self._key, 0)
        else:
            self._work = store.add(self._key, 1)

    async def finish(self, waiter, client):
        """Return False if the store has failed. The count then begins again."""
        work, self._work = self._work, None
        if work is None:
            return True
        wanted = None if self._count is None else self._count + 1
        try:
            expect(await waiter.result(work), wanted)
        except collective.PeerLostError as error:
            tell("store failed", client, error)
            self._count = None
            return False
        self._count = wanted or 0
        return True


class Rank:
    """`name` is unique among the living ranks, and `hasty_steps` may be set at any time."""

    def __init__(self, client, waiter, name):
        self.client, self.waiter, self.name = client, waiter, name
        self.hasty_steps = 0
        self.is_leaving = False
        self._tally = Tally(name)
        self._state, self._step = (RAMP[:1000], 0) if client.epoch == 0 else (None, -1)

    async def run(self):
        try:
            await self._run()
        except Exception as error:
            if not (self.is_leaving and isinstance(error, collective.CollectiveError)):
                tell_wrong(self.client)
                raise

    async def _run(self):
        shared = self.client.empty(max(SIZES))
        while True:
            client, epoch = self.client, Epoch(self.client, self.waiter, shared)
            tell("entered", client)
            try:
                await self._work(epoch)
            except collective.PeerLostError as error:
                tell("failed", client, error, ranks=error.ranks)
                await epoch.go_on_in_team()
            if not await self._reform():
                return
            await epoch.end()
            await self._tally.finish(self.waiter, client)

    async def _work(self, epoch):
        client, waiter, reached = self.client, self.waiter, self._step
        self._state, self._step = await waiter.result(sync_state(client, self._state, reached))
        expect([self._step >= reached, self._state], [True, RAMP[:1000] + self._step])
        await epoch.begin(self._step)
        while True:
            began, waiter.hasty, waiter.given_up = time.monotonic(), self.hasty_steps > 0, 0
            self.hasty_steps -= waiter.hasty
            self._tally.start(client.store)
            await epoch.take_step(self._step)
            self._state, self._step = self._state + 1, self._step + 1
            if await self._tally.finish(waiter, client):
                more = {"cancelled": waiter.given_up} if waiter.hasty else {}
                tell("working", client, began=began, size=client.world_size, **more)
            if self._step % _STEPS_BETWEEN_LOOKS == 0 and await self._has_joiners():
                # A step's last message is never received now, and its send must end first.
                return await waiter.result(client.barrier())
            await waiter.sleep(_PAUSE_SECONDS)

    async def _has_joiners(self):
        try:
            return await self.waiter.result(self.client.joiners())
        except collective.PeerLostError as error:
            tell("store failed", self.client, error)
            return False

    async def _reform(self):
        """Return False if this node was evicted. One that is cut off tries until it hears so."""
        while True:
            try:
                self.client = await self.waiter.result(self.client.reform())
                return True
            except collective.PeerLostError as error:
                if "evicted" in str(error):
                    tell("evicted", self.client, error)
                    return False
                tell("reform failed", self.client, error)
                await self.waiter.sleep(0.1)
