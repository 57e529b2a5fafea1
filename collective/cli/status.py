"""`collective status`: the nodes' reports, joined into who waits for whom."""

import asyncio
import json
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from collective.config import Config, resolve
from collective.errors import ConfigError, PeerLostError, name_all
from collective.extension import query_status

Data = dict[str, Any]

_WATCH_SECONDS = 1.0
_CALLS_SHOWN = 4


def show_status(options: Data, *, as_json: bool, watch: bool) -> None:
    config = resolve(num_nodes=1, node_rank=None, join=False, **options)
    if config.address is None:
        raise ConfigError("no address. Pass HOST:PORT or set COLLECTIVE_ADDRESS.")
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    status = fetch(config)
    if not watch:
        return print(json.dumps(status, indent=2)) if as_json else console.print(render(status))
    redraw = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            if as_json:
                print(json.dumps(status), flush=True)
            elif redraw:
                live.update(render(status), refresh=True)
            else:
                console.print(render(status), "")
            time.sleep(_WATCH_SECONDS)
            try:
                status = fetch(config)
            except (PeerLostError, ConfigError) as error:
                # The orchestrator may come back, as after a restart.
                status = {"address": config.address, "jobs": {}, "error": str(error)}


def fetch(config: Config) -> Data:
    """Return the orchestrator's account, with `ranks` in place of each job's reports."""
    status = asyncio.run(query_status(config))
    for job in status["jobs"].values():
        job["ranks"] = join_reports(job["members"])
    return status


def join_reports(members: list[Data]) -> list[Data]:
    entries = [entry for member in members for entry in member["report"] or ()]
    made = {(entry["group"], entry["rank"]): dict(entry["made"]) for entry in entries}
    reforming = {e["rank"] for e in entries if any(c["method"] == "reform" for c in e["calls"])}

    def waits_for(entry: Data, call: Data) -> list[int]:
        if call["sequence"] is not None:
            counts = {rank: made.get((entry["group"], rank), {}) for rank in entry["group_ranks"]}
            return [r for r in counts if counts[r].get(call["name"], 0) <= call["sequence"]]
        if call["method"] == "reform":
            return [rank for m in members for rank in m["ranks"] if rank not in reforming]
        return [] if call["peer"] is None else [call["peer"]]

    ranks: dict[int, Data] = {}
    for member in members:
        answered = member.pop("report") is not None
        for rank, device in zip(member["ranks"] or (), member["devices"], strict=False):
            ranks[rank] = {
                "rank": rank,
                "node_rank": member["node_rank"],
                "device": device,
                "state": "running" if answered else "does not answer",
                "pending": 0,
                "calls": [],
            }
    for entry in entries:
        # A rank is unknown if a new epoch began between the two accounts.
        if (own := ranks.get(entry["rank"])) is None:
            continue
        if entry["world"] and (entry["left"] or entry["broken"]):
            own["state"] = entry["left"] or f"broken: {entry['broken']}"
        own["pending"] += entry["pending"]
        own["calls"] += [
            {
                "method": call["method"],
                "name": call["name"],
                "number": None if call["sequence"] is None else call["sequence"] + 1,
                "group": None if entry["world"] else entry["group_ranks"],
                "at": call["at"],
                "seconds": call["seconds"],
                "waits_for": sorted(waits_for(entry, call)),
            }
            for call in entry["calls"]
        ]
        own["calls"].sort(key=lambda call: -call["seconds"])
    return list(ranks.values())


def render(status: Data) -> RenderableType:
    if not status["jobs"]:
        return Text(status.get("error") or f"No jobs at {status['address']}.")
    parts: list[RenderableType] = []
    for name, job in status["jobs"].items():
        epoch = "" if job["epoch"] is None else f", epoch {job['epoch']}"
        size = f"{len(job['members'])} of {job['num_nodes']} nodes"
        parts.append(Text(f"job {name} at {status['address']}: {job['phase']}{epoch}, {size}", "b"))
        parts += [Text(f"  node {m['node_rank']}: {_node(m)}") for m in job["members"]]
        if job["missing"]:
            why = "has not arrived" if job["phase"] == "starting" else "lost"
            parts.append(Text(f"  {name_all(job['missing'], 'node')}: {why}", "red"))
        parts += [Text(f"  waits to join: {_node(node)}") for node in job["joiners"]]
        parts += [Text(f"  waits for the next run: {_node(node)}") for node in job["next_run"]]
        if job["ranks"]:
            parts += [Text(), _calls(job["ranks"])]
        parts.append(Text())
    return Group(*parts[:-1])


def _node(node: Data) -> str:
    ranks = f", {name_all(node['ranks'])}" if node["ranks"] else ""
    core = "" if node["compiled"] else ", without the compiled core"
    return f"pid {node['pid']} on {node['hostname']}{ranks}{core}"


def _calls(ranks: list[Data]) -> Table:
    table = Table(box=None, header_style="bold")
    for heading in ("rank", "device", "call", "at", "for", "waits for"):
        table.add_column(heading, justify="right" if heading == "for" else "left", overflow="fold")
    for rank in ranks:
        shown = rank["calls"][:_CALLS_SHOWN]
        rows = [
            [_label(call), call["at"], _duration(call["seconds"]), _whom(call)] for call in shown
        ]
        if rank["pending"] > len(shown):
            rows.append([f"and {rank['pending'] - len(shown):,} more"])
        if rank["state"] != "running" or not rows:
            rows.insert(0, ["in no call" if rank["state"] == "running" else rank["state"]])
        for index, row in enumerate(rows):
            first = ["", ""] if index else [str(rank["rank"]), rank["device"]]
            table.add_row(*map(Text, first + row))
    return table


def _label(call: Data) -> str:
    name = "" if call["name"] is None else f" '{call['name']}'"
    number = "" if call["number"] is None else f" #{call['number']}"
    group = "" if call["group"] is None else f" among {name_all(call['group'])}"
    return f"{call['method']}{name}{number}{group}"


def _whom(call: Data) -> str:
    if call["waits_for"]:
        return name_all(call["waits_for"])
    if call["number"] is not None:
        return "nobody: it is running"
    return "any rank" if call["method"] == "recv" else "the orchestrator"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
