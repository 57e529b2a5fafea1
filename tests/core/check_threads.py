"""Runs the tests that use the engine from several threads, under the thread sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.core import builds
from tests.core.builds import ROOT, Bug

pytestmark = pytest.mark.timeout(600)

STRESS = "tests/transport/test_executor_stress.py"
EXECUTOR = [
    f"tests/transport/test_executor{topic}.py" for topic in ("", "_epochs", "_failures", "_slots")
]
CALLS = ["tests/calls/test_meeting.py", "tests/calls/test_work.py"]
MESSAGES = ["tests/actors/test_core_messages.py"]
COMPILED = "(tcp or shm)"
# Each has the files, and which of their tests.
SUITES = {
    "stress": ([STRESS], COMPILED),
    "executor": (
        EXECUTOR,
        f"{COMPILED} and (thread or worker or latch or dropped or abort or stop or lost)",
    ),
    "calls": (CALLS, "thread or clos or named or progresses"),
    "messages": (MESSAGES, "order or clos or cancel or broken"),
}
LONG_SUITES = {
    "all of the executor": (EXECUTOR, COMPILED),
    "all calls": ([*CALLS, "tests/calls/test_chains.py", "tests/calls/test_notes.py"], ""),
    "notes and turns": ([f"tests/calls/test_{each}.py" for each in ("uneven_parts", "turns")], ""),
    "all messages": ([*MESSAGES, "tests/actors/test_point_to_point.py"], ""),
    "epochs": ([f"tests/actors/test_{topic}.py" for topic in ("epochs", "groups", "races")], ""),
}


def run_sanitized(directory, files, names, bug=None):
    """Run pytest on a copy of the package. Return its result, and the races of all processes."""
    for name in ("collective", "examples", "tests"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", directory)
    shutil.copy(builds.threaded_core(bug), directory / "collective" / "_core.abi3.so")
    options = f"log_path={directory}/race halt_on_error=1"
    settings = [f"LD_PRELOAD={builds.thread_runtime()}", f"TSAN_OPTIONS={options}"]
    # The tests would go on without a core that cannot be loaded, so it is loaded first.
    arguments = ["-p", "collective._core", "-q", "-m", "not slow", "-k", names, *files]
    result = subprocess.run(
        [*builds.fixed_addresses(), "env", *settings, sys.executable, "-m", "pytest", *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(directory)},
        capture_output=True,
        text=True,
    )
    return result, "".join(log.read_text() for log in directory.glob("race.*"))


@pytest.mark.parametrize(
    "suite", [*SUITES, *(pytest.param(name, marks=pytest.mark.slow) for name in LONG_SUITES)]
)
def test_threads_do_not_race(tmp_path, suite):
    result, races = run_sanitized(tmp_path, *(SUITES | LONG_SUITES)[suite])
    assert not races, races
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_outcome_that_is_published_without_ordering_is_found(tmp_path):
    bug = Bug(
        "calls.c",
        "atomic_exchange(&call->state, outcome)",
        "atomic_exchange_explicit(&call->state, outcome, memory_order_relaxed)",
    )
    _, races = run_sanitized(tmp_path, *SUITES["stress"], bug)
    assert "ThreadSanitizer: data race" in races
