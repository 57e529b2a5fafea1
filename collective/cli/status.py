"""`collective status`: each job's members, their calls, and who waits for whom."""

import asyncio
import json
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from collective.cli.channels import channel_lines
from collective.cli.jobs import RUNNING, Data, fetch
from collective.config import resolve
from collective.errors import ConfigError, PeerLostError, name_all
from collective.extension import Question

_WATCH_SECONDS = 1.0
_CALLS_SHOWN = 4
_NONE_HERE = """\
This user has no jobs on this host.
For a job on another host or in a container, run this there, or pass its HOST:PORT.
A lone node is listed only if it has an address, as it does under `collective run`."""


def show_status(options: Data, *, as_json: bool, watch: bool, stacks: bool) -> None:
    config = resolve(num_nodes=1, node_rank=None, join=False, **options)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 400
    question = Question(stacks=stacks)
    status = asyncio.run(fetch(config, question))
    if not watch and as_json:
        return print(json.dumps(status, indent=2))
    if not watch:
        return console.print(render(status, stacks))
    redraw = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            if as_json:
                print(json.dumps(status), flush=True)
            elif redraw:
                live.update(render(status, stacks), refresh=True)
            else:
                console.print(render(status, stacks), "")
            time.sleep(_WATCH_SECONDS)
            try:
                status = asyncio.run(fetch(config, question))
            except (PeerLostError, ConfigError) as error:
                # The orchestrator may come back, as after a restart.
                status = {"address": config.address, "jobs": {}, "error": str(error)}


def render(status: Data, stacks: bool) -> RenderableType:
    sections = [list(_job(job, stacks)) for job in status["jobs"].values()]
    if silent := status.get("silent"):
        text = "pid {pid} has a node that does not answer: {reason}."
        sections.append([Text(text.format(**process), "red") for process in silent])
    if not sections:
        nothing = f"No jobs at {status['address']}." if status["address"] else _NONE_HERE
        return Text(status.get("error") or nothing)
    return Group(*[part for section in sections for part in (Text(), *section)][1:])


def _job(job: Data, stacks: bool) -> Iterator[RenderableType]:
    place = f" at {job['address']}" if job["address"] else ""
    epoch = "" if job["epoch"] is None else f", epoch {job['epoch']}"
    size = f"{len(job['members'])} of {job['num_nodes']} nodes"
    if "error" in job:
        size = f"{size} on this host" if job["epoch"] is None else f"begun with {size}"
    size = "" if job["phase"] == "guests only" else f", {size}"
    yield Text(f"job {job['name']}{place}: {job['phase']}{epoch}{size}", "b")
    if "error" in job:
        yield Text(f"  {job['error']}", "red")
    for member in job["members"]:
        name = "a node" if member["node_rank"] is None else f"node {member['node_rank']}"
        yield Text(f"  {name}: {_node(member)}")
    if job["missing"]:
        why = "has not arrived" if job["phase"] == "starting" else "lost"
        yield Text(f"  {name_all(job['missing'], 'node')}: {why}", "red")
    yield from (Text(f"  waits to join: {_node(node)}") for node in job["joiners"])
    yield from (Text(f"  waits for the next run: {_node(node)}") for node in job["next_run"])
    yield from channel_lines(job)
    if job["ranks"]:
        yield from (Text(), _calls(job["ranks"]))
        if stacks:
            yield from _stacks(job["ranks"])


def _node(node: Data) -> str:
    ranks = f", {name_all(node['ranks'])}" if node["ranks"] else ""
    core = "" if node["compiled"] else ", without the compiled core"
    role = f" ({node['role']})" if node.get("role") else ""
    return f"pid {node['pid']} on {node['hostname']}{ranks}{core}{role}"


def _stacks(ranks: list[Data]) -> Iterator[Text]:
    """Ranks that are at the same places are shown together."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in ranks:
        if "stacks" in rank or "no_stacks" in rank:
            alike.setdefault(tuple(_stack_lines(rank)), []).append(rank["rank"])
    if not alike:
        yield Text("\n  No rank is waited for, so there is no stack to show.")
    for lines, numbers in alike.items():
        yield Text(f"\n  {name_all(numbers)}, most recent call last:", "b")
        yield from (Text(f"    {line}") for line in lines)


def _stack_lines(rank: Data) -> Iterator[str]:
    if not rank.get("stacks"):
        yield f"no stack: {rank.get('no_stacks', 'no thread of its process runs your code.')}"
    for stack in rank.get("stacks", ()):
        yield stack["of"]
        if stack["omitted"]:
            yield f"  ... {stack['omitted']:,} earlier frames"
        for frame in stack["frames"]:
            yield '  File "{file}", line {line}, in {function}'.format(**frame)
    if rank.get("more_stacks"):
        yield f"and {rank['more_stacks']:,} more threads and tasks"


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
        if rank["state"] != RUNNING:
            rows.insert(0, [rank["state"]])
        elif not rows:
            others = ", ".join(rank["calls_in"])
            rows.append([f"its process waits in job {others}" if others else "in no call"])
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
