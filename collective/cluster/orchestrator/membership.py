"""Who is in a job's next epoch: a state machine with no I/O and no clock of its own.

Nodes *ask* for a place. When nobody is left to wait for, an epoch is *proposed*; once every node
in it has its connections, it is *committed*, and only then are the others evicted. If anything goes
wrong in between, its nodes are *recalled*: their asks are void, and those that live ask again. Only
one proposal exists at a time, so each epoch has one successor.

Each event is a method. `advance` then returns what the nodes must be told.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from collective.cluster.orchestrator import admission
from collective.cluster.orchestrator.conflicts import largest_peaceful_set
from collective.cluster.orchestrator.effects import (
    Commit,
    Dismiss,
    Effect,
    Proposal,
    Propose,
    Recall,
    Waitlist,
)
from collective.cluster.orchestrator.messages import Ask, Profile
from collective.errors import name_all

GRACE = 1.0  # seconds for a suspected member, or a recalled joiner, to ask
SETTLE = 0.25  # seconds for the rest of a partition's suspicions to come in


@dataclass
class Node:
    id: int
    profile: Profile
    hosts: bool  # the orchestrator lives in its process
    ask: Ask | None = None
    since: float | None = None  # when it began to want the next epoch; a recall keeps this
    recalled: float | None = None  # when, while it has not asked again
    patience: float = 0.0


@dataclass(frozen=True)
class Suspicion:
    when: float
    unreachable: bool
    reason: str


class Membership:
    """The nodes of one job name: a run's members and joiners, and the next run's starters."""

    def __init__(self) -> None:
        self.epoch = -1
        self.members: dict[int, Node] = {}  # in the order of their node ranks
        self.starters: dict[int, Node] = {}  # in the order of their arrival, like the joiners
        self.joiners: dict[int, Node] = {}
        self.seats: list[int] = []  # the epoch's nodes by node rank, those gone too
        self.proposal: Proposal | None = None
        self._founders: list[int] = []
        self._suspicions: dict[tuple[int, int], Suspicion] = {}  # by (accuser, accused)
        self._came: set[int] = set()  # node ranks at start-up, later nodes, that ever asked
        self._roll_called = False
        self._attempts = 0
        self._effects: list[Effect] = []

    def find(self, node: int) -> Node | None:
        return self.members.get(node) or self.starters.get(node) or self.joiners.get(node)

    @property
    def reforming(self) -> bool:
        return any(member.since is not None for member in self.members.values())

    @property
    def waiting_joiners(self) -> int:
        """Joiners that are known to be alive, or are just being asked whether they are."""
        return sum(j.ask is not None or self._roll_called for j in self.joiners.values())

    def arrive(self, node: int, profile: Profile, hosts: bool = False) -> None:
        if profile.join:
            reference = next(iter((self.members or self.starters).values()), None)
            reason = reference and admission.disagreement(profile, reference.profile)
        else:
            founders = {
                rank: self.members[n].profile
                for rank, n in enumerate(self._founders)
                if n in self.members
            }
            intact = 0 < len(founders) == len(self._founders)
            starters = [starter.profile for starter in self.starters.values()]
            reason = admission.objection(profile, starters, founders, intact)
        if reason:
            self._effects.append(Dismiss(node, "config", reason))
        elif not profile.join:
            self.starters[node] = Node(node, profile, hosts)
        else:
            self.joiners[node] = Node(node, profile, hosts)
            if self.members:
                self._effects.append(Waitlist(node))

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
            self._came |= {rank for rank, n in self.starting_seats().items() if n == node}
        asker.ask = asker.since = asker.recalled = None
        if self._proposed(node):
            self._abort(now)

    def leave(self, node: int, now: float) -> None:
        """The node has closed, or its connection has."""
        if self._proposed(node) and not self.members:
            self._fail_start("lost", [node], "left before the nodes had connected to each other")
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
            error: Literal["config", "lost"] = "config" if misconfigured else "lost"
            if 0 < len(peers) < max(2, len(self.proposal.asks) - 1):
                self._fail_start(error, peers, f"could not be reached by {self._name(node)}: {why}")
            else:
                self._fail_start(error, [node], f"could reach no other node: {why}")
            return
        self._abort(now)
        for peer, why in peers.items():
            self._accuse(node, peer, Suspicion(now, True, f"could not connect to it ({why})"))

    def advance(self, now: float) -> list[Effect]:
        """Make every decision that is due. Call it after each event, and as time passes."""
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
        effects, self._effects = self._effects, []
        return effects

    def absent(self, node: int, now: float) -> tuple[list[int], str]:
        """Whom `node` is waiting for (node ranks for a starter, else nodes), and for what."""
        if node in self.joiners:
            return [], "the job did not call reform()" if self.members else "the job did not start"
        if node in self.starters:
            seats = self.starting_seats()
            here = {rank for rank, n in seats.items() if self.starters[n].ask}
            missing = set(range(self.starters[node].profile.num_nodes)) - here
            if self.members:
                return sorted(missing), "still ran an earlier job of this name (see join=True)"
            if self.proposal:
                late = [r for r, n in seats.items() if n not in self.proposal.ready and n != node]
                return late, "had not connected to the other nodes"
            return sorted(missing - self._came or missing), "had not arrived"
        if self.proposal:
            late = [n for n in self.proposal.asks if n not in self.proposal.ready and n != node]
            return late, "had not connected to the other nodes"
        overdue = self._overdue(now)
        awaited = [n for n, m in self.members.items() if m.ask is None and n not in overdue]
        if awaited:
            return [n for n in awaited if n not in self._came] or awaited, "had not called reform()"
        lost = [n for n in self.seats if n not in self.members or n in overdue]
        wanted = max((m.ask.min_nodes for m in self.members.values() if m.ask), default=1)
        return lost, f"too few nodes were left or had joined for min_nodes={wanted}"

    def starting_seats(self) -> dict[int, int]:
        return admission.assign_ranks({n: s.profile.node_rank for n, s in self.starters.items()})

    def _consider_start(self, now: float) -> None:
        wanted = next(iter(self.starters.values())).profile.num_nodes
        if len(self.starters) == wanted and all(s.ask for s in self.starters.values()):
            self._propose([self.starters[n] for n in self.starting_seats().values()], {}, now)

    def _consider_reform(self, now: float) -> None:
        askers = [member for member in self.members.values() if member.ask]
        if not askers:
            self._roll_called &= self.reforming
            return
        left_out = self._overdue(now)
        if len(askers) + len(left_out) < len(self.members):
            return
        if not self._roll_called:
            # A joiner may have waited for hours. One that has stopped must not stall the members.
            self._roll_called = True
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
        if any(now < suspicion.when + SETTLE for suspicion in conflicts.values()):
            return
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

    def _accusers(self) -> Counter[int]:
        """For each member, how many others cannot reach it."""
        return Counter(
            accused
            for (accuser, accused), suspicion in self._suspicions.items()
            if suspicion.unreachable and accuser in self.members
        )

    def _overdue(self, now: float) -> dict[int, str]:
        """The members that have not asked and are waited for no longer, with the reason."""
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
        self._suspicions[accuser, accused] = suspicion
        if not suspicion.unreachable:
            return
        if self._proposed(accuser) and self._proposed(accused):
            self._abort(suspicion.when)
        elif not self._proposed(accused) and (node := self.find(accused)):
            self._recall([node], suspicion.when)  # it may have stopped since it asked

    def _propose(self, nodes: list[Node], left_out: dict[int, str], now: float) -> None:
        self._attempts += 1
        asks = {node.id: node.ask for node in nodes if node.ask}
        patience = max(ask.patience for ask in asks.values())
        self.proposal = Proposal(self.epoch + 1, self._attempts, asks, patience, now, left_out)
        self._effects.append(Propose(self.proposal))

    def _proposed(self, node: int, ticket: int | None = None) -> bool:
        ask = self.proposal.asks.get(node) if self.proposal else None
        return ask is not None and ticket in (None, ask.ticket)

    def _commit(self, proposal: Proposal) -> None:
        nodes = [node for n in proposal.asks if (node := self.find(n))]
        for node in nodes:
            node.ask = node.since = None
            self.starters.pop(node.id, None)
            self.joiners.pop(node.id, None)
        evicted = {n: why for n, why in proposal.left_out.items() if self.find(n)}
        self.members = {node.id: node for node in nodes}
        self.epoch, self.seats = proposal.epoch, list(proposal.asks)
        self._reset_round()
        self._effects.append(Commit(proposal))
        for n, why in evicted.items():
            self._dismiss(Dismiss(n, "evicted", f"epoch {self.epoch} went on without it: {why}"))
        if self.epoch == 0:
            self._founders = list(proposal.asks)
            for n, joiner in list(self.joiners.items()):
                if reason := admission.disagreement(joiner.profile, nodes[0].profile):
                    self._dismiss(Dismiss(n, "config", reason))
                else:
                    self._effects.append(Waitlist(n))

    def _expire(self, proposal: Proposal, now: float) -> None:
        late = [n for n in proposal.asks if n not in proposal.ready]
        if not self.members:
            return self._fail_start("lost", late, f"went silent for {proposal.patience:g} s")
        self._abort(now)
        for node in proposal.ready:
            for silent in late:
                self._accuse(
                    node, silent, Suspicion(now, False, "waited in vain for its connections")
                )

    def _abort(self, now: float) -> None:
        if proposal := self.proposal:
            self.proposal = None
            self._recall([node for n in proposal.asks if (node := self.find(n))], now)

    def _recall(self, nodes: Iterable[Node], now: float) -> None:
        for node in nodes:
            if node.ask:
                self._effects.append(Recall(node.id, node.ask.ticket))
                node.ask, node.recalled = None, now

    def _fail_start(
        self, error: Literal["config", "lost"], culprits: Iterable[int], what: str
    ) -> None:
        seats = list(self.starting_seats().values())
        culprits = list(culprits)
        ranks = tuple(seats.index(n) for n in culprits)
        who = self._name(culprits[0]) if len(ranks) == 1 else name_all(ranks, "node")
        self._reset_round()
        for node in seats:
            self._dismiss(Dismiss(node, error, f"start-up failed: {who} {what}.", ranks))

    def _dismiss(self, dismissal: Dismiss) -> None:
        self._forget(dismissal.node)
        self._effects.append(dismissal)

    def _forget(self, node: int) -> None:
        self.starters.pop(node, None)
        self.joiners.pop(node, None)
        self._suspicions = {pair: s for pair, s in self._suspicions.items() if node not in pair}
        if self.members.pop(node, None) and not self.members:
            self.epoch, self.seats, self._founders = -1, [], []
            self._reset_round()
            for joiner in list(self.joiners):
                self._dismiss(Dismiss(joiner, "lost", "the job ended before this node could join."))

    def _reset_round(self) -> None:
        self.proposal, self._roll_called = None, False
        self._suspicions, self._came = {}, set()

    def _name(self, node: int) -> str:
        seats = self.seats or list(self.starting_seats().values())
        role = f"node {seats.index(node)}" if node in seats else "a joiner"
        return f"{role} ({found.profile})" if (found := self.find(node)) else role
