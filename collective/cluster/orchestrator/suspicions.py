"""What a job's nodes hold against one another, and whom the next epoch leaves out for it.

Nothing here does I/O. Nodes are named by their ids.
"""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from collective.cluster.orchestrator.conflicts import largest_peaceful_set
from collective.cluster.orchestrator.partitions import parted
from collective.cluster.orchestrator.records import Absence, NodeRecord

# A suspected member, or a recalled joiner, has this many seconds to ask.
GRACE = 1.0
# After one suspicion, the rest of a partition's have this many seconds to come in.
SUSPICION_WINDOW = 0.25
# A connection that was closed, and not broken, is most likely a dead process's. Its node has this
# many seconds to come back, in place of its `peer_timeout`.
CLOSED_GRACE = 2.0


@dataclass(frozen=True)
class Suspicion:
    when: float
    unreachable: bool
    reason: str


@dataclass
class _Doubt:
    """Who first found a member refusing, and whether any peer saw its connection `closed`."""

    witness: int
    when: float
    closed: bool = False


class Suspicions:
    """Those of one epoch. `name` words a node for a reason's text.

    Attributes:
        accused: Every node that has been suspected or doubted.
        may_be_split: The losses have changed since a partition was last looked for.
    """

    def __init__(self, name: Callable[[int], str]) -> None:
        self.accused: set[int] = set()
        self.may_be_split = False
        self._name = name
        # The key of a suspicion is its accuser and its accused. The newest comes last.
        self._pairs: dict[tuple[int, int], Suspicion] = {}
        # These members look dead and have not answered since.
        self._doubts: dict[int, _Doubt] = {}

    def add(self, accuser: int, accused: int, suspicion: Suspicion) -> bool:
        """Return whether it says more than was known."""
        earlier = self._pairs.get((accuser, accused))
        if accuser == accused or (earlier and earlier.unreachable >= suspicion.unreachable):
            return False
        self._pairs.pop((accuser, accused), None)
        self._pairs[accuser, accused] = suspicion
        self.accused.add(accused)
        self.may_be_split |= suspicion.unreachable
        return True

    def doubt(self, witness: int, accused: int, now: float, closed: bool) -> bool:
        """Note that a member looks dead, and return whether that is new."""
        is_new = accused not in self._doubts
        self._doubts.setdefault(accused, _Doubt(witness, now)).closed |= closed
        self.accused.add(accused)
        return is_new

    def clear_doubt(self, node: int) -> None:
        self._doubts.pop(node, None)

    def reconsider(self) -> None:
        """The nodes that are present have changed."""
        self.may_be_split |= bool(self._pairs)

    def forget(self, node: int) -> None:
        self.clear_doubt(node)
        self._pairs = {pair: each for pair, each in self._pairs.items() if node not in pair}
        self.reconsider()

    def implied(
        self, order: Sequence[int], present: Container[int], away: Container[int], now: float
    ) -> list[tuple[int, int, Suspicion]] | None:
        """Return the losses that those reported imply, or None while more may be coming."""
        losses = [
            (a, b)
            for (a, b), each in self._pairs.items()
            if each.unreachable and a not in away and b not in away
        ]
        if not losses:
            return []
        latest = self._pairs[losses[-1]].when
        if now < latest + SUSPICION_WINDOW:
            return None
        suspicion = Suspicion(latest, True, "was cut off from it")
        return [(a, b, suspicion) for a, b in parted(order, present, losses)]

    def accusers(self, present: Container[int]) -> Counter[int]:
        """Count, for each node, the `present` members that cannot reach it."""
        return Counter(
            accused
            for (accuser, accused), suspicion in self._pairs.items()
            if suspicion.unreachable and accuser in present
        )

    def overdue(
        self, members: Mapping[int, NodeRecord], away: Mapping[int, Absence], now: float
    ) -> dict[int, str]:
        """Return the suspects that have not asked and are waited for no longer, with the reason."""
        overdue, name = {}, self._name
        for n, doubt in self._doubts.items():
            seconds = members[n].profile.peer_timeout
            if n in away:
                # Whatever refused the dial may have broken this connection too, and may pass.
                seconds = 0 if away[n].closed or doubt.closed else min(seconds, CLOSED_GRACE)
            if members[n].ask is None and now >= doubt.when + seconds:
                overdue[n] = (
                    f"it refused {name(doubt.witness)}, and did not answer the orchestrator"
                )
        accusers = self.accusers(members.keys() - away.keys())
        for (a, b), suspicion in self._pairs.items():
            accuser, accused = members.get(a), members.get(b)
            if not accuser or not accused:
                continue
            # Two signs of death are enough. A reset alone is none, as the node redials at once.
            if b in away and (suspicion.unreachable or away[b].closed) and a not in away:
                overdue[b] = f"{name(a)} {suspicion.reason}, and it had left the orchestrator"
            elif accuser.ask and not accused.ask:
                # A node that is cut off suspects everybody. Asking first must not evict them.
                credible = accusers[a] <= accusers[b]
                start = max(suspicion.when, accuser.since or 0.0, accused.recalled or 0.0)
                if credible and now >= start + GRACE:
                    overdue[b] = f"{name(a)} {suspicion.reason}, and it did not call reform()"
        return overdue

    def choose(
        self, askers: Sequence[NodeRecord], joiners: Sequence[NodeRecord], present: Container[int]
    ) -> tuple[list[NodeRecord], dict[int, str]]:
        """Return the most nodes that can all reach one another, and why each other is left out.

        The errors have named the members that were cut off, so those give way to the others unless
        too few would be left. Joiners give way to all members, which hold the job's state.
        """
        candidates = [*askers, *joiners]
        ids = {node.id for node in candidates}
        conflicts = {
            pair: suspicion
            for pair, suspicion in self._pairs.items()
            if suspicion.unreachable and ids.issuperset(pair)
        }
        accusers = self.accusers(present)
        preferred = sorted(askers, key=lambda member: (not member.hosts, accusers[member.id]))
        cut_off = [member for member in preferred if member.ask and member.ask.was_cut_off]
        healthy = [member for member in preferred if member.ask and not member.ask.was_cut_off]
        kept = _keep([healthy, cut_off, joiners], conflicts)
        if cut_off and not are_enough([node for node in candidates if node.id in kept]):
            kept = _keep([preferred, joiners], conflicts)
        left_out = {}
        for (accuser, accused), suspicion in conflicts.items():
            if accuser in kept:
                left_out[accused] = f"{self._name(accuser)} {suspicion.reason}"
            elif accused in kept:
                left_out.setdefault(accuser, f"it had no connection to {self._name(accused)}")
        return [node for node in candidates if node.id in kept], left_out


def are_enough(nodes: Sequence[NodeRecord]) -> bool:
    """Return whether these askers are as many as the `min_nodes` of each."""
    return len(nodes) >= max(node.ask.min_nodes for node in nodes if node.ask)


def _keep(
    tiers: Sequence[Sequence[NodeRecord]], conflicts: Mapping[tuple[int, int], Suspicion]
) -> set[int]:
    """Return the nodes that stay. No number of nodes displaces one of an earlier tier."""
    kept: set[int] = set()
    for tier in tiers:
        barred = {n for pair in conflicts if kept.intersection(pair) for n in pair}
        kept |= largest_peaceful_set([n.id for n in tier if n.id not in barred], conflicts)
    return kept
