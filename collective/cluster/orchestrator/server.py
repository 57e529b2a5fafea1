"""The orchestrator: it accepts connections and passes each node's messages to its job."""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Sequence

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.job import Job, Session
from collective.config import Config
from collective.transport import handshake, sockets
from collective.transport.channel import (
    MAX_ATTACHMENT,
    Channel,
    LocalChannel,
    Message,
    SocketChannel,
    pack,
)
from collective.transport.waiting import Tasks, patience

log = logging.getLogger("collective.cluster.orchestrator")

REPORT_SECONDS = 1.0
LINGER_SECONDS = 2.0


class Orchestrator:
    """Owns `listeners`, of which there may be none. `embedded`: it lives in a node's process."""

    def __init__(
        self, config: Config, listeners: Sequence[socket.socket], *, embedded: bool
    ) -> None:
        self._config = config
        self._embedded = embedded
        self._tasks = Tasks()
        self._numbers = itertools.count()
        self._sessions: set[Session] = set()
        self._jobs: dict[str, Job] = {}
        self._reports: dict[tuple[int, int], asyncio.Future[bytes]] = {}
        self._changed = asyncio.Event()
        self._acceptor = sockets.Acceptor(listeners, self._admit, self._tasks)

    def attach(self) -> Channel:
        """A channel for the node in whose process this orchestrator lives."""
        near, far = LocalChannel.pair()
        self._open(far, hosts=True)
        return near

    async def linger(self) -> None:
        """Admit nobody more, and give the members of jobs that used the store time to finish."""
        self._acceptor.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while any(job.store_used and job.state.members for job in self._jobs.values()):
                    self._changed.clear()
                    await self._changed.wait()

    def stop(self) -> None:
        """Close every socket. The tasks end by themselves; `close` waits for that."""
        self._acceptor.close()
        self._tasks.cancel()
        while self._jobs:
            self._jobs.popitem()[1].close()
        while self._sessions:
            self._sessions.pop().channel.close()

    async def close(self) -> None:
        self.stop()
        await self._tasks.close()

    async def _admit(self, sock: socket.socket) -> None:
        try:
            await handshake.challenge(sock, handshake.Purpose.ORCHESTRATOR, self._config.token)
        except (handshake.VersionError, handshake.ProofError) as error:
            log.warning("refused a connection: %s", error)
            raise
        sockets.keep_alive(sock, self._config.peer_timeout)
        session = self._open(SocketChannel(sock, throttled=True))
        try:
            await session.introduced.wait()
        except asyncio.CancelledError:
            if not session.introduced.is_set():
                self._end(session, "it said nothing")
                raise

    def _open(self, channel: Channel, hosts: bool = False) -> Session:
        session = Session(next(self._numbers), channel, hosts)
        self._sessions.add(session)
        channel.start(
            lambda message, attachment: self._handle(session, message, attachment),
            lambda reason: self._end(session, reason),
        )
        return session

    def _end(self, session: Session, reason: str) -> None:
        session.channel.close()
        session.introduced.set()
        if session in self._sessions:
            self._sessions.remove(session)
            if session.job is not None and session.id in session.job.sessions:
                log.info("job %r: lost a node: %s", session.job.name, reason)
                session.job.leave(session)

    def _handle(self, session: Session, message: Message, attachment: bytes) -> None:
        match message:
            case ["arrive", fields] if not session.introduced.is_set():
                profile = messages.read_profile(fields)
                session.introduced.set()
                session.channel.send(["welcome", self._embedded])
                if profile.job not in self._jobs:
                    self._jobs[profile.job] = Job(profile.job, self._job_changed)
                session.job = self._jobs[profile.job]
                session.job.arrive(session, profile)
            case ["call", int(call), "status"] if not session.introduced.is_set():
                session.introduced.set()
                self._tasks.spawn(self._send_status(session, call))
            case ["ping"]:
                session.channel.send(["pong"])
            case ["cancel", int()] if session.job is None:
                pass
            case ["call", int(call), "leave"] if session.job is not None:
                session.job.leave(session)
                session.channel.send(["reply", call, None])
            case ["report", int(number)]:
                report = self._reports.get((session.id, number))
                if report is not None and not report.done():
                    report.set_result(attachment)
            case _ if session.job is not None:
                session.job.handle(session, message, attachment)
            case _:
                raise messages.malformed(message)

    def _job_changed(self, job: Job) -> None:
        if not job.sessions and self._jobs.get(job.name) is job:
            del self._jobs[job.name]
            job.close()
        self._changed.set()

    async def _send_status(self, session: Session, call: int) -> None:
        jobs = {name: job.describe() for name, job in self._jobs.items()}
        async with asyncio.TaskGroup() as group:
            for name, job in self._jobs.items():
                for member in jobs[name]["members"] if job.state.members else ():
                    group.create_task(self._fetch_report(job.sessions[member["id"]], member))
        session.channel.send(["reply", call, None], pack({"jobs": jobs}))

    async def _fetch_report(self, session: Session, member: dict[str, object]) -> None:
        """A report stays packed, so that a bad one can spoil nothing but itself."""
        key = session.id, next(self._numbers)
        self._reports[key] = asyncio.get_running_loop().create_future()
        session.channel.send(["report", key[1]])
        try:
            with contextlib.suppress(TimeoutError):
                async with patience(REPORT_SECONDS):
                    report = await self._reports[key]
                    share = MAX_ATTACHMENT // 2 // max(len(self._sessions), 1)
                    member["report"] = report if len(report) <= share else None
        finally:
            del self._reports[key]
