"""One topic at the orchestrator: its versions, who holds them, and who fetches from whom.

It is a state machine with no I/O and no clock. Participants are known by their ids.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from collective.cluster.orchestrator.channel_messages import Find, Holding, Stamp, Version
from collective.errors import UsageError

_LAST_NUMBER = (1 << 63) - 1


class _Fetch(NamedTuple):
    source: int
    since: int


@dataclass
class _Version:
    count: int
    digest: int
    turn: int | None
    meshes: dict[int, int] = field(default_factory=dict)
    stamps: dict[int, Stamp] = field(default_factory=dict)

    def fits(self, holding: Holding) -> bool:
        is_alike = (self.count, self.digest) == (holding.count, holding.digest)
        # After a restart, a rank that has missed a turn may be given that turn's number.
        is_alike &= None in (self.turn, holding.turn) or self.turn == holding.turn
        return is_alike and self.stamps.get(holding.index, holding.stamp) == holding.stamp


class Tracker:
    """`host_of` gives a participant's host. `highest` is the last number that has appeared."""

    def __init__(self, host_of: Callable[[int], str]) -> None:
        self.highest: int | None = None
        self._host_of = host_of
        # A version is in this table for as long as some part of it has a holder.
        self._versions: dict[int, _Version] = {}
        self._holdings: dict[int, list[Holding]] = {}
        self._holders: dict[Stamp, dict[int, Holding]] = {}
        self._fetches: dict[Stamp, dict[int, _Fetch]] = {}
        # These are the mesh ids of the ranks that made the latest sharded version.
        self._meshes: set[int] = set()
        self._offers: dict[int, Version] = {}
        self._subscribers: dict[tuple[int, int], tuple[str, int]] = {}

    @property
    def subscribers(self) -> dict[str, int]:
        return dict(sorted(self._subscribers.values()))

    def newest(self) -> Version | None:
        for number in sorted(self._versions, reverse=True):
            if len((version := self._versions[number]).stamps) == version.count:
                stamps = tuple(version.stamps[index] for index in range(version.count))
                return Version(number, version.digest, stamps)
        return None

    def offer(self, who: int, version: Version) -> None:
        """The participant is told of this version, and may go on to fetch it."""
        self._offers[who] = version

    def wanted(self) -> tuple[int, ...]:
        """Return the versions that some participant lacks, and fetches or was last offered.

        Their publishers keep them, so a subscriber gets a version however fast others follow.
        """
        numbers = {
            version.number
            for who, version in self._offers.items()
            if any(who not in self._holders.get(stamp, ()) for stamp in version.stamps)
        }
        for stamp in self._fetches.keys() & self._holders.keys():
            numbers.add(next(iter(self._holders[stamp].values())).number)
        return tuple(sorted(numbers))

    def publish(self, who: int, holding: Holding) -> int:
        """Return the number of the part's version, or raise UsageError.

        The part supersedes its publisher's parts of this and later versions that have not appeared.
        They are left from before a failure, and must not meet the other ranks' new ones. For the
        same reason a new mesh's part supersedes all such parts of the last mesh.
        """
        if known := self._holders.get(holding.stamp):
            return next(iter(known.values())).number
        if holding.mesh and holding.mesh not in self._meshes:
            self._drop_pending_of_last_mesh()
        number = holding.number if holding.turn is None else self._number(holding)
        if number > _LAST_NUMBER or (self.highest is not None and number <= self.highest):
            raise UsageError(f"version {number} does not rise above version {self.highest}")
        holding, held = structs.replace(holding, number=number), self._holdings.get(who, [])
        if any(stale := [h.number >= number and h.index == holding.index for h in held]):
            self.hold(who, [h for h, is_stale in zip(held, stale, strict=True) if not is_stale])
        if not self._fits(holding):
            raise UsageError(
                f"another process's version {number} has other keys, shapes or dtypes, comes from "
                "another mesh, or has this rank's shards already"
            )
        self._add(who, holding)
        return number

    def hold(self, who: int, holdings: Sequence[Holding]) -> None:
        """Replace what a participant holds.

        After a restart two publishers may have used one number. The parts of the later claim to it
        are all ignored, so that no version is ever made of both.
        """
        self._release(who)
        spoilt = {holding.number for holding in holdings if not self._fits(holding)}
        for holding in holdings:
            if holding.number not in spoilt and self._fits(holding):
                self._add(who, holding)

    def find(self, who: int, find: Find) -> tuple[int, bool] | None:
        """Choose a part's source, and return it with whether it has all of the part.

        One on the same host is best, so that a part crosses to a host once. Next comes one that can
        send only the changes, and then one whose host sends to the fewest. Subscribers that ask
        together therefore form a chain, which takes hardly longer than one of them alone.
        """
        stamp, base = find.stamp, find.base
        before = self._fetches.get(stamp, {}).get(who)
        self.stop(who, stamp)
        holders = self._holders.get(stamp, {})
        fetches = self._fetches.get(stamp, {})
        since = {relay: fetches[relay].since for relay in self._supplied(stamp)}
        since |= {holder: holding.since for holder, holding in holders.items()}
        since.pop(who, None)
        host, loads = self._host_of(who), self._loads()
        avoided = {source: place for place, source in enumerate(find.avoid, 1)}

        def cost(source: int) -> tuple[int, bool, bool, int, bool, bool]:
            is_far = self._host_of(source) != host
            has_changes = base and base.lineage == stamp.lineage and since[source] <= base.serial
            load = loads[self._host_of(source)] if is_far else 0
            is_new = before is None or before.source != source
            return avoided.get(source, 0), is_far, not has_changes, load, source in fetches, is_new

        if (source := min(since, key=cost, default=None)) is None:
            return None
        self._fetches.setdefault(stamp, {})[who] = _Fetch(source, find.since)
        return source, source in holders

    def stop(self, who: int, stamp: Stamp) -> None:
        if (fetches := self._fetches.get(stamp, {})).pop(who, None) and not fetches:
            del self._fetches[stamp]

    def got(self, who: int, seat: int, name: str, number: int) -> None:
        _, before = self._subscribers.get((who, seat), (name, number))
        self._subscribers[who, seat] = name, max(before, number)

    def leave(self, who: int) -> None:
        self._release(who)
        self._offers.pop(who, None)
        for stamp in list(self._fetches):
            self.stop(who, stamp)
        self._subscribers = {key: got for key, got in self._subscribers.items() if key[0] != who}

    def _number(self, holding: Holding) -> int:
        last = self.highest or 0
        pending = sorted((number for number in self._versions if number > last), reverse=True)
        for number in pending:
            version = self._versions[number]
            if (version.turn, version.count) == (holding.turn, holding.count):
                return number if holding.index not in version.stamps else pending[0] + 1
        # A rank that is far ahead has let go of this turn's part, but its later turns show the way.
        for number in reversed(pending):
            version = self._versions[number]
            lead = (version.turn or 0) - (holding.turn or 0)
            is_free = number - lead > last and number - lead not in self._versions
            if version.count == holding.count and lead > 0 and is_free:
                return number - lead
        return max(pending, default=last) + 1

    def _fits(self, holding: Holding) -> bool:
        other = next(iter(self._holders.get(holding.stamp, {}).values()), holding)
        if (other.number, other.index) != (holding.number, holding.index):
            return False
        if (version := self._versions.get(holding.number)) is None:
            return True
        meshes = {holding.mesh, *version.meshes.values()} - {0}
        is_mixed = not (meshes <= self._meshes or meshes.isdisjoint(self._meshes))
        return version.fits(holding) and not is_mixed

    def _drop_pending_of_last_mesh(self) -> None:
        last = self.highest or 0
        for who, held in list(self._holdings.items()):
            kept = [each for each in held if each.number <= last or each.mesh not in self._meshes]
            if len(kept) < len(held):
                self.hold(who, kept)

    def _add(self, who: int, holding: Holding) -> None:
        if who in (holders := self._holders.setdefault(holding.stamp, {})):
            return
        holders[who] = holding
        self._holdings.setdefault(who, []).append(holding)
        version = _Version(holding.count, holding.digest, holding.turn)
        version = self._versions.setdefault(holding.number, version)
        version.stamps[holding.index] = holding.stamp
        version.meshes[holding.index] = holding.mesh or version.meshes.get(holding.index, 0)
        version.turn = version.turn if holding.turn is None else holding.turn
        self.stop(who, holding.stamp)
        is_newest = self.highest is None or holding.number > self.highest
        if is_newest and len(version.stamps) == version.count:
            self.highest = holding.number
            # After a restart, subscribers may complete it before all its publishers are known.
            self._meshes = set() if 0 in version.meshes.values() else set(version.meshes.values())

    def _release(self, who: int) -> None:
        for holding in self._holdings.pop(who, ()):
            holders, version = self._holders[holding.stamp], self._versions.get(holding.number)
            del holders[who]
            if not holders:
                del self._holders[holding.stamp]
            if not holders and version is not None:
                version.stamps.pop(holding.index, None)
                version.meshes.pop(holding.index, None)
                if not version.stamps:
                    del self._versions[holding.number]

    def _supplied(self, stamp: Stamp) -> list[int]:
        """Return the fetchers whose sources lead to a holder.

        The asker has no source just now, so those behind it are left out, and no ring can form.
        """
        behind: dict[int, list[int]] = {}
        for fetcher, fetch in self._fetches.get(stamp, {}).items():
            behind.setdefault(fetch.source, []).append(fetcher)
        reached = list(holders := self._holders.get(stamp, ()))
        for each in reached:
            reached += behind.pop(each, ())
        return reached[len(holders) :]

    def _loads(self) -> Counter[str]:
        """Count the transfers that leave each host."""
        host_of = self._host_of
        pairs = (
            (host_of(fetch.source), host_of(fetcher))
            for fetches in self._fetches.values()
            for fetcher, fetch in fetches.items()
        )
        return Counter(source for source, target in pairs if source != target)
