"""Users' values taken apart into arrays and plain data, and put together again."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from numpy import ndarray

from collective.devices.base import Array, Device, is_tensor
from collective.devices.cpu import CPU
from collective.errors import brief
from collective.formats import NAMES, format_of, numpy_dtype
from collective.signals import reraise_from_handler
from collective.values import plain
from collective.values.expansion import MAX_DEPTH, TOO_DEEP, check_expansion, only_numbers
from collective.values.keys import restore_keys, sort_keys

MAX_ARRAYS = 65_536
_TOO_MANY_ARRAYS = f"it holds more than {MAX_ARRAYS:,} arrays, which is the limit"
# A walk that has met this many items, and then meets a container twice, looks ahead to its end.
_MANY_ITEMS = 4096

# A structure is a leaf, (SEQUENCE, children), or (MAPPING, children, packed keys), with a dict's
# items in the order of those keys. A sequence of only int64 scalars, or only float64 scalars, is
# the leaf PACKED, with the spec of a vector. That holds whatever kind of scalar each item was given
# as, so two values match exactly if their layouts are equal.
ARRAY, PLAIN, SEQUENCE, MAPPING, PACKED = range(5)
Structure = Any
_Items = Iterator[Any]
Unwrap = Callable[[Any], Any]
# An array's kind says what it was given as, and so what it comes back as.
NATIVE, TENSOR, NUMPY_SCALAR, PYTHON_SCALAR, PYTHON_NUMBERS = range(5)
_Home = tuple[Any, Any, Array | None, int]

# These are the dtype and the spec that each type of Python scalar travels as.
_PYTHON_SCALARS: dict[type, tuple[np.dtype[Any], "ArraySpec"]] = {
    own_type: (np.dtype(name), (int(NAMES[name]), ()))
    for own_type, name in {
        bool: "bool",
        int: "int64",
        float: "float64",
        complex: "complex128",
    }.items()
}
_PACKED_SPECS = _PYTHON_SCALARS[int][1], _PYTHON_SCALARS[float][1]
_ITEM_BYTES = [format.nbytes(1) for format in NAMES.values()]
_INT_MIN, _INT_MAX = -(1 << 63), (1 << 63) - 1
# A union that is spelt out in a call of `isinstance` is made anew each time.
_CONTAINERS, _MUTABLE, _TEXTS = (dict, list, tuple), (dict, list), (str, bytes)
_SCALARS = float, int, np.generic, complex
# A named tuple's own constructor is Python code, and takes twice as long as this.
_new = tuple.__new__

# Layouts and tree specs travel in messages, and msgspec checks these bounds when they arrive.
_Size = Annotated[int, Meta(ge=0)]
_Kind = Annotated[int, Meta(ge=NATIVE, le=PYTHON_NUMBERS)]
# An array is specified by the code of its format and by its shape.
ArraySpec = tuple[Annotated[int, Meta(ge=0, lt=len(NAMES))], tuple[_Size, ...]]


def spec_bytes(spec: ArraySpec) -> int:
    return _ITEM_BYTES[spec[0]] * math.prod(spec[1])


def spec_of(array: Array) -> ArraySpec:
    """Return an array's spec, or raise TypeError if its dtype cannot travel."""
    return _format_code(array.dtype), array.shape


class Layout(NamedTuple):
    """What ranks must know of a value to move it."""

    structure: Structure
    arrays: tuple[ArraySpec, ...]
    plain_bytes: _Size = 0

    @property
    def nbytes(self) -> int:
        total = self.plain_bytes
        for format, shape in self.arrays:
            total += _ITEM_BYTES[format] * math.prod(shape) if shape else _ITEM_BYTES[format]
        return total


def alone(spec: ArraySpec) -> Layout:
    """Return the layout of a value that is one array."""
    return Layout(ARRAY, (spec,))


class TreeSpec(NamedTuple):
    """How a value looked to its maker, which need not be the same on all ranks.

    Attributes:
        kinds: The kind for each spec. A packed list that does not hold only Python's own numbers
            has a tuple, with the kind of each item.
        containers: For each container, outermost first, a dict's order of keys, or whether a
            sequence is a tuple.
    """

    kinds: tuple[_Kind | tuple[_Kind, ...], ...]
    containers: tuple[Any, ...] = ()


_ONE_ARRAY = TreeSpec((NATIVE,))
_ONE_SCALAR = TreeSpec((PYTHON_SCALAR,))
_SCALAR_LAYOUTS = {own_type: alone(spec) for own_type, (_, spec) in _PYTHON_SCALARS.items()}


