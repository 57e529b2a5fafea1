"""Who is in a job's next epoch: a state machine with no I/O and no clock of its own.

Nodes *ask* for a place. When nobody is left to wait for, an epoch is *proposed*; once every node
in it has its connections, it is *committed*, and only then are the others evicted. If anything goes
wrong in between, its nodes are *recalled*: their asks are void, and those that live ask again. Only
one proposal exists at a time, so each epoch has one successor.

A member whose connection has ended is *away*. It may come back until an epoch has gone on without
it.

Each event is a method. `advance` then returns what the nodes must be told.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from collective.cluster.orchestrator import admission, messages
from collective.cluster.orchestrator.messages import Absent, Ask, Cause, Delay, Profile
from collective.cluster.orchestrator.records import Absence, NodeRecord, Proposal
from collective.cluster.orchestrator.suspicions import (
    CLOSED_GRACE,
    GRACE,
    Suspicion,
    Suspicions,
    are_enough,
)
from collective.errors import name_all
from collective.transport import overlay

REPLACED = "a new run took this job's name while this node had no connection to the orchestrator."
JOB_ENDED = "the job ended before this node could join."


class Membership:
    """The nodes of one job name: a run's members and joiners, and the next run's starters.

    Everything is keyed by the nodes' ids. `members` is in the order of node ranks, and `starters`
    and `joiners` are in the order of arrival. `committed` holds the asks that made this epoch, in
    the order of node ranks, and keeps those of members that have gone since. `away` holds
    members, and starters that were proposed; any other node without a connection is forgotten.
    `run` and `key` are those of the epoch's roster.
    """

    def __init__(self) -> None:
        self.epoch = -1
        self.members: dict[int, NodeRecord] = {}
        self.starters: dict[int, NodeRecord] = {}
        self.joiners: dict[int, NodeRecord] = {}
        self.committed: dict[int, Ask] = {}
        self.proposal: Proposal | None = None
        self.away: dict[int, Absence] = {}
        self.run = self.key = ""
        self._forgotten: list[int] = []
        self._founders: list[int] = []
        self._suspicions = Suspicions(self._name)
        # Those who asked in this round are not blamed for having given up. At start-up they are
        # known by node rank.
        self._came: set[int] = set()
        self._joiners_recalled = False
        self._outbox: list[tuple[int, messages.ToNode]] = []

    def find(self, node: int) -> NodeRecord | None:
        return self.members.get(node) or self.starters.get(node) or self.joiners.get(node)

    @property
    def reforming(self) -> bool:
        return any(m.since is not None and n not in self.away for n, m in self.members.items())

    @property
    def running(self) -> bool:
        """Whether any member has a connection."""
        return any(node not in self.away for node in self.members)

    @property
    def needs_time(self) -> bool:
        """Whether the passing of time alone may bring a decision."""
        return bool(self.proposal or self.away or self.reforming)

    @property
    def waiting_joiners(self) -> int:
        """Count the joiners that are known to be alive, or are being asked whether they are."""
        return sum(j.ask is not None or self._joiners_recalled for j in self.joiners.values())

    def arrive(self, node: int, profile: Profile, hosts: bool = False) -> None:
        if profile.join:
            return self._admit_joiner(NodeRecord(node, profile, hosts))
        if self._objection(profile):
            # The newcomer may be the rerun of a start-up that was killed.
            for starter, absence in list(self.away.items()):
                if starter in self.starters:
                    self.leave(starter, absence.since)
        if reason := self._objection(profile):
            return self._dismiss(node, Cause.CONFIG, reason)
        self.starters[node] = NodeRecord(node, profile, hosts)

    def detach(self, node: int, now: float, closed: bool = False) -> None:
        """The node's connection has ended: `closed` by the other end, or else broken."""
        if (record := self.find(node)) is None or node in self.away:
            return
        if node in self.joiners or (node in self.starters and not self._proposed(node)):
            return self.leave(node, now)
        seconds = record.profile.peer_timeout
        self.away[node] = Absence(now, min(seconds, CLOSED_GRACE) if closed else seconds, closed)
        self._suspicions.reconsider()
        if node in self.members and self._proposed(node):
            self._abort(now)
        elif node in self.members:
            self._recall([record], now)
        return None

    def attach(self, node: int, now: float) -> None:
        """A node that was away has a connection again."""
        was_running = self.running
        self.heard(node)
        if node in self.members and not was_running:
            self._excuse_desertion(now)
        if self.away.pop(node, None) is None or node not in self.members:
            return
        if (member := self.members[node]).recalled is not None:
            member.recalled = now
        self._suspicions.reconsider()
        if self.proposal and node in self.proposal.left_out:
            self._abort(now)
        if not was_running:
            self._admit_waiting_joiners()

    def refuse_starters(self, dismissal: messages.Dismiss, *, host_too: bool) -> int:
        """End a start-up that is still short of nodes, and return how many were told."""
        if self.proposal and not self.members:
            return 0
        refused = [n for n, starter in self.starters.items() if host_too or not starter.hosts]
        for node in refused:
            self._dismiss(node, dismissal.cause, dismissal.reason, dismissal.node_ranks)
        return len(refused)

    def abandon(self) -> None:
        """Forget the nodes that are away, without a word."""
        for node in list(self.away):
            self._forget(node)
        self._reset_round()

    def take_forgotten(self) -> list[int]:
        """Return the nodes that have left, been dismissed or been given up since the last call."""
        forgotten, self._forgotten = self._forgotten, []
        return forgotten

    def ask(self, node: int, ask: Ask, now: float) -> None:
        if (asker := self.find(node)) is None:
            return
        if asker.ask is not None:
            self.withdraw(node, now)
        asker.ask, asker.recalled, asker.patience = ask, None, ask.patience
        asker.since = now if asker.since is None else asker.since
        if node in self.members:
            self._came.add(node)

    def withdraw(self, node: int, now: float) -> None:
        if (asker := self.find(node)) is None:
            return
        if node in self.starters and not self.running:
            self._came |= {rank for rank, s in self.starters_by_rank().items() if s is asker}
        asker.ask = asker.since = asker.recalled = None
        if self._proposed(node):
            self._abort(now)

    def leave(self, node: int, now: float) -> None:
        """The node has closed."""
        if self._proposed(node) and not self.members:
            self._fail_start([node], "left before the nodes had connected to each other")
        elif self._proposed(node):
            self.withdraw(node, now)
        self._forget(node)

    def suspect(self, node: int, epoch: int, accused: int, unreachable: bool, now: float) -> None:
        if epoch == self.epoch and node in self.members and accused in self.members:
            reason = "lost its connection to it" if unreachable else "found it at fault"
            self._accuse(node, accused, Suspicion(now, unreachable, reason))

    def doubt(self, node: int, epoch: int, accused: int, now: float, closed: bool = False) -> None:
        """`accused` refuses the node's dials. A packet filter can do that, so it is asked."""
        is_current = epoch == self.epoch and node in self.members and accused in self.members
        if is_current and self._suspicions.doubt(node, accused, now, closed):
            self._outbox.append((accused, messages.Ping()))

    def heard(self, node: int) -> None:
        self._suspicions.clear_doubt(node)

    def ready(self, node: int, ticket: int) -> None:
        if self.proposal and self._proposed(node, ticket):
            self.proposal.ready.add(node)

    def failed(
        self, node: int, ticket: int, peers: Mapping[int, str], misconfigured: bool, now: float
    ) -> None:
        """`node` could not make its connections to `peers`."""
        if not self.proposal or not self._proposed(node, ticket):
            return
        cause = Cause.CONFIG if misconfigured else Cause.LOST
        if node in peers:
            return self._exhausted(node, peers[node], cause, now)
        peers = {p: why for p, why in peers.items() if p in self.proposal.asks}
        if not self.members:
            why = next(iter(peers.values()), "no reason was given")
            if 0 < len(peers) < max(2, len(overlay.neighbours(0, len(self.proposal.asks)))):
                what = f"could not be reached by {self._name(node)}: {why}"
                return self._fail_start(list(peers), what, cause)
            return self._fail_start([node], f"could reach no other node: {why}", cause)
        self._abort(now)
        for peer, why in peers.items():
            self._accuse(node, peer, Suspicion(now, True, f"could not connect to it ({why})"))

    def advance(self, now: float) -> list[tuple[int, messages.ToNode]]:
        """Make every decision that is due, and return each message with the node that it is for.

        Call it after each event, and as time passes.
        """
        self._review_absences(now)
        if proposal := self.proposal:
            if len(proposal.ready) == len(proposal.asks):
                self._commit(proposal)
            elif now >= proposal.made + proposal.patience + GRACE:
                self._expire(proposal, now)
        if self.proposal is None:
            if self.running:
                self._consider_reform(now)
            elif self.starters:
                self._consider_start(now)
        outbox, self._outbox = self._outbox, []
        return outbox

    def roster(self, nonce: str) -> messages.Roster:
        """Describe the proposal that `advance` has just made. Later nonces must sort later."""
        assert self.proposal is not None
        asks, epoch, patience = self.proposal.asks, self.epoch + 1, self.proposal.patience
        nodes = self._records(asks)
        members = tuple(_member(node.id, node.profile, asks[node.id]) for node in nodes)
        endpoints = tuple(ask.endpoint for ask in asks.values())
        host = next((rank for rank, node in enumerate(nodes) if node.hosts), None)
        self.proposal.key = key = f"{nonce}-{epoch}"
        run = self.run or key
        return messages.Roster(epoch, key, patience, members, endpoints, host, run)

    def absent(self, node: int, now: float) -> Absent:
        """Return whom `node` is waiting for, and for what."""
        if node in self.joiners:
            return Absent((), Delay.JOB_NOT_REFORMING if self.running else Delay.JOB_NOT_STARTED)
        if node in self.starters:
            here = {rank for rank, starter in self.starters_by_rank().items() if starter.ask}
            missing = set(range(self.starters[node].profile.num_nodes)) - here
            if self.running:
                return Absent(tuple(sorted(missing)), Delay.EARLIER_RUN)
            if not self.proposal:
                return Absent(tuple(sorted(missing - self._came or missing)), Delay.NOT_ARRIVED)
        if self.proposal:
            done = self.proposal.ready | {node}
            late = {rank: n for rank, n in enumerate(self.proposal.asks) if n not in done}
            return Absent(tuple(late.values() if self.members else late), Delay.NOT_CONNECTED)
        overdue = self._overdue(now)
        awaited = tuple(n for n, m in self.members.items() if m.ask is None and n not in overdue)
        never_came = tuple(n for n in awaited if n not in self._came)
        lost = tuple(n for n in self.committed if n not in self.members or n in overdue)
        wanted = max((m.ask.min_nodes for m in self.members.values() if m.ask), default=1)
        # Of the members that wait for more nodes, the first to give up is not to blame.
        could_form = len(self.committed) - len(lost) + len(self.joiners) >= wanted
        if never_came or (awaited and could_form):
            return Absent(never_came or awaited, Delay.NOT_REFORMING)
        return Absent(lost, Delay.TOO_FEW, wanted)

    def starters_by_rank(self) -> dict[int, NodeRecord]:
        claims = {n: starter.profile.node_rank for n, starter in self.starters.items()}
        return {rank: self.starters[n] for rank, n in admission.assign_ranks(claims).items()}

    def _records(self, nodes: Iterable[int]) -> list[NodeRecord]:
        return [record for node in nodes if (record := self.find(node))]

    def _objection(self, profile: Profile) -> str | None:
        ranked = ((rank, n) for rank, n in enumerate(self._founders) if n not in self.away)
        founders = {rank: self.members[n].profile for rank, n in ranked if n in self.members}
        intact = 0 < len(founders) == len(self._founders)
        starters = [starter.profile for starter in self.starters.values()]
        return admission.objection(profile, starters, founders, intact)

    def _exhausted(self, node: int, limit: str, cause: Cause, now: float) -> None:
        what = f"cannot connect to the other nodes: {limit}"
        if not self.members:
            return self._fail_start([node], what, cause)
        reason = f"{self._name(node)} {what}."
        self.withdraw(node, now)
        return self._dismiss(node, cause, reason)

    def _review_absences(self, now: float) -> None:
        over = [node for node, absence in self.away.items() if absence.is_over(now)]
        for node in over:
            if node in self.starters:
                self.leave(node, now)
        if self.members and len(over) == len(self.members) and not self.running:
            self._dismiss_joiners()

    def _excuse_desertion(self, now: float) -> None:
        """The time in which all members were away counts against none, as they shared its cause."""
        seconds = now - max(self.away[node].since for node in self.members)
        for node, member in self.members.items():
            self.away[node] = replace(self.away[node], since=self.away[node].since + seconds)
            if member.recalled is not None:
                member.recalled += seconds

    def _ask_again(self, node: NodeRecord, ticket: int, now: float) -> None:
        self._outbox.append((node.id, messages.Recall(ticket)))
        node.ask, node.recalled = None, now

    def _consider_start(self, now: float) -> None:
        wanted = next(iter(self.starters.values())).profile.num_nodes
        if len(self.starters) == wanted and all(s.ask for s in self.starters.values()):
            for member in list(self.members):
                self._dismiss(member, Cause.LOST, REPLACED)
            self._propose(self.starters_by_rank().values(), {}, now)

    def _consider_reform(self, now: float) -> None:
        if self._suspicions.may_be_split and self.reforming and not self._add_implied_losses(now):
            return
        askers = [member for member in self.members.values() if member.ask]
        if not askers:
            self._joiners_recalled &= self.reforming
            return
        absent = (m for n, m in self.members.items() if m.ask is None and n not in self.away)
        if any(
            member.recalled is None and member.id not in self._suspicions.accused
            for member in absent
        ):
            # This spares most asks a walk through all the suspicions.
            return
        left_out = self._overdue(now)
        if len(askers) + len(left_out) < len(self.members):
            return
        if not self._joiners_recalled:
            # A joiner may have waited for hours. One that has stopped must not stall the members.
            self._joiners_recalled = True
            self._recall(self.joiners.values(), now)
        if any(j.recalled is not None and now < j.recalled + GRACE for j in self.joiners.values()):
            return
        joiners = [joiner for joiner in self.joiners.values() if joiner.ask]
        chosen, parted = self._suspicions.choose(askers, joiners, self._present())
        if are_enough(chosen):
            self._propose(chosen, left_out | parted, now)

    def _add_implied_losses(self, now: float) -> bool:
        """Return False while more losses may be coming."""
        implied = self._suspicions.implied(list(self.committed), self._present(), self.away, now)
        if implied is None:
            return False
        for loss in implied:
            self._accuse(*loss)
        self._suspicions.may_be_split = False
        return True

    def _present(self) -> set[int]:
        return self.members.keys() - self.away.keys()

    def _overdue(self, now: float) -> dict[int, str]:
        """Return the members that have not asked and are waited for no longer, with the reason."""
        overdue = {
            n: f"it went silent for {member.patience:g} s during reform()"
            for n, member in self.members.items()
            if member.recalled is not None and now >= member.recalled + member.patience
        }
        for n, absence in self.away.items():
            if n in self.members and absence.is_over(now):
                overdue[n] = f"it had no connection to the orchestrator for {absence.seconds:g} s"
        return overdue | self._suspicions.overdue(self.members, self.away, now)

    def _accuse(self, accuser: int, accused: int, suspicion: Suspicion) -> None:
        if not self._suspicions.add(accuser, accused, suspicion) or not suspicion.unreachable:
            return
        if self._proposed(accuser) and self._proposed(accused):
            self._abort(suspicion.when)
        elif not self._proposed(accused):
            # The accused may have stopped since it asked, so it must ask again.
            self._recall(self._records([accused]), suspicion.when)

    def _propose(self, nodes: Iterable[NodeRecord], left_out: dict[int, str], now: float) -> None:
        asks = {node.id: node.ask for node in nodes if node.ask}
        self.proposal = Proposal(asks, max(ask.patience for ask in asks.values()), now, left_out)
        for rank, (node, ask) in enumerate(asks.items()):
            self._outbox.append((node, messages.Propose(ask.ticket, rank)))

    def _proposed(self, node: int, ticket: int | None = None) -> bool:
        ask = self.proposal.asks.get(node) if self.proposal else None
        return ask is not None and ticket in (None, ask.ticket)

    def _commit(self, proposal: Proposal) -> None:
        nodes = self._records(proposal.asks)
        for node in nodes:
            node.ask = node.since = None
            self.starters.pop(node.id, None)
            self.joiners.pop(node.id, None)
            self._outbox.append((node.id, messages.Commit(proposal.asks[node.id].ticket)))
        evicted = {n: why for n, why in proposal.left_out.items() if self.find(n)}
        self.members = {node.id: node for node in nodes}
        self.epoch, self.committed = self.epoch + 1, proposal.asks
        self.run, self.key = self.run or proposal.key, proposal.key
        self._reset_round()
        for n, why in evicted.items():
            self._dismiss(n, Cause.EVICTED, f"epoch {self.epoch} went on without it: {why}")
        if self.epoch == 0:
            self._founders = list(proposal.asks)
            self._admit_waiting_joiners()

    def _admit_waiting_joiners(self) -> None:
        for joiner in list(self.joiners.values()):
            if not joiner.waitlisted:
                self._admit_joiner(joiner)

    def _dismiss_joiners(self) -> None:
        for joiner in [joiner for joiner in self.joiners.values() if joiner.waitlisted]:
            self._dismiss(joiner.id, Cause.LOST, JOB_ENDED)

    def _admit_joiner(self, joiner: NodeRecord) -> None:
        """A joiner is compared with the job when it arrives, and again if the job starts later."""
        reference = next(iter((self.members if self.running else self.starters).values()), None)
        if reference and (reason := admission.disagreement(joiner.profile, reference.profile)):
            return self._dismiss(joiner.id, Cause.CONFIG, reason)
        self.joiners[joiner.id] = joiner
        if self.running:
            joiner.waitlisted = True
            self._outbox.append((joiner.id, messages.Waitlisted(self.run)))

    def _expire(self, proposal: Proposal, now: float) -> None:
        late = [n for n in proposal.asks if n not in proposal.ready]
        if not self.members:
            return self._fail_start(late, f"went silent for {proposal.patience:g} s")
        self._abort(now)
        for node, silent in itertools.product(proposal.ready, late):
            self._accuse(node, silent, Suspicion(now, False, "waited in vain for its connections"))

    def _abort(self, now: float) -> None:
        if proposal := self.proposal:
            self.proposal = None
            self._recall(self._records(proposal.asks), now)

    def _recall(self, nodes: Iterable[NodeRecord], now: float) -> None:
        for node in nodes:
            if node.ask:
                self._ask_again(node, node.ask.ticket, now)

    def _fail_start(self, culprits: list[int], what: str, cause: Cause = Cause.LOST) -> None:
        order = self._rank_order()
        ranks = tuple(order.index(n) for n in culprits)
        who = self._name(culprits[0]) if len(ranks) == 1 else name_all(ranks, "node")
        self._reset_round()
        for node in order:
            self._dismiss(node, cause, f"start-up failed: {who} {what}.", ranks)

    def _dismiss(self, node: int, cause: Cause, reason: str, ranks: tuple[int, ...] = ()) -> None:
        self._forget(node)
        self._outbox.append((node, messages.Dismiss(cause, reason, ranks)))

    def _forget(self, node: int) -> None:
        self._forgotten.append(node)
        for nodes in self.starters, self.joiners, self.away:
            nodes.pop(node, None)
        self._suspicions.forget(node)
        if self.members.pop(node, None) and not self.members:
            self.epoch, self.committed, self._founders = -1, {}, []
            self.run = self.key = ""
            self._reset_round()
            self._dismiss_joiners()

    def _reset_round(self) -> None:
        self.proposal, self._joiners_recalled = None, False
        self._suspicions, self._came = Suspicions(self._name), set()

    def _rank_order(self) -> list[int]:
        return list(self.committed) or [node.id for node in self.starters_by_rank().values()]

    def _name(self, node: int) -> str:
        order = self._rank_order()
        role = f"node {order.index(node)}" if node in order else "a joiner"
        return f"{role} ({found.profile})" if (found := self.find(node)) else role


def _member(node: int, profile: Profile, ask: Ask) -> messages.Member:
    process = profile.host, profile.hostname, profile.pid
    return messages.Member(node, *process, ask.devices, profile.compiled, ask.round_trip)
