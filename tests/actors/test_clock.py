"""The running time, on a simulated host."""

import pytest

from collective.actors.clock import Clock


class Host:
    def __init__(self):
        self.time, self.paused = 100.0, 0.0
        self.clock = Clock(lambda: self.time)
        self.clock.paused = lambda: self.paused

    def run(self, seconds):
        for _ in range(round(seconds / 0.05)):
            self.time += 0.05
            self.clock.now()


@pytest.mark.parametrize("noticed_first", [True, False])
def test_a_pause_does_not_count_whenever_the_executor_notices_it(noticed_first):
    host = Host()
    host.run(1)
    host.time += 60
    host.paused = 59.9 if noticed_first else 0
    assert host.clock.since(100) == pytest.approx(1)
    host.paused = 59.9
    host.run(1)
    assert host.clock.since(100) == pytest.approx(2)


def test_a_held_gil_counts_even_if_it_is_held_again_and_again():
    host = Host()
    for _ in range(10):
        host.time += 1
        host.clock.now()
    assert host.clock.since(100) == pytest.approx(9)
    host.run(0.2)
    assert host.clock.since(100) == pytest.approx(10.2)


def test_a_held_gil_after_a_pause_counts():
    host = Host()
    host.time, host.paused = 160, 60
    host.clock.now()
    for _ in range(10):
        host.time += 1
        host.clock.now()
    assert host.clock.since(100) == pytest.approx(9)


def test_each_moment_is_spared_only_the_pauses_after_it():
    host, moments = Host(), []
    for _ in range(3):
        moments.append(host.time)
        host.run(1)
        host.time, host.paused = host.time + 10, host.paused + 10
        host.clock.now()
    # A call may be made between the end of a pause and the next reading.
    moments.append(host.time - 0.001)
    host.run(1)
    assert [host.clock.since(moment) for moment in moments] == pytest.approx([4, 3, 2, 1])


@pytest.mark.parametrize("first", ["held GIL", "pause"])
def test_a_pause_that_comes_straight_after_another_gap_does_not_count(first):
    host = Host()
    host.time, host.paused = 101, 1 if first == "pause" else 0
    host.clock.now()
    host.time, host.paused = 701, host.paused + 600
    host.clock.now()
    host.run(1)
    assert host.clock.since(100) <= 2.001


def test_a_pause_in_the_middle_of_a_reading_does_not_count():
    host = Host()

    def stop():
        host.time, host.paused, host.clock.paused = 700, 600, lambda: host.paused
        return host.paused

    host.clock.paused = stop
    host.clock.now()
    host.run(1)
    assert host.clock.since(100) <= 1.001
