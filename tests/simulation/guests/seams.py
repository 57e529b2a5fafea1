"""Where a job with guests meets the product: sizes, sharded values, and counts of what travels."""

import weakref

from collective.channels import exchange, items, outbox, part, replica, snapshot, station
from collective.channels.peers import Peers
from collective.cluster.orchestrator.participants import Participants
from collective.values.tree import flatten
from tests.simulation.guests.values import Sharded
from tests.simulation.system import Process

# With these, a few kilobytes behave as many megabytes do.
_SIZES = [
    (part, "_LEAST_CHUNK", 512),
    (station, "INLINE_BYTES", 2048),
    (outbox, "WINDOW", 2048),
    *((module, "LARGE", 512) for module in (outbox, items, exchange)),
]


class ForgetfulProcess(Process):
    """It lets go of a task that has ended, which might else keep a version alive to be served."""

    def create_task(self, coroutine, **options):
        task = super().create_task(coroutine)
        task.add_done_callback(self.tasks.pop)
        return task


def seams(job):
    return [*_SIZES, *_sharding(), *_watching(job)]


def _sharding():
    """A `Sharded` stands in for a value with a DTensor, for that tensor, and for its mesh."""
    plain = snapshot._flatten

    def flatten_sharded(given, device, may_shard):
        if not isinstance(given, Sharded):
            return plain(given, device, may_shard)
        value = flatten(given.local, device, "value", carries=True)
        return value, {id(array): given for array in value.arrays if array.ndim == 2}

    return [(snapshot, "_flatten", flatten_sharded), (snapshot, "Publishers", lambda all: all[0])]


def _watching(job):
    relayed = weakref.WeakSet()

    def count(name, amount=1):
        job.history.counts[name] += amount

    def serves(pipe, pull, served, silence):
        if served is not None:
            count("transfer")
            count("transfer: resumed", pull.start > 0)
        if served is not None and not served.is_whole:
            count("transfer: relayed as it arrives")
            relayed.add(served)

    def decodes(decoded, chunk, payload, base):
        count("chunk: whole" if chunk.width is None else "chunk: only its changes")
        if decoded in relayed and chunk.width is None and decoded.arrived < decoded.chunks - 1:
            job.relaying(job.scheduler.running)

    def accounts(box, who, account):
        count("item: recalled", len(account.returned))

    def publishes(participants, session, *request):
        job.publishing(participants._by_session[session].profile.pid)

    return [
        _watched(Participants, "_publish", publishes),
        _watched(replica, "serve_part", serves),
        _watched(part.Part, "decode", decodes),
        _watched(outbox.Outbox, "account", accounts),
        _watched(Peers, "call_back", lambda *_: count("call back")),
    ]


def _watched(owner, name, watch):
    function = getattr(owner, name)

    def watched(*arguments):
        watch(*arguments)
        return function(*arguments)

    return owner, name, watched
