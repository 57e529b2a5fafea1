"""One queue's items that have come to this process, and the gets that wait for them."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from collective.channels import items
from collective.channels.calls import ChannelCall, Desk, Line, Seat
from collective.channels.exchange import Outgoing, exchange
from collective.channels.inbox import Inbox
from collective.channels.messages import Account, Feed, Items, Recall
from collective.channels.shelf import Delivery, Shelf
from collective.channels.station import Station
from collective.cluster.orchestrator.channel_messages import Uses
from collective.devices.base import DeviceError
from collective.errors import ClosedError, CollectiveError, UsageError
from collective.signals import reraise_from_handler
from collective.transport.pipe import Pipe
from collective.transport.waiting import Deadline


class Get(ChannelCall[Any]):
    """It is done once it has claimed an item, but the item is taken only when it is returned.

    So one whose await is cancelled, or that nobody ever reads, can still give the item back.
    """

    __slots__ = ("_getter", "_verdict", "held")

    def __init__(self, desk: Desk, seat: Seat, label: str, getter: "Getter") -> None:
        self.held: list[Delivery] = []
        self._getter = getter
        # The first to set "read" decides whether the call returns its item or is withdrawn.
        self._verdict: dict[str, Any] = {}
        super().__init__(desk, seat, label)
        self.waits = self.is_withdrawable = True

    def __del__(self) -> None:
        if getattr(self, "held", None) and "value" not in self._verdict:
            self.give_back()

    def give_back(self) -> None:
        self._getter.shelf.restore(self.held)
        self._getter.stir()

    def _cancelled(self) -> None:
        if self._error is None and not self._verdict.setdefault("read", False):
            self.is_withdrawn = True
            self.give_back()
            super()._cancelled()

    def _outcome(self) -> Any:
        verdict = self._verdict
        if self._error is None and "value" not in verdict:
            if not verdict.setdefault("read", True):
                raise self.withdrawn_error()
            for delivery in self.held[:1]:
                self._read(delivery)
        return verdict["value"] if self._error is None else super()._outcome()

    def _read(self, delivery: Delivery) -> None:
        try:
            value = items.unpack(delivery.data, self.seat.device)
        except (ValueError, MemoryError, DeviceError) as error:
            reraise_from_handler(error)
            kind = UsageError if isinstance(error, ValueError) else CollectiveError
            text = f"{str(error).rstrip('.')}. The item is there for the next get"
            self._error = self.error(kind, text)
            return self.give_back()
        if not delivery.take():
            self._error = self.error(ClosedError, "it closed before the item was read")
            return None
        self._verdict.setdefault("value", value)
        self._getter.shelf.taken.append(delivery)
        return self._getter.stir()


class Getter:
    """Callers use `shelf`, `waiting` and `stir`. The rest belongs to the runtime's loop.

    Attributes:
        waiting: The gets that have yet to claim an item, in order. No later one may overtake them.
    """

    def __init__(self, station: Station, name: str, stir: Callable[[Any], None]) -> None:
        self.shelf, self.waiting = Shelf(), Line()
        self.is_stirred = False
        self._station, self._name, self._stir = station, name, stir
        self._inbox = Inbox(self.shelf)
        self._outgoing: dict[int, Outgoing] = {}
        self._serving: dict[int, asyncio.Task[Any] | None] = {}
        self._no_putter = asyncio.Event()
        self._is_announced = self._is_closed = False

    def stir(self) -> None:
        """Have `review` called soon."""
        if not self.is_stirred:
            self._stir(self)

    async def wait(self, call: Get, deadline: Deadline) -> None:
        """Raise TimeoutError at the deadline. A call that gets an item is ended by `review`."""
        ended = asyncio.Event()
        call._listen(ended.set)
        self.review()
        async with deadline.enforced():
            await ended.wait()

    def why_late(self) -> str:
        count = len(self._outgoing)
        putters = f"{count} putter{'s' * (count != 1)}" if count else "no putter"
        return f"no item had come, with {putters} connected"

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


def _first(line: Line) -> Get | None:
    """The iterator is made and used in one call, so no caller can join the line in between."""
    return next(itertools.chain.from_iterable((line,)), None)
