"""The users' types that travel as themselves. A peer's name for one is only ever looked up here."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from collective.errors import UsageError, brief, printable
from collective.signals import cached_property, reraise_from_handler

T = TypeVar("T", bound=type)

# A mention is a type's name with what the receiver's type of that name must have: these fields, a
# member of this name, or for a flag the member whose value is this hexadecimal number.
Mention = tuple[str, tuple[str, ...] | str]

# This is CPython's flag for a class whose instances have no state but their attributes.
_HEAP_TYPE = 1 << 9


class UnregisteredError(UsageError):
    """A value holds a type that this process has not registered, or has defined differently."""


class Registered:
    """A registered class. Instances are taken apart and made without running its constructor."""

    def __init__(self, own_type: Any) -> None:
        self.type = own_type
        # A process that multiprocessing has spawned runs the main module under another name.
        module = "__main__" if own_type.__module__ == "__mp_main__" else own_type.__module__
        self.name = f"{module}.{own_type.__qualname__}"
        self.is_enum = issubclass(own_type, enum.Enum)
        self.is_tuple = issubclass(own_type, tuple) and not self.is_enum
        self.is_dataclass = not (self.is_enum or self.is_tuple)

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """They are read at first use, since `@dataclass` may be applied after the registration."""
        if self.is_dataclass:
            return tuple(field.name for field in dataclasses.fields(self.type))
        return tuple(self.type._fields) if self.is_tuple else ()

    @property
    def is_frozen(self) -> bool:
        return not self.is_dataclass or bool(self.type.__dataclass_params__.frozen)

    def mention(self, value: Any) -> Mention:
        """Return an instance's mention, or raise ValueError."""
        if not self.is_enum:
            return self.name, self.fields
        if isinstance(value, enum.Flag):
            return self.name, hex(value._value_)
        if self.type.__members__.get(value._name_) is not value:
            raise ValueError(f"{brief(value)} is not one of the named members of {self.name}")
        return self.name, value._name_

    def items(self, value: Any) -> Sequence[Any]:
        """Return what an instance has in its fields, or raise ValueError."""
        if not self.is_dataclass:
            return tuple(value) if self.is_tuple else ()
        try:
            return [getattr(value, name) for name in self.fields]
        except AttributeError as error:
            reraise_from_handler(error)
            raise ValueError(f"a field of this {self.name} is not set ({error})") from None

    def make(self, items: Iterable[Any]) -> Any:
        """Return the instance with these items in its fields."""
        if self.is_tuple:
            items = tuple(items)
            if len(items) != len(self.fields):
                raise ValueError(f"{self.name} has {len(self.fields)} fields, not {len(items)}")
            return tuple.__new__(self.type, items)
        value = object.__new__(self.type)
        for name, item in zip(self.fields, items, strict=True):
            object.__setattr__(value, name, item)
        return value

    def member(self, key: str) -> Any:
        """Return the enum's member that a mention names, or None."""
        if not issubclass(self.type, enum.Flag):
            return self.type.__members__.get(key)
        try:
            member = self.type(int(key, 16))
        except ValueError as error:
            reraise_from_handler(error)
            return None
        # A flag may drop the bits that it does not know, or give way to an `int`.
        return member if hex(getattr(member, "_value_", 0)) == key else None


# A class that has been defined again keeps its entry here, so its instances can still be sent.
BY_TYPE: dict[type, Registered] = {}
_by_name: dict[str, Registered] = {}
# These are the registered enums whose members are also `str`s.
TEXT_ENUMS: set[type] = set()
# This grows with each registration, so that what has been built from names can be told to be stale.
changes: list[None] = []


def register_type(cls: T) -> T:
    """Let a dataclass, a named tuple or an enum travel as itself, and return the class.

        @collective.register_type
        @dataclasses.dataclass
        class Rollout:
            observations: np.ndarray
            reward: float

    The sender and the receiver each register it, and it is matched by its module and qualified
    name. Nothing is imported or unpickled. Only its fields travel, and the receiver sets them
    without calling `__init__` or `__post_init__`. A later class of the same name takes its place.

    Args:
        cls: The class. A subclass has to be registered by itself.

    Raises:
        UsageError: It is no dataclass, named tuple or enum.
    """
    if complaint := _why_not(cls):
        raise UsageError(f"register_type: {brief(cls, 200)} {complaint}.")
    registered = Registered(cls)
    BY_TYPE[cls] = _by_name[registered.name] = registered
    if issubclass(cls, str):
        TEXT_ENUMS.add(cls)
    changes.append(None)
    return cls


def _why_not(cls: Any) -> str | None:
    if not isinstance(cls, type):
        return "is not a class"
    if issubclass(cls, enum.Enum) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return None
    if not dataclasses.is_dataclass(cls):
        return "is no dataclass, named tuple or enum; put @register_type above @dataclass"
    for base in cls.__mro__[:-1]:
        if not base.__flags__ & _HEAP_TYPE:
            return f"is also a {base.__name__}, whose contents are not among its fields"
    return None


def find(mention: Mention, preferred: type | None = None) -> Registered:
    """Return the class that fits a mention, or raise UnregisteredError.

    Of several that were registered under its name, that is the `preferred` one, or else the latest.
    """
    name, detail = mention
    registered = BY_TYPE.get(preferred) if preferred else None
    if registered is None or registered.name != name or registered.fields != detail:
        registered = _by_name.get(name)
    if registered is None:
        raise UnregisteredError(
            f"the value holds a {printable(name, 200)}, which this process has not registered. "
            "Define that class here too, under @collective.register_type"
        )
    if isinstance(detail, str):
        if registered.is_enum and registered.member(detail) is not None:
            return registered
        difference = f"has no member {printable(detail, 200)}"
    elif registered.is_enum or registered.fields != detail:
        own, sent = (printable(", ".join(each), 500) for each in (registered.fields, detail))
        difference = f"has the fields ({own}), and the sender's ({sent})"
    else:
        return registered
    raise UnregisteredError(
        f"the {name} that this process has registered {difference}. "
        "Register the same definition in both processes"
    )


def instance(mention: Mention, items: Iterable[Any] = (), preferred: type | None = None) -> Any:
    """Return the member that is mentioned, or else the instance that has these items."""
    registered, detail = find(mention, preferred), mention[1]
    return registered.member(detail) if isinstance(detail, str) else registered.make(items)


def advice_for(value: Any) -> str:
    """Return the words to add to the refusal of a value whose class could be registered."""
    is_fit = type(value) not in BY_TYPE and _why_not(type(value)) is None
    return "; register its class with @collective.register_type" if is_fit else ""
