"""The CUDA back end against its yardsticks, on one GPU. Every result is checked.

    python benchmarks/gpu.py [kernel] [adds] [gloo] [--mib N] [--rounds N]

kernel  the fused reduction's bandwidth, against a device-to-device copy's
adds    its time, against chained CuPy adds
gloo    an all-reduce between two processes, against Gloo on the same CUDA tensors
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import cupy
import numpy as np
from cupy.cuda import runtime

import collective
from collective.devices import cuda
from collective.devices.cuda import kernels
from collective.devices.cuda.batch import Batch
from collective.formats import Format, Op, numpy_dtype

PARTS = ("kernel", "adds", "gloo")
SHAPES = [(Format.FLOAT32, 2), (Format.FLOAT32, 8), (Format.BFLOAT16, 2), (Format.FLOAT16, 8)]
TARGET = 0.9
REPEATS = 5  # in one timing, so that the GPU never waits for the next launch


def alternate(contenders, rounds):
    """The median of each contender's results. They take turns, after one round to warm up."""
    samples = [[contender() for contender in contenders] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def gpu_seconds(gpu, queue):
    """The time on the GPU of what `queue(batch)` queues."""
    with Batch(gpu, []) as batch, batch.stream(gpu) as stream:
        queue(batch)
        start = stream.record(cupy.cuda.Event())
        for _ in range(REPEATS):
            queue(batch)
        end = stream.record(cupy.cuda.Event())
    return cupy.cuda.get_elapsed_time(start, end) / 1e3 / REPEATS


class Reduction:
    """The sum of `n` arrays of small integers, which every order and format adds exactly."""

    def __init__(self, gpu, format, n, nbytes):
        self.gpu, self.format, self.nbytes = gpu, format, nbytes
        dtype = numpy_dtype(format)
        base = np.arange(nbytes // dtype.itemsize, dtype=np.uint32) % 13
        self.sources = [cupy.asarray((base + k).astype(dtype)) for k in range(n)]
        self.expected = (n * base + sum(range(n))).astype(dtype)
        self.target = cupy.empty_like(self.sources[0])
        cupy.cuda.get_current_stream().synchronize()

    def fused(self, batch):
        *sources, target = (
            kernels.Operand([(array.data.ptr, self.nbytes)], self.format)
            for array in (*self.sources, self.target)
        )
        upload, count = partial(batch.upload, self.gpu), self.target.size
        launch = kernels.reduce(Op.SUM, Format.FLOAT32, count, sources, [target], 1, upload)
        batch.launch(self.gpu, launch, on_host_memory=False)

    def copy(self, batch):
        batch.copy(self.gpu, self.target.data.ptr, self.sources[0].data.ptr, self.nbytes)

    def adds(self, batch):
        cupy.add(*self.sources[:2], out=self.target)
        for source in self.sources[2:]:
            cupy.add(self.target, source, out=self.target)

    def against(self, rival, rounds):
        """The rival's seconds and the fused kernel's, whose result is checked."""
        seconds = alternate(
            [partial(gpu_seconds, self.gpu, f) for f in (rival, self.fused)], rounds
        )
        gpu_seconds(self.gpu, self.copy)
        gpu_seconds(self.gpu, self.fused)
        if self.target.get().tobytes() != self.expected.tobytes():
            sys.exit(f"the fused {self.format.name} sum is wrong")
        return seconds


def compare_kernel(gpu, nbytes, rounds):
    print(f"\nGB/s read and written; the target is {TARGET:.0%} of the copy's")
    print(f"{'dtype':>9} {'inputs':>6} {'copy':>9} {'fused':>9} {'share':>6}")
    for format, n in SHAPES:
        reduction = Reduction(gpu, format, n, nbytes)
        copy, fused = reduction.against(reduction.copy, rounds)
        copy, fused = 2 * nbytes / copy / 1e9, (n + 1) * nbytes / fused / 1e9
        dtype = numpy_dtype(format)
        verdict = "" if fused >= TARGET * copy else "  below the target"
        print(f"{dtype!s:>9} {n:6} {copy:9.1f} {fused:9.1f} {fused / copy:6.0%}{verdict}")


def compare_adds(gpu, nbytes, rounds):
    print(f"\nµs\n{'dtype':>9} {'inputs':>6} {'CuPy':>9} {'fused':>9} {'ratio':>6}")
    for format, n in SHAPES:
        reduction = Reduction(gpu, format, n, nbytes)
        adds, fused = (1e6 * seconds for seconds in reduction.against(reduction.adds, rounds))
        print(f"{numpy_dtype(format)!s:>9} {n:6} {adds:9.1f} {fused:9.1f} {adds / fused:5.2f}x")


def compare_gloo(nbytes, rounds):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        jobs = [json.dumps([rank, port, f"{directory}/store", nbytes, rounds]) for rank in (0, 1)]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        ranks = [subprocess.Popen([sys.executable, __file__, "--rank", j], env=env) for j in jobs]
        try:
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    if any(codes):
        sys.exit("a rank failed")


def run_rank(rank, port, store, nbytes, rounds):
    import torch
    import torch.distributed as dist

    device = f"cuda:{rank % cuda.device_count()}"
    torch.cuda.set_device(device)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    options = {"address": f"127.0.0.1:{port}", "num_nodes": 2, "node_rank": rank}
    with collective.connect(devices=[device], environ=False, **options) as coordinator:
        client = coordinator.client

        def seconds(all_reduce, base):
            tensor = base + rank
            torch.cuda.synchronize()
            client.barrier().wait()
            start = time.perf_counter()
            all_reduce(tensor)
            torch.cuda.synchronize()
            elapsed = time.perf_counter() - start
            if not torch.equal(tensor, 2 * base + 1):
                sys.exit("an all-reduce is wrong")
            return client.all_reduce(elapsed, "max").wait()

        if rank == 0:
            print("\nµs for an in-place float32 sum over 2 processes, on the slower one")
            print(f"{'bytes':>12} {'Gloo':>9} {'ours':>9} {'ratio':>6}")
        for size in sorted({min(size, nbytes) for size in (8, 1 << 16, 1 << 20, 1 << 24, nbytes)}):
            base = (torch.arange(size // 4, device=device) % 1000).float()
            calls = dist.all_reduce, lambda x: client.all_reduce(x, out=x).wait()
            gloo, ours = alternate([partial(seconds, call, base) for call in calls], rounds)
            if rank == 0:
                print(f"{size:12,} {gloo * 1e6:9.0f} {ours * 1e6:9.0f} {gloo / ours:5.2f}x")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all three")
    parser.add_argument("--mib", type=int, default=256, help="the size of one array")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--rank", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        return run_rank(*args.rank)
    if not set(args.parts) <= set(PARTS) or min(args.mib, args.rounds) < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and --mib and --rounds are at least 1")
    try:
        gpu = cuda.open_device(0).gpu
    except collective.ConfigError as error:
        sys.exit(str(error))
    name = runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}, {args.mib} MiB an array, medians of {args.rounds} alternating rounds")
    comparisons = partial(compare_kernel, gpu), partial(compare_adds, gpu), compare_gloo
    for part, compare in zip(PARTS, comparisons, strict=True):
        if part in (args.parts or PARTS):
            sys.stdout.flush()
            compare(args.mib << 20, args.rounds)


if __name__ == "__main__":
    main()
