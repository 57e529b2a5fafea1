"""The orchestrator's answer to `Status`: its account of some jobs, with their members' reports."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.job import Job
from collective.cluster.orchestrator.stream import Stream
from collective.transport.channel import MAX_ATTACHMENT
from collective.transport.codec import ProtocolError, encode
from collective.transport.waiting import Tasks, patience

REPORT_SECONDS = 1.0
# One session may have this many queries under way.
_MAX_QUERIES = 16
# A node that owes this many late reports is asked for no more, so nothing piles up for it.
_MAX_LATE = 4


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
        """Put `question` to the members of `jobs`, and then reply to the call `number`."""
        if len(question) > messages.MAX_QUESTION:
            raise ProtocolError("too long a question")
        dealings = self._dealings.setdefault(asker, _Dealings())
        if dealings.queries >= _MAX_QUERIES:
            asker.send(messages.Refusal(number, "too many status queries are under way."))
            return
        accounts = {job.name: job.describe() for job in jobs}
        members = [
            (job.sessions[member.id].stream, member)
            for job in jobs
            for member in accounts[job.name].members
            if job.state.members and member.id in job.sessions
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

    async def _fetch(
        self, stream: Stream, member: messages.NodeStatus, question: bytes, most: int
    ) -> None:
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
