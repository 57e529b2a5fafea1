"""The programs that people run on GPUs, as far as the simulation can take them."""

import subprocess
import sys

from collective.devices.cuda.survey import survey
from tests.cuda.host import HERE


def python(*args):
    return subprocess.check_output([sys.executable, *args], cwd=HERE.parents[1], text=True)


def test_the_self_test_names_a_gpu_that_fails(machine):
    machine.crash(3)
    *sound, failed = survey()
    assert [finding.problem for finding in sound] == [None] * 3
    assert "cuda:3 failed" in failed.problem and "Simulated GPU" in failed.description


def test_the_kernel_benchmark_runs_and_checks_its_sums():
    lines = python("benchmarks/gpu.py", "kernel", "--mib", "1", "--rounds", "1").splitlines()
    assert lines[0].startswith("Simulated GPU") and sum("float" in line for line in lines) == 4
