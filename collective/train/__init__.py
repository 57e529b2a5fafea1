"""What a training loop needs, built on the client's calls."""

from collective.train.accumulator import GradientAccumulator
from collective.train.assignment import assign_buckets
from collective.train.diloco import DiLoCo
from collective.train.elastic import Elastic
from collective.train.main_rank import on_main, print_main
from collective.train.reducer import GradientReducer
from collective.train.sharding import lockstep, rank_seed, shard_batch, shard_indices
from collective.train.sparse import SparseRows
from collective.train.state import sync_state

__all__ = [
    "DiLoCo",
    "Elastic",
    "GradientAccumulator",
    "GradientReducer",
    "SparseRows",
    "assign_buckets",
    "lockstep",
    "on_main",
    "print_main",
    "rank_seed",
    "shard_batch",
    "shard_indices",
    "sync_state",
]
