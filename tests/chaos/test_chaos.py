"""The chaos run finds planted bugs, and says what it leaves out."""

import itertools
import re
import subprocess
import sys

import pytest

from tests.chaos import leaks
from tests.chaos.faults import KINDS
from tests.chaos.layouts import LAYOUTS
from tests.chaos.supervisor import possible, schedule
from tests.processes import process

slow = pytest.mark.slow


def chaos(*arguments, faults=3):
    """The exit code and the output of one small job, with a time-out that suits a busy machine."""
    command = [sys.executable, "-m", "tests.chaos", "--loopback", "--jobs=1", "--peer-timeout=10"]
    with process([*command, f"--faults={faults}", *arguments], stderr=subprocess.STDOUT) as run:
        output = run.stdout.read()
        return run.wait(), output


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        ("value", "wrong value"),
        ("blame", "wrong blame"),
        pytest.param("message", "wrong value", marks=slow),
    ],
)
def test_a_planted_bug_fails_the_run(plant, complaint):
    code, output = chaos("--plant", plant, "--only", "kill", faults=30)
    assert code == 1 and re.search(rf"FAILED \(seed 0.*{complaint}", output), output


def test_a_planted_bug_that_skips_a_step_fails_the_run_in_training():
    options = "--jobs=native", "--only=kill", "--faults=3", "--peer-timeout=10", "--plant"
    with process([sys.executable, "-m", "tests.chaos.training", *options]) as run:
        assert re.search("(wrong|different) weights", run.stdout.read()) and run.wait() == 1


@slow
@pytest.mark.timeout(600)
def test_a_planted_leak_fails_the_run():
    code, output = chaos("--plant", "leak", "--only", "kill", faults=leaks.SHORTEST_LIFE)
    assert code == 1 and re.search("FAILED .* leak: .*MiB.*threads.*descriptors", output), output


@slow
def test_without_hosts_the_run_passes_and_names_the_faults_that_it_left_out():
    code, output = chaos("--only", "kill", "short outage")
    assert code == 0 and re.search("Left out .*root.*: short outage", output), output
    assert "| kill | 3 |" in output


def test_each_job_begins_with_every_kind_that_it_can_have():
    first = set()
    for seed, layout in enumerate(LAYOUTS):
        kinds = possible(layout, {"hosts", "resets"}, KINDS)
        begun = list(itertools.islice(schedule(seed, kinds), len(kinds)))
        assert sorted(begun) == sorted(kinds)
        first |= {kind.name for kind in begun}
    assert first == set(KINDS)


def test_warming_up_and_swinging_are_no_leak_but_one_descriptor_in_forty_faults_is():
    def life(descriptors):
        steady = dict.fromkeys(leaks.ALLOWED_GROWTH, 10)
        faults = range(0, 400, leaks.FAULTS_PER_SAMPLE)
        return leaks.trend("node", [steady | {"descriptors": descriptors(n)} for n in faults])

    assert life(lambda n: min(n, 50) + 20 * (n % 25 == 0)).leaks() == []
    assert life(lambda n: 20 + n // 40).leaks() == ["descriptors 23 to 28"]
