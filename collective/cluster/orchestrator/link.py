"""A node's end of its session with the orchestrator: it redials, and notices silence."""

import asyncio
import contextlib
import itertools
import logging
import math
import secrets
import time
from collections.abc import Iterator
from typing import Protocol

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.locate import RefusedError, SilentError, Site, UnreachableError
from collective.cluster.orchestrator.stream import Stream
from collective.errors import CollectiveError
from collective.transport.channel import Channel, Ending, SocketChannel
from collective.transport.codec import ProtocolError
from collective.transport.waiting import Tasks

log = logging.getLogger("collective.orchestrator")

_PING_SECONDS = 0.5
# The pause between redials grows to this, well within the time that a restored job waits.
_LONGEST_PAUSE = 0.5
# With this many bytes unacknowledged, further requests wait here, where they can be withdrawn.
_WINDOW = 8 << 20


class Owner(Protocol):
    """What a link reports to."""

    def receive(self, message: messages.ToNode, attachment: bytes) -> None: ...

    def accepts(self, welcome: messages.Welcome) -> bool:
        """Return whether to begin a session with this orchestrator."""

    def renewed(self, *, restarted: bool, certain: bool) -> None:
        """The session was forgotten, and the stream is a new one. `Rejoin` explains `certain`."""

    def silence_limits(self) -> tuple[float, float]:
        """Return the seconds that a silence may last, and one in which no dial gets through."""

    def silent(self, reason: str) -> None:
        """A silence has reached its limit. The link goes on trying."""

    def lost(self, reason: str) -> None:
        """The orchestrator is gone for good."""


