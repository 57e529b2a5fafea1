"""Takes users' values apart into arrays and plain data.

It also offers the names of `layout.py` and `building.py`, which describe and rebuild such values.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from collective.devices.base import Array, Device, is_tensor
from collective.devices.cpu import CPU
from collective.dtypes import Described
from collective.errors import brief
from collective.formats import CODES, element_of, native_format
from collective.signals import reraise_from_handler
from collective.values import plain
from collective.values.building import allocate, as_kind, check_registered, rebuild
from collective.values.expansion import MAX_DEPTH, TOO_DEEP, check_expansion, only_numbers
from collective.values.keys import sort_keys
from collective.values.layout import (
    ARRAY,
    MAPPING,
    NATIVE,
    NUMPY_SCALAR,
    PACKED,
    PLAIN,
    PYTHON_NUMBERS,
    PYTHON_SCALAR,
    RECORD,
    SEQUENCE,
    TENSOR,
    ArraySpec,
    Home,
    Layout,
    Structure,
    TreeSpec,
    Value,
    alone,
    packed_spec,
    paths,
    repacked,
    spec_bytes,
    spec_of,
)
from collective.values.registry import BY_TYPE, Mention, Registered, advice_for

__all__ = [
    "ARRAY", "MAPPING", "MAX_ARRAYS", "NATIVE", "NUMPY_SCALAR", "PACKED", "PLAIN", "PYTHON_NUMBERS",
    "PYTHON_SCALAR", "RECORD", "SEQUENCE", "TENSOR", "ArraySpec", "Layout", "Structure", "TreeSpec",
    "Value", "allocate", "alone", "as_kind", "check_registered", "flatten", "is_one_array", "paths",
    "rebuild", "repacked", "spec_bytes", "spec_of",
]  # fmt: skip

MAX_ARRAYS = 65_536
_TOO_MANY_ARRAYS = f"it holds more than {MAX_ARRAYS:,} arrays, which is the limit"
# A walk that has met this many items, and then meets a container twice, looks ahead to its end.
_MANY_ITEMS = 4096

Unwrap = Callable[[Any], Any]

# These are the dtype and the spec that each type of Python scalar travels as.
_PYTHON_SCALARS: dict[type, tuple[np.dtype[Any], ArraySpec]] = {
    own_type: (np.dtype(name), (CODES[name], ()))
    for own_type, name in {
        bool: "bool",
        int: "int64",
        float: "float64",
        complex: "complex128",
    }.items()
}
_INT_MIN, _INT_MAX = -(1 << 63), (1 << 63) - 1
# A union that is spelt out in a call of `isinstance` is made anew each time.
_CONTAINERS, _MUTABLE, _TEXTS = (dict, list, tuple), (dict, list), (str, bytes)
_NO_ARRAYS = _CONTAINERS + _TEXTS
_SCALARS = float, int, np.generic, complex
# A named tuple's own constructor is Python code, and takes twice as long as this.
_new = tuple.__new__

_ONE_ARRAY = TreeSpec((NATIVE,))
_ONE_SCALAR = TreeSpec((PYTHON_SCALAR,))
_SCALAR_LAYOUTS = {own_type: alone(spec) for own_type, (_, spec) in _PYTHON_SCALARS.items()}


class _WholeValueError(ValueError):
    """The value as a whole is over a limit, so no one item of it is to blame."""


class _Fields:
    """A dataclass's fields, as the items of a container."""

    __slots__ = ("instance", "items", "registered")

    def __init__(self, instance: Any, registered: Registered) -> None:
        self.instance, self.registered = instance, registered
        self.items = dict(zip(registered.fields, registered.items(instance), strict=True))

    def __getitem__(self, name: str) -> Any:
        return self.items[name]

    def __setitem__(self, name: str, item: Any) -> None:
        setattr(self.instance, name, item)


