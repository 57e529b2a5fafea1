"""Windows of a few instructions between two threads. Each test holds the threads at one."""

import threading
from unittest import mock

import numpy as np
import pytest

from collective import ClosedError
from collective.actors import messages as m
from collective.calls.call import Call
from collective.calls.queue import CallQueue
from tests.inside import actor, mailboxes
from tests.jobs import cluster, errors, nodes
from tests.processes import PROMPT, blamed, eventually, outcome


def made_as_another_thread_closes(client, make):
    """Return a call that was accepted before the close, and reached the mailbox after it."""
    checking, leaving, made = (threading.Event() for _ in range(3))
    mailbox, works = mailboxes(client).coordinator, []
    check, handle = Call.check, mailbox.handle

    def slow_check(call):
        checking.set()
        assert leaving.wait(PROMPT)
        check(call)

    def slow_handle(message):
        if isinstance(message, m.Leave):
            leaving.set()
            assert made.wait(PROMPT)
        handle(message)

    mailbox.handle = slow_handle
    with mock.patch.object(Call, "check", slow_check):
        threading.Thread(target=lambda: (works.append(make()), made.set())).start()
        assert checking.wait(PROMPT)
    closing = client.close(timeout=600)
    assert made.wait(PROMPT)
    return works[0], closing


def test_a_recv_that_a_close_overtakes_ends_without_waiting_for_the_grace():
    with cluster([1, 1]) as (a, _):
        work, closing = made_as_another_thread_closes(a, lambda: a.recv(1, out=[0.0]))
        assert type(outcome(work)) is ClosedError and outcome(closing) is None


def test_a_send_that_a_close_overtakes_still_arrives():
    with cluster([2]) as (a, b):
        receiving = b.recv(0)
        work, _ = made_as_another_thread_closes(a, lambda: a.send(7, 1))
        assert outcome(work) is None and outcome(receiving) == 7


def test_an_interrupt_just_after_a_refusal_is_told_to_the_others():
    with cluster([1, 1]) as (a, b):
        outlets = a._queue.outlets

        def interrupted(_):
            a._queue.outlets = outlets
            raise KeyboardInterrupt

        a._queue.outlets = outlets._replace(to_coordinator=interrupted)
        with pytest.raises(KeyboardInterrupt):
            a.all_reduce(1, "no such op")
        assert blamed([outcome(b.all_reduce(1))], text="KeyboardInterrupt") == [(0,)]


def test_a_close_in_the_middle_of_a_repeat_fails_it_as_closed():
    with nodes([1]) as (node,):
        client, x, add_name = node.client, np.ones(3), CallQueue._add_name
        client.all_reduce(x).wait()

        def then_close(queue, name):
            node.close(timeout=0).wait(PROMPT)
            return add_name(queue, name)

        with mock.patch.object(CallQueue, "_add_name", then_close):
            work = client.all_reduce(x, name="new")
        assert type(outcome(work)) is ClosedError


def test_the_late_reform_of_a_rank_that_is_left_out_does_not_refuse_its_successors():
    with cluster([2, 1]) as (late, a, b):
        assert all(errors([a, b], lambda client: client.barrier(timeout=0.1)))
        lifecycle, first, second = actor(a, "lifecycle"), a.reform(), []
        first._listen(lambda: second.append(first.wait().reform()))
        eventually(lambda: not lifecycle._forming.done())
        left_out = late.reform()
        eventually(lambda: late.rank in lifecycle._gathering.calls)
        third = b.reform().wait(PROMPT).reform()
        assert type(outcome(left_out)) is ClosedError
        eventually(lambda: second)
        assert outcome(second[0]).epoch == outcome(third).epoch == 2
