"""The `Backend`: torch's method names and signatures, over `moves` and `reductions`."""

# Each method takes all of torch's overloads at once, which its stubs cannot express.
# mypy: disable-error-code="override, assignment"

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled

from _collective_torch import IS_OLDER, NAME
from collective.client import Client
from collective.errors import CollectiveError
from collective.extension import Pool, refuse, reraise_from_handler, stand_by
from collective.torch import moves, reductions, turns
from collective.torch.clients import Clients
from collective.torch.errors import UsageError, for_torch
from collective.torch.futures import in_backward
from collective.torch.moves import Started
from collective.torch.options import CallOptions
from collective.torch.work import Done, TorchWork, sweep

Method = Callable[..., Any]

# A future's callback may wait for another future, so each may need a thread. They start on demand.
_MAX_CALLBACK_THREADS = 256

if IS_OLDER or TYPE_CHECKING:

    class _Base:
        """This stands in for torch's `Backend`, which Python cannot subclass before 2.14."""

        def __init__(self, rank: int, size: int) -> None:
            pass

else:
    _Base = torch._C._distributed_c10d.Backend


class _Dispatching(threading.local):
    """While a group passes a call through the dispatcher, the `Work` that is made lands here."""

    made: list[TorchWork] | None = None


dispatching = _Dispatching()


def _in_place(start: Callable[..., Started], order: str) -> Callable[..., TorchWork]:
    """Make a method of `(tensors, options)`, whose tensors may be one or a list."""

    def method(self: "Backend", tensors: Any, *given: Any, **named: Any) -> TorchWork:
        if type(tensors) is not list:
            tensors = _listed(tensors)
        return self._start(start, CallOptions(order, given, named), tensors, tensors, (tensors,))

    return method


