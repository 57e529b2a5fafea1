"""What the machines need to know of a local rank's call."""

from typing import Protocol, TypeVar

from collective.requests.request import Description, Request


class CallView(Protocol):
    """A collective's `sequence` counts the earlier uses of its `name`. Other calls have none."""

    id: int
    rank: int
    method: str
    kind: type[Request]
    name: str | None
    sequence: int | None
    started: float
    timeout: float
    request: Request | None

    @property
    def label(self) -> str: ...

    @property
    def place(self) -> str: ...

    def describe(self) -> Description: ...


C = TypeVar("C", bound=CallView)
