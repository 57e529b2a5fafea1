"""Puts a value together from flat bytes, in new arrays or in those of an `out`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from collective.buffers import Bytes
from collective.channels.copies import Pair
from collective.channels.manifest import Manifest, by_spec, paired
from collective.channels.shards import unsharded
from collective.devices.base import Array, Device
from collective.devices.cpu import CPU
from collective.devices.tensors import has_moved, tensor_array
from collective.formats import numpy_dtype
from collective.requests.request import check_out
from collective.values.flat import MIN_VIEW_BYTES
from collective.values.ties import first_places
from collective.values.tree import (
    NATIVE,
    TENSOR,
    TreeSpec,
    Value,
    allocate,
    alone,
    check_registered,
    flatten,
    rebuild,
    spec_bytes,
    spec_of,
)


def flatten_out(out: object, device: Device) -> Value:
    """Take a user's `out` apart, or raise ValueError."""
    return flatten(out, device, "out", carries=True, writable=True, unwrap=unsharded)


class Assembly:
    """Make the copies in `pairs`, and then take the `result`. Until then nothing is written.

    The first of the `parts` has the plain data. A `spare` is an earlier assembly whose arrays are
    used again, where they fit. Arrays that are not `tied` come out as separate ones. With
    `takes_over`, large arrays on the CPU are views of the one part's bytes.

    Raises:
        ValueError: `out` does not fit, a type is not registered, or the parts leave a hole.
    """

    def __init__(
        self,
        parts: Sequence[tuple[Manifest, Bytes]],
        device: Device,
        *,
        out: Value | None = None,
        spare: "Assembly | None" = None,
        tied: bool = True,
        takes_over: bool = False,
    ) -> None:
        self._device, self._first = device, parts[0][0]
        first = self._first
        check_registered(first.layout, first.tree_spec)
        self._ties = first.ties if len(parts) == 1 else _common_ties([each for each, _ in parts])
        self._blocks: dict[int, list[tuple[Any, Array]]] = {tie: [] for tie in self._ties}
        for manifest, data in parts:
            held: dict[int, list[tuple[Any, Array]]] = {}
            for piece in manifest.pieces:
                held.setdefault(piece.index, []).append((piece.slices, manifest.view(piece, data)))
            for index, blocks in self._blocks.items():
                blocks += held.get(manifest.ties[index], ())
        self._check_whole()
        self.pairs: list[Pair] = []
        self._arrays: list[list[Array]] = []
        if out is not None:
            check_out(out, first.layout)
            self._value = allocate(first.layout, first.tree_spec, device, out)
            self._fill_out()
        else:
            self._allocate(spare, tied, takes_over and device is CPU)
        self._value.blob = [np.frombuffer(first.plain, np.uint8)] if first.plain else []
        self._blocks = {}

    def result(self) -> Any:
        self.pairs = []
        return rebuild(self._value, self._device)

    def _check_whole(self) -> None:
        for index, blocks in self._blocks.items():
            spec = self._first.layout.arrays[index]
            if spec_bytes(spec) and sum(flat.size for _, flat in blocks) != math.prod(spec[1]):
                raise ValueError("its publishers' shards do not make up a whole tensor")

    def _fill(self, index: int, own: list[Array]) -> None:
        for subscript, flat in self._blocks[self._ties[index]]:
            self.pairs += [(target, source) for source, target in paired(flat, own, subscript)]

    def _allocate(self, spare: "Assembly | None", tied: bool, takes_over: bool) -> None:
        layout, tree_spec, ties = self._first.layout, self._first.tree_spec, self._ties
        reusable = spare._reusable() if spare else {}
        for index, (spec, kind) in enumerate(zip(layout.arrays, tree_spec.kinds, strict=True)):
            if ties[index] != index and tied:
                own = self._arrays[ties[index]]
            elif ties[index] == index and takes_over and (view := self._view(index)) is not None:
                own = [view]
            elif reusable.get((spec, kind)):
                self._fill(index, own := [reusable[spec, kind].pop()])
            elif kind == TENSOR and self._device is CPU and tied:
                # Even a short tensor must share its array's memory, to be tied or used again.
                self._fill(index, own := [tensor_array(spec[1], numpy_dtype(spec[0]))])
            else:
                self._fill(
                    index, own := allocate(alone(spec), TreeSpec((kind,)), self._device).arrays
                )
            self._arrays.append(own)
        self._value = Value(layout, tree_spec, [array for own in self._arrays for array in own])

    def _view(self, index: int) -> Array | None:
        """Return an array where it lies in the flat bytes, if it can stay there."""
        blocks, kind = self._blocks[index], self._first.tree_spec.kinds[index]
        if len(blocks) != 1 or not isinstance(kind, int):
            return None
        flat = blocks[0][1]
        is_fit = flat.nbytes >= MIN_VIEW_BYTES and flat.flags.aligned and flat.flags.writeable
        return flat if is_fit else None

    def _reusable(self) -> dict[Any, list[Array]]:
        """Return the arrays by their specs and kinds, the last first, unless they were altered."""
        first, found = self._first, dict[Any, list[Array]]()
        for index, own in reversed(list(enumerate(self._arrays))):
            spec, kind = first.layout.arrays[index], first.tree_spec.kinds[index]
            is_own = kind in (NATIVE, TENSOR) and self._ties[index] == index
            is_same = is_own and spec_of(own[0]) == spec and not has_moved(own[0])
            if is_same and getattr(own[0].flags, "writeable", True):
                found.setdefault((spec, kind), []).append(own[0])
        return found

    def _fill_out(self) -> None:
        """Arrays that `out` ties are written once, and must have come with equal bytes."""
        arrays, ties = list(by_spec(self._value)), self._ties
        firsts = first_places([own[0] for own in arrays], self._device)
        for index, (own, earlier) in enumerate(zip(arrays, firsts, strict=True)):
            if earlier == index or len(own) > 1:
                self._fill(index, own)
            elif ties[earlier] != ties[index] and self._bytes(earlier) != self._bytes(index):
                raise ValueError("out holds one array twice, where the version has two that differ")

    def _bytes(self, index: int) -> bytes:
        format, shape = self._first.layout.arrays[index]
        whole = np.empty(shape, numpy_dtype(format))
        for subscript, flat in self._blocks[self._ties[index]]:
            whole[subscript] = flat
        return whole.tobytes()


def _common_ties(manifests: list[Manifest]) -> tuple[int, ...]:
    """Return the ties of whole arrays: those whose shards are tied in each part that has any."""
    if any(each.layout.arrays != manifests[0].layout.arrays for each in manifests):
        raise ValueError("its publishers' values differ")
    columns = []
    for manifest in manifests:
        held = {piece.index for piece in manifest.pieces}
        columns.append([tie if tie in held else None for tie in manifest.ties])
    firsts: dict[tuple[int | None, ...], int] = {}
    return tuple(
        index if row.count(None) == len(row) else firsts.setdefault(row, index)
        for index, row in enumerate(zip(*columns, strict=True))
    )
