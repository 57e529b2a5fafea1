"""A model, not a measurement: what the all-reduce schedules would cost on large clusters.

Each round costs one latency, plus the time that its busiest link needs. Large calls run in
segments, which keeps all rounds busy at once: they cost their rounds' latencies once, and then the
bytes of the link that is busiest over the whole schedule.
"""

from collections import Counter

from benchmarks.tables import KIB, MIB, Table, size_text
from collective.formats import Format
from collective.ops.all_reduce import AllReduce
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
    sizes = [4 * chunk.elements for chunk in flow.chunks]
    segment = setting.segment_bytes(reduced=True)
    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    first_step = 0.0
    for transfers in flow.schedule:
        links: Counter[int] = Counter()
        for source, target, chunk, _ in transfers:
            sent[source] += sizes[chunk]
            received[target] += sizes[chunk]
            links[source] += min(sizes[chunk], segment)
            links[~target] += min(sizes[chunk], segment)
        first_step += LATENCY + max(links.values()) / BYTES_PER_SECOND
    later_steps = max(*sent.values(), *received.values()) * max(0, 1 - segment / max(sizes))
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
