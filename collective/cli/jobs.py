"""Asking about jobs, and joining their nodes' reports into who waits for whom."""

from typing import Any

import msgspec
from msgspec import Struct

from collective.cli.channels import join_channels
from collective.config import Config
from collective.extension import Question, query_local, query_status

Data = dict[str, Any]

RUNNING = "running"
SILENT = "does not answer"
OUT_OF_REACH = "cannot be asked from this host"


# Any node that got into the job may have sent a report, so its shape is checked.


class _Call(Struct):
    method: str
    name: str | None
    sequence: int | None
    seconds: float
    at: str
    peer: int | None


class _Group(Struct):
    rank: int
    group: int
    world: bool
    group_ranks: list[int]
    left: str | None
    broken: str | None
    made: list[tuple[str | None, int]]
    pending: int
    calls: list[_Call]


class _Frame(Struct):
    file: str
    line: int
    function: str


class _Stack(Struct):
    of: str
    omitted: int
    frames: list[_Frame]


class _Stacks(Struct):
    stacks: list[_Stack]
    more: int


class _RankCounters(Struct):
    rank: int
    device: int
    totals: dict[str, float]


class _Counters(Struct):
    source: str
    ranks: list[_RankCounters]
    waited_for: dict[int, float]


class _Report(Struct):
    groups: list[_Group]
    role: str | None = None
    counters: _Counters | None = None
    stacks: dict[int, _Stacks] = {}
    stacks_refused: bool = False


async def fetch(config: Config, question: Question) -> Data:
    """Return the jobs at the address or, with none, this user's on this host.

    Each has `ranks` in place of its members' reports, and `guests` in place of its participants.
    """
    asked = question.encoded()
    status = await (query_status(config, asked) if config.address else query_local(asked))
    for name, job in status["jobs"].items():
        job.setdefault("name", name)
        job.setdefault("address", status["address"])
        reports = [_take_report(member) for member in job["members"]]
        job["ranks"] = _join(job, reports)
        join_channels(job)
        if question.stacks:
            _add_stacks(job, [report for report in reports if report])
    _add_other_jobs(status["jobs"])
    return status


def _take_report(member: Data) -> _Report | None:
    """A node on this host gives its own user what it may have refused the orchestrator."""
    relayed, own = (_checked(member.pop(key, None)) for key in ("report", "own_report"))
    if relayed and own:
        relayed.stacks, relayed.stacks_refused = own.stacks, False
    if report := relayed or own:
        member["role"] = report.role
        if report.counters:
            member["counters"] = msgspec.to_builtins(report.counters)
    member.setdefault("role", None)
    return report


def _checked(report: object) -> _Report | None:
    try:
        return msgspec.convert(report, _Report)
    except msgspec.ValidationError:
        return None


def _join(job: Data, reports: list[_Report | None]) -> list[Data]:
    members = job["members"]
    entries = [entry for report in reports if report for entry in report.groups]
    made = {(entry.group, entry.rank): dict(entry.made) for entry in entries}
    reforming = {e.rank for e in entries if any(call.method == "reform" for call in e.calls)}

    def waits_for(entry: _Group, call: _Call) -> list[int]:
        if call.sequence is not None:
            counts = {rank: made.get((entry.group, rank), {}) for rank in entry.group_ranks}
            return [rank for rank in counts if counts[rank].get(call.name, 0) <= call.sequence]
        if call.method == "reform":
            return [rank for m in members for rank in m["ranks"] or () if rank not in reforming]
        return [] if call.peer is None else [call.peer]

    ranks: dict[int, Data] = {}
    for member, report in zip(members, reports, strict=True):
        asked = member.pop("local", True) or "error" not in job
        for rank, device in zip(member["ranks"] or (), member["devices"], strict=False):
            ranks[rank] = {
                "rank": rank,
                "node_rank": member["node_rank"],
                "device": device,
                "state": RUNNING if report else SILENT if asked else OUT_OF_REACH,
                "pending": 0,
                "calls": [],
            }
    for entry in entries:
        # A rank is unknown if a new epoch began between the two accounts.
        if (own := ranks.get(entry.rank)) is None:
            continue
        if entry.world and (entry.left or entry.broken):
            own["state"] = entry.left or f"broken: {entry.broken}"
        own["pending"] += entry.pending
        own["calls"] += [
            {
                "method": call.method,
                "name": call.name,
                "number": None if call.sequence is None else call.sequence + 1,
                "group": None if entry.world else entry.group_ranks,
                "at": call.at,
                "seconds": call.seconds,
                "waits_for": sorted(waits_for(entry, call)),
            }
            for call in entry.calls
        ]
        own["calls"].sort(key=lambda call: -call["seconds"])
    return list(ranks.values())


def _add_other_jobs(jobs: dict[str, Data]) -> None:
    """Say in which other jobs a rank's process has calls, as in each of torch's sub-groups."""
    by_process: dict[tuple[str, int], list[tuple[str, Data]]] = {}
    for key, job in jobs.items():
        processes = {each["node_rank"]: (each["hostname"], each["pid"]) for each in job["members"]}
        for rank in job["ranks"]:
            by_process.setdefault(processes[rank["node_rank"]], []).append((key, rank))
    for ranks in by_process.values():
        busy = {key for key, rank in ranks if rank["pending"]}
        for key, rank in ranks:
            rank["calls_in"] = sorted(busy - {key})


def _add_stacks(job: Data, reports: list[_Report]) -> None:
    """Give each rank that others wait for its `stacks`, or else the reason in `no_stacks`."""
    stacks = {rank: each for report in reports for rank, each in report.stacks.items()}
    refusing = {
        entry.rank for report in reports if report.stacks_refused for entry in report.groups
    }
    awaited = _awaited(job["ranks"])
    for rank in job["ranks"]:
        if (number := rank["rank"]) not in awaited:
            continue
        if found := stacks.get(number):
            rank["stacks"], rank["more_stacks"] = msgspec.to_builtins(found.stacks), found.more
        elif number in refusing:
            rank["no_stacks"] = (
                "the job has no token, so its nodes show their stacks only to their own user. Run "
                "`collective status --stacks` as that user on the node's host, with neither an "
                "address nor COLLECTIVE_ADDRESS, or start the job with a COLLECTIVE_TOKEN."
            )
        elif rank["state"] == OUT_OF_REACH:
            rank["no_stacks"] = "run `collective status --stacks` on the node's host."
        else:
            rank["no_stacks"] = "its node does not answer, and may be stopped or hold the GIL."


def _awaited(ranks: list[Data]) -> set[int]:
    """A `recv` from any rank, or a wait for a key of the store, could be for any other rank."""
    awaited: set[int] = set()
    everybody = [rank["rank"] for rank in ranks]
    for rank in ranks:
        for call in rank["calls"]:
            awaited.update(call["waits_for"])
            if not call["waits_for"] and call["method"] in ("recv", "store.get", "store.wait"):
                awaited |= set(call["group"] or everybody) - {rank["rank"]}
    return awaited
