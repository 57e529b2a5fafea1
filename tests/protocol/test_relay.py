"""News in the overlay, among nodes that raise, close and die in any order."""

import random
from collections import Counter

import pytest

from collective.protocol.fault import Cause, Fault
from collective.protocol.gossip import Due, Gossip, Send
from collective.protocol.messages import Bye, Fence, Leaving, Left
from collective.protocol.relay import Deliver, Relay
from collective.transport.overlay import neighbours, reachable
from tests.protocol.kit import WORLD, Network, carried

SEEDS = range(12)


def raised(node):
    return Fault(Cause.RAISED, (node,), "OSError")


class Job:
    """Every node's machine, with connections that are made on demand and timers that run late.

    `react` is called with each node and what it is told.
    """

    def __init__(self, count, seed, react=lambda node, content: None):
        self.count, self.network, self._react = count, Network(seed), react
        self.relays = [Relay(node, range(count), count) for node in range(count)]
        self.links = [neighbours(node, count) for node in range(count)]
        self.heard = [[] for _ in range(count)]
        self.sent, self.down, self._due, self._leaving = Counter(), set(), set(), set()

    def spread(self, node, content):
        self._apply(node, self.relays[node].spread(content, range(self.count)))

    def close(self, node):
        self.network.add(node, self._leave, node)

    def kill(self, node, said_bye=False):
        self.down.add(node)
        for peer in self.links[node]:
            self.network.add((node, peer), self._ended, peer, node, said_bye)

    def told(self, node, kind):
        return [(origin, content) for origin, content in self.heard[node] if type(content) is kind]

    def _ended(self, node, peer, said_bye):
        if node not in self.down:
            self._apply(node, self.relays[node].ended(peer, said_bye=said_bye))
            if peer not in self.relays[node].gone:
                self._lose(node, peer)

    def _refused(self, node, peer):
        """A dial is tried again until the peer is known to be gone, or is the successor."""
        relay = self.relays[node]
        if node in self.down:
            return
        if node in self._leaving or peer in relay.gone:
            self._apply(node, relay.ended(peer))
        else:
            self.network.add((peer, node), self._refused, node, peer)
            if peer == relay.successor:
                self._lose(node, peer)

    def _leave(self, node):
        self._leaving.add(node)
        self._apply(node, self.relays[node].leave(self.links[node]))

    def _lose(self, node, peer):
        if node not in self.down:
            self.heard[node].append((node, fault := Fault(Cause.LOST, (peer,))))
            self.spread(node, fault)

    def _arrive(self, node, sender, message):
        if node not in self.down:
            self._apply(node, self.relays[node].hear(sender, message))

    def _timer(self, node):
        self._due.remove(node)
        if node not in self.down:
            self._apply(node, self.relays[node].flush() + self.relays[node].mend(), timer=False)

    def _send(self, node, peer, message):
        self.sent[node] += 1
        if peer in self.down and peer not in self.links[node]:
            return self.network.add((peer, node), self._refused, node, peer)
        self.links[node].add(peer)
        self.links[peer].add(node)
        return self.network.add((node, peer), self._arrive, peer, node, carried(message))

    def _apply(self, node, effects, timer=True):
        relay = self.relays[node]
        for effect in effects + (relay.flush() if relay.has_left else []):
            if isinstance(effect, Send):
                self._send(node, *effect)
        for effect in effects:
            if isinstance(effect, Deliver):
                self.heard[node].append(effect)
                self._react(node, effect.content)
        if relay.has_left and node not in self.down:
            self.kill(node, said_bye=True)
        if timer and node not in self._due:
            self._due.add(node)
            self.network.add(("timer", node), self._timer, node)


@pytest.mark.parametrize(("count", "most"), [(1, 0), (2, 1), (5, 4), (6, 4), (64, 11), (1000, 20)])
def test_a_node_has_few_neighbours_and_is_theirs(count, most):
    assert len(neighbours(0, count)) == most
    assert all(0 in neighbours(other, count) for other in neighbours(0, count))
    assert reachable(0, count, ()) == set(range(count))
    assert reachable(0, count, neighbours(0, count)) == {0}


