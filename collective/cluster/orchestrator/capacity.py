"""An orchestrator that has run out of descriptors can still tell a newcomer so."""

import asyncio
import logging
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from collective.cluster.orchestrator.job import Job
from collective.cluster.orchestrator.messages import Cause, Dismiss, Profile
from collective.config import Config
from collective.limits import few_descriptors, limit_met
from collective.transport.sockets import STRANGER_SECONDS

log = logging.getLogger("collective.orchestrator")

# The rest of a start-up that did not fit have this long to come and be told.
_TELLING_SECONDS = 2.0
# Start-ups fail once nobody could be accepted for this long. A connection that does not
# authenticate is dropped sooner, so it cannot cause that.
_BLOCKED_SECONDS = STRANGER_SECONDS + 1
# A longer gap between two attempts to accept was a pause of this process, which does not count.
_LONGEST_GAP = 0.1


@dataclass
class _Refusal:
    dismissal: Dismiss
    untold: int
    timer: asyncio.TimerHandle


class Capacity:
    """Holds one descriptor back, so that the connection which meets the limit can be accepted.

    A start-up that does not fit fails on all of its nodes. The one that hosts the orchestrator is
    told last, since nobody can be told once it has gone. `jobs` is the orchestrator's own table.
    """

    def __init__(self, config: Config, jobs: Mapping[str, Job], *, embedded: bool) -> None:
        self._jobs = jobs
        self._ranks = (config.node_rank or 0,) if embedded else ()
        role = f"node {config.node_rank or 0}" if embedded else "`collective serve`"
        self._name = f"{role} (pid {os.getpid()} on {socket.gethostname()})"
        self._spare: int | None = None
        self._refusals: dict[str, _Refusal] = {}
        self._has_warned = False
        self._blocked_for = self._last_attempt = 0.0

    def reserve(self) -> str | None:
        """Take the spare descriptor, or else return the limit that prevents it."""
        if self._spare is None:
            try:
                self._spare = os.open("/", os.O_PATH)
            except OSError as error:
                return limit_met(error)
        return None

    def exhausted(self, error: OSError) -> None:
        """A connection could not be accepted. Others in the process may take the spare first."""
        self._release()
        text, now = self._explain(limit_met(error)), asyncio.get_running_loop().time()
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s", text)
        self._blocked_for += min(now - self._last_attempt, _LONGEST_GAP)
        self._last_attempt = now
        if self._blocked_for >= _BLOCKED_SECONDS:
            self._blocked_for, dismissal = 0.0, Dismiss(Cause.CONFIG, text, self._ranks)
            for name, job in list(self._jobs.items()):
                starter = next(iter(job.state.starters.values()), None)
                if starter and name not in self._refusals:
                    self._refuse(name, dismissal, starter.profile.num_nodes)

    def accepted(self) -> None:
        self._blocked_for = 0.0

    def lack_of_room(self) -> str | None:
        """Return a sentence that says why a participant's connection cannot be kept, if so."""
        return (limit := few_descriptors()) and self._explain(limit)

    def refusal(self, profile: Profile) -> Dismiss | None:
        """Return what to tell a newcomer, if there is no room for it or for its start-up."""
        name = profile.job
        if (refusal := None if profile.join else self._refusals.get(name)) is None:
            if (limit := self.reserve()) is None:
                return None
            dismissal = Dismiss(Cause.CONFIG, self._explain(limit), self._ranks)
            if profile.join:
                return dismissal
            refusal = self._refuse(name, dismissal, profile.num_nodes)
        refusal.untold -= 1
        if refusal.untold <= 0:
            self._finish(name)
        return refusal.dismissal

    def close(self) -> None:
        self._release()
        while self._refusals:
            self._refusals.popitem()[1].timer.cancel()

    def _release(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None

    def _refuse(self, name: str, dismissal: Dismiss, nodes: int) -> _Refusal:
        """Dismiss a start-up's nodes that are here, and keep the dismissal for those to come."""
        untold = nodes - self._refuse_starters(name, dismissal, host_too=False) - len(self._ranks)
        timer = asyncio.get_running_loop().call_later(_TELLING_SECONDS, self._finish, name)
        self._refusals[name] = _Refusal(dismissal, untold, timer)
        return self._refusals[name]

    def _finish(self, name: str) -> None:
        refusal = self._refusals.pop(name)
        refusal.timer.cancel()
        self._refuse_starters(name, refusal.dismissal, host_too=True)

    def _refuse_starters(self, name: str, dismissal: Dismiss, *, host_too: bool) -> int:
        job = self._jobs.get(name)
        return job.refuse_starters(dismissal, host_too=host_too) if job else 0

    def _explain(self, limit: str | None) -> str:
        return f"the orchestrator in {self._name} has no room for another connection: {limit}."
