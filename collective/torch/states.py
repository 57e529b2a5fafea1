"""Turns `state_dict()`s into values that can travel, and loads them as they were."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from collective.torch.errors import UsageError
from collective.train.nested import map_leaves

# A dict with this key stands for a sparse tensor, such as the momentum of a sparse embedding.
_SPARSE = "collective/sparse"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def save(stateful: Sequence[Stateful]) -> Any:
    return map_leaves(lambda _, leaf: _packed(leaf), [thing.state_dict() for thing in stateful])


def load(stateful: Sequence[Stateful], states: list[Any]) -> None:
    if len(states) != len(stateful):
        complaint = f"the job has {len(states)} stateful things, and this rank {len(stateful)}"
        raise UsageError(f"Elastic on rank {dist.get_rank()}: {complaint}.", [dist.get_rank()])
    for thing, state in zip(stateful, states, strict=True):
        thing.load_state_dict(_unpacked(state, thing.state_dict()))
        if isinstance(thing, torch.optim.Optimizer):
            _lay_out(thing)


def _packed(leaf: Any) -> Any:
    """The client is the CPU's, and `load_state_dict` moves the tensors back."""
    if not isinstance(leaf, Tensor):
        return leaf
    leaf = leaf.cpu()
    return {_SPARSE: [leaf._indices(), leaf._values(), [*leaf.shape]]} if leaf.is_sparse else leaf


def _unpacked(state: Any, own: Any) -> Any:
    """The dicts that have arrived get the types and attributes of this rank's `own`.

    A scheduler keeps its milestones in a `Counter`, and a module's dict has the layers' versions.
    """
    if isinstance(state, list):
        is_alike = isinstance(own, list) and len(own) == len(state)
        return list(map(_unpacked, state, own if is_alike else [None] * len(state)))
    if not isinstance(state, dict):
        return state
    if _SPARSE in state:
        return torch.sparse_coo_tensor(*state[_SPARSE], check_invariants=True)
    own = own if isinstance(own, dict) else {}
    (unpacked := copy.copy(own)).clear()
    for key, value in state.items():
        unpacked[key] = _unpacked(value, own.get(key))
    return unpacked


def _lay_out(optimizer: torch.optim.Optimizer) -> None:
    """Tensors arrive contiguous, but a fused kernel needs moments in their parameter's layout."""
    for parameter, moments in optimizer.state.items():
        for name, x in moments.items() if isinstance(parameter, Tensor) else ():
            is_moment = isinstance(x, Tensor) and not x.is_sparse and x.shape == parameter.shape
            if is_moment and x.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter, dtype=x.dtype).copy_(x)
