"""A DistributedDataParallel step on Gloo and on collective: `ddp.py ROUNDS`, as a job's node."""

import copy
import json
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import collective.torch
from benchmarks.timing import Contender, race, repeating

LAYERS, WIDTH = 24, 1024  # 100.8 MB of float32 gradients
BATCH = 8


def steps(judge: collective.Client, rounds: int, **options: bool) -> dict[str, float]:
    """A step is forward, backward and SGD. "free" is DDP with a hook that sends nothing."""
    torch.manual_seed(0)
    network = nn.Sequential()
    for _ in range(LAYERS):
        network.extend([layer := nn.Linear(WIDTH, WIDTH), nn.ReLU()])
        nn.init.kaiming_normal_(layer.weight)  # or gradients would fade into slow subnormals
    groups = {"gloo": dist.new_group(backend="gloo"), "ours": None, "free": None}
    models = {
        name: nn.parallel.DistributedDataParallel(
            copy.deepcopy(network), process_group=group, **options
        )
        for name, group in groups.items()
    }
    models["free"].register_comm_hook(None, noop_hook)
    x = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(judge.rank))

    def stepping(model: nn.Module) -> Contender:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

        def step() -> None:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        repeating(step)(2)  # DDP rebuilds its buckets in the second
        return Contender(repeating(step), lambda: True)

    contenders = {name: stepping(model) for name, model in models.items()}
    # A sum of two has one rounding, so the backends must agree to the bit.
    for gloos, ours, own in zip(*(model.parameters() for model in models.values()), strict=True):
        if not (torch.equal(gloos, ours) and torch.equal(gloos.grad, ours.grad)):
            raise SystemExit("the two backends trained different models")
        if torch.equal(ours.grad, own.grad):
            raise SystemExit("a gradient was not averaged")
    return race(judge, contenders, rounds)


def main(rounds: int) -> None:
    torch.set_num_threads(1)
    with collective.connect() as coordinator, tempfile.TemporaryDirectory() as folder:
        judge = coordinator.client
        store = judge.broadcast(os.path.join(folder, "store") if judge.is_main else None).wait()
        place = {"rank": judge.rank, "world_size": judge.world_size}
        dist.init_process_group("collective", f"file://{store}", **place)
        for view in False, True:
            figures = steps(judge, rounds, gradient_as_bucket_view=view)
            if judge.is_main:
                print(json.dumps(figures), flush=True)
        dist.destroy_process_group()
        judge.barrier().wait()


if __name__ == "__main__":
    main(int(sys.argv[1]))
