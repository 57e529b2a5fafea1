"""Scripts for Accelerate, Transformers and Lightning train as on Gloo: `make test-frameworks`."""

import functools
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.launchers.sandbox import Sandbox

HERE = Path(__file__).parent
REPLACED = "COLLECTIVE_REPLACE=gloo: torch.distributed runs on collective in place of Gloo."
TORCHRUN = "torchrun --standalone --nproc-per-node 2"
# Lightning starts its other ranks itself. On CPUs, `accelerate launch` does so only through MPI.
LAUNCHERS = {"accelerate": TORCHRUN, "transformers": TORCHRUN, "lightning": "python"}
VARIABLES = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "OMP_NUM_THREADS": 1}
# Without its interface Gloo cannot make a group, so a job that ends well has made no call on it.
NO_GLOO = {"GLOO_SOCKET_IFNAME": "missing"}
OWN_GROUP = """
import runpy, sys, torch

torch.distributed.init_process_group("collective")
sys.path.insert(0, {folder!r})
runpy.run_path({script!r}, run_name="__main__")
"""


class Run(NamedTuple):
    output: str
    ranks: list[dict]


def script_for(framework):
    return HERE / f"train_{framework}.py"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """The launchers listen on every interface, so they run where there is only loopback."""
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:

        @functools.cache
        def run(launcher, script, **variables):
            folder = tmp_path_factory.mktemp("run")
            command = f"{launcher} {script} {folder}"
            output = sandbox.run(command, **VARIABLES, **variables)
            assert any((folder / "checkpoint").iterdir())
            return Run(output, [torch.load(folder / f"rank{rank}.pt") for rank in range(2)])

        yield run


def check_against_gloo(train, framework, ours):
    gloos = train(LAUNCHERS[framework], script_for(framework), GLOO_SOCKET_IFNAME="lo")
    assert REPLACED not in gloos.output
    for first, second in gloos.ranks, ours.ranks:
        # Ranks that learn from different data agree only if they have communicated.
        assert first["seen"] and set(first["seen"][:32]).isdisjoint(second["seen"][:32])
        assert torch.equal(first["final"], second["final"])
        assert (first["final"] - first["initial"]).abs().max() > 0.01
    for found, wanted in zip(ours.ranks, gloos.ranks, strict=True):
        print("The largest difference:", (found["final"] - wanted["final"]).abs().max().item())
        torch.testing.assert_close(found["final"], wanted["final"], rtol=0, atol=1e-6)
        assert found["metrics"] == pytest.approx(wanted["metrics"])


def grouped(framework):
    """The tests of one framework share their run on Gloo, so they go to one worker."""
    return pytest.mark.xdist_group(framework)


@pytest.mark.parametrize("framework", [pytest.param(f, marks=grouped(f)) for f in LAUNCHERS])
def test_an_unedited_script_trains_as_on_gloo(train, framework):
    script = script_for(framework)
    assert "collective" not in (script.read_text() + (HERE / "task.py").read_text()).lower()
    ours = train(LAUNCHERS[framework], script, COLLECTIVE_REPLACE="gloo", **NO_GLOO)
    assert ours.output.count(REPLACED) == 1
    check_against_gloo(train, framework, ours)


def in_own_group(framework, folder):
    """Write a script that makes the default group before the framework can."""
    text = OWN_GROUP.format(folder=str(HERE), script=str(script_for(framework)))
    (script := folder / "own_group.py").write_text(text)
    return script


@grouped("accelerate")
def test_accelerate_takes_the_group_that_the_script_has_made(train, tmp_path):
    ours = train(TORCHRUN, in_own_group("accelerate", tmp_path), **NO_GLOO)
    check_against_gloo(train, "accelerate", ours)
