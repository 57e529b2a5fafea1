"""Where the local shards of torch's DTensors lie in the whole tensors. Nothing is gathered."""

import itertools
import secrets
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from collective.caches import Cache, footprint


class Box(NamedTuple):
    """A block of `shape`, at `offsets` in the whole tensor, and at `local` in the shard."""

    offsets: tuple[int, ...]
    local: tuple[int, ...]
    shape: tuple[int, ...]


# A run has its offset in the whole tensor, its offset in the shard, and its length.
_Runs = list[tuple[int, int, int]]

_known_runs = Cache[tuple[Any, ...], _Runs]()
# Each mesh is known by its first process group, and has an id and each topic's count of turns.
_meshes = weakref.WeakKeyDictionary[Any, tuple[int, dict[str, Iterator[int]]]]()


def is_sharded(value: Any) -> bool:
    """Return whether it is a DTensor, without importing torch."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_shard(leaf: Any) -> Any:
    """Return a DTensor's shard, and anything else as it is. It is an `unwrap` for `flatten`."""
    if not is_sharded(leaf):
        return leaf
    if any(each.is_partial() for each in leaf.placements):
        raise ValueError("a DTensor is a partial sum; call redistribute() on it first")
    return leaf.detach().to_local()


def unsharded(leaf: Any) -> Any:
    """This `unwrap` refuses a DTensor."""
    if is_sharded(leaf):
        raise ValueError("only publish takes a DTensor; use a whole tensor, as from full_tensor()")
    return leaf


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
        fresh = 1 + secrets.randbits(53), dict[str, Iterator[int]]()
        self.mesh_id, self._turns = _meshes.setdefault(self._mesh.get_group(0), fresh)

    def next_turn(self, topic: str) -> int:
        """Count this mesh's publications to a topic, which is alike on all of its ranks."""
        return next(self._turns.setdefault(topic, itertools.count()))

    def boxes(self, tensor: Any) -> list[Box]:
        """Return what this rank publishes of a tensor. Of equal replicas, only one does."""
        mesh, placements = tensor.device_mesh, tuple(tensor.placements)
        places = zip(placements, mesh.get_coordinate(), strict=True)
        is_replica = any(each.is_replicate() and place for each, place in places)
        if is_replica or self._first not in self._ranks[id(mesh)]:
            return []
        axes = [_runs(tensor, axis) for axis in range(tensor.ndim)]
        if tuple(sum(run[2] for run in runs) for runs in axes) != tensor.to_local().shape:
            raise ValueError("value: a DTensor's local shard is not the size that its mesh gives")
        return [
            Box(*(tuple(run[field] for run in runs) for field in range(3)))
            for runs in itertools.product(*axes)
        ]


def _runs(tensor: Any, axis: int) -> _Runs:
    """Return this rank's runs along an axis, which the mesh's axes cut up from the first on.

    torch's `distribute_tensor` would work that out on the mesh's GPU, and so wait for its stream.
    """
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    mesh, length, cuts = tensor.device_mesh, tensor.shape[axis], []
    for each, count, place in zip(
        tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if type(each) not in (Shard, _StridedShard):
            if not each.is_replicate():
                raise ValueError(f"value: a DTensor has the unknown placement {each!r}")
        elif each.dim % tensor.ndim == axis:
            cuts.append((getattr(each, "split_factor", 1), count, place))
    if not cuts:
        return [(0, 0, length)] * bool(length)
    if (runs := _known_runs.get(key := (length, *cuts))) is None:
        indexes = np.arange(length)
        # A strided shard has its share of each of several stripes, and a plain one has one stripe.
        for stripes, count, place in cuts:
            shares = [_chunk(_chunk(indexes, stripes, n), count, place) for n in range(stripes)]
            indexes = np.concatenate(shares)
        starts = [*np.flatnonzero(np.diff(indexes, prepend=-2) != 1).tolist(), indexes.size]
        runs = [(int(indexes[at]), at, end - at) for at, end in itertools.pairwise(starts)]
        _known_runs.put(key, runs, footprint(key, runs))
    return runs


def _chunk(indexes: Any, count: int, place: int) -> Any:
    """As with `torch.chunk`, the last ones may be short or empty."""
    size = -(-len(indexes) // count)
    return indexes[place * size : (place + 1) * size]
