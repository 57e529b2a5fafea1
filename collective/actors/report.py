"""What a node tells `collective status` of itself."""

import time
from typing import Any

from collective.actors.coordinator import CoordinatorActor
from collective.actors.member import Member

_MAX_CALLS = 32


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
        "unnamed_calls": member.counts[None],
        "pending": len(calls),
        "calls": [
            {
                "method": call.method,
                "name": call.name,
                "sequence": call.sequence,
                "seconds": now - call.started,
                "at": call.place,
            }
            for call in calls[:_MAX_CALLS]
        ],
    }
