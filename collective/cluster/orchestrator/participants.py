"""A job's participants at the orchestrator: their sessions, their topics and their queues."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from collective.cluster.orchestrator import channel_messages as c
from collective.cluster.orchestrator.messages import Refusal, Reply
from collective.cluster.orchestrator.stream import Stream
from collective.cluster.orchestrator.tracker import Tracker
from collective.errors import UsageError
from collective.transport.codec import ProtocolError, encode

log = logging.getLogger("collective.orchestrator")

_LONGEST_TICK = 0.25
# A process that is killed with unread messages resets its connection, as a middlebox may too.
_REDIAL_SECONDS = 1.0


class Session(Protocol):
    """What is needed here of a job's `Session`."""

    hosts: bool
    stream: Stream


@dataclass(eq=False)
class Participant:
    """It may be silent for the seconds that are `left`.

    They are counted in ticks, so that a pause of the orchestrator is held against nobody.
    """

    session: Session
    profile: c.Attach
    dropped: Callable[[], None]
    left: float


@dataclass
class _Queue:
    getters: dict[int, None] = field(default_factory=dict)
    putters: dict[int, None] = field(default_factory=dict)


class Participants:
    """One that is dropped and still lives attaches again, and says anew all that it holds."""

    def __init__(self) -> None:
        self.present: dict[int, Participant] = {}
        self.topics = defaultdict[str, Tracker](lambda: Tracker(self._host_of))
        self.queues = defaultdict[str, _Queue](_Queue)
        self._by_session: dict[Session, Participant] = {}
        # For each topic, these sessions' calls wait for a version above some number.
        self._waiting = defaultdict[str, dict[tuple[Session, int], int]](dict)
        self._timer: asyncio.TimerHandle | None = None

    def __contains__(self, session: Session) -> bool:
        return session in self._by_session

    @property
    def has_guests(self) -> bool:
        return any(each.profile.guest for each in self.present.values())

    def attach(
        self, session: Session, profile: c.Attach, dropped: Callable[[], None]
    ) -> str | None:
        """Take a participant in, or else return why not. `dropped` is called when it goes.

        A guest that has no connection gives up its name to a newcomer.
        """
        rivals = [
            each
            for id, each in self.present.items()
            if id == profile.contact.id or (profile.guest and each.profile.guest == profile.guest)
        ]
        for rival in rivals:
            if rival.session.stream.channel and rival.profile.contact.id != profile.contact.id:
                return (
                    f"the name {profile.guest!r} is taken in job {profile.job!r}, by pid "
                    f"{rival.profile.pid} on {rival.profile.hostname}. Give each guest its own "
                    "name, or none."
                )
        participant = self._by_session[session] = Participant(
            session, profile, dropped, profile.peer_timeout
        )
        for rival in rivals:
            self._forget(rival)
        self.present[profile.contact.id] = participant
        for rival in rivals:
            rival.dropped()
        self._keep_time()
        return None

    def heard(self, session: Session) -> None:
        if participant := self._by_session.get(session):
            participant.left = participant.profile.peer_timeout

    def detach(self, session: Session) -> None:
        """Its connection has broken. If it lives it dials again at once, and goes on as it was."""
        participant = self._by_session[session]
        participant.left = min(participant.left, _REDIAL_SECONDS)

    def leave(self, session: Session) -> None:
        if participant := self._by_session.get(session):
            self._forget(participant)
            participant.dropped()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def cancel(self, session: Session, number: int) -> None:
        for waiting in self._waiting.values():
            waiting.pop((session, number), None)

    def hear(self, session: Session, news: c.ChannelNews) -> None:
        who = self._by_session[session].profile.contact.id
        match news:
            case c.Holds(topic, holdings):
                self.topics[topic].hold(who, holdings)
                self._wake(topic)
            case c.Got(topic, seat, name, version):
                self.topics[topic].got(who, seat, name, version)
            case c.Stopped(topic, stamp):
                self.topics[topic].stop(who, stamp)
            case c.Uses(name, gets=True):
                self.queues[name].getters[who] = None
                self._tell_putters(name, list(self.queues[name].putters))
            case c.Uses(name):
                self.queues[name].putters[who] = None
                self._tell_putters(name, [who])

    def serve(self, session: Session, number: int, request: c.ChannelRequest) -> None:
        who, answer = self._by_session[session].profile.contact.id, None
        match request:
            case c.Attach():
                raise ProtocolError("an unexpected Attach")
            case c.Publish(topic, holding):
                return self._publish(session, number, topic, holding)
            case c.Newest(topic, after, waits):
                newest = self.topics[topic].newest()
                if newest and newest.number > after:
                    return self._offer(session, number, topic, newest)
                if waits:
                    self._waiting[topic][session, number] = after
                    return None
                answer = encode(newest)
            case c.Summon(target, ticket):
                if summoned := self.present.get(target):
                    summoned.session.stream.send(c.CallBack(self._contact(who), ticket))
                session.stream.send(Reply(number, summoned is not None))
                return None
            case c.Find(topic):
                found = self.topics[topic].find(who, request)
                answer = encode(found and c.Source(self._contact(found[0]), found[1]))
            case c.Holders(topic):
                answer = encode(self.topics[topic].subscribers)
        session.stream.send(Reply(number), answer or b"")
        return None

    def _publish(self, session: Session, number: int, topic: str, holding: c.Holding) -> None:
        who, tracker = self._by_session[session].profile.contact.id, self.topics[topic]
        try:
            version = tracker.publish(who, holding)
        except UsageError as error:
            session.stream.send(Refusal(number, str(error)))
            return
        newest = tracker.newest()
        answer = c.Published(version, newest.number if newest else None, tracker.wanted())
        session.stream.send(Reply(number), encode(answer))
        self._wake(topic)

    def _wake(self, topic: str) -> None:
        waiting = self._waiting[topic]
        if waiting and (newest := self.topics[topic].newest()):
            for call in [call for call, after in waiting.items() if newest.number > after]:
                del waiting[call]
                self._offer(*call, topic, newest)

    def _offer(self, session: Session, number: int, topic: str, version: c.Version) -> None:
        self.topics[topic].offer(self._by_session[session].profile.contact.id, version)
        session.stream.send(Reply(number), encode(version))

    def _tell_putters(self, name: str, putters: list[int]) -> None:
        contacts = tuple(self._contact(id) for id in self.queues[name].getters)
        for putter in putters:
            self.present[putter].session.stream.send(c.Getters(name, contacts))

    def _contact(self, who: int) -> c.Contact:
        return self.present[who].profile.contact

    def _host_of(self, who: int) -> str:
        return self._contact(who).endpoint.host if who in self.present else ""

    def _forget(self, participant: Participant) -> None:
        session, who = participant.session, participant.profile.contact.id
        del self._by_session[session], self.present[who]
        for waiting in self._waiting.values():
            for call in [call for call in waiting if call[0] is session]:
                del waiting[call]
        for tracker in self.topics.values():
            tracker.leave(who)
        for name, queue in self.queues.items():
            queue.putters.pop(who, None)
            if who in queue.getters:
                del queue.getters[who]
                self._tell_putters(name, list(queue.putters))

    def _keep_time(self) -> None:
        if self._timer is None and self.present:
            shortest = min(each.profile.peer_timeout for each in self.present.values())
            step = min(_LONGEST_TICK, shortest / 5)
            self._timer = asyncio.get_running_loop().call_later(step, self._tick, step)

    def _tick(self, step: float) -> None:
        self._timer = None
        for participant in list(self.present.values()):
            participant.left -= step
            profile = participant.profile
            if participant.left < 0 and not participant.session.hosts:
                job, label = profile.job, profile.contact.label
                log.info("job %r: %s has gone silent", job, label)
                self.leave(participant.session)
        self._keep_time()
