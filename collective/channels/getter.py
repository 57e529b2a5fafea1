"""One queue's items that have come to this process, and the gets that wait for them."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from collective.channels.calls import Line, Stir
from collective.channels.claim import Claim
from collective.channels.exchange import Outgoing, exchange
from collective.channels.inbox import Inbox
from collective.channels.messages import Account, Feed, Items, Recall
from collective.channels.shelf import Shelf
from collective.channels.station import Station
from collective.cluster.orchestrator.channel_messages import Uses
from collective.limits import limit_met
from collective.transport.pipe import Pipe
from collective.transport.waiting import Deadline


class Getter:
    """Callers use `shelf`, `waiting` and `stir`. The rest belongs to the runtime's loop.

    Attributes:
        waiting: The gets that have yet to claim an item, in order. No later one may overtake them.
    """

    def __init__(self, station: Station, name: str, post: Callable[[Any], object]) -> None:
        self.shelf, self.waiting = Shelf(), Line()
        self.stir = Stir(lambda: post(self))
        self._station, self._name = station, name
        self._served: dict[Claim, asyncio.Event] = {}
        self._obstacle = ""
        self._inbox = Inbox(self.shelf)
        self._outgoing: dict[int, Outgoing] = {}
        self._serving: dict[int, asyncio.Task[Any] | None] = {}
        self._no_putter = asyncio.Event()
        self._is_announced = self._is_closed = False

    async def wait(self, call: Claim, deadline: Deadline) -> None:
        """Raise TimeoutError at the deadline. A call that gets an item is ended by `review`."""
        self._served[call] = served = asyncio.Event()
        try:
            self.review()
            if not call.done():
                async with deadline.enforced():
                    await served.wait()
        finally:
            del self._served[call]

    def why_late(self) -> str:
        count = len(self._outgoing)
        putters = f"{count} putter{'s' * (count != 1)}" if count else "no putter"
        return f"no item had come, with {putters} connected{self._obstacle}"

    def announce(self) -> None:
        self._is_announced = self._station.is_attached
        self._station.tell(Uses(self._name, gets=True))

    def review(self) -> None:
        if self._is_closed:
            return
        if not self._is_announced:
            self.announce()
        while call := _first(self.waiting):
            if not (call.is_withdrawn or self.shelf.claim(call.held)):
                break
            # The caller may have been cancelled just now, and have found nothing to give back.
            if call.is_withdrawn:
                self.shelf.restore(call.held)
            call.end()
            if served := self._served.get(call):
                served.set()
        self._tell(self._inbox.advance(call is not None))

    async def serve(self, pipe: Pipe, feed: Feed) -> None:
        """The putter is never timed out, so that one that was stopped still reads its accounts."""
        who, outgoing = feed.putter, Outgoing()

        async def listen() -> None:
            while True:
                message, payload = await pipe.receive(Items | Recall)
                if isinstance(message, Recall):
                    self._inbox.recalled(who)
                elif not self._is_closed:
                    self._inbox.arrived(who, message, payload)
                    self._obstacle = ""
                self.review()

        # An outage can delay an old `Feed` past a new one, so the putter may still use the other.
        if superseded := self._serving.get(who):
            superseded.cancel()
        self._outgoing[who], self._serving[who] = outgoing, asyncio.current_task()
        self._inbox.connected(who)
        self._no_putter.clear()
        if self._is_closed:
            self._tell(each for each in self._inbox.close() if each[0] == who)
        self.review()
        try:
            await exchange(pipe, listen(), outgoing, feed.beat)
        except MemoryError as error:
            self._obstacle = f". There was no room for one: {limit_met(error) or error}"
            raise
        finally:
            if self._outgoing.get(who) is outgoing:
                del self._outgoing[who], self._serving[who]
                self._inbox.disconnected(who)
            if not self._outgoing:
                self._no_putter.set()

    def close(self) -> None:
        """Tell the putters what was taken, and that all else is theirs again."""
        if not self._is_closed:
            self._is_closed = True
            self._tell(self._inbox.close())

    async def closed(self) -> None:
        """Return once the putters have heard that, and hung up."""
        while self._outgoing:
            await self._no_putter.wait()

    def _tell(self, accounts: Iterable[tuple[int, Account]]) -> None:
        for who, account in accounts:
            self._outgoing[who].put_nowait((account, []))


def _first(line: Line) -> Claim | None:
    """The iterator is made and used in one call, so no caller can join the line in between."""
    return next(itertools.chain.from_iterable((line,)), None)