class _Flattener:
    """Walks one value. After an error, `path` has the steps that lead to it, innermost first."""

    __slots__ = (
        *("arrays", "carries", "containers", "device", "given", "homes", "kinds", "path"),
        *(
            "items",
            "mentions",
            "met",
            "plain",
            "plain_bytes",
            "specs",
            "types",
            "unwrap",
            "writable",
        ),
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
        self.homes: list[Home] = []
        self.path: list[str] = []
        self.mentions: list[Mention] = []
        # Plain data and keys are counted on the way, to refuse too much before it is packed.
        self.plain_bytes = 0
        self.items: float = 0
        self.met: set[int] | None = None

    def container(self, value: Any, depth: int, packs: bool = True) -> Structure:
        if depth >= MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        self.types.append(own_type := type(value))
        self.items += len(value)
        if self.items > _MANY_ITEMS:
            self.watch_for_repeats(value)
        if isinstance(value, dict):
            keys, packed, places, nbytes, mentions = sort_keys(tuple(value))
            self.count(nbytes)
            if mentions:
                self.mentions += mentions
            self.containers.append(places)
            return MAPPING, self.children(value, keys, depth), packed
        if own_type in BY_TYPE:
            self.containers.append(self.mention(value))
        else:
            self.containers.append(isinstance(value, tuple))
        if packs and self.pack(value):
            return PACKED
        children = self.children(value, range(len(value)), depth)
        if packs and (spec := packed_spec(children, self.specs)):
            start = -len(children)
            self.specs[start:], self.kinds[start:] = [spec], [tuple(self.kinds[start:])]
            return PACKED
        return SEQUENCE, children

    def record(self, value: Any, registered: Registered, depth: int) -> Structure:
        if depth >= MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        self.types.append(type(value))
        self.items += len(registered.fields)
        if self.items > _MANY_ITEMS:
            self.watch_for_repeats(value)
        self.containers.append(mention := self.mention(value))
        return RECORD, self.children(_Fields(value, registered), registered.fields, depth), mention

    def mention(self, value: Any) -> Mention:
        name, detail = mention = BY_TYPE[type(value)].mention(value)
        self.count(len(name) + sum(map(len, detail)))
        self.mentions.append(mention)
        return mention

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
        children, on_cpu = [], self.device is CPU
        for key in keys:
            child = container[key]
            own_type, structure = type(child), ARRAY
            try:
                if own_type is ndarray and on_cpu and (code := native_format(child.dtype)) >= 0:
                    if writable:
                        _check_writable(child)
                    arrays.append(child)
                    specs.append((code, child.shape))
                    kinds.append(NATIVE)
                elif own_type is float or (own_type is int and _INT_MIN <= child <= _INT_MAX):
                    dtype, spec = _PYTHON_SCALARS[own_type]
                    arrays.append(np.array(child, dtype))
                    specs.append(spec)
                    kinds.append(PYTHON_SCALAR)
                    if writable:
                        self.find_home(container, key, arrays[-1], PYTHON_SCALAR)
                elif own_type in BY_TYPE:
                    structure = self.registered(child, depth + 1, container, key)
                elif isinstance(child, _CONTAINERS):
                    structure = self.container(child, depth + 1)
                else:
                    structure = self.leaf(child, container, key)
            except (TypeError, ValueError):
                self.path.append(f".{key}" if type(container) is _Fields else f"[{brief(key)}]")
                raise
            if len(arrays) > MAX_ARRAYS:
                raise _WholeValueError(_TOO_MANY_ARRAYS)
            children.append(structure)
        return tuple(children)

    def registered(self, value: Any, depth: int, parent: Any, key: Any) -> Structure:
        """An enum's member is plain data, but in a reduction it is the number that it may be."""
        registered = BY_TYPE[type(value)]
        if registered.is_dataclass:
            return self.record(value, registered, depth)
        if registered.is_tuple:
            return self.container(value, depth)
        if not self.carries:
            if not isinstance(value, _SCALARS):
                raise TypeError(f"{brief(value, 40)} is not a number that fits an array")
            return self.leaf(value, parent, key)
        if self.writable:
            self.find_home(parent, key, None, NATIVE)
        self.mention(value)
        self.plain.append(value)
        return PLAIN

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
            if array.base is not None:
                # A structured scalar is a view of the array that it was taken from.
                array = array.copy()
            if self.writable:
                self.find_home(parent, key, array, kind)
        else:
            if self.unwrap is not None and type(value) is not ndarray:
                value = self.unwrap(value)
            try:
                array = self.device.view(value)
            except TypeError as error:
                reraise_from_handler(error)
                raise TypeError(f"{error}{advice_for(value)}") from None
            kind = TENSOR if is_tensor(value) else NATIVE
            if self.writable:
                _check_writable(array)
        if type(element := element_of(array.dtype)) is Described:
            self.count(len(element.text))
        self.arrays.append(array)
        self.specs.append((element, array.shape))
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
        if not isinstance(parent, _MUTABLE) and (
            type(parent) is not _Fields or parent.registered.is_frozen
        ):
            raise ValueError("it cannot be written to; put it in an array, a dict or a list")
        self.homes.append((parent, key, array, kind))


def is_one_array(value: Any) -> bool:
    """Return whether a value that is carried would be a single array or scalar, if anything."""
    if value is None or isinstance(value, _NO_ARRAYS):
        return False
    return not (type(value) in BY_TYPE or _is_huge(value))


def _is_huge(value: Any) -> bool:
    return type(value) is int and not _INT_MIN <= value <= _INT_MAX


def _check_writable(array: Array) -> None:
    if isinstance(array, ndarray) and not array.flags.writeable:
        raise ValueError("it is read-only")
    strides, shape = array.strides, array.shape
    if 0 in strides and array.nbytes and any(shape[i] > 1 and not s for i, s in enumerate(strides)):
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

    Only a value that `carries` may hold `str`, `bytes`, `None`, integers beyond 64 bits and the
    members of registered enums. Unless it `packs`, a value that is itself a list of numbers keeps
    an array for each. `unwrap` is given each array that is not exactly NumPy's, in order, and
    returns what is taken in its place.
    """
    own_type, taken = type(given), None
    try:
        # The commonest values need no walk.
        if own_type is ndarray and device is CPU:
            if writable:
                _check_writable(given)
            specs = ((element_of(given.dtype), given.shape),)
            return Value(_new(Layout, (ARRAY, specs, 0, ())), _ONE_ARRAY, [given], [], given)
        if own_type in _SCALAR_LAYOUTS and not writable and not _is_huge(given):
            array = np.array(given, _PYTHON_SCALARS[own_type][0])
            return Value(_SCALAR_LAYOUTS[own_type], _ONE_SCALAR, [array], [], given)
        taken = _Flattener(given, device, carries, writable, unwrap)
        if own_type in BY_TYPE and not BY_TYPE[own_type].is_tuple:
            structure = taken.registered(given, 0, None, None)
        elif isinstance(given, _CONTAINERS):
            structure = taken.container(given, 0, packs)
        else:
            structure = taken.leaf(given, None, None)
        mentions = tuple(dict.fromkeys(taken.mentions)) if taken.mentions else ()
        pack = plain.pack if mentions else plain.pack_leaves
        blob = [np.frombuffer(pack(taken.plain), np.uint8)] if taken.plain else []
    except (TypeError, ValueError) as error:
        path = () if taken is None or isinstance(error, _WholeValueError) else reversed(taken.path)
        raise ValueError(f"{name}{''.join(path)}: {error}") from None
    layout = _new(Layout, (structure, tuple(taken.specs), blob[0].size if blob else 0, ()))
    tree_spec = _new(TreeSpec, (tuple(taken.kinds), tuple(taken.containers), mentions))
    return Value(layout, tree_spec, taken.arrays, blob, given, taken.types, taken.homes)
