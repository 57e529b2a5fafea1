"""What launchers' variables mean. They are set by hand here; tests/launchers runs the programs."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest

import collective
from collective import AuthError, Config, ConfigError
from collective.cli.doctor import _launcher
from collective.cluster.launch.families import first_host, tasks_on
from collective.cluster.launch.placement import place_node
from collective.devices import cuda
from tests.meeting import descriptors
from tests.network import network
from tests.processes import ROOT, script

TORCH = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500"
TORCHRUN = f"{TORCH} TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True LOCAL_RANK=1"
MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 OMPI_COMM_WORLD_LOCAL_RANK=2 PMIX_NAMESPACE=p"
SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=7 SLURM_LOCALID=0 SLURM_NODEID=0"
SRUN = (
    f"{SBATCH} SLURM_PROCID=3 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_NODEID=1 "
    "SLURM_LOCALID=1 SLURM_STEP_NODELIST=n[01-03,07] SLURM_STEP_TASKS_PER_NODE=2(x3),1"
)
PMI_PORT = "PMI_ID=0 PMI_PORT=h:1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2"
INDEX = "JOB_COMPLETION_INDEX=4"
ADDRESS = "COLLECTIVE_ADDRESS=there:1"


def variables(text, **more):
    return mock.patch.dict(os.environ, dict(v.split("=") for v in text.split()) | more, clear=True)


def placement(text, *config, **options):
    with variables(text):
        return place_node(*config, **options)


def place(text, *config, **options):
    resolved = placement(text, *config, **options).config
    return resolved.node_rank, resolved.num_nodes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"COLLECTIVE_NODE_RANK=0 COLLECTIVE_NUM_NODES=2 {TORCH} {MPI} {SRUN} {INDEX}", (0, 2)),
        (f"{TORCH} {MPI} {SRUN} {INDEX}", (1, 4)),
        (f"{MPI} {SRUN} {INDEX}", (2, 5)),
        (f"PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=3 {SRUN}", (5, 6)),
        (f"{SRUN} {INDEX}", (3, 7)),
        (f"{INDEX} COLLECTIVE_NUM_NODES=8", (4, 8)),
        (f"{TORCH} COLLECTIVE_NUM_NODES=4", (1, 4)),
        (f"{TORCH} COLLECTIVE_NODE_RANK=1", (1, 4)),
        (f"{TORCH} COLLECTIVE_NUM_NODES=8", (None, 8)),
        (f"{TORCH} COLLECTIVE_JOIN=1", (None, 1)),
        ("COLLECTIVE_NODE_RANK=0 COLLECTIVE_NUM_NODES=2 RANK=x", (0, 2)),
        (SBATCH, (None, 1)),
        ("PMI_ID=0 PMI_PORT=h:1 MPI_LOCALNRANKS=1", (None, 1)),
        ("PMIX_RANK=0 FLUX_JOB_SIZE=1", (None, 1)),
        (f"{PMI_PORT} COLLECTIVE_NUM_NODES=2", (None, 2)),
        (f"{SRUN} PMIX_RANK=3 PALS_RANKID=3", (3, 7)),
        (f"{TORCH} RANK=0 WORLD_SIZE=1 {PMI_PORT}", (0, 1)),
        (f"{SRUN} SLURM_STEP_ID=4294967290", (None, 1)),
        ("LOCAL_RANK=-1 RANK= WORLD_SIZE=", (None, 1)),
        ("LOCAL_RANK=-1 RANK=0 WORLD_SIZE=1", (0, 1)),
        ("LOCAL_RANK='-1' LOCAL_WORLD_SIZE=1 RANK=0 WORLD_SIZE=1", (0, 1)),
        (f"{TORCH} LOCAL_RANK=-1 LOCAL_WORLD_SIZE=-1", (1, 4)),
        ("LOCAL_RANK=-1 RANK=-1 WORLD_SIZE=-1", (None, 1)),
        ("LOCAL_RANK=-1 RANK=-1 WORLD_SIZE=1", (None, 1)),
        (f"RANK=-1 WORLD_SIZE=-1 {MPI}", (2, 5)),
    ],
)
def test_rank_and_size_come_from_one_family(text, expected):
    assert place(f"{ADDRESS} {text}") == expected


def test_a_script_that_says_it_is_not_distributed_runs_alone():
    with variables("LOCAL_RANK=-1 RANK=0 WORLD_SIZE=1"), collective.connect() as coordinator:
        assert coordinator.client.all_reduce(3).wait() == 3


def test_keywords_and_a_config_win_option_by_option():
    assert place(TORCH, node_rank=3) == (3, 4)
    assert place(TORCH, Config(devices=2)) == (1, 4)
    assert place(TORCH, num_nodes=1) == place(TORCH, Config(num_nodes=1)) == (None, 1)
    assert placement(TORCH, environ=False).config == Config()
    assert placement(TORCH).config.address == "head:29500"
    assert placement(f"{TORCHRUN} {ADDRESS}").config.address == "there:1"
    assert placement(f"{TORCHRUN} {ADDRESS}", address="here:2").config.address == "here:2"
    assert placement("MASTER_ADDR=head MASTER_PORT=5", num_nodes=2).config.address == "head:5"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("RANK=0", "RANK is set but WORLD_SIZE is not"),
        (f"WORLD_SIZE=7 {SRUN}", "WORLD_SIZE is set but RANK is not"),
        ("LOCAL_RANK=0", "LOCAL_RANK is set but RANK and WORLD_SIZE are not"),
        ("MASTER_ADDR=head MASTER_PORT=1", "MASTER_ADDR is set but RANK and WORLD_SIZE are not"),
        (f"{TORCH} MASTER_PORT=", "MASTER_ADDR is set but MASTER_PORT is not"),
        ("OMPI_COMM_WORLD_SIZE=2", "but OMPI_COMM_WORLD_RANK is not"),
        ("PMI_RANK=0", "but PMI_SIZE is not"),
        (f"{SRUN} SLURM_PROCID=", "but SLURM_PROCID is not"),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=", "but SLURM_STEP_NUM_TASKS is not"),
        ("JOB_COMPLETION_INDEX=0", "but COLLECTIVE_NUM_NODES is not"),
        ("COLLECTIVE_NODE_RANK=0", "but COLLECTIVE_NUM_NODES is not"),
        (f"COLLECTIVE_NODE_RANK=0 {TORCH}", "but COLLECTIVE_NUM_NODES is not"),
        (f"{TORCH} RANK=-1", "WORLD_SIZE is set but RANK is not .RANK=-1 counts as unset"),
        (f"{TORCH} WORLD_SIZE=-1", "RANK is set but WORLD_SIZE is not .WORLD_SIZE=-1 counts"),
        (f"{TORCH} LOCAL_RANK=-2", "LOCAL_RANK must be a whole number"),
        (f"{MPI} OMPI_COMM_WORLD_RANK=-1", "OMPI_COMM_WORLD_RANK must be a whole number"),
        (f"{TORCH} RANK=4", "RANK=4 must be below WORLD_SIZE=4"),
        (f"{TORCH} RANK=one", "RANK must be a whole number .*'one'"),
        (f"{TORCH} WORLD_SIZE=0", "WORLD_SIZE must be a whole number from 1"),
        (f"{TORCH} MASTER_PORT=70000", "MASTER_PORT must be a whole number"),
        (f"{TORCH} MASTER_ADDR=head:29500", "MASTER_ADDR must be a host .* without a port"),
        (f"{SRUN} SLURM_NODEID=4", "SLURM_STEP_TASKS_PER_NODE.* no count"),
        (f"{SRUN} SLURM_STEP_NODELIST=n[", "SLURM_STEP_NODELIST must be"),
        ("RANK=0 WORLD_SIZE=2", "COLLECTIVE_ADDRESS=HOST:PORT.*MASTER_ADDR and MASTER_PORT"),
        (MPI, "no address and no token.*mpirun -x COLLECTIVE_ADDRESS -x COLLECTIVE_TOKEN`"),
        (f"{MPI} COLLECTIVE_TOKEN=t", "no address. .*mpirun -x COLLECTIVE_ADDRESS`"),
        (SRUN, "no token. Export COLLECTIVE_TOKEN .* before srun"),
        (f"{INDEX} COLLECTIVE_NUM_NODES=8", "COLLECTIVE_ADDRESS=.* in the pod template"),
        (f"{TORCHRUN} COLLECTIVE_NUM_NODES=8", "needs an address"),
    ],
)
def test_what_is_missing_or_wrong_is_named(text, said):
    with variables(text), pytest.raises(ConfigError, match=said):
        collective.connect()


@pytest.mark.parametrize(
    "outer",
    ["", SBATCH, f"{SRUN} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"],
    ids=["", "batch", "srun"],
)
@pytest.mark.parametrize(
    "text",
    [
        PMI_PORT,
        "PMI_PORT=h:1 MPI_LOCALNRANKS=1 PMI_ID=1",
        "PMIX_RANK=1",
        "PALS_RANKID=0 PALS_LOCAL_SIZE=2",
        "PALS_LOCAL_SIZE=1 PALS_RANKID=1",
        "ALPS_APP_PE=1",
        "MP_CHILD=1",
        "MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2",
        "JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2",
        "HOROVOD_RANK=0 HOROVOD_SIZE=2",
        "SLURM_STEP_ID= SLURM_STEP_NUM_TASKS= SLURM_PROCID=1",
    ],
)
def test_one_of_several_processes_runs_alone_only_if_asked_to(outer, text):
    with pytest.raises(ConfigError, match=f"^{text.split()[-1]} shows .* pass num_nodes=1"):
        place(f"{outer} {text}")
    assert place(f"{outer} {text}", num_nodes=1) == (None, 1)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(" 'Head' ", "head"), ("TCP://head", "head"), ("fd09::1", "[fd09::1]"), ("[fd09::1]",) * 2],
)
def test_variables_are_read_as_people_type_them(typed, meant):
    with variables("", RANK=' "1" ', WORLD_SIZE="2\n", MASTER_ADDR=typed, MASTER_PORT=" 7"):
        assert place_node().config == Config(node_rank=1, num_nodes=2, address=f"{meant}:7")


def test_slurms_lists_are_understood():
    lists = ["n[01-03,07]", "a,b", "r[2,4]c[08-9],x", "gpu5,n[1-2]", "n[7].Site.org"]
    assert list(map(first_host, lists)) == ["n01", "a", "r2c08", "gpu5", "n7.site.org"]
    assert [tasks_on(node, "2(x3),1,4(x2)") for node in range(6)] == [2, 2, 2, 1, 4, 4]


def test_each_slurm_step_has_its_own_port_on_its_first_host():
    steps = [f"{SRUN} COLLECTIVE_TOKEN=t SLURM_STEP_ID={step}" for step in range(8)]
    addresses = {placement(step).config.address for step in steps}
    assert len(addresses) == 8 and all(address.startswith("n01:2") for address in addresses)
    with pytest.raises(AuthError):
        placement(SRUN)


@pytest.mark.parametrize(
    ("text", "gpus", "expected"),
    [
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=4", 8, [2, 3]),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=2", 3, [1, 2]),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=4", 1, [0]),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=4 LOCAL_RANK=3", 2, [1]),
        (f"{TORCH} LOCAL_RANK=3", 8, [3]),
        (f"{TORCH} MASTER_ADDR=localhost", 4, [1]),
        (TORCH, 2, [0, 1]),
        (f"{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4 {ADDRESS}", 4, [2]),
        (f"{SRUN} {ADDRESS}", 4, [2, 3]),
        (f"{SRUN} {ADDRESS} COLLECTIVE_NUM_NODES=1", 4, [2, 3]),
        (f"{SRUN} {ADDRESS} SLURM_GPUS_PER_TASK=2", 2, [0, 1]),
        (f"{SRUN} {ADDRESS} SLURM_TRES_BIND=gres/gpu:per_task:2", 2, [0, 1]),
        (f"{SRUN} {ADDRESS} SLURM_GPUS_PER_TASK=2 SLURM_GPU_BIND=none", 4, [2, 3]),
    ],
)
def test_the_gpus_are_divided_among_the_hosts_processes(monkeypatch, text, gpus, expected):
    monkeypatch.setattr(cuda, "device_count", lambda: gpus)
    monkeypatch.setattr("collective.cluster.launch.torch_stores.torchrun_bootstrap", mock.Mock())
    devices = placement(text, devices="cuda").begin()[0].devices
    assert (list(range(gpus)) if devices == "cuda" else [int(d[5:]) for d in devices]) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"{TORCHRUN} RANK=0 WORLD_SIZE=1",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1",
        f"{SRUN} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
    ],
)
def test_a_launched_world_of_one_opens_no_socket(text):
    with variables(text), mock.patch.object(socket, "socket", side_effect=AssertionError):
        assert collective.run(lambda client: client.all_reduce(2).wait()) == [2]


def on_this_host(rank, run, size=2, **options):
    place = f"RANK={rank} SIZE={size} LOCAL_RANK={rank} LOCAL_SIZE={size}"
    text = " ".join(f"OMPI_COMM_WORLD_{each}" for each in place.split())
    with variables(text, PMIX_NAMESPACE=f"{os.getpid()} {run}"):
        return collective.connect(**{"connect_timeout": 30, **options})


def test_meetings_on_one_host_pair_up_by_launch_name_and_order():
    before = descriptors()
    meetings = [("a", "x"), ("a", "x"), ("a", "y"), ("b", "x")]
    with contextlib.ExitStack() as stack:
        guests = [on_this_host(1, run, job=job) for run, job in meetings]
        hosts = {n: on_this_host(0, meetings[n][0], job=meetings[n][1]) for n in (3, 2, 0, 1)}
        for number, guest in enumerate(guests):
            host, guest = (stack.enter_context(each).client for each in (hosts[number], guest))
            host.broadcast(number)
            assert guest.broadcast().wait(30) == number
    assert descriptors() <= before


@pytest.mark.parametrize("rank", [0, 1])
def test_a_node_that_never_comes_to_the_host_is_named(rank):
    with pytest.raises(collective.CollectiveTimeoutError, match=f"node {1 - rank}"):
        on_this_host(rank, f"alone {rank}", connect_timeout=0.1).__enter__()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_host_bootstrap_trusts_no_other_user(monkeypatch, rank):
    """The kernel's answer is simulated, for the one end that must refuse."""

    def user_of(sock):
        return os.geteuid() + (bool(sock.getsockname()) == (rank == 0))

    monkeypatch.setattr("collective.cluster.launch.host_bootstrap._user_of", user_of)
    host = on_this_host(0, f"strangers {rank}")
    try:
        with pytest.raises(collective.CollectiveError, match=["node 0 had not", "user"][rank]):
            on_this_host(1, f"strangers {rank}", connect_timeout=[0.3, 30][rank]).__enter__()
    finally:
        host.close().wait(30)


