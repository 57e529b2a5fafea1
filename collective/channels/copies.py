"""Copies and casts between users' arrays and flat bytes, cut into jobs for several threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collective.buffers import Bytes
from collective.devices.base import Array, Device, StreamEvent
from collective.devices.cpu import CPU
from collective.dtypes import is_compact
from collective.formats import Format, Op, native, native_format, stood_for

try:
    from collective._core import reduce
except ImportError:
    from collective.numpy_kernels import reduce

# A pair is a target and its source, which have one shape.
Pair = tuple[Array, Array]
Job = Callable[[], object]

# A thread of its own is worth this many bytes.
_JOB_BYTES = 4 << 20
# The kernels convert between these formats, as they do in a sum.
_CAST = frozenset({Format.FLOAT16, Format.BFLOAT16, Format.FLOAT32})


class _Batch:
    """Dense arrays on the host, of which a thread takes all that are alike in one go.

    So it waits for the GIL a few times, and not once for each array.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._alike: dict[tuple[Format, Format], tuple[list[Bytes], list[Bytes]]] = {}

    def add(self, formats: tuple[Format, Format], target: Bytes, source: Bytes) -> None:
        targets, sources = self._alike.setdefault(formats, ([], []))
        targets.append(target)
        sources.append(source)
        self.nbytes += source.size

    def __call__(self) -> None:
        for (to, of), (targets, sources) in self._alike.items():
            count = sum(source.size for source in sources) // of.nbytes(1)
            wide = Format.UINT8 if to == of else Format.FLOAT32
            reduce(Op.SUM, wide, count, [(of, sources, 1.0)], to, [targets], 1.0)


def jobs_for(
    pairs: Sequence[Pair], device: Device, event: StreamEvent | None, threads: int
) -> list[Job]:
    """Return jobs that make the copies, in any order or side by side. Dtypes may differ."""
    dense, others = [], []
    for target, source in pairs:
        if formats := _kernel_formats(target, source):
            dense.append((formats, _bytes(target), _bytes(source)))
        else:
            others.append((target, source))
    share = max(_JOB_BYTES, sum(source.size for *_, source in dense) // threads + 64)
    batches = [_Batch()] if dense else []
    for formats, target, source in dense:
        to, of = (each.nbytes(1) for each in formats)
        while source.size:
            if (count := (share - batches[-1].nbytes) // of) <= 0:
                batches.append(_Batch())
                continue
            batches[-1].add(formats, target[: count * to], source[: count * of])
            target, source = target[count * to :], source[count * of :]
    return [*batches, *[functools.partial(_copy_each, others, device, event)] * bool(others)]


def _kernel_formats(target: Array, source: Array) -> tuple[Format, Format] | None:
    if not all(type(each) is np.ndarray and each.flags.c_contiguous for each in (target, source)):
        return None
    # A structure's padding may be the fields of another array.
    if target.dtype == source.dtype and is_compact(target.dtype):
        return Format.UINT8, Format.UINT8
    to, of = native_format(target.dtype), native_format(source.dtype)
    return (Format(to), Format(of)) if {to, of} <= _CAST else None


def _bytes(array: Any) -> Bytes:
    flat: Bytes = array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
    return flat


def _on_host(array: Array) -> np.dtype[Any]:
    """On a GPU a float8 type has a stand-in, which a device copies to and from the real one."""
    return native(stood_for(array.dtype))


def _copy_each(pairs: Sequence[Pair], device: Device, event: StreamEvent | None) -> None:
    """A cast is made on the host, of one array at a time."""
    alike, cast = list[Pair](), list[Pair]()
    for target, source in pairs:
        (alike if _on_host(target) == _on_host(source) else cast).append((target, source))
    device.copy(alike, event)
    for target, source in cast:
        device.copy([(staged := np.empty(source.shape, _on_host(source)), source)], event)
        if _kernel_formats(target, staged):
            for job in jobs_for([(target, staged)], CPU, None, 1):
                job()
        else:
            with np.errstate(all="ignore"):
                np.copyto(target, staged, casting="unsafe")
