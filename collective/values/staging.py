"""Gives the executor dense buffers: the users' own arrays where they can serve, else copies."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from collective.devices.base import Array, Device
from collective.devices.cpu import CPU
from collective.dtypes import is_compact
from collective.formats import native, native_format
from collective.values.ties import view_key


class Staging(NamedTuple):
    """A rank's two dense buffers, and the (target, source) copies that they call for.

    Those `before` are made before the call runs, and those `after` once it has succeeded.
    """

    inputs: list[Array]
    outputs: list[Array]
    before: list[tuple[Array, Array]]
    after: list[tuple[Array, Array]]


def stage(
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    device: Device,
    shift: int | None,
    own: bool,
    repeats: Sequence[tuple[Array, int]] = (),
) -> Staging:
    """Choose the buffers. `own` outputs were allocated for this call, and overlap nothing.

    The call works in place where the i-th output starts `shift` bytes after the i-th input. With
    any other overlap the results go to new arrays first, so the inputs last until all are read.
    Each of the `repeats` is an array that does not travel, with the index of the output that it
    is to equal.
    """
    staging = Staging(list(inputs), list(outputs), [], [])
    for index in _not_dense(inputs):
        staging.inputs[index] = _dense_like(inputs[index], device)
        staging.before.append((staging.inputs[index], inputs[index]))
    if own:
        if repeats:
            staging.after.extend((target, outputs[index]) for target, index in repeats)
        return staging
    indirect: Sequence[int] = _not_dense(outputs)
    if repeats:
        repeats = [
            (a, i) for a, i in repeats if view_key(a, device) != view_key(outputs[i], device)
        ]
        # A copy must not read one of the user's arrays, which another copy might write.
        indirect = sorted({*indirect, *(index for _, index in repeats)})
    if _overlap(staging, set(indirect), device, shift):
        indirect = range(len(outputs))
    for index in indirect:
        staging.outputs[index] = _dense_like(outputs[index], device)
        staging.after.append((outputs[index], staging.outputs[index]))
    if repeats:
        staging.after.extend((target, staging.outputs[index]) for target, index in repeats)
    return staging


def paired(first: Sequence[Array], second: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Return the arrays of two values that match, in pairs of equal shape.

    Where one has a packed list as a vector and the other has its items, the vector is cut up.
    """
    pairs, ours, theirs = [], iter(first), iter(second)
    for a, b in zip(ours, theirs, strict=True):
        if a.shape == b.shape:
            pairs.append((a, b))
        elif a.shape:
            pairs += [(a[i, ...], next(theirs) if i else b) for i in range(a.size)]
        else:
            pairs += [(next(ours) if i else a, b[i, ...]) for i in range(b.size)]
    return pairs


def _not_dense(arrays: Sequence[Array]) -> list[int]:
    """The bytes between a structure's fields may be other fields of the array that it views."""
    return [
        i
        for i, a in enumerate(arrays)
        if not (a.flags.c_contiguous and (native_format(a.dtype) >= 0 or is_compact(a.dtype)))
    ]


def _dense_like(array: Array, device: Device) -> Array:
    if not isinstance(array, np.ndarray):
        return device.empty(array.shape, native(array.dtype))
    # No copy fills a structure's padding, which must not show a peer what this memory once held.
    return (np.zeros if array.dtype.names else CPU.empty)(array.shape, native(array.dtype))


def _spans(arrays: Sequence[Array], device: Device) -> list[tuple[int, int]]:
    return [(start := device.address(array), start + array.nbytes) for array in arrays]


def _overlap(staging: Staging, copied: Container[int], device: Device, shift: int | None) -> bool:
    """Return whether an output, unless `copied`, overlaps another, or an input that it may not."""
    inputs, outputs = staging.inputs, staging.outputs
    in_place = shift == 0 and len(inputs) == len(outputs) == 1 and inputs[0] is outputs[0]
    if in_place or (len(outputs) == 1 and not inputs):
        return False
    read = _spans(inputs, device)
    spans: list[tuple[int, int, bool]] = []
    for index, (start, stop) in enumerate(_spans(outputs, device)):
        if 0 < index < len(read) and inputs[index - 1].size != outputs[index - 1].size:
            # Only one side has a packed list as a vector, so equal indexes no longer correspond.
            shift = None
        if start == stop or index in copied:
            continue
        if shift is not None and index < len(read):
            first, last = read[index]
            if start == first + shift and inputs[index].dtype == outputs[index].dtype:
                start, stop = min(start, first), max(stop, last)
                read[index] = 0, 0
        spans.append((start, stop, True))
    spans += [(start, stop, False) for start, stop in read if start != stop]
    read_to = written_to = 0
    for start, stop, written in sorted(spans):
        if start < written_to or (written and start < read_to):
            return True
        if stop > read_to:
            read_to = stop
        if written:
            written_to = stop
    return False
