"""The elastic loop on torch's default process group."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from collective import train
from collective.annotations import Timeout
from collective.client import Client
from collective.errors import brief
from collective.torch import ddp, registration
from collective.torch.errors import UsageError
from collective.torch.group import ProcessGroup
from collective.train.driving import Routine
from collective.train.elastic import progress_of
from collective.train.follower import Follower
from collective.train.nested import map_leaves


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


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
        state = _TorchState(group, stateful)
        client = group.clients.cpu
        super().__init__(client, save=state.state_dicts, load=state.load_all, min_nodes=min_nodes)
        if progress := progress_of(self):
            progress.follow(state, shares=True)


class _TorchState(Follower):
    def __init__(self, group: ProcessGroup, stateful: Sequence[Stateful]) -> None:
        self._group, self._stateful = group, stateful
        self._epoch = None if group.clients.is_newcomer else group.clients.cpu.epoch
        # Forward may change these buffers, which are part of the state.
        self._places: list[tuple[torch.nn.Module, str]] = []
        self._at_begin: list[tuple[torch.Tensor, torch.Tensor]] = []

    def state_dicts(self) -> list[Any]:
        """The client is the CPU's, and `load_state_dict` moves the tensors back."""
        states = [thing.state_dict() for thing in self._stateful]
        on_host = map_leaves(lambda _, x: x.cpu() if isinstance(x, torch.Tensor) else x, states)
        return list(on_host)

    def load_all(self, states: list[Any]) -> None:
        if len(states) != len(self._stateful):
            complaint = f"the job has {len(states)} stateful things, but this rank has"
            rank = self._group.rank()
            raise UsageError(f"Elastic on rank {rank}: {complaint} {len(self._stateful)}.", [rank])
        for thing, state in zip(self._stateful, states, strict=True):
            thing.load_state_dict(_like(thing.state_dict(), state))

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
        group.regroup(client)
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

    def resume(self, timeout: Timeout) -> Routine[None]:
        self._group.clients.enter_loop()
        if (epoch := self._group.clients.cpu.epoch) != self._epoch:
            # torch names a group by this count, in which a joiner must agree with the others.
            _world.group_count, self._epoch = 1, epoch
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


def _like(own: Any, state: Any) -> Any:
    """Give the dicts that have arrived the types and attributes of this rank's own.

    A scheduler keeps its milestones in a `Counter`, and a module's dict has the layers' versions.
    """
    if isinstance(own, list) and isinstance(state, list) and len(own) == len(state):
        return list(map(_like, own, state))
    if not (isinstance(own, dict) and isinstance(state, dict)):
        return state
    like = copy.copy(own)
    like.clear()
    for key, value in state.items():
        like[key] = _like(own.get(key), value)
    return like
