"""Runs a test's body in several processes, forked from a server that has imported torch."""

import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 60
# torch 2.13 has renamed these.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_PRELOADED = [__name__, "collective.torch", "pytest", "torch._dynamo", "torch.distributed.fsdp"]


def context(preload=_PRELOADED):
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(preload)
    return forking


def join(folder, rank, size, timeout=PATIENCE, backend="collective"):
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group(backend, f"file://{folder}/store", **options)


def on_ranks(size, *, joined=True, **variables):
    """The body gets `rank` in a default group, or if not `joined` also `size` and a `folder`."""

    def decorate(body):
        def test(**parameters):
            with tempfile.TemporaryDirectory() as folder:
                place = body.__module__, body.__name__, parameters
                _run(size, (*place, size, joined, variables, folder))

        functools.update_wrapper(test, body)
        # pytest would take all of the body's arguments for fixtures, and not only its parameters.
        test.body = test.__dict__.pop("__wrapped__")
        parameters = list(inspect.signature(body).parameters.values())[1 if joined else 3 :]
        test.__signature__ = inspect.Signature(parameters)
        return test

    return decorate


def _run(size, arguments):
    forking = context()
    pipes = [forking.Pipe(duplex=False) for _ in range(size)]
    processes = [
        forking.Process(target=_rank, args=(rank, pipe[1], *arguments))
        for rank, pipe in enumerate(pipes)
    ]
    try:
        for process, (_, writer) in zip(processes, pipes, strict=True):
            process.start()
            writer.close()
        deadline = time.monotonic() + 1.5 * PATIENCE
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        codes = [process.exitcode for process in processes]
        for process in processes:
            if process.is_alive():
                process.kill()
    reports = [_report(reader) for reader, _ in pipes]
    assert not any(reports), "\n".join(
        f"rank {r}: {text}" for r, text in enumerate(reports) if text
    )
    assert codes == [0] * size, f"exit codes by rank, None for one that hung: {codes}"


def _report(reader):
    with reader:
        try:
            return reader.recv() if reader.poll() else None
        except EOFError:
            return None


def _rank(rank, pipe, module, name, parameters, size, joined, variables, folder):
    faulthandler.dump_traceback_later(1.4 * PATIENCE)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    body = getattr(importlib.import_module(module), name).body
    try:
        try:
            if joined:
                join(folder, rank, size)
                body(rank, **parameters)
            else:
                body(rank, size, folder, **parameters)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    except BaseException:
        pipe.send(traceback.format_exc()[-20_000:])
        sys.exit(1)


def numbers(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by rank and by place."""
    return (torch.arange(torch.Size(shape).numel()).view(shape) % 23 + 3 * rank + 1).to(dtype)


def same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
