"""Gathers a node's clients in reform(), as the orchestrator gathers the nodes."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from collective.actors.call import Call
from collective.actors.coordinator import CoordinatorActor
from collective.actors.member import Member
from collective.errors import CollectiveError, CollectiveTimeoutError, name_all

# How long a client that was at fault has to join the others.
_GRACE_SECONDS = 1.0
_LOOK_SECONDS = 0.1

# (survivors, min_nodes, seconds) to each one's next client, or None if it closed meanwhile.
Advance = Callable[[Sequence[Member], int, float], Awaitable[Sequence[Any]]]


class Reform:
    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._asking: dict[Member, tuple[Call, int]] = {}
        self._changed = asyncio.Event()
        self.task: asyncio.Task[None] | None = None

    def ask(self, call: Call, min_nodes: int) -> bool:
        """Returns whether the call was accepted. Either way it is ended here."""
        member = call.member
        if member.closed:
            call.end(error=member.closed_error(call))
        elif member in self._asking:
            call.end(error=member.usage_error(call, "this client already waits in reform()"))
        else:
            self._asking[member] = call, min_nodes
            self.task = self.task or member.runtime.spawn(self._run(member.coordinator))
        return not call.done()

    def review(self) -> None:
        """A client has closed, or its calls have ended."""
        for member in [member for member in self._asking if member.closed]:
            call, _ = self._asking.pop(member)
            call.end(error=member.closed_error(call))
        self._changed.set()

    async def _run(self, old: CoordinatorActor) -> None:
        try:
            deadline = await self._gather(old)
            asked = {m: self._asking[m] for m in old.world.members.values() if m in self._asking}
            if asked:
                min_nodes = max(min_nodes for _, min_nodes in asked.values())
                seconds = max(0.0, deadline - time.monotonic())
                clients = await self._advance(list(asked), min_nodes, seconds)
                for (call, _), client in zip(asked.values(), clients, strict=True):
                    if client is not None:
                        call.end(client)
        except CollectiveError as error:
            for call, _ in self._asking.values():
                call.end(error=copy.copy(error))
        finally:
            for member, (call, _) in self._asking.items():
                call.end(error=member.closed_error(call))
            self._asking.clear()
            self.task = None

    async def _gather(self, coordinator: CoordinatorActor) -> float:
        """Wait for all survivors to ask, and for their calls to end. Returns the deadline."""
        began = time.monotonic()
        while self._asking:
            now = time.monotonic()
            deadline = min(call.started + call.timeout for call, _ in self._asking.values())
            members = coordinator.world.members.values()
            absent = [m for m in members if m not in self._asking and not m.closed]
            if now - began > _GRACE_SECONDS:
                absent = [m for m in absent if m.world_rank not in coordinator.breaks.at_fault]
            late = absent or list(coordinator.departures.draining.values())
            if not late:
                return deadline
            if now >= deadline:
                ranks = [member.world_rank for member in late]
                why = "had not called it" if absent else "still had calls in flight"
                text = f"reform: {name_all(ranks)} {why} by the deadline."
                raise CollectiveTimeoutError(text, ranks)
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._changed.wait()
        return began
