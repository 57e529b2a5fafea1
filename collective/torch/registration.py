"""Makes the backend known to torch, and makes a group when torch asks for one."""

from typing import Any

import torch
import torch.distributed as dist

import _collective_torch as plugin
from collective.errors import brief
from collective.torch import compiler, ddp, futures
from collective.torch.backend import Backend
from collective.torch.clients import Clients, Node
from collective.torch.errors import UsageError
from collective.torch.group import BackedGroup, ProcessGroup
from collective.torch.older import OlderGroup
from collective.torch.store import JobStore
from collective.torch.work import Done, TorchWork

# While `make_default_group` calls torch, this holds what the group is to have.
_prepared: list[Clients] = []


def register() -> None:
    """This is also the entry point that torch calls, from 2.14 on, and may be called again."""
    # A `ShardedTensor` is gathered on the GPU if that is listed, whether or not there is one.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend(plugin.NAME, _create, extended_api=True, devices=devices)
    plugin.admit_ours()
    plugin.replace_if_asked()
    ddp.install()
    compiler.hide(ProcessGroup, BackedGroup, OlderGroup, Backend, TorchWork, Done)
    compiler.hide(futures.Promise, ddp.InTurns, _create, plugin.patch, futures.at_end_of_backward)
    if plugin.IS_OLDER:
        compiler.hide(dist.monitored_barrier)


def group_of(clients: Clients, store: Any) -> ProcessGroup:
    return (OlderGroup if plugin.IS_OLDER else BackedGroup)(Backend(clients), store)


def make_default_group(node: Node, timeout: float) -> None:
    """Give torch a default group on a node that is in its job already."""
    clients = Clients.of_node(node, timeout)
    rank, size = node.client.rank, node.client.world_size
    node.store = store = JobStore(clients)
    _prepared.append(clients)
    try:
        dist.init_process_group(plugin.NAME, None, clients.timeout, size, rank, store)
    except BaseException as error:
        node.close(error)
        raise
    finally:
        _prepared.clear()


def our_group(group: object, caller: str) -> ProcessGroup:
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, ProcessGroup):
        return chosen
    if chosen is None:
        complaint = 'there is no default group; call init_process_group("collective") first'
    elif isinstance(chosen, dist.ProcessGroup):
        complaint = f"the group runs on {chosen.name()}, and not on collective"
    elif chosen is dist.GroupMember.NON_GROUP_MEMBER:
        complaint = f"rank {dist.get_rank()} is not in that group"
    else:
        complaint = f"group must be a process group or None, not {brief(chosen)}"
    raise UsageError(f"collective.torch.{caller}: {complaint}.")


def _create(options: Any, _: object) -> ProcessGroup:
    """Only the group's members come here. Unless the default group is ours, it is a job apart."""
    world, timeout = dist.group.WORLD, options.timeout.total_seconds()
    if _prepared:
        clients = _prepared[0]
    elif isinstance(world, ProcessGroup):
        clients = world.clients.view(options.global_ranks_in_group, timeout)
    else:
        clients = Clients.of_new_job(options.store, options.group_rank, options.group_size, timeout)
        if options.group_rank == 0:
            plugin.announce()
    return group_of(clients, options.store)
