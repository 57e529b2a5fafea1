"""A model, not a measurement: what the all-reduce schedules would cost on large clusters.

Each round costs one latency, plus the time that its busiest link needs. Large calls run in
segments, which keeps all rounds busy at once: they cost their rounds' latencies once, and then the
bytes of the link that is busiest over the whole schedule.
"""

from collections import Counter, defaultdict

from benchmarks.tables import KIB, MIB, Table, size_text
from collective.formats import Format
from collective.ops.all_reduce import AllReduce
from collective.planning.levels import View
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.values.tree import ARRAY, Layout

LATENCY = 25e-6
BYTES_PER_SECOND = 100e9 / 8
STRATEGIES = ("centralized", "tree:2", "ring", "halving_doubling", "auto")


def predict(hosts: int, nbytes: int, strategy: str) -> float:
    setting = Setting(Topology.of([[1]] * hosts), global_strategy=strategy)
    layout = Layout(ARRAY, ((Format.FLOAT32, (nbytes // 4,)),))
    (flow,) = AllReduce.flows((layout, "sum", False, None), setting)
    chunks = flow.chunks_of(range(hosts))
    segment, largest = setting.segment_bytes(reduced=True), 4 * chunks[0].elements
    # A link is a host and a direction. These are the bytes on each, in all and in the first step.
    totals: Counter[tuple[int, bool]] = Counter()
    rounds: defaultdict[int, Counter[tuple[int, bool]]] = defaultdict(Counter)
    # Where every host owns a chunk all fare alike, and the first stands for the others.
    for host in range(1 if len(chunks) == hosts else hosts):
        view = View(setting.topology, host)
        for chunk in chunks:
            for transfer in flow.schedule.part(view, chunk):
                link, size = (host, transfer.source == host), 4 * chunk.elements
                totals[link] += size
                rounds[transfer.round][link] += min(size, segment)
    first_step = sum(LATENCY + max(links.values()) / BYTES_PER_SECOND for links in rounds.values())
    later_steps = max(totals.values()) * max(0, 1 - segment / largest)
    agreement = (hosts - 1).bit_length() * LATENCY  # small calls run beside it
    cost = first_step + later_steps / BYTES_PER_SECOND
    return max(cost, agreement) if setting.is_small(nbytes) else cost + agreement


def model(rounds: int) -> list[Table]:
    rows = [
        [
            f"{hosts:,}",
            size_text(nbytes),
            *(f"{predict(hosts, nbytes, s) * 1e3:,.2f}" for s in STRATEGIES),
        ]
        for hosts in (8, 64, 256, 1024)
        for nbytes in (4 * KIB, 128 * MIB)
    ]
    title = "A model, not a measurement: all-reduce in ms, at 100 Gbit/s and 25 µs a hop"
    return [Table(title, ["hosts", "bytes", *STRATEGIES], rows)]
