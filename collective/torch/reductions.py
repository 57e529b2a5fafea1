"""torch's calls that reduce, as ours, in the manner of `moves`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed import ReduceOp

from collective.annotations import Op
from collective.client import Client
from collective.errors import MismatchError, brief, name_all
from collective.torch.moves import Started, as_one
from collective.torch.options import CallOptions
from collective.torch.tensors import Outputs, one_for_each, only, plain, reshaped

_OPS: dict[Any, Any] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
    ReduceOp.PREMUL_SUM: "premul",
}
# A `ReduceOp` has the hash of its kind, and gives that several times sooner than the kind itself.
_OPS_BY_HASH = {hash(kind): name for kind, name in _OPS.items()}
_OP_TYPES = ReduceOp, ReduceOp.RedOpType
_SUMMED_IN = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int64}
_ON_BOOLS: dict[Op, Op] = {"sum": "or", "prod": "and"}
# By an op's hash and a dtype, these are common reductions for which `_operand` changes nothing.
AS_THEY_ARE: dict[tuple[int, torch.dtype], Op] = {
    (key, dtype): name
    for key, name in _OPS_BY_HASH.items()
    for dtype in (torch.float16, torch.bfloat16, torch.float, torch.double, torch.int, torch.long)
    if name in ("sum", "min", "max") or (name == "mean" and dtype.is_floating_point)
}


def all_reduce(client: Client, options: CallOptions, tensors: Sequence[Any]) -> Started:
    tensor = plain(only(tensors))
    if tensor.is_sparse:
        return _all_reduce_sparse(client, options, tensor)
    x, op = _operand(options, tensor)
    return client.all_reduce(x, op, out=tensor, timeout=options.timeout), None


def all_reduce_coalesced(client: Client, options: CallOptions, tensors: Sequence[Any]) -> Started:
    out = list(map(plain, tensors))
    operands = [_operand(options, tensor) for tensor in out]
    ops = {op for _, op in operands}
    if len(ops) != 1:
        raise ValueError("a coalesced call takes at least one tensor, and bools only with bools")
    xs = [x for x, _ in operands]
    return client.all_reduce(xs, ops.pop(), out=out, timeout=options.timeout), None


def reduce(client: Client, options: CallOptions, tensors: Sequence[Any]) -> Started:
    out = plain(only(tensors))
    x, op = _operand(options, out)
    return client.reduce(x, op, root=options.root, out=out, timeout=options.timeout), None


def reduce_scatter(
    client: Client, options: CallOptions, tensors: Sequence[Any], lists: Sequence[Any]
) -> Started:
    out = plain(only(tensors))
    parts = [plain(x).detach() for x in one_for_each(only(lists), client.world_size, "the input")]
    if all(part.shape == parts[0].shape for part in parts):
        return reduce_scatter_single(client, options, [out], [torch.stack(parts)])
    outputs, operands = Outputs(), [_operand(options, part) for part in parts]
    out = outputs.shaped(out, parts[client.rank].shape, "the output")
    calls = [
        partial(client.reduce, x, op, root=root, out=out if root == client.rank else None)
        for root, (x, op) in enumerate(operands)
    ]
    return as_one(client, options, "an uneven reduce_scatter", calls), outputs.finish


def reduce_scatter_single(
    client: Client, options: CallOptions, pieces: Sequence[Any], tensors: Sequence[Any]
) -> Started:
    size = client.world_size
    operands = [
        (*_operand(options, reshaped(plain(x), (size, *out.shape), "the input")), plain(out))
        for out, x in zip(pieces, tensors, strict=True)
    ]
    calls = [
        partial(client.reduce_scatter, x, op, out=out.detach().unsqueeze(0))
        for x, op, out in operands
    ]
    return as_one(client, options, "reduce_scatter", calls), None


def _name_of(op: Any) -> Any:
    if type(op) not in _OP_TYPES or (name := _OPS_BY_HASH.get(hash(op))) is None:
        raise ValueError(f"op must be a torch.distributed.ReduceOp, not {brief(op)}")
    return name


def _operand(options: CallOptions, tensor: Any) -> tuple[Any, Op]:
    """Return what this rank contributes, and our name for the op."""
    op, dtype = _name_of(options.op), tensor.dtype
    if op in ("mean", "premul") and not (dtype.is_floating_point or dtype.is_complex):
        name = "AVG" if op == "mean" else "PREMUL_SUM"
        raise ValueError(f"the result of {name} does not fit {dtype}; use SUM, or floating point")
    if op == "premul":
        # torch 2.11 shows the factor nowhere else.
        _, factor = options.op.__getstate__()
        return (tensor.detach() * factor).to(dtype).view(tensor.shape), "sum"
    return tensor, _ON_BOOLS.get(op, op) if dtype is torch.bool else op


def _all_reduce_sparse(client: Client, options: CallOptions, tensor: Any) -> Started:
    if _name_of(options.op) != "sum":
        raise ValueError("a sparse tensor can only be summed")
    own = tensor.detach().coalesce()
    kind = f"{tensor.dtype}{list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"
    given = [kind, own.indices(), own.values()]
    call = client.all_gather(given, ragged=True, timeout=options.timeout)

    def add() -> None:
        kinds, indices, values = zip(*call.wait(), strict=True)
        if odd := [rank for rank, each in enumerate(kinds) if each != kinds[0]]:
            raise MismatchError(
                f"all_reduce: the ranks' sparse tensors differ: rank 0 has {kinds[0]}, unlike "
                f"{name_all(odd)} ({kinds[odd[0]]}). No buffer was changed.",
                odd,
            )
        # Adding coalesced tensors merges their indices, which is far quicker than sorting them.
        each = partial(torch.sparse_coo_tensor, is_coalesced=True, check_invariants=True)
        wide = _SUMMED_IN.get(own.dtype, own.dtype)
        terms = [each(at, x.to(wide), own.shape) for at, x in zip(indices, values, strict=True)]
        tensor.copy_(sum(terms[1:], terms[0]).coalesce().to(own.dtype))

    return call, add
