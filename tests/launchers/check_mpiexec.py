"""MPICH's mpiexec and Intel MPI's, each from the environment that `make bench-peers` gives it."""

import platform

import pytest

from tests.launchers.sandbox import greeted, took
from tests.processes import ROOT

HELLO, NODE = "python examples/hello.py", "python tests/launchers/node.py"
SETTINGS = {"COLLECTIVE_ADDRESS": "far1:29400", "COLLECTIVE_TOKEN": "secret"}

only_mpich = pytest.mark.parametrize("mpi", ["mpich"], indirect=True)


@pytest.fixture(params=["mpich", "impi"])
def mpi(request):
    if request.param == "impi" and platform.machine() != "x86_64":
        pytest.skip("Intel MPI exists only for x86_64")
    return request.param


@pytest.fixture
def mpiexec(mpi):
    program = ROOT / f".venv-{mpi}/bin/mpiexec"
    if not program.exists():
        pytest.skip(f"needs {program}: run `make bench-peers`")
    return program


@pytest.fixture
def two_hosts(mpiexec, ssh):
    remote = f"-launcher ssh -launcher-exec {ssh} -iface wire"
    return f"{mpiexec} {remote} -hosts far1,far2 -ppn 2 -n 3"


def test_one_host_needs_no_setting_and_launches_never_mix(sandbox, mpiexec):
    jobs = {n: sandbox.start(f"{mpiexec} -n {n} {HELLO}") for n in (1, 2, 3)}
    assert all(greeted(finish(), n) for n, finish in jobs.items())


def test_a_wrapped_script_may_connect_again_and_again(sandbox, mpiexec):
    assert took(sandbox.run(f"{mpiexec} -n 2 sh -ec '{NODE} connect nested; true'"), 2, 2)


def test_a_death_ends_the_launch_with_a_failure(sandbox, mpiexec):
    text = sandbox.run(f"{mpiexec} -n 2 {NODE} connect die", False)
    assert took(text, 1, 2) and "step 1" not in text and "CollectiveTimeoutError" not in text


def test_two_hosts_are_told_what_to_set_and_then_work(sandbox, two_hosts):
    text = sandbox.run(f"{two_hosts} {HELLO}", False)
    assert "3 nodes (mpiexec), with no address and no token" in text and "before mpiexec" in text
    assert took(sandbox.run(f"{two_hosts} {NODE} hosts connect", **SETTINGS), 2, 3)


@only_mpich
def test_pmi_port_is_told_what_to_set_and_then_works(sandbox, mpiexec):
    command = f"{mpiexec} -pmi-port -n 2 {HELLO}"
    text = sandbox.run(command, False)
    assert "Set COLLECTIVE_NUM_NODES and COLLECTIVE_ADDRESS" in text and "add up" not in text
    assert greeted(sandbox.run(command, COLLECTIVE_NUM_NODES=2, COLLECTIVE_ADDRESS="n1:29400"), 2)


@only_mpich
def test_pmi_port_across_hosts_is_told_what_to_set_and_then_works(sandbox, two_hosts):
    command = f"{two_hosts} -pmi-port {HELLO}"
    text = sandbox.run(command, False)
    assert "Set COLLECTIVE_NUM_NODES and COLLECTIVE_ADDRESS" in text and "add up" not in text
    assert greeted(sandbox.run(command, COLLECTIVE_NUM_NODES=3, **SETTINGS), 3)