@dataclass(eq=False, slots=True)
class Value:
    """A user's value, taken apart.

    Attributes:
        arrays: One for each spec, except that a packed list with a tuple of kinds has a 0-d array
            for each item. End to end, their bytes are the same either way.
        blob: One array with the packed plain data, if there is any.
        given: The user's own object.
        types: The type of each container, where those are known.
        homes: For each scalar, list of Python numbers and plain leaf of an `out`, the container and
            the key or slice at which it is replaced, its array if it has one, and its kind.
    """

    layout: Layout
    tree_spec: TreeSpec
    arrays: list[Array]
    blob: list[Array] = field(default_factory=list)
    given: Any = None
    types: Sequence[type] = ()
    homes: Sequence[_Home] = ()


class _WholeValueError(ValueError):
    """The value as a whole is over a limit, so no one item of it is to blame."""


class _Flattener:
    """Walks one value. After an error, `path` has the keys that lead to it, innermost first."""

    __slots__ = (
        *("arrays", "carries", "containers", "device", "given", "homes", "kinds", "path"),
        *("items", "met", "plain", "plain_bytes", "specs", "types", "unwrap", "writable"),
    )

    def __init__(
        self, given: Any, device: Device, carries: bool, writable: bool, unwrap: Unwrap | None
    ) -> None:
        self.unwrap = unwrap
        self.given, self.device, self.carries, self.writable = given, device, carries, writable
        self.arrays: list[Array] = []
        self.specs: list[ArraySpec] = []
        self.kinds: list[Any] = []
        self.plain: list[Any] = []
        self.containers: list[Any] = []
        self.types: list[type] = []
        self.homes: list[_Home] = []
        self.path: list[Any] = []
        # Plain data and keys are counted on the way, to refuse too much before it is packed.
        self.plain_bytes = 0
        self.items: float = 0
        self.met: set[int] | None = None

    def container(self, value: Any, depth: int, packs: bool = True) -> Structure:
        if depth >= MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        self.types.append(type(value))
        self.items += len(value)
        if self.items > _MANY_ITEMS:
            self.watch_for_repeats(value)
        if isinstance(value, dict):
            keys, packed, places, nbytes = sort_keys(tuple(value))
            self.count(nbytes)
            self.containers.append(places)
            return MAPPING, self.children(value, keys, depth), packed
        self.containers.append(isinstance(value, tuple))
        if packs and self.pack(value):
            return PACKED
        children = self.children(value, range(len(value)), depth)
        if packs and (spec := _packed_spec(children, self.specs)):
            start = -len(children)
            self.specs[start:], self.kinds[start:] = [spec], [tuple(self.kinds[start:])]
            return PACKED
        return SEQUENCE, children

    def pack(self, items: Any) -> bool:
        """Take a sequence as one new array, if it holds only `int`s that fit, or only `float`s."""
        if not only_numbers(items) or (self.writable and not isinstance(items, list)):
            return False
        dtype, (format, _) = _PYTHON_SCALARS[type(items[0])]
        try:
            array = np.fromiter(items, dtype, len(items))
        except OverflowError as error:
            reraise_from_handler(error)
            return False
        self.arrays.append(array)
        self.specs.append((format, array.shape))
        self.kinds.append(PYTHON_NUMBERS)
        if self.writable:
            self.homes.append((items, slice(None), array, PYTHON_NUMBERS))
        return True

    def children(self, container: Any, keys: Iterable[Any], depth: int) -> tuple[Structure, ...]:
        """The commonest leaves are taken in this loop, where a call would cost as much again."""
        arrays, specs, kinds, writable = self.arrays, self.specs, self.kinds, self.writable
        children = []
        for key in keys:
            child = container[key]
            own_type, structure = type(child), ARRAY
            try:
                if own_type is ndarray and self.device is CPU:
                    if writable:
                        _check_writable(child)
                    arrays.append(child)
                    specs.append((_format_code(child.dtype), child.shape))
                    kinds.append(NATIVE)
                elif own_type is float or (own_type is int and _INT_MIN <= child <= _INT_MAX):
                    dtype, spec = _PYTHON_SCALARS[own_type]
                    arrays.append(np.array(child, dtype))
                    specs.append(spec)
                    kinds.append(PYTHON_SCALAR)
                    if writable:
                        self.find_home(container, key, arrays[-1], PYTHON_SCALAR)
                elif isinstance(child, _CONTAINERS):
                    structure = self.container(child, depth + 1)
                else:
                    structure = self.leaf(child, container, key)
            except (TypeError, ValueError):
                self.path.append(key)
                raise
            if len(arrays) > MAX_ARRAYS:
                raise _WholeValueError(_TOO_MANY_ARRAYS)
            children.append(structure)
        return tuple(children)

    def leaf(self, value: Any, parent: Any, key: Any) -> Structure:
        if value is None or isinstance(value, _TEXTS) or _is_huge(value):
            if not self.carries:
                raise TypeError(f"{brief(value, 40)} is not a number that fits an array")
            if self.writable:
                self.find_home(parent, key, None, NATIVE)
            self.count(len(value) if isinstance(value, _TEXTS) else (value or 0).bit_length() // 8)
            self.plain.append(value)
            return PLAIN
        if isinstance(value, _SCALARS):
            kind = NUMPY_SCALAR if isinstance(value, np.generic) else PYTHON_SCALAR
            known = _PYTHON_SCALARS.get(type(value))
            array = np.array(value, known[0] if known else None)
            if self.writable:
                self.find_home(parent, key, array, kind)
        else:
            if self.unwrap is not None and type(value) is not ndarray:
                value = self.unwrap(value)
            array = self.device.view(value)
            kind = TENSOR if is_tensor(value) else NATIVE
            if self.writable:
                _check_writable(array)
        self.arrays.append(array)
        self.specs.append((_format_code(array.dtype), array.shape))
        self.kinds.append(kind)
        return ARRAY

    def count(self, nbytes: int) -> None:
        self.plain_bytes += nbytes
        if self.plain_bytes > plain.MAX_BYTES:
            plain.check_size(self.plain_bytes)

    def watch_for_repeats(self, container: Any) -> None:
        """Without a repeat, the walk is no longer than the value is large in memory."""
        if self.met is None:
            self.met = set()
        if id(container) not in self.met:
            return self.met.add(id(container))
        try:
            expansion = check_expansion(self.given)
            plain.check_size(expansion.text_bytes)
        except ValueError as error:
            raise _WholeValueError(error) from None
        if expansion.arrays > MAX_ARRAYS:
            raise _WholeValueError(_TOO_MANY_ARRAYS)
        # The rest of the walk cannot bring this up again.
        self.items = -math.inf
        return None

    def find_home(self, parent: Any, key: Any, array: Array | None, kind: int) -> None:
        if not isinstance(parent, _MUTABLE):
            raise ValueError("it cannot be written to; put it in an array, a dict or a list")
        self.homes.append((parent, key, array, kind))


@functools.cache
def _format_code(dtype: np.dtype[Any]) -> int:
    return int(format_of(dtype))


def _packed_spec(children: Sequence[Structure], specs: Sequence[ArraySpec]) -> ArraySpec | None:
    """Return a sequence's one spec, if it is packed. Its children's are the last of `specs`."""
    count = len(children)
    if not count or children[-1] != ARRAY or (last := specs[-1]) not in _PACKED_SPECS:
        return None
    alike = children.count(ARRAY) == count and specs[-count:].count(last) == count
    return (last[0], (count,)) if alike else None


def _is_huge(value: Any) -> bool:
    return type(value) is int and not _INT_MIN <= value <= _INT_MAX


def _check_writable(array: Array) -> None:
    if isinstance(array, ndarray) and not array.flags.writeable:
        raise ValueError("it is read-only")
    strides, shape = array.strides, array.shape
    if 0 in strides and array.size and any(shape[i] > 1 and not s for i, s in enumerate(strides)):
        raise ValueError("its elements share memory with one another")


def flatten(
    given: Any,
    device: Device,
    name: str,
    *,
    carries: bool = False,
    writable: bool = False,
    packs: bool = True,
    unwrap: Unwrap | None = None,
) -> Value:
    """Take apart the argument called `name`, copying no array. Raises ValueError.

    Only a value that `carries` may hold `str`, `bytes`, `None` and integers beyond 64 bits. Unless
    it `packs`, a value that is itself a list of numbers keeps an array for each. `unwrap` is
    given each array that is not exactly NumPy's, in order, and returns what is taken in its place.
    """
    own_type, taken = type(given), None
    try:
        # The commonest values need no walk.
        if own_type is ndarray and device is CPU:
            if writable:
                _check_writable(given)
            specs = ((_format_code(given.dtype), given.shape),)
            return Value(_new(Layout, (ARRAY, specs, 0)), _ONE_ARRAY, [given], [], given)
        if own_type in _SCALAR_LAYOUTS and not writable and not _is_huge(given):
            array = np.array(given, _PYTHON_SCALARS[own_type][0])
            return Value(_SCALAR_LAYOUTS[own_type], _ONE_SCALAR, [array], [], given)
        taken = _Flattener(given, device, carries, writable, unwrap)
        if isinstance(given, _CONTAINERS):
            structure = taken.container(given, 0, packs)
        else:
            structure = taken.leaf(given, None, None)
        blob = [np.frombuffer(plain.pack_leaves(taken.plain), np.uint8)] if taken.plain else []
    except (TypeError, ValueError) as error:
        path = () if taken is None or isinstance(error, _WholeValueError) else reversed(taken.path)
        where = "".join(f"[{brief(key)}]" for key in path)
        raise ValueError(f"{name}{where}: {error}") from None
    layout = _new(Layout, (structure, tuple(taken.specs), blob[0].size if blob else 0))
    tree_spec = _new(TreeSpec, (tuple(taken.kinds), tuple(taken.containers)))
    return Value(layout, tree_spec, taken.arrays, blob, given, taken.types, taken.homes)


def repacked(layout: Layout) -> Layout:
    """Return a layout whose formats were changed as `flatten` would give it.

    The mean of `[1, 2.5]` is a list of only floats, so it is packed although its input is not.
    """
    given, specs = iter(layout.arrays), list[ArraySpec]()

    def visit(structure: Structure) -> Structure:
        if structure in (ARRAY, PACKED):
            specs.append(next(given))
        if isinstance(structure, int):
            return structure
        children = tuple(map(visit, structure[1]))
        if structure[0] == SEQUENCE and (spec := _packed_spec(children, specs)):
            specs[-len(children) :] = [spec]
            return PACKED
        return structure[0], children, *structure[2:]

    return Layout(visit(layout.structure), tuple(specs), layout.plain_bytes)


def allocate(
    layout: Layout, tree_spec: TreeSpec, device: Device, out: Value | None = None
) -> Value:
    """Return a value to receive into: `out`'s arrays if there is one, or else new ones."""
    blob = [np.empty(layout.plain_bytes, np.uint8)] if layout.plain_bytes else []
    if out is not None:
        return Value(layout, out.tree_spec, out.arrays, blob, out.given, (), out.homes)
    arrays, kinds = [], tree_spec.kinds
    host, native = np.empty, np.empty if device is CPU else device.empty
    for index, (format, shape) in enumerate(layout.arrays):
        dtype, kind = numpy_dtype(format), kinds[index]
        if isinstance(kind, int):
            arrays.append((host if kind >= NUMPY_SCALAR else native)(shape, dtype))
        else:
            arrays += [(host if each >= NUMPY_SCALAR else native)((), dtype) for each in kind]
    return Value(layout, tree_spec, arrays, blob)


def check_registered(layout: Layout, tree_spec: TreeSpec) -> None:
    """Raise ValueError if `rebuild` would meet a type that this process has not registered."""


def rebuild(value: Value, device: Device) -> Any:
    """Return what the user gets for a value that has been received into."""
    structure, (kinds, containers) = value.layout.structure, value.tree_spec
    if structure == ARRAY and value.given is None and isinstance(own := kinds[0], int):
        return as_kind(value.arrays[0], own, device)
    leaves = iter(plain.unpack(value.blob[0].data) if value.blob else ())
    if value.given is not None:
        for home, key, array, kind in value.homes:
            home[key] = next(leaves) if array is None else as_kind(array, kind, device)
        return value.given
    if structure == PLAIN:
        return next(leaves)
    arrays, results = iter(value.arrays), []
    for own in kinds:
        if own == NATIVE:
            results.append(next(arrays))
        elif own == PYTHON_SCALAR:
            results.append(next(arrays).item())
        elif isinstance(own, int):
            results.append(as_kind(next(arrays), own, device))
        else:
            results.append([as_kind(next(arrays), each, device) for each in own])
    return _build(structure, iter(results), leaves, iter(containers), iter(value.types))


def as_kind(array: Array, kind: int, device: Device) -> Any:
    if kind >= PYTHON_SCALAR:
        return array.tolist()
    if kind == TENSOR:
        try:
            return device.to_torch(array)
        except ImportError as error:
            reraise_from_handler(error)
            # The sender has torch, and this process has not.
            return array
    return array if kind == NATIVE else array[()]


def _build(
    structure: Structure, results: _Items, leaves: _Items, containers: _Items, types: _Items
) -> Any:
    """Build a container from the next items: `results` for its specs, `leaves` for plain data."""
    container, own_type = next(containers), next(types, None)
    if structure == PACKED:
        children = next(results)
    else:
        children = []
        for child in structure[1]:
            if child == ARRAY:
                children.append(next(results))
            elif child == PLAIN:
                children.append(next(leaves))
            else:
                children.append(_build(child, results, leaves, containers, types))
        if structure[0] == MAPPING:
            built: dict[Any, Any] = OrderedDict() if own_type is OrderedDict else {}
            for key, index in restore_keys(structure[2], container):
                built[key] = children[index]
            return built
    return getattr(own_type, "_make", tuple)(children) if container else children


def paths(structure: Structure, prefix: str = "") -> Iterator[tuple[str, Structure]]:
    """Yield every leaf, packed list and empty container, with the subscripts that reach it."""
    if structure in (ARRAY, PLAIN, PACKED) or not structure[1]:
        yield prefix, structure
        return
    for index, child in enumerate(structure[1]):
        key = index if structure[0] == SEQUENCE else plain.unpack(structure[2][index])
        yield from paths(child, f"{prefix}[{brief(key)}]")
