"""Who is in a job's next epoch: a state machine with no I/O and no clock of its own.

Nodes *ask* for a place. When nobody is left to wait for, an epoch is *proposed*; once every node
in it has its connections, it is *committed*, and only then are the others evicted. If anything goes
wrong in between, its nodes are *recalled*: their asks are void, and those that live ask again. Only
one proposal exists at a time, so each epoch has one successor.

Each event is a method. `advance` then returns what the nodes must be told.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from collective.cluster.orchestrator import admission, messages
from collective.cluster.orchestrator.conflicts import largest_peaceful_set
from collective.cluster.orchestrator.messages import Absent, Ask, Cause, Delay, Profile
from collective.cluster.orchestrator.partitions import parted
from collective.errors import name_all
from collective.transport import overlay

# A suspected member, or a recalled joiner, has this many seconds to ask.
GRACE = 1.0
# After one suspicion, the rest of a partition's have this many seconds to come in.
SUSPICION_WINDOW = 0.25


@dataclass
class NodeRecord:
    """What is known of a starter, a member or a joiner.

    Attributes:
        hosts: The orchestrator lives in its process.
        since: When it began to want the next epoch. A recall keeps this.
        recalled: When it was recalled, until it asks again.
    """

    id: int
    profile: Profile
    hosts: bool
    ask: Ask | None = None
    since: float | None = None
    recalled: float | None = None
    patience: float = 0.0


@dataclass
class Proposal:
    """The next epoch. `asks` is in the order of node ranks, and its commit evicts `left_out`."""

    asks: dict[int, Ask]
    patience: float
    made: float
    left_out: dict[int, str]
    ready: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Suspicion:
    when: float
    unreachable: bool
    reason: str


class Membership:
    """The nodes of one job name: a run's members and joiners, and the next run's starters.

    Everything is keyed by the nodes' ids. `members` is in the order of node ranks, and `starters`
    and `joiners` are in the order of arrival. `committed` holds the asks that made this epoch, in
    the order of node ranks, and keeps those of members that have gone since.
    """

    def __init__(self) -> None:
        self.epoch = -1
        self.members: dict[int, NodeRecord] = {}
        self.starters: dict[int, NodeRecord] = {}
        self.joiners: dict[int, NodeRecord] = {}
        self.committed: dict[int, Ask] = {}
        self.proposal: Proposal | None = None
        self._founders: list[int] = []
        # The key of a suspicion is its accuser and its accused. The newest comes last.
        self._suspicions: dict[tuple[int, int], Suspicion] = {}
        self._accused: set[int] = set()
        # The losses have changed since a partition was last looked for.
        self._may_be_split = False
        # Those who asked in this round are not blamed for having given up. At start-up they are
        # known by node rank.
        self._came: set[int] = set()
        self._joiners_recalled = False
        self._outbox: list[tuple[int, messages.ToNode]] = []

    def find(self, node: int) -> NodeRecord | None:
        return self.members.get(node) or self.starters.get(node) or self.joiners.get(node)

    @property
    def reforming(self) -> bool:
        return any(member.since is not None for member in self.members.values())

    @property
    def waiting_joiners(self) -> int:
        """Count the joiners that are known to be alive, or are being asked whether they are."""
        return sum(j.ask is not None or self._joiners_recalled for j in self.joiners.values())

    def arrive(self, node: int, profile: Profile, hosts: bool = False) -> None:
        if profile.join:
            return self._admit_joiner(NodeRecord(node, profile, hosts))
        ranked = enumerate(self._founders)
        founders = {rank: self.members[n].profile for rank, n in ranked if n in self.members}
        intact = 0 < len(founders) == len(self._founders)
        starters = [starter.profile for starter in self.starters.values()]
        if reason := admission.objection(profile, starters, founders, intact):
            return self._dismiss(node, Cause.CONFIG, reason)
        self.starters[node] = NodeRecord(node, profile, hosts)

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
        if node in self.starters and not self.members:
            self._came |= {rank for rank, s in self.starters_by_rank().items() if s is asker}
        asker.ask = asker.since = asker.recalled = None
        if self._proposed(node):
            self._abort(now)

    def leave(self, node: int, now: float) -> None:
        """The node has closed, or its connection has."""
        if self._proposed(node) and not self.members:
            self._fail_start([node], "left before the nodes had connected to each other")
        elif self._proposed(node):
            self.withdraw(node, now)
        self._forget(node)

    def suspect(self, node: int, epoch: int, accused: int, unreachable: bool, now: float) -> None:
        if epoch == self.epoch and node in self.members and accused in self.members:
            reason = "lost its connection to it" if unreachable else "found it at fault"
            self._accuse(node, accused, Suspicion(now, unreachable, reason))

    def ready(self, node: int, ticket: int) -> None:
        if self.proposal and self._proposed(node, ticket):
            self.proposal.ready.add(node)

    def failed(
        self, node: int, ticket: int, peers: Mapping[int, str], misconfigured: bool, now: float
    ) -> None:
        """`node` could not make its connections to `peers`."""
        if not self.proposal or not self._proposed(node, ticket):
            return
        peers = {p: why for p, why in peers.items() if p != node and p in self.proposal.asks}
        if not self.members:
            why = next(iter(peers.values()), "no reason was given")
            cause = Cause.CONFIG if misconfigured else Cause.LOST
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
        if proposal := self.proposal:
            if len(proposal.ready) == len(proposal.asks):
                self._commit(proposal)
            elif now >= proposal.made + proposal.patience + GRACE:
                self._expire(proposal, now)
        if self.proposal is None:
            if self.members:
                self._consider_reform(now)
            elif self.starters:
                self._consider_start(now)
        outbox, self._outbox = self._outbox, []
        return outbox

    def roster(self, nonce: str) -> messages.Roster:
        """Describe the proposal that `advance` has just made."""
        assert self.proposal is not None
        asks, epoch, patience = self.proposal.asks, self.epoch + 1, self.proposal.patience
        nodes = self._records(asks)
        members = tuple(_member(node.id, node.profile, asks[node.id]) for node in nodes)
        endpoints = tuple(ask.endpoint for ask in asks.values())
        host = next((rank for rank, node in enumerate(nodes) if node.hosts), None)
        return messages.Roster(epoch, f"{nonce}-{epoch}", patience, members, endpoints, host)

    def absent(self, node: int, now: float) -> Absent:
        """Return whom `node` is waiting for, and for what."""
        if node in self.joiners:
            return Absent((), Delay.JOB_NOT_REFORMING if self.members else Delay.JOB_NOT_STARTED)
        if node in self.starters:
            here = {rank for rank, starter in self.starters_by_rank().items() if starter.ask}
            missing = set(range(self.starters[node].profile.num_nodes)) - here
            if self.members:
                return Absent(tuple(sorted(missing)), Delay.EARLIER_RUN)
            if not self.proposal:
                return Absent(tuple(sorted(missing - self._came or missing)), Delay.NOT_ARRIVED)
        if self.proposal:
            done = self.proposal.ready | {node}
            late = {rank: n for rank, n in enumerate(self.proposal.asks) if n not in done}
            return Absent(tuple(late.values() if self.members else late), Delay.NOT_CONNECTED)
        overdue = self._overdue(now)
        awaited = tuple(n for n, m in self.members.items() if m.ask is None and n not in overdue)
        if awaited:
            never_came = tuple(n for n in awaited if n not in self._came)
            return Absent(never_came or awaited, Delay.NOT_REFORMING)
        lost = tuple(n for n in self.committed if n not in self.members or n in overdue)
        wanted = max((m.ask.min_nodes for m in self.members.values() if m.ask), default=1)
        return Absent(lost, Delay.TOO_FEW, wanted)

    def starters_by_rank(self) -> dict[int, NodeRecord]:
        claims = {n: starter.profile.node_rank for n, starter in self.starters.items()}
        return {rank: self.starters[n] for rank, n in admission.assign_ranks(claims).items()}

    def _records(self, nodes: Iterable[int]) -> list[NodeRecord]:
        return [record for node in nodes if (record := self.find(node))]

    def _consider_start(self, now: float) -> None:
        wanted = next(iter(self.starters.values())).profile.num_nodes
        if len(self.starters) == wanted and all(s.ask for s in self.starters.values()):
            self._propose(self.starters_by_rank().values(), {}, now)

    def _consider_reform(self, now: float) -> None:
        if self._may_be_split and self.reforming and not self._settle_losses(now):
            return
        askers = [member for member in self.members.values() if member.ask]
        if not askers:
            self._joiners_recalled &= self.reforming
            return
        absent = (member for member in self.members.values() if member.ask is None)
        if any(member.recalled is None and member.id not in self._accused for member in absent):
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
        present = {node.id for node in askers + joiners}
        conflicts = {
            pair: suspicion
            for pair, suspicion in self._suspicions.items()
            if suspicion.unreachable and present.issuperset(pair)
        }
        accusers = self._accusers()
        preferred = sorted(askers, key=lambda member: (not member.hosts, accusers[member.id]))
        kept = largest_peaceful_set([member.id for member in preferred], conflicts)
        # No number of joiners displaces a member: the members hold the job's state.
        barred = {n for pair in conflicts if kept.intersection(pair) for n in pair}
        kept |= largest_peaceful_set([j.id for j in joiners if j.id not in barred], conflicts)
        for (accuser, accused), suspicion in conflicts.items():
            if accuser in kept:
                left_out[accused] = f"{self._name(accuser)} {suspicion.reason}"
            elif accused in kept:
                left_out.setdefault(accuser, f"it had no connection to {self._name(accused)}")
        chosen = [node for node in askers + joiners if node.id in kept]
        if len(chosen) >= max(node.ask.min_nodes for node in chosen if node.ask):
            self._propose(chosen, left_out, now)

    def _settle_losses(self, now: float) -> bool:
        """Add the losses that those reported imply. Return False while more may be coming."""
        newest_first = reversed(self._suspicions.values())
        latest = next((each.when for each in newest_first if each.unreachable), None)
        if latest is not None:
            if now < latest + SUSPICION_WINDOW:
                return False
            losses = [pair for pair, each in self._suspicions.items() if each.unreachable]
            implied = Suspicion(latest, True, "was cut off from it")
            for accuser, accused in list(parted(list(self.committed), self.members, losses)):
                self._accuse(accuser, accused, implied)
        self._may_be_split = False
        return True

    def _accusers(self) -> Counter[int]:
        """Count, for each member, the others that cannot reach it."""
        return Counter(
            accused
            for (accuser, accused), suspicion in self._suspicions.items()
            if suspicion.unreachable and accuser in self.members
        )

    def _overdue(self, now: float) -> dict[int, str]:
        """Return the members that have not asked and are waited for no longer, with the reason."""
        overdue = {
            n: f"it went silent for {member.patience:g} s during reform()"
            for n, member in self.members.items()
            if member.recalled is not None and now >= member.recalled + member.patience
        }
        accusers = self._accusers()
        for (a, b), suspicion in self._suspicions.items():
            accuser, accused = self.members.get(a), self.members.get(b)
            if not accuser or not accused or accused.ask or not accuser.ask:
                continue
            # A node that is cut off suspects everybody. Asking first must not let it evict them.
            credible = accusers[a] <= accusers[b]
            start = max(suspicion.when, accuser.since or 0.0, accused.recalled or 0.0)
            if credible and now >= start + GRACE:
                overdue[b] = f"{self._name(a)} {suspicion.reason}, and it did not call reform()"
        return overdue

    def _accuse(self, accuser: int, accused: int, suspicion: Suspicion) -> None:
        earlier = self._suspicions.get((accuser, accused))
        if accuser == accused or (earlier and earlier.unreachable >= suspicion.unreachable):
            return
        self._suspicions.pop((accuser, accused), None)
        self._suspicions[accuser, accused] = suspicion
        self._accused.add(accused)
        if not suspicion.unreachable:
            return
        self._may_be_split = True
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
        self._reset_round()
        for n, why in evicted.items():
            self._dismiss(n, Cause.EVICTED, f"epoch {self.epoch} went on without it: {why}")
        if self.epoch == 0:
            self._founders = list(proposal.asks)
            for joiner in list(self.joiners.values()):
                self._admit_joiner(joiner)

    def _admit_joiner(self, joiner: NodeRecord) -> None:
        """A joiner is compared with the job when it arrives, and again if the job starts later."""
        reference = next(iter((self.members or self.starters).values()), None)
        if reference and (reason := admission.disagreement(joiner.profile, reference.profile)):
            return self._dismiss(joiner.id, Cause.CONFIG, reason)
        self.joiners[joiner.id] = joiner
        if self.members:
            self._outbox.append((joiner.id, messages.Waitlisted()))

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
                self._outbox.append((node.id, messages.Recall(node.ask.ticket)))
                node.ask, node.recalled = None, now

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
        self.starters.pop(node, None)
        self.joiners.pop(node, None)
        self._suspicions = {pair: s for pair, s in self._suspicions.items() if node not in pair}
        self._may_be_split |= bool(self._suspicions)
        if self.members.pop(node, None) and not self.members:
            self.epoch, self.committed, self._founders = -1, {}, []
            self._reset_round()
            for joiner in list(self.joiners):
                self._dismiss(joiner, Cause.LOST, "the job ended before this node could join.")

    def _reset_round(self) -> None:
        self.proposal, self._joiners_recalled = None, False
        self._suspicions, self._accused, self._came = {}, set(), set()

    def _rank_order(self) -> list[int]:
        return list(self.committed) or [node.id for node in self.starters_by_rank().values()]

    def _name(self, node: int) -> str:
        order = self._rank_order()
        role = f"node {order.index(node)}" if node in order else "a joiner"
        return f"{role} ({found.profile})" if (found := self.find(node)) else role


def _member(node: int, profile: Profile, ask: Ask) -> messages.Member:
    return messages.Member(
        node, profile.host, profile.hostname, profile.pid, ask.devices, profile.compiled
    )
