"""Walking nested dicts, lists, tuples and registered dataclasses."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from collective.errors import brief
from collective.extension import BY_TYPE, check_expansion

Path = tuple[Any, ...]


def map_leaves(
    change: Callable[[Path, Any], Any],
    value: Any,
    is_leaf: Callable[[Path, Any], bool] = lambda path, value: False,
    path: Path = (),
) -> Any:
    """Return the same containers around `change(path, leaf)`. `is_leaf` can make one a leaf."""
    registered = BY_TYPE.get(type(value))
    is_nested = not registered.is_enum if registered else isinstance(value, Mapping | list | tuple)
    if not is_nested or is_leaf(path, value):
        return change(path, value)
    if not path:
        check_expansion(value)
    if registered and registered.is_dataclass:
        fields = zip(registered.fields, registered.items(value), strict=True)
        return registered.make(map_leaves(change, x, is_leaf, (*path, name)) for name, x in fields)
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    changed = {key: map_leaves(change, child, is_leaf, (*path, key)) for key, child in items}
    if isinstance(value, Mapping):
        return OrderedDict(changed) if isinstance(value, OrderedDict) else changed
    make = list if isinstance(value, list) else getattr(value, "_make", tuple)
    return make(changed.values())


def subscripts(path: Path) -> str:
    return "".join(f"[{brief(key)}]" for key in path)
