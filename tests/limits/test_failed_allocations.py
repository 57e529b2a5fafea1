"""Wherever one of the core's allocations fails, every call ends with its result or an error."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.calls.kit import needs_core
from tests.processes import ROOT

FOR_GOOD = 1 << 30
pytestmark = needs_core


@pytest.fixture(scope="module")
def failing_malloc(tmp_path_factory):
    if platform.libc_ver()[0] != "glibc" or not shutil.which("cc") or os.getenv("LD_PRELOAD"):
        pytest.skip("needs glibc, a C compiler, and no other preloaded library")
    library = tmp_path_factory.mktemp("malloc") / "failing_malloc.so"
    source = Path(__file__).with_name("failing_malloc.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


def slow(*terms):
    return pytest.param(*terms, marks=[pytest.mark.slow, pytest.mark.timeout(600)])


@pytest.mark.parametrize(
    ("transport", "in_a_row", "stride"),
    [
        ("shm", FOR_GOOD, 37),
        ("tcp", 1, 37),
        *[slow(transport, count, 1) for transport in ("shm", "tcp") for count in (1, FOR_GOOD)],
    ],
)
def test_no_call_hangs_or_goes_wrong(failing_malloc, transport, in_a_row, stride):
    command = [sys.executable, "-m", "tests.limits.starve"]
    command += map(json.dumps, (transport, in_a_row, stride))
    variables = os.environ | {"LD_PRELOAD": str(failing_malloc)}
    run = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    jobs, logs = zip(*map(json.loads, run.stdout.splitlines()), strict=True)
    assert len(jobs) > 200 // stride and any(jobs)
    for errors, logged in zip(jobs, logs, strict=True):
        # Only a `recv` that has failed can leave its message behind.
        assert len(logged) <= len(errors), (errors, logged)
        assert all(line.startswith("dropped 1 message from rank") for line in logged), logged
        # A node that cannot even send leaves its peer with only the end of their connection.
        told = [error for error in errors if "its connection ended" not in error]
        assert all("MemoryError" in error and "has met a limit" in error for error in told), errors
    assert any("has met a limit" in error for errors in jobs for error in errors)
