"""Judges the errors that the ranks saw during one fault."""

import time

_ERRORS = "failed", "sub-group failed", "store failed", "reform failed", "handler failed", "evicted"


class Outcome:
    """It is made just before a fault of this `kind` strikes, and keeps how the job was then."""

    def __init__(self, job, kind):
        self.job, self.kind = job, kind
        self.epoch, self.ranks, self.began = job.epoch, job.ranks, time.monotonic()

    def ranks_of(self, nodes):
        return {rank for node in nodes for rank in self.ranks[node]}

    def measure(self, what, seconds):
        self.job.figures[self.kind, what].append(seconds)

    def unharmed(self, but=()):
        """The fault is over. Every rank goes on in the same epoch, and none saw an error."""
        over = time.monotonic()
        self.measure("recovery", self.job.await_work(over) - over)
        self.forbid(self.job.nodes, but)
        self.job.require(self.job.epoch == self.epoch, "the job has reformed")

    def forbid(self, nodes, but=()):
        for kind in _ERRORS:
            for event in self.job.seen(kind, nodes) if kind not in but else ():
                self.job.require(False, f"{event['process']}: {kind}: {event['text']}")

    def has_broken(self):
        return bool(self.job.seen("failed"))

    def errors(self, nodes):
        """Wait until all ranks of these nodes have seen the group break, and return the errors."""

        def all_errors():
            errors = [e for e in self.job.seen("failed", nodes) if e["epoch"] == self.epoch]
            return errors if len(errors) == len(self.ranks_of(nodes)) else None

        return self.job.until("a rank sees no error", all_errors)

    def broken(self, culprits, *, may_go=(), whole=True, but=()):
        """The group breaks, every error names `culprits` alone, and the job's nodes go on.

        An error names all of a node's ranks if it went as a `whole`. Those that `may_go` may be
        evicted, and are judged by the caller.
        """
        job = self.job
        survivors = [node for node in job.nodes if node not in may_go]
        errors = self.errors(survivors)
        self.blamed(errors, culprits, whole)
        detected = max(event["time"] for event in errors)
        self.measure("detection", detected - self.began)
        self.measure("recovery", job.await_work(detected, may_go) - detected)
        self.forbid(survivors, ["failed", "sub-group failed", *but])
        self.teams_went_on(survivors, culprits)
        self.later_errors_are_just([node for node in survivors if node not in culprits])
        return errors

    def blamed(self, errors, culprits, whole=True):
        for event in errors:
            named = set(event["ranks"])
            nodes = [node for node in culprits if named & self.ranks[node]]
            is_just = named == self.ranks_of(nodes) if whole else named <= self.ranks_of(nodes)
            wanted = sorted(self.ranks_of(culprits))
            self.job.require(named and is_just, f"wrong blame: {event['ranks']} for {wanted}")

    def teams_went_on(self, survivors, culprits):
        """A sub-group breaks only if it holds a culprit, and its error names that."""
        at_fault = self.ranks_of(culprits)
        for event in self.job.seen("sub-group failed", survivors):
            if event["epoch"] == self.epoch:
                named, wanted = set(event["ranks"]), at_fault.intersection(event["members"])
                complaint = f"wrong blame in a sub-group: {event['ranks']} for {sorted(wanted)}"
                self.job.require(named and named <= wanted, complaint)
        self.job.figures["sub-group", "count"] += [1] * len(self.job.seen("sub-group went on"))

    def later_errors_are_just(self, healthy):
        """An epoch may be formed with a node that has just failed, and then breaks at once."""
        places = {(event["epoch"], event["rank"]) for event in self.job.seen("entered", healthy)}
        for event in self.job.seen("failed", healthy):
            named = {(event["epoch"], rank) for rank in event["ranks"]}
            complaint = f"wrong blame in epoch {event['epoch']}: {event['ranks']}"
            self.job.require(named and named.isdisjoint(places), complaint)

    def evicted(self, nodes):
        """These nodes run again. Each of their ranks hears that it was evicted, and they exit.

        Their return costs the others nothing.
        """
        job, epoch = self.job, self.job.epoch
        for node in nodes:
            code = job.await_end(node)
            is_told = len(job.seen("evicted", [node])) == node.devices
            job.require(is_told and code == 0, f"{node} was not told of its eviction")
        job.await_work(time.monotonic())
        job.require(job.epoch == epoch, "an evicted node has broken the next epoch")
