"""A membership that its nodes can restore, after the orchestrator has forgotten them.

The job is restored from the newest roster that a member brings, and all the others are then away.
`recovery.py` says when it may go on without them. Nothing here does I/O.
"""

from typing import NamedTuple

from msgspec import structs

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.membership import REPLACED, Membership
from collective.cluster.orchestrator.messages import Ask, Cause, Profile
from collective.cluster.orchestrator.records import Absence, NodeRecord, Proposal
from collective.cluster.orchestrator.recovery import RETURN_SECONDS, Recovery


class Held(NamedTuple):
    """A node was ready for the proposal with this key, which may have been committed."""

    ticket: int
    key: str
    since: float


class RestorableMembership(Membership):
    """It has a `recovery` from the first member's return until the next epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.recovery: Recovery | None = None
        self._restored = False
        self._held: dict[int, Held] = {}

    @property
    def needs_time(self) -> bool:
        return bool(self._held) or super().needs_time

    def needs_roster(self, claim: messages.Rejoin) -> bool:
        """Return whether `rejoin` would restore the job from this node's roster."""
        if claim.run is None or claim.epoch is None:
            return False
        if not self.members:
            return self.proposal is None
        return self.recovery is not None and (claim.run, claim.epoch) > (self.run, self.epoch)

    def rejoin(
        self, node: int, claim: messages.Rejoin, roster: messages.Roster | None, now: float
    ) -> None:
        """A node has come from a session that is forgotten, or was an earlier orchestrator's."""
        if roster is not None and self.needs_roster(claim):
            self._restore(roster, claim.profile, now)
        if member := self.members.get(node):
            member.profile = claim.profile
            self.attach(node, now)
            if self.recovery is not None:
                self.recovery.note_return(node)
                self.recovery.certain.update([node] * claim.certain)
        elif claim.epoch is None:
            self.arrive(node, claim.profile)
        elif claim.run == self.run:
            self._dismiss(node, Cause.EVICTED, f"epoch {self.epoch} went on without it")
        else:
            self._dismiss(node, Cause.LOST, REPLACED)
        if (record := self.find(node)) is None or claim.ticket is None:
            return
        record.patience = max(claim.profile.peer_timeout, RETURN_SECONDS)
        if claim.ready_for is None:
            self._ask_again(record, claim.ticket, now)
        else:
            self._held[node] = Held(claim.ticket, claim.ready_for, now)

    def ask(self, node: int, ask: Ask, now: float) -> None:
        self._held.pop(node, None)
        super().ask(node, ask, now)

    def withdraw(self, node: int, now: float) -> None:
        self._held.pop(node, None)
        super().withdraw(node, now)

    def leave(self, node: int, now: float) -> None:
        if self.recovery is not None and node in self.members:
            self.recovery.note_close(node)
        super().leave(node, now)

    def roster(self, nonce: str) -> messages.Roster:
        return structs.replace(super().roster(nonce), restored=self._restored)

    def _restore(self, roster: messages.Roster, like: Profile, now: float) -> None:
        """Make the roster's epoch the current one. Its nodes' options are all `like` these."""
        self._abort(now)
        self._reset_round()
        earlier, self.members = self.members, {}
        recovery = Recovery(now, like.peer_timeout)
        if self.recovery is not None:
            recovery.certain, recovery.closed = self.recovery.certain, self.recovery.closed
        self.committed = {}
        for member, endpoint in zip(roster.members, roster.endpoints, strict=True):
            node = member.id
            self.committed[node] = Ask(-1, member.devices, 1, roster.patience, endpoint)
            if node in recovery.closed:
                continue
            known = (nodes.pop(node, None) for nodes in (earlier, self.starters, self.joiners))
            if (record := next(filter(None, known), None)) is None:
                profile = structs.replace(like, hostname=member.hostname, pid=member.pid)
                record = NodeRecord(node, profile, hosts=False)
                self.away[node] = Absence(now, like.peer_timeout)
            self.members[node] = record
            (recovery.unseen if node in self.away else recovery.returned).add(node)
        for node in earlier:
            if roster.run == self.run:
                self._dismiss(node, Cause.EVICTED, f"epoch {roster.epoch} went on without it")
            else:
                self._dismiss(node, Cause.LOST, REPLACED)
        self.epoch, self.run, self.key = roster.epoch, roster.run, roster.key
        self.recovery, self._restored = recovery, True
        self._founders = list(self.committed) if self.epoch == 0 else []

    def _review_absences(self, now: float) -> None:
        super()._review_absences(now)
        if self.recovery is not None and self.recovery.is_hopeless(now):
            back, unseen = len(self.recovery.returned), len(self.recovery.unseen)
            reason = (
                f"the orchestrator was restarted, and only {back} of the job's {back + unseen} "
                "nodes found it again, so the others may have gone on without this one."
            )
            for node in [node for node, member in self.members.items() if member.ask]:
                self._dismiss(node, Cause.LOST, reason)
        if self._held:
            self._review_held(now)

    def _review_held(self, now: float) -> None:
        """Any node that is yet to return may show that the proposal was committed."""
        unseen = self.recovery.unseen if self.recovery else set()
        is_settled = not unseen or (self.recovery is not None and self.recovery.is_hopeless(now))
        is_settled = is_settled or unseen <= self._overdue(now).keys()
        for node, held in list(self._held.items()):
            if node in self.members and held.key == self.key:
                del self._held[node]
                self._outbox.append((node, messages.Commit(held.ticket)))
            elif is_settled and now >= held.since + RETURN_SECONDS and (record := self.find(node)):
                del self._held[node]
                self._ask_again(record, held.ticket, now)

    def _overdue(self, now: float) -> dict[int, str]:
        awaited = set(self._held)
        if self.recovery is not None and not self.recovery.may_go_on(now):
            awaited |= self.recovery.unseen
        return {n: why for n, why in super()._overdue(now).items() if n not in awaited}

    def _commit(self, proposal: Proposal) -> None:
        self.recovery = None
        super()._commit(proposal)

    def _forget(self, node: int) -> None:
        self._held.pop(node, None)
        super()._forget(node)
        if not self.members:
            self.recovery, self._restored = None, False
