"""A controller and two node daemons, all in the sandbox."""

import os
import shutil

import pytest

from tests.launchers.sandbox import greeted, took
from tests.processes import eventually

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=box(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=n1 NodeHostname=box NodeAddr=127.0.0.1 Port=7001 CPUs=4
NodeName=n2 NodeHostname=box NodeAddr=127.0.0.1 Port=7002 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm(sandbox):
    for program in ("munged", "slurmctld", "slurmd", "srun"):
        if not shutil.which(program, path=sandbox.variables["PATH"]):
            pytest.skip(f"needs {program}: run tests/launchers/install-slurm")
    folder = sandbox.folder
    (folder / "slurm.conf").write_text(_CONFIGURATION)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    sandbox.variables["SLURM_CONF"] = str(folder / "slurm.conf")
    sandbox.run("mkdir /run/munge /run/state /run/spool-n1 /run/spool-n2")
    files = "--log-file /run/munge/log --seed-file /run/munge/seed"
    sandbox.run(f"munged --force --key-file {folder}/key {files}")
    for daemon in ("slurmctld -D", "slurmd -D -N n1", "slurmd -D -N n2"):
        sandbox.start(daemon)
    eventually(lambda: sandbox.run("sinfo --noheader --Node --format %t").split() == ["idle"] * 2)
    return sandbox


def test_one_host_needs_no_setting(slurm):
    assert greeted(slurm.run("srun -N 1 -n 3 python examples/hello.py"), 3)


def test_two_hosts_are_told_what_to_set_and_then_work(slurm):
    command = "srun -N 2 -n 3 --distribution cyclic python tests/launchers/node.py connect connect"
    assert "Export COLLECTIVE_TOKEN" in slurm.run(command, False)
    assert took(slurm.run(command, COLLECTIVE_TOKEN="secret"), 2, 3)


def test_pmi_does_not_hide_the_step(slurm):
    assert greeted(slurm.run("srun --mpi pmi2 -N 1 -n 2 python examples/hello.py"), 2)


def test_a_batch_script_is_one_process(slurm):
    output = slurm.folder / "alone"
    slurm.run(f"sbatch --wait -n 4 --output {output} --wrap 'python examples/hello.py'")
    assert greeted(output.read_text(), 1)


def test_the_example_runs(slurm):
    output = slurm.folder / "example"
    slurm.run(f"sbatch --wait --output {output} examples/slurm.sbatch")
    assert greeted(output.read_text(), 4)
