"""A job's guests, topics and queues, put together from its participants' reports, and shown."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from rich.text import Text

Data = dict[str, Any]


# Any process that got into the job may have sent a report, so its shape is checked.


class _Topic(Struct):
    holds: list[int]
    received_bytes: int


class _Report(Struct):
    topics: dict[str, _Topic]
    put: dict[str, tuple[int, int]]
    gets: dict[str, int]


def join_channels(job: Data) -> None:
    """Put `guests` in place of the job's participants, and complete its `topics` and `queues`."""
    participants = job.pop("participants")
    names = {each["id"]: _name(each, job["members"]) for each in participants}
    topics = {name: topic | {"processes": []} for name, topic in job["topics"].items()}
    queues: Data = {
        name: {"depth": 0, "bytes": 0, "waiting_gets": 0, "putters": []}
        | {"getters": [names.get(id, "?") for id in getters]}
        for name, getters in job["queues"].items()
    }
    job["guests"] = []
    for each in participants:
        name, report = names[each["id"]], _checked(each["report"])
        if each["guest"] is not None:
            about = {"hostname": each["hostname"], "pid": each["pid"], "answers": bool(report)}
            job["guests"].append({"name": name} | about)
        if report is None:
            continue
        for key in report.topics.keys() & topics.keys():
            topics[key]["processes"].append(
                {"name": name} | msgspec.to_builtins(report.topics[key])
            )
        for key in report.put.keys() & queues.keys():
            depth, nbytes = report.put[key]
            queues[key]["putters"].append({"name": name, "depth": depth, "bytes": nbytes})
            queues[key]["depth"] += depth
            queues[key]["bytes"] += nbytes
        for key in report.gets.keys() & queues.keys():
            queues[key]["waiting_gets"] += report.gets[key]
    job["topics"], job["queues"] = topics, queues


def _name(participant: Data, members: list[Data]) -> str:
    if participant["guest"] is not None:
        return str(participant["guest"])
    process = participant["hostname"], participant["pid"]
    nodes = [each["node_rank"] for each in members if (each["hostname"], each["pid"]) == process]
    return f"node {nodes[0]}" if len(nodes) == 1 else str(participant["label"])


def _checked(report: object) -> _Report | None:
    try:
        return msgspec.convert(report, _Report)
    except msgspec.ValidationError:
        return None


def channel_lines(job: Data) -> Iterator[Text]:
    for guest in job["guests"]:
        line = "  guest {name}: pid {pid} on {hostname}".format(**guest)
        yield Text(line) if guest["answers"] else Text(f"{line}, does not answer", "red")
    for name, topic in job["topics"].items():
        newest = "no version" if topic["newest"] is None else f"version {topic['newest']}"
        yield Text(f"  topic {name}: {newest}")
        holders: dict[int, list[str]] = {}
        for process in topic["processes"]:
            for version in process["holds"]:
                holders.setdefault(version, []).append(process["name"])
        for version in sorted(holders, reverse=True):
            yield Text(f"    version {version} is held by {', '.join(holders[version])}")
    for name, queue in job["queues"].items():
        depth = f"depth {queue['depth']:,} ({queue['bytes']:,} bytes)"
        getters = ", ".join(queue["getters"]) or "nobody"
        yield Text(f"  queue {name}: {depth}, got by {getters}")
        for putter in queue["putters"]:
            if putter["depth"]:
                yield Text(f"    {putter['depth']:,} at {putter['name']}")
