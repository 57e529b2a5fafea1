"""The subscriber's side of a transfer. If a source dies or stalls, it goes on from another."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from collective.buffers import Bytes
from collective.channels.history import Changes, History
from collective.channels.manifest import read_manifest
from collective.channels.memory import Memory
from collective.channels.messages import Beat, Chunk, Done, Heading, Missing, Pull
from collective.channels.part import Part, checksum
from collective.channels.station import Station
from collective.cluster.orchestrator.channel_messages import Find, Source, Stamp, Stopped
from collective.transport.codec import ProtocolError
from collective.transport.pipe import Pipe
from collective.transport.sockets import explain

log = logging.getLogger("collective.channels")

# A source that is silent for this long, or for a quarter of `peer_timeout`, has stalled.
_STALL_SECONDS = 2.0
_BEATS = 4
# A source that has failed is tried again after this long.
_RETRY_SECONDS = 0.05
_MAX_AVOIDED = 64


class GoneError(Exception):
    """Nobody who can be reached has the part. The text is a clause that says why."""


class _MovedError(Exception):
    """The transfer is better off with this other source, or with none."""

    def __init__(self, source: Source | None) -> None:
        self.source = source


class Fetch:
    """Fills `part`. `base` is this process's part of the same lineage, if it has one.

    `count` is called with the bytes that come, and `obstacle` says why the last source failed.
    """

    def __init__(
        self,
        station: Station,
        topic: str,
        memory: Memory,
        stamp: Stamp,
        base: Part | None,
        among: int,
        count: Callable[[int], None],
    ) -> None:
        self._station, self._topic, self._memory = station, topic, memory
        self._base, self._among, self._count = base, among, count
        self._changes: list[Changes | None] = []
        history = base.history.then(stamp.serial, self._changes) if base else History(stamp.serial)
        self.part = Part(stamp, history)
        self.obstacle = ""
        self._may_share = memory.shares
        self._avoided: dict[int, None] = {}
        self._stall = min(_STALL_SECONDS, station.config.peer_timeout / 4)
        self._asked = self._progressed = station.now()

    async def run(self) -> None:
        """Raise GoneError if the part has no holder, or none sends any for `peer_timeout`."""
        part = self.part
        try:
            await self._try_sources()
        except BaseException:
            part.is_abandoned = True
            self._station.tell(Stopped(self._topic, part.stamp))
            raise
        else:
            part.history = part.history.trimmed(part.data.size)
        finally:
            self._base = None
            part.changed()

    async def _try_sources(self) -> None:
        station, source = self._station, await self._find()
        while source is not None:
            who = source.contact
            try:
                return await self._pull(source)
            except _MovedError as moved:
                source = moved.source
                continue
            except (OSError, ProtocolError) as error:
                if self.part.is_whole:
                    return None
                self.obstacle = f"{who.label} did not send it: {explain(error)}"
                log.info("topic %r: %s", self._topic, self.obstacle)
            if station.now() - self._progressed > station.config.peer_timeout:
                raise GoneError(self.obstacle)
            if who.id in self._avoided:
                del self._avoided[who.id]
                # Every source has failed, so it may be the path that is slow.
                self._stall = min(2 * self._stall, station.config.peer_timeout / 2)
                await asyncio.sleep(_RETRY_SECONDS)
            self._avoided[who.id] = None
            source = await self._find()
        raise GoneError(self.obstacle or "no process holds it any more")

    async def _find(self) -> Source | None:
        part, base = self.part, self._base.stamp if self._base else None
        avoided = tuple(self._avoided)[-_MAX_AVOIDED:]
        find = Find(self._topic, part.stamp, base, part.history.since, avoided)
        source: Source | None = await self._station.ask(find, Source | None)
        self._asked = self._station.now()
        return source

    async def _pull(self, source: Source) -> None:
        peers, part = self._station.peers, self.part
        pipe = await peers.connect(source.contact, self._stall)
        with contextlib.ExitStack() as undo:
            undo.callback(pipe.close)
            while not part.is_whole:
                await self._request(pipe, source)
                await pipe.send(Done(), (), self._stall)
            undo.pop_all()
        peers.keep(source.contact, pipe)

    async def _request(self, pipe: Pipe, source: Source) -> None:
        part, base = self.part, self._base
        known = part if part.encoded else base
        may_share = self._may_share and self._station.peers.is_near(source.contact)
        digest = checksum(known.encoded) if known else None
        serial = base.stamp.serial if base else None
        pull = Pull(
            self._topic, part.stamp, part.arrived, serial, digest, may_share, self._stall / _BEATS
        )
        await pipe.send(pull, (), self._stall)
        heading, payload = await self._receive(pipe, source, Heading)
        if known and heading.checksum == digest:
            manifest, encoded = known.manifest, known.encoded
        elif part.encoded or checksum(encoded := payload.tobytes()) != heading.checksum:
            raise ProtocolError("its manifest did not match its checksum")
        else:
            manifest = read_manifest(encoded)
        about = manifest.nbytes, part.stamp
        if heading.location is not None:
            if not may_share:
                raise ProtocolError("a location that was not asked for")
            try:
                room = self._memory.borrow(heading.location, *about)
            except OSError as error:
                log.info("topic %r: memory cannot be shared: %s", self._topic, explain(error))
                self._may_share = False
                return
            part.describe(manifest, encoded, room)
            part.arrived, part.history = part.chunks, History(part.stamp.serial)
            return
        if not part.encoded:
            part.describe(
                manifest, encoded, room := self._memory.allocate(*about, among=self._among)
            )
            part.changed()
            if room.preparations:
                self._station.background(self._station.compute(room.preparations, None, threads=1))
        while part.arrived < part.chunks:
            self._take(*await self._receive(pipe, source, Chunk), source)
            await asyncio.sleep(0)

    def _take(self, chunk: Chunk, payload: Bytes, source: Source) -> None:
        try:
            self._changes.append(self.part.decode(chunk, payload, self._base))
        except ValueError as error:
            log.warning("topic %r: from %s, %s", self._topic, source.contact.label, error)
            # The fault may lie in this process's own base, so the rest comes whole.
            self._base = None
            raise ProtocolError(str(error)) from None
        self._progressed = self._station.now()
        self.part.changed()

    async def _receive(self, pipe: Pipe, source: Source, kind: type) -> tuple[Any, Bytes]:
        """A relay may be slow without stalling, so the tracker is asked again while it is one."""
        while True:
            if not source.is_whole and self._station.now() - self._asked > self._stall:
                better = await self._find()
                if better is None or better.contact.id != source.contact.id:
                    raise _MovedError(better)
            message, payload = await pipe.receive(kind | Beat | Missing, self._stall, self._place)
            self._count(payload.size)
            if isinstance(message, Missing):
                raise OSError("it no longer has the version")
            if not isinstance(message, Beat):
                return message, payload

    def _place(self, message: object, nbytes: int) -> Bytes | None:
        if not isinstance(message, Chunk):
            return None
        chunk = self.part.chunk(self.part.arrived)
        if nbytes > chunk.size or (message.width is None and nbytes < chunk.size):
            raise ProtocolError("a chunk of the wrong size")
        return chunk if message.width is None else None
