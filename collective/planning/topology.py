"""Where a group's ranks are: on which nodes, and those on which hosts."""

from collections.abc import Sequence
from dataclasses import dataclass

from collective.signals import cached_property

Ranks = tuple[int, ...]
# These are a rank's three indices into a topology's `hosts`.
Position = tuple[int, int, int]


@dataclass(frozen=True)
class Topology:
    """For each rank, the rank of its node, and a number that the ranks of one host share."""

    node_of: tuple[int, ...]
    host_of: tuple[int, ...]

    @classmethod
    def of(cls, hosts: Sequence[Sequence[int]]) -> "Topology":
        """Make a topology from a list, for each host, of its nodes' numbers of ranks."""
        nodes = [(host, size) for host, sizes in enumerate(hosts) for size in sizes]
        places = [(node, host) for node, (host, size) in enumerate(nodes) for _ in range(size)]
        return cls(tuple(node for node, _ in places), tuple(host for _, host in places))

    def subset(self, ranks: Sequence[int]) -> "Topology":
        """Return the topology of these ranks, numbered anew in this order."""
        nodes, hosts = self.node_of, self.host_of
        return Topology(tuple(nodes[r] for r in ranks), tuple(hosts[r] for r in ranks))

    @property
    def size(self) -> int:
        return len(self.node_of)

    @cached_property
    def hosts(self) -> tuple[tuple[Ranks, ...], ...]:
        """The ranks are grouped by host and then by node, in order of first appearance."""
        hosts: dict[int, dict[int, list[int]]] = {}
        for rank, (node, host) in enumerate(zip(self.node_of, self.host_of, strict=True)):
            hosts.setdefault(host, {}).setdefault(node, []).append(rank)
        return tuple(tuple(map(tuple, nodes.values())) for nodes in hosts.values())

    @cached_property
    def nodes(self) -> tuple[Ranks, ...]:
        return tuple(node for host in self.hosts for node in host)

    @cached_property
    def positions(self) -> dict[int, Position]:
        return {
            rank: (h, n, r)
            for h, host in enumerate(self.hosts)
            for n, node in enumerate(host)
            for r, rank in enumerate(node)
        }
