"""The measured choices: what `auto` picks, and how large the segments and windows are.

Every node of a group must choose alike, so these depend only on what all of them know.
"""

from typing import NamedTuple

from collective.planning.levels import Shapes
from collective.planning.topology import Topology
from collective.planning.trees import Shape, binomial, chain, folded_chain, shape_of, star
from collective.transport.streams import LONG_LINK_RATE

KIB, MIB = 1 << 10, 1 << 20

# Up to this many participants at a level, all talk to one another directly.
_FEW = 8
# A call is small while one hop that carries it whole beats two that carry its chunks.
_SMALL_BYTES = 128 * KIB
# From here on a chain's depth is hidden by its segments.
_LARGE_BYTES = 1 * MIB
# From this size of chunk on, a ring is the fastest way round the nodes of a host.
_RING_BYTES = 64 * KIB
# A node may send this much before it knows that the others agree. Within a host the
# agreement takes little time, and after it a segment can be read where it lies.
_EARLY_BYTES = 512 * KIB
_SHARED_EARLY_BYTES = 256 * KIB
# A node lends GPU data to the others on its host from a slab of this size.
SLAB_BYTES = 256 * MIB
# A window of three such steps fits a slab, even if every chunk passes through it twice.
_GPU_STEP_BYTES = 40 * MIB
# Between hosts, the steps that a call has in flight hold this much, and more on a long link.
_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 32 * MIB, 256 * MIB
_HOST_SEGMENT_BYTES = 256 * KIB


class Setting(NamedTuple):
    """All that a group's plans depend on, apart from the call.

    `shared_memory` says that the nodes of each host share memory, and `gpus` that any rank has one.
    `round_trip` is about the longest between two of the job's hosts, in seconds.
    """

    topology: Topology
    local_strategy: str = "auto"
    global_strategy: str = "auto"
    reproducible: bool = False
    shared_memory: bool = False
    gpus: bool = False
    round_trip: float = 0.0

    @property
    def width(self) -> int:
        """The top level has this many participants: the hosts, or the nodes of the only one."""
        hosts = self.topology.hosts
        return len(hosts) if len(hosts) > 1 else len(hosts[0])

    @property
    def early_bytes(self) -> int:
        is_shared = self.shared_memory and len(self.topology.hosts) == 1
        return _SHARED_EARLY_BYTES if is_shared else _EARLY_BYTES

    def is_small(self, nbytes: int) -> bool:
        return nbytes * (min(self.width, _FEW) - 1) <= _SMALL_BYTES

    def exchanges(self, nbytes: int) -> bool:
        """Return whether an all-reduce takes the one-hop schedule."""
        automatic = self.global_strategy == "auto" and not self.reproducible
        return automatic and 1 < self.width <= _FEW and self.is_small(nbytes)

    def shapes(self, nbytes: int, *, one_root: bool, compressed: bool = False) -> Shapes:
        """With `one_root` all the bytes follow one tree; otherwise each chunk has its own."""
        shapes = self._shapes(nbytes, one_root)
        if self.gpus and self.shared_memory and shapes.nodes is chain and not compressed:
            # Each hop would cost a launch and its wake-ups. Only compression needs them, to round.
            return shapes._replace(nodes=folded_chain)
        return shapes

    def _shapes(self, nbytes: int, one_root: bool) -> Shapes:
        ranks = star if self.local_strategy == "auto" else shape_of(self.local_strategy)
        if self.global_strategy != "auto":
            shape = shape_of(self.global_strategy)
            return Shapes(shape, shape, ranks, self.reproducible)
        hosts = self.topology.hosts
        widths = len(hosts), max(map(len, hosts))
        across, within = (_automatic_shape(width, nbytes, one_root) for width in widths)
        if self.shared_memory and not one_root and nbytes >= _RING_BYTES * widths[1]:
            # A reduction with a single arrival reads it from shared memory, with no copy.
            within = chain
        return Shapes(across, within, ranks, self.reproducible)

    def owners(self, nbytes: int) -> list[int]:
        """Return the ranks among which an all-reduce divides its chunks."""
        if self.reproducible:
            return [self.topology.size - 1]
        dividing = ("ring", "halving_doubling")
        across = self.global_strategy in dividing
        across |= self.global_strategy == "auto" and not self.is_small(nbytes)
        nodes = self.topology.nodes if across else self.topology.nodes[:1]
        within = self.local_strategy in dividing
        return [rank for node in nodes for rank in (node if within else node[:1])]

    def segment_bytes(self, *, reduced: bool, chunks: int = 1) -> int:
        """A node has a part in at most so many of the call's `chunks`."""
        if self.gpus and len(self.topology.nodes) > len(self.topology.hosts):
            return max(16 * KIB, min(8 * MIB, _GPU_STEP_BYTES // chunks))
        if self.gpus:
            # A launch and its wake-up cost as much as several MiB of copying.
            return 8 * MIB if len(self.topology.nodes) > 1 else 32 * MIB
        if len(self.topology.hosts) > 1:
            return _HOST_SEGMENT_BYTES
        if self.shared_memory and reduced and len(self.topology.nodes) > 1:
            # These pass through rings of 1 MiB. More must fit where nodes take turns on the cores.
            return 128 * KIB if self.width > 2 else 256 * KIB
        return 512 * KIB

    def window(self, step_bytes: int) -> int:
        """Return how many steps are in flight. Between hosts they must cover a long round trip."""
        hosts = self.topology.hosts
        # A step takes one round trip to go through, and its credit up to another.
        in_flight = min(int(2 * self.round_trip * LONG_LINK_RATE), _MOST_WINDOW_BYTES)
        step_bytes = max(step_bytes, 1)
        if self.gpus:
            # Nodes that share a host keep their steps in slabs, which have room for no more.
            grows = len(self.topology.nodes) == len(hosts) > 1
            return max(3, in_flight // max(step_bytes, 8 * MIB)) if grows else 3
        if len(hosts) > 1:
            in_flight = max(in_flight, _LEAST_WINDOW_BYTES)
            return max(2, in_flight // max(step_bytes, _HOST_SEGMENT_BYTES))
        if len(self.topology.nodes) > 1:
            # With any more, a segment would leave the cache between instructions.
            return max(4, min(8, 2 * MIB // step_bytes))
        # This is enough to keep every worker thread busy.
        return 32


def _automatic_shape(width: int, nbytes: int, one_root: bool) -> Shape:
    if one_root and nbytes >= _LARGE_BYTES * max(1, width // _FEW):
        return chain
    if not one_root and nbytes >= _LARGE_BYTES * width:
        # One TCP stream fills a link better than several that compete for it.
        return chain
    if width <= _FEW and (not one_root or nbytes * (width - 1) <= _SMALL_BYTES):
        return star
    return binomial
