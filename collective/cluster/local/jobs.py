"""This user's jobs on this host, put together from what their nodes here say."""

import asyncio
import contextlib
import resource
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any

from collective.cluster.local import messages, processes
from collective.cluster.local.messages import Describe, LocalNode, Relay, Relayed
from collective.cluster.local.processes import Process, SilentError
from collective.cluster.orchestrator.messages import JobStatus, NodeStatus
from collective.cluster.orchestrator.service import plain
from collective.transport.codec import Message, ProtocolError, decode

Data = dict[str, Any]
Found = tuple[Process, LocalNode]

ANSWER_SECONDS = 1.0
# If a node cannot reach the orchestrator, this many in all are tried.
_RELAYS_TRIED = 3
_MAX_CONNECTIONS = 256


async def query_local(question: bytes = b"") -> Data:
    """Return what `query_status` does, for the jobs that have a node of this user's on this host.

    The `address` is None. A job's key is its name, and if that is not unique also its address.
    Where the orchestrator cannot be asked, the job has an `error` that says why, and is as its
    nodes here know it. `silent` has the `pid` and the `reason` of each process that did not answer.
    """
    survey = _Survey(question)
    found = await survey.nodes()
    cohorts: dict[object, list[Found]] = {}
    for process, node in found:
        place = node.roster.key if node.roster else (node.address, node.join or node.num_nodes)
        cohorts.setdefault((node.job, place), []).append((process, node))
    jobs: list[Data] = []
    seen: set[tuple[object, ...]] = set()
    accounts = await asyncio.gather(*map(survey.account, cohorts.values()))
    for [(_, first), *_], (job, error) in zip(cohorts.values(), accounts, strict=True):
        # A job's members and joiners, or nodes that spell its address differently, give it twice.
        nodes = job.members + job.joiners + job.next_run
        names = {(first.job, node.hostname, node.pid, node.id) for node in nodes}
        identity = {(*name, first.address and first.address.rpartition(":")[2]) for name in names}
        if error is None and not seen.isdisjoint(identity):
            continue
        seen |= set() if error else identity
        jobs.append(_completed(job, first, error, [node for _, node in found]))
    silent = [{"pid": pid, "reason": reason} for pid, reason in sorted(survey.silent.items())]
    return {"address": None, "jobs": _by_key(jobs), "silent": plain(silent)}


class _Survey:
    def __init__(self, question: bytes) -> None:
        self.silent: dict[int, str] = {}
        self._question = question
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._connections = asyncio.Semaphore(max(1, min(_MAX_CONNECTIONS, descriptors // 2)))

    async def nodes(self) -> list[Found]:
        async def describe(process: Process) -> list[Found]:
            request = Describe(self._question)
            nodes = await self._ask(process, request, list[LocalNode], ANSWER_SECONDS)
            return [(process, node) for node in nodes or ()]

        answers = await asyncio.gather(*map(describe, processes.find()))
        return [found for answer in answers for found in answer]

    async def account(self, cohort: list[Found]) -> tuple[JobStatus, str | None]:
        """Return the orchestrator's account, or else that of these nodes and why."""
        errors = []
        for process, node in cohort[:_RELAYS_TRIED]:
            request, seconds = Relay(node.number, self._question), messages.RELAY_SECONDS
            got = await self._ask(process, request, Relayed, seconds + ANSWER_SECONDS)
            if got is None:
                continue
            with contextlib.suppress(ProtocolError, KeyError):
                return decode(got.reply, dict[str, JobStatus])[node.job], None
            errors.append(got.error or "the orchestrator does not know the job yet.")
            if got.slow:
                break
        error = errors[0] if errors else "its nodes here have stopped answering."
        return _as_known_to([node for _, node in cohort]), error

    async def _ask(self, process: Process, request: Message, expected: Any, seconds: float) -> Any:
        async with self._connections:
            try:
                # The loop that took the query may have been that of a node which then closed.
                for _ in range(2):
                    if (answer := await process.ask(request, expected, seconds)) is not None:
                        return answer
            except SilentError as error:
                self.silent[process.pid] = str(error)
        return None


def _as_known_to(nodes: Sequence[LocalNode]) -> JobStatus:
    """Nothing is known to be missing, since only the orchestrator knows who has come or gone."""
    first = nodes[0]
    if (roster := first.roster) is None:
        waiting = [
            NodeStatus(-1, n.node_rank, None, n.hostname, n.pid, n.devices, n.compiled, True)
            for n in sorted(nodes, key=lambda node: node.node_rank or 0)
        ]
        members, joiners = ([], waiting) if first.join else (waiting, [])
        return JobStatus("starting", None, first.num_nodes, members, [], joiners, [])
    reports = {node.node_rank: node.report for node in nodes}
    members, first_rank = [], 0
    for node_rank, each in enumerate(roster.members):
        ranks = list(range(first_rank, first_rank + len(each.devices)))
        process = each.hostname, each.pid, each.devices, each.compiled
        members.append(
            NodeStatus(each.id, node_rank, ranks, *process, False, reports.get(node_rank))
        )
        first_rank += len(ranks)
    return JobStatus("running", roster.epoch, len(members), members, [], [], [])


def _completed(
    account: JobStatus, first: LocalNode, error: str | None, local: Sequence[LocalNode]
) -> Data:
    """Add what the nodes here tell only their own user: their roles, and their own reports."""
    job: Data = plain(account) | plain({"name": first.job, "address": first.address})
    port = first.address and first.address.rpartition(":")[2]
    here = {
        (plain(node.hostname), node.pid, node.node_rank): node
        for node in local
        if node.job == first.job and (node.address and node.address.rpartition(":")[2]) == port
    }
    for member in job["members"]:
        member["local"] = member["hostname"] == plain(socket.gethostname())
        if node := here.get((member["hostname"], member["pid"], member["node_rank"])):
            member["role"] = plain(node.role)
            if node.roster and node.roster.epoch == account.epoch:
                member["own_report"] = plain(node.report)
    return job | ({"error": plain(error)} if error else {})


def _by_key(jobs: list[Data]) -> dict[str, Data]:
    """Among jobs of one name the largest is first, so torch's default group leads its others."""
    jobs.sort(key=lambda j: (j["name"], "error" in j, -j["num_nodes"], j["address"] or ""))
    names, keys = Counter(job["name"] for job in jobs), Counter[str]()
    keyed = {}
    for job in jobs:
        key = job["name"] if names[job["name"]] == 1 else f"{job['name']}@{job['address'] or ''}"
        keys[key] += 1
        keyed[key if keys[key] == 1 else f"{key}#{keys[key]}"] = job
    return keyed
