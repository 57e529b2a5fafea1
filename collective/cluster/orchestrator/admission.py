"""Whether a newcomer fits with the nodes that are already there. Nothing here does I/O."""

from collections.abc import Mapping, Sequence

from collective.cluster.orchestrator.messages import Profile


def disagreement(new: Profile, old: Profile) -> str | None:
    """Return why two nodes cannot be in one job, if they cannot."""
    ours: dict[str, object] = dict(new.options.items())
    theirs: dict[str, object] = dict(old.options.items())
    if not new.join:
        ours["num_nodes"], theirs["num_nodes"] = new.num_nodes, old.num_nodes
    if differing := [name for name in ours if ours[name] != theirs[name]]:
        here, there = (", ".join(f"{n}={side[n]!r}" for n in differing) for side in (ours, theirs))
        return (
            f"this node has {here}, but job {old.job!r} has {there} (from {old}). "
            "Give every node the same value."
        )
    if new.options["transport"] == "shm" and new.host != old.host:
        return (
            f'transport="shm" needs all nodes on one host and in one network namespace, but this '
            f'node ({new}) and another ({old}) are not. Use transport="auto".'
        )
    return None


def objection(
    new: Profile, starters: Sequence[Profile], founders: Mapping[int, Profile], intact: bool
) -> str | None:
    """Return why `new` can be in neither this run's start-up nor the next one's.

    `founders` are the nodes that started the current run and are still in it, by their node rank
    then. While it is `intact`, none has left, so there is no sign that a next run is coming.
    """
    if intact and (reason := disagreement(new, next(iter(founders.values())))):
        return reason
    if starters and (reason := disagreement(new, starters[0])):
        return reason
    holders = {p.node_rank: p for p in starters if p.node_rank is not None} | dict(founders)
    if new.node_rank in holders:
        return (
            f"node_rank={new.node_rank} of job {new.job!r} is taken by {holders[new.node_rank]}. "
            "Give each node its own node_rank, or each job its own name."
        )
    if intact or len(starters) >= new.num_nodes:
        return (
            f"job {new.job!r} already has its num_nodes={new.num_nodes}. "
            "Pass join=True to enter it, or give this job its own name."
        )
    return None


def assign_ranks(claims: Mapping[int, int | None]) -> dict[int, int]:
    """Map node ranks to nodes. Claims hold, and the other nodes fill the gaps as they arrived."""
    ranked = {rank: node for node, rank in claims.items() if rank is not None}
    gaps = [rank for rank in range(len(claims)) if rank not in ranked]
    ranked |= zip(gaps, (node for node, rank in claims.items() if rank is None), strict=False)
    return dict(sorted(ranked.items()))
