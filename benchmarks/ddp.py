"""A DistributedDataParallel step on Gloo and on collective, alternating in the same processes.

python benchmarks/ddp.py [--transport auto tcp] [--rounds N] [--json]
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROCESSES = 2
LAYERS, WIDTH = 24, 1024  # 100.8 MB of float32 gradients
BATCH = 8
WARM_STEPS = 2  # DDP settles its buckets in the second step
ROUND_STEPS = 2


def measure(transport: str = "auto", rounds: int = 9) -> dict[str, float]:
    """Seconds per step, each the median round of the slowest rank, and their ratio.

    A step is forward, backward and SGD. `alone` is that step with no DDP and no communication.
    """
    variables = {
        "COLLECTIVE_TRANSPORT": transport,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            subprocess.Popen(
                [sys.executable, __file__, f"--rounds={rounds}", "--worker", str(rank), folder],
                env=os.environ | variables,
            )
            for rank in range(PROCESSES)
        ]
        try:
            if any(worker.wait(900) for worker in workers):
                raise RuntimeError("a process of the DDP benchmark failed")
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        return json.loads(Path(folder, "figures").read_text())


def work(rank: int, folder: str, rounds: int) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    import collective.torch  # noqa: F401

    dist.init_process_group("collective", f"file://{folder}/store", rank=rank, world_size=PROCESSES)
    torch.manual_seed(0)
    network = nn.Sequential()
    for _ in range(LAYERS):
        network.extend([layer := nn.Linear(WIDTH, WIDTH), nn.ReLU()])
        nn.init.kaiming_normal_(layer.weight)  # or gradients would fade into slow subnormals
    groups = {"gloo": dist.new_group(backend="gloo"), "collective": dist.group.WORLD}
    models: dict[str, nn.Module] = {
        name: nn.parallel.DistributedDataParallel(copy.deepcopy(network), process_group=group)
        for name, group in groups.items()
    }
    models["alone"] = network
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=1e-4) for name, m in models.items()}
    x = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(rank))

    def seconds(name: str, steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            optimizers[name].zero_grad()
            models[name](x).square().mean().backward()
            optimizers[name].step()
        slowest = torch.tensor((time.perf_counter() - start) / steps)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    for name in models:
        seconds(name, WARM_STEPS)
    samples = [{name: seconds(name, ROUND_STEPS) for name in models} for _ in range(rounds)]

    # A sum of two has one rounding, so the backends must agree to the bit.
    for gloos, ours, own in zip(*(model.parameters() for model in models.values()), strict=True):
        if not (torch.equal(gloos, ours) and torch.equal(gloos.grad, ours.grad)):
            raise SystemExit("the two backends trained different models")
        if torch.equal(ours.grad, own.grad):
            raise SystemExit("a gradient was not averaged")
    figures = {name: statistics.median(each[name] for each in samples) for name in models}
    figures["ratio"] = figures["gloo"] / figures["collective"]
    figures["gradient_bytes"] = sum(parameter.nbytes for parameter in network.parameters())
    if rank == 0:
        Path(folder, "figures").write_text(json.dumps(figures))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--transport", nargs="+", choices=["auto", "shm", "tcp"], default=["auto", "tcp"]
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.worker:
        return work(int(arguments.worker[0]), arguments.worker[1], arguments.rounds)
    for transport in arguments.transport:
        figures = measure(transport, arguments.rounds)
        if arguments.json:
            print(json.dumps({"transport": transport, **figures}))
            continue
        times = (f"{name} {1e3 * figures[name]:.0f} ms" for name in ("gloo", "collective", "alone"))
        print(
            f"DDP step, {figures['gradient_bytes'] / 1e6:.0f} MB, transport={transport}: "
            f"{', '.join(times)}: {figures['ratio']:.2f}x as fast as Gloo"
        )


if __name__ == "__main__":
    main()
