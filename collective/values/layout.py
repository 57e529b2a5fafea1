"""What is said about a value so that it can be moved, and the value itself once taken apart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from collective.devices.base import Array
from collective.errors import brief, printable
from collective.formats import ITEM_BYTES, Element, Format, element_of
from collective.values import plain
from collective.values.registry import Mention

# A structure is a leaf, (SEQUENCE, children), (MAPPING, children, packed keys) with a dict's items
# in the order of those keys, or (RECORD, children, mention) for a registered dataclass. A sequence
# of only int64 scalars, or only float64 scalars, is the leaf PACKED, with the spec of a vector.
# That holds whatever kind of scalar each item was given as, so two values match exactly if their
# structures and specs are equal.
ARRAY, PLAIN, SEQUENCE, MAPPING, PACKED, RECORD = range(6)
Structure = Any
# An array's kind says what it was given as, and so what it comes back as.
NATIVE, TENSOR, NUMPY_SCALAR, PYTHON_SCALAR, PYTHON_NUMBERS = range(5)
Home = tuple[Any, Any, Array | None, int]

_PACKED_SPECS = (int(Format.INT64), ()), (int(Format.FLOAT64), ())

# Layouts and tree specs travel in messages, and msgspec checks these bounds when they arrive.
_Size = Annotated[int, Meta(ge=0)]
_Kind = Annotated[int, Meta(ge=NATIVE, le=PYTHON_NUMBERS)]
# An array is specified by its dtype, as that travels, and by its shape.
ArraySpec = tuple[Element, tuple[_Size, ...]]


def spec_bytes(spec: ArraySpec) -> int:
    return ITEM_BYTES[spec[0]] * math.prod(spec[1])


def spec_of(array: Array) -> ArraySpec:
    """Return an array's spec, or raise TypeError if its dtype cannot travel."""
    return element_of(array.dtype), array.shape


class Layout(NamedTuple):
    """What ranks must know of a value to move it.

    Attributes:
        ties: For each array that does not travel, its index and that of the earlier one that it
            repeats. Only `ties.tied` gives a layout any.
    """

    structure: Structure
    arrays: tuple[ArraySpec, ...]
    plain_bytes: _Size = 0
    ties: tuple[tuple[_Size, _Size], ...] = ()

    @property
    def nbytes(self) -> int:
        total = self.plain_bytes
        for element, shape in self.arrays:
            total += ITEM_BYTES[element] * math.prod(shape) if shape else ITEM_BYTES[element]
        return total

    @property
    def wire_bytes(self) -> int:
        """This is the size of what travels."""
        total = self.nbytes
        for index, _ in self.ties:
            total -= spec_bytes(self.arrays[index])
        return total


def alone(spec: ArraySpec) -> Layout:
    """Return the layout of a value that is one array."""
    return Layout(ARRAY, (spec,))


class TreeSpec(NamedTuple):
    """How a value looked to its maker, which need not be the same on all ranks.

    Attributes:
        kinds: The kind for each spec. A packed list that does not hold only Python's own numbers
            has a tuple, with the kind of each item.
        containers: For each container, outermost first, a dict's order of keys, the mention of a
            registered type, or whether a sequence is a tuple.
        mentions: All that the value needs of registered types, in its keys and plain data too.
    """

    kinds: tuple[_Kind | tuple[_Kind, ...], ...]
    containers: tuple[Any, ...] = ()
    mentions: tuple[Mention, ...] = ()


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
    homes: Sequence[Home] = ()


def packed_spec(children: Sequence[Structure], specs: Sequence[ArraySpec]) -> ArraySpec | None:
    """Return a sequence's one spec, if it is packed. Its children's are the last of `specs`."""
    count = len(children)
    if not count or children[-1] != ARRAY or (last := specs[-1]) not in _PACKED_SPECS:
        return None
    alike = children.count(ARRAY) == count and specs[-count:].count(last) == count
    return (last[0], (count,)) if alike else None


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
        if structure[0] == SEQUENCE and (spec := packed_spec(children, specs)):
            specs[-len(children) :] = [spec]
            return PACKED
        return structure[0], children, *structure[2:]

    return Layout(visit(layout.structure), tuple(specs), layout.plain_bytes)


def paths(structure: Structure, prefix: str = "") -> Iterator[tuple[str, Structure]]:
    """Yield every leaf, packed list and empty container, with the subscripts that reach it."""
    if structure in (ARRAY, PLAIN, PACKED) or not structure[1]:
        yield prefix, structure
        return
    for step, child in steps(structure):
        yield from paths(child, prefix + step)


def steps(container: Structure) -> Iterator[tuple[str, Structure]]:
    """Yield each child with its subscript, which is the same whatever types are registered."""
    for index, child in enumerate(container[1]):
        if container[0] == RECORD:
            yield f".{printable(container[2][1][index], 60)}", child
        else:
            key = index if container[0] == SEQUENCE else plain.quote(container[2][index])
            yield f"[{brief(key)}]", child
