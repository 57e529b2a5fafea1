import pytest

from tests.launchers.sandbox import greeted, took

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none"


@pytest.fixture(scope="module")
def two_hosts(ssh):
    return f"{MPIRUN} --prtemca plm_ssh_agent {ssh} --host far1:2,far2:1 -n 3"


def test_one_host_needs_no_setting_and_launches_never_mix(sandbox):
    jobs = {n: sandbox.start(f"{MPIRUN} -n {n} python examples/hello.py") for n in (1, 2, 3)}
    assert all(greeted(finish(), n) for n, finish in jobs.items())


def test_a_script_may_connect_again_and_again(sandbox):
    assert took(sandbox.run(f"{MPIRUN} -n 2 python tests/launchers/node.py connect nested"), 2, 2)


def test_the_benchmark_is_one_node_of_the_launch(sandbox):
    text = sandbox.run(f"{MPIRUN} -n 3 python -m collective bench barrier --iters 2 --json")
    assert text.count('"nodes": 3') == 1


def test_two_hosts_are_told_what_to_set_and_then_work(sandbox, two_hosts):
    flags = "-x COLLECTIVE_ADDRESS -x COLLECTIVE_TOKEN"
    assert f"`mpirun {flags}`" in sandbox.run(f"{two_hosts} python examples/hello.py", False)
    settings = {"COLLECTIVE_ADDRESS": "far1:29400", "COLLECTIVE_TOKEN": "secret"}
    assert greeted(sandbox.run(f"{two_hosts} {flags} python examples/hello.py", **settings), 3)
