"""A launched script. Its arguments are the steps that it takes, in order."""

import os
import signal
import socket
import sys

import collective


def check(client):
    size = client.world_size
    assert client.all_reduce(client.rank).wait() == sum(range(size))
    return f"{client.rank}/{size}"


def connect():
    with collective.connect() as coordinator:
        return check(coordinator.client)


def hosts():
    """Each node is on the host where the launcher has put its rank."""
    with collective.connect() as coordinator:
        client = coordinator.client
        assert client.rank == int(os.environ["PMI_RANK"])
        names = client.all_gather(int(socket.gethostname().removeprefix("far"))).wait()
        assert list(names) == [1, 1, 2]
        return check(client)


def die():
    """Rank 1 is killed while the others wait for it."""
    with collective.connect() as coordinator:
        check(coordinator.client)
        if coordinator.client.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        coordinator.client.barrier().wait()


def nested():
    with collective.connect() as outer, collective.connect() as inner:
        assert check(outer.client) == check(inner.client)
        return check(outer.client)


def gloo():
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    dist.all_reduce(ones := torch.ones(1))
    return f"{dist.get_rank()}/{int(ones)}"


def gloo_inside():
    with collective.connect() as coordinator:
        assert gloo() == check(coordinator.client)
        return check(coordinator.client)


def crash_once():
    """Rank 1 dies in the first attempt, once all have met."""
    with collective.connect() as coordinator:
        place = check(coordinator.client)
        if coordinator.client.rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
        coordinator.client.barrier().wait()
        return place


if __name__ == "__main__":
    for number, step in enumerate(sys.argv[1:]):
        print(f"step {number}: {globals()[step]()}\n", end="", flush=True)
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
