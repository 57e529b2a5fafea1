"""What must hold of every job. Each check yields a sentence for each violation that it finds."""

import itertools
import math
import traceback

from collective import ClosedError, CollectiveTimeoutError, PeerLostError, UsageError
from tests.simulation.history import ALIKE, says_keys_are_gone
from tests.simulation.program import FINISHED

# A time-out asks the other nodes first, and a failed call's node must let go of its arrays.
_DEADLINE_SLACK = 1.5


def violations(job, invariants=None):
    """Return the name of each invariant that the job has broken, with the first evidence."""
    if job.crashes:
        return {"no crash": "".join(traceback.format_exception(job.crashes[0]))}
    found = ((name, next(check(job), None)) for name, check in (invariants or INVARIANTS).items())
    return {name: evidence for name, evidence in found if evidence}


def _is_failure(part):
    return isinstance(part.outcome, PeerLostError | CollectiveTimeoutError)


def _has_verdict(part):
    """A call that was cut short by its own node's closing has neither a verdict nor a failure."""
    is_cut_short = _is_failure(part) or isinstance(part.outcome, ClosedError)
    return part.ended is not None and not is_cut_short


def _excuses(history, epoch, when):
    return [each for each in history.excuses if each.since <= when and epoch <= each.last_epoch]


def agreement(job):
    """Each rank gets the call's one right verdict, or an error that says that its group is broken.

    The verdict is the value that the collective defines, or `MismatchError` if the calls differ. No
    rank gets it unless all had made the call. So a call may succeed on some ranks and fail on
    others, but never gives two values, or a value here and a mismatch there.
    """
    history = job.history
    for part in filter(_has_verdict, history.parts()):
        if not _is_right(part.outcome, part.expected):
            yield f"{part} gave {part.outcome!r}, and not {part.expected!r}"
    for (_, members), parts in history.calls.items():
        decided = list(filter(_has_verdict, parts))
        if parts[0].expected is ALIKE:
            if len({repr(part.outcome) for part in decided}) > 1:
                yield f"{parts[0]} gave {[part.outcome for part in decided]} on the ranks"
            continue
        for part in decided:
            made = {other.rank for other in parts if other.made <= part.ended}
            if not isinstance(part.outcome, UsageError) and len(made) < len(members):
                yield f"{part} ended, though only ranks {sorted(made)} of {members} had made it"


def _is_right(outcome, expected):
    if expected is ALIKE:
        return not isinstance(outcome, Exception)
    return type(outcome) is expected if isinstance(expected, type) else outcome == expected


def progress(job):
    """Every call ends, by its deadline, and every process that can run exits in the end.

    Only a call that a rank was absent from gets as far as its deadline.
    """
    history = job.history
    for part in history.parts():
        if part.ended is None:
            if any(process.pid == part.who.pid for process in job.stuck):
                yield f"{part} never ended"
            continue
        pauses = history.pauses[part.who.pid]
        paused = sum(max(0, min(end, part.ended) - max(start, part.made)) for start, end in pauses)
        if part.ended - paused > part.deadline + _DEADLINE_SLACK:
            yield f"{part} ended {part.ended - part.deadline:.3f} s after its deadline"
        excuses = _excuses(history, part.epoch, part.ended)
        if isinstance(part.outcome, TimeoutError) and not any(e.times_out for e in excuses):
            yield f"{part} waited until its deadline: {part.outcome}"
    if not job.is_over:
        yield f"{job.stuck} never exited"
    if history.counts["socket left open"]:
        yield "a node closed, and left a socket open"


def calm(job):
    """A call fails only after an incident that may break its epoch.

    Delay, loss, a short outage, a short or shared pause, and trouble with the orchestrator may not.
    Only the store's calls notice its restart.
    """
    for part in filter(_is_failure, job.history.parts()):
        excuses = _excuses(job.history, part.epoch, part.ended)
        if not any(each.empties_store == says_keys_are_gone(part.outcome) for each in excuses):
            yield f"{part} failed for no reason: {part.outcome}"


def blame(job):
    """An error names somebody, and only ranks that an incident has struck, or that have left."""
    history = job.history
    for part in filter(_is_failure, history.parts()):
        error, roster = part.outcome, history.ranks[part.epoch]
        excuses = _excuses(history, part.epoch, part.ended)
        # An orchestrator has no rank, and a late rank may come just as its call times out.
        if not error.ranks and not part.is_request and not any(e.times_out for e in excuses):
            yield f"{part} named nobody: {error}"
        struck = set().union(*(excuse.named for excuse in excuses))
        if "this node was evicted" in str(error):
            struck = struck.union(*(excuse.lost for excuse in excuses))
        for who in filter(None, (roster.get(part.members[rank]) for rank in error.ranks)):
            if who not in struck and not _is_named_for_leaving(history, part, who):
                yield f"{part} blamed the healthy {who}: {error}"


def _is_named_for_leaving(history, part, who):
    """Where a rank left because the world had lost a node, the world's calls name that node."""
    when, cause = history.left.get((part.epoch, who), (math.inf, None))
    is_world = len(part.members) == len(history.roster(part.epoch))
    is_effect = is_world and cause is not None and not _says_left(cause)
    return _says_left(part.outcome) and when <= part.ended and not is_effect


def _says_left(error):
    return "needed it" in str(error)


def membership(job):
    """A rank takes the job's last step, unless an incident may have lost it."""
    history = job.history
    lost = set().union(*(excuse.lost for excuse in history.excuses))
    for who, end in history.ends.items():
        if end != FINISHED and who not in lost:
            yield f"the healthy {who} dropped out: {end}"


def one_roster(job):
    """All nodes of an epoch have the same roster, in which survivors keep their order."""
    history = job.history
    for epoch, rosters in history.rosters.items():
        if len(set(rosters.values())) > 1:
            yield f"epoch {epoch} has several rosters: {rosters}"
    for before, after in itertools.pairwise(map(history.roster, sorted(history.rosters))):
        survivors = [pid for pid in dict.fromkeys(before) if pid in after]
        if list(dict.fromkeys(after))[: len(survivors)] != survivors:
            yield f"the roster {after} came after {before}"


INVARIANTS = {
    "agreement": agreement,
    "progress": progress,
    "calm": calm,
    "blame": blame,
    "membership": membership,
    "one roster": one_roster,
}
