import ast
import re
import subprocess
import sys

import psutil
import pytest

from tests.processes import process


def test_the_rl_example_learns_while_it_loses_a_worker_and_gains_another():
    pytest.importorskip("gymnasium", reason="needs the examples extra")
    with process([sys.executable, "examples/async_rl.py"], stderr=subprocess.PIPE) as example:
        lines = [example.stdout.readline()]
        workers = psutil.Process(example.pid).children()
        # Every worker has inherited the pipes, so they end only once no process is left.
        lines += example.stdout
        assert (example.stderr.read(), example.wait()) == ("", 0)
    output = "".join(lines)
    reports = re.findall(r"version (\d+): mean return (\d+), with (.*)", output)
    returns = {int(version): int(mean) for version, mean, _ in reports}
    present = {int(version): set(names.split(", ")) for version, _, names in reports}
    # Random play lasts 22 steps, and its mean over a batch varies by 3. The most is 200.
    assert returns[1] < 50 and sum(returns[version] for version in (20, 25, 30)) / 3 > 130
    assert int(re.search(r"kill -9 (\d+) \(worker-0\)", output)[1]) in [w.pid for w in workers]
    assert present[10] == {"worker-0", "worker-1", "worker-2"}
    assert present[30] == {"worker-1", "worker-2", "worker-3"}
    assert ast.literal_eval(re.search(r"used these episodes: (.*)", output)[1])["worker-3"] > 0
    assert lines[-1] == "all 3 workers have left\n"
