"""A call on a topic, a queue or a guest's store, and whom it belongs to."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from collective.cluster.orchestrator.channel_messages import MAX_NAME
from collective.devices.base import Device
from collective.errors import CollectiveError, UsageError, brief
from collective.signals import reraise_from_handler
from collective.values.plain import plain_text
from collective.work import Work, seconds_of

T = TypeVar("T")
Line = OrderedDict[Any, None]

WITHDRAWN = "it was withdrawn when its await was cancelled"


class Seat(Protocol):
    """A guest, or one of a node's devices through all of its epochs. Any thread may ask it."""

    index: int
    device: Device

    @property
    def name(self) -> str:
        """What `holders` calls it."""

    @property
    def subject(self) -> str:
        """What an error calls it."""

    @property
    def ranks(self) -> tuple[int, ...]: ...

    @property
    def is_closed(self) -> bool: ...


class Desk(Protocol):
    """What a call needs of the hub."""

    timeout: float

    def run_callback(self, callback: Callable[[], None]) -> None: ...

    def withdraw(self, call: "ChannelCall[Any]") -> None: ...


class ChannelCall(Work[T]):
    """Only the runtime's thread ends one that has been submitted to the hub.

    Attributes:
        waits: It only waits for others, so closing ends it at once.
        is_withdrawable: Cancelling an await ends it. It `is_withdrawn` from that moment on.
        line: Until it ends, it stands in this line of calls that no later one may overtake.
        why_late: It returns what the call is waiting for, as a sentence for its time-out.
    """

    __slots__ = (
        "desk", "is_withdrawable", "is_withdrawn", "label", "line", "seat", "timeout", "waits",
        "why_late",
    )  # fmt: skip

    def __init__(self, desk: Desk, seat: Seat, label: str) -> None:
        super().__init__()
        self.desk, self.seat, self.label, self.timeout = desk, seat, label, desk.timeout
        self.waits = self.is_withdrawable = self.is_withdrawn = False
        self.line: Line | None = None
        self.why_late: Callable[[], str] = _no_answer

    def __repr__(self) -> str:
        return f"<Work: {self.label} on {self.seat.subject}, {'done' if self._done else 'pending'}>"

    def take_timeout(self, timeout: object) -> None:
        if timeout is not None:
            self.timeout = seconds_of(timeout)

    def error(self, kind: type[CollectiveError], text: object) -> CollectiveError:
        ranks = self.seat.ranks if kind is UsageError else ()
        return kind(f"{self.label} on {self.seat.subject}: {str(text).rstrip('.')}.", ranks)

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        """It leaves its line first, so that its caller's next call finds that empty."""
        if self.line is not None:
            self.line.pop(self, None)
        # That may hold the caller's arrays.
        self.why_late = _no_answer
        self._complete(value, error)

    def refuse(self, error: Exception) -> None:
        """End it on its maker's thread, because its arguments are invalid."""
        reraise_from_handler(error)
        self._complete(error=self.error(UsageError, error))

    def withdrawn_error(self) -> CollectiveError:
        return self.error(UsageError, WITHDRAWN)

    def _cancelled(self) -> None:
        if self.is_withdrawable and not self._done:
            self.is_withdrawn = True
            self.desk.withdraw(self)

    def _defer(self, callback: Callable[[], None]) -> None:
        self.desk.run_callback(callback)


class Stir:
    """Calling it has the runtime's loop review a queue, unless that is due already.

    It counts as due only once the message is posted, so neither Ctrl-C nor a signal handler that
    strikes in between can make another caller's go missing. The loop calls `clear` first.
    """

    __slots__ = ("_is_due", "_post")

    def __init__(self, post: Callable[[], object]) -> None:
        self._post, self._is_due = post, [False]

    def __call__(self) -> None:
        if not self._is_due[0]:
            self._is_due = is_due = [False]
            self._post()
            is_due[0] = True

    def clear(self) -> None:
        self._is_due = [False]


def _no_answer() -> str:
    return "the orchestrator had not answered"


def checked_name(name: object, method: str, seat: Seat) -> str:
    """Return the name of a topic or a queue, or raise UsageError."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        text = f"name must be a string of 1 to {MAX_NAME} characters, not {brief(name)}"
        raise UsageError(f"{method} on {seat.subject}: {text}.", seat.ranks)
    return plain_text(name)
