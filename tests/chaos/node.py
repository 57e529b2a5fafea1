"""One node of the job: it drives its ranks in one of the `STYLES`, and handles the signals."""

import asyncio
import contextlib
import ctypes
import faulthandler
import gc
import itertools
import logging
import os
import signal
import sys
import threading

import collective
from tests.chaos import plants
from tests.chaos.events import Log, tell, tell_wrong
from tests.chaos.rank import Rank
from tests.chaos.steps import RAMP, expect
from tests.chaos.waiting import Awaiting, Blocking

# In the first two, the main thread makes calls, so a signal's handler interrupts them anywhere.
STYLES = "threads", "tasks", "run"
CALL_ALONE, CALL_TOGETHER, HURRY = signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP
TIDY, SHOW_WAITS = signal.SIGWINCH, signal.SIGQUIT
HASTY_STEPS = 3
_NOTICE_SECONDS = 0.2


class Node:
    def __init__(self, name, seed, options):
        self._name, self._seed, self._options = name, seed, options
        self._ranks, self._numbers, self._signals = [], itertools.count(), itertools.count()

    def threads(self):
        with collective.connect(**self._options) as coordinator:
            first, *others = (self._add(client, Blocking) for client in coordinator.clients)
            threads = [
                threading.Thread(target=rank.waiter.run, args=[rank.run()], daemon=True)
                for rank in others
            ]
            for thread in threads:
                thread.start()
            first.waiter.run(first.run())
            for thread in threads:
                thread.join()

    def tasks(self):
        async def drive():
            async with collective.connect(**self._options) as coordinator:
                ranks = [self._add(client, Awaiting) for client in coordinator.clients]
                await asyncio.gather(*(rank.run() for rank in ranks))

        asyncio.run(drive())

    def run(self):
        collective.run(lambda client: self._add(client, Awaiting).run(), **self._options)

    def _add(self, client, waiter):
        number = next(self._numbers)
        rank = Rank(client, waiter(f"{self._seed} {number}"), f"{self._name}, device {number}")
        self._ranks.append(rank)
        return rank

    def handle_signals(self):
        handlers = {
            CALL_ALONE: self._call_alone,
            CALL_TOGETHER: self._call_together,
            HURRY: self._hurry,
            TIDY: _tidy,
            signal.SIGTERM: self._leave,
        }

        def handle(number, _):
            try:
                handlers[number]()
            except (collective.PeerLostError, collective.ClosedError) as error:
                tell("handler failed", text=error)
            except Exception:
                tell_wrong()
            tell("handled")

        def interrupt(*_):
            self._mark_leaving()
            raise KeyboardInterrupt

        for number in handlers:
            signal.signal(number, handle)
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = _interrupt_again
        signal.signal(SHOW_WAITS, self._show_waits)
        faulthandler.register(SHOW_WAITS, all_threads=False, chain=True)

    def _show_waits(self, *_):
        for rank in self._ranks:
            tell("waits", rank.client, repr(rank.waiter.awaited))

    def _call_alone(self):
        number, key = next(self._signals), f"{self._name}, signals"
        client = self._ranks[number % len(self._ranks)].client
        client.store.set(key, number).wait()
        expect(client.store.get(key).wait(), number)
        client.send(RAMP[:50] + number, client.rank, tag="signal").wait()
        expect(client.recv(client.rank, tag="signal").wait(), RAMP[:50] + number)

    def _call_together(self):
        """Every node gets this signal, and each handler makes the calls of all its ranks."""
        clients = [rank.client for rank in self._ranks]
        size = clients[0].world_size
        works = [client.all_reduce(RAMP[:50] + client.rank, name="signal") for client in clients]
        for work in works:
            expect(work.wait(), size * RAMP[:50] + sum(range(size)))

    def _hurry(self):
        for rank in self._ranks:
            rank.hasty_steps = HASTY_STEPS

    def _leave(self):
        """As a preempted job does, it leaves a last word in the store, and closes."""
        self._call_alone()
        self._mark_leaving()
        for work in [rank.client.close(timeout=_NOTICE_SECONDS) for rank in self._ranks]:
            work.wait()

    def _mark_leaving(self):
        for rank in self._ranks:
            rank.is_leaving = True


def _interrupt_again(unraisable):
    """Python drops a Ctrl-C that strikes a weak reference's callback, and a user presses again."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _tidy():
    """Give back the memory that nothing uses, so that what stays resident is what is held."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def main(name, seed, style, plant, options):
    logging.getLogger().addHandler(Log())
    logging.getLogger("collective").setLevel(logging.INFO)
    faulthandler.enable()
    if plant:
        plants.PLANTS[plant]()
    node = Node(name, seed, options)
    node.handle_signals()
    try:
        getattr(node, style)()
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    except Exception:
        tell_wrong()
        raise
