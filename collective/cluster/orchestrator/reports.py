"""The orchestrator's answer to `Status`: its account of some jobs, with their members' reports."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.channel_messages import ParticipantStatus, TopicStatus
from collective.cluster.orchestrator.job import Job
from collective.cluster.orchestrator.records import NodeRecord
from collective.cluster.orchestrator.stream import Stream
from collective.transport.channel import MAX_ATTACHMENT
from collective.transport.codec import ProtocolError, encode
from collective.transport.waiting import Tasks, patience

REPORT_SECONDS = 1.0
# One session may have this many queries under way.
_MAX_QUERIES = 16
# A node that owes this many late reports is asked for no more, so nothing piles up for it.
_MAX_LATE = 4

_Reporting = messages.NodeStatus | ParticipantStatus


@dataclass
class _Dealings:
    """What is open in one session: its own queries, and the reports that it owes."""

    queries: int = 0
    awaited: dict[int, asyncio.Future[bytes]] = field(default_factory=dict)
    late: set[int] = field(default_factory=set)


class Reports:
    """Each request for a report has a number, so that no query gets the answer to another's."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._numbers = itertools.count()
        self._dealings = weakref.WeakKeyDictionary[Stream, _Dealings]()

    def query(self, asker: Stream, number: int, jobs: Collection[Job], question: bytes) -> None:
        """Put `question` to all who are in `jobs`, and then reply to the call `number`."""
        if len(question) > messages.MAX_QUESTION:
            raise ProtocolError("too long a question")
        dealings = self._dealings.setdefault(asker, _Dealings())
        if dealings.queries >= _MAX_QUERIES:
            asker.send(messages.Refusal(number, "too many status queries are under way."))
            return
        accounts = {job.name: _account(job) for job in jobs}
        members: list[tuple[Stream, _Reporting]] = [
            (job.sessions[member.id].stream, member)
            for job in jobs
            for member in accounts[job.name].members
            if job.state.members and member.id in job.sessions
        ]
        members += [
            (job.participants.present[each.id].session.stream, each)
            for job in jobs
            for each in accounts[job.name].participants
        ]

        async def reply() -> None:
            # All of the reports together must fit in one attachment.
            share = MAX_ATTACHMENT // 2 // max(1, len(members))
            try:
                async with asyncio.TaskGroup() as group:
                    for stream, member in members:
                        group.create_task(self._fetch(stream, member, question, share))
                asker.send(messages.Reply(number), encode(accounts))
            finally:
                dealings.queries -= 1

        dealings.queries += 1
        self._tasks.spawn(reply())

    def received(self, stream: Stream, number: int, report: bytes) -> None:
        if dealings := self._dealings.get(stream):
            dealings.late.discard(number)
            if (answer := dealings.awaited.pop(number, None)) and not answer.done():
                answer.set_result(report)

    async def _fetch(self, stream: Stream, member: _Reporting, question: bytes, most: int) -> None:
        dealings, number = self._dealings.setdefault(stream, _Dealings()), next(self._numbers)
        if len(dealings.late) >= _MAX_LATE:
            return
        dealings.awaited[number] = answer = asyncio.get_running_loop().create_future()
        stream.send(messages.Report(number), question)
        with contextlib.suppress(TimeoutError):
            async with patience(REPORT_SECONDS):
                member.report = report if len(report := await answer) <= most else None
        if dealings.awaited.pop(number, None):
            dealings.late.add(number)


def _account(job: Job) -> messages.JobStatus:
    state, participants = job.state, job.participants
    starting = [_describe(node, rank) for rank, node in state.starters_by_rank().items()]
    running, first_rank = [], 0
    for node_rank, (node, ask) in enumerate(state.committed.items()):
        if (member := state.members.get(node)) and node not in state.away:
            running.append(_describe(member, node_rank, ask, first_rank))
        first_rank += len(ask.devices)
    first = next(iter(state.starters.values()), None)
    expected = len(state.committed) if running else first.profile.num_nodes if first else 0
    here = {member.node_rank for member in running or starting}
    account = messages.JobStatus(
        phase="starting" if not running else "reforming" if state.reforming else "running",
        epoch=state.epoch if running else None,
        num_nodes=expected,
        members=running or starting,
        missing=[rank for rank in range(expected) if rank not in here],
        joiners=[_describe(joiner, None) for joiner in state.joiners.values()],
        next_run=starting if running else [],
    )
    if participants.present and not account.members:
        account.phase = "guests only"
    for id, each in participants.present.items():
        own = each.profile
        account.participants.append(
            ParticipantStatus(id, own.guest, own.contact.label, own.hostname, own.pid)
        )
    for name, tracker in participants.topics.items():
        newest = tracker.newest()
        account.topics[name] = TopicStatus(newest.number if newest else None, tracker.subscribers)
    account.queues = {name: list(queue.getters) for name, queue in participants.queues.items()}
    return account


def _describe(
    node: NodeRecord, node_rank: int | None, committed: messages.Ask | None = None, first: int = 0
) -> messages.NodeStatus:
    """A member has the ask that its epoch `committed`, and its ranks begin at `first`."""
    ask, profile = committed or node.ask, node.profile
    devices = ask.devices if ask else ()
    ranks = list(range(first, first + len(devices))) if committed else None
    waiting = node.since is not None
    return messages.NodeStatus(
        node.id, node_rank, ranks, profile.hostname, profile.pid, devices, profile.compiled, waiting
    )
