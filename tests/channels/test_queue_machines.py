"""A putter's outbox and its getters' inboxes, joined by wires that delay and lose messages."""

import asyncio
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collective.channels.getter import Getter as RealGetter
from collective.channels.inbox import Inbox
from collective.channels.messages import Account, Feed, Items, Recall
from collective.channels.outbox import LARGE, WINDOW, Outbox
from collective.channels.shelf import Shelf
from collective.transport.codec import ProtocolError
from collective.transport.pipe import LocalPipe

PUTTER = 7


class Getter:
    """`down` and `up` hold what is on its way to it and from it, while it has a connection."""

    def __init__(self):
        self.shelf = Shelf()
        self.inbox = Inbox(self.shelf)
        self.down = self.up = None
        self.waiting, self.claims = 0, deque()
        self.is_closed = self.was_lost = False

    def review(self):
        while self.waiting and not self.is_closed and self.shelf.claim(held := []):
            self.waiting -= 1
            self.claims.append(held)
        if not self.is_closed:
            self.tell(self.inbox.advance(self.waiting > 0))

    def tell(self, accounts):
        if self.up is not None:
            self.up += (account for _, account in accounts)


class Queue:
    """Each event is a method that takes a getter's id. `takes` has each serial with its taker."""

    def __init__(self, getters):
        self.outbox, self.getters = Outbox(), [Getter() for _ in range(getters)]
        self.takes, self.cost = [], 0

    def do(self, *events, who=0):
        for event in events:
            getattr(self, event)(who, self.getters[who])
            self.getters[who].review()
            for send in self.outbox.advance():
                self.getters[send.getter].down.append(send)
            untaken = set(range(self.outbox.serials)) - {serial for serial, _ in self.takes}
            assert self.outbox.oldest <= min(untaken, default=self.outbox.serials)

    def put(self, who, getter, cost=128):
        self.outbox.put(b"%d" % self.outbox.serials, cost)
        self.cost += cost

    def put_large(self, who, getter):
        self.put(who, getter, WINDOW * 2 // 3)

    def ask(self, who, getter):
        getter.waiting += 1

    def read(self, who, getter):
        if getter.claims and (delivery := getter.claims.popleft()[0]).take():
            assert int(delivery.data.tobytes()) == delivery.serial
            getter.shelf.taken.append(delivery)
            self.takes.append((delivery.serial, who))

    def cancel(self, who, getter):
        """All are cancelled, since a later get that went on would overtake them."""
        getter.waiting = 0
        while getter.claims:
            getter.shelf.restore(getter.claims.pop())

    def arrive(self, who, getter):
        if getter.down:
            _, message, payloads = getter.down.popleft()
            if isinstance(message, Recall):
                getter.inbox.recalled(PUTTER)
            elif not getter.is_closed:
                getter.inbox.arrived(PUTTER, message, np.frombuffer(b"".join(payloads), np.uint8))

    def hear(self, who, getter):
        if getter.up:
            self.outbox.account(who, getter.up.popleft())

    def connect(self, who, getter):
        if getter.up is None and not getter.is_closed:
            getter.down, getter.up = deque(), deque()
            getter.inbox.connected(PUTTER)

    def hang_up(self, who, getter):
        """The getter does not learn of it before the next connection."""
        getter.down = getter.up = None
        self.outbox.disconnected(who)

    def reset(self, who, getter):
        self.hang_up(who, getter)
        getter.inbox.disconnected(PUTTER)

    def lose(self, who, getter):
        self.hang_up(who, getter)
        self.outbox.lost(who)
        getter.was_lost = True

    def close(self, who, getter):
        """Its last words are heard. One getter always stays."""
        if who and not getter.is_closed:
            self.do("connect", who=who)
            getter.is_closed = True
            getter.tell(getter.inbox.close())
            while getter.up:
                self.hear(who, getter)
            self.hang_up(who, getter)

    def settle(self):
        for who in range(len(self.getters)):
            self.do("connect", who=who)
        while busy := [who for who, each in enumerate(self.getters) if each.up or each.down]:
            self.do("arrive", "hear", who=busy[0])

    def drain(self):
        """Only the first getter goes on asking, so what the others hold must be recalled."""
        for who in range(len(self.getters)):
            self.do("cancel", who=who)
        self.settle()
        while self.outbox:
            self.do("ask")
            self.settle()
            assert self.getters[0].claims, "a get waits while there are items"
            self.do("read")
            self.settle()


def scripts(getters, *faults):
    usual = "put", "put_large", "ask", "read", "arrive", "hear", "connect"
    round_trip = "connect hear arrive hear arrive"
    events = st.sampled_from([*usual, round_trip, f"put ask {round_trip} read", "cancel", *faults])
    return st.lists(st.tuples(events, st.integers(0, getters - 1)), min_size=20, max_size=50)


def played(getters, script):
    queue = Queue(getters)
    for events, who in script:
        queue.do(*events.split(), who=who)
    queue.drain()
    assert queue.outbox.freed == queue.cost
    return queue


@settings(max_examples=60)
@given(scripts(1, "reset", "hang_up"))
def test_one_getter_takes_each_item_once_and_in_order(script):
    queue = played(1, script)
    assert [serial for serial, _ in queue.takes] == list(range(queue.outbox.serials))


@settings(max_examples=60)
@given(scripts(3, "reset", "hang_up", "close"))
def test_resets_and_closing_getters_lose_and_repeat_nothing(script):
    queue = played(3, script)
    assert sorted(serial for serial, _ in queue.takes) == list(range(queue.outbox.serials))


@settings(max_examples=60)
@given(scripts(3, "reset", "hang_up", "close", "lose"))
def test_only_a_getter_that_was_counted_as_lost_repeats_an_item(script):
    queue, takers = played(3, script), defaultdict(list)
    for serial, who in queue.takes:
        takers[serial].append(queue.getters[who])
    assert sorted(takers) == list(range(queue.outbox.serials))
    assert all(sum(not getter.was_lost for getter in own) <= 1 for own in takers.values())


@pytest.mark.parametrize(("cost", "ahead"), [(WINDOW // 8, 8), (WINDOW * 3, 2)])
def test_a_lone_getter_is_sent_a_window_ahead_and_at_least_two_items(cost, ahead):
    queue = Queue(1)
    for _ in range(20):
        queue.put(0, None, cost)
    queue.settle()
    assert len(queue.getters[0].shelf.ready) == ahead


def test_gets_that_are_not_read_yet_do_not_starve_a_further_one():
    queue = Queue(1)
    queue.do(*["put_large", "ask"] * 5)
    queue.settle()
    assert len(queue.getters[0].claims) == 5


def test_among_several_getters_items_go_only_to_those_that_wait():
    queue = Queue(2)
    queue.settle()
    queue.do("put", "put")
    queue.settle()
    assert not any(getter.shelf.ready for getter in queue.getters)
    queue.do("ask", who=1)
    queue.settle()
    assert [len(getter.claims) for getter in queue.getters] == [0, 1]


@pytest.mark.parametrize("events", ["put connect hear ask", "put ask connect hear arrive ask"])
def test_an_item_is_recalled_from_a_getter_whose_get_was_given_up(events):
    queue = Queue(2)
    queue.do(*events.split(), who=1)
    queue.drain()
    assert queue.takes == [(0, 0)]


def test_a_large_item_has_a_frame_to_itself():
    outbox = Outbox()
    for size in 1, 2, LARGE, 3, 4:
        outbox.put(bytes(size), size)
    outbox.account(0, Account(held=()))
    assert [send.message.sizes for send in outbox.advance()] == [(1, 2), (LARGE,), (3, 4)]


@pytest.mark.parametrize("items", [Items((0, 1), (4,), 0), Items((0,), (5,), 0)])
def test_items_that_do_not_fit_their_frame_are_refused(items):
    inbox = Inbox(shelf := Shelf())
    inbox.connected(PUTTER)
    with pytest.raises(ProtocolError):
        inbox.arrived(PUTTER, items, np.zeros(4, np.uint8))
    assert not shelf.ready


def test_a_getter_ends_the_connection_that_a_late_feed_displaces():
    """The putter may still be using that one, and would never learn that its items are gone."""

    async def main():
        station = SimpleNamespace(is_attached=True, tell=lambda news: None)
        getter, serving = RealGetter(station, "rollouts", lambda _: None), []
        for near, far in LocalPipe.pair(), LocalPipe.pair():
            serving.append(asyncio.create_task(getter.serve(far, Feed("rollouts", PUTTER, 60))))
            assert (await near.receive(Account))[0].held == ()
        ended, _ = await asyncio.wait(serving, timeout=5, return_when=asyncio.FIRST_COMPLETED)
        assert ended == {serving[0]}

    asyncio.run(main())
