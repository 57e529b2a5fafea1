"""A queue's `get`. It is done once it has claimed an item, which is taken only when it is returned.

So a `get` whose await is cancelled, or that nobody ever reads, can still give its item back.
"""

from collections.abc import Callable, Generator
from typing import Any, NoReturn, Self

from collective.channels import items
from collective.channels.calls import ChannelCall, Desk, Seat
from collective.channels.shelf import Delivery, Shelf
from collective.devices.base import DeviceError
from collective.errors import ClosedError, CollectiveError, UsageError
from collective.signals import reraise_from_handler
from collective.work import Work


class Claim(ChannelCall[Any]):
    """The call as the hub holds it. `stir` has the runtime's loop look at `shelf`."""

    __slots__ = ("_shelf", "_stir", "_verdict", "held")

    def __init__(
        self, desk: Desk, seat: Seat, label: str, shelf: Shelf, stir: Callable[[], None]
    ) -> None:
        super().__init__(desk, seat, label)
        self.held: list[Delivery] = []
        self.waits = self.is_withdrawable = True
        self._shelf, self._stir = shelf, stir
        # The first to set "read" decides whether the call returns its item or is withdrawn.
        self._verdict: dict[str, Any] = {}

    def drop(self) -> None:
        """Nobody can read it any more."""
        if "is over" not in self._verdict and self._error is None:
            self._withdraw()

    def _cancelled(self) -> None:
        if self._error is None and not self._verdict.setdefault("read", False):
            self._withdraw()

    def _withdraw(self) -> None:
        self.is_withdrawn = True
        self._give_back()
        super()._cancelled()

    def _give_back(self) -> None:
        self._shelf.restore(self.held)
        self._stir()

    def _outcome(self) -> Any:
        verdict = self._verdict
        if self._error is None and "is over" not in verdict:
            if not verdict.setdefault("read", True):
                raise self.withdrawn_error()
            for delivery in self.held[:1]:
                self._read(delivery)
        return verdict["value"] if self._error is None else super()._outcome()

    def _read(self, delivery: Delivery) -> None:
        """After Ctrl-C in here it runs again, and each step bears that."""
        try:
            self._verdict.setdefault("value", items.unpack(delivery.data, self.seat.device))
        except (ValueError, MemoryError, DeviceError) as error:
            reraise_from_handler(error)
            kind = UsageError if isinstance(error, ValueError) else CollectiveError
            text = f"{str(error).rstrip('.')}. The item is there for the next get"
            self._error = self.error(kind, text)
            return self._give_back()
        if not delivery.take():
            self._error = self.error(ClosedError, "it closed before the item was read")
            return None
        self._shelf.taken.append(delivery)
        self._stir()
        self._verdict["is over"] = True
        return None


class Get(Work[Any]):
    """The call as its maker holds it. Dropping this withdraws the claim, which the hub still holds.

    Otherwise a `get` whose `wait` had been given up would go on to claim an item out of turn.
    """

    __slots__ = ("_claim",)

    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    def __del__(self) -> None:
        if claim := getattr(self, "_claim", None):
            claim.drop()

    def __repr__(self) -> str:
        return repr(self._claim)

    def done(self) -> bool:
        return self._claim.done()

    def wait(self, timeout: float | None = None) -> Any:
        return self._claim.wait(timeout)

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        self._claim.add_done_callback(lambda _: callback(self))

    def __await__(self) -> Generator[Any, None, Any]:
        return (yield from self._claim.__await__())

    def send(self, value: None, /) -> Any:
        return self._claim.send(value)

    def throw(self, error: Any, value: Any = None, traceback: Any = None, /) -> NoReturn:
        self._claim.throw(error, value, traceback)