def _out_of_place(start: Callable[..., Started], order: str = "") -> Callable[..., TorchWork]:
    """Make a method of `(outputs, inputs, options)`.

    Each side is a list of tensors, or of lists by rank. An overload with a bare tensor on either
    side stands for lists of one.
    """

    def method(self: "Backend", outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        if isinstance(inputs, Tensor) or isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        options = CallOptions(order, given, named)
        results = [x for row in outputs for x in row] if _is_nested(outputs) else outputs
        # This rank's own tensor chooses the device. In a scatter, that is the output.
        own = inputs if inputs and not _is_nested(inputs) else results
        return self._start(start, options, own, results, (outputs, inputs))

    return method


class Backend(_Base):
    """Makes one group's calls. From torch 2.14 on, the dispatcher's kernels call its methods."""

    # torch's own properties would ask the subclass, without end.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    @property
    def options(self) -> Any:
        return torch._C._distributed_c10d.Backend.Options(NAME, self.clients.timeout)

    def __init__(self, clients: Clients) -> None:
        super().__init__(clients.cpu.rank, clients.cpu.world_size)
        self.clients = clients
        self.threads = Pool(_MAX_CALLBACK_THREADS, "collective-future")
        self.count = 0
        self.in_flight: dict[int, TorchWork] = {}
        self.coalescing: list[TorchWork] | None = None

    allreduce = allreduce_sparse = _in_place(reductions.all_reduce, "op")
    allreduce_coalesced = _in_place(reductions.all_reduce_coalesced, "op")
    reduce = _in_place(reductions.reduce, "root op")
    broadcast = _in_place(moves.broadcast, "root")
    reduce_scatter = _out_of_place(reductions.reduce_scatter, "op")
    reduce_scatter_single = _out_of_place(reductions.reduce_scatter_single, "op")
    allgather = _out_of_place(moves.all_gather)
    allgather_coalesced = _out_of_place(moves.all_gather_coalesced)
    all_gather_single = _out_of_place(moves.all_gather_single)
    gather = _out_of_place(moves.gather, "root")
    gather_single = _out_of_place(moves.gather_single, "root")
    scatter = _out_of_place(moves.scatter, "root")
    alltoall = _out_of_place(moves.all_to_all)
    all_gather_single_coalesced = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_single

    def all_to_all_single(
        self, out: Any, x: Any, out_sizes: Any, sizes: Any, *given: Any, **named: Any
    ) -> TorchWork:
        options = CallOptions("", given, named)
        return self._start(moves.all_to_all_single, options, [x], [out], (out, x, out_sizes, sizes))

    def barrier(self, *given: Any, **named: Any) -> TorchWork:
        """Like Gloo's barrier, this also waits for this rank's earlier collectives."""
        if self.clients.is_newcomer:
            # The others passed this barrier long ago.
            return self._noted(Done([], self.threads))
        earlier = list(self.in_flight.values())
        return self._start(moves.barrier, CallOptions("", given, named), [], [], (), earlier)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self.barrier(opts).wait()

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> TorchWork:
        return self._message(moves.send, tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> TorchWork:
        return self._message(moves.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> TorchWork:
        return self._message(moves.recv, tensors, None, tag)

    def start_coalescing(self) -> None:
        self.coalescing = []

    def end_coalescing(self) -> TorchWork:
        works, self.coalescing = self.coalescing or [], None
        return TorchWork(None, lambda: [work.wait() for work in works], [], self.threads, works)

    def set_timeout(self, timeout: timedelta) -> None:
        self.clients.set_timeout(timeout.total_seconds())

    def regroup(self, client: Client) -> None:
        """Go on in a new epoch. The old one's calls have all ended."""
        self._complete_all()
        self.clients.regroup(client)
        self.coalescing = None

    def shutdown(self) -> None:
        self.clients.close()
        self._release()

    def abort(self) -> None:
        self.clients.abort()
        self._release()

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self.count

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def _start(
        self,
        start: Callable[..., Started],
        options: CallOptions,
        inputs: Sequence[Any],
        results: list[Any],
        args: tuple[Any, ...],
        earlier: Sequence[TorchWork] = (),
        is_profiled: bool = False,
    ) -> TorchWork:
        """Make a collective, on the device of `inputs`."""
        if _profiler_enabled() and not is_profiled:
            with torch.profiler.record_function(f"{NAME}:{start.__name__}"):
                return self._start(start, options, inputs, results, args, earlier, True)
        if turns.here.turns:
            turns.finish_earlier(self.threads)
        if inputs and getattr(inputs[0], "is_cuda", False):
            client = self.clients.on_gpu(str(inputs[0].device))
        else:
            client = self.clients.cpu
        try:
            call, finish = start(client, options, *args)
        except Exception as error:
            reraise_from_handler(error)
            # Whatever went wrong, the call must keep its place in the order.
            call, finish = refuse(client, start.__name__, error), None
        self.count += 1
        if self.in_flight:
            sweep(self.in_flight)
        if options.blocks and not (finish or earlier) and self.coalescing is None:
            try:
                call.wait()
            except CollectiveError as error:
                reraise_from_handler(error)
                raise for_torch(error) from None
            return self._noted(Done(results, self.threads))
        work = TorchWork(call, finish, results, self.threads, earlier)
        work.enrol(self.in_flight)
        if in_backward() and client is self.clients.cpu and not self.clients.can_overlap():
            work.stand_by = partial(stand_by, client)
        return self._noted(work)

    def _message(
        self,
        start: Callable[..., Started],
        tensors: Any,
        peer: int | None,
        tag: int,
        is_profiled: bool = False,
    ) -> TorchWork:
        if _profiler_enabled() and not is_profiled:
            with torch.profiler.record_function(f"{NAME}:{start.__name__}"):
                return self._message(start, tensors, peer, tag, True)
        client = self.clients.cpu
        if type(tensors) is not list:
            tensors = _listed(tensors)
        try:
            call, finish = start(client, tensors, peer, tag)
        except (TypeError, ValueError) as error:
            reraise_from_handler(error)
            complaint = f"{start.__name__} on rank {client.rank}: {error}."
            raise UsageError(complaint, [client.rank]) from None
        return self._noted(TorchWork(call, finish, tensors, self.threads, is_message=True))

    def _noted(self, work: TorchWork) -> TorchWork:
        if self.coalescing is not None:
            self.coalescing.append(work)
        if (made := dispatching.made) is not None:
            made.append(work)
        return work

    def _release(self) -> None:
        self._complete_all()
        self.threads.stop()

    def _complete_all(self) -> None:
        for work in list(self.in_flight.values()):
            work.complete()


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _is_nested(items: Sequence[Any]) -> bool:
    return bool(items) and isinstance(items[0], list | tuple)
