"""The ways to wait for a call. A rank's code is a coroutine, which `Blocking` never suspends.

A *hasty* rank gives up each wait after a moment, and then waits again. That must lose nothing.
"""

import asyncio
import contextlib
import random
import time

import collective

_MOMENTS = 0, 0, 0.0002, 0.001, 0.004
# A rank that has given up this often waits to the end, so that it does not spin through a fault.
_ATTEMPTS = 4


class Waiter:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.hasty = False
        self.given_up = 0
        self.awaited = None

    def moments(self):
        return self.random.choices(_MOMENTS, k=_ATTEMPTS if self.hasty else 0)


class Blocking(Waiter):
    def run(self, coroutine):
        with contextlib.suppress(StopIteration):
            coroutine.send(None)

    async def sleep(self, seconds):
        time.sleep(seconds)

    async def result(self, work):
        self.awaited = work
        for moment in self.moments():
            with contextlib.suppress(TimeoutError):
                return work.wait(moment)
        return work.wait()

    async def receive(self, requests):
        """Return the values of these `recv`s, each given as a function that makes it."""
        self.awaited = requests
        if not self.hasty:
            return [work.wait() for work in [request() for request in requests]]
        return [self._poll(request) for request in requests]

    def _poll(self, request):
        for moment in self.moments():
            with contextlib.suppress(collective.CollectiveTimeoutError):
                return request(timeout=moment + 1e-5).wait()
        return request().wait()


class Awaiting(Waiter):
    sleep = staticmethod(asyncio.sleep)

    async def result(self, work):
        self.awaited = work
        for moment in self.moments():
            if finished := await self._cancel_after(moment, {0: work}):
                return finished[0]
        return await work

    async def receive(self, requests):
        """All are cancelled together and made again, and each must still get its own message."""
        values, self.awaited = {}, requests

        def missing():
            return {n: request() for n, request in enumerate(requests) if n not in values}

        for moment in self.moments():
            values |= await self._cancel_after(moment, missing())
        values |= {n: await work for n, work in missing().items()}
        return [values[n] for n in range(len(requests))]

    async def _cancel_after(self, moment, works):
        """Return the results of the works whose awaits had ended by then."""
        tasks = {key: asyncio.create_task(_await(work)) for key, work in works.items()}
        if not tasks:
            return {}
        try:
            await asyncio.wait(tasks.values(), timeout=moment)
        finally:
            self.given_up += sum([task.cancel() for task in tasks.values()])
            await asyncio.gather(*tasks.values(), return_exceptions=True)
        return {key: task.result() for key, task in tasks.items() if not task.cancelled()}


async def _await(work):
    return await work
