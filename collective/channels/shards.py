"""Where the local shards of torch's DTensors lie in the whole tensors. Nothing is gathered."""

import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from collective.caches import Cache, footprint
from collective.signals import reraise_from_handler


class Box(NamedTuple):
    """A block of `shape`, at `offsets` in the whole tensor, and at `local` in the shard."""

    offsets: tuple[int, ...]
    local: tuple[int, ...]
    shape: tuple[int, ...]


# A run has its offset in the whole tensor, its offset in the shard, and its length.
_Runs = list[tuple[int, int, int]]

_known_runs = Cache[tuple[Any, ...], _Runs]()
_turns = weakref.WeakKeyDictionary[Any, dict[str, Iterator[int]]]()


def is_sharded(value: Any) -> bool:
    """Return whether it is a DTensor, without importing torch."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class Publishers:
    """The ranks that publish some DTensors together. This one has `index` among `count`.

    They are the ranks of the largest mesh, of which the others must be slices. Raises ValueError.
    """

    def __init__(self, tensors: list[Any]) -> None:
        meshes = {id(tensor.device_mesh): tensor.device_mesh for tensor in tensors}
        self._ranks = {key: mesh.mesh.flatten().tolist() for key, mesh in meshes.items()}
        self._mesh = max(meshes.values(), key=lambda mesh: mesh.size())
        everybody = sorted(self._ranks[id(self._mesh)])
        if any(not set(ranks) <= set(everybody) for ranks in self._ranks.values()):
            raise ValueError("value: its DTensors lie on meshes of which none holds all the ranks")
        if any(mesh.get_coordinate() is None for mesh in meshes.values()):
            raise ValueError("value: this rank is not in the mesh of its DTensors")
        self.index, self.count = everybody.index(self._mesh.get_rank()), len(everybody)
        self._first = everybody[0]

    def next_turn(self, topic: str) -> int:
        """Count this mesh's publications to a topic, which is alike on all of its ranks."""
        turns = _turns.setdefault(self._mesh.get_group(0), {})
        return next(turns.setdefault(topic, itertools.count()))

    def boxes(self, tensor: Any) -> list[Box]:
        """Return what this rank publishes of a tensor. Of equal replicas, only one does."""
        mesh, placements = tensor.device_mesh, tuple(tensor.placements)
        if any(each.is_partial() for each in placements):
            raise ValueError("value: a DTensor is a partial sum; call redistribute() on it first")
        places = zip(placements, mesh.get_coordinate(), strict=True)
        is_replica = any(each.is_replicate() and place for each, place in places)
        if is_replica or self._first not in self._ranks[id(mesh)]:
            return []
        try:
            axes = [_runs(tensor, axis) for axis in range(tensor.ndim)]
        except RuntimeError as error:
            reraise_from_handler(error)
            raise ValueError(f"value: a DTensor's placements are not understood: {error}") from None
        if tuple(sum(run[2] for run in runs) for runs in axes) != tensor.to_local().shape:
            raise ValueError("value: a DTensor's local shard is not the size that its mesh gives")
        return [
            Box(*(tuple(run[field] for run in runs) for field in range(3)))
            for runs in itertools.product(*axes)
        ]


def _runs(tensor: Any, axis: int) -> _Runs:
    """Return this rank's runs along an axis.

    torch itself cuts up the axis's indexes, which it does without a word to the other ranks.
    """
    import torch
    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh, ndim, length = tensor.device_mesh, tensor.ndim, tensor.shape[axis]
    own = [
        p if getattr(p, "dim", None) in (axis, axis - ndim) else Replicate()
        for p in tensor.placements
    ]
    if all(each.is_replicate() for each in own):
        return [(0, 0, length)] * bool(length)
    key = tuple(mesh.shape), tuple(mesh.get_coordinate()), tuple(own), length
    if (runs := _known_runs.get(key)) is None:
        whole = torch.arange(length).reshape([length if n == axis else 1 for n in range(ndim)])
        shard = distribute_tensor(whole, mesh, own, src_data_rank=None).to_local()
        indexes = shard.flatten().cpu().numpy()
        starts = [*np.flatnonzero(np.diff(indexes, prepend=-2) != 1).tolist(), indexes.size]
        runs = [(int(indexes[at]), at, end - at) for at, end in itertools.pairwise(starts)]
        _known_runs.put(key, runs, footprint(key, runs))
    return runs
