"""Under `ulimit -v` and `ulimit -f`, a job works, or every rank is told of the node and limit."""

import re
import resource

import numpy as np
import psutil
import pytest

from collective import ConfigError, MismatchError, PeerLostError, UsageError
from tests.calls.kit import needs_core
from tests.processes import TRANSPORTS, Forked, Job, eventually, outcome

MIB = 1 << 20


def address_space(puppet):
    return psutil.Process(puppet.child.pid).memory_info().vms


def mapped(puppet):
    """How much of its own arena and of its peers' it has mapped."""
    with open(f"/proc/{puppet.child.pid}/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "collective-arena" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def leave_room(puppet, nbytes):
    limit = address_space(puppet) + nbytes
    resource.prlimit(puppet.child.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def lift_limit(puppet):
    resource.prlimit(puppet.child.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def names_the_limit(error, puppet):
    node = rf"node 1 \(pid {puppet.child.pid} on \S+\)"
    return re.search(rf"{node}.* limit of [\d,]+ MiB of address space.*ulimit -v", str(error))


def both(puppets, code):
    for puppet in puppets:
        puppet.tell(code)
    return [puppet.answer() for puppet in puppets]


SUM_IN_THE_ARENA = """
x = client.empty(1 << 20, "float64")
x[:] = client.rank + 1
client.all_reduce(x, out=x).wait()
answer = set(x.tolist())
"""


@needs_core
def test_two_processes_work_in_one_and_a_half_times_the_ram():
    prefix = ["prlimit", f"--as={max(psutil.virtual_memory().total, 2 << 30) * 3 // 2}"]
    with Job("shm", num_nodes=2) as job:
        puppets = [job.away(prefix, node_rank=rank) for rank in range(2)]
        assert both(puppets, SUM_IN_THE_ARENA) == [{3}] * 2
        assert all(mapped(puppet) >= 8 * MIB for puppet in puppets)


@needs_core
def test_address_space_follows_use():
    with Job("shm", num_nodes=2) as job:
        puppets = [job.away(node_rank=rank) for rank in range(2)]
        assert both(puppets, SUM_IN_THE_ARENA) == [{3}] * 2
        assert 8 * MIB <= (before := mapped(puppets[0])) <= 40 * MIB
        puppets[0].do("y = client.empty(1 << 30, 'uint8')")
        assert mapped(puppets[0]) == before + (1 << 30)
        puppets[0].do("del y")
        assert mapped(puppets[0]) == before


@needs_core
def test_a_peers_array_that_cannot_be_mapped_is_copied():
    with Job("shm", num_nodes=2) as job:
        puppets = [job.away(node_rank=rank) for rank in range(2)]
        puppets[0].do("first = client.empty(1 << 30, 'uint8')")
        both(puppets, "client.barrier().wait()")
        leave_room(puppets[1], 256 * MIB)
        puppets[1].do("import io, logging; logging.basicConfig(stream=(said := io.StringIO()))")
        assert both(puppets, SUM_IN_THE_ARENA * 2) == [{3}] * 2
        warning = "will be copied, as .*ulimit -v"
        eventually(lambda: re.search(warning, puppets[1].do("answer = said.getvalue()")))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_result_that_does_not_fit_names_the_node_and_the_limit_on_every_rank(transport):
    with Job(transport, num_nodes=2) as job:
        puppets = [job.away(node_rank=rank) for rank in range(2)]
        both(puppets, "x = np.zeros(1 << 27, np.uint8)")
        leave_room(puppets[1], 64 * MIB)
        for error in both(puppets, "client.all_gather(x).wait()"):
            assert type(error) is PeerLostError and error.ranks == (1,)
            assert names_the_limit(error, puppets[1]), error
        lift_limit(puppets[1])
        assert both(puppets, "answer = client.reform().wait().all_reduce(1).wait()") == [2, 2]


def test_a_message_that_does_not_fit_names_them_too():
    with Job("shm", num_nodes=2) as job:
        sender, receiver = [job.away(node_rank=rank) for rank in range(2)]
        both([sender, receiver], "pass")
        leave_room(receiver, 64 * MIB)
        sender.tell("client.send(np.zeros(1 << 28, np.uint8), 1).wait()")
        for error in receiver.do("client.recv().wait()"), sender.answer():
            assert type(error) is PeerLostError and names_the_limit(error, receiver), error


def test_arguments_that_cannot_be_packed_name_them_and_the_group_goes_on():
    with Job("shm") as job:
        (client,), puppet = job.start([1, 1], away=1)
        puppet.do("x = [0.0] * (1 << 24)")
        leave_room(puppet, 32 * MIB)
        puppet.tell("client.all_reduce(x).wait()")
        errors = outcome(client.all_reduce(1.0)), puppet.answer()
        assert [type(error) for error in errors] == [MismatchError, UsageError]
        assert all(names_the_limit(error, puppet) for error in errors), errors


@needs_core
@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_segments_that_come_early_and_do_not_fit_name_them_on_every_rank(transport):
    with Job(transport) as job:
        # Otherwise each thread's heap has tens of MiB of address space in hand.
        (client,), puppet = job.start([1, 1], away=1, prefix=["env", "MALLOC_ARENA_MAX=1"])
        leave_room(puppet, 2 * MIB)
        for _ in range(60):
            client.all_reduce(np.zeros(20_000))
        errors = outcome(client.barrier()), puppet.do("client.barrier().wait()")
        for error in errors:
            assert type(error) is PeerLostError and error.ranks == (1,)
            assert names_the_limit(error, puppet), error


def test_empty_names_them():
    with Job("shm") as job:
        _, puppet = job.start([1, 1], away=1)
        leave_room(puppet, 64 * MIB)
        code = "try: client.empty(1 << 30)\nexcept MemoryError as error: answer = str(error)"
        assert names_the_limit(puppet.do(code), puppet)


CONNECT = """
import json, resource, sys
import psutil
import collective

name, limit, options = map(json.loads, sys.argv[1:])
if name == "RLIMIT_AS":
    limit += psutil.Process().memory_info().vms
resource.setrlimit(getattr(resource, name), (limit, resource.RLIM_INFINITY))
try:
    with collective.connect(**options) as coordinator:
        x = coordinator.client.empty(1 << 18)
        x[:] = 1
        print(coordinator.client.all_reduce(x).wait().mean(), flush=True)
except collective.ConfigError as error:
    print(error, flush=True)
"""


@pytest.mark.parametrize("room", [4, 12, 20, 36, 52, 68, 100])
def test_a_node_without_room_for_its_threads_says_so(room):
    with Forked(CONNECT, "RLIMIT_AS", room * MIB, {"environ": False}) as child:
        said = child.stdout.readline()
        complaint = rf"\(pid {child.pid} on \S+\) cannot start: .*ulimit -v"
        assert re.search(complaint, said) or (room > 20 and said == "1.0\n")


@needs_core
@pytest.mark.parametrize("limited", [0, 1])
def test_without_shared_memory_a_job_uses_tcp_and_ordinary_memory(limited):
    with Job("auto", num_nodes=2) as job:
        options = job.options | {"node_rank": limited}
        child = job.enter_context(Forked(CONNECT, "RLIMIT_FSIZE", 1 << 16, options, quiet=True))
        client = job.here(node_rank=1 - limited).client
        assert outcome(client.all_reduce(np.ones(1 << 18, np.float32))).mean() == 2
        assert child.stdout.readline() == "2.0\n"


@needs_core
def test_a_job_that_must_share_memory_and_cannot_names_the_node_and_the_limit_on_every_node():
    with Job("shm", num_nodes=2) as job:
        options = job.options | {"node_rank": 0}
        child = job.enter_context(Forked(CONNECT, "RLIMIT_FSIZE", 1 << 16, options))
        with pytest.raises(ConfigError) as raised:
            job.here(node_rank=1).__enter__()
        for text in str(raised.value), child.stdout.readline():
            assert re.search(rf"node 0 \(pid {child.pid} .* over 64 KiB .*ulimit -f", text), text
