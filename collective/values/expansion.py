"""How large a value is once everything that it holds several times is written out each time.

`x = [x, x]`, thirty times over, is thirty lists in memory and a billion to whoever walks it. Here
each container is visited once, so a walker can refuse such a value before it begins.
"""

from collections.abc import Mapping
from operator import countOf
from typing import Any, NamedTuple

from collective.values.registry import BY_TYPE

MAX_DEPTH = 32
MAX_ITEMS = 1 << 26
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, which is the limit"

_CONTAINERS = dict, list, tuple, Mapping
_TEXTS = str, bytes


class Expansion(NamedTuple):
    """What a value holds in all. The numbers in lists of numbers are not among its `items`.

    Attributes:
        arrays: Its leaves, other than plain data. A list of numbers counts as one.
        text_bytes: The least size of its text, bytes and huge integers, keys included.
        number_bytes: The least size of its lists of numbers, if they are packed as plain data.
    """

    depth: int
    items: int
    arrays: int
    text_bytes: int
    number_bytes: int


def only_numbers(items: Any) -> bool:
    """Return whether a sequence holds only `int`s or only `float`s. No subclass of them counts."""
    first = type(items[0]) if items else None
    return (first is float or first is int) and countOf(map(type, items), first) == len(items)


def check_expansion(value: Any) -> Expansion:
    """Measure a value. Raises ValueError if it is too deep, holds itself, or has too many items."""
    if not _is_container(value):
        return Expansion(0, 0, 0, 0, 0)
    expansion = _measure(value, 1, {})
    if expansion.items > MAX_ITEMS:
        raise ValueError(
            f"it holds {expansion.items:,} items, where a container counts each time that it is "
            f"held, and the limit is {MAX_ITEMS:,}"
        )
    return expansion


def _is_container(value: Any) -> bool:
    registered = BY_TYPE.get(type(value))
    return isinstance(value, _CONTAINERS) if registered is None else not registered.is_enum


def _measure(container: Any, level: int, known: dict[int, tuple[Expansion, Any]]) -> Expansion:
    """`known` holds on to each container, since a mapping may make its values when asked."""
    if level > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if (found := known.get(id(container))) is None:
        found = known[id(container)] = _add_up(container, level, known), container
    if level + found[0].depth - 1 > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    return found[0]


def _add_up(container: Any, level: int, known: dict[int, tuple[Expansion, Any]]) -> Expansion:
    depth = arrays = text_bytes = number_bytes = 0
    registered = BY_TYPE.get(type(container))
    items = len(registered.fields if registered else container)
    if registered and registered.is_dataclass:
        container = registered.items(container)
    elif not isinstance(container, list | tuple):
        for key in container:
            if isinstance(key, _TEXTS):
                text_bytes += len(key)
            elif _is_container(key):
                inner = _measure(key, 1, known)
                text_bytes += inner.items + inner.text_bytes + inner.number_bytes
        container = container.values()
    elif only_numbers(container):
        if type(container[0]) is float:
            return Expansion(1, 0, 1, 0, 9 * items)
        if min(container) >= -(1 << 63) and max(container) < 1 << 63:
            return Expansion(1, 0, 1, 0, items)
    for item in container:
        if isinstance(item, _TEXTS):
            text_bytes += len(item)
        elif type(item) is int and not -(1 << 63) <= item < 1 << 63:
            text_bytes += item.bit_length() // 8
        elif type(item) is int or type(item) is float:
            arrays += 1
        elif item is None:
            continue
        elif _is_container(item):
            inner = _measure(item, level + 1, known)
            depth = max(depth, inner.depth)
            items += inner.items
            arrays += inner.arrays
            text_bytes += inner.text_bytes
            number_bytes += inner.number_bytes
        elif type(item) not in BY_TYPE:
            arrays += 1
    return Expansion(depth + 1, items, arrays, text_bytes, number_bytes)
