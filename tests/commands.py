"""Running the `collective` command, as a process or in this one."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from collective.cli import main

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def started(*arguments, streams=subprocess.PIPE, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("COLLECTIVE_", "OMP_"))}
    env |= {"PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-m", "collective", *map(str, arguments)]
    with subprocess.Popen(command, env=env, stdout=streams, stderr=streams, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(*arguments, **variables):
    """The exit code, standard output and standard error."""
    with started(*arguments, **variables) as process:
        out, err = process.communicate(timeout=100)
    return process.returncode, out, err


def invoke(capsys, *arguments):
    """As `finished`, but in this process."""
    argv = ["collective", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as raised:
        main()
    return raised.value.code or 0, *capsys.readouterr()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