def test_a_fault_reaches_each_node_once_and_costs_it_a_message_for_each_neighbour_at_most():
    job = Job(64, 0)
    job.spread(9, raised(9))
    job.network.run()
    assert job.heard == [[(9, raised(9))] * (node != 9) for node in range(64)]
    assert max(job.sent.values()) == 11 and job.links == [neighbours(n, 64) for n in range(64)]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_node_hears_the_first_cause_first_though_each_raises_in_turn(seed):
    def raise_in_turn(node, fault):
        if fault == raised(0):
            job.spread(node, raised(node))

    job = Job(12, seed, raise_in_turn)
    job.spread(0, raised(0))
    job.network.run()
    assert {heard[0] for heard in job.heard[1:]} == {(0, raised(0))}
    assert {len(heard) for heard in job.heard} == {11}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_survivors_hear_of_every_death_though_all_of_their_relays_died(seed):
    job, survivors = Job(16, seed), random.Random(seed).sample(range(16), 1 + seed % 3)
    for node in (dead := set(range(16)) - set(survivors)):
        job.kill(node)
    job.spread(survivors[0], raised(survivors[0]))
    job.network.run()
    for node in survivors:
        faults = [fault for _, fault in job.told(node, Fault)]
        assert {fault.ranks[0] for fault in faults if fault.is_loss} == dead
        assert (raised(survivors[0]) in faults) == (node != survivors[0])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("staying", [0, 1, 2, 6])
def test_nodes_that_close_together_all_go_and_none_is_taken_for_dead(staying, seed):
    job, order = Job(14, seed), random.Random(seed).sample(range(14), 14)
    stayers, leavers = order[:staying], set(order[staying:])
    for node in leavers:
        job.close(node)
    job.network.run()
    assert job.down == leavers
    for node in stayers:
        assert sorted(job.heard[node]) == [(leaver, Bye()) for leaver in sorted(leavers)]
    if stayers:
        job.kill(stayers[0])
        job.network.run()
    for node in stayers[1:]:
        assert {fault.ranks for _, fault in job.told(node, Fault)} == {(stayers[0],)}


@pytest.mark.parametrize("knows", [True, False])
def test_a_node_that_was_given_up_closes_though_nobody_will_let_it_go(knows):
    job = Job(8, 0)
    job.spread(2, Fault(Cause.SILENT, (3,)))
    if knows:
        job.network.run()
        job.close(3)
    else:
        job._leave(3)
    job.network.run()
    assert job.down == {3}


def test_a_loss_that_is_known_is_not_told_again():
    relay, lost = Relay(0, range(8), 8), Fault(Cause.SILENT, (3,))
    assert relay.spread(lost, range(8)) and not relay.spread(lost, range(8))


def test_news_is_passed_on_by_all_and_delivered_only_to_those_that_it_is_for():
    first, middle, last = Gossip(0, 3, [1]), Gossip(1, 3, [0, 2]), Gossip(2, 3, [1])
    ((_, news),) = first.say(raised(0), [2])
    assert middle.hear(0, news) == []
    ((to, news),) = middle.flush()
    assert to == 2 and last.hear(1, news) == [Due(0, raised(0))]
    assert last.hear(1, news) == last.flush() == []


@pytest.mark.parametrize("release", ["its fence", "the connection's end", "an item with no fence"])
def test_a_fenced_item_waits_and_a_fault_overtakes_it(release):
    origin, node = Gossip(0, 3, [1]), Gossip(2, 3, [1])
    left = Left(WORLD, 0, Leaving.CLOSED)
    (_, news), fence = origin.say(left, [1, 2], fenced=[2])
    assert fence == Send(2, Fence(1)) and node.hear(1, news) == []
    assert node.hear(1, origin.say(raised(0), [2])[0].message) == [Due(0, raised(0))]
    if release == "its fence":
        assert node.hear(0, fence.message) == [Due(0, left)]
    elif release == "the connection's end":
        assert node.cut(0) == [Due(0, left)]
    else:
        ((_, news),) = origin.say(Bye(), [2], fenced=[])
        assert node.hear(1, news) == [Due(0, left), Due(0, Bye())]
