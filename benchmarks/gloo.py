"""Gloo's group and its all-reduce, without MPI. torch is imported on first use."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np


@contextlib.contextmanager
def started_gloo(folder: str, rank: int, size: int) -> Iterator[None]:
    """The ranks meet in a folder that they all see."""
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=size)
    yield
    dist.barrier()
    dist.destroy_process_group()


def gloo_sum(x: np.ndarray) -> Callable[[], object]:
    """Return a call that sums `x` in place."""
    import torch
    import torch.distributed as dist

    tensor = torch.from_numpy(x)
    return lambda: dist.all_reduce(tensor)
