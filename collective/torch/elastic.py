"""The elastic loop on torch's default process group."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from collective import train
from collective.annotations import Timeout
from collective.client import Client
from collective.errors import brief
from collective.torch import ddp, registration, states
from collective.torch.errors import UsageError
from collective.torch.group import ProcessGroup
from collective.torch.states import Stateful
from collective.train.driving import Routine
from collective.train.elastic import progress_of
from collective.train.follower import Follower


class Elastic(train.Elastic):
    """`train.Elastic` on the default process group, whose rank and size follow the membership.

        elastic = collective.torch.Elastic(model, optimizer, scheduler)
        for step in elastic.steps(1000):
            with step:
                optimizer.zero_grad()
                loss(model, train.shard_batch(elastic, batches[step.number])).backward()
            if step.committed:
                optimizer.step()
                scheduler.step()

    DDP wrappers on that group carry on in the same process. A block that is repeated starts from
    the modules' buffers as it first had them. Every change of the ranks clears the gradients and
    ends the other process groups, so accumulate within one block.

    Args:
        *stateful: Things with `state_dict` and `load_state_dict`, in one order on all ranks. Each
            must be the same on all ranks, and so cannot be sharded.
        min_nodes: With fewer processes than this, the loop waits for joiners.

    Raises:
        UsageError: An argument is invalid, or the default group is not on this backend.
    """

    def __init__(self, *stateful: Stateful, min_nodes: int = 1) -> None:
        group = registration.our_group(None, "Elastic")
        for thing in stateful:
            if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                complaint = f"{brief(thing)} has no state_dict() and load_state_dict()"
                raise UsageError(f"collective.torch.Elastic: {complaint}.", [group.rank()])
        save, load = partial(states.save, stateful), partial(states.load, stateful)
        super().__init__(group.clients.cpu, save=save, load=load, min_nodes=min_nodes)
        if progress := progress_of(self):
            progress.follow(_TorchFollower(group, stateful), shares=True)


class _TorchFollower(Follower):
    """Keeps the default group, the DDP wrappers and the modules' buffers in step with the loop."""

    def __init__(self, group: ProcessGroup, stateful: Sequence[Stateful]) -> None:
        self._group, self._stateful = group, stateful
        self._epoch = None if group.clients.is_newcomer else group.clients.cpu.epoch
        # Forward may change these buffers, which are part of the state.
        self._places: list[tuple[torch.nn.Module, str]] = []
        self._at_begin: list[tuple[torch.Tensor, torch.Tensor]] = []

    def begin(self) -> None:
        buffers = (getattr(module, name) for module, name in self._places)
        self._at_begin = [(buffer, buffer.detach().clone()) for buffer in buffers]

    def is_loss(self, error: Exception) -> bool:
        """torch turns an error that has passed a communication hook into a plain one."""
        return type(error) is RuntimeError and self._group.clients.is_broken

    def regroup(self, client: Client) -> None:
        group = self._group
        for other in list(_world.pg_names):
            if other is not group:
                dist.destroy_process_group(other)
        has_moved = (group.rank(), group.size()) != (client.rank, client.world_size)
        group.regroup(client)
        if has_moved and "torch._dynamo" in sys.modules:
            # Compiled code holds the rank and the size as constants, and has no guard on them.
            torch.compiler.reset()
        _world.pg_group_ranks[group] = {rank: rank for rank in range(client.world_size)}
        torch._C._distributed_c10d._set_global_rank(client.rank)
        for model in ddp.wrappers_on(group):
            ddp.renew(model)
        for thing in (*self._modules(), *self._stateful):
            if isinstance(thing, torch.nn.Module | torch.optim.Optimizer):
                thing.zero_grad()

    def roll_back(self) -> None:
        for (module, name), (buffer, values) in zip(self._places, self._at_begin, strict=True):
            if fits := buffer.shape == values.shape:
                buffer.detach().copy_(values)
            setattr(module, name, buffer if fits else values)

    def resume(self, client: Client, timeout: Timeout) -> Routine[None]:
        self._group.clients.enter_loop()
        if client.epoch != self._epoch:
            # torch names a group by this count, in which a joiner must agree with the others.
            _world.group_count, self._epoch = 1, client.epoch
            for model in ddp.wrappers_on(self._group):
                ddp.restart_hooks(model, client.epoch)
        modules = dict.fromkeys(each for root in self._modules() for each in root.modules())
        self._places = [
            (module, name)
            for module in modules
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        yield from ()

    def _modules(self) -> Iterator[torch.nn.Module]:
        yield from ddp.wrappers_on(self._group)
        yield from (thing for thing in self._stateful if isinstance(thing, torch.nn.Module))
