"""What must hold of every job with guests. Each check yields a sentence for each violation."""

import itertools
import math
from collections import defaultdict

from collective import ClosedError, CollectiveTimeoutError, PeerLostError, UsageError
from tests.simulation.guests.history import CANCELLED, May

# A call allows the orchestrator half a second for each of up to three answers.
_DEADLINE_SLACK = 2.0
_TOGETHER = "all_reduce", "reform"


def whole(job):
    """An update is exactly a value that was published under its number, and is above `after`.

    Two values have one number only if the orchestrator could not know that it was used.
    """
    history, publications, firsts = job.history, defaultdict(list), {}
    for call in history.of("publish"):
        publications[call.about.mark].append(call)
    for got in history.updates:
        what, calls = f"pid {got.pid} got version {got.version}", publications[got.mark]
        if got.mark is None:
            yield f"{what} with a value that nobody published"
        if got.version <= got.after:
            yield f"{what} after version {got.after}"
        for call in calls:
            number = call.value if call.succeeded else call.about.version
            is_wrong = number not in (None, got.version) or isinstance(call.error, UsageError)
            if is_wrong and not _was_overtaken(history, call):
                yield f"{what} from {call}, which gave {call.error or number}"
        if (first := firsts.setdefault(got.version, got)).mark != got.mark:
            both = calls + publications[first.mark]
            span = min(call.made for call in both), got.when
            if not any(history.may(May.REUSE_NUMBERS, call.pid, *span) for call in both):
                yield f"{what} with mark {got.mark}, and pid {first.pid} with mark {first.mark}"


def _was_overtaken(history, call):
    """A publication whose answer is lost is made again, perhaps after another publisher's."""
    others = (each for each in history.of("publish") if each.about.mark != call.about.mark)
    ends = (each.ended for each in others if each.succeeded)
    is_forgotten = history.may(May.REUSE_NUMBERS, call.pid, call.made, call.ended or math.inf)
    return is_forgotten and any(call.made < end < (call.ended or math.inf) for end in ends)


def untouched(job):
    """A value from `updates()` lasts until the one after the next is asked for.

    A `get` that fails leaves its `out` as it was.
    """
    yield from job.history.touched


def independence(job):
    """No publication, collective or reform takes long or fails because of a guest."""
    history, network = job.history, job.network
    # A segment that is lost is sent again after 0.2 s, and may be lost again.
    brief = 2.0 if network.loss else 0.1 + 150 * network.latency
    together = defaultdict(list)
    for call in history.of("publish", *_TOGETHER):
        together[(call.verb, call.about) if call.verb in _TOGETHER else id(call)].append(call)
    for calls in together.values():
        first, last = calls[0].made, calls[-1].made
        for call in (each for each in calls if each.ended is not None):
            is_together = call.verb in _TOGETHER
            if is_together and history.may(May.BREAK_GROUP, call.pid, first, call.ended):
                continue
            if is_together and call.error:
                yield f"{call} failed: {call.error}"
            seconds = history.running_time(call.pid, last, call.ended)
            may_wait = any(history.may(May.WAIT, each.pid, first, call.ended) for each in calls)
            if seconds > brief and not may_wait:
                yield f"{call} took {seconds:.3f} s"


def calm(job):
    """A call on a topic or a queue fails only for a reason that its program or an incident gave."""
    history = job.history
    for call in history.calls:
        if call.error not in (None, CANCELLED) and not _is_expected(history, call):
            yield f"{call} failed for no reason: {call.error}"


def _is_expected(history, call):
    if call.verb in (*_TOGETHER, "connect"):
        return call.verb != "connect" or history.may(May.BREAK_GROUP, call.pid, 0, call.ended)
    match call.error:
        case ClosedError():
            return history.closing.get(call.pid, math.inf) <= call.ended
        case CollectiveTimeoutError() if call.timeout is not None:
            # These two may wait for a call that was made before.
            return call.verb in ("withdrawal", "next") or call.ended - call.made >= call.timeout
        case CollectiveTimeoutError() | PeerLostError():
            return history.may(May.LOSE_ORCHESTRATOR, call.pid, call.made, call.ended)
        case UsageError() if call.verb == "publish":
            mark, version, _ = call.about
            later = (each for each in history.of("publish") if each.about.mark > mark)
            return version is not None and any(each.made <= call.ended for each in later)
        case UsageError():
            return call.verb == "withdrawal" or call.about == "with out"
    return False


