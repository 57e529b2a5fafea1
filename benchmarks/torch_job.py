"""What the benchmarks of torch.distributed share: their processes' start, and their filter."""

import argparse
import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

import collective
import collective.torch

Groups = dict[str, dist.ProcessGroup]
BACKENDS = {"gloo": "gloo", "ours": "collective"}


def parser(description: str | None, rows: Sequence[str]) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("rounds", type=int)
    text = f"any of {', '.join(rows)}, or a pattern such as 'all_*'; default: all"
    made.add_argument("only", nargs="*", metavar="row", help=text)
    return made


def _store(judge: collective.Client) -> Store:
    """Return the kind of store that torchrun gives. A file's polling would slow a new group."""
    if not judge.is_main:
        return TCPStore("127.0.0.1", judge.broadcast(None).wait())
    # A socket of the store's own would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = judge.broadcast(listener.getsockname()[1]).wait()
    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@contextmanager
def job() -> Iterator[tuple[collective.Client, Groups]]:
    """Yield a client to judge races with, and each contender's group. Ours is the default one."""
    torch.set_num_threads(1)
    with collective.connect() as coordinator:
        judge = coordinator.client
        if judge.world_size != 2:
            raise SystemExit("run this with `collective run --nodes 2`")
        store = _store(judge)
        dist.init_process_group("collective", store=store, rank=judge.rank, world_size=2)
        assert dist.group.WORLD is not None
        yield judge, {"gloo": dist.new_group(backend="gloo"), "ours": dist.group.WORLD}
        dist.destroy_process_group()
        judge.barrier().wait()


def report(judge: collective.Client, **fields: object) -> None:
    if judge.is_main:
        print(json.dumps(fields), flush=True)
