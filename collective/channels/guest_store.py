"""A guest's way to the job's store."""

from collections.abc import Callable
from typing import Any

from collective.channels.calls import ChannelCall, Seat
from collective.channels.hub import Hub
from collective.requests.control import LEAST_SECONDS, WAITS_FOR_KEYS
from collective.transport.waiting import Deadline, patience
from collective.values import plain
from collective.work import Work


def ask_store(
    hub: Hub, seat: Seat, op: str, timeout: object, check: Callable[[], tuple[Any, ...]]
) -> Work[Any]:
    """Make the store's request `op`. `check` returns its arguments, or raises ValueError."""
    call = ChannelCall[Any](hub, seat, f"store.{op}")
    if not hub.admits(call, timeout):
        return call
    try:
        args = check()
    except (TypeError, ValueError) as error:
        call.refuse(error)
        return call
    if op in WAITS_FOR_KEYS:
        call.waits = True
        call.why_late = lambda: (
            f"{args[0]!r:.500} had not been set. {hub.station.session.store_loss}".rstrip()
        )

    async def ask(deadline: Deadline) -> Any:
        async with patience(max(deadline.left, LEAST_SECONDS)):
            await hub.station.attached()
            answer = await hub.station.session.request(op, *args)
        return plain.unpack(answer) if op == "get" else answer

    return hub.submit(call, ask)
