"""Users' values taken apart into arrays and plain data, and put together again."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from collective.devices.base import Array, Device, is_tensor
from collective.devices.cpu import CPU
from collective.formats import NAMES, Format, format_of, numpy_dtype
from collective.values import plain

MAX_ARRAYS = 65_536

# A structure is a leaf, (SEQUENCE, children), or (MAPPING, children, packed keys), with a dict's
# items in the order of those keys.
ARRAY, PLAIN, SEQUENCE, MAPPING = range(4)
Structure = Any
_Items = Iterator[Any]
# An array's kind says what it was given as, and so what it comes back as.
NATIVE, TENSOR, NUMPY_SCALAR, PYTHON_SCALAR = range(4)
_PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}

# Layouts and tree specs travel in messages, and msgspec checks these bounds when they arrive.
_Size = Annotated[int, Meta(ge=0)]
_Kind = Annotated[int, Meta(ge=NATIVE, le=PYTHON_SCALAR)]
# An array is specified by the code of its format and by its shape.
ArraySpec = tuple[Annotated[int, Meta(ge=0, lt=len(NAMES))], tuple[_Size, ...]]


def spec_bytes(spec: ArraySpec) -> int:
    return Format(spec[0]).nbytes(math.prod(spec[1]))


class Layout(NamedTuple):
    """What ranks must know of a value to move it."""

    structure: Structure
    arrays: tuple[ArraySpec, ...]
    plain_bytes: _Size = 0

    @property
    def nbytes(self) -> int:
        return sum(map(spec_bytes, self.arrays)) + self.plain_bytes


def alone(spec: ArraySpec) -> Layout:
    """Return the layout of a value that is one array."""
    return Layout(ARRAY, (spec,))


class TreeSpec(NamedTuple):
    """How a value looked to its maker, which need not be the same on all ranks.

    Attributes:
        kinds: The kind of each array.
        containers: For each container, outermost first, a dict's order of keys, or whether a
            sequence is a tuple.
    """

    kinds: tuple[_Kind, ...]
    containers: tuple[Any, ...] = ()


@dataclass(eq=False, slots=True)
class Value:
    """A user's value, taken apart.

    Attributes:
        blob: One array with the packed plain data, if there is any.
        given: The user's own object.
        types: The type of each container, where those are known.
        homes: For each scalar and plain leaf of an `out`, the container and the key at which it
            is replaced, and a scalar's index among the arrays.
    """

    layout: Layout
    tree_spec: TreeSpec
    arrays: list[Array]
    blob: list[Array] = field(default_factory=list)
    given: Any = None
    types: Sequence[type] = ()
    homes: Sequence[tuple[Any, Any, int | None]] = ()


class _Flattener:
    def __init__(self, device: Device, name: str, carries: bool, writable: bool) -> None:
        self.device, self.name, self.carries, self.writable = device, name, carries, writable
        self.arrays: list[Array] = []
        self.specs: list[ArraySpec] = []
        self.kinds: list[int] = []
        self.plain: list[Any] = []
        self.containers: list[Any] = []
        self.types: list[type] = []
        self.homes: list[tuple[Any, Any, int | None]] = []
        self.path: list[Any] = []
        # Plain data and keys are counted on the way, to refuse too much before it is packed.
        self.plain_bytes = 0

    def walk(self, value: Any, parent: Any) -> Structure:
        if not isinstance(value, dict | list | tuple):
            return self.leaf(value, parent)
        if len(self.path) >= plain.MAX_DEPTH:
            raise ValueError(f"it is nested more than {plain.MAX_DEPTH} deep, which is the limit")
        self.types.append(type(value))
        if not isinstance(value, dict):
            self.containers.append(isinstance(value, tuple))
            return SEQUENCE, self.children(value, range(len(value)))
        keys = list(value)
        packed = [plain.pack_key(key) for key in keys]
        self.count(sum(map(len, packed)))
        order = sorted(range(len(keys)), key=packed.__getitem__)
        self.containers.append(tuple(order))
        children = self.children(value, [keys[i] for i in order])
        return MAPPING, children, tuple([packed[i] for i in order])

    def children(self, container: Any, keys: Sequence[Any]) -> tuple[Structure, ...]:
        children = []
        self.path.append(None)
        for self.path[-1] in keys:
            child = container[self.path[-1]]
            quick = type(child) is np.ndarray and self.device is CPU
            children.append(self.add(child, NATIVE) if quick else self.walk(child, container))
        self.path.pop()
        return tuple(children)

    def leaf(self, value: Any, parent: Any) -> Structure:
        kind, index = NATIVE, len(self.arrays)
        if type(value) is np.ndarray:
            array = self.device.view(value)
        elif value is None or isinstance(value, str | bytes) or _is_huge(value):
            if not self.carries:
                raise TypeError(f"{value!r:.40} is not a number that fits an array")
            self.find_home(parent, None)
            self.count(len(value) if isinstance(value, str | bytes) else 1)
            self.plain.append(value)
            return PLAIN
        elif isinstance(value, np.generic | int | float | complex):
            kind = NUMPY_SCALAR if isinstance(value, np.generic) else PYTHON_SCALAR
            array = np.array(value, _PYTHON_SCALARS.get(type(value)))
            self.find_home(parent, index)
        else:
            array = self.device.view(value)
            kind = TENSOR if is_tensor(value) else NATIVE
        return self.add(array, kind)

    def add(self, array: Array, kind: int) -> Structure:
        if len(self.arrays) == MAX_ARRAYS:
            self.path.clear()
            raise ValueError(f"it holds more than {MAX_ARRAYS:,} arrays, which is the limit")
        if self.writable:
            _check_writable(array)
        self.arrays.append(array)
        self.specs.append((int(format_of(array.dtype)), array.shape))
        self.kinds.append(kind)
        return ARRAY

    def count(self, nbytes: int) -> None:
        self.plain_bytes += nbytes
        plain.check_size(self.plain_bytes)

    def find_home(self, parent: Any, index: int | None) -> None:
        if self.writable:
            if not isinstance(parent, dict | list):
                raise ValueError("it cannot be written to; put it in an array, a dict or a list")
            self.homes.append((parent, self.path[-1], index))


def _is_huge(value: Any) -> bool:
    return type(value) is int and not -(1 << 63) <= value < 1 << 63


def _check_writable(array: Array) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError("it is read-only")
    strides, shape = array.strides, array.shape
    if 0 in strides and array.size and any(shape[i] > 1 and not s for i, s in enumerate(strides)):
        raise ValueError("its elements share memory with one another")


def flatten(
    given: Any, device: Device, name: str, *, carries: bool = False, writable: bool = False
) -> Value:
    """Take apart the argument called `name`, copying no array. Raises ValueError.

    Only a value that `carries` may hold `str`, `bytes`, `None` and integers beyond 64 bits.
    """
    taken = _Flattener(device, name, carries, writable)
    try:
        structure = taken.walk(given, None)
        blob = [np.frombuffer(plain.pack(taken.plain), np.uint8)] if taken.plain else []
    except (TypeError, ValueError) as error:
        where = "".join(f"[{key!r:.60}]" for key in taken.path)
        raise ValueError(f"{name}{where}: {error}") from None
    layout = Layout(structure, tuple(taken.specs), blob[0].size if blob else 0)
    tree_spec = TreeSpec(tuple(taken.kinds), tuple(taken.containers))
    return Value(layout, tree_spec, taken.arrays, blob, given, taken.types, taken.homes)


def allocate(
    layout: Layout, tree_spec: TreeSpec, device: Device, out: Value | None = None
) -> Value:
    """Return a value to receive into: `out`'s arrays if there is one, or else new ones."""
    blob = [np.empty(layout.plain_bytes, np.uint8)] if layout.plain_bytes else []
    if out is not None:
        return Value(layout, out.tree_spec, out.arrays, blob, out.given, homes=out.homes)
    arrays = [
        (np.empty if kind >= NUMPY_SCALAR else device.empty)(shape, numpy_dtype(format))
        for (format, shape), kind in zip(layout.arrays, tree_spec.kinds, strict=True)
    ]
    return Value(layout, tree_spec, arrays, blob)


