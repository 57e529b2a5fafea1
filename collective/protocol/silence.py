"""When a peer that is not heard counts as lost, and whose fault that is.

A silent connection does not show a lost node. This process may have been stopped itself. After an
outage, TCP's back-off can keep the connection silent for as long again. And a connection may be
reset between two healthy nodes. So a node *knocks* at such a peer, on a fresh connection, and the
reply tells these cases apart.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from collective.protocol.deadlines import TICK_SECONDS
from collective.protocol.fault import Cause

# A peer counts as silent only if it still is this much later. This process may itself have been
# stopped, and not yet have read what came meanwhile.
_CONFIRM_SECONDS = 0.3
# A node knocks after this share of the timeout. Heartbeats take a quarter at most, and the
# back-off after a shorter outage ends in time by itself.
_KNOCK_SHARE = 1 / 3
# Peers that were cut off together have all been silent for this share of it at the verdict.
_TOGETHER_SHARE = 0.7
# An outage of less than this share breaks nothing, so it explains no loss that comes just after it.
_LONG_SHARE = 0.85
# TCP's pause between two retransmissions is at most this long, and its first at most that long.
_LONGEST_BACK_OFF, _FIRST_BACK_OFF = 120.0, 1.0


class Sign(NamedTuple):
    """What a connection shows. It is `unanswered` if the other host's kernel is silent too."""

    last_heard: float
    unanswered: bool = False


class Reply(Enum):
    """What has come of a knock."""

    # The peer's kernel has taken the connection.
    HOST = auto()
    # The peer has answered, or has knocked here.
    NODE = auto()
    # The peer does not listen any more.
    NOBODY = auto()
    # This node is unable to knock.
    UNKNOWN = auto()


class Knock(NamedTuple):
    """Knock at this node until there is a reply from more than its host."""

    node: int


@dataclass(frozen=True)
class AskWitness:
    """Find out whether this host's link is up, and reaches an orchestrator on a host of its own.

    Without such an orchestrator, `node` serves. It is on a host to which this node has no
    connection and from which none has gone, and is named only if all that were lost are on one.
    """

    node: int | None = None


@dataclass(frozen=True)
class DismissWitness:
    """Stop the check that `AskWitness` began, since the outage has ended or has been judged."""


class Verdict(NamedTuple):
    """These nodes are `SILENT`, or `DISCONNECTED` if they live and only their connections died."""

    nodes: Sequence[int]
    cause: Cause


class Dead(NamedTuple):
    """This node's connection has ended, and nothing listens for it."""

    node: int


Effect = Knock | AskWitness | DismissWitness | Verdict | Dead


@dataclass
class _Watch:
    """One silence of one peer. `since` moves on with this process's pauses.

    `reached` and `answered` say how long the silence had lasted when its kernel, and when its
    process, replied to a knock. It is `dark` once its kernel has failed to acknowledge, and
    `doubted` if it was late, or nearly so, when the latest doubt began.
    """

    last_heard: float
    since: float
    knocked: bool = False
    dark: bool = False
    doubted: bool = False
    reached: float | None = None
    answered: float | None = None


