"""The `ProcessGroup`: torch's method names and signatures, over `moves` and `reductions`."""

# Each method takes all of torch's overloads at once, which its stubs cannot express.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from collective.extension import refuse, restart_clock
from collective.torch import moves, reductions, turns
from collective.torch.clients import Clients
from collective.torch.errors import UsageError
from collective.torch.moves import Started
from collective.torch.options import Options, read_options
from collective.torch.work import TorchWork

NAME = "collective"
# A future's callback may wait for another future, so each may need a thread. They start on demand.
_MAX_CALLBACK_THREADS = 256


class ProcessGroup(dist.ProcessGroup):
    """torch calls these methods from Python and from C++. Making one waits for all of its ranks."""

    # It also answers for the C++ `Backend` that a group in Python cannot have.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._clients = Clients(store, rank, size, timeout.total_seconds())
        self._threads = ThreadPoolExecutor(_MAX_CALLBACK_THREADS, "collective-future")
        self._count = 0
        self._in_flight: dict[int, TorchWork] = {}
        self._coalescing: list[TorchWork] | None = None

    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        tensors, options = _listed(tensors), read_options("op", given, named)
        return self._start(reductions.all_reduce, options, tensors, tensors, tensors)

    def allreduce_coalesced(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        options = read_options("op", given, named)
        return self._start(reductions.all_reduce_coalesced, options, tensors, tensors, tensors)

    def reduce(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        tensors, options = _listed(tensors), read_options("root op", given, named)
        return self._start(reductions.reduce, options, tensors, tensors, tensors)

    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        if isinstance(outputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        options = read_options("op", given, named)
        return self._start(reductions.reduce_scatter, options, outputs, outputs, outputs, inputs)

    def reduce_scatter_single(self, out: Any, x: Any, *given: Any, **named: Any) -> TorchWork:
        return self.reduce_scatter_single_coalesced([out], [x], *given, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> TorchWork:
        start, options = reductions.reduce_scatter_single, read_options("op", given, named)
        return self._start(start, options, inputs, outputs, outputs, inputs)

    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        tensors, options = _listed(tensors), read_options("root", given, named)
        return self._start(moves.broadcast, options, tensors, tensors, tensors)

    def allgather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        options = read_options("", given, named)
        return self._start(moves.all_gather, options, inputs, _flat(outputs), outputs, inputs)

    def allgather_coalesced(
        self, outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> TorchWork:
        start, options = moves.all_gather_coalesced, read_options("", given, named)
        return self._start(start, options, inputs, _flat(outputs), outputs, inputs)

    def all_gather_single(self, out: Any, x: Any, *given: Any, **named: Any) -> TorchWork:
        return self.all_gather_single_coalesced([out], [x], *given, **named)

    def all_gather_single_coalesced(
        self, outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> TorchWork:
        options = read_options("", given, named)
        return self._start(moves.all_gather_single, options, inputs, outputs, outputs, inputs)

    def gather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        options = read_options("root", given, named)
        return self._start(moves.gather, options, inputs, _flat(outputs), outputs, inputs)

    def scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        if isinstance(outputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        options = read_options("root", given, named)
        return self._start(moves.scatter, options, outputs, outputs, outputs, inputs)

    def alltoall(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        options = read_options("", given, named)
        return self._start(moves.all_to_all, options, inputs, outputs, outputs, inputs)

    def all_to_all_single(
        self, out: Any, x: Any, out_sizes: Any, sizes: Any, *given: Any, **named: Any
    ) -> TorchWork:
        options = read_options("", given, named)
        return self._start(moves.all_to_all_single, options, [x], [out], out, x, out_sizes, sizes)

    def barrier(self, *given: Any, **named: Any) -> TorchWork:
        """As Gloo's, it also waits for this rank's earlier collectives."""
        earlier = list(self._in_flight.values())
        options = read_options("", given, named)
        return self._start(moves.barrier, options, [], [], earlier=earlier)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late."""
        self.barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout).wait()

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> TorchWork:
        return self._message(moves.send, tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> TorchWork:
        return self._message(moves.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> TorchWork:
        return self._message(moves.recv, tensors, None, tag)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: Any) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: Any) -> TorchWork:
        works, self._coalescing = self._coalescing or [], None
        return TorchWork([], lambda: [work.wait() for work in works], [], self._threads, works)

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
        options: Options,
        inputs: Sequence[Any],
        results: list[Any],
        *args: Any,
        earlier: Sequence[TorchWork] = (),
    ) -> TorchWork:
        """Make a collective, on the device of `inputs`."""
        turns.finish_earlier()
        client = self._clients.of(inputs[0] if inputs else None)
        try:
            calls, finish = start(client, options, *args)
        except Exception as error:  # whatever it is, the call must keep its place
            calls, finish = [refuse(client, start.__name__, error)], None
        work = TorchWork(calls, finish, results, self._threads, earlier)
        self._count += 1
        self._remember(work)
        return work

    def _message(
        self, start: Callable[..., Started], tensors: Any, peer: int | None, tag: int
    ) -> TorchWork:
        tensors, client = _listed(tensors), self._clients.cpu
        try:
            calls, finish = start(client, tensors, peer, tag)
        except (TypeError, ValueError) as error:
            complaint = f"{start.__name__} on rank {client.rank}: {error}."
            raise UsageError(complaint, [client.rank]) from None
        work = TorchWork(
            calls, finish, tensors, self._threads, (), functools.partial(restart_clock, calls[0])
        )
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work

    def _remember(self, work: TorchWork) -> None:
        if self._coalescing is not None:
            self._coalescing.append(work)
        work.enrol(self._in_flight)

    def _release(self) -> None:
        for work in list(self._in_flight.values()):
            work.settle()
        self._threads.shutdown(wait=False)


def admitting_ours(torchs: Callable[..., None]) -> Callable[..., None]:
    """torch's `monitored_barrier` refuses, by its name, any backend but Gloo."""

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


def _flat(lists: Sequence[Sequence[Any]]) -> list[Any]:
    return [tensor for tensors in lists for tensor in tensors]
