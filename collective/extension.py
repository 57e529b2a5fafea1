"""What code that is built on the runtime may use, besides the public interface.

`collective.train`, `collective.torch`, `collective.ray` and the commands reach the runtime's
internals through this module alone. It is not stable: any release may change it. Importing it
imports neither CuPy nor torch.

Calls:
    `chain` makes one `Work` of a generator of calls (`Steps`), under names from `reserved`. The
    functions below do to a client or a `Work` what their public methods cannot. From
    `MIN_DIRECT_BYTES`, a message may go from GPU to GPU.

Arrays:
    A `Device`, from `device_named` or `device_of`, views, allocates and copies an `Array`. `Arrays`
    adds up weighted `Term`s, in the dtype that `wide` gives. `NAMES` holds the dtypes that can be
    reduced, `CODES` those and the float8 types, and `native` puts one in this machine's byte order.
    On a GPU a float8 type has a stand-in, and `stood_for` gives the real one.
    `split` cuts a length into shares.

Arguments:
    `dtype_of`, `compression_name`, `checked_weight` and `is_tensor` read what users pass, and
    `check_expansion` refuses a value that is too deep or too large to walk. `flatten` takes a value
    apart as a call does. `BY_TYPE` holds the classes that were given to `register_type`.

Signals:
    `reraise_from_handler`, `has_handler_since`, `cached_property`, `start_thread`, a `Pool` of
    threads and a `SleepingLatch` let a handler interrupt anywhere, as `signals.py` describes.

Starting a job:
    A `BootstrapStore`, such as `TorchBootstrap`, lets nodes meet without an address, and
    `host_of_store` says where a store of torch's is. `place_node` reads the launcher's variables,
    and `share_of_gpus` divides a host's GPUs. `serve` runs an orchestrator, and
    `parse_address` reads an `Address`. `is_success` says whether an exception is an ordinary end.

Diagnosis:
    `query_status` puts a `Question` to the jobs of an orchestrator, and `query_local` to this
    user's on this host. `set_role` says what a node is to the code that started it.
    `has_compiled_core`, `require_tls`, `count_gpus`, `describe_gpu` and `cupy_advice` say what a
    machine offers.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from collective.actors.messages import Raised
from collective.actors.node import has_compiled_core
from collective.actors.pool import Pool
from collective.actors.reporter import Question
from collective.address import Address, parse_address
from collective.calls.call import Call, Control
from collective.calls.chain import Chain, Steps, reserved
from collective.calls.receive import Receive
from collective.client import Client
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.launch.placement import place_node
from collective.cluster.launch.torch_bootstrap import TorchBootstrap
from collective.cluster.launch.torch_stores import host_of_store
from collective.cluster.local.jobs import query_local
from collective.cluster.orchestrator.service import query_status, serve
from collective.devices.arrays import Arrays, Term, wide
from collective.devices.base import Array, Device, is_tensor
from collective.devices.choice import device_named, device_of, share_of_gpus
from collective.devices.cpu import CPU
from collective.devices.cuda import describe as describe_gpu
from collective.devices.cuda import device_count as count_gpus
from collective.devices.cuda.advice import for_cupy as cupy_advice
from collective.formats import CODES, NAMES, dtype_of, native, stood_for
from collective.latch import SleepingLatch
from collective.planning.arithmetic import compression_name
from collective.planning.flow import split
from collective.requests.control import Query
from collective.requests.mismatch import Mismatch, agree_on
from collective.requests.point_to_point import MIN_DIRECT_BYTES, Recv, Send
from collective.requests.reduction import checked_weight
from collective.requests.request import Description, RankContext, Request
from collective.scope import is_success
from collective.signals import (
    cached_property,
    has_handler_since,
    reraise_from_handler,
    start_thread,
)
from collective.startup import Coordinator
from collective.transport.arena import Arena
from collective.transport.tls import require as require_tls
from collective.values.expansion import check_expansion
from collective.values.registry import BY_TYPE
from collective.values.tree import flatten
from collective.work import Work

T = TypeVar("T")


def chain(client: Client, kind: str, steps: Steps[T]) -> Work[T]:
    """Make one `Work` of a generator of the client's calls. `calls/chain.py` has the rules."""
    return Chain(client._queue, kind, steps)


def open_view(
    client: Client, key: object, ranks: Sequence[int], devices: Sequence[str]
) -> Work[Client]:
    """Get a client in a group of these `ranks` of the job, without a word to any other rank.

    `client` is the job's own, and its node's only one. Each member passes the same `ranks`, their
    `devices` in the group, and a `key` of plain data that is new for these ranks in this epoch.
    `protocol/group.py` says how such a group stands apart.
    """
    queue = client._queue
    device = device_named(devices[ranks.index(client.rank)])
    return client._system.open_view(queue, queue.group.view(key, ranks, devices), device)


def break_group(client: Client, error: BaseException) -> None:
    """Break the client's group and blame this rank, whose calls no longer match the others'."""
    queue = client._queue
    queue.fast_path = None
    queue.outlets.to_coordinator(Raised(queue.group, [queue.rank], error))


