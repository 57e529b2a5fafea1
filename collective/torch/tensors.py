"""torch's tensors in the shapes and dtypes that a call needs, sharing memory where they can."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from collective.extension import CODES, reraise_from_handler
from collective.torch.work import Finish

_KNOWN = {getattr(torch, name) for name in CODES if hasattr(torch, name)}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def plain(tensor: Any) -> Any:
    """Return the tensor itself or, for a functional collective's result, what it stands for."""
    if type(tensor) is torch.Tensor:
        return tensor
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"expected a tensor, not a {type(tensor).__name__}")
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def movable(tensor: Any) -> Any:
    """For a call that only moves bytes, a dtype that cannot travel becomes integers as wide."""
    tensor = plain(tensor)
    if tensor.dtype in _KNOWN or tensor.is_quantized or tensor.itemsize not in _WORDS:
        return tensor
    return tensor.detach().view(_WORDS[tensor.itemsize])


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"a call takes one tensor from each rank, not a list of {len(items)}")
    return items[0]


def one_for_each(tensors: Sequence[Any], size: int, name: str) -> Sequence[Any]:
    if len(tensors) != size:
        raise ValueError(f"{name} must hold {size} tensors, one for each rank, not {len(tensors)}")
    return tensors


def split_rows(tensor: Any, sizes: Sequence[int] | None, parts: int, name: str) -> Any:
    """Return views of `sizes` rows each, or with no sizes of equally many."""
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no dimension to split")
    rows = len(tensor)
    if not sizes and rows % parts:
        raise ValueError(f"{name} has {rows} rows, which do not divide among {parts} ranks")
    if sizes and (len(sizes) != parts or sum(sizes) != rows or min(sizes) < 0):
        raise ValueError(f"{name} has {rows} rows for {parts} ranks, but split sizes {sizes}")
    return tensor.detach().split_with_sizes(sizes or [rows // parts] * parts)


def flat(tensor: Any) -> Any:
    """Return a tensor in one dimension. It is a copy only if the strides allow no view."""
    return tensor if tensor.dim() == 1 else tensor.detach().ravel()


def reshaped(tensor: Any, shape: Sequence[int], name: str) -> Any:
    """Return an input in another shape."""
    _check_size(tensor, shape, name)
    return tensor.detach().reshape(shape)


class Outputs:
    """Outputs in other shapes. One whose strides allow no such view is filled by `finish`."""

    def __init__(self) -> None:
        self._copies: list[tuple[Any, Any]] = []

    def shaped(self, tensor: Any, shape: Sequence[int], name: str) -> Any:
        if tensor.shape == shape:
            return tensor
        _check_size(tensor, shape, name)
        try:
            return tensor.detach().view(shape)
        except RuntimeError as error:
            reraise_from_handler(error)
            self._copies.append((tensor, stand_in := tensor.new_empty(shape)))
            return stand_in

    @property
    def finish(self) -> Finish | None:
        return self._copy if self._copies else None

    def _copy(self) -> None:
        for tensor, stand_in in self._copies:
            tensor.copy_(stand_in.view(tensor.shape))


def _check_size(tensor: Any, shape: Sequence[int], name: str) -> None:
    if tensor.numel() != math.prod(shape):
        raise ValueError(
            f"{name} has {tensor.numel()} elements, but must have {math.prod(shape)}: "
            f"shape {tuple(shape)}"
        )
