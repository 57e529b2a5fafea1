"""A fault's cause, and the error that it becomes."""

import pytest

import collective
from collective import CollectiveTimeoutError, PeerLostError
from collective.protocol.fault import Cause, Fault
from tests.protocol.kit import subgroup, world

ADVICE = "The group is broken. Its survivors can go on after reform()."
ERRORS = {
    Cause.RAISED: (PeerLostError, "rank 1 raised SUBJECT"),
    Cause.INTERRUPTED: (PeerLostError, "rank 1 raised SUBJECT"),
    Cause.RAISED_MISMATCH: (PeerLostError, "rank 1 raised SUBJECT"),
    Cause.LOST: (PeerLostError, "rank 1 (SUBJECT) was lost: HOW"),
    Cause.SILENT: (PeerLostError, "rank 1 (SUBJECT) went silent for 3 s: stopped, or cut off"),
    Cause.UNREACHABLE: (PeerLostError, "rank 1 (SUBJECT) could not be reached for 3 s: HOW"),
    Cause.DISCONNECTED: (PeerLostError, "rank 1 (SUBJECT) was lost: HOW"),
    Cause.CUT_OFF: (
        PeerLostError,
        "rank 1 (SUBJECT) was cut off: its host reached no other for 3 s (HOW)",
    ),
    Cause.EXHAUSTED: (PeerLostError, "rank 1 (SUBJECT) could not make a connection: HOW"),
    Cause.MALFORMED: (PeerLostError, "rank 1 (SUBJECT) sent a message that makes no sense"),
    Cause.LEFT_WHILE_NEEDED: (PeerLostError, "rank 1 HOW while SUBJECT needed it"),
    Cause.LEFT_WITH_CALLS: (PeerLostError, "rank 1 HOW with calls in flight"),
    Cause.ABSENT: (
        CollectiveTimeoutError,
        "rank 1 had not called SUBJECT within the timeout of 3 s",
    ),
    Cause.UNFINISHED: (
        CollectiveTimeoutError,
        "every rank had called SUBJECT, but it had not finished within the timeout of 3 s",
    ),
    Cause.UNRECEIVED: (
        CollectiveTimeoutError,
        "rank 1 had not received a send at SUBJECT after 3 s",
    ),
    Cause.UNDELIVERED: (
        CollectiveTimeoutError,
        "rank 1 had not finished sending to a recv at SUBJECT after 3 s",
    ),
    Cause.ENDED: (PeerLostError, "the group has closed"),
}


@pytest.mark.parametrize("cause", Cause, ids=lambda cause: cause.name)
def test_each_cause_has_its_error_class_and_its_text(cause):
    kind, text = ERRORS[cause]
    ranks = (1,) if text.startswith("rank 1") else ()
    error = Fault(cause, ranks, "SUBJECT", "HOW", 3.0).error("barrier", world([2]))
    assert (type(error), error.ranks, str(error)) == (kind, ranks, f"barrier: {text}\n{ADVICE}")


def test_a_mismatch_is_known_by_its_class():
    class Special(collective.MismatchError):
        pass

    for error in collective.MismatchError("shapes differ"), Special():
        assert Fault.raised((0,), error).cause is Cause.RAISED_MISMATCH


def test_an_exception_that_is_only_named_or_worded_like_a_mismatch_is_not_one():
    class MismatchError(Exception):
        pass

    class MismatchErrors(collective.CollectiveError):
        pass

    worded = "MismatchError: the ranks disagree on shape"
    for error in MismatchError("x"), MismatchErrors(), ValueError(worded), PeerLostError(worded):
        assert Fault.raised((0,), error).cause is Cause.RAISED


def test_an_exception_is_told_by_its_name_and_as_much_text_as_is_safe():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    assert Fault.raised((0,), OSError("disk {full}")).reason == "raised OSError: disk {full}"
    assert Fault.raised((0,), KeyboardInterrupt()).reason == "raised KeyboardInterrupt"
    assert Fault.raised((0,), Unprintable()).reason == "raised Unprintable"
    assert Fault.raised((0,), OSError("x" * 10**6)).subject == "OSError: " + "x" * 2000


def test_a_fault_breaks_its_own_group_or_else_those_that_hold_its_ranks():
    everyone = world([4])
    groups = [everyone, subgroup(everyone, [3, 0]), subgroup(everyone, [0, 1])]
    assert list(map(Fault(Cause.LOST, (2, 3)).breaks, groups)) == [True, True, False]
    confined = Fault(Cause.LEFT_WITH_CALLS, (3,), group=groups[1].id)
    assert list(map(confined.breaks, groups)) == [False, True, False]


def test_an_error_numbers_the_ranks_as_its_group_does_and_leaves_out_strangers():
    details = (0, "waits"), (1, "sleeps"), (2, "waits"), (3, "computes")
    fault = Fault(Cause.ABSENT, (1, 3), "barrier", details=details)
    error = fault.error("scan", subgroup(world([4]), [3, 2, 0]))
    assert error.ranks == (0,)
    assert str(error).startswith("scan: rank 0 had not called barrier")
    assert str(error).splitlines()[1:] == ["  ranks 1-2: waits", "  rank 0: computes", ADVICE]


def test_a_peers_text_can_neither_add_lines_nor_steer_a_terminal():
    fault = Fault(Cause.RAISED, (0,), "a\nb\x1b[2J", details=((0, "c\rd"),))
    lines = str(fault.error("scan", world([1]))).splitlines()
    assert lines == [r"scan: rank 0 raised a\nb\x1b[2J", r"  rank 0: c\rd", ADVICE]


def test_a_large_group_gets_a_bounded_number_of_details():
    fault = Fault(Cause.ABSENT, (0,), details=tuple((n, f"at line {n}") for n in range(100)))
    assert len(str(fault.error("scan", world([100]))).splitlines()) == 1 + 16 + 1