def set_default_timeout(client: Client, seconds: float) -> None:
    """Set the time-out of the client's later calls that name none."""
    client._queue.timeout = seconds


def is_whole_job(client: Client) -> bool:
    return client._queue.group.is_world


def is_broken(client: Client) -> bool:
    return client._queue.fault is not None


def has_joined(client: Client) -> bool:
    """Return whether the client's node entered a running job, with `join=True`."""
    return client._system.config.join


def count_joiners(client: Client, timeout: float) -> Work[int]:
    """Count the nodes that wait to join just now, which no other rank has to do as well."""
    # The orchestrator fixes its answers only for the current epoch.
    request = "joiners", lambda: (-1, 0, 0)
    return client._queue.submit(Query, request, None, timeout, Control, "joiners")


def is_on_one_host(client: Client) -> bool:
    return len(client._queue.group.setting.topology.hosts) == 1


def ranks_by_host(client: Client) -> list[list[int]]:
    hosts = client._queue.group.setting.topology.hosts
    return [[rank for node in host for rank in node] for host in hosts]


def stand_by(client: Client, seconds: float) -> None:
    """Have the node's executor leave all calls to this thread, which will wait within `seconds`.

    That ends with any wait, with 0, or if this thread stops computing.
    The calls keep most of their time-outs.
    """
    queue = client._queue
    if (fast_path := queue.fast_path) and (engine := fast_path._plans.engine):
        engine.stand_by(min(seconds, queue.timeout / 4))


def set_role(coordinator: Coordinator, role: str) -> None:
    """Have `collective status` show these few words beside the node."""
    coordinator._system.reporter.role = role


def refuse(client: Client, method: str, error: Exception) -> Work[Any]:
    """Make a collective that keeps its place in the order, and fails because of `error`.

    It raises `UsageError` on this rank, and `MismatchError` on the others.
    """

    class Refused(Request):
        call = method

        def __init__(self, context: RankContext) -> None:
            raise error

    return client._queue.submit(Refused, ())


def send_from(client: Client, device: Device, x: Any, dst: int, tag: int) -> Work[Any]:
    """Make a `send` without a time-out, of a value on another device than the client's."""
    return client._queue.submit(Send, (x, dst, tag, device), None, math.inf, Call)


def recv_into(client: Client, device: Device, out: Any, src: int | None, tag: int) -> Work[Any]:
    """Make such a `recv`. It must not be awaited, since it cannot be cancelled."""
    return client._queue.submit(Recv, (src, tag, out, device), None, math.inf, Receive, "recv")


def count_ipc_bytes_in(client: Client, other: Client) -> None:
    """Have the client's `cuda_ipc_bytes` show in the other's stats instead."""
    client._queue.ipc_stats = other._queue.stats


def why_staged(client: Client) -> dict[int, str]:
    """Return why GPU data passes through the host, for each of its nodes with which it does."""
    return client._queue.plans.direct.refused.copy()


def restart_clock(call: Any) -> None:
    """Give a client's `send` or `recv` the client's default time-out, counted from now."""
    call.started, call.timeout = time.monotonic(), call.queue.timeout


def hurry(work: Work[Any]) -> bool:
    """Drive a small call on this thread for a moment, and return whether it is done."""
    return work._hurry()


def error_of(work: Work[Any]) -> BaseException | None:
    """Return the error that the work has ended with, if any, without raising it."""
    return work._error


def complete(work: Work[Any], value: object) -> None:
    """End a plain `Work()` of the caller's own making."""
    work._complete(value)


def when_done(work: Work[Any], callback: Callable[[], None]) -> None:
    """Run `callback` once the work is done, with less delay than `add_done_callback` has.

    It must neither block nor raise. It runs on the thread that ends the work, or on the callback
    thread in place of the main one, where Ctrl-C could interrupt it.
    """
    main = threading.main_thread()
    work._listen(
        lambda: work._defer(callback) if threading.current_thread() is main else callback()
    )


def require_equal(method: str, what: str, claims: Sequence[str], sites: Sequence[str]) -> None:
    """Raise the usual `MismatchError` unless all ranks make the same claim about `what`.

    `sites` holds each rank's `file:line`.
    """
    ranks = [Description(method, site=site) for site in sites]
    try:
        agree_on(ranks, what, claims)
    except Mismatch as mismatch:
        raise mismatch.error(method, ranks) from None


def arrays_for(device: Device, views: Iterable[Array]) -> Arrays:
    """Return operations that work on the device's GPU if any of `views` lies there."""
    if all(isinstance(view, np.ndarray) for view in views):
        return Arrays(device)
    from collective.devices.cuda.arrays import GpuArrays

    return GpuArrays(device)


def instruction_set() -> str:
    """Return the instruction set that the compiled core's kernels use. There must be a core."""
    from collective._core import instruction_sets

    return instruction_sets()[0]


def check_shared_memory() -> None:
    """Raise `OSError` if this machine cannot make the memory that nodes share."""
    Arena().close()
