"""The order in which actors get their messages, on a loop that the test turns by hand."""

from collections import deque

import pytest

from collective.actors.mailbox import Dispatcher, Mailbox


class Loop:
    def __init__(self):
        self.ready, self.timers, self.closed = deque(), [], False

    def call_soon_threadsafe(self, callback):
        if self.closed:
            raise RuntimeError("Event loop is closed")
        self.ready.append(callback)

    def call_later(self, seconds, callback, *arguments):
        self.timers.append((seconds, lambda: callback(*arguments)))

    def run(self):
        while self.ready:
            self.ready.popleft()()


class Actors:
    """Two mailboxes whose handlers record each message, after calling it if it is a function."""

    def __init__(self):
        self.loop, self.handled, self.crashes = Loop(), [], []
        self.dispatcher = Dispatcher(self.loop, self.crashes.append)
        self.a, self.b = Mailbox(self.dispatcher), Mailbox(self.dispatcher)
        self.a.handle = lambda message: self._handle("a", message)
        self.b.handle = lambda message: self._handle("b", message)

    def _handle(self, name, message):
        self.handled.append((name, message() if callable(message) else message))


@pytest.fixture
def actors():
    return Actors()


def test_messages_wait_for_the_loop_and_keep_one_order_across_mailboxes(actors):
    assert actors.a.put(1) and actors.b.put(2) and actors.a.put(3)
    assert actors.handled == []
    actors.loop.run()
    assert actors.handled == [("a", 1), ("b", 2), ("a", 3)]


def test_put_now_needs_no_turn_of_the_loop_and_overtakes_nothing(actors):
    actors.a.put(1)
    actors.b.put_now(2)
    assert actors.handled == [("a", 1), ("b", 2)]


@pytest.mark.parametrize("put", [Mailbox.put, Mailbox.put_now])
def test_what_a_handler_sends_is_handled_after_it_returns_without_waking_the_loop(actors, put):
    def cause():
        put(actors.b, "effect")
        return "cause"

    actors.a.put_now(cause)
    assert actors.handled == [("a", "cause"), ("b", "effect")]
    assert not actors.loop.ready


def test_another_thread_wakes_the_loop_even_while_it_dispatches(actors, monkeypatch):
    def from_another_thread():
        with monkeypatch.context() as patch:
            patch.setattr("threading.get_ident", lambda: -1)
            actors.b.put(1)

    actors.a.put_now(from_another_thread)
    assert len(actors.loop.ready) == 1


def test_a_handlers_exception_is_reported_and_the_next_message_is_handled(actors):
    actors.a.put(lambda: 1 / 0)
    actors.a.put_now(2)
    assert [type(error) for error in actors.crashes] == [ZeroDivisionError]
    assert actors.handled == [("a", 2)]


def test_a_flood_of_messages_gives_the_loop_its_turn_and_loses_none(actors):
    def flood():
        for number in range(1000):
            actors.b.put(number)

    actors.a.put_now(flood)
    assert len(actors.handled) < 1000
    actors.loop.run()
    assert actors.handled[1:] == [("b", number) for number in range(1000)]


def test_a_delayed_message_takes_its_place_when_its_time_comes(actors):
    actors.a.put_later(5, "late")
    actors.b.put_now("early")
    ((seconds, fire),) = actors.loop.timers
    fire()
    assert (seconds, actors.handled) == (5, [("b", "early"), ("a", "late")])


def test_after_the_runtime_has_ended_a_message_is_refused_and_not_kept(actors):
    actors.loop.closed = True
    assert not actors.a.put(1)
    assert not actors.dispatcher.messages
