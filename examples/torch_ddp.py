"""An ordinary DistributedDataParallel script, but for the backend's name.

torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(rank)
    for step in range(301):
        x = torch.randn(32, 8, generator=data)
        loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2] + x[:, 2:3])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step:3}  loss {mean:.4f}")

    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.all_gather_single(everyones := torch.empty(size, len(own)), own)
    if not (everyones == own).all():
        raise SystemExit("the ranks' weights differ")
    if rank == 0:
        print(f"{size} ranks hold the same weights")


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("collective")
    try:
        main()
    finally:
        dist.destroy_process_group()
