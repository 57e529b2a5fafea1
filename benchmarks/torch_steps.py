"""Training steps on Gloo, on collective and with no communication, as one of a job's two nodes.

    collective run --nodes 2 -m benchmarks.torch_steps 11 fully_shard

A step is forward, backward and SGD. Rank 0 prints a line of JSON for each row, with each
contender's seconds for one step. "free" is the contender that does not communicate.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, schedules
from torch.distributed.tensor import DTensor

import collective
from benchmarks import torch_job
from benchmarks.timing import Contender, chosen, race, repeating

# DDP's network has 100.8 MB of float32 gradients.
LAYERS, LAYER_WIDTH, BATCH = 24, 1024, 8
# The transformer has 3.2 million parameters. A rank's batch, or a microbatch, has 128 tokens.
BLOCKS, WIDTH, HEADS = 4, 256, 4
BATCH_SHAPE = 4, 32, WIDTH
MICROBATCHES = 4


class Trainer:
    """Counts the steps of one contender's model. `backward` computes its gradients."""

    def __init__(self, model: nn.Module, backward: Callable[[], object]) -> None:
        self.model, self.backward, self.steps = model, backward, 0
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step(self) -> None:
        self._optimizer.zero_grad()
        self.backward()
        self._optimizer.step()
        self.steps += 1

    def weights(self) -> list[Tensor]:
        return [_local(each) for each in self.model.parameters()]

    def gradients(self) -> list[Tensor]:
        return [_local(each.grad) for each in self.model.parameters()]

    def is_sane(self) -> bool:
        """NaNs, subnormals or a model of zeros would change the speed of the arithmetic."""
        sizes = (each.abs() for each in self.weights() + self.gradients())
        tiny = torch.finfo(torch.float32).tiny
        return all(
            each.isfinite().all() and each.any() and not ((each > 0) & (each < tiny)).any()
            for each in sizes
        )


def _local(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _blocks() -> list[nn.Module]:
    torch.manual_seed(0)
    block = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True, norm_first=True)
    return [block(WIDTH, HEADS, 4 * WIDTH) for _ in range(BLOCKS)]


def ddp(group: dist.ProcessGroup, free: bool, view: bool = False) -> Trainer:
    torch.manual_seed(0)
    network = nn.Sequential()
    for _ in range(LAYERS):
        network.extend([layer := nn.Linear(LAYER_WIDTH, LAYER_WIDTH), nn.ReLU()])
        # With the default weights, gradients would fade into slow subnormals.
        nn.init.kaiming_normal_(layer.weight)
    model = nn.parallel.DistributedDataParallel(
        network, process_group=group, gradient_as_bucket_view=view
    )
    if free:
        model.register_comm_hook(None, noop_hook)
    x = _random(group.rank(), BATCH, LAYER_WIDTH)
    return Trainer(model, lambda: model(x).square().mean().backward())


class _LocalCopy:
    """Stands in for FSDP's all-gather and reduce-scatter, with this rank's numbers as the peer's.

    torch's "fake" backend would not do, because it may leave an output uninitialized.
    """

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return torch.empty(*size, **options)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        # FSDP's all-gather is in place, so this rank's half of its output is there already.
        if output_tensor.numel() > input_tensor.numel():
            output_tensor.chunk(2)[1 - group.rank()].copy_(input_tensor)
        else:
            output_tensor.copy_(input_tensor.chunk(2)[group.rank()])


def sharded(group: dist.ProcessGroup, free: bool) -> Trainer:
    blocks, mesh = _blocks(), DeviceMesh.from_group(group, "cpu")
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, WIDTH))
    local: Any = _LocalCopy()
    for module in *blocks, model:
        fully_shard(module, mesh=mesh)
        assert isinstance(module, FSDPModule)
        if free:
            module.set_custom_all_gather(local)
            module.set_custom_reduce_scatter(local)
    x, target = _random(group.rank(), 2, *BATCH_SHAPE)
    return Trainer(model, lambda: (model(x) - target).square().mean().backward())


def pipeline(group: dist.ProcessGroup, free: bool) -> Trainer:
    rank, half = group.rank(), BLOCKS // 2
    model = nn.Sequential(*_blocks()[rank * half : (rank + 1) * half])
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, MICROBATCHES, nn.functional.mse_loss)
    x, target = _random(0, 2, MICROBATCHES, *BATCH_SHAPE).flatten(1, 2)
    step = partial(schedule.step, target=target) if rank else partial(schedule.step, x)
    # The stages tell each other their shapes in the first step.
    step()
    if not free:
        return Trainer(model, step)
    # Stage 1 receives activations, and stage 0 the gradients of a mean.
    received = _random(1, *BATCH_SHAPE)
    received /= 1 if rank else received.numel()

    def receive_locally(ops: list[dist.P2POp], desc: str | None = None) -> list[dist.Work]:
        for op in ops:
            if op.op is dist.irecv:
                op.tensor.data.copy_(received)
        return []

    def step_alone() -> None:
        with mock.patch.object(schedules, "_batch_p2p", receive_locally):
            step()

    return Trainer(model, step_alone)


ROWS: dict[str, Callable[[dist.ProcessGroup, bool], Trainer]] = {
    "ddp": ddp,
    "ddp_bucket_view": partial(ddp, view=True),
    "fully_shard": sharded,
    "pipeline": pipeline,
}


def steps(
    judge: collective.Client, groups: torch_job.Groups, row: str, rounds: int
) -> dict[str, float]:
    gloo, ours = (ROWS[row](groups[name], False) for name in ("gloo", "ours"))
    trainers = {"gloo": gloo, "ours": ours, "free": (free := ROWS[row](groups["ours"], True))}
    for trainer in trainers.values():
        # DDP rebuilds its buckets in the second step.
        repeating(trainer.step)(2)
    if any(map(torch.equal, ours.gradients(), free.gradients())):
        raise SystemExit(f"{row}: a gradient owes nothing to the other rank")
    contenders = {name: Contender(repeating(t.step), t.is_sane) for name, t in trainers.items()}
    times = race(judge, contenders, rounds)
    for trainer in gloo, ours:
        repeating(trainer.step)(max(gloo.steps, ours.steps) - trainer.steps)
    # A sum of two has one rounding, so the backends must agree to the bit.
    for numbers in Trainer.weights, Trainer.gradients:
        if not all(map(torch.equal, numbers(gloo), numbers(ours))):
            raise SystemExit(f"{row}: the two backends trained different models")
    if not all(trainer.is_sane() for trainer in trainers.values()):
        raise SystemExit(f"{row}: a model ended with NaNs, subnormals or zeros")
    return times


def main() -> None:
    arguments = torch_job.parser(__doc__, list(ROWS)).parse_args()
    rows = chosen(list(ROWS), arguments.only)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    with torch_job.job() as (judge, groups):
        for row in rows:
            torch_job.report(judge, row=row, **steps(judge, groups, row, arguments.rounds))


if __name__ == "__main__":
    main()
