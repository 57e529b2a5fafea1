"""The orchestrator: it accepts connections and passes each node's messages to its job."""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Sequence

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.job import Job, Session
from collective.cluster.orchestrator.reports import Reports
from collective.config import Config
from collective.transport import handshake, sockets
from collective.transport.channel import Channel, LocalChannel, SocketChannel
from collective.transport.codec import ProtocolError
from collective.transport.waiting import Tasks

log = logging.getLogger("collective.orchestrator")

LINGER_SECONDS = 2.0


class Orchestrator:
    """Owns `listeners`, of which there may be none. An `embedded` one is in a node's process."""

    def __init__(
        self, config: Config, listeners: Sequence[socket.socket], *, embedded: bool
    ) -> None:
        self._config = config
        self._embedded = embedded
        self._tasks = Tasks()
        # A session's id is its node's, so no id is ever used twice.
        self._ids = itertools.count()
        self._sessions: set[Session] = set()
        self._jobs: dict[str, Job] = {}
        self._reports = Reports(self._tasks)
        self._changed = asyncio.Event()
        self._acceptor = sockets.Acceptor(listeners, self._admit, self._tasks)

    def attach(self) -> Channel:
        """Return a channel for the node in whose process this orchestrator lives."""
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
        """Close every socket. The tasks end by themselves; `aclose` waits for that."""
        self._acceptor.close()
        self._tasks.cancel()
        while self._jobs:
            self._jobs.popitem()[1].close()
        while self._sessions:
            self._sessions.pop().channel.close()

    async def aclose(self) -> None:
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
        session = Session(next(self._ids), channel, hosts)
        self._sessions.add(session)
        channel.start(
            messages.ToOrchestrator,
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

    def _handle(self, session: Session, message: messages.ToOrchestrator, attached: bytes) -> None:
        match message:
            case messages.Ping():
                session.channel.send(message)
            case messages.Report(number):
                self._reports.received(session.channel, number, attached)
            case messages.Call(number, messages.Status()):
                session.introduced.set()
                jobs = [session.job] if session.job else self._jobs.values()
                self._reports.query(session.channel, number, jobs, attached)
            case _ if session.job is not None:
                session.job.handle(session, message, attached)
            case messages.Profile():
                self._arrive(session, message)
            case _ if not isinstance(message, messages.Cancel):
                raise ProtocolError(f"an unexpected {type(message).__name__}")

    def _arrive(self, session: Session, profile: messages.Profile) -> None:
        session.introduced.set()
        session.channel.send(messages.Welcome(self._embedded))
        session.job = self._jobs.setdefault(profile.job, Job(profile.job, self._job_changed))
        session.job.arrive(session, profile)

    def _job_changed(self, job: Job) -> None:
        if not job.sessions and self._jobs.get(job.name) is job:
            del self._jobs[job.name]
            job.close()
        self._changed.set()