def rebuild(value: Value, device: Device) -> Any:
    """Return what the user gets for a value that has been received into."""
    leaves = iter(plain.unpack(value.blob[0].data) if value.blob else ())
    arrays, (kinds, containers) = value.arrays, value.tree_spec
    if value.given is not None:
        for home, key, i in value.homes:
            home[key] = next(leaves) if i is None else _as_kind(arrays[i], kinds[i], device)
        return value.given
    results = (_as_kind(array, kind, device) for array, kind in zip(arrays, kinds, strict=True))
    return _build(value.layout.structure, [results, leaves], iter(containers), iter(value.types))


def _as_kind(array: Array, kind: int, device: Device) -> Any:
    if kind == TENSOR:
        try:
            return device.to_torch(array)
        except ImportError:
            # The sender has torch, and this process has not.
            return array
    return array if kind == NATIVE else array[()] if kind == NUMPY_SCALAR else array.item()


def _build(structure: Structure, leaves: list[_Items], containers: _Items, types: _Items) -> Any:
    """Build a structure from the next items. `leaves` has the arrays, and then the plain data."""
    if structure in (ARRAY, PLAIN):
        return next(leaves[structure])
    container, own_type = next(containers), next(types, None)
    children = [_build(child, leaves, containers, types) for child in structure[1]]
    if structure[0] == SEQUENCE:
        make = getattr(own_type, "_make", tuple)
        return make(children) if container else children
    items = sorted(zip(container, structure[2], children, strict=True), key=lambda item: item[0])
    built = {plain.unpack(key): child for _, key, child in items}
    return OrderedDict(built) if own_type is OrderedDict else built


def paths(structure: Structure, prefix: str = "") -> Iterator[tuple[str, Structure]]:
    """Yield every leaf and empty container, with the subscripts that reach it."""
    if structure in (ARRAY, PLAIN) or not structure[1]:
        yield prefix, structure
        return
    for index, child in enumerate(structure[1]):
        key = index if structure[0] == SEQUENCE else plain.unpack(structure[2][index])
        yield from paths(child, f"{prefix}[{key!r:.60}]")
