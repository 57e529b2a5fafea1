"""What `collective metrics` serves: the jobs' status as Prometheus's metric families."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from collective.cli.jobs import OUT_OF_REACH, SILENT, Data

# A job that has gone is served as down for this long, and no more than so many are.
_GONE_SECONDS = 600.0
_MAX_GONE = 256
# The counters of this many nodes are remembered as they last were.
_MAX_SOURCES = 1 << 14

# Prometheus keeps the label `job` for itself.
_JOB = ("job_name", "address")
_RANK = (*_JOB, "rank")
_PHASES = ("starting", "running", "reforming")

_FAMILIES: dict[str, tuple[tuple[str, ...], str]] = {
    "up": ((), "Whether the orchestrator at the address, or this host, could be asked."),
    "silent_processes": ((), "This user's processes on this host whose nodes did not answer."),
    "job_up": (_JOB, "Whether the job's orchestrator answered, and knew the job."),
    "job_phase": ((*_JOB, "phase"), "1 for the phase that the job is in."),
    "epoch": (_JOB, "The job's epoch, which rises with each reform."),
    "nodes": ((*_JOB, "state"), "The job's nodes, by their state."),
    "rank_info": ((*_RANK, "host", "pid", "device", "role"), "1, with where the rank runs."),
    "rank_up": (_RANK, "Whether the rank's node answered."),
    "rank_broken": (_RANK, "Whether the rank's group of the whole job is broken."),
    "pending_calls": (_RANK, "The rank's calls that have not ended."),
    "oldest_call_age_seconds": (_RANK, "The age of the rank's oldest pending call, or 0."),
    "waiting_ranks": (_RANK, "The ranks that are waiting for this one."),
    "calls_total": (_RANK, "The rank's successful collectives, sends and receives."),
    "bytes_total": (_RANK, "The size of the values that the rank gave or, if it gave none, got."),
    "wait_seconds_total": (_RANK, "The time that the rank's collectives waited for others."),
    "caused_wait_seconds_total": (_RANK, "The time that others' collectives waited for the rank."),
}
_OWN_COUNTERS = ("calls", "bytes", "wait_seconds")

Sample = tuple[str, tuple[object, ...], float]


@dataclass
class _Job:
    """`totals` goes by a counter's name and a rank. `status` is None while the job is gone."""

    seen: float = 0.0
    status: Data | None = None
    totals: dict[tuple[str, int], float] = field(default_factory=dict)


class Measures:
    """Keeps the counters from falling.

    A reform renumbers the ranks and a restart zeroes them, so a rank's series does not copy one
    device's counter. It grows by what the device that has that rank has gained since it was read.
    """

    def __init__(self) -> None:
        self._status: Data | None = None
        self._jobs: dict[tuple[str, str], _Job] = {}
        self._sources = OrderedDict[str, dict[tuple[str, int], float]]()

    def update(self, status: Data | None, now: float) -> None:
        """Take the latest status, which is None if nobody answered."""
        self._status = status
        for job in self._jobs.values():
            job.status = None
        for account in status["jobs"].values() if status else ():
            job = self._jobs.setdefault((account["name"], account["address"] or ""), _Job())
            # An evicted node gives the job again, after the orchestrator's account of it.
            if job.status is None:
                job.seen, job.status = now, account
                for member in account["members"]:
                    if "counters" in member:
                        self._count(job, member["counters"], _size(account))
        gone = sorted((job.seen, key) for key, job in self._jobs.items() if job.status is None)
        for index, (seen, key) in enumerate(reversed(gone)):
            if index >= _MAX_GONE or now - seen > _GONE_SECONDS:
                del self._jobs[key]

    def families(self) -> list[Metric]:
        families: dict[str, Any] = {}
        for name, values, number in self._samples():
            if name not in families:
                labels, text = _FAMILIES[name]
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = kind(f"collective_{name}", text, labels=labels)
            families[name].add_metric(list(map(str, values)), float(number))
        return list(families.values())

    def _count(self, job: _Job, counters: Data, size: int) -> None:
        last = self._sources.pop(counters["source"], {})
        readings = [
            (name, each["device"], each["rank"], each["totals"].get(name, 0.0))
            for each in counters["ranks"]
            for name in _OWN_COUNTERS
        ]
        caused = counters["waited_for"]
        readings += [("caused_wait_seconds", rank, rank, caused[rank]) for rank in caused]
        for name, index, rank, value in readings:
            if 0 <= rank < size and last.get((name, index), 0.0) <= value < math.inf:
                gained = value - last.get((name, index), 0.0)
                job.totals[name, rank] = job.totals.get((name, rank), 0.0) + gained
                job.totals.setdefault(("caused_wait_seconds", rank), 0.0)
                last[name, index] = value
        self._sources[counters["source"]] = last
        while len(self._sources) > _MAX_SOURCES:
            self._sources.popitem(last=False)

    def _samples(self) -> Iterator[Sample]:
        yield "up", (), self._status is not None
        if self._status is not None and "silent" in self._status:
            yield "silent_processes", (), len(self._status["silent"])
        for key, job in self._jobs.items():
            yield "job_up", key, job.status is not None and "error" not in job.status
            for name, values, number in _gauges(job.status) if job.status else ():
                yield name, (*key, *values), number
            for (name, rank), number in sorted(job.totals.items()):
                yield f"{name}_total", (*key, rank), number


def _gauges(job: Data) -> Iterator[Sample]:
    for phase in _PHASES:
        yield "job_phase", (phase,), job["phase"] == phase
    if job["epoch"] is not None:
        yield "epoch", (), job["epoch"]
    unheard = {rank["node_rank"] for rank in job["ranks"] if not _answered(rank)}
    missing, starting = len(job["missing"]), job["phase"] == "starting"
    yield "nodes", ("present",), len(job["members"]) - len(unheard)
    yield "nodes", ("silent",), len(unheard)
    if "error" not in job:
        yield "nodes", ("not_arrived",), missing if starting else 0
        yield "nodes", ("lost",), 0 if starting else missing
        yield "nodes", ("joining",), len(job["joiners"])
    waiting = Counter[int]()
    for rank in job["ranks"]:
        waiting.update({other for call in rank["calls"] for other in call["waits_for"]})
    nodes = {member["node_rank"]: member for member in job["members"]}
    for rank in job["ranks"]:
        label, node = (rank["rank"],), nodes[rank["node_rank"]]
        where = node["hostname"], node["pid"], rank["device"], node["role"] or ""
        yield "rank_info", (*label, *where), 1
        yield "rank_up", label, _answered(rank)
        yield "waiting_ranks", label, waiting[rank["rank"]]
        if _answered(rank):
            yield "rank_broken", label, rank["state"].startswith("broken")
            yield "pending_calls", label, rank["pending"]
            ages = [call["seconds"] for call in rank["calls"]]
            yield "oldest_call_age_seconds", label, max(ages, default=0.0)


def _answered(rank: Data) -> bool:
    return rank["state"] not in (SILENT, OUT_OF_REACH)


def _size(job: Data) -> int:
    """Return a bound on the job's ranks, whatever a node's report may claim."""
    return int(max((rank["rank"] + 1 for rank in job["ranks"]), default=0))
