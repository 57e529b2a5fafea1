"""A value as flat bytes, and the manifest that says what lies where in them."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from collective.buffers import Bytes
from collective.devices.base import Array
from collective.formats import numpy_dtype
from collective.transport.codec import ProtocolError, decode
from collective.values.tree import Layout, TreeSpec, Value

# Every piece starts at a multiple of this, and the bytes end at one.
ALIGNMENT = 64

_Size = Annotated[int, Meta(ge=0)]


class Piece(Struct, array_like=True, frozen=True):
    """A block of the layout's array `index`, at `offsets` in that, and from byte `start` on."""

    index: _Size
    offsets: tuple[_Size, ...]
    shape: tuple[_Size, ...]
    start: _Size

    @property
    def slices(self) -> tuple[Any, ...]:
        return block(self.offsets, self.shape)


class Manifest(Struct, array_like=True, frozen=True):
    """It describes the whole value, and the pieces of it that are in these `nbytes`.

    Attributes:
        ties: For each array, the index of the first that is tied to it. Only that one has pieces.
        plain: The value's packed plain data.
    """

    layout: Layout
    tree_spec: TreeSpec
    ties: tuple[_Size, ...]
    plain: bytes
    pieces: tuple[Piece, ...]
    nbytes: _Size

    def dtype(self, piece: Piece) -> np.dtype[Any]:
        return numpy_dtype(self.layout.arrays[piece.index][0])

    def end(self, piece: Piece) -> int:
        return piece.start + self.dtype(piece).itemsize * math.prod(piece.shape)

    def view(self, piece: Piece, data: Bytes) -> Array:
        return np.ndarray(piece.shape, self.dtype(piece), data, piece.start)


def read_manifest(encoded: bytes) -> Manifest:
    """Return a manifest whose pieces lie within its bytes and arrays, or raise ProtocolError."""
    manifest: Manifest = decode(encoded, Manifest)
    specs, ties = manifest.layout.arrays, manifest.ties
    if len(ties) != len(specs) or len(manifest.tree_spec.kinds) != len(specs):
        raise ProtocolError("a manifest that does not fit its layout")
    if any(
        tie > index or (ties[tie], specs[tie]) != (tie, specs[index])
        for index, tie in enumerate(ties)
    ):
        raise ProtocolError("a manifest with impossible ties")
    for piece in manifest.pieces:
        if piece.index >= len(specs) or manifest.end(piece) > manifest.nbytes:
            raise ProtocolError("a piece beyond the end of its manifest")
        shape = specs[piece.index][1]
        axes = zip(piece.offsets, piece.shape, shape, strict=False)
        is_inside = all(offset + size <= whole for offset, size, whole in axes)
        if not (is_inside and len(shape) == len(piece.shape) == len(piece.offsets)):
            raise ProtocolError("a piece beyond the end of its array")
    return manifest


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def block(offsets: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    """Return the subscript of a block, which gives a view even of an array with no axes."""
    return *(slice(at, at + size) for at, size in zip(offsets, shape, strict=True)), ...


def by_spec(value: Value) -> Iterator[list[Array]]:
    """Yield the arrays of each spec: just one, or else one for each item of a list of scalars."""
    arrays = iter(value.arrays)
    for kind in value.tree_spec.kinds:
        yield [next(arrays) for _ in range(1 if isinstance(kind, int) else len(kind))]


def paired(flat: Array, own: list[Array], subscript: Any = ...) -> Iterator[tuple[Array, Array]]:
    """Yield a piece's view in the flat bytes beside its block of a spec's arrays."""
    if len(own) == 1 and own[0].ndim == flat.ndim:
        yield flat, own[0][subscript]
    else:
        yield from ((flat[index, ...], item) for index, item in enumerate(own))