def newest(job):
    """After each incident, and at rest, every running subscriber comes to the newest version."""
    yield from job.history.lags


def holders(job):
    """At rest, `holders()` has just the running subscribers, each with the version it has got.

    A trainer is there under the rank that it had at its last `get`, so no rank's name is compared.
    """

    def nameless(found):
        return {("a rank" if name.startswith("rank ") else name, found[name]) for name in found}

    for found, expected in job.history.holders:
        if found is None or nameless(found) != nameless(expected):
            yield f"holders() gave {found}, and not {expected}"


def _puts(history):
    return {(call.pid, call.about): call for call in history.of("put")}


def no_loss(job):
    """An item is lost only if its putter ends first.

    So all were taken whose putter lived to the end, has flushed, or closed before its time was up.
    """
    history, taken, put = job.history, {}, defaultdict(list)
    for take in history.takes:
        taken.setdefault(take.item, take.when)
    for item, call in _puts(history).items():
        put[call.pid] += [item] * call.succeeded
    for item in (item for pid in sorted(history.drained) for item in put[pid]):
        if item not in taken:
            yield f"the item {item} was never taken"
    for call in history.of("flush", "last flush", "close"):
        if call.succeeded and (call.verb != "close" or _was_in_time(history, call)):
            for item in put[call.pid][: call.about]:
                if taken.get(item, math.inf) > call.ended:
                    yield f"{call} ended before the item {item} was taken"


def _was_in_time(history, close):
    is_alone = history.may(May.LOSE_ORCHESTRATOR, close.pid, close.made, close.ended)
    return close.ended - close.made < close.timeout and not is_alone


def no_repeat(job):
    """Only what was put is taken, and twice only if a getter died or could be counted as lost."""
    history, puts, takes = job.history, _puts(job.history), defaultdict(list)
    for take in history.takes:
        takes[take.item].append(take)
    for item, own in takes.items():
        if item not in puts or isinstance(puts[item].error, CollectiveTimeoutError):
            yield f"pid {own[0].pid} took the item {item}, which was not put"
            continue
        span = puts[item].made, own[-1].when
        sound = [take for take in own if not _may_be_lost(history, take.pid, item[0], span)]
        if len(sound) > 1:
            yield f"the item {item} was taken by the pids {[take.pid for take in own]}"


def _may_be_lost(history, getter, putter, span):
    """A getter that closes while its last words cannot be heard is as one that died."""
    if history.may(May.BE_LOST, getter, *span) or history.may(May.LOSE_GETTERS, putter, *span):
        return True
    closed = history.closing.get(getter, math.inf)
    return any(history.may(May.MISS_GOODBYE, pid, closed, span[1]) for pid in (getter, putter))


def order(job):
    """With one getter, each putter's items come in order, though some may come again."""
    if sum(member.was_getter for member in job.members) == 1:
        items = dict.fromkeys(take.item for take in job.history.takes if take.item)
        for before, after in itertools.pairwise(sorted(items, key=lambda item: item[0])):
            if after < before:
                yield f"the item {after} came after {before}"


def progress(job):
    """Every call ends, by its deadline, and every process that can run exits in the end."""
    history, stuck = job.history, {process.pid for process in job.stuck}
    for call in history.calls:
        if call.ended is None and call.pid in stuck:
            yield f"{call} never ended"
        elif call.ended is not None and call.timeout is not None:
            late = history.running_time(call.pid, call.made, call.ended) - call.timeout
            # A node that closes also waits for its orchestrator.
            if late > _DEADLINE_SLACK + (job.peer_timeout if call.verb == "close" else 0):
                yield f"{call} ended {late:.3f} s after its deadline"
    for pid in sorted(history.drained - history.flushed()):
        yield f"pid {pid} never saw its items taken"
    if not job.is_over:
        yield f"{job.stuck} never exited"


def sockets(job):
    """A process that exits has closed all of its sockets."""
    if count := job.history.counts["socket left open"]:
        yield f"{count} sockets were left open"


INVARIANTS = {
    "whole": whole,
    "untouched": untouched,
    "independence": independence,
    "calm": calm,
    "newest": newest,
    "holders": holders,
    "no loss": no_loss,
    "no repeat": no_repeat,
    "order": order,
    "progress": progress,
    "sockets": sockets,
}
