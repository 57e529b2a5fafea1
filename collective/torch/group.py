"""The `ProcessGroup`: torch's method names and signatures, over `moves` and `reductions`."""

# Each method takes all of torch's overloads at once, which its stubs cannot express.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from collective.extension import Pool, refuse, reraise_from_handler, restart_clock
from collective.torch import moves, reductions, turns
from collective.torch.clients import Clients
from collective.torch.errors import UsageError
from collective.torch.moves import Started
from collective.torch.options import CallOptions, read_options
from collective.torch.work import TorchWork

NAME = "collective"
# A future's callback may wait for another future, so each may need a thread. They start on demand.
_MAX_CALLBACK_THREADS = 256


def _in_place(start: Callable[..., Started], order: str) -> Callable[..., TorchWork]:
    """Make a method of `(tensors, options)`, whose tensors may be one or a list."""

    def method(self: "ProcessGroup", tensors: Any, *given: Any, **named: Any) -> TorchWork:
        tensors = _listed(tensors)
        return self._start(start, read_options(order, given, named), tensors, tensors, tensors)

    return method


def _out_of_place(start: Callable[..., Started], order: str = "") -> Callable[..., TorchWork]:
    """Make a method of `(outputs, inputs, options)`.

    Each side is a list of tensors, or of lists by rank. An overload with a bare tensor on either
    side stands for lists of one.
    """

    def method(
        self: "ProcessGroup", outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> TorchWork:
        if isinstance(inputs, torch.Tensor) or isinstance(outputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        options = read_options(order, given, named)
        results = [x for row in outputs for x in row] if _is_nested(outputs) else outputs
        # This rank's own tensor chooses the device. In a scatter, that is the output.
        own = inputs if inputs and not _is_nested(inputs) else results
        return self._start(start, options, own, results, outputs, inputs)

    return method


class ProcessGroup(dist.ProcessGroup):
    """The group that `init_process_group("collective")` and `new_group` make.

        work = torch.distributed.all_reduce(tensor, async_op=True)

    torch calls its methods, from Python and from C++. Making one waits for all of its ranks.

    Args:
        store: torch's store, through which the ranks meet.
        rank: This process's rank in the group.
        size: The number of ranks.
        timeout: How long the ranks may take to meet, and then each call.

    Raises:
        ConfigError: A `COLLECTIVE_<NAME>` variable is invalid, or differs between the ranks.
        CollectiveTimeoutError: A rank has not arrived in time.
    """

    # It also answers for the C++ `Backend` that a group in Python cannot have.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._clients = Clients(store, rank, size, timeout.total_seconds())
        self._threads = Pool(_MAX_CALLBACK_THREADS, "collective-future")
        self._count = 0
        self._in_flight: dict[int, TorchWork] = {}
        self._coalescing: list[TorchWork] | None = None

    allreduce = _in_place(reductions.all_reduce, "op")
    allreduce_coalesced = _in_place(reductions.all_reduce_coalesced, "op")
    reduce = _in_place(reductions.reduce, "root op")
    broadcast = _in_place(moves.broadcast, "root")
    reduce_scatter = _out_of_place(reductions.reduce_scatter, "op")
    reduce_scatter_single = _out_of_place(reductions.reduce_scatter_single, "op")
    allgather = _out_of_place(moves.all_gather)
    allgather_coalesced = _out_of_place(moves.all_gather_coalesced)
    all_gather_single = _out_of_place(moves.all_gather_single)
    gather = _out_of_place(moves.gather, "root")
    scatter = _out_of_place(moves.scatter, "root")
    alltoall = _out_of_place(moves.all_to_all)

    def all_to_all_single(
        self, out: Any, x: Any, out_sizes: Any, sizes: Any, *given: Any, **named: Any
    ) -> TorchWork:
        options = read_options("", given, named)
        return self._start(moves.all_to_all_single, options, [x], [out], out, x, out_sizes, sizes)

    def barrier(self, *given: Any, **named: Any) -> TorchWork:
        """Like Gloo's barrier, this also waits for this rank's earlier collectives."""
        earlier = list(self._in_flight.values())
        options = read_options("", given, named)
        return self._start(moves.barrier, options, [], [], earlier=earlier)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Wait in a plain barrier, since every barrier names all the ranks that are late."""
        self.barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout).wait()

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> TorchWork:
        return self._message(moves.send, tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> TorchWork:
        return self._message(moves.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> TorchWork:
        return self._message(moves.recv, tensors, None, tag)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    all_gather_single_coalesced = allgather_into_tensor_coalesced = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: Any) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: Any) -> TorchWork:
        works, self._coalescing = self._coalescing or [], None
        return TorchWork(None, lambda: [work.wait() for work in works], [], self._threads, works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._clients.set_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        self._clients.close()
        self._release()

    def abort(self) -> None:
        self._clients.abort()
        self._release()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._clients.store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch._C._has_cuda else [])]

    def _get_backend(self, device: Any) -> Self:
        return self

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def _get_sequence_number_for_group(self) -> int:
        return self._count

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def _start(
        self,
        start: Callable[..., Started],
        options: CallOptions,
        inputs: Sequence[Any],
        results: list[Any],
        *args: Any,
        earlier: Sequence[TorchWork] = (),
    ) -> TorchWork:
        """Make a collective, on the device of `inputs`."""
        turns.finish_earlier()
        client = self._clients.of(inputs[0] if inputs else None)
        try:
            call, finish = start(client, options, *args)
        except Exception as error:
            reraise_from_handler(error)
            # Whatever went wrong, the call must keep its place in the order.
            call, finish = refuse(client, start.__name__, error), None
        work = TorchWork(call, finish, results, self._threads, earlier)
        self._count += 1
        work.enrol(self._in_flight)
        return self._noted(work)

    def _message(
        self, start: Callable[..., Started], tensors: Any, peer: int | None, tag: int
    ) -> TorchWork:
        tensors, client = _listed(tensors), self._clients.cpu
        try:
            call, finish = start(client, tensors, peer, tag)
        except (TypeError, ValueError) as error:
            reraise_from_handler(error)
            complaint = f"{start.__name__} on rank {client.rank}: {error}."
            raise UsageError(complaint, [client.rank]) from None
        # As on Gloo, a message's time-out counts from its `wait`.
        on_wait = functools.partial(restart_clock, call)
        return self._noted(TorchWork(call, finish, tensors, self._threads, on_wait=on_wait))

    def _noted(self, work: TorchWork) -> TorchWork:
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work

    def _release(self) -> None:
        for work in list(self._in_flight.values()):
            work.complete()
        self._threads.stop()


def admitting_ours(torchs: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch's `monitored_barrier`, which refuses by name any backend but Gloo."""

    @functools.wraps(torchs)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, ProcessGroup):
            return chosen.monitored_barrier(timeout, wait_all_ranks)
        return torchs(group, timeout, wait_all_ranks)

    return monitored_barrier


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _is_nested(items: Sequence[Any]) -> bool:
    return bool(items) and isinstance(items[0], list | tuple)