def test_the_doctor_says_how_this_process_would_meet():
    with variables(f"{TORCHRUN} LOCAL_WORLD_SIZE=2"):
        assert _launcher()[1] == (
            "torchrun: node 1 of 4 in job 'default', meeting through the store at head:29500"
        )


def test_no_launchers_library_is_imported_to_meet_on_one_host():
    code = (
        "import os, sys, collective\n"
        "nodes = []\n"
        "for os.environ['RANK'] in '01':\n"
        "    nodes.append(collective.connect())\n"
        "assert [node.client.rank for node in nodes] == [0, 1]\n"
        "assert not {'torch', 'ray', 'mpi4py'} & set(sys.modules)"
    )
    with variables(f"{TORCHRUN} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT=p{os.getpid()}"):
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=60)


_THROUGH_FILES = """
import json, os, sys, collective
from collective.cluster.launch.torch_bootstrap import TorchBootstrap
folder, rank, near = map(json.loads, sys.argv[1:])

# Each key has one writer.
class Store:
    def set(self, key, value):
        with open(f"{folder}/new{rank}", "wb") as file:
            file.write(value)
        os.replace(file.name, f"{folder}/{key[2:]}")
    def get(self, key):
        return open(f"{folder}/{key[2:]}", "rb").read()
    def add(self, key, amount):
        total = amount + (int(self.get(key)) if os.path.exists(f"{folder}/{key[2:]}") else 0)
        amount and self.set(key, b"%d" % total)
        return total

config = collective.Config(num_nodes=2, node_rank=rank, connect_timeout=60)
try:
    with collective.Coordinator(config, TorchBootstrap(Store, "k", near=near)) as node:
        print(json.dumps(int(node.client.all_reduce(rank + 1).wait())), flush=True)
except collective.ConfigError as error:
    print(json.dumps(str(error)), flush=True)
"""


@pytest.mark.parametrize(
    ("near", "answer"),
    [
        ("10.9.0.2", "3"),
        pytest.param("fd09::1", "3", marks=pytest.mark.slow),
        pytest.param("first", "3", marks=pytest.mark.slow),
        pytest.param("localhost", "listens only on its loopback", marks=pytest.mark.slow),
    ],
)
def test_node_0_listens_where_other_hosts_reach_it(tmp_path, near, answer):
    with network(2) as hosts, contextlib.ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            names = tmp_path / f"hosts{rank}"
            names.write_text(f"{['127.0.1.1', hosts[0].address][rank]} first\n")
            host.run(f"mount --bind {names} /etc/hosts; hostname {['first', 'second'][rank]}")
            node = script(_THROUGH_FILES, str(tmp_path), rank, near, prefix=host.prefix)
            nodes.append(stack.enter_context(node))
        assert answer in str(json.loads(nodes[1].stdout.readline()))
