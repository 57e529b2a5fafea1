import pytest

from tests.launchers.sandbox import greeted, took

NODE = "tests/launchers/node.py"


def two_agents(sandbox, options, steps, **variables):
    """Each has one process, so they meet as two hosts would."""
    command = f"torchrun --nnodes 2 --nproc-per-node 1 {options} {NODE} {steps}"
    agents = [sandbox.start(command.format(rank=rank), **variables) for rank in range(2)]
    return "".join(finish() for finish in agents)


def test_standalone_needs_no_setting(sandbox):
    assert greeted(sandbox.run("torchrun --standalone --nproc-per-node 3 examples/hello.py"), 3)


def test_a_restart_on_one_host_meets_again(sandbox):
    command = f"torchrun --standalone --nproc-per-node 2 --max-restarts 1 {NODE}"
    text = sandbox.run(f"{command} crash_once nested")
    assert "exitcode: 1" in text and took(text, 2, 2)


def test_a_restart_across_agents_ignores_the_keys_of_the_first_attempt(sandbox):
    options = "--rdzv-backend c10d --rdzv-endpoint box:29401 --max-restarts 1"
    text = two_agents(sandbox, options, "crash_once connect")
    assert "exitcode: 1" in text and took(text, 2, 2)


def test_agents_share_their_store_with_torch_distributed(sandbox):
    options = "--node-rank {rank} --master-addr box --master-port 29402"
    assert took(two_agents(sandbox, options, "connect nested gloo_inside connect"), 4, 2)


def test_rank_0_serves_the_store_where_the_agent_does_not(sandbox):
    options = "--rdzv-backend c10d --rdzv-endpoint box:29403"
    text = two_agents(sandbox, options, "connect gloo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)
    assert took(text, 2, 2)


@pytest.mark.parametrize(
    ("host", "steps"),
    [("localhost", "connect gloo_inside"), ("box", "connect connect"), ("box", "gloo connect")],
)
def test_the_four_variables_are_enough(sandbox, host, steps):
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": host, "MASTER_PORT": 29404}
    nodes = [sandbox.start(f"python {NODE} {steps}", RANK=rank, **shared) for rank in range(2)]
    assert took("".join(finish() for finish in nodes), 2, 2)