class Link:
    """It owns `channel` and its successors. It redials at `site`, in `tasks`, if it has both.

    Its `stream` is replaced when the orchestrator has forgotten the session.
    """

    def __init__(
        self,
        owner: Owner,
        channel: Channel,
        peer_timeout: float,
        site: Site | None = None,
        tasks: Tasks | None = None,
    ) -> None:
        self.stream = Stream(_WINDOW)
        self._owner, self._peer_timeout, self._site, self._tasks = owner, peer_timeout, site, tasks
        self._loop = asyncio.get_running_loop()
        # An id is random, so that it stays unique across a restart. JSON keeps 53 bits exact.
        self._id = secrets.randbits(53)
        self._attempts = itertools.count()
        self._welcome: messages.Welcome | None = None
        self._closed = False
        # A new channel waits for its `Welcome`. The one that it supersedes is ignored but stays
        # open until then, since its end would tell the orchestrator that this node may have died.
        self._greeting: Channel | None = None
        self._superseded: Channel | None = None
        self._redialling: asyncio.Task[None] | None = None
        self._looking_up: asyncio.Task[None] | None = None
        self._pause = 0.0
        self._obstacle = ""
        self._is_accepted = False
        self._closed_at = -math.inf
        self._waiting = 0
        self._watchdog: asyncio.TimerHandle | None = None
        self._heard: tuple[Channel | None, int] = None, 0
        # These are seconds of silence: in all, since the last dial, and with no dial accepted.
        self._silence = self._stale = self._unreached = 0.0
        # Others may resume later than this process from a pause that they shared.
        self._allowance = 0.0
        self._open(channel)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """The orchestrator's silence counts only while somebody waits in here."""
        if self._watchdog is None:
            self._silence = self._stale = self._unreached = self._allowance = 0.0
        self._waiting += 1
        self._keep_watch()
        try:
            yield
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._closed = True
        self.stream.close()
        self._drop_spares()
        for pending in self._watchdog, self._redialling, self._looking_up:
            if pending is not None:
                pending.cancel()

    # Connections come and go.

    def _open(self, channel: Channel) -> None:
        if self._greeting is not None:
            self._greeting.close()
        self._superseded = self.stream.detach() or self._superseded
        self._greeting, self._stale = channel, 0.0
        channel.start(
            messages.ToNode,
            lambda message, attachment: self._receive(channel, message, attachment),
            lambda reason: self._ended(channel, reason),
        )
        session = self._welcome.session if self._welcome else None
        channel.send(messages.Open(self._id, next(self._attempts), session, self.stream.received))

    def _drop_spares(self) -> None:
        for channel in self._greeting, self._superseded:
            if channel is not None:
                channel.close()
        self._greeting = self._superseded = None

    def _receive(self, channel: Channel, message: messages.ToNode, attachment: bytes) -> None:
        if channel is self._greeting:
            if not isinstance(message, messages.Welcome):
                raise ProtocolError(f"an unexpected {type(message).__name__}")
            self._welcomed(channel, message)
        elif channel is self.stream.channel and self.stream.receive(message):
            self._owner.receive(message, attachment)

    def _welcomed(self, channel: Channel, welcome: messages.Welcome) -> None:
        before = self._welcome
        restarted = before is not None and before.incarnation != welcome.incarnation
        if before and restarted and before.embedded:
            return self._owner.lost("another one has taken its place")
        if welcome.dismissal is not None:
            return self._owner.receive(welcome.dismissal, b"")
        is_new = before is None or before.session != welcome.session
        if is_new and not self._owner.accepts(welcome):
            channel.close()
            return self._ended(channel, "a node of another job has taken its place")
        if before and is_new:
            self.stream = Stream(_WINDOW)
            certain = time.monotonic() - self._closed_at < self._peer_timeout
            self._owner.renewed(restarted=restarted, certain=certain)
        self.stream.attach(channel, welcome.received)
        self._welcome, self._greeting = welcome, None
        self._pause, self._obstacle, self._closed_at = 0.0, "", -math.inf
        self._drop_spares()
        return self._stop_redialling()

    def _ended(self, channel: Channel, reason: str) -> None:
        if self._closed or channel not in (self._greeting, self.stream.channel):
            return
        if self._site is None or self._welcome is None or channel.ending is Ending.MALFORMED:
            self._owner.lost(reason)
            return
        if channel is self.stream.channel:
            log.info("redialling the orchestrator at %s: %s", self._site.address, reason)
            self.stream.detach()
            if channel.ending is Ending.CLOSED:
                self._closed_at = time.monotonic()
        self._obstacle = reason
        self._drop_spares()
        # A dial beside the old connection may be waiting on a greeting that will never come.
        self._stop_redialling()
        self._start_redialling()

    def _start_redialling(self) -> None:
        if self._redialling is None and self._site and self._tasks and self._welcome:
            self._redialling = self._tasks.spawn(self._redial(self._welcome.embedded))

    def _stop_redialling(self) -> None:
        if self._redialling is not None:
            self._redialling.cancel()
            self._redialling = None

    async def _redial(self, embedded: bool) -> None:
        greeting = self._stale_seconds
        while self._site is not None:
            self._is_accepted = False
            if pause := self._pause:
                await asyncio.sleep(pause)
            self._pause = min(max(2 * pause, 0.005), _LONGEST_PAUSE, self._stale_seconds)
            try:
                sock = await self._site.dial(greeting, self._accepted)
            except SilentError:
                # Each try stays in the backlog of a host that is stalled, so they must be few.
                greeting, self._pause, self._obstacle = 2 * greeting, 0.0, ""
            except (UnreachableError, CollectiveError) as error:
                self._obstacle = str(error).rstrip(".")
                if embedded and isinstance(error, RefusedError | CollectiveError):
                    return self._owner.lost(self._obstacle)
                if not embedded and self._tasks and not self._looking_up:
                    self._looking_up = self._tasks.spawn(self._look_up(self._site))
            else:
                self._redialling = None
                return self._open(SocketChannel(sock))
        return None

    def _accepted(self) -> None:
        self._is_accepted = True

    async def _look_up(self, site: Site) -> None:
        """A restarted orchestrator may have another IP address. No dial waits for the resolver."""
        with contextlib.suppress(UnreachableError, CollectiveError):
            self._site = await Site.find(site.config)
        await asyncio.sleep(_LONGEST_PAUSE)
        self._looking_up = None

    # Silence is counted in steps, so that a stall of this process is not taken for one.

    @property
    def _stale_seconds(self) -> float:
        """A connection that is silent for this long may be waiting out TCP's back-off."""
        return min(self._peer_timeout / 10, 3.0)

    def _keep_watch(self) -> None:
        if self._watchdog is None and self._waiting and not self._closed:
            step = min(_PING_SECONDS / 2, self._peer_timeout / 20)
            self._watchdog = self._loop.call_later(step, self._watch, step, time.monotonic())

    def _watch(self, step: float, began: float) -> None:
        self._watchdog = None
        if time.monotonic() - began > self._peer_timeout:
            self._allowance = self._peer_timeout
        channel = self.stream.channel
        heard, self._heard = self._heard, (channel, channel.activity if channel else 0)
        if channel is not None and heard != self._heard:
            self._silence = self._stale = self._unreached = self._allowance = 0.0
            self._stop_redialling()
        elif self._waiting:
            self._count_silence(step)
        self._keep_watch()

    def _count_silence(self, step: float) -> None:
        if self._silence == 0:
            self.stream.ping()
        elif self._stale >= self._stale_seconds:
            self._start_redialling()
        self._silence += step
        self._stale += step
        is_unreached = self._redialling is not None and not self._is_accepted
        self._unreached = self._unreached + step if is_unreached else 0.0
        limit, unreached_limit = (self._allowance + each for each in self._owner.silence_limits())
        if self._silence >= limit or self._unreached >= unreached_limit:
            reason = f"it was silent for {self._silence:.3g} s"
            reason += f" ({self._obstacle})" if self._obstacle else ""
            self._silence = self._unreached = self._allowance = 0.0
            (self._owner.silent if self._site else self._owner.lost)(reason)