class Silence:
    """Watches the peers of `node` in one epoch. `hosts` gives the host of each node.

    The caller keeps `gone` up to date with the nodes that have closed or were lost.
    """

    def __init__(
        self,
        timeout: float,
        node: int,
        hosts: Sequence[str],
        paused: float = 0,
        gone: Collection[int] = (),
    ) -> None:
        self.timeout = timeout
        self.heartbeat = min(timeout / 4, max(0.5, len(hosts) / 32))
        self._hosts, self._own_host, self._paused = hosts, hosts[node], paused
        self._gone = gone
        self._connected: dict[int, _Watch] = {}
        # These peers' connections have ended, so only knocks show that they live.
        self._ended: dict[int, _Watch] = {}
        self._doubted_since = 0.0
        self._asked_witness = False
        self._witness: bool | None = None
        self._cut_off_at = -math.inf

    def review(self, now: float, paused: float, signs: Mapping[int, Sign]) -> list[Effect]:
        """Look at the peers that should be there.

        `paused` is for how long in all this process has been stopped.
        """
        self._update(now, paused, signs)
        effects: list[Effect] = []
        for node, watch in self._watches():
            if not watch.knocked and now - watch.since >= self.timeout * _KNOCK_SHARE:
                watch.knocked = True
                if node in self._ended:
                    watch.since = now
                effects.append(Knock(node))
        return effects + self._review_own_host(now) + self._verdicts(now)

    def ended(self, now: float, node: int) -> list[Effect]:
        """This node's connection has ended without a goodbye. It may have died, or may not."""
        self._connected.pop(node, None)
        self._ended[node] = _Watch(now, now, knocked=True)
        return [Knock(node)]

    def replied(self, now: float, node: int, reply: Reply) -> list[Effect]:
        if node in self._ended and reply is not Reply.HOST:
            del self._ended[node]
            if reply is Reply.NODE:
                self._ended[node] = _Watch(now, now)
            return [Dead(node)] if reply is Reply.NOBODY else []
        if (watch := self._connected.get(node)) and watch.knocked and reply is not Reply.UNKNOWN:
            if watch.reached is None:
                watch.reached = now - watch.since
            if watch.answered is None and reply is Reply.NODE:
                watch.answered = now - watch.since
        return []

    def witnessed(self, reachable: bool | None) -> None:
        """The witness shows that this host has the network, or has not. None shows neither."""
        self._witness = reachable

    def is_cut_off(self, now: float) -> bool:
        """Return whether it is this node's own host that has lost the network.

        That is likelier than the loss of several other hosts at one moment. With only one other
        host, nothing tells which of the two it is. A pause before the verdict changes nothing.
        """
        judged = min(now, self._doubted_since + _CONFIRM_SECONDS)
        return judged - self._cut_off_at <= 2 * _CONFIRM_SECONDS

    def next_review(self, now: float) -> float:
        """Return how long the next `review` can wait."""
        oldest = min((watch.since for _, watch in self._watches()), default=now)
        return max(TICK_SECONDS, oldest + self.timeout * _KNOCK_SHARE - now)

    def _watches(self) -> list[tuple[int, _Watch]]:
        return [*self._connected.items(), *self._ended.items()]

    def _update(self, now: float, paused: float, signs: Mapping[int, Sign]) -> None:
        known, self._connected = self._connected, {}
        for node, sign in signs.items():
            watch = known.get(node)
            if watch is None or watch.last_heard != sign.last_heard:
                watch = _Watch(sign.last_heard, sign.last_heard)
            watch.dark |= sign.unanswered
            self._connected[node] = watch
        pause, self._paused = paused - self._paused, paused
        for _, watch in self._watches() if pause else ():
            watch.since, watch.doubted = min(now, watch.since + pause), False

    def _review_own_host(self, now: float) -> list[Effect]:
        far = {n: w for n, w in self._connected.items() if self._hosts[n] != self._own_host}
        # Once every other host answers again, the outage explains no later loss.
        if far and not any(watch.dark for watch in far.values()):
            self._cut_off_at = -math.inf
        if not far or not all(map(self._is_in_outage, far.values())):
            was_asked, self._asked_witness, self._witness = self._asked_witness, False, None
            return [DismissWitness()] if was_asked else []
        lost = {self._hosts[node] for node in far}
        if not self._asked_witness:
            self._asked_witness = True
            unfit = {self._own_host, *lost, *(self._hosts[node] for node in self._gone)}
            others = (node for node, host in enumerate(self._hosts) if host not in unfit)
            return [AskWitness(next(others, None) if len(lost) == 1 else None)]
        lost_hosts = len(lost) + (self._witness is False)
        shares = [(now - watch.since) / self.timeout for watch in far.values()]
        is_long = max(shares) >= _LONG_SHARE and min(shares) >= _TOGETHER_SHARE
        if not self._witness and lost_hosts > 1 and is_long:
            self._cut_off_at = now
        return []

    def _is_in_outage(self, watch: _Watch) -> bool:
        """After a short one, only the back-off is left. A long one may yet cost the connection."""
        return watch.dark and (watch.reached is None or watch.reached >= self.timeout)

    def _verdicts(self, now: float) -> list[Effect]:
        """Give up the peers that were late, and still are after `_CONFIRM_SECONDS`.

        Just after a pause that the executor is yet to count, every peer looks late.
        """
        watches = dict(self._watches())
        late = {node: now - watch.since - self._allowance(watch) for node, watch in watches.items()}
        if not any(late[node] > 0 and watch.doubted for node, watch in watches.items()):
            self._doubted_since, any_late = now, max(late.values(), default=0) > 0
            for node, watch in watches.items():
                watch.doubted = any_late and late[node] > -self.heartbeat - _CONFIRM_SECONDS
        if now - self._doubted_since < _CONFIRM_SECONDS:
            return []
        found: dict[Cause, list[int]] = {}
        # Nodes that were cut off together were last heard up to a heartbeat apart.
        for node in sorted(n for n in late if watches[n].doubted and late[n] > -self.heartbeat):
            del (self._connected if node in self._connected else self._ended)[node]
            cause = Cause.SILENT if watches[node].answered is None else Cause.DISCONNECTED
            found.setdefault(cause, []).append(node)
        return [Verdict(nodes, cause) for cause, nodes in found.items()]

    def _allowance(self, watch: _Watch) -> float:
        """Return how long this silence may last. A stopped process's kernel replies too."""
        outage = watch.reached if watch.dark or watch.answered is not None else None
        if outage is None:
            return self.timeout
        return max(self.timeout, outage + min(outage, _LONGEST_BACK_OFF) + _FIRST_BACK_OFF)
