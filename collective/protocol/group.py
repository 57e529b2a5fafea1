"""A group of ranks: the facts that never change once it has been formed."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from collective.cluster.formation import Formation
from collective.cluster.orchestrator.messages import Member
from collective.config import Config
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.signals import cached_property
from collective.transport.codec import encode
from collective.transport.executor import group_id


def fingerprint(*parts: object) -> int:
    """Return a number that is the same for the same plain data on every node.

    It is even and has 62 bits, so the ids of calls can count up from it and stay below 2**63.
    """
    digest = hashlib.blake2b(encode(parts), digest_size=8).digest()
    return int.from_bytes(digest) >> 3 << 1


def is_view(group: int) -> bool:
    """Return whether the id is a view's, which a node can tell before it has made the group."""
    return group % 2 == 1


def _longest_round_trip(members: Sequence[Member]) -> float:
    """Two hosts are hardly farther apart than by way of the orchestrator."""
    by_host: dict[str, float] = {}
    for member in members:
        by_host[member.host] = min(member.round_trip, by_host.get(member.host, math.inf))
    return sum(sorted(by_host.values())[-2:])


@dataclass(frozen=True, eq=False)
class Group:
    """A group, as the node with the rank `node` in `epoch` sees it.

    `ranks` and `devices` give the world rank and the device of each of the group's ranks.

    A *view* is a sub-group that its members make by themselves, each in its own time. It stands
    apart like a job of its own: its faults break no other group, and a rank that is out of step in
    another group, after a time-out or Ctrl-C, may go on in this one.
    """

    id: int
    epoch: int
    node: int
    ranks: tuple[int, ...]
    devices: tuple[str, ...]
    setting: Setting
    is_world: bool = True

    @classmethod
    def world(cls, formation: Formation, config: Config) -> "Group":
        """Return the group of all of an epoch's ranks."""
        members, epoch = formation.members, formation.epoch
        firsts: dict[str, int] = {}
        hosts = [firsts.setdefault(member.host, node) for node, member in enumerate(members)]
        node_of = tuple(node for node, member in enumerate(members) for _ in member.devices)
        devices = tuple(name for member in members for name in member.devices)
        setting = Setting(
            Topology(node_of, tuple(hosts[node] for node in node_of)),
            config.local_strategy,
            config.global_strategy,
            config.reproducible,
            shared_memory=config.transport != "tcp" and all(each.compiled for each in members),
            gpus=set(devices) != {"cpu"},
            round_trip=_longest_round_trip(members),
        )
        id = group_id(epoch, fingerprint(formation.key))
        return cls(id, epoch, formation.node_rank, tuple(range(len(devices))), devices, setting)

    def subgroup(self, call: int, color: object, ranks: Sequence[int]) -> "Group":
        """Return the group that the `split` with the id `call` makes of these ranks."""
        devices = tuple(self.devices[rank] for rank in ranks)
        topology = self.setting.topology.subset(ranks)
        return replace(
            self,
            id=group_id(self.epoch, fingerprint(self.id, call, color)),
            ranks=tuple(self.ranks[rank] for rank in ranks),
            devices=devices,
            setting=self.setting._replace(topology=topology, gpus=set(devices) != {"cpu"}),
            is_world=False,
        )

    def view(self, key: object, ranks: Sequence[int], devices: Sequence[str]) -> "Group":
        """Return the view of these ranks that goes by `key`, in which they use `devices`."""
        group = self.subgroup(-1, key, ranks)
        setting = group.setting._replace(gpus=set(devices) != {"cpu"})
        id = group_id(self.epoch, fingerprint(group.id, group.ranks) + 1)
        return replace(group, id=id, devices=tuple(devices), setting=setting)

    @property
    def node_of(self) -> tuple[int, ...]:
        return self.setting.topology.node_of

    @cached_property
    def nodes(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.node_of)))

    @cached_property
    def peers(self) -> tuple[int, ...]:
        """The group's other nodes."""
        return tuple(node for node in self.nodes if node != self.node)

    @cached_property
    def local(self) -> tuple[int, ...]:
        """The ranks on this node."""
        return self.ranks_on(self.node)

    @cached_property
    def gpu_peers_on_host(self) -> tuple[int, ...]:
        """If this node has a GPU in the group, these are the others on its host that have."""
        host_of, on_gpus = self.setting.topology.host_of, dict[int, int]()
        for rank, device in enumerate(self.devices if self.setting.gpus else ()):
            if device != "cpu":
                on_gpus[self.node_of[rank]] = host_of[rank]
        own = on_gpus.pop(self.node, None)
        return tuple(node for node, host in on_gpus.items() if host == own)

    def ranks_on(self, *nodes: int) -> tuple[int, ...]:
        return tuple(sorted(rank for node in nodes for rank in self._by_node.get(node, ())))

    @cached_property
    def _by_node(self) -> dict[int, list[int]]:
        by_node: dict[int, list[int]] = {}
        for rank, node in enumerate(self.node_of):
            by_node.setdefault(node, []).append(rank)
        return by_node
