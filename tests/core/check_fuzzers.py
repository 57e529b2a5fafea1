"""Runs each fuzzer for a fixed number of inputs, on the core and on copies with a bug."""

import re

import pytest

from tests.core import builds
from tests.core.builds import Bug
from tests.core.fuzzing import FUZZERS, fuzz

pytestmark = pytest.mark.timeout(600)

RUNS = 2000
# A fuzzer stops at its first finding, so these are spent only if a change has hidden a planted bug.
MOST_RUNS = 30_000
# Each has its fuzzer, and what that must say.
BUGS = {
    "a segment that goes on arriving after its call's abort": (
        "frames",
        Bug("outbound.c", "if (task_withdrawn(conn->receiving)) conn->receiving = NULL;", ""),
        "AddressSanitizer: heap-use-after-free",
    ),
    "a revoked descriptor that counts": (
        "frames",
        Bug("inbound.c", "if (desc && !still_valid(conn, desc)) return;", ""),
        r"CHECK failed: !memcmp\(piece->data",
    ),
    "a vote for a round that no call has": (
        "frames",
        Bug("calls.c", "if (heard->tag >= (uint32_t)call->plan->rounds) return;", ""),
        "runtime error: shift exponent",
    ),
    "a matcher that reopens before the coordinator has caught up": (
        "matching",
        Bug("matching.c", " || entry->returned != seen", ""),
        r"CHECK failed: run\.actual\.fates",
    ),
    "a send that ends before its bytes have left": (
        "matching",
        Bug("parting.c", "frame->serial + unsent >", "frame->serial >"),
        r"CHECK failed: send->seen &&",
    ),
    "a stripe that is read out of its turn": (
        "bundle",
        Bug("bundle.c", "stripe.offset == bundle->read", "stripe.offset >= bundle->read"),
        "CHECK failed: is_right",
    ),
    "an entry that is never freed": (
        "matching",
        Bug("calls.c", "    free(entry);\n", ""),
        "LeakSanitizer",
    ),
}


def run(tmp_path, name, runs, bug=None):
    options = ["-seed=1", f"-runs={runs}", "-entropic=0"]
    program = builds.fuzzer(name, bug)
    return fuzz(program, tmp_path / name, *options, capture_output=True, text=True)


@pytest.mark.parametrize("name", FUZZERS)
def test_the_fuzzer_finds_nothing(tmp_path, name):
    result = run(tmp_path, name, RUNS)
    assert result.returncode == 0, result.stderr[-8000:]
    assert f"Done {RUNS} runs" in result.stderr


@pytest.mark.parametrize("planted", BUGS)
def test_the_fuzzer_finds_a_planted_bug(tmp_path, planted):
    name, bug, report = BUGS[planted]
    result = run(tmp_path, name, MOST_RUNS, bug)
    assert result.returncode and re.search(report, result.stderr), result.stderr[-8000:]
