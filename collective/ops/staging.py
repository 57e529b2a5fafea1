"""Gives the executor dense buffers: the users' own arrays where they can serve, else copies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from collective.devices.base import Array, Device
from collective.devices.cpu import CPU


class Staging(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    before: list[tuple[Array, Array]]  # (target, source) copies, to make before the call runs
    after: list[tuple[Array, Array]]  # and once it has succeeded


def stage(
    inputs: Sequence[Array], outputs: Sequence[Array], device: Device, shift: int | None, own: bool
) -> Staging:
    """`own` outputs were allocated for this call, and overlap nothing.

    The call works in place where the i-th output starts `shift` bytes after the i-th input. With
    any other overlap the results go to new arrays first, so the inputs last until all are read.
    """
    staging = Staging([], [], [], [])
    for array in inputs:
        staging.inputs.append(array if _is_dense(array) else _dense_like(array, device))
        if staging.inputs[-1] is not array:
            staging.before.append((staging.inputs[-1], array))
    tangled = not own and _tangled(staging.inputs, outputs, device, shift)
    for array in outputs:
        direct = own or (not tangled and _is_dense(array))
        staging.outputs.append(array if direct else _dense_like(array, device))
        if not direct:
            staging.after.append((array, staging.outputs[-1]))
    return staging


def _is_dense(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.dtype.isnative)


def _home(array: Array, device: Device) -> Device:
    return CPU if isinstance(array, np.ndarray) else device


def _dense_like(array: Array, device: Device) -> Array:
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return _home(array, device).empty(array.shape, dtype)


def _tangled(
    inputs: Sequence[Array], outputs: Sequence[Array], device: Device, shift: int | None
) -> bool:
    """Whether a dense output overlaps another, or an input that it may not."""
    if len(outputs) == 1 and (
        not inputs or (shift == 0 and len(inputs) == 1 and inputs[0] is outputs[0])
    ):
        return False
    spans: list[tuple[int, int, bool]] = []
    paired = set()
    for index, array in enumerate(outputs):
        if not (array.size and _is_dense(array)):
            continue
        start = _home(array, device).address(array)
        stop = start + array.nbytes
        twin = inputs[index] if shift is not None and index < len(inputs) else None
        if twin is array and shift == 0:
            paired.add(index)
        elif twin is not None and shift is not None and twin.dtype == array.dtype:
            twin_start = _home(twin, device).address(twin)
            if start == twin_start + shift:
                paired.add(index)
                start, stop = min(start, twin_start), max(stop, twin_start + twin.nbytes)
        spans.append((start, stop, True))
    for index, array in enumerate(inputs):
        if array.size and index not in paired:
            start = _home(array, device).address(array)
            spans.append((start, start + array.nbytes, False))
    read_to = written_to = 0
    for start, stop, written in sorted(spans):
        if start < written_to or (written and start < read_to):
            return True
        read_to, written_to = max(read_to, stop), stop if written else written_to
    return False
