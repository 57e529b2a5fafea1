"""The orchestrator: it accepts connections and passes each node's messages to its job."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.capacity import Capacity
from collective.cluster.orchestrator.channel_messages import Attach
from collective.cluster.orchestrator.fates import Fates
from collective.cluster.orchestrator.job import Job, Session
from collective.cluster.orchestrator.reports import Reports
from collective.config import Config
from collective.transport import handshake, sockets
from collective.transport.channel import Channel, Ending, LocalChannel, SocketChannel
from collective.transport.codec import ProtocolError
from collective.transport.waiting import Tasks

log = logging.getLogger("collective.orchestrator")

LINGER_SECONDS = 2.0


@dataclass(eq=False)
class _Connection:
    """An authenticated connection. It is `introduced` once it has a session, or has ended."""

    channel: Channel
    hosts: bool
    session: Session | None = None
    introduced: asyncio.Event = field(default_factory=asyncio.Event)


class Orchestrator:
    """Owns `listeners`, of which there may be none. An `embedded` one is in a node's process."""

    def __init__(
        self, config: Config, listeners: Sequence[socket.socket], *, embedded: bool
    ) -> None:
        self._config = config
        self._embedded = embedded
        self._tasks = Tasks()
        self._incarnation = os.urandom(8).hex()
        self._connections: dict[Channel, _Connection] = {}
        # A session lasts while it has a connection, or a place in its job.
        self._sessions: dict[int, Session] = {}
        self._fates = Fates()
        self._jobs: dict[str, Job] = {}
        self._reports = Reports(self._tasks)
        self._changed = asyncio.Event()
        self._capacity = capacity = Capacity(config, self._jobs, embedded=embedded)
        self._acceptor = sockets.Acceptor(listeners, self._admit, self._tasks, capacity.exhausted)
        if listeners:
            capacity.reserve()

    def attach(self) -> Channel:
        """Return a channel for the node in whose process this orchestrator lives."""
        near, far = LocalChannel.pair()
        self._open(far, hosts=True)
        return near

    async def linger(self) -> None:
        """Admit nobody more, and give the members of jobs that rely on it time to finish."""
        self._acceptor.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while any(job.is_relied_on and job.state.running for job in self._jobs.values()):
                    self._changed.clear()
                    await self._changed.wait()

    def stop(self) -> None:
        """Close every socket. The tasks end by themselves; `aclose` waits for that."""
        self._acceptor.close()
        self._capacity.close()
        self._tasks.cancel()
        while self._jobs:
            self._jobs.popitem()[1].close()
        while self._sessions:
            self._sessions.popitem()[1].stream.close()
        while self._connections:
            self._connections.popitem()[0].close()

    async def aclose(self) -> None:
        self.stop()
        await self._tasks.close()

    async def _admit(self, sock: socket.socket) -> None:
        self._capacity.accepted()
        terms = handshake.Terms(self._config.token, self._config.encrypt)
        try:
            proven = await handshake.challenge(sock, handshake.Purpose.ORCHESTRATOR, terms)
        except (handshake.VersionError, handshake.EncryptionError, handshake.ProofError) as error:
            log.warning("refused a connection: %s", error)
            raise
        sockets.keep_alive(sock, self._config.peer_timeout)
        connection = self._open(SocketChannel(proven.socket, throttled=True))
        try:
            await connection.introduced.wait()
        except asyncio.CancelledError:
            if not connection.introduced.is_set():
                self._close(connection.channel)
                raise

    def _open(self, channel: Channel, hosts: bool = False) -> _Connection:
        connection = self._connections[channel] = _Connection(channel, hosts)
        channel.start(
            messages.ToOrchestrator,
            lambda message, attachment: self._receive(connection, message, attachment),
            lambda reason: self._end(connection, reason),
        )
        return connection

    def _close(self, channel: Channel | None) -> None:
        if channel is not None and (connection := self._connections.pop(channel, None)):
            channel.close()
            connection.introduced.set()
            if not connection.hosts:
                self._capacity.reserve()

    def _end(self, connection: _Connection, reason: str) -> None:
        self._close(connection.channel)
        if (session := connection.session) is None:
            return
        session.stream.detach()
        ending, job = connection.channel.ending, session.job
        if ending is Ending.MALFORMED:
            # The node would only send the same again.
            text = f"the orchestrator dropped this node, as {reason}."
            self._fates.record(session.id, messages.Dismiss(messages.Cause.LOST, text))
        if job is not None and session in job.participants:
            if ending is Ending.BROKEN:
                job.participants.detach(session)
            else:
                job.leave(session)
            return
        if job is None or session.id not in job.sessions:
            self._dropped(session)
            return
        log.info("job %r: a node's connection ended: %s", job.name, reason)
        if ending is Ending.MALFORMED or session.hosts:
            job.leave(session)
        else:
            job.detach(session, closed=ending is Ending.CLOSED)

    def _dropped(self, session: Session) -> None:
        if session.stream.channel is None and self._sessions.get(session.id) is session:
            del self._sessions[session.id]
            session.stream.close()

    def _receive(
        self, connection: _Connection, message: messages.ToOrchestrator, attached: bytes
    ) -> None:
        if (session := connection.session) is None:
            if not isinstance(message, messages.Open):
                raise ProtocolError(f"an unexpected {type(message).__name__}")
            return self._greet(connection, message)
        if session.job is not None:
            session.job.heard(session)
        if session.stream.receive(message):
            self._handle(session, message, attached)
        return None

    def _greet(self, connection: _Connection, opening: messages.Open) -> None:
        """Give the connection the session that it asks for, or else a new one."""
        channel, session = connection.channel, self._sessions.get(opening.node)
        if session is not None and (opening.attempt <= session.attempt or session.hosts):
            return self._close(channel)
        resumes = session is not None and session.token == opening.session
        if session is not None and session.job is not None and not resumes:
            raise ProtocolError("the id of another node")
        if session is not None:
            self._close(session.stream.detach())
        if session is None or not resumes:
            session = Session(opening.node, opening.attempt, connection.hosts)
        self._sessions[session.id] = connection.session = session
        connection.introduced.set()
        session.attempt, stream = opening.attempt, session.stream
        about = self._incarnation, self._embedded, session.token, stream.received
        channel.send(messages.Welcome(*about, None if resumes else self._fates.find(session.id)))
        stream.attach(channel, opening.received if resumes else 0)
        if session.job is not None and session.id in session.job.sessions:
            session.job.attach(session)
        elif session.job is not None:
            session.job.participants.heard(session)
        return None

    def _handle(self, session: Session, message: messages.ToOrchestrator, attached: bytes) -> None:
        match message:
            case messages.Report(number):
                self._reports.received(session.stream, number, attached)
            case messages.Call(number, messages.Status()):
                jobs = [job for job in self._jobs.values() if not job.is_deserted]
                jobs = [session.job] if session.job else jobs
                self._reports.query(session.stream, number, jobs, attached)
            case _ if session.job is not None:
                session.job.handle(session, message, attached)
            case messages.Call(number, Attach() as profile):
                self._attach(session, number, profile)
            case messages.Profile() if not session.hosts and (
                no := self._capacity.refusal(message)
            ):
                self._fates.record(session.id, no)
                session.stream.send(no)
                session.is_refused = True
            case messages.Profile():
                self._enrol(session, message.job).arrive(session, message)
            case messages.Rejoin(profile):
                self._enrol(session, profile.job).rejoin(session, message, attached)
            case _ if not session.is_refused and not isinstance(message, messages.Cancel):
                raise ProtocolError(f"an unexpected {type(message).__name__}")

    def _attach(self, session: Session, number: int, profile: Attach) -> None:
        def expel() -> None:
            self._close(session.stream.detach())

        refusal = None if session.hosts else self._capacity.lack_of_room()
        if refusal := refusal or self._enrol(session, profile.job).welcome(session, profile, expel):
            session.job, session.is_refused = None, True
        session.stream.send(
            messages.Refusal(number, refusal) if refusal else messages.Reply(number)
        )

    def _enrol(self, session: Session, name: str) -> Job:
        if name not in self._jobs:
            self._jobs[name] = Job(name, self._fates, self._dropped, self._job_changed)
        session.job = self._jobs[name]
        return session.job

    def _job_changed(self, job: Job) -> None:
        if not (job.sessions or job.participants.present) and self._jobs.get(job.name) is job:
            del self._jobs[job.name]
            job.close()
        self._changed.set()
