"""What a node tells `collective status` of itself."""

import time
from typing import Any

from collective.actors.call import Call
from collective.actors.coordinator import CoordinatorActor
from collective.actors.member import Member
from collective.requests.point_to_point import Recv, Send

_MAX_CALLS = 32
_MAX_NAMES = 256


def report(coordinator: CoordinatorActor | None) -> Any:
    """Plain data: one entry for each local rank of each group."""
    return [_entry(member) for member in coordinator.members()] if coordinator else []


def _entry(member: Member) -> dict[str, Any]:
    group, now = member.group, time.monotonic()
    calls = member.calls()
    return {
        "rank": member.world_rank,
        "group": group.id,
        "world": group is member.coordinator.world,
        "group_ranks": group.ranks,
        "left": member.left,
        "broken": group.fault and group.fault.reason,
        "made": _made(member, calls),
        "pending": len(calls),
        "calls": [
            {
                "method": call.method,
                "name": call.name,
                "sequence": call.sequence,
                "seconds": now - call.started,
                "at": call.place,
                "peer": _peer(call),
            }
            for call in calls[:_MAX_CALLS]
        ],
    }


def _made(member: Member, calls: list[Call]) -> list[tuple[str | None, int]]:
    """How many collectives it has made under each name: the pending names, then the newest."""
    counts = member.counts.copy()
    names = dict.fromkeys([None, *(call.name for call in calls), *reversed(counts)])
    return [(name, counts.get(name, 0)) for name in list(names)[:_MAX_NAMES]]


def _peer(call: Call) -> int | None:
    """The world rank at the other end of a `send`, or of a `recv` that names one."""
    request, ranks = call.request, call.member.group.ranks
    if isinstance(request, Send):
        return ranks[request.target]
    if isinstance(request, Recv) and request.source is not None:
        return ranks[request.source]
    return None
